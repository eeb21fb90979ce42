"""The two checksums that files use. Both release the GIL, and both can be joined from parts."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np
import numpy.typing as npt

from formats.native import native


class Algorithm(NamedTuple):
    name: str
    number: int  # its CHECKSUM_ constant in kernels.h
    update: Callable[[bytes | memoryview, int], int]
    combine: Callable[[int, int, int], int]  # takes two parts' checksums and the second's length
    # `update` that also copies its second argument into its first, in the same pass.
    copy_and_update: Callable[[memoryview, memoryview, int], int] | None = None


def _algorithm(name: str, number: int, awscrt_name: str) -> Algorithm:
    if native is None:
        from awscrt import checksums

        return Algorithm(
            name, number, getattr(checksums, awscrt_name), getattr(checksums, f"combine_{awscrt_name}")
        )
    return Algorithm(
        name,
        number,
        partial(native.checksum_update, number),
        partial(native.checksum_combine, number),
        partial(native.checksum_copy, number),
    )


CRC32C = _algorithm("CRC-32C", 1, "crc32c")
CRC32 = _algorithm("CRC-32", 2, "crc32")


def copy_past_cache(out: npt.NDArray[np.uint8], data: npt.NDArray[np.uint8]) -> None:
    """`copy_and_update` without a checksum. Unlike an ordinary copy, it does not first fetch `out`."""
    if native is None:
        out[:] = data
    else:
        native.checksum_copy(0, out.data, data.data, 0)


def sum_parts(
    algorithm: Algorithm,
    data: memoryview,
    ends: npt.NDArray[np.int64],
    out: npt.NDArray[np.uint32],
    previous: int,
) -> int:
    """Put in `out` the checksum of each part of `data` up to one of `ends`, and return that of the rest.

    The first part goes on from `previous`.
    """
    if native is not None:
        return int(native.checksum_parts(algorithm.number, data, ends.data, out.data, previous))
    start = 0
    for number, end in enumerate(ends.tolist()):
        out[number], start, previous = algorithm.update(data[start:end], previous), end, 0
    return algorithm.update(data[start:], previous)


_MASK_DELTA = 0xA282EAD8
_WORD = 0xFFFFFFFF
_Checksums = TypeVar("_Checksums", int, npt.NDArray[np.int64])


def mask(checksum: int) -> int:
    """The form in which TensorFlow stores a CRC-32C."""
    return ((checksum >> 15 | checksum << 17) + _MASK_DELTA) & _WORD


def unmask(masked: _Checksums) -> _Checksums:
    rotated = (masked - _MASK_DELTA) & _WORD
    return (rotated >> 17 | rotated << 15) & _WORD
