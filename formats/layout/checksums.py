"""The two checksums that files use. Both release the GIL, and both can be joined from parts."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np
import numpy.typing as npt
from awscrt import checksums

try:
    from formats import _crc32c
except ImportError:
    _crc32c = None  # type: ignore[assignment]


class Algorithm(NamedTuple):
    name: str
    update: Callable[[bytes | memoryview, int], int]
    combine: Callable[[int, int, int], int]  # of two parts' checksums and the second's length
    # Fills its first argument from the second, in the same pass.
    copy_and_update: Callable[[memoryview, memoryview, int], int] | None = None


CRC32C = Algorithm(
    "CRC-32C",
    getattr(_crc32c, "crc32c", checksums.crc32c),
    checksums.combine_crc32c,
    getattr(_crc32c, "copy_with_crc32c", None),
)
CRC32 = Algorithm("CRC-32", checksums.crc32, checksums.combine_crc32)

_MASK_DELTA = 0xA282EAD8
_WORD = 0xFFFFFFFF
_Checksums = TypeVar("_Checksums", int, npt.NDArray[np.int64])


def mask(checksum: int) -> int:
    """The form in which TensorFlow stores a CRC-32C."""
    return ((checksum >> 15 | checksum << 17) + _MASK_DELTA) & _WORD


def unmask(masked: _Checksums) -> _Checksums:
    rotated = (masked - _MASK_DELTA) & _WORD
    return (rotated >> 17 | rotated << 15) & _WORD
