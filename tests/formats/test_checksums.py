import numpy as np
import pytest
from awscrt import checksums as oracle
from hypothesis import given
from hypothesis import strategies as st

import formats
import restore
from formats.layout.checksums import CRC32C

DATA = memoryview(np.random.default_rng(0).bytes(3 << 20))
SIZES = st.integers(0, 1500) | st.integers(0, len(DATA) - 64)
STARTS, PREVIOUS = st.integers(0, 63), st.integers(0, 2**32 - 1)


def test_the_standard_check_value():
    assert CRC32C.update(b"123456789", 0) == 0xE3069283


def test_every_short_length():
    for size in range(1500):
        assert CRC32C.update(DATA[1 : 1 + size], size) == oracle.crc32c(DATA[1 : 1 + size], size)


@given(STARTS, SIZES, PREVIOUS)
def test_the_kernel_agrees_with_the_library(start, size, previous):
    data = DATA[start : start + size]
    assert CRC32C.update(data, previous) == oracle.crc32c(data, previous)


def copy_portably(out, data, previous):
    out[:] = data
    return CRC32C.update(data, previous)


@given(STARTS, STARTS, SIZES, PREVIOUS)
def test_a_copy_is_summed_and_stays_within_its_target(start, place, size, previous):
    data, room = DATA[start : start + size], bytearray(place + size + 64)
    found = (CRC32C.copy_and_update or copy_portably)(memoryview(room)[place : place + size], data, previous)
    assert found == oracle.crc32c(data, previous)
    assert room == bytes(place) + data + bytes(64)


def test_a_copy_between_unequal_buffers_is_refused():
    with pytest.raises(ValueError):
        (CRC32C.copy_and_update or copy_portably)(memoryview(bytearray(3)), DATA[:4], 0)


@pytest.mark.parametrize("has_kernel", [True, False])
def test_a_large_target_is_filled_and_checked(tmp_path, has_kernel):
    values = np.frombuffer(bytes(DATA) * 3, np.uint8)[:-5]
    formats.write(tmp_path / "model", {"w": values})

    def fill():
        with formats.open(tmp_path / "model") as checkpoint:
            if not has_kernel:
                checkpoint.index.algorithm = CRC32C._replace(update=oracle.crc32c, copy_and_update=None)
            return restore.load(checkpoint, into={"w": np.zeros(len(values) + 3, np.uint8)[3:]}).result()["w"]

    assert np.array_equal(fill(), values)
    with open(tmp_path / "model.data-00000-of-00001", "r+b") as shard:
        shard.seek(7 << 20)
        shard.write(bytes([values[7 << 20] ^ 1]))
    with pytest.raises(formats.CorruptCheckpointError, match="checksum mismatch"):
        fill()
