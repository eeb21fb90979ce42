"""PyTorch's tensors and devices."""

import functools
from typing import Any

import numpy as np

from formats.devices import pytorch as copying
from formats.devices.pytorch import TorchDevice, torch_dtype
from formats.dtypes import OBJECT, Array, as_dtype, dtype_name
from formats.errors import UnsupportedError
from formats.extras import require
from restore.engine.memory import allocate
from restore.frameworks.exiting import framework_call


@functools.cache
def _torch() -> Any:
    return require("torch", "torch", "framework='torch'")


def to_torch(array: Any, device: Any = None) -> Any:
    """A tensor over a writable array's memory, or its copy on `device`. Strings stay in NumPy."""
    if not isinstance(array, np.ndarray) or array.dtype == OBJECT:
        return array
    with framework_call():
        if array.dtype.isbuiltin == 1:
            tensor = _torch().from_numpy(array)
        else:  # one of ml_dtypes', which PyTorch takes only as integers
            bits = _torch().from_numpy(array.view(f"i{array.itemsize}"))
            tensor = bits.view(torch_dtype(dtype_name(array.dtype)))
        return tensor if device in (None, tensor.device) else tensor.to(device)


def find_device(device: Any) -> Any:
    """The `torch.device` that a name means, with its index. It must exist and have memory."""
    try:
        found = _torch().empty(0, device=device).device
    except (AssertionError, ImportError, RuntimeError, TypeError) as error:
        reason = str(error).partition("\n")[0].rstrip(".")
        raise UnsupportedError(f"PyTorch cannot use the device {device!r}: {reason}.") from None
    if found.type == "meta":
        raise UnsupportedError("the meta device holds no values. Restore to 'cpu' or 'cuda'.")
    return found


class TorchDevices:
    """The staged devices of one restore or snapshot."""

    def __init__(self) -> None:
        self._devices: dict[Any, TorchDevice] = {}
        self._downloads = copying.Downloads()

    def staged(self, device: Any) -> TorchDevice | None:
        """None for a device that takes its tensors whole from the host."""
        if not copying.is_staged(device):
            return None
        if device not in self._devices:
            self._devices[device] = TorchDevice(device)
        return self._devices[device]

    def copy_to_host(self, tensor: Any) -> Array:
        """A C-contiguous copy in memory of our own."""
        tensor = tensor.detach()
        if not copying.is_dense(tensor):
            raise BufferError("only dense tensors that hold their own values are saved")
        dtype = as_dtype(tensor.dtype)
        array = np.ndarray(tuple(tensor.shape), dtype, allocate(tensor.numel() * dtype.itemsize))
        if on_device := self._downloads.find(tensor):
            return on_device.copy_to(array)
        to_torch(array).copy_(tensor)  # on all of PyTorch's threads
        return array


def memory_identity(tensor: Any) -> tuple[Any, ...]:
    """Equal for tensors that are tied: they show the same memory in the same way."""
    place = tensor.untyped_storage()._cdata, tensor.storage_offset()  # a meta tensor has no address
    return place, tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg()
