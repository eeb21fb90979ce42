"""The writers' lock of a destination in a bucket: a small object that its holder keeps rewriting.

It is made with a create-only write, and renewed or taken over with a write that is conditional on its
version. It says for how long it holds after each renewal. A writer that finds one waits until it is gone, or
has not changed for that long. If it is renewed meanwhile, its holder is alive, and the newcomer is refused.
"""

import contextlib
import json
import os
import threading
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from formats.errors import CheckpointError, CheckpointExistsError, CheckpointNotFoundError, StorageError
from formats.storage.cloud import clients, urls
from formats.storage.cloud.buckets import CloudStorage, ask
from formats.storage.cloud.faults import ReplacedError
from formats.storage.seam import AccessDeniedError

if TYPE_CHECKING:
    from obstore import PutMode
    from obstore.store import ObjectStore

TERM_SECONDS = 10.0
_RENEWALS_IN_A_TERM = 5
_MOST_CLOCK_SKEW_SECONDS = 15 * 60  # the stores refuse the signatures of a clock that is further off


class _Found(NamedTuple):
    """A lease as the bucket holds it."""

    version: "PutMode"
    written: float  # by the store's clock
    token: str
    renewal: int
    seconds: float
    process: str


class Lease:
    """One attempt to hold the lock at `url`. On a store without conditional writes it always succeeds."""

    def __init__(self, url: str) -> None:
        self.url, self.token = url, os.urandom(8).hex()
        self._version: PutMode | None = None  # None unless the bucket may hold our object
        self._renewal, self._seconds, self._renewed = 0, 0.0, 0.0
        self._is_publishing = False
        self._lock, self._ended = threading.Lock(), threading.Event()
        self._keeper = threading.Thread(target=self._keep, name="storage", daemon=True)

    @property
    def is_released(self) -> bool:
        return self._ended.is_set()

    def acquire(self) -> None:
        if not _has_leases(self.url):
            return
        started = changed = time.monotonic()
        seen, over = None, None
        while not self._write(over or "create", TERM_SECONDS):
            over = None
            while not over and (found := _read(self.url)):
                if seen and found != seen:
                    changed = time.monotonic()
                    if changed - started > TERM_SECONDS:
                        raise CheckpointExistsError(
                            "another process is saving here. Let one save at a time, or choose another name."
                        )
                seen = found
                if _has_lapsed(found, time.monotonic() - changed):
                    over = found.version
                else:
                    time.sleep(min(TERM_SECONDS / 20, 0.02 + (time.monotonic() - started) / 4))
        with contextlib.suppress(RuntimeError):  # no thread starts during an exit; `publishing` still renews
            self._keeper.start()

    @contextlib.contextmanager
    def publishing(self) -> Iterator[None]:
        """Around a write that readers will see. Raises if the lease is lost.

        A request cannot be called back, so the lease is made to hold for as long as one may be retried.
        """
        self._is_publishing = True
        try:
            self._renew()
            yield
        finally:
            self._is_publishing = False

    def check(self) -> None:
        """Raise if another writer has taken over."""
        self._renew()

    def release(self) -> None:
        self._ended.set()
        if self._keeper.is_alive():
            self._keeper.join()
        if self._version:
            with contextlib.suppress(CheckpointError):  # it then lapses
                self._renew()
                try:
                    CloudStorage().delete(self.url)
                except AccessDeniedError:
                    self._write(self._version, 0)

    def _keep(self) -> None:
        while not self._ended.wait(TERM_SECONDS / _RENEWALS_IN_A_TERM):
            with contextlib.suppress(CheckpointError):  # the save meets it again before it publishes
                self._renew(always=True)

    def _renew(self, *, always: bool = False) -> None:
        with self._lock:
            seconds = TERM_SECONDS + clients.retry_seconds() * self._is_publishing
            is_fresh = time.monotonic() - self._renewed < TERM_SECONDS / 2
            if not self._version or (is_fresh and seconds <= self._seconds and not always):
                return
            # Where we may not overwrite, no other writer can take over either.
            with contextlib.suppress(AccessDeniedError):
                if is_fresh and self._write(self._version, seconds):
                    return
                # Some stores let a conditional write through if its object is gone, so look first.
                found = _read(self.url)
                if not (found and found.token == self.token and self._write(found.version, seconds)):
                    raise StorageError(
                        "it lost touch with the bucket, and another process took over. It is not saved."
                    )

    def _write(self, mode: "PutMode", seconds: float) -> bool:
        """Whether the condition held."""
        self._renewal += 1
        started = time.monotonic()
        data = json.dumps([self.token, self._renewal, seconds, _describe_process(os.getpid())]).encode()
        try:
            result = ask("put", self.url, "lock it", lambda client, key: client.put(key, data, mode=mode))
            self._version = _version_of(result)
        except (CheckpointExistsError, ReplacedError):
            found = _read(self.url)  # a retry meets its own first attempt
            if not found or (found.token, found.renewal) != (self.token, self._renewal):
                return False
            self._version = found.version
        self._seconds, self._renewed = seconds, started
        return True


def is_held(url: str, token: str) -> bool:
    return not _has_leases(url) or ((found := _read(url)) is not None and found.token == token)


def _has_leases(url: str) -> bool:
    return clients.can_create_only(urls.parse(url).scheme)


def _version_of(answer: Mapping[str, Any]) -> Any:
    """S3 and Azure compare the tag, and Google the version."""
    return {key: answer[key] for key in ("e_tag", "version") if answer[key]}


def _read(url: str) -> _Found | None:
    def fetch(client: "ObjectStore", key: str) -> _Found:
        answer = client.get(key)
        meta, data = answer.meta, bytes(answer.bytes())
        version = _version_of(meta)
        try:
            token, renewal, seconds, process = json.loads(data)
            return _Found(version, meta["last_modified"].timestamp(), token, renewal, float(seconds), process)
        except (ValueError, TypeError):
            raise CheckpointExistsError("a save needs this name for its lock. Move the object.") from None

    try:
        return ask("get", url, "read its lock", fetch)
    except CheckpointNotFoundError:
        return None


def _has_lapsed(found: _Found, watched_seconds: float) -> bool:
    age = max(watched_seconds, time.time() - found.written - _MOST_CLOCK_SKEW_SECONDS)
    return age >= found.seconds or _has_died(found.process)


def _describe_process(pid: int) -> str:
    """Its host, its id and its start. Empty if it has ended, or the system does not say."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        host = f"{boot}-{os.stat('/proc/self/ns/pid').st_ino}-{os.getuid()}"
        state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return ""
    return "" if state == b"Z" else f"{host} {pid} {int(fields[18])}"


def _has_died(process: str) -> bool:
    """Whether it was on this host and is gone. That spares a restarted job the wait."""
    host, _, rest = process.partition(" ")
    is_here = bool(host) and _describe_process(os.getpid()).startswith(f"{host} ")
    return is_here and _describe_process(int(rest.split()[0])) != process
