"""A sink that streams to one object. Readers see none of it until it is finished."""

import contextlib
import io
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from formats.errors import CheckpointError, CheckpointExistsError, StorageError, already_exists
from formats.storage.cloud import clients, urls
from formats.storage.cloud.buckets import CloudStorage, ask
from formats.storage.ranges import read_bytes

if TYPE_CHECKING:
    from obstore import WritableFile
    from obstore.store import ObjectStore

PART_BYTES = 16 << 20
_PARTS_AT_ONCE = 4
_MOST_PARTS = 5000  # half of S3's limit, because a size is only an estimate


class Upload(io.RawIOBase):
    """A file of up to one part waits in memory, and is then one request. A larger one goes up in parts."""

    def __init__(self, url: str, expected_bytes: int) -> None:
        self.url, self.size = url, 0
        self._part_bytes = max(PART_BYTES, -(-expected_bytes // _MOST_PARTS))
        self._held = bytearray()
        self._parts: WritableFile | None = None
        self._fault: CheckpointError | None = None

    @property
    def is_multipart(self) -> bool:
        return self.size > self._part_bytes

    def writable(self) -> bool:
        return True

    def write(self, data: Any, /) -> int:
        """This copies, because obstore reads a buffer later, when the caller may have reused it."""
        left = memoryview(data).cast("B")
        self.size += (count := len(left))
        while left:
            if len(self._held) == self._part_bytes:
                self._pass_held()
            room = self._part_bytes - len(self._held)
            self._held += left[:room]
            left = left[room:]
        return count

    def finish(self, *, replace: bool) -> None:
        if self.is_multipart:
            self._complete(replace)
        else:
            self._put(bytes(self._held), replace)
        self._held = bytearray()

    def abort(self) -> None:
        parts, self._parts = self._parts, None
        if parts:
            with contextlib.suppress(CheckpointError):
                self._send(lambda *_: parts.__exit__(StorageError, None, None))

    def _put(self, data: bytes, replace: bool) -> None:
        create_only = not replace and clients.can_create_only(urls.parse(self.url).scheme)
        mode: Any = "create" if create_only else "overwrite"
        try:
            ask(
                "put",
                self.url,
                "upload it",
                lambda client, key: client.put(key, data, mode=mode, use_multipart=False),
            )
        except CheckpointExistsError:
            with contextlib.closing(CloudStorage().open(self.url)) as file:  # a retry meets its first attempt
                if file.size != len(data) or read_bytes(file, 0, file.size) != data:
                    raise

    def _complete(self, replace: bool) -> None:
        """obstore cannot make this conditional, so it is the lease that keeps other writers away."""
        self._pass_held()
        before = CloudStorage().stat_file(self.url)
        if before and not replace:
            raise already_exists(self.url)
        parts, self._parts = self._parts, None
        assert parts
        try:
            self._send(lambda *_: parts.close())
        except CheckpointError:
            after = CloudStorage().stat_file(self.url)  # if only the answer was lost, its retry is refused
            if not after or after == before or after.size != self.size:
                raise

    def _pass_held(self) -> None:
        """This blocks while too many parts are on their way."""
        held, self._held = self._held, bytearray()

        def write(client: "ObjectStore", key: str) -> None:
            import obstore

            self._parts = self._parts or obstore.open_writer(
                client, key, buffer_size=self._part_bytes, max_concurrency=_PARTS_AT_ONCE
            )
            self._parts.write(held)

        if self._fault:  # a library that closes its archive after a failure must not hide that
            raise self._fault
        self._send(write)

    def _send(self, send: Callable[["ObjectStore", str], object]) -> None:
        try:
            ask("put", self.url, "upload it", send, is_repeatable=False)
        except CheckpointError as error:
            self._fault = error
            raise
