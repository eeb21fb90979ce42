import errno
import os

import numpy as np
import pytest

from formats.storage import readahead

DATA = np.random.default_rng(0).bytes(3 << 20)
SIZE = (1 << 20) + 3


@pytest.fixture
def descriptor(tmp_path):
    (tmp_path / "file").write_bytes(DATA)
    with open(tmp_path / "file", "rb") as file:
        yield file.fileno()


@pytest.mark.parametrize("offset", [0, 4093, len(DATA) - SIZE, len(DATA) - 10, len(DATA)])
def test_it_gives_no_more_than_is_wanted(descriptor, offset):
    buffer, expected = bytearray(SIZE), DATA[offset : offset + SIZE]
    assert readahead.preadv(descriptor, [memoryview(buffer)], offset) == len(expected)
    assert buffer == expected.ljust(SIZE, b"\0")


@pytest.mark.parametrize("number", [errno.EFAULT, errno.EIO])
def test_a_system_that_refuses_the_request_gets_a_plain_one(descriptor, monkeypatch, number):
    preadv, buffer = os.preadv, bytearray(SIZE)

    def strict(descriptor, buffers, offset):
        if len(buffers) > 1:
            raise OSError(number, os.strerror(number))
        return preadv(descriptor, buffers, offset)

    monkeypatch.setattr(os, "preadv", strict)
    if number == errno.EIO:
        with pytest.raises(OSError, match="Input/output"):
            readahead.preadv(descriptor, [memoryview(buffer)], 0)
    else:
        assert readahead.preadv(descriptor, [memoryview(buffer)], 0) == SIZE and buffer == DATA[:SIZE]
