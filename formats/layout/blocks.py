"""Checksums of short ranges of a file, so that verifying a slice reads little more than the slice."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from formats.checksums import Algorithm


class BlockRange(NamedTuple):
    """A range of a file, cut into blocks of `block_bytes`. The last block may be shorter."""

    offset: int
    length: int
    block_bytes: int
    checksums: npt.NDArray[np.int64]

    def join(self, first: int, stop: int, algorithm: Algorithm) -> int:
        """The checksum of several blocks together."""
        checksum, size = 0, self.block_bytes
        for number, each in enumerate(self.checksums[first:stop].tolist(), first):
            checksum = algorithm.combine(checksum, each, min(size, self.length - number * size))
        return checksum

    def around(self, start: int, end: int, algorithm: Algorithm) -> tuple[int, int, int]:
        """The offset, length and joint checksum of the blocks that hold a part of it."""
        size = self.block_bytes
        first, stop = (start - self.offset) // size, -((self.offset - end) // size)
        length = min(stop * size, self.length) - first * size
        return self.offset + first * size, length, self.join(first, stop, algorithm)


class BlockChecksums:
    """Those of one file. Its runs do not overlap, and need not cover it or begin where its tensors do."""

    def __init__(self, offsets: npt.NDArray[np.int64], run: Callable[[int], BlockRange | None]) -> None:
        """`offsets` are those of its runs, in order. `run` gives one by its number, when it is needed."""
        self._offsets, self._run = offsets, run

    def _run_around(self, start: int, end: int) -> BlockRange | None:
        number = int(self._offsets.searchsorted(start, "right")) - 1
        run = self._run(number) if number >= 0 else None
        return run if run and end <= run.offset + run.length else None

    def covers(self, start: int, end: int) -> bool:
        return self._run_around(start, end) is not None

    def around(self, start: int, end: int, algorithm: Algorithm) -> tuple[int, int, int] | None:
        """None unless one run has all of the range."""
        run = self._run_around(start, end)
        return run.around(start, end, algorithm) if run else None
