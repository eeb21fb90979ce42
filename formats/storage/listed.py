"""A file that a listing has described, and that is opened only if it is read."""

import contextlib

from formats import storage
from formats.errors import CheckpointError, StorageError
from formats.storage.local import NativeRead, natively
from formats.storage.seam import Entry, File, ReadSizes


class ListedFile:
    """A read fails if the file has changed since the listing, so two saves never mix."""

    def __init__(self, path: str, entry: Entry, read_sizes: ReadSizes) -> None:
        self.path, self.size, self.version, self.read_sizes = path, entry.size, entry.version, read_sizes
        self._file: File | None = None
        self._is_closed = False

    def _opened(self) -> File:
        """Threads that race here each open it, and the spare ones close with their last reference."""
        if self._is_closed:
            raise StorageError("the checkpoint is closed.", path=self.path)
        if (file := self._file) is None:
            file = storage.try_open(self.path)
            if file is None or file.version != self.version:
                raise StorageError(
                    "it has been replaced or deleted since the checkpoint was opened. Restore again.",
                    path=self.path,
                )
            self._file = file
        return file

    def read_into(self, buffer: memoryview, offset: int) -> None:
        self._opened().read_into(buffer, offset)

    def natively(self) -> NativeRead | None:
        with contextlib.suppress(CheckpointError):  # a read meets that error again
            return None if self.read_sizes.remote else natively(self._opened())
        return None

    def close(self) -> None:
        file, self._file, self._is_closed = self._file, None, True
        if file:
            file.close()
