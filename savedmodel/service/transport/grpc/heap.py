"""Has glibc keep the memory of one large message for the next, and give it back when none follows.

The gateway's other calls wait while the library copies a message, and into fresh memory most of that time
is page faults. Another C library ignores all of this.
"""

import ctypes
import time

TUNABLES = ":".join(
    f"glibc.malloc.{setting}"
    for setting in ("arena_max=1", "mmap_max=0", f"trim_threshold={512 << 20}", "hugetlb=1")
)
"""For the variable GLIBC_TUNABLES: one heap for blocks of every size, which is slow to shrink."""

_LARGE_BYTES = 1 << 20
_KEPT_SECONDS = 10.0


class _Usage(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _names = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
    _fields_ = tuple((name, ctypes.c_size_t) for name in _names.split())


class Heap:
    def __init__(self) -> None:
        self._trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
        # This keeps the GIL, which would come back only after the next large copy.
        self._measure = getattr(ctypes.PyDLL(None), "mallinfo2", None)
        if self._measure:
            self._measure.restype = _Usage
        self._trim_at = time.monotonic() + _KEPT_SECONDS

    def note_message(self, nbytes: int) -> None:
        if nbytes >= _LARGE_BYTES:
            self._trim_at = time.monotonic() + _KEPT_SECONDS

    def used_bytes(self) -> int:
        """What is allocated, without what is only kept. It is 0 before glibc 2.33."""
        if not self._measure:
            return 0
        usage = self._measure()
        return int(usage.uordblks + usage.hblkhd)

    def trim_if_quiet(self) -> None:
        """This repeats, since a message that never arrives whole takes memory unnoted."""
        if self._trim and time.monotonic() >= self._trim_at:
            self._trim_at = time.monotonic() + _KEPT_SECONDS
            self._trim(0)
