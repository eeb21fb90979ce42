"""An object as an open file. Every read is tied to the version that was opened."""

import re
from typing import TYPE_CHECKING

import numpy as np

from formats.errors import CheckpointNotFoundError, StorageError
from formats.storage.cloud import clients, urls
from formats.storage.cloud.faults import EmptyRangeError
from formats.storage.cloud.requests import request
from formats.storage.ranges import check_range
from formats.storage.seam import ReadSizes
from formats.storage.threads import map_concurrently

if TYPE_CHECKING:
    from obstore import GetOptions, ObjectMeta

CLOUD_READ_SIZES = ReadSizes(remote=True, chunk_bytes=8 << 20, split_bytes=8 << 20, gap_bytes=1 << 20)

_READ_WHOLE = re.compile(r"\.(index|json|pb|pbtxt)\Z")
_SHARD_OR_DELTA = re.compile(r"\.(data-\d+-of-\d+|delta)\Z")


def version_of(meta: "ObjectMeta") -> str:
    # Some stores quote a tag in a header and not in a listing.
    return (meta["e_tag"] or "").strip('"') or f"{meta['size']}-{meta['last_modified'].timestamp()}"


def _head_bytes(key: str) -> int:
    """How much to fetch on opening: all of an index, a single file's header, little of a shard or delta."""
    if _READ_WHOLE.search(key):
        return CLOUD_READ_SIZES.chunk_bytes
    return 4096 if _SHARD_OR_DELTA.search(key) else 256 << 10


class CloudFile:
    """Opening is one request, which also brings the first bytes."""

    read_sizes = CLOUD_READ_SIZES

    def __init__(self, path: str, head_bytes: int | None = None) -> None:
        self.path = path
        scheme, bucket, self._key = urls.parse(path)
        if not self._key:
            raise CheckpointNotFoundError("it is a bucket, not an object.", path=path)

        def begin() -> tuple["ObjectMeta", memoryview]:
            self._client = clients.connect(scheme, bucket)
            answer = self._client.get(self._key, options={"range": (0, head_bytes or _head_bytes(self._key))})
            return answer.meta, memoryview(answer.bytes().to_bytes())

        try:
            meta, head = request("get", path, "open it", begin)
        except EmptyRangeError:
            meta = request("head", path, "open it", lambda: self._client.head(self._key))
            head = memoryview(b"")
        self.size, self.version, self.tag = meta["size"], version_of(meta), meta["e_tag"]
        self.modified_at = meta["last_modified"].timestamp()
        self._head, self._is_closed = head, False

    def check_open(self) -> None:
        if self._is_closed:
            raise StorageError("the checkpoint is closed.", path=self.path)

    def read_into(self, buffer: memoryview, offset: int) -> None:
        self.check_open()
        check_range(self, offset, len(buffer))
        known = self._head[offset : offset + len(buffer)]
        buffer[: len(known)] = known
        step = self.read_sizes.chunk_bytes
        map_concurrently(
            lambda start: self.fetch(buffer[start : start + step], offset + start),
            range(len(known), len(buffer), step),
        )

    def fetch(self, buffer: memoryview, offset: int) -> None:
        """One request, however long the range is."""
        end = offset + len(buffer)
        doing = f"read bytes {offset:,} to {end:,}"
        options: GetOptions = {"range": (offset, end)}
        if self.tag:
            options["if_match"] = self.tag

        def fill() -> bool:
            answer = self._client.get(self._key, options=options)
            if version_of(answer.meta) != self.version:  # not every store honours the condition
                return False
            # In one piece, because each piece of a stream waits for the GIL, and is copied under it.
            data = np.frombuffer(memoryview(answer.bytes()), np.uint8)
            if len(data) == len(buffer):
                np.frombuffer(buffer, np.uint8)[:] = data
            return len(data) == len(buffer)

        try:
            if request("get", self.path, doing, fill):
                return
            problem = "the object has been replaced since it was opened"
        except CheckpointNotFoundError:
            problem = "the object has been deleted since it was opened (status 404)"
        raise StorageError(f"cannot {doing}: {problem}. Restore again.", path=self.path)

    def close(self) -> None:
        self._head, self._is_closed = memoryview(b""), True
