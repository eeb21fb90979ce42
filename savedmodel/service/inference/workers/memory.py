"""Bounds the memory that a worker takes for a call. Linux counts only private pages, so weights are free."""

import contextlib
import functools
import mmap
import os
import resource
from collections.abc import Iterator

_DATA_FIELD = 5  # of /proc/self/statm, in pages


@contextlib.contextmanager
def bounded(nbytes: int) -> Iterator[None]:
    """In the block, an allocation raises MemoryError once the process would have grown by `nbytes`."""
    if (statm := _open_statm()) is None:
        yield
        return
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    wanted = int(os.pread(statm, 256, 0).split()[_DATA_FIELD]) * mmap.PAGESIZE + nbytes
    resource.setrlimit(resource.RLIMIT_DATA, (wanted if soft < 0 else min(wanted, soft), hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))


@functools.cache
def _open_statm() -> int | None:
    return os.open("/proc/self/statm", os.O_RDONLY) if os.path.exists("/proc/self/statm") else None
