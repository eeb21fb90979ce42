"""TensorFlow's `Cast`, bit for bit. docs/casts.md lists its rules and our two departures from them."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from formats import dtypes
from formats.dtypes import Array, DType, DTypeLike, as_dtype, dtype_name, is_floating, is_integer
from formats.native import native
from restore.errors import CastError

Converter: TypeAlias = Callable[[Array, Array], int]
"""Fills a flat, contiguous array from another. Returns how many finite values overflowed."""

_F64, _F32, _F16 = as_dtype("float64"), as_dtype("float32"), as_dtype("float16")
_CHUNK_ELEMENTS = 1 << 17
_LEAST_NORMAL_F32 = 2.0**-126

# The only pairs for which TensorFlow honours `Truncate`.
_FLOAT8 = ("float8_e5m2", "float8_e4m3fn")
_TRUNCATING = {
    "complex128": ("float32", "complex64", "float16"),
    "complex64": ("float16",),
    "float64": ("float32", "complex64", "float16", *_FLOAT8),
    "float32": ("float16", "bfloat16", *_FLOAT8),
    "bfloat16": _FLOAT8,
    "float16": _FLOAT8,
    "float8_e4m3fn": ("float8_e5m2",),
}
# The CAST_ constants in kernels.h: (rounding, truncating).
_NATIVE_CASTS = {
    ("float32", "bfloat16"): (1, 2),
    ("float32", "float16"): (3, 4),
    ("bfloat16", "float32"): (5, 5),
    ("float16", "float32"): (6, 6),
}


def cast(array: Any, dtype: DTypeLike, truncate: bool = False) -> Array:
    """A new array with TensorFlow's values. NaN stays NaN, and float to integer saturates, with NaN as 0."""
    source = dtypes.as_tensor(array)
    result = np.empty(source.shape, as_dtype(dtype))
    converter(source.dtype, result.dtype, truncate)(source.ravel(), result.reshape(-1))
    return result


@functools.cache
def converter(source: DType, target: DType, truncate: bool) -> Converter:
    if source == target:
        return _copy
    if dtypes.OBJECT in (source, target) or not all(map(dtypes.find_stored_type, (source, target))):
        raise CastError(f"there is no cast from {dtype_name(source)} to {dtype_name(target)}.")
    truncate = truncate and target.name in _TRUNCATING.get(source.name, ())
    if native is not None and (number := native_cast(source.name, target.name, truncate)):
        kernel = native.cast_elements
        return lambda values, out: kernel(number, out.view(np.uint8).data, values.view(np.uint8).data)
    return portable_converter(source, target, truncate)


def native_cast(source_name: str, target_name: str, truncate: bool) -> int | None:
    """The CAST_ constant in kernels.h for these dtype names, or None if only NumPy casts them."""
    rounding, truncating = _NATIVE_CASTS.get((source_name, target_name), (None, None))
    return truncating if truncate else rounding


def portable_converter(source: DType, target: DType, truncate: bool) -> Converter:
    """The NumPy path. It works in chunks, so that its temporaries are small and stay in cache."""
    is_top_half = truncate and (source.name, target.name) == ("float32", "bfloat16")
    dropped_bits = _dropped_bits(source, target) if truncate else 0
    convert = _keep_top_half if is_top_half else functools.partial(_convert, dropped_bits=dropped_bits)

    def convert_chunks(values: Array, out: Array) -> int:
        with np.errstate(all="ignore"):
            return sum(
                convert(values[first : first + _CHUNK_ELEMENTS], out[first : first + _CHUNK_ELEMENTS])
                for first in range(0, len(values), _CHUNK_ELEMENTS)
            )

    return convert_chunks


def _copy(values: Array, out: Array) -> int:
    out[...] = values
    return 0


def _keep_top_half(values: Array, out: Array) -> int:
    # Narrowing words that start two bytes in is several times faster than a strided copy.
    halves, bits = values.view(np.uint16), out.view(np.uint16)
    np.copyto(bits[:-1], halves[1:-1].view(np.uint32), casting="unsafe")
    bits[-1] = halves[-1]
    if np.isnan(values.max()):
        is_nan = np.isnan(values)
        bits[is_nan] = bits[is_nan] & 0x8000 | 0x7FC0
    return 0


