"""One version of one object, on disk. Its directory has up to three files:

    data       the object's bytes, with holes where they have not been fetched
    checksums  for each block, 8 bytes: its CRC-32C, and above that a 1 once it is stored
    record     the checksums of its tensors, with which native workers check it

Nothing is synced, since every read is checked. Faults are `OSError`s.
"""

import contextlib
import errno
import fcntl
import os
import struct
from collections.abc import Iterator

import numpy as np
import numpy.typing as npt

from formats.checksums import CRC32C, sum_parts
from formats.storage.local import Descriptor

BLOCK_BYTES = 256 << 10
DATA, _CHECKSUMS, _RECORD = "data", "checksums", "record"

_SLOT = np.dtype("<i8")
_STORED = 1 << 32
_FLOCK = struct.Struct("hhqqi4x")  # Linux's: type, whence, start, length, process


def count_blocks(size: int) -> int:
    return -(-size // BLOCK_BYTES)


def _slots_of(data: memoryview) -> npt.NDArray[np.int64]:
    ends = np.minimum(np.arange(1, count_blocks(len(data)) + 1) * BLOCK_BYTES, len(data))
    checksums = np.empty(len(ends), np.uint32)
    sum_parts(CRC32C, data, ends, checksums, 0)
    return checksums.astype(_SLOT) | _STORED


def _write(descriptor: Descriptor, data: memoryview, offset: int) -> None:
    while data:
        count = os.pwrite(descriptor.number, data, offset)
        data, offset = data[count:], offset + count


class CacheEntry:
    """While it is open in any process, a shared lock on its data keeps it from being evicted."""

    def __init__(self, path: str, size: int, *, create: bool = False) -> None:
        self.data_path, self._checksums_path, self.record_path = (
            os.path.join(path, name) for name in (DATA, _CHECKSUMS, _RECORD)
        )

        def open_part(part: str, length: int) -> Descriptor:
            descriptor = Descriptor(os.open(part, os.O_RDWR | (os.O_CREAT if create else 0), 0o600))
            if create:
                os.ftruncate(descriptor.number, length)
            elif os.fstat(descriptor.number).st_size != length:
                raise OSError(errno.EIO, "an entry has the wrong size")
            return descriptor

        self.data = open_part(self.data_path, size)
        fcntl.flock(self.data.number, fcntl.LOCK_SH | fcntl.LOCK_NB)
        self._checksums = open_part(self._checksums_path, count_blocks(size) * _SLOT.itemsize)
        os.utime(path)  # eviction goes by this time

    def _slots(self, blocks: range) -> npt.NDArray[np.int64]:
        slots = np.zeros(len(blocks), _SLOT)
        os.preadv(self._checksums.number, [slots.data], blocks.start * _SLOT.itemsize)
        return slots

    def missing(self, blocks: range) -> npt.NDArray[np.bool_]:
        return np.asarray(self._slots(blocks) >> 32 != 1)

    def read(self, buffer: memoryview, first: int) -> bool:
        """Fill `buffer` with whole blocks. False if one is missing, or was damaged and so is missing now."""
        expected = self._slots(range(first, first + count_blocks(len(buffer))))
        if (expected >> 32 != 1).any():
            return False
        if os.preadv(self.data.number, [buffer], first * BLOCK_BYTES) != len(buffer):
            raise OSError(errno.EIO, "an entry was cut short")
        damaged = (np.flatnonzero(_slots_of(buffer) != expected) + first).tolist()
        for block in damaged:
            self.forget(range(block, block + 1))
        return not damaged

    def store(self, data: memoryview, first: int) -> None:
        _write(self.data, data, first * BLOCK_BYTES)
        _write(self._checksums, _slots_of(data).data.cast("B"), first * _SLOT.itemsize)

    def forget(self, blocks: range) -> None:
        """Their bytes stay in place, for those who have mapped them."""
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self.record_path)
        zeros = memoryview(bytes(len(blocks) * _SLOT.itemsize))
        _write(self._checksums, zeros, blocks.start * _SLOT.itemsize)

    @contextlib.contextmanager
    def claiming(self) -> Iterator["Claims"]:
        with open(self._checksums_path, "r+b", buffering=0) as file:
            try:
                yield (claims := Claims(file.fileno()))
            finally:
                claims.release()  # closing is not enough if a forked child has a copy


class Claims:
    """One thread's locks on blocks that it fetches. They end with its process.

    They only save requests: two who store one block write the same bytes. So where the system has no such
    locks, every claim is granted.
    """

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def take(self, blocks: range) -> bool:
        return self._set(fcntl.F_WRLCK, blocks)

    def release(self) -> None:
        self._set(fcntl.F_UNLCK, range(0))  # a length of 0 reaches to the end

    def _set(self, kind: int, blocks: range) -> bool:
        try:
            if hasattr(fcntl, "F_OFD_SETLK"):
                lock = _FLOCK.pack(kind, os.SEEK_SET, blocks.start, len(blocks), 0)
                fcntl.fcntl(self._descriptor, fcntl.F_OFD_SETLK, lock)
        except OSError as error:
            return not isinstance(error, BlockingIOError)
        return True
