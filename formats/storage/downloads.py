"""A file on the Hub that is not in its cache yet, and its download in the background.

A download is idle, then waiting for one of a few places, then running, then ended. `huggingface_hub` fetches
the file into its cache on one thread, while another hashes what has arrived.
"""

import atexit
import contextlib
import hashlib
import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Protocol

from formats.errors import CheckpointError, ChecksumError, StorageError, printable, size_text
from formats.storage.local import LocalFile
from formats.storage.ranges import check_range
from formats.storage.seam import ReadSizes
from formats.storage.threads import Background

_READ_SIZES = ReadSizes(remote=True, chunk_bytes=4 << 20, split_bytes=4 << 20, gap_bytes=4096)
_HEAD_BYTES = 64 << 10
_HASHED_BYTES = 16 << 20  # at once, since each call may have to wait for the GIL afterwards
_POLL_SECONDS = 0.05
_MOST_RUNNING, _MOST_RUNNING_IF_AWAITED = 4, 8
ATTEMPTS = 2
_DEAD_SECONDS = 10  # of no write to a partial file; some file systems have no locks
_SECONDS_BETWEEN_LINES = 5

log = logging.getLogger("restore.downloads")


class HubClient(Protocol):
    """What a download needs of the Hub's client."""

    def read_range(self, buffer: memoryview, offset: int) -> bool:
        """False if the server would not give it."""

    def download(self, on_bytes: Callable[[int], None]) -> str:
        """The file's path in the cache. `on_bytes` gets the size of each arrival, and may raise."""

    def partial_files(self) -> list[str]:
        """Those of unfinished downloads, as far as they can be found. The one written last comes last."""

    def evict(self) -> bool: ...


