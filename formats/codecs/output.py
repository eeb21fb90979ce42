"""Writes a staged file, checksumming arrays while they are in cache."""

import contextlib
import os
from types import TracebackType
from typing import Self

import numpy as np

from formats.dtypes import Array, byte_view
from formats.layout.checksums import CRC32C

_CHUNK_BYTES = 1 << 20
_WRITEBACK_BYTES = 16 << 20


class Output:
    def __init__(self, path: str) -> None:
        self._file = open(path, "wb", buffering=256 << 10)  # noqa: SIM115
        self.position = 0
        self._handed_to_disk = 0

    def write(self, data: bytes | memoryview) -> None:
        self.position += self._file.write(data)
        if self.position - self._handed_to_disk >= _WRITEBACK_BYTES:
            self._start_writeback()

    def write_array(self, array: Array) -> int:
        """Append a numeric array in C order, and return the CRC-32C of its bytes."""
        data = byte_view(np.ascontiguousarray(array)).data
        checksum = 0
        for start in range(0, len(data), _CHUNK_BYTES):
            chunk = data[start : start + _CHUNK_BYTES]
            checksum = CRC32C.update(chunk, checksum)
            self.write(chunk)
        return checksum

    def align(self, multiple: int) -> None:
        self.write(bytes(-self.position % multiple))

    def seek(self, offset: int) -> None:
        """Go on writing somewhere else."""
        if offset != self.position:
            self.position = self._handed_to_disk = self._file.seek(offset)

    def overwrite(self, offset: int, data: bytes) -> None:
        """Fill in a header whose contents are known only at the end."""
        self._file.seek(offset)
        self._file.write(data)
        self._file.seek(self.position)

    def _start_writeback(self) -> None:
        # On Linux this advice sends dirty pages to the disk, which leaves the final fsync little to do.
        if hasattr(os, "posix_fadvise"):
            length = self.position - self._handed_to_disk
            with contextlib.suppress(OSError):
                os.posix_fadvise(self._file.fileno(), self._handed_to_disk, length, os.POSIX_FADV_DONTNEED)
        self._handed_to_disk = self.position

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._file.close()
