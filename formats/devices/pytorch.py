"""Copies of PyTorch tensors on a side stream, and tensors that a save reads from their device."""

import contextlib
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from formats import dlpack
from formats.devices.ring import Ring, Wait
from formats.dtypes import Array, Shape, StoredType, as_dtype, byte_view
from formats.errors import LimitError, UnsupportedError

_PACKED_DIFFERENTLY = ("int2", "uint2", "int4", "uint4")


def is_staged(device: Any) -> bool:
    """Whether its tensors pass through a ring. Other devices exchange them whole."""
    return bool(device.type == "cuda")


def is_wrapper(tensor: Any) -> bool:
    """Whether it is a subclass that keeps its values in other tensors, such as a `DTensor`."""
    return type(tensor).__torch_dispatch__ is not sys.modules["torch"].Tensor.__torch_dispatch__


def is_dense(tensor: Any) -> bool:
    """Whether it holds its own values, one for each element."""
    return tensor.layout == sys.modules["torch"].strided and not (tensor.is_meta or is_wrapper(tensor))


def torch_dtype(name: str) -> Any:
    if name in _PACKED_DIFFERENTLY or not hasattr(sys.modules["torch"], name):
        raise UnsupportedError(f"PyTorch has no dtype for {name}. Pass dtype= to cast it.")
    return getattr(sys.modules["torch"], name)


def wait_for_devices(devices: Iterable[Any]) -> None:
    """Wait for the work of all their streams.

    An allocator knows only the stream that allocated a tensor. So call this before freeing or overwriting
    weights that queued kernels may read, and before handing out the result of a copy within a device.
    """
    for device in filter(is_staged, set(devices)):
        sys.modules["torch"].get_device_module(device).synchronize(device)


class TorchDevice:
    """A `Device` whose copies run on a side stream. PyTorch gives the CPU the same interface."""

    def __init__(self, device: Any) -> None:
        """Make it on the caller's thread, since each thread has a current stream of its own."""
        self._torch, self._device, self._is_cpu = sys.modules["torch"], device, device.type == "cpu"
        self._backend = self._torch.get_device_module(device)
        self._callers_stream = self._backend.current_stream(device)
        self._side_stream = self._backend.Stream(device)

    def __str__(self) -> str:
        return str(self._device)

    @contextlib.contextmanager
    def _on(self, stream: Any) -> Iterator[None]:
        """The device comes first: leaving a stream alone would create a context on the thread's device 0."""
        select = getattr(self._backend, "device", contextlib.nullcontext)  # which the CPU lacks
        with select(self._device), self._backend.stream(stream):
            yield

    def free_bytes(self) -> int:
        if self._is_cpu:
            return sys.maxsize
        backend, device = self._backend, self._device
        cached = backend.memory_reserved(device) - backend.memory_allocated(device)
        return int(backend.mem_get_info(device)[0] + cached)

    def empty(self, stored: StoredType, shape: Shape) -> Any:
        try:
            with self._on(self._callers_stream):
                return self._torch.empty(shape, dtype=torch_dtype(stored.dtype_name), device=self._device)
        except self._torch.OutOfMemoryError:
            raise LimitError(f"{self} has no room for it. Restore fewer tensors, or slices.") from None

    def pinned(self, nbytes: int) -> Array:
        with self._on(self._callers_stream):
            memory = self._torch.empty(
                nbytes, dtype=self._torch.uint8, device="cpu", pin_memory=not self._is_cpu
            )
        return np.asarray(memory.numpy())

    def follow_caller(self) -> None:
        self._side_stream.wait_stream(self._callers_stream)

    def upload(self, buffer: Array, tensor: Any, start: int) -> Wait:
        return self._copy(buffer, tensor, start, is_upload=True)

    def download(self, buffer: Array, tensor: Any, start: int) -> Wait:
        return self._copy(buffer, tensor, start, is_upload=False)

    def _copy(self, buffer: Array, tensor: Any, start: int, *, is_upload: bool) -> Wait:
        # Inference mode lets a worker write to a tensor that the caller made in that mode.
        with self._torch.inference_mode(), self._on(self._side_stream):
            host, ended = self._torch.from_numpy(buffer), self._backend.Event()
            part = tensor.as_strided([tensor.numel()], [1]).view(host.dtype)[start : start + len(buffer)]
            target, source = (part, host) if is_upload else (host, part)
            target.copy_(source, non_blocking=True)
            ended.record(self._side_stream)
        wait: Wait = ended.synchronize
        return wait


class DeviceArray:
    """Stands for a device's tensor in a save. Its values come to the host only while they are written."""

    def __init__(self, tensor: Any, ring: Ring | None) -> None:
        self._tensor, self._ring = tensor, ring
        self.dtype, self.shape, self.nbytes = as_dtype(tensor.dtype), tuple(tensor.shape), tensor.nbytes

    def parts(self) -> Iterator[Array]:
        """Its bytes in C order. Each part lasts until the next."""
        dense = self._tensor.resolve_conj().resolve_neg().contiguous()
        if self._ring:
            yield from self._ring.download(dense, self.nbytes)
        else:
            yield byte_view(dlpack.to_host(dense))

    def copy_to(self, out: Array) -> Array:
        left = byte_view(out)
        for part in self.parts():
            left[: len(part)] = part
            left = left[len(part) :]
        return out

    def __array__(self, dtype: object = None, copy: object = None) -> Array:
        """For the writers that need a tensor whole."""
        return self.copy_to(np.empty(self.shape, self.dtype))


class Downloads:
    """The rings of one save, one for each device."""

    def __init__(self) -> None:
        self._rings: dict[Any, Ring] = {}

    def find(self, value: Any) -> DeviceArray | None:
        """None for anything but a dense PyTorch tensor on a device."""
        if not dlpack.is_torch(value) or (value.is_cpu and not is_staged(value.device)):
            return None
        if not is_dense(tensor := value.detach()):
            return None
        if is_staged(tensor.device) and tensor.device not in self._rings:
            self._rings[tensor.device] = Ring(TorchDevice(tensor.device))
        return DeviceArray(tensor, self._rings.get(tensor.device))
