"""Buckets as storage. A directory is a prefix that some key has."""

import contextlib
import posixpath
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeVar

from formats.errors import CheckpointNotFoundError
from formats.storage.cloud import clients, urls
from formats.storage.cloud.faults import OddKeyError
from formats.storage.cloud.objects import CloudFile, version_of
from formats.storage.cloud.requests import request
from formats.storage.seam import Entry

if TYPE_CHECKING:
    from obstore import ObjectMeta
    from obstore.store import ObjectStore

LEASE_SUFFIX = ".saving"

_Result = TypeVar("_Result")


def ask(
    kind: str,
    url: str,
    doing: str,
    send: Callable[["ObjectStore", str], _Result],
    *,
    is_repeatable: bool = True,
) -> _Result:
    """One request about a URL. `send` is given the client and the key."""
    scheme, bucket, key = urls.parse(url)

    def attempt() -> _Result:
        return send(clients.connect(scheme, bucket, uploading=kind == "put"), key)

    return request(kind, url, doing, attempt, is_repeatable=is_repeatable)


def _entries(prefix: str, objects: Sequence["ObjectMeta"]) -> list[Entry]:
    """Named from the prefix down. Leases are left out, as is the empty object that stands for a folder."""
    start = len(prefix) + 1 if prefix else 0
    entries = (Entry(meta["path"][start:], False, meta["size"], version_of(meta)) for meta in objects)
    return [entry for entry in entries if entry.name and not _is_lease(entry.name)]


def _is_lease(key: str) -> bool:
    return key.endswith(LEASE_SUFFIX) and posixpath.basename(key).startswith(".")


def _has_keys_below(url: str) -> bool:
    try:
        return bool(
            ask("list", url, "list it", lambda client, key: next(client.list(key, chunk_size=1), None))
        )
    except OddKeyError:
        return True


class CloudStorage:
    def open(self, path: str) -> CloudFile:
        return CloudFile(path)

    def stat_file(self, path: str) -> Entry | None:
        try:
            meta = ask("head", path, "look at it", lambda client, key: client.head(key))
        except CheckpointNotFoundError:
            return None
        return Entry(posixpath.basename(path), False, meta["size"], version_of(meta))

    def stat(self, path: str) -> Entry | None:
        is_top = not urls.parse(path).key
        if not is_top and (file := self.stat_file(path)):
            return file
        return Entry(posixpath.basename(path), True, 0, "") if _has_keys_below(path) or is_top else None

    def list(self, path: str, prefix: str = "") -> Sequence[Entry]:
        found = ask("list", path, "list it", lambda client, key: client.list_with_delimiter(key))
        directories = [Entry(posixpath.basename(each), True, 0, "") for each in found["common_prefixes"]]
        entries = directories + _entries(urls.parse(path).key, found["objects"])
        return sorted(entry for entry in entries if entry.name.startswith(prefix))

    def walk(self, path: str, most: int | None = None) -> Sequence[Entry]:
        def send(client: "ObjectStore", key: str) -> Sequence["ObjectMeta"]:
            return client.list(key).collect() if most is None else next(client.list(key, chunk_size=most), [])

        objects = ask("list", path, "list it", send)
        entries = _entries(urls.parse(path).key, objects)
        folders = {
            entry.name[:end] for entry in entries for end, char in enumerate(entry.name) if char == "/"
        }
        return sorted(entry for entry in entries if entry.size or entry.name not in folders)

    def delete(self, path: str) -> None:
        with contextlib.suppress(CheckpointNotFoundError):
            ask("delete", path, "delete it", lambda client, key: client.delete(key))
