"""Stored types: their names, TensorFlow's numbers for them, and their NumPy dtypes."""

import functools
import importlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, TypeAlias, cast

import numpy as np
import numpy.typing as npt

from formats.errors import UnsupportedError
from formats.limits import MAX_RANK

Array: TypeAlias = npt.NDArray[Any]
DType: TypeAlias = np.dtype[Any]
DTypeLike: TypeAlias = npt.DTypeLike
Shape: TypeAlias = tuple[int, ...]

OBJECT: DType = np.dtype(object)


@dataclass(frozen=True)
class StoredType:
    name: str
    number: int  # in TensorFlow's DataType enum; 0 if it has none
    enum_name: str
    dtype_name: str

    @property
    def dtype(self) -> DType:
        """This may import ml_dtypes, which the other properties never do."""
        return _dtype_named(self.dtype_name)

    @property
    def bits_dtype(self) -> DType:
        """`dtype` if NumPy itself has it, or else the integers of its size."""
        return self.dtype if self.is_object or hasattr(np, self.dtype_name) else np.dtype(f"i{self.itemsize}")

    @property
    def itemsize(self) -> int:
        return _itemsize_of(self.dtype_name)

    @property
    def is_floating(self) -> bool:
        return "float" in self.dtype_name

    @property
    def is_object(self) -> bool:
        return self.dtype_name == "object"


@functools.cache
def _dtype_named(name: str) -> DType:
    if name not in np.sctypeDict:
        register_extra_dtypes()
    return np.dtype(name)


@functools.cache
def _itemsize_of(name: str) -> int:
    if name in np.sctypeDict:
        return np.dtype(name).itemsize
    return 2 if name == "bfloat16" else 1  # the other types that NumPy lacks have 8 bits or fewer


class _RaggedError(UnsupportedError, ValueError):
    """A `ValueError`, like NumPy's for ragged lists of numbers."""


def register_extra_dtypes() -> None:
    """Teach NumPy bfloat16 and the rest. It waits for a need, as ml_dtypes 0.7 is very slow to import."""
    import ml_dtypes  # noqa: F401


def _row(name: str, number: int, enum_name: str = "", held_as: str = "") -> StoredType:
    return StoredType(name, number, f"DT_{enum_name or name.upper()}", held_as or name)


STORED_TYPES = (
    _row("float32", 1, "FLOAT"),
    _row("float64", 2, "DOUBLE"),
    _row("int32", 3),
    _row("uint8", 4),
    _row("int16", 5),
    _row("int8", 6),
    _row("string", 7, held_as="object"),
    _row("complex64", 8),
    _row("int64", 9),
    _row("bool", 10),
    _row("qint8", 11, held_as="int8"),
    _row("quint8", 12, held_as="uint8"),
    _row("qint32", 13, held_as="int32"),
    _row("bfloat16", 14),
    _row("qint16", 15, held_as="int16"),
    _row("quint16", 16, held_as="uint16"),
    _row("uint16", 17),
    _row("complex128", 18),
    _row("float16", 19, "HALF"),
    _row("resource", 20, held_as="object"),
    _row("variant", 21, held_as="object"),
    _row("uint32", 22),
    _row("uint64", 23),
    _row("float8_e5m2", 24),
    _row("float8_e4m3fn", 25),
    _row("float8_e4m3fnuz", 26),
    _row("float8_e4m3b11fnuz", 27),
    _row("float8_e5m2fnuz", 28),
    _row("int4", 29),
    _row("uint4", 30),
    _row("int2", 31),
    _row("uint2", 32),
    _row("float4_e2m1fn", 33),
)
E8M0 = StoredType("float8_e8m0fnu", 0, "", "float8_e8m0fnu")  # block scales, which TensorFlow lacks
BY_NAME = {row.name: row for row in (*STORED_TYPES, E8M0)}
BY_NUMBER = {row.number: row for row in STORED_TYPES}
REFERENCE_OFFSET = 100  # TF1 graphs add this to a type's number for a reference to it


def as_dtype(value: Any) -> DType:
    """The native-order dtype for a stored type's name, a framework's dtype, or what `numpy.dtype` takes."""
    value = _name_if_foreign(value)
    if isinstance(value, str) and value in BY_NAME:
        return BY_NAME[value].dtype
    try:
        dtype: DType = np.dtype(value)
    except (TypeError, ValueError, SyntaxError):
        raise UnsupportedError(f"{value!r} is not a dtype. Use one of: {', '.join(BY_NAME)}.") from None
    if dtype.kind in "SUT":
        return OBJECT
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def _name_if_foreign(value: Any) -> Any:
    """The name of PyTorch's or TensorFlow's dtype. Any other value stays as it is."""
    match type(value).__module__.partition(".")[0], type(value).__name__:
        case "torch", "dtype":
            return str(value).removeprefix("torch.")
        case "tensorflow", "DType":
            return value.base_dtype.name
    return value


