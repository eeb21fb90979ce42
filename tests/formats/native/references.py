"""Checksums and casts from their definitions. They share no code or method with the kernels."""

import zlib

import numpy as np
from awscrt import checksums

CHECKSUMS = {1: checksums.crc32c, 2: zlib.crc32}

# For each 16-bit float: the bits of its infinity, and how many mantissa bits of a float32 it drops.
_FORMATS = {"bfloat16": (0x7F80, 16), "float16": (0x7C00, 13)}


def magnitudes(name):
    """The value of each bit pattern up to infinity, which stands at the power of two that would come next."""
    infinity, dropped = _FORMATS[name]
    steps = 1 << 23 - dropped
    exponent, mantissa = np.divmod(np.arange(infinity + 1), steps)
    bias = infinity // steps // 2
    return (mantissa / steps + (exponent > 0)) * 2.0 ** (np.maximum(exponent, 1) - bias)


def narrow(bits, name, truncate):
    """The nearest 16-bit float to each float32, with ties to even. Also how many overflowed."""
    infinity, dropped = _FORMATS[name]
    magnitude = bits & 0x7FFFFFFF
    is_finite, is_nan = magnitude < 0x7F800000, magnitude > 0x7F800000
    kept = magnitude >> dropped << dropped if truncate else magnitude
    values = np.where(is_nan, 0, kept).view(np.float32).astype(np.float64)
    grid = magnitudes(name)
    midpoints = (grid[1:] + grid[:-1]) / 2
    down, up = np.searchsorted(midpoints, values, "left"), np.searchsorted(midpoints, values, "right")
    nearest = np.where(down % 2, up, down)
    nan = 0x7FC0 if name == "bfloat16" else 0x7E00 | magnitude >> 13 & 0x3FF
    result = np.where(is_nan, nan, nearest) | bits >> 31 << 15
    return result.astype(np.uint16), np.count_nonzero(is_finite & (nearest == infinity))


def widen(bits, name):
    """The float32 of each 16-bit float. A NaN keeps its payload, and one from float16 turns quiet."""
    infinity, dropped = _FORMATS[name]
    magnitude = bits.astype(np.uint32) & 0x7FFF
    finite = magnitudes(name)[np.minimum(magnitude, infinity - 1)].astype(np.float32).view(np.uint32)
    quiet = np.where((magnitude > infinity) & (name == "float16"), 0x400000, 0)
    non_finite = 0x7F800000 | quiet | magnitude << dropped & 0x7FFFFF
    return (np.where(magnitude < infinity, finite, non_finite) | bits.astype(np.uint32) >> 15 << 31).astype(
        "u4"
    )
