"""Small pieces that kernels of several families share."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from formats.dtypes import OBJECT, Array, DType, is_floating
from formats.errors import UnsupportedError
from savedmodel.ops.op import Kernel

Value: TypeAlias = Any
"""An array or a NumPy scalar. NumPy turns one into the other freely, which its stubs cannot follow."""

INT32, INT64, FLOAT32 = np.dtype(np.int32), np.dtype(np.int64), np.dtype(np.float32)

LARGE = 4096
"""From this many elements on, it pays to arrange operands for NumPy's vector loops."""

_T = TypeVar("_T")


def is_half(dtype: DType) -> bool:
    return dtype.itemsize == 2 and is_floating(dtype)


def widened(kernel: Kernel) -> Kernel:
    """Run `kernel` in float32 if its first input is a 16-bit float, which NumPy is slow and inexact in."""

    def run(first: Value, *rest: Value) -> Value:
        dtype = first.dtype
        if not is_half(dtype):
            return kernel(first, *rest)
        wide = [x.astype(FLOAT32) if x.dtype == dtype else x for x in (first, *rest)]
        return kernel(*wide).astype(dtype)

    return run


def along_rows(ufunc: np.ufunc) -> Kernel:
    """A binary ufunc that is quick with a short vector as its second operand, such as one value per channel.

    NumPy would restart its inner loop for each row, so many rows are joined and the vector is repeated.
    """

    def run(x: Value, y: Value) -> Value:
        if x.size < 4 * LARGE or not 0 < y.ndim <= x.ndim or not x.flags.c_contiguous:
            return ufunc(x, y)
        width = x.shape[-1]
        if not 1 < width <= 256 or not y.size == y.shape[-1] == width:
            return ufunc(x, y)
        joined = math.gcd(x.size // width, 128)
        repeated = y.reshape(1, width).repeat(joined, 0).reshape(-1)
        return ufunc(x.reshape(-1, joined * width), repeated).reshape(x.shape)

    return run


def for_each(function: Kernel, dtype: DType = OBJECT) -> Kernel:
    """A kernel that applies `function` to each element of its broadcast inputs."""

    def run(*inputs: Value) -> Value:
        arrays = np.broadcast_arrays(*inputs) if len(inputs) > 1 else inputs
        results = list(map(function, *(array.ravel().tolist() for array in arrays)))
        return np.array(results, dtype).reshape(arrays[0].shape)

    return run


def zeros(shape: Sequence[int], dtype: DType) -> Array:
    return np.full(shape, b"", OBJECT) if dtype == OBJECT else np.zeros(shape, dtype)


def extremes(dtype: DType) -> tuple[Any, Any]:
    """The least and the greatest value, which for floats are the infinities."""
    if is_floating(dtype):
        return dtype.type(-np.inf), dtype.type(np.inf)
    return np.iinfo(dtype).min, np.iinfo(dtype).max


def clipped(x: Value, low: Value = None, high: Value = None) -> Value:
    """Between scalar bounds. With both given NumPy's clip is vectorized, unlike its maximum with a scalar."""
    least, greatest = extremes(x.dtype)
    bounded = x.clip(least if low is None else low, greatest if high is None else high)
    return bounded.astype(x.dtype, copy=False)


def integers(value: Value) -> list[int]:
    """A vector or a scalar as a list."""
    items = value.tolist()
    return items if isinstance(items, list) else [items]


def by_part(tensors: Sequence[Sequence[Value]]) -> list[Value]:
    """Sparse or ragged tensors in the order of an op's outputs: every first part, then every second."""
    return [each for part in zip(*tensors, strict=True) for each in part]


def axis_of(axis: Value, rank: int) -> int:
    """A scalar axis, counted from the front."""
    index: int = axis if isinstance(axis, int) else axis.item()
    if not -rank <= index < rank:
        raise ValueError(f"axis {index} is out of range for a tensor of rank {rank}")
    return index % rank


def check_indices(indices: Value, size: int, what: str = "index") -> None:
    """TensorFlow refuses the negative indices that NumPy would count from the end."""
    if indices.size == 0:
        return
    if indices.size <= 32:  # a NumPy reduction costs more than this
        items = indices.ravel().tolist()
        low, high = min(items), max(items)
    else:
        low, high = indices.min(), indices.max()
    if low < 0 or high >= size:
        raise IndexError(f"{what} {low if low < 0 else high} is not in [0, {size})")


def choose(attribute: str, value: bytes, options: Mapping[bytes, _T]) -> _T:
    """What a string attribute's value stands for."""
    if value not in options:
        known = ", ".join(repr(option.decode()) for option in options)
        raise UnsupportedError(f"{attribute} is {value!r}; supported values are {known}.")
    return options[value]
