"""Memory that reads land in."""

import threading

import numpy as np

from formats.dtypes import Array

ALIGNMENT = 64


def aligned_empty(nbytes: int, alignment: int = ALIGNMENT) -> Array:
    room = np.empty(nbytes + alignment, np.uint8)
    start = -room.ctypes.data % alignment
    return room[start : start + nbytes]


class _PerThread(threading.local):
    buffer: Array | None = None


_per_thread = _PerThread()


def scratch(nbytes: int) -> Array:
    """This thread's reusable buffer, which stays in cache from one chunk to the next."""
    buffer = _per_thread.buffer
    if buffer is None or len(buffer) < nbytes:
        buffer = _per_thread.buffer = aligned_empty(nbytes)
    return buffer[:nbytes]
