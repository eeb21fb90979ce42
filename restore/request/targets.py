"""Views of the memory that `into=` fills."""

import ctypes
from typing import Any

import numpy as np

from formats import dtypes
from formats.dtypes import Array, DType
from formats.errors import MismatchError

_CPU_DEVICES = (1, 3)  # plain and pinned host memory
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

    def __init__(self, capsule: object, tensor: _Tensor, itemsize: int) -> None:
        self._capsule = capsule
        strides = tensor.strides[: tensor.rank] if tensor.strides else None
        self.__array_interface__ = {
            "version": 3,
            "data": (tensor.data + tensor.byte_offset, False),
            "typestr": "c16" if itemsize == 16 else f"u{itemsize}",
            "shape": tuple(tensor.shape[: tensor.rank]),
            "strides": tuple(stride * itemsize for stride in strides) if strides else None,
        }


def as_target(target: Any) -> Array:
    if isinstance(target, np.ndarray):
        array = target.view(np.ndarray)
    elif hasattr(target, "__dlpack__"):
        array = _from_dlpack(target)
    else:
        raise MismatchError(f"its target is a {type(target).__name__}, not a NumPy array or a DLPack tensor.")
    if not array.flags.writeable:
        raise MismatchError("its target is not writable.")
    if not array.flags.c_contiguous:
        raise MismatchError("its target is not C-contiguous.")
    return array


def _from_dlpack(target: Any) -> Array:
    if getattr(target, "requires_grad", False):
        target = target.detach()  # the same memory; PyTorch exports no parameter as it is
    try:
        if target.__dlpack_device__()[0] not in _CPU_DEVICES:
            raise BufferError("it is not on the CPU")
        try:
            capsule = target.__dlpack__(max_version=(1, 0))
        except TypeError:  # a producer from before DLPack 1.0
            capsule = target.__dlpack__()
    except (BufferError, RuntimeError, ValueError) as error:
        raise MismatchError(f"its target cannot be filled: {error}.") from None
    name = _capsule_name(capsule)
    address = _capsule_pointer(capsule, name)
    if name == b"dltensor_versioned":
        versioned = _VersionedTensor.from_address(address)
        if versioned.flags & _READ_ONLY_OR_COPIED:
            raise MismatchError("its target is not writable.")
        tensor = versioned.tensor
    else:
        tensor = _Tensor.from_address(address)
    dtype = _dtype_of(tensor)
    if 0 in (shape := tensor.shape[: tensor.rank] if tensor.rank else []):
        return np.empty(shape, dtype)
    return np.asarray(_Borrowed(capsule, tensor, dtype.itemsize)).view(dtype)


def _dtype_of(tensor: _Tensor) -> DType:
    name = _NAMED_TYPES.get(tensor.code) or f"{_SIZED_TYPES.get(tensor.code)}{tensor.bits}"
    if name not in dtypes.BY_NAME or tensor.lanes != 1 or tensor.bits < 8:
        raise MismatchError(
            f"its target has the unsupported DLPack type {tensor.code}, of {tensor.bits} bits."
        )
    return dtypes.BY_NAME[name].dtype
