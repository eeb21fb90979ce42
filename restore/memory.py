"""Memory for results."""

import contextlib
import mmap
import weakref

import numpy as np

from formats.dtypes import Array
from formats.layout.buffers import aligned_empty

_HUGE_PAGE = 2 << 20
_REGION_BYTES = 256 << 20
_LEAST_MAPPED = 64 << 10


class Arena:
    """Packs a restore's results into mappings of huge pages, because page faults dominate its time.

    A separate allocation per tensor would leave its two ends in small pages. Each result still gives its
    own pages back with its last reference. Not thread-safe.
    """

    def __init__(self, expected_bytes: int) -> None:
        self._expected = expected_bytes
        self._region: mmap.mmap | None = None
        self._next = self._end = 0

    def allocate(self, nbytes: int) -> Array:
        """Private, aligned bytes."""
        if nbytes < _LEAST_MAPPED:
            self._expected -= nbytes
            return aligned_empty(nbytes)
        size = nbytes + -nbytes % mmap.PAGESIZE
        if self._region is None or self._next + size > self._end:
            self._region = self._map(max(size, min(self._expected, _REGION_BYTES)))
        block = np.frombuffer(self._region, np.uint8, nbytes, self._next)
        weakref.finalize(block, _release, self._region, self._next, size).atexit = False
        self._next += size
        self._expected -= nbytes
        return block

    def _map(self, size: int) -> mmap.mmap:
        try:
            region = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        except OSError as error:
            raise MemoryError(f"cannot allocate {size:,} bytes") from error
        self._next = -np.frombuffer(region, np.uint8, 1).ctypes.data % _HUGE_PAGE
        self._end = len(region)
        with contextlib.suppress(AttributeError, OSError):  # no huge pages here
            region.madvise(mmap.MADV_HUGEPAGE, self._next, size - size % _HUGE_PAGE)
        return region


def _release(region: mmap.mmap, start: int, size: int) -> None:
    with contextlib.suppress(OSError):  # locked pages go with the whole mapping
        region.madvise(mmap.MADV_DONTNEED, start, size)
