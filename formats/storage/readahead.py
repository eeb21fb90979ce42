"""Keeps a disk busy between one long read and the next.

Linux reads ahead by what is left of the current request, down to a floor of usually 128 KiB. A restore asks
for a few MiB at a time, so the disk would run dry at the end of each. No advice raises that floor far, and
WILLNEED fills the cache in small pages, which is slow. So a long read asks for more than it wants, into
memory that cannot be written. The kernel reads ahead for all of it, and stops copying where that begins.
"""

import ctypes
import errno
import functools
import mmap
import os
import sys

import numpy as np

_LEAST_READ_BYTES = 1 << 20
_AHEAD_BYTES = 32 << 20
_AHEAD_READS = 8  # so a lone slice costs the disk no more than a few times its size


def suits(status: os.stat_result) -> bool:
    """Only on a block device is the read sure to go through the page cache, and not to a server."""
    return sys.platform == "linux" and os.major(status.st_dev) != 0


@functools.cache
def _unwritable() -> tuple[memoryview, mmap.mmap]:
    """A buffer that claims to be writable, and the mapping that must outlive it."""
    mapping = mmap.mmap(-1, _AHEAD_BYTES, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, prot=mmap.PROT_READ)
    address = np.frombuffer(mapping, np.uint8).ctypes.data
    return memoryview((ctypes.c_char * _AHEAD_BYTES).from_address(address)), mapping


def preadv(descriptor: int, buffers: list[memoryview], offset: int) -> int:
    if len(buffers[0]) >= _LEAST_READ_BYTES:
        try:
            beyond, _mapping = _unwritable()
            return os.preadv(descriptor, [*buffers, beyond[: _AHEAD_READS * len(buffers[0])]], offset)
        except OSError as error:
            if error.errno not in (errno.EFAULT, errno.ENOMEM):  # a sandbox may check every buffer first
                raise
    return os.preadv(descriptor, buffers, offset)
