"""The memory that holds a version's tensors, which clients can map and cannot change."""

import contextlib
import ctypes
import fcntl
import itertools
import mmap
import os
import sys
import threading
import weakref
from collections.abc import Iterable

import numpy as np

from formats.dtypes import Array, DType, Shape
from formats.errors import LimitError
from formats.interface import ALIGNMENT

# Linux's own numbers. A Python that was built against an old C library, as conda's is, lacks these names.
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 0x1, 0x2
_F_ADD_SEALS = 1033
_F_SEAL_SEAL, _F_SEAL_SHRINK, _F_SEAL_GROW, _F_SEAL_FUTURE_WRITE = 0x1, 0x2, 0x4, 0x10  # the last needs 5.1
_LIBC = ctypes.CDLL(None, use_errno=True)


def lay_out(sizes: Iterable[int]) -> tuple[list[int], int]:
    """An aligned offset for each size, and the total."""
    *offsets, total = itertools.accumulate((size + -size % ALIGNMENT for size in sizes), initial=0)
    return offsets, total


class SharedRegion:
    """A sealed memfd, which only this process's own mapping can fill. Without seals, private memory."""

    def __init__(self, label: str, nbytes: int) -> None:
        self.nbytes, nbytes = nbytes, max(1, nbytes)
        self._lock, self._users = threading.Lock(), list[object]()
        self.descriptor: int | None
        try:
            self.descriptor, mapping = _sealed(label, nbytes) or (None, _private(nbytes))
        except OSError as error:
            raise LimitError(
                f"cannot allocate {nbytes:,} bytes of shared memory: {error.strerror}."
            ) from None
        with contextlib.suppress(AttributeError, OSError):  # no huge pages here
            mapping.madvise(mmap.MADV_HUGEPAGE)
        self._mapping: mmap.mmap | None = mapping
        self._alive = weakref.ref(mapping)

    def join(self, user: object) -> None:
        with self._lock:
            self._users.append(user)

    def leave(self, user: object) -> bool:
        """Returns whether that was the last, which is then to `unmap` and `close` it."""
        with self._lock:
            self._users.remove(user)
            return not self._users

    @property
    def oldest_user(self) -> object:
        return next(iter(self._users), None)

    def view(self, offset: int, dtype: DType, shape: Shape) -> Array:
        return np.ndarray(shape, dtype, self._mapping, offset)

    def unmap(self) -> bool:
        """Let go of this process's mapping. False if an array still keeps it."""
        self._mapping = None
        return self._alive() is None

    def close(self) -> None:
        """The last close frees the pages, which takes a while."""
        descriptor, self.descriptor = self.descriptor, None
        if descriptor is not None:
            os.close(descriptor)


def _private(nbytes: int) -> mmap.mmap:
    return mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)


def _sealed(label: str, nbytes: int) -> tuple[int, mmap.mmap] | None:
    if sys.platform != "linux" or not hasattr(_LIBC, "memfd_create"):
        return None
    descriptor = _LIBC.memfd_create(ascii(label)[1:-1][:200].encode(), _MFD_CLOEXEC | _MFD_ALLOW_SEALING)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(os.close, descriptor)
        os.ftruncate(descriptor, nbytes)
        mapping = mmap.mmap(descriptor, nbytes)
        seals = _F_SEAL_FUTURE_WRITE | _F_SEAL_SHRINK | _F_SEAL_GROW | _F_SEAL_SEAL
        try:
            fcntl.fcntl(descriptor, _F_ADD_SEALS, seals)
        except OSError:  # an older kernel
            return None
        on_failure.pop_all()
    return descriptor, mapping
