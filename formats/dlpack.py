"""Other libraries' tensors as NumPy arrays, through DLPack and without importing those libraries.

What cannot be exchanged raises `BufferError`, as in the protocol itself.
"""

import ctypes
import sys
from typing import Any

import numpy as np

from formats import dtypes
from formats.dtypes import Array, DType

_CPU = 1
_HOST_DEVICES = (_CPU, 3)  # plain and pinned memory
_READ_ONLY_OR_COPIED = 0b11
# DLPack's type codes. NumPy's own importer refuses those that it has no dtype for, such as bfloat16.
_SIZED_TYPES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_NAMED_TYPES = {
    6: "bool",
    9: "float8_e4m3b11fnuz",
    10: "float8_e4m3fn",
    11: "float8_e4m3fnuz",
    12: "float8_e5m2",
    13: "float8_e5m2fnuz",
    14: "float8_e8m0fnu",
}

# Their arrays are immutable, but their capsules have no version, and so cannot say that.
_IMMUTABLE_LIBRARIES = {"jax": "JAX", "jaxlib": "JAX", "tensorflow": "TensorFlow"}

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device", ctypes.c_int32 * 2),
        ("rank", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _VersionedTensor(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


class _Borrowed:
    """Lends NumPy a capsule's memory. The capsule is never consumed, so its own destructor frees it."""

    def __init__(self, capsule: object, tensor: _Tensor, itemsize: int, is_read_only: bool) -> None:
        self._capsule = capsule
        strides = tensor.strides[: tensor.rank] if tensor.strides else None
        self.__array_interface__ = {
            "version": 3,
            "data": (tensor.data + tensor.byte_offset, is_read_only),
            "typestr": "c16" if itemsize == 16 else f"u{itemsize}",
            "shape": tuple(tensor.shape[: tensor.rank]),
            "strides": tuple(stride * itemsize for stride in strides) if strides else None,
        }


def is_tensor(value: Any) -> bool:
    """Whether it is a DLPack tensor, and not NumPy's own."""
    return not isinstance(value, np.ndarray) and hasattr(value, "__dlpack__")


def is_torch(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def immutable_library(tensor: Any) -> str | None:
    """The name of the library that made this tensor, if that is one whose tensors must never change."""
    producer = getattr(tensor.__dlpack__, "__self__", tensor)  # a variable may pass the call on to its value
    packages = (kind.__module__.partition(".")[0] for kind in type(producer).__mro__)
    return next(filter(None, map(_IMMUTABLE_LIBRARIES.get, packages)), None)


def is_on_host(tensor: Any) -> bool:
    """Whether its values are in the host's memory, in one piece."""
    try:
        return tensor.__dlpack_device__()[0] in _HOST_DEVICES
    except (BufferError, ValueError):  # it is sharded, or on a device that DLPack has no number for
        return False


def to_host(tensor: Any) -> Array:
    """The values of a tensor on any device: a view of host memory, or else a copy."""
    if immutable_library(tensor):
        return np.asarray(tensor)  # unlike a capsule, this gathers shards and holds strings
    if is_torch(tensor):
        tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    return view(tensor) if is_on_host(tensor) else _from_capsule(_export(tensor, dl_device=(_CPU, 0)))


def view(tensor: Any) -> Array:
    """The memory of a tensor on the host. It is read-only if the producer says so."""
    if not is_torch(tensor):
        return _from_capsule(_export(tensor))
    if (name := str(tensor.dtype).removeprefix("torch.")).startswith("float8") and name in dtypes.BY_NAME:
        bits = tensor.detach().view(sys.modules["torch"].uint8)  # early releases export no 8-bit floats
        return view(bits).view(dtypes.BY_NAME[name].dtype)
    return _from_capsule(_export(tensor.detach()))


def _export(tensor: Any, **options: Any) -> object:
    try:
        return tensor.__dlpack__(max_version=(1, 0), **options)
    except TypeError:  # a producer from before DLPack 1.0
        if options:
            raise BufferError("its library cannot copy it to the host") from None
        return tensor.__dlpack__()


def _from_capsule(capsule: object) -> Array:
    name = _capsule_name(capsule)
    address = _capsule_pointer(capsule, name)
    if name == b"dltensor_versioned":
        versioned = _VersionedTensor.from_address(address)
        tensor, is_read_only = versioned.tensor, bool(versioned.flags & _READ_ONLY_OR_COPIED)
    else:
        tensor, is_read_only = _Tensor.from_address(address), False
    if tensor.device[0] not in _HOST_DEVICES:
        raise BufferError("it is not on the host")
    dtype = _dtype_of(tensor)
    if 0 in (shape := tensor.shape[: tensor.rank] if tensor.rank else []):
        return np.empty(shape, dtype)
    if not tensor.data:
        raise BufferError("it has no memory of its own")
    return np.asarray(_Borrowed(capsule, tensor, dtype.itemsize, is_read_only)).view(dtype)


def _dtype_of(tensor: _Tensor) -> DType:
    name = _NAMED_TYPES.get(tensor.code) or f"{_SIZED_TYPES.get(tensor.code)}{tensor.bits}"
    if name not in dtypes.BY_NAME or tensor.lanes != 1 or tensor.bits < 8:
        raise BufferError(f"it has the unsupported DLPack type {tensor.code}, of {tensor.bits} bits")
    return dtypes.BY_NAME[name].dtype
