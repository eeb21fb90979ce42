"""The cache's directory: its settings, its entries' names, and eviction."""

import contextlib
import errno
import fcntl
import hashlib
import os
import shutil
import stat
from typing import NamedTuple, Self

from formats.errors import StorageError, size_of_text, size_text
from formats.storage.cache.entries import DATA, CacheEntry
from formats.storage.cloud.objects import CloudFile
from formats.storage.local import has_spare_descriptors
from formats.storage.locks import writer_lock

_VARIABLE, _SIZE_VARIABLE = "SAVEDMODEL_CACHE", "SAVEDMODEL_CACHE_SIZE"
_MOST_SHARE = 0.8  # of the space that is free or the cache's own
_MOST_ENTRIES = 10_000  # each new entry looks at them all
_LOCK = ".lock"
_URL_DIGITS = 32


class _Usage(NamedTuple):
    used_at: float
    name: str
    size: int  # of the whole object, which is set aside for it from the start
    stored_bytes: int


def entry_name(file: CloudFile) -> str:
    """64 hex digits. The first half stands for the URL, and the second for the version."""
    # The time tells apart two stores that have one URL, and whose tags are not digests.
    parts = (file.path, f"{file.size} {file.version} {file.modified_at}")
    return "".join(hashlib.sha256(each.encode()).hexdigest()[:_URL_DIGITS] for each in parts)


class CacheDirectory(NamedTuple):
    """One user's entries. Faults are `OSError`s."""

    path: str
    most_bytes: int | None

    @classmethod
    def from_environment(cls) -> Self | None:
        if not (root := os.environ.get(_VARIABLE)):
            return None
        most_bytes = size_of_text(text := os.environ.get(_SIZE_VARIABLE, ""))
        if text and most_bytes is None:
            raise StorageError(f"{_SIZE_VARIABLE} must be a size, such as 800MB or 4GiB, not {text!r}.")
        root = os.path.abspath(os.path.expanduser(root))
        return cls(os.path.join(root, f"objects-v1-{os.geteuid()}"), most_bytes)

    def find(self, file: CloudFile) -> CacheEntry | None:
        """None also if it is unusable."""
        try:
            self._check_usable()
            return CacheEntry(os.path.join(self.path, entry_name(file)), file.size)
        except OSError:
            return None

    def add(self, file: CloudFile) -> CacheEntry:
        """The file's entry, which is made now unless another thread or process was first."""
        os.makedirs(self.path, 0o700, exist_ok=True)
        self._check_usable()
        with writer_lock(os.path.join(self.path, _LOCK)):
            if entry := self.find(file):
                return entry
            path = os.path.join(self.path, name := entry_name(file))
            shutil.rmtree(path, ignore_errors=True)
            self._make_room(name, file.size)
            os.mkdir(path, 0o700)
            return CacheEntry(path, file.size, create=True)

    def _check_usable(self) -> None:
        if not has_spare_descriptors():
            raise OSError(errno.EMFILE, "the process has too many open files")
        status = os.lstat(self.path)
        if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid():
            raise OSError(errno.EPERM, "it is not a directory of this user's")
        if status.st_mode & 0o077:  # Kubernetes opens a volume to its `fsGroup` at each start
            os.chmod(self.path, 0o700)

    def _make_room(self, name: str, size: int) -> None:
        """Evict the object's other versions, and then the entries that were opened longest ago."""
        entries = sorted(self._usage(each) for each in os.listdir(self.path) if each != _LOCK)
        most = _MOST_SHARE * (shutil.disk_usage(self.path).free + sum(x.stored_bytes for x in entries))
        most = most if self.most_bytes is None else min(most, self.most_bytes)
        if size > most:
            raise OSError(errno.ENOSPC, f"an object is larger than its {size_text(most)}")
        same_url = name[:_URL_DIGITS]
        entries = [x for x in entries if not (x.name.startswith(same_url) and self._evict(x.name))]
        total, count = size + sum(each.size for each in entries), len(entries)
        for each in entries:
            if (total > most or count >= _MOST_ENTRIES) and self._evict(each.name):
                total, count = total - each.size, count - 1
        if total > most:
            raise OSError(errno.ENOSPC, f"objects that are in use fill its {size_text(most)}")

    def _usage(self, name: str) -> _Usage:
        path = os.path.join(self.path, name)
        try:
            data = os.stat(os.path.join(path, DATA))
            return _Usage(os.stat(path).st_mtime, name, data.st_size, data.st_blocks * 512)
        except OSError:  # its maker was killed
            return _Usage(0, name, 0, 0)

    def _evict(self, name: str) -> bool:
        """False if it is in use."""
        path = os.path.join(self.path, name)
        with contextlib.ExitStack() as held:
            try:
                data = held.enter_context(open(os.path.join(path, DATA), "r+b", buffering=0))
                fcntl.flock(data, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return False
            except OSError:
                pass
            shutil.rmtree(path, ignore_errors=True)
        return True
