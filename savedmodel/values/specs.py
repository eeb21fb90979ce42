"""The dtype and shape that a function takes or gives at one index path."""

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from formats import dtypes
from formats.dtypes import Array, DType, DTypeLike
from formats.errors import LimitError, UnsupportedError
from formats.limits import MAX_RANK
from savedmodel.errors import DeclarationError

PartialShape: TypeAlias = tuple[int | None, ...] | None


@dataclass(frozen=True, init=False, repr=False)
class TensorSpec:
    """None or -1 is an unknown dimension, and a shape of None an unknown rank. The name is only a label."""

    shape: PartialShape
    dtype: DType
    name: str | None = field(default=None, compare=False)

    def __init__(
        self, shape: Iterable[int | None] | None, dtype: DTypeLike = "float32", name: str | None = None
    ) -> None:
        object.__setattr__(self, "shape", as_partial_shape(shape))
        object.__setattr__(self, "dtype", dtypes.as_dtype(dtype))
        object.__setattr__(self, "name", name)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.shape}, {dtypes.dtype_name(self.dtype)!r})"

    def __str__(self) -> str:
        sizes = ["..."] if self.shape is None else ["?" if size is None else str(size) for size in self.shape]
        return f"{dtypes.dtype_name(self.dtype)}[{', '.join(sizes)}]"

    def convert(self, value: Any) -> Array:
        """`value` as an array that fits, or a ValueError that says why it does not. May not copy.

        Numbers change width, and integers become floats. An integer never wraps, nor does a float become one.
        """
        if type(value) is not np.ndarray or value.dtype != self.dtype or self.dtype.hasobject:
            value = self._as_dtype(value)
        if not shape_fits(value.shape, self.shape):
            raise ValueError(f"expected {self}, got shape {value.shape}")
        array: Array = value
        return array

    def _as_dtype(self, value: Any) -> Array:
        try:
            array = dtypes.as_tensor(value)
        except (UnsupportedError, ValueError):
            raise ValueError(f"expected {self}, got a {type(value).__name__} that is no tensor") from None
        if array.dtype == self.dtype:
            return array
        if array.size == 0 and isinstance(value, list | tuple):
            return array.astype(self.dtype)
        found, wanted = _kind(array.dtype), _kind(self.dtype)
        if found not in _CONVERTIBLE.get(wanted, ""):
            raise ValueError(f"expected {self}, got {dtypes.dtype_name(array.dtype)}")
        with np.errstate(over="ignore"):
            converted = array.astype(self.dtype)
        if wanted == "i" and not np.array_equal(converted, array):
            raise ValueError(f"expected {self}, got integers outside its range")
        return converted


class SparseSpec(TensorSpec):
    """A signature's sparse tensor. Its value is the tuple `(indices, values, dense_shape)`."""

    def __str__(self) -> str:
        return f"sparse {super().__str__()}"

    @property
    def parts(self) -> tuple[TensorSpec, TensorSpec, TensorSpec]:
        return TensorSpec([None, None], "int64"), TensorSpec([None], self.dtype), TensorSpec([None], "int64")


_CONVERTIBLE = {"i": "i", "f": "if", "c": "ifc"}


def _kind(dtype: DType) -> str:
    return "f" if dtypes.is_floating(dtype) else "i" if dtypes.is_integer(dtype) else dtype.kind


def as_partial_shape(shape: Iterable[int | None] | None) -> PartialShape:
    if shape is None:
        return None
    try:
        sizes = tuple(None if size is None or size == -1 else operator.index(size) for size in shape)
    except TypeError:
        raise DeclarationError(f"a shape is a list of integers and Nones, not {shape!r}.") from None
    if any(size is not None and size < 0 for size in sizes):
        raise DeclarationError(f"the shape {sizes} has a negative dimension. Use None for an unknown one.")
    if len(sizes) > MAX_RANK:
        raise LimitError(f"a shape has rank {len(sizes):,}; the limit is {MAX_RANK}.")
    return sizes


def shape_fits(shape: Sequence[int | None], wanted: PartialShape) -> bool:
    if wanted is None:
        return True
    if len(shape) != len(wanted):
        return False
    return all(size is None or size == found for size, found in zip(wanted, shape, strict=True))
