"""Fresh memory for results."""

import contextlib
import ctypes
import mmap
import weakref
from collections.abc import Iterable

import numpy as np

from formats.dtypes import Array
from formats.layout.buffers import aligned_empty

LEAST_MAPPED_BYTES = 64 << 10
_HUGE_PAGE = 2 << 20
_LIBC = ctypes.CDLL(None)


class Arena(mmap.mmap):
    """One private mapping of huge pages for a restore's results, because page faults dominate its time.

    A separate allocation per tensor would leave its two ends in small pages. Each block still gives its own
    pages back with its last reference.
    """

    address: int
    _start: int

    @classmethod
    def reserve(cls, nbytes: int) -> "Arena":
        """It takes no memory until it is written."""
        try:
            arena = cls(-1, nbytes + _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        except (OSError, OverflowError) as error:
            raise MemoryError(f"cannot allocate {nbytes:,} bytes") from error
        first = address_of(np.frombuffer(arena, np.uint8, 1))
        arena._start = -first % _HUGE_PAGE
        arena.address = first + arena._start
        with contextlib.suppress(AttributeError, OSError):  # no huge pages here
            arena.madvise(mmap.MADV_HUGEPAGE, arena._start, nbytes - nbytes % _HUGE_PAGE)
        return arena

    def block(self, offset: int, nbytes: int) -> Array:
        """The bytes at `address + offset`, which is the start of a page."""
        block = np.frombuffer(self, np.uint8, nbytes, self._start + offset)
        weakref.finalize(block, self._release, self._start + offset, nbytes).atexit = False
        return block

    def _release(self, start: int, nbytes: int) -> None:
        with contextlib.suppress(OSError):  # locked pages go with the whole mapping
            self.madvise(mmap.MADV_DONTNEED, start, nbytes)


def allocate(nbytes: int) -> Array:
    """Private, aligned bytes."""
    return aligned_empty(nbytes) if nbytes < LEAST_MAPPED_BYTES else Arena.reserve(nbytes).block(0, nbytes)


def ask_for_huge_pages(array: Array) -> None:
    """For another allocator's large block, which may never have been written, and is about to be filled."""
    if array.nbytes >= _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        # All its pages, so that the kernel joins neighbouring blocks. A refusal changes nothing.
        before = (address := address_of(array)) % mmap.PAGESIZE
        _LIBC.madvise(
            ctypes.c_void_p(address - before), ctypes.c_size_t(before + array.nbytes), mmap.MADV_HUGEPAGE
        )


class Allotment:
    """Allocates several results, whose total is about known, from one arena."""

    def __init__(self, sizes: Iterable[int]) -> None:
        self._left = sum(_in_pages(each) for each in sizes if each >= LEAST_MAPPED_BYTES)
        self._arena, self._used = Arena.reserve(self._left) if self._left else None, 0

    def __call__(self, nbytes: int) -> Array:
        if self._arena is None or not LEAST_MAPPED_BYTES <= nbytes <= self._left:
            return allocate(nbytes)
        block = self._arena.block(self._used, nbytes)
        self._used += _in_pages(nbytes)
        self._left -= _in_pages(nbytes)
        return block


def _in_pages(nbytes: int) -> int:
    return nbytes + -nbytes % mmap.PAGESIZE


def is_private(array: Array) -> bool:
    """Whether this array, and no file, process or library, owns its memory."""
    lender = array.base.obj if isinstance(array.base, memoryview) else array.base
    return lender is None or isinstance(lender, Arena)


def address_of(array: Array) -> int:
    return array.ctypes.data
