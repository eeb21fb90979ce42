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


class Heap:
    def __init__(self) -> None:
        self._trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
        self._trim_at = time.monotonic() + _KEPT_SECONDS

    def note_message(self, nbytes: int) -> None:
        if nbytes >= _LARGE_BYTES:
            self._trim_at = time.monotonic() + _KEPT_SECONDS

    def trim_if_quiet(self) -> None:
        """This repeats, since a message that never arrives whole takes memory unnoted."""
        if self._trim and time.monotonic() >= self._trim_at:
            self._trim_at = time.monotonic() + _KEPT_SECONDS
            self._trim(0)
