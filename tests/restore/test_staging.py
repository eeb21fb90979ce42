"""The staged destination, with a device whose copies happen only when someone waits for them."""

import threading
from collections import deque

import ml_dtypes
import numpy as np
import pytest

import formats
import restore
from formats.devices import ring
from formats.dtypes import byte_view
from restore.frameworks import Staged
from restore.interface import Options, Selection
from restore.testing import held
from tests.arrays import assert_all_identical
from tests.restore.planning import planned


class LateDevice:
    """A buffer that is reused too early, or a result that is handed out too early, shows as wrong bytes."""

    def __init__(self, free=1 << 40):
        self.free, self.pinned_bytes = free, 0
        self.copies, self._lock = deque(), threading.Lock()

    def free_bytes(self):
        return self.free

    def empty(self, stored, shape):
        return np.zeros(shape, stored.dtype)

    def pinned(self, nbytes):
        self.pinned_bytes += nbytes
        return np.empty(nbytes, np.uint8)

    def follow_caller(self):
        pass

    def upload(self, buffer, tensor, start):
        return self._start(byte_view(tensor)[start : start + len(buffer)], buffer)

    def download(self, buffer, tensor, start):
        return self._start(buffer, byte_view(tensor)[start : start + len(buffer)])

    def _start(self, target, source):
        ended = []

        def wait():
            with self._lock:
                while not ended:
                    earliest_target, earliest_source, earliest_ended = self.copies.popleft()
                    earliest_target[:] = earliest_source
                    earliest_ended.append(True)

        self.copies.append((target, source, ended))
        return wait


@pytest.fixture(autouse=True, params=[1 << 16, ring.BUFFER_BYTES], ids=["narrow", "usual"])
def small_ring(request, monkeypatch):
    monkeypatch.setattr(ring, "BUFFER_BYTES", request.param)
    monkeypatch.setattr(ring, "BUFFER_COUNT", 2)


def start(source, device, **selection):
    options = Options(convert=np.copy)  # what the tensor held when its future resolved
    return planned(source, Selection(**selection), options, Staged(lambda name: device)).start()


RANDOM = np.random.default_rng(0)
ARRAYS = {
    "long": RANDOM.random((3001, 1000), np.float32),
    "columns": np.asfortranarray(RANDOM.random((30, 20), np.float32)),
    "empty": np.zeros((0, 2), np.float32),
    "scalar": np.array(3, np.float32),
}


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16, np.float64])
def test_results_are_whole_when_their_futures_resolve(tmp_path, dtype):
    np.savez(tmp_path / "model.npz", **ARRAYS)
    results = start(tmp_path / "model.npz", device := LateDevice(), dtype=dtype).result()
    assert_all_identical(results, {name: np.array(each, dtype, order="C") for name, each in ARRAYS.items()})
    assert device.pinned_bytes == 2 * ring.BUFFER_BYTES


def test_a_damaged_tensor_fails_alone_and_a_cancel_leaves_no_copy():
    with held(ARRAYS | {"text": np.array([b"a"], object)}) as source:
        tensors = start(source, device := LateDevice())
        source.corrupt("long")
        source.release("scalar", "text")
        assert isinstance(tensors["long"].exception(), restore.CorruptCheckpointError)
        assert (tensors["scalar"].result(), tensors["text"].result()) == (3, b"a")
        source.release()
        tensors.cancel()
        assert not device.copies


def test_free_memory_is_checked_before_any_read():
    with held(ARRAYS) as source, pytest.raises(formats.LimitError, match="has 1,000 bytes"):
        start(source, LateDevice(free=1000))
    assert source.reads == []


def test_a_download_passes_through_the_ring():
    tensor, buffers = ARRAYS["long"], ring.Ring(device := LateDevice())
    assert b"".join(map(bytes, buffers.download(tensor, tensor.nbytes))) == tensor.tobytes()
    abandoned = buffers.download(tensor, tensor.nbytes)
    next(abandoned)
    abandoned.close()
    assert not device.copies