def dtype_name(dtype: DType) -> str:
    return "string" if dtype == OBJECT else str(dtype.name)


@functools.lru_cache(256)
def find_stored_type(dtype: DType) -> StoredType | None:
    row = BY_NAME.get(dtype_name(dtype))
    return row if row and row.dtype == dtype else None


def tensor_type_of(dtype: DType) -> StoredType:
    """The stored type of an array that is to be saved."""
    if row := find_stored_type(dtype):
        return row
    raise UnsupportedError(f"dtype {dtype} is no tensor type. Convert the array first.")


def as_stored_type(value: Any) -> StoredType:
    """The stored type for anything that `as_dtype` takes. A type's name imports nothing."""
    if isinstance(value, StoredType):
        return value
    value = _name_if_foreign(value)
    row = BY_NAME.get(value) if isinstance(value, str) else None
    return row if row and row.name == row.dtype_name else tensor_type_of(as_dtype(value))


def stored_type_of(dtype: DType) -> StoredType:
    """Like `tensor_type_of`, for graphs and bundles, which hold only TensorFlow's types."""
    if (row := find_stored_type(dtype)) and row.number:
        return row
    raise UnsupportedError(f"dtype {dtype} has no TensorFlow type. Convert the array first.")


def from_number(number: int) -> StoredType:
    """The type with this number in TensorFlow's enum. A reference type gives its base."""
    row = BY_NUMBER.get(number - REFERENCE_OFFSET if number > REFERENCE_OFFSET else number)
    if row is None:
        raise UnsupportedError(f"TensorFlow dtype number {number} is unknown to this release.")
    return row


def is_floating(dtype: DType) -> bool:
    """Unlike `dtype.kind`, this knows bfloat16, float8 and float4."""
    row = find_stored_type(dtype)
    return row is not None and row.is_floating


def is_integer(dtype: DType) -> bool:
    row = find_stored_type(dtype)
    return row is not None and "int" in row.name


def float_limits(dtype: DType) -> "np.finfo[Any]":
    """`numpy.finfo`, also for the types that NumPy lacks."""
    return cast("np.finfo[Any]", _library_of(dtype).finfo(dtype))


def integer_limits(dtype: DType) -> tuple[int, int]:
    limits = _library_of(dtype).iinfo(dtype)
    return int(limits.min), int(limits.max)


def _library_of(dtype: DType) -> ModuleType:
    return importlib.import_module(dtype.type.__module__)


def as_tensor(value: object) -> Array:
    """`value` as an array in native byte order, with text as an object array of `bytes`. May not copy."""
    # NumPy's own string dtypes would drop trailing NULs, and pad every string to the longest.
    array = np.asarray(value, dtype=object if _holds_text(value) else None)
    if array.dtype.kind not in "SUTO":
        return array if array.dtype.isnative else array.astype(as_dtype(array.dtype))
    strings = np.empty(array.size, OBJECT)
    strings[:] = [_as_bytes(item) for item in array.ravel().tolist()]
    return strings.reshape(array.shape)


def _holds_text(value: object) -> bool:
    if not isinstance(value, list | tuple):
        return isinstance(value, bytes | str)
    level: Sequence[Any] = value
    for _ in range(MAX_RANK):
        kinds = set(map(type, level))
        if any(issubclass(kind, bytes | str) for kind in kinds):
            return True
        if np.ndarray in kinds and any(
            type(each) is np.ndarray and each.dtype.kind in "SUT" for each in level
        ):
            return True
        if not any(issubclass(kind, list | tuple) for kind in kinds):
            break
        rows = {id(each): each for each in level if isinstance(each, list | tuple)}
        level = list(itertools.chain.from_iterable(rows.values()))
    return False


def _as_bytes(item: object) -> bytes:
    if isinstance(item, str):
        return item.encode("utf-8", "surrogateescape")
    if isinstance(item, bytes | bytearray):
        return bytes(item)
    if isinstance(item, list | tuple):
        raise _RaggedError("the lists of strings have unequal lengths.")
    raise UnsupportedError(f"an object array must hold bytes or str, but has a {type(item).__name__}.")


def byte_view(array: Array) -> Array:
    """The memory of a C-contiguous array as flat uint8. A memoryview refuses ml_dtypes' types."""
    return array.reshape(-1).view(np.uint8)
