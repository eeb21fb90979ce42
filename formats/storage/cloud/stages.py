"""Saves to a bucket: take the lease, stream each file to its place, and put the one that commits last."""

import contextlib
import contextvars
import os
import posixpath
import shutil
import tempfile
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import BinaryIO, cast

from formats.errors import (
    CheckpointError,
    CheckpointExistsError,
    StorageError,
    UnsupportedError,
    already_exists,
    located,
)
from formats.storage.cloud import leases, urls
from formats.storage.cloud.buckets import LEASE_SUFFIX, CloudStorage
from formats.storage.cloud.leases import Lease
from formats.storage.cloud.uploads import PART_BYTES, Upload
from formats.storage.local import storage_error
from formats.storage.threads import map_concurrently

_MOST_WAITING_BYTES = 2 * PART_BYTES
# A stage that is opened inside another of the same directory, as a step's is, shares its lease.
_enclosing: contextvars.ContextVar[Lease | None] = contextvars.ContextVar("lease", default=None)


class CloudSinks:
    """A file stays unfinished for as long as memory allows, so that a failed save has changed little."""

    def __init__(self, directory: str, publishing: Callable[[], AbstractContextManager[None]]) -> None:
        self._directory, self._publishing = directory, publishing
        self._waiting: list[Upload] = []
        self._published: list[str] = []

    @contextlib.contextmanager
    def create(self, name: str, *, size: int = 0, in_order: bool = False) -> Iterator[BinaryIO]:
        self.publish([each for each in self._waiting if each.is_multipart])
        if sum(each.size for each in self._waiting) > _MOST_WAITING_BYTES:
            self.publish()
        self._waiting.append(upload := Upload(f"{self._directory}/{name}", size))
        if in_order:
            yield cast(BinaryIO, upload)
            return
        try:
            with tempfile.TemporaryFile() as spool:  # it has no name, so not even a kill leaves it behind
                yield spool
                spool.seek(0)
                shutil.copyfileobj(spool, upload, PART_BYTES)
        except CheckpointError:
            raise
        except OSError as error:
            raise storage_error("write it in the temporary directory (TMPDIR)", upload.url, error) from error

    def publish(self, uploads: Sequence[Upload] | None = None) -> None:
        """Finish these files, or all."""

        def finish(upload: Upload) -> None:
            upload.finish(replace=True)
            self._published.append(upload.url)

        if uploads := self._waiting if uploads is None else uploads:
            with self._publishing():
                map_concurrently(finish, uploads)
            finished = set(uploads)
            self._waiting = [each for each in self._waiting if each not in finished]

    def clear(self) -> None:
        for upload in self._waiting:
            upload.abort()
        if self._published:
            with contextlib.suppress(CheckpointError), self._publishing():
                map_concurrently(CloudStorage().delete, self._published)


class CloudStage(CloudSinks):
    def __init__(self, destination: str, directory: str, lease: Lease) -> None:
        super().__init__(directory, lease.publishing)
        self._destination = destination
        self.token = f"{posixpath.basename(lease.url)}/{lease.token}"

    @property
    def paths(self) -> Sequence[str]:
        return [*self._published, *(each.url for each in self._waiting)]

    def expect(self, names: Sequence[str]) -> None:
        self._published += [f"{self._directory}/{name}" for name in names]

    def commit(self, *, overwrite: bool) -> None:
        *others, last = self._waiting
        self.publish(others)
        # Readers of a save's other files would get a mixture, so only a single file is ever replaced.
        replace = overwrite and not self._published
        self._published.clear()  # they stay even after a failure, because the last may have arrived
        try:
            with self._publishing():
                last.finish(replace=replace)
        except CheckpointExistsError:
            raise already_exists(self._destination) from None


def cloud_stage(destination: str, as_directory: bool) -> Generator[CloudStage, None, None]:
    if not urls.parse(destination).key:
        example = f"{destination}/model"
        raise UnsupportedError(
            f"it is a bucket. Give a name inside it, such as {example!r}.", path=destination
        )
    directory, name = (destination, "") if as_directory else posixpath.split(destination)
    outer, owner = _enclosing.get(), os.getpid()
    is_inside = outer is not None and not outer.is_released and posixpath.dirname(outer.url) == directory
    lease = outer if outer and is_inside else Lease(f"{directory}/{name and f'.{name}'}{LEASE_SUFFIX}")
    stage = CloudStage(destination, directory, lease)
    try:
        with located(destination):
            (lease.check if is_inside else lease.acquire)()
        _enclosing.set(lease)
        yield stage
    finally:
        _enclosing.set(outer)
        if os.getpid() == owner:  # a forked child must leave its parent's save alone
            try:
                stage.clear()
            finally:
                if not is_inside:
                    lease.release()


@contextlib.contextmanager
def join_cloud_stage(destination: str, token: str) -> Iterator[CloudSinks]:
    directory = posixpath.dirname(destination)

    def publishing() -> AbstractContextManager[None]:
        if not leases.is_held(*f"{directory}/{token}".rsplit("/", 1)):
            raise StorageError("the save that this process was to join has been given up.", path=destination)
        return contextlib.nullcontext()

    sinks = CloudSinks(directory, publishing)
    try:
        yield sinks
        sinks.publish()
    except BaseException:
        sinks.clear()
        raise
