"""The memory that `into=` fills."""

from typing import Any, NamedTuple

import numpy as np

from formats import dlpack
from formats.dtypes import Array, DType, Shape, as_dtype
from formats.errors import MismatchError


class DeviceTarget(NamedTuple):
    """A CUDA tensor, which the host cannot address."""

    tensor: Any
    dtype: DType
    shape: Shape


def is_on_device(target: Any) -> bool:
    return dlpack.is_torch(target) and bool(target.is_cuda)


def as_target(target: Any) -> Array | DeviceTarget:
    if is_on_device(target):
        if not target.is_contiguous():
            raise MismatchError("its target is not C-contiguous.")
        return DeviceTarget(target.detach(), as_dtype(target.dtype), tuple(target.shape))
    array = target.view(np.ndarray) if isinstance(target, np.ndarray) else _view(target)
    if not array.flags.writeable:
        raise MismatchError("its target is not writable.")
    if not array.flags.c_contiguous:
        raise MismatchError("its target is not C-contiguous.")
    return array


def _view(target: Any) -> Array:
    if not dlpack.is_tensor(target):
        raise MismatchError(f"its target is a {type(target).__name__}, not a NumPy array or a DLPack tensor.")
    if library := dlpack.immutable_library(target):
        raise MismatchError(
            f"its target is not writable: {library}'s tensors are immutable, and may share their memory. "
            "Restore without into=, and assign the result."
        )
    if not dlpack.is_on_host(target):
        raise MismatchError(
            "its target cannot be filled: it is neither on the CPU nor a PyTorch CUDA tensor. "
            "For a model on the meta device, use savedmodel.torch.load."
        )
    try:
        return dlpack.view(target)
    except (BufferError, RuntimeError, ValueError) as error:
        raise MismatchError(f"its target cannot be filled: {error}.") from None
