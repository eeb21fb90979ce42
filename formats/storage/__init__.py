"""The one seam between the project and the places that hold files. A path here is a normalized `str`."""

import os
import posixpath
import re
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from typing import TypeAlias, TypeVar

from formats.errors import CheckpointNotFoundError, LimitError, size_text
from formats.storage import cache, hub
from formats.storage.cloud import requests, urls
from formats.storage.cloud.buckets import CloudStorage
from formats.storage.cloud.stages import cloud_stage, join_cloud_stage
from formats.storage.commit import join_local_stage, local_stage
from formats.storage.local import LocalStorage
from formats.storage.locks import InterruptSafe
from formats.storage.ranges import read_bytes
from formats.storage.seam import (
    AccessDeniedError,
    BrokenLinkError,
    Entry,
    File,
    ReadSizes,
    Sinks,
    Stage,
    Storage,
)
from formats.storage.threads import map_concurrently

__all__ = ["Entry", "File", "PathLike", "ReadSizes", "Sinks", "Stage", "Storage", "read_bytes"]

PathLike: TypeAlias = str | os.PathLike[str]

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")
_URL_FROM_PATHLIB = re.compile(rf"\A({'|'.join(urls.SCHEMES)}|hf):/(?!/)")  # which drops a slash
_LOCAL, _CLOUD, _HUB = LocalStorage(), CloudStorage(), hub.HubStorage()
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def is_url(path: str) -> bool:
    return _URL.match(path) is not None


def is_on_hub(path: str) -> bool:
    """Whether it is an `hf://` URL. Opening such a file downloads all of it."""
    return path[: len(hub.PREFIX)].lower() == hub.PREFIX


def pin(path: str) -> str:
    """The path in a form that keeps its meaning while several files are read: on the Hub, by commit."""
    return hub.pin(path).url if is_on_hub(path) else path


def normalize(path: PathLike) -> str:
    """The path as text, with `~` expanded and no trailing slash."""
    text = _URL_FROM_PATHLIB.sub(r"\1://", os.fsdecode(path))
    if is_on_hub(text):
        return hub.parse(text).url
    if is_url(text):
        scheme, bucket, key = urls.parse(text)
        return f"{scheme}://{bucket}/{key}".rstrip("/")
    if not text or "\0" in text:
        raise CheckpointNotFoundError(f"{text!r} is not a path.")
    return os.path.expanduser(text).rstrip("/") or "/"


def join(directory: str, *names: str) -> str:
    return posixpath.join(directory, *names)


def split(path: str) -> tuple[str, str]:
    """The directory, which is "" for the current one, and the name."""
    is_top = not hub.parse(path).file if is_on_hub(path) else is_url(path) and path.count("/") == 2
    return (path, "") if is_top else posixpath.split(path)


def storage_for(path: str) -> Storage:
    return _HUB if is_on_hub(path) else _CLOUD if is_url(path) else _LOCAL


def overlapped(place: str, function: Callable[[_Item], _Result], items: Sequence[_Item]) -> list[_Result]:
    """Map `function` over `items`: many at a time if `place` is in a bucket, where each call has to wait."""
    return map_concurrently(function, items) if is_url(place) else [function(item) for item in items]


def request_counts() -> dict[str, int]:
    """This process's requests to buckets so far, by kind. Retries, pages and parts are not counted."""
    return requests.counts()


def open_file(path: str) -> File:
    place = storage_for(path)
    return cache.open_object(path) if place is _CLOUD else place.open(path)


def try_open(path: str) -> File | None:
    """None if there is no such file. A broken link is still an error."""
    try:
        return open_file(path)
    except BrokenLinkError:
        raise
    except CheckpointNotFoundError:
        return None


def open_first(paths: Sequence[str]) -> File | None:
    """The first of these that exists. A bucket is asked for them all at once."""
    if not is_url(paths[0]) or is_on_hub(paths[0]):
        return next(filter(None, map(try_open, paths)), None)

    def attempt(path: str) -> File | AccessDeniedError | None:
        try:
            return try_open(path)
        except AccessDeniedError as error:
            return error

    denial = None
    for outcome in map_concurrently(attempt, paths):
        if isinstance(outcome, AccessDeniedError):
            denial = outcome
        elif outcome:
            return outcome
    if denial:
        raise denial
    return None


def stat(path: str) -> Entry | None:
    return storage_for(path).stat(path)


def local_version(path: str) -> str | None:
    """What changes when a save replaces the path. None if absent, and for a URL, where it costs a request."""
    found = None if is_url(path) else stat(path)
    return found.version if found else None


def list_directory(path: str, prefix: str = "") -> Sequence[Entry]:
    """The children whose names start with `prefix`. The others cost no system call."""
    return storage_for(path).list(path, prefix)


def list_names(path: str) -> Collection[str]:
    """The children's names alone, which a local directory gives without a look at each file."""
    return [entry.name for entry in list_directory(path)] if is_url(path) else _LOCAL.names(path)


def walk_bucket(url: str, most: int | None = None) -> Sequence[Entry]:
    """The objects at any depth below a URL, named by relative path, from one paged listing.

    A bucket's listing ends after `most` objects.
    """
    return _HUB.walk(url) if is_on_hub(url) else _CLOUD.walk(url, most)


def stage(destination: str, *, as_directory: bool = False) -> AbstractContextManager[Stage]:
    """Take the destination's writer lock, and clear what a dead writer left."""
    if is_on_hub(destination):
        raise hub.read_only(destination)
    return InterruptSafe((cloud_stage if is_url(destination) else local_stage)(destination, as_directory))


def join_stage(destination: str, token: str) -> AbstractContextManager[Sinks]:
    """Add files to another process's stage. They are durable when the `with` block ends."""
    return (join_cloud_stage if is_url(destination) else join_local_stage)(destination, token)


def create_file(stage: Stage, name: str, data: bytes) -> None:
    with stage.create(name, in_order=True) as sink:
        sink.write(data)


def commit_bytes(stage: Stage, name: str, data: bytes) -> None:
    """Make `data` the contents of the stage's destination, whose file name is `name`."""
    create_file(stage, name, data)
    stage.commit(overwrite=True)


def delete(path: str) -> None:
    storage_for(path).delete(path)


def read_whole(file: File, limit: int) -> bytes:
    if file.size > limit:
        raise LimitError(
            f"the file is {size_text(file.size)}; the limit is {size_text(limit)}.", path=file.path
        )
    return read_bytes(file, 0, file.size)


def read_file(path: str, limit: int) -> bytes:
    file = open_file(path)
    try:
        return read_whole(file, limit)
    finally:
        file.close()


def is_inside(name: str) -> bool:
    """Whether a name taken from a file stays below the directory that it is joined to."""
    parts = name.replace("\\", "/").split("/")
    return bool(parts[0]) and ".." not in parts and "\0" not in name and not is_url(name)
