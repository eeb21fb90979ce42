import contextlib
import errno
import os
import resource
import signal
import weakref

import numpy as np
import pytest
from awscrt.checksums import crc32c

from formats.codecs import output as output_module
from formats.codecs.output import Output
from formats.native import native
from tests.formats import faults

DATA = np.frombuffer(np.random.default_rng(0).bytes(3 << 20), np.uint8)
SIZES = [0, 1, 4096, 0, (256 << 10) + 1, len(DATA) - 5, *range(3000), 1 << 20]


@contextlib.contextmanager
def opened(path, **options):
    with open(str(path), "wb") as sink, Output(sink, **options) as output:
        yield output


@pytest.fixture(autouse=True, params=["extension", "Python"])
def writer(request, monkeypatch):
    if request.param == "Python":
        monkeypatch.setattr(output_module, "native", None)
    elif native is None:
        pytest.skip("built without a compiler")


@pytest.mark.parametrize("keep_arrays", [False, True])
def test_each_array_is_written_and_summed(tmp_path, keep_arrays):
    arrays = [*(DATA[size % 5 :][:size] for size in SIZES), DATA[:600].reshape(20, 30).T, DATA[::2]]
    expected, checksums = bytearray(b"head"), []
    with opened(tmp_path / "file", keep_arrays=keep_arrays) as output:
        output.write(b"....")
        for array in arrays:
            output.align(64)
            output.queue_array(array, checksums.append)
            expected += bytes(-len(expected) % 64) + array.tobytes()
            assert output.position == len(expected)
        output.overwrite(0, b"head")
    assert (tmp_path / "file").read_bytes() == expected
    assert checksums == [crc32c(array.tobytes()) for array in arrays]


def test_a_large_batch_is_written_directly_and_in_stripes(tmp_path, monkeypatch):
    monkeypatch.setattr(output_module, "_LEAST_DIRECT_BYTES", 1 << 20)
    monkeypatch.setattr(output_module, "_MOST_STRIPE_BYTES", 4 << 20)
    monkeypatch.setattr(os, "major", lambda device: 1)
    arrays, checksums = [DATA[:7], np.tile(DATA, 4), DATA[:0], DATA[1:], DATA[2:], DATA[:9]], []
    with opened(tmp_path / "file", keep_arrays=True) as output:
        for array in arrays:
            output.queue_array(array, checksums.append)
        output.overwrite(0, b"7 bytes")
    assert (tmp_path / "file").read_bytes() == b"".join([b"7 bytes", *arrays[1:]])
    assert checksums == [crc32c(array.tobytes()) for array in arrays]


@pytest.mark.parametrize("writer", ["extension"], indirect=True)
def test_the_error_of_a_direct_write_holds_no_descriptor(tmp_path, monkeypatch):
    monkeypatch.setattr(output_module, "_LEAST_DIRECT_BYTES", 1)
    monkeypatch.setattr(output_module, "_open_direct", lambda file: output_module.Descriptor(os.dup(full)))
    full = os.open("/dev/full", os.O_WRONLY)
    before = set(os.listdir("/dev/fd"))
    with pytest.raises(OSError, match="No space") as caught, opened(tmp_path / "file") as output:
        output.write_array(np.zeros(4 << 20, np.uint8))
    assert caught.tb and set(os.listdir("/dev/fd")) <= before
    os.close(full)


def test_arrays_go_where_the_caller_seeks(tmp_path):
    with opened(tmp_path / "file") as output:
        for offset, text in ((6, b"last"), (0, b"first")):
            output.position = offset
            output.write(text)
        assert output.write_array(np.uint8([32])) == crc32c(b" ")
    assert (tmp_path / "file").read_bytes() == b"first last"


@pytest.mark.parametrize("size", [10, 1 << 20])
def test_a_streamed_array_may_be_reused_and_is_not_held(tmp_path, size):
    with opened(tmp_path / "file") as output:
        array = DATA[:size].copy()
        output.queue_array(array, lambda checksum: None)
        array[:] = 0
        array = weakref.ref(array)
        assert array() is None
    assert (tmp_path / "file").read_bytes() == DATA[:size].tobytes()


def test_kept_arrays_go_out_in_one_batch(tmp_path):
    checksums = []
    with opened(tmp_path / "file", keep_arrays=True) as output:
        for _ in range(3):
            output.queue_array(DATA, checksums.append)
        assert not (tmp_path / "file").stat().st_size
    assert checksums == [crc32c(DATA)] * 3


def test_a_write_that_is_cut_short_is_an_error(tmp_path):
    def write():
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(DATA) - 1, len(DATA) - 1))
        with pytest.raises(OSError) as raised, opened(tmp_path / "file") as output:
            output.write_array(DATA)
        assert raised.value.errno == errno.EFBIG

    assert faults.exit_status(faults.fork(write)) == 0


def test_ctrl_c_stops_a_long_batch():
    def write():
        signal.signal(signal.SIGVTALRM, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt), opened("/dev/null", keep_arrays=True) as output:
            zeros = np.zeros(1 << 30, np.uint8)
            for _ in range(4000):  # minutes of work
                output.queue_array(zeros, print)
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.02)
            resource.setrlimit(resource.RLIMIT_CPU, (5, 5))

    assert faults.exit_status(faults.fork(write)) == 0