class _Line:
    """The downloads of this process."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.waiting: deque[HubFile] = deque()
        self.running: set[HubFile] = set()

    def advance(self) -> None:
        """Under `lock`."""
        while self.waiting:
            most = _MOST_RUNNING_IF_AWAITED if self.waiting[0].is_awaited else _MOST_RUNNING
            if len(self.running) >= most:
                return
            self.running.add(file := self.waiting.popleft())
            Background(file._run)

    def delete_partial_files(self) -> None:
        """At exit. The client never resumes one."""
        _delete([file.partial_file for file in self.running.copy() if file.partial_file])


def _delete(paths: list[str]) -> None:
    for path in paths:
        with contextlib.suppress(OSError):
            os.unlink(path)


_line = _Line()
atexit.register(_line.delete_partial_files)
os.register_at_fork(after_in_child=_line.__init__)  # type: ignore[misc]


class HubFile:
    """Until its download is started, it reads ranges from the Hub, as an index needs. Then reads wait."""

    read_sizes = _READ_SIZES

    def __init__(self, path: str, size: int, version: str, sha256: str, origin: HubClient) -> None:
        self.path, self.size, self.version = path, size, version
        self._sha256, self._origin = sha256, origin
        self.downloaded_bytes = 0
        self.is_awaited = self._is_closed = False
        self.local: LocalFile | None = None
        self.partial_file: str | None = None
        self._head: memoryview | None = None
        self._process: int | None = None  # that started the download
        self._observer: Callable[[memoryview, int], None] | None = None
        self._error: CheckpointError | None = None
        self._ended = threading.Event()
        self._callbacks: list[Callable[[], object]] = []

    def observe(self, observer: Callable[[memoryview, int], None]) -> None:
        """Show it the bytes as they are hashed, with their offsets, unless the download has begun already."""
        with _line.lock:
            if self._process is None:
                self._observer = observer

    def start(self, *, is_awaited: bool = False, then: Callable[[], object] | None = None) -> None:
        """Download it in its turn, or next if it `is_awaited`. `then` is called when that has ended."""
        with _line.lock:
            if not self._ended.is_set():
                if self._process != os.getpid():
                    self._process, self._ended = os.getpid(), threading.Event()
                    _line.waiting.append(self)
                self.is_awaited |= is_awaited
                if is_awaited and self in _line.waiting:
                    _line.waiting.remove(self)
                    _line.waiting.appendleft(self)
                self._callbacks += [then] if then else []
                _line.advance()
                return
        if then:
            then()

    def wait(self) -> LocalFile:
        """The file in the cache, which has had the Hub's digest."""
        if self.local is None:
            self.start(is_awaited=True)
            self._ended.wait()
        if self._error:
            raise type(self._error)(self._error.message, path=self.path)
        assert self.local
        return self.local

    def read_into(self, buffer: memoryview, offset: int) -> None:
        check_range(self, offset, len(buffer))
        if self._process is not None or self._observer or not self._peek(buffer, offset):
            self.wait().read_into(buffer, offset)

    def _peek(self, buffer: memoryview, offset: int) -> bool:
        if offset + len(buffer) > _HEAD_BYTES:
            return self._origin.read_range(buffer, offset)
        if self._head is None:
            if not self._origin.read_range(head := memoryview(bytearray(min(self.size, _HEAD_BYTES))), 0):
                return False
            self._head = head
        buffer[:] = self._head[offset : offset + len(buffer)]
        return True

    def close(self) -> None:
        """This also gives up the download."""
        self._is_closed = True
        if self.local:
            self.local.close()

    def _run(self) -> None:
        try:
            self.local = self._download_until_right()
        except CheckpointError as error:
            self._error = error
        except Exception as error:
            self._error = StorageError(f"the download failed ({type(error).__name__}).")
        with _line.lock:
            self._ended.set()
            callbacks, self._callbacks, self._observer = self._callbacks, [], None
            _line.running.discard(self)
            _line.advance()
        for callback in callbacks:
            callback()

    def _note_arrival(self, count: int) -> None:
        self.downloaded_bytes += count
        if self._is_closed:
            raise StorageError("the checkpoint is closed.")

    def _log_progress(self) -> float:
        """Returns the time."""
        done = self.downloaded_bytes
        sizes = f"{size_text(done)} of {size_text(self.size)} ({done / max(1, self.size):.0%})"
        log.info("downloading %s: %s", printable(self.path.split("/", 4)[-1]), sizes)
        return time.monotonic()

    def _follow(self, hashing: "_Hashing") -> None:
        if self.downloaded_bytes and not self.partial_file and (found := self._origin.partial_files()):
            # Bytes arrive only while the client holds the file's lock, so the others are of dead processes.
            *dead, self.partial_file = found
            with contextlib.suppress(OSError):
                _delete([path for path in dead if os.path.getmtime(path) < time.time() - _DEAD_SECONDS])
        if self.partial_file:
            with contextlib.suppress(CheckpointError):  # it is renamed when it is whole
                hashing.catch_up(LocalFile(self.partial_file), least_bytes=1 << 20)

    def _download_until_right(self) -> LocalFile:
        for _ in range(ATTEMPTS):
            self.downloaded_bytes = 0
            self._note_arrival(0)
            download = Background(lambda: self._origin.download(self._note_arrival))
            hashing, self.partial_file = _Hashing(self._observer), None
            logged_at = self._log_progress()
            while not download.wait(_POLL_SECONDS):
                if time.monotonic() > logged_at + _SECONDS_BETWEEN_LINES:
                    logged_at = self._log_progress()
                self._follow(hashing)
            file = LocalFile(download.result())
            has_followed = hashing.position > 0
            found = hashing.catch_up(file)
            if found != self._sha256 and has_followed:  # it may not have been written in order
                found = _Hashing(self._observer).catch_up(file)
            if found == self._sha256:
                file.path, self.downloaded_bytes = self.path, self.size
                self._log_progress()
                return file
            file.close()
            self._origin.evict()
        raise bad_downloads(f"SHA-256 {self._sha256}", found, self.path)


def bad_downloads(expected: str, found: str, path: str) -> ChecksumError:
    return ChecksumError(
        f"checksum mismatch: the Hub has the {expected}, but {ATTEMPTS} downloads had others, the last "
        f"{found}. They were not kept. Check any proxy or mirror, and try again.",
        path=path,
    )


class _Hashing:
    """Of a file that grows."""

    def __init__(self, observer: Callable[[memoryview, int], None] | None) -> None:
        self._observer, self._sha256, self.position = observer, hashlib.sha256(), 0

    def catch_up(self, file: LocalFile, least_bytes: int = 1) -> str:
        """Returns the digest so far."""
        if file.size - self.position >= least_bytes:
            room = memoryview(bytearray(min(_HASHED_BYTES, file.size - self.position)))
            while data := room[: file.size - self.position]:
                file.read_into(data, self.position)
                self._sha256.update(data)
                if self._observer:
                    self._observer(data, self.position)
                self.position += len(data)
        return self._sha256.hexdigest()
