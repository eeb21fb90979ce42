"""Files on a local or mounted file system. There is no mmap: a fault must be an exception, not SIGBUS."""

import contextlib
import errno
import os
import resource
import stat
from collections.abc import Sequence
from contextlib import AbstractContextManager

from formats.errors import CheckpointNotFoundError, StorageError
from formats.storage import readahead
from formats.storage.seam import Entry, Pace, Stage

LOCAL_PACE = Pace(remote=False, chunk_bytes=2 << 20, split_bytes=4 << 20, gap_bytes=4096)

_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG)
_open_descriptors: set[int] = set()


def storage_error(doing: str, path: str, error: OSError) -> StorageError:
    return StorageError(f"cannot {doing}: {error.strerror or error}.", path=path)


class Descriptor:
    """Closes with its last reference, so that closing a file never takes it from a running read."""

    def __init__(self, number: int) -> None:
        self.number = number
        # Bound now, because module globals may be gone when the interpreter exits.
        self._forget, self._close = _open_descriptors.discard, os.close
        _open_descriptors.add(number)

    def __del__(self) -> None:
        self._forget(self.number)
        self._close(self.number)


def _open(path: str) -> Descriptor:
    # Without O_NONBLOCK, opening a named pipe would hang.
    return Descriptor(os.open(path, os.O_RDONLY | os.O_NONBLOCK))


def _version(status: os.stat_result) -> str:
    return f"{status.st_ino}-{status.st_size}-{status.st_mtime_ns}"


def _read_some(descriptor: int, buffer: memoryview, offset: int, reads_ahead: bool) -> int:
    if hasattr(os, "preadv"):
        read = readahead.preadv if reads_ahead else os.preadv
        return read(descriptor, [buffer], offset)
    data = os.pread(descriptor, min(len(buffer), LOCAL_PACE.chunk_bytes), offset)
    buffer[: len(data)] = data
    return len(data)


class LocalFile:
    """Stays open, so that replacing it cannot mix two saves. Past a budget, it is reopened for each read."""

    pace = LOCAL_PACE

    def __init__(self, path: str, *, keep_open: bool = False) -> None:
        try:
            descriptor = _open(path)
            status = os.fstat(descriptor.number)
        except OSError as error:
            if error.errno in _ABSENT:
                raise CheckpointNotFoundError("no such file.", path=path) from None
            raise storage_error("open it", path, error) from error
        if not stat.S_ISREG(status.st_mode):
            del descriptor
            raise CheckpointNotFoundError("it is not a regular file.", path=path)
        self.path, self.size, self.version = path, status.st_size, _version(status)
        self._absolute_path = path if os.path.isabs(path) else os.path.join(os.getcwd(), path)
        allowed = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        within_budget = allowed == resource.RLIM_INFINITY or len(_open_descriptors) <= allowed // 4
        self._descriptor = descriptor if within_budget or keep_open else None
        self._reads_ahead = readahead.suits(status)
        self._closed = False

    def read_into(self, buffer: memoryview, offset: int) -> None:
        try:
            descriptor = self.descriptor()
            while len(buffer):
                count = _read_some(descriptor.number, buffer, offset, self._reads_ahead)
                if not count:
                    raise StorageError(
                        f"the file ends at byte {offset:,}, but had {self.size:,} bytes when it was opened. "
                        "Something is rewriting it in place.",
                        path=self.path,
                    )
                buffer, offset = buffer[count:], offset + count
        except OSError as error:
            raise storage_error(f"read at offset {offset:,}", self.path, error) from error

    def descriptor(self) -> Descriptor:
        """The open file, for the engine's native workers and for mappings. This may raise `OSError`."""
        return self._descriptor or self._reopen()

    def _reopen(self) -> Descriptor:
        if self._closed:
            raise StorageError("the checkpoint is closed.", path=self.path)
        descriptor = _open(self._absolute_path)
        if _version(os.fstat(descriptor.number)) != self.version:
            raise StorageError("the file has changed since it was opened. Restore again.", path=self.path)
        return descriptor

    def close(self) -> None:
        self._closed = True
        self._descriptor = None


class LocalStorage:
    def open(self, path: str) -> LocalFile:
        return LocalFile(path)

    def stat(self, path: str) -> Entry | None:
        try:
            status = os.stat(path or ".")
        except OSError as error:
            if error.errno in (*_ABSENT, errno.ELOOP):
                return None
            raise storage_error("look at it", path, error) from error
        return Entry(os.path.basename(path), stat.S_ISDIR(status.st_mode), status.st_size, _version(status))

    def list(self, path: str) -> Sequence[Entry]:
        try:
            names = sorted(os.listdir(path or "."))
        except OSError as error:
            if error.errno in _ABSENT:
                return []
            raise storage_error("list it", path, error) from error
        return [entry for name in names if (entry := self.stat(os.path.join(path, name)))]

    def stage(self, destination: str) -> AbstractContextManager[Stage]:
        from formats.storage.commit import local_stage

        return local_stage(destination)

    def delete(self, path: str) -> None:
        try:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
        except OSError as error:
            raise storage_error("delete it", path, error) from error