def _convert(values: Array, out: Array, *, dropped_bits: int) -> int:
    if out.dtype.kind == "c" and values.dtype.kind == "c":
        values, out = values.view(values.real.dtype), out.view(out.real.dtype)
    elif out.dtype.kind == "c":
        out.imag = 0
        out = out.real
    elif values.dtype.kind == "c":
        values = values.real
    if not is_floating(values.dtype):
        return _from_integer(values, out)
    if is_integer(out.dtype):
        return _saturate(values.astype(_F64), out)
    if out.dtype == bool:
        out[...] = (_flush_subnormals(values) if values.dtype in (_F32, _F64) else values) != 0
        return 0
    out[...] = _round_float(_clear_low_bits(values, dropped_bits) if dropped_bits else values, out.dtype)
    if {values.dtype, out.dtype} == {_F32, _F16}:
        _quiet_nans(values, out)
    return _count_overflows(values, out)


def _quiet_nans(values: Array, out: Array) -> None:
    """NumPy leaves a signalling NaN signalling. TensorFlow and the kernels set its quiet bit."""
    floats = values if values.dtype == _F32 else out
    if np.isnan(floats.max()):
        is_nan = np.isnan(floats)
        out[is_nan] = (floats[is_nan].view(np.uint32) | 0x400000).view(_F32)


def _dropped_bits(source: DType, target: DType) -> int:
    if source == _F64 and target.kind == "c":
        # TensorFlow counts no digits for a complex type here, and so clears an exponent bit too.
        return 53
    return int(dtypes.float_limits(source).nmant - dtypes.float_limits(target).nmant)


def _clear_low_bits(values: Array, dropped: int) -> Array:
    bits = values.view(f"u{values.itemsize}")
    cleared: Array = np.where(np.isnan(values), bits, bits >> dropped << dropped)
    return cleared.view(values.dtype)


def _flush_subnormals(values: Array) -> Array:
    return np.where(np.abs(values) < np.finfo(values.dtype).tiny, np.copysign(0, values), values)


def _round_float(values: Array, target: DType) -> Array:
    """Values that NumPy's own conversion takes to TensorFlow's result."""
    if values.dtype == target or (values.dtype == _F64 and target.itemsize == 1):
        return values
    if values.dtype == _F64:
        # TensorFlow goes through float32, and flushes what is still subnormal after rounding to 24 bits.
        underflows = np.abs(values) < _LEAST_NORMAL_F32 * (1 - 2.0**-25)
        return np.where(underflows, np.copysign(0, values), values).astype(_F32)
    widened = values.astype(_F32, copy=False)
    return _flush_subnormals(widened) if target == _F64 else widened


def _count_overflows(values: Array, out: Array) -> int:
    largest = float(dtypes.float_limits(out.dtype).max)
    if is_floating(values.dtype) and float(dtypes.float_limits(values.dtype).max) <= largest:
        return 0
    if -largest <= float(values.min()) and float(values.max()) <= largest:
        return 0
    return int(np.count_nonzero(np.isfinite(values) & ~np.isfinite(out)))


def _from_integer(values: Array, out: Array) -> int:
    values = values.astype(np.int8) if values.dtype.kind not in "iub" else values
    if is_floating(out.dtype):
        out[...] = values.astype(_F32) if out.itemsize < 4 else values
        return _count_overflows(values, out)
    out[...] = values
    if out.dtype == bool or values.dtype == bool:
        return 0
    least, most = dtypes.integer_limits(out.dtype)
    return int(np.count_nonzero((values < least) | (values > most)))


def _saturate(values: Array, out: Array) -> int:
    least, most = dtypes.integer_limits(out.dtype)
    whole = np.trunc(values)
    # `most + 1` is a power of two, and so exact as a float where `most` is not.
    low, high = whole < least, whole >= float(most + 1)
    result = np.where(low | high | np.isnan(whole), 0, whole).astype(np.int64 if least else np.uint64)
    result[low], result[high] = least, most
    out[...] = result
    return int(np.count_nonzero((low | high) & np.isfinite(values)))
