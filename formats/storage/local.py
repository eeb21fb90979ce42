"""Files on a local or mounted file system. There is no mmap: a fault must be an exception, not SIGBUS."""

import contextlib
import errno
import operator
import os
import resource
import stat
from collections.abc import Sequence
from typing import NamedTuple

from formats.errors import CheckpointNotFoundError, StorageError
from formats.storage.seam import BrokenLinkError, Entry, ReadSizes

LOCAL_READ_SIZES = ReadSizes(remote=False, chunk_bytes=2 << 20, split_bytes=4 << 20, gap_bytes=4096)

UNSUPPORTED_CALL = (errno.ENOSYS, errno.ENOTSUP, errno.EINVAL, errno.EPERM, errno.ESPIPE, 524)
"""How mounts refuse a call that they lack. 524 is the kernel's own ENOTSUPP, which NFS and Lustre let out."""

_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP)
_open_descriptors: set[int] = set()


def storage_error(doing: str, path: str, error: OSError) -> StorageError:
    return StorageError(f"cannot {doing}: {error.strerror or error}.", path=path)


class Descriptor:
    """A file descriptor that closes with its last reference, so that a running read never loses it."""

    def __init__(self, number: int) -> None:
        self.number = number
        # Bound now, because module globals may be gone when the interpreter exits.
        self._forget, self._close = _open_descriptors.discard, os.close
        _open_descriptors.add(number)

    def __del__(self) -> None:
        self._forget(self.number)
        self._close(self.number)


def has_spare_descriptors() -> bool:
    """Files that stay open get half of the process's descriptors."""
    allowed = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return allowed == resource.RLIM_INFINITY or len(_open_descriptors) <= allowed // 2


def _open(path: str) -> Descriptor:
    # Without O_NONBLOCK, opening a named pipe would hang.
    return Descriptor(os.open(path, os.O_RDONLY | os.O_NONBLOCK))


def _version(status: os.stat_result) -> str:
    return f"{status.st_ino}-{status.st_size}-{status.st_mtime_ns}"


def _read_some(descriptor: int, buffer: memoryview, offset: int) -> int:
    if hasattr(os, "preadv"):
        return os.preadv(descriptor, [buffer], offset)
    data = os.pread(descriptor, min(len(buffer), LOCAL_READ_SIZES.chunk_bytes), offset)
    buffer[: len(data)] = data
    return len(data)


def check_links(path: str) -> None:
    """Raise if an absent path is a broken link, or lies below one."""
    while path and not os.path.lexists(path):
        path = os.path.dirname(path)
    if os.path.islink(path) and not os.path.exists(path):
        raise BrokenLinkError(
            f"it is a link to {os.readlink(path)!r}, which is missing. Copy or mount the link's target too, "
            "or copy with `cp -L`, which follows links.",
            path=path,
        )


class NativeRead(NamedTuple):
    """How the C extension reads a file."""

    descriptors: list[Descriptor]  # the first one's is read, and holding them keeps them open
    patches: object = None


def natively(file: object) -> NativeRead | None:
    """None for a file that only Python can read."""
    return file.natively() if hasattr(file, "natively") else None


class LocalFile:
    """A file that stays open, so that its reader keeps the old save when a new one replaces it.

    Once such files take half of the process's descriptors, further ones are reopened for each read.
    """

    read_sizes = LOCAL_READ_SIZES

    def __init__(self, path: str, *, keep_open: bool = False) -> None:
        try:
            descriptor = _open(path)
            status = os.fstat(descriptor.number)
        except OSError as error:
            if error.errno in _ABSENT:
                check_links(path)
                raise CheckpointNotFoundError("no such file.", path=path) from None
            raise storage_error("open it", path, error) from error
        if not stat.S_ISREG(status.st_mode):
            del descriptor
            raise CheckpointNotFoundError("it is not a regular file.", path=path)
        self.path, self.size, self.version = path, status.st_size, _version(status)
        self._opened_version = self.version
        self._absolute_path = path if os.path.isabs(path) else os.path.join(os.getcwd(), path)
        self._descriptor = descriptor if has_spare_descriptors() or keep_open else None
        self._closed = False
        if self.size > LOCAL_READ_SIZES.chunk_bytes and hasattr(os, "posix_fadvise"):
            with contextlib.suppress(OSError):
                os.posix_fadvise(descriptor.number, 0, 0, os.POSIX_FADV_SEQUENTIAL)

    def read_into(self, buffer: memoryview, offset: int) -> None:
        try:
            descriptor = self.descriptor()
            while len(buffer):
                count = _read_some(descriptor.number, buffer, offset)
                if not count:
                    raise StorageError(
                        f"the file ends at byte {offset:,}, but had {self.size:,} bytes when it was opened. "
                        "Something is rewriting it in place.",
                        path=self.path,
                    )
                buffer, offset = buffer[count:], offset + count
        except OSError as error:
            raise storage_error(f"read at offset {offset:,}", self.path, error) from error

    def natively(self) -> NativeRead | None:
        """None if it reads in a way of its own, or the process has no room to keep it open."""
        descriptor = self._descriptor
        return NativeRead([descriptor]) if descriptor and type(self).read_into is _PLAIN_READ else None

    def descriptor(self) -> Descriptor:
        """The open file, for mappings. This may raise `OSError`."""
        return self._descriptor or self._reopen()

    def _reopen(self) -> Descriptor:
        if self._closed:
            raise StorageError("the checkpoint is closed.", path=self.path)
        with contextlib.suppress(FileNotFoundError):
            descriptor = _open(self._absolute_path)
            if _version(os.fstat(descriptor.number)) == self._opened_version:
                return descriptor
        raise StorageError(
            "the file has changed since it was opened, and the process had too many files to keep it open. "
            "Restore again, or raise `ulimit -n`.",
            path=self.path,
        )

    def close(self) -> None:
        self._closed = True
        self._descriptor = None


_PLAIN_READ = LocalFile.read_into


class LocalStorage:
    def open(self, path: str) -> LocalFile:
        return LocalFile(path)

    def stat(self, path: str) -> Entry | None:
        try:
            status = os.stat(path or ".")
        except OSError as error:
            if error.errno in _ABSENT:
                return None
            raise storage_error("look at it", path, error) from error
        return Entry(os.path.basename(path), stat.S_ISDIR(status.st_mode), status.st_size, _version(status))

    def names(self, path: str) -> Sequence[str]:
        try:
            return os.listdir(path or ".")
        except OSError as error:
            if error.errno in _ABSENT:
                return []
            raise storage_error("list it", path, error) from error

    def list(self, path: str, prefix: str = "") -> Sequence[Entry]:
        entries = []
        for name in sorted(filter(operator.methodcaller("startswith", prefix), self.names(path))):
            child = os.path.join(path, name)
            if entry := self.stat(child):
                entries.append(entry)
            elif os.path.islink(child):
                entries.append(Entry(name, False, 0, "", is_broken_link=True))
        return entries

    def delete(self, path: str) -> None:
        try:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
        except OSError as error:
            raise storage_error("delete it", path, error) from error
