"""Reads all of a SavedModel that is not its checkpoint, so that saving it again needs no old directory."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from formats import storage
from formats.errors import CheckpointError, CheckpointNotFoundError, LimitError, located
from formats.interface import GRAPH_FILES, INDEX_SUFFIX, hub_cache, retry_if_replaced
from formats.storage import Entry, PathLike
from savedmodel.loading import messages
from savedmodel.loading.model_files import ModelFiles

# The fingerprint is left out: it describes the weights as they were, and nothing checks it.
_COMPANIONS = ("assets", "assets.extra", "keras_metadata.pb")
_MOST_FILES = 100_000


class Listing(NamedTuple):
    """The files of one save of a SavedModel, without its variables."""

    directory: str
    entries: dict[str, Entry]
    """By relative path, with the graph first."""

    def is_current(self) -> bool:
        """False if another save has taken the directory's place since it was listed."""
        name, entry = next(iter(self.entries.items()))
        found = storage.stat(storage.join(self.directory, name))
        return found is not None and found.version == entry.version

    @contextlib.contextmanager
    def unless_replaced(self) -> Iterator[None]:
        """Swallow an error if the model has been replaced: the old one's files vanish under their reader."""
        try:
            yield
        except CheckpointError:
            if self.is_current():
                raise


def list_model(path: PathLike) -> Listing:
    """`path` is the model's directory, or its graph file."""
    directory = storage.pin(storage.normalize(path))
    if storage.split(directory)[1] in GRAPH_FILES:
        directory = storage.split(directory)[0] or "."

    def attempt() -> Listing | None:
        version = storage.local_version(directory)
        try:
            listing = _list_once(directory)
        except CheckpointError:
            if storage.local_version(directory) == version:
                raise
            return None
        return listing if storage.local_version(directory) == version else None

    with located(directory):
        return retry_if_replaced(directory, attempt)


def _list_once(directory: str) -> Listing:
    entries = storage.list_directory(directory)
    top = {entry.name: entry for entry in entries}
    if not (top or storage.stat(directory) or storage.stat(directory + INDEX_SUFFIX)):
        storage.try_open(directory)  # tells of a broken link
        raise CheckpointNotFoundError("no such directory.")
    if top.keys().isdisjoint(GRAPH_FILES):
        messages.refuse_keras_model(directory, top)
        if hub_cache.is_model_cache(directory, entries):
            return _list_once(hub_cache.find_snapshot(directory))
        if versions := [name for name, entry in top.items() if entry.is_directory and name.isdecimal()]:
            example = storage.join(directory, max(versions, key=int))
            raise CheckpointNotFoundError(f"it holds versions, and is no SavedModel itself. Try {example!r}.")
    graph = messages.graph_name(top)
    messages.check_graph_size(top[graph].size)
    companions = dict(_below(directory, [top[name] for name in _COMPANIONS if name in top]))
    for name, entry in (top | companions).items():
        if entry.is_broken_link and name in (graph, "variables", *companions):
            storage.try_open(storage.join(directory, name))  # raises, and names the link's target
    return Listing(directory, {graph: top[graph], **companions})


def _below(directory: str, entries: list[Entry]) -> Iterator[tuple[str, Entry]]:
    pending = [(entry.name, entry) for entry in entries]
    for name, entry in pending:
        if len(pending) > _MOST_FILES:
            raise LimitError(f"the assets hold more than {_MOST_FILES:,} files.")
        if entry.is_directory:
            children = storage.list_directory(storage.join(directory, name))
            pending += [(f"{name}/{child.name}", child) for child in children]
        else:
            yield name, entry


def read_files(listing: Listing, *, lazy: bool = False) -> Mapping[str, bytes]:
    """By relative path, or empty if the model has been replaced and a file is gone.

    With `lazy`, the graph's large constants stay in its file.
    """
    with listing.unless_replaced():
        return ModelFiles.read(listing.directory, listing.entries, lazy=lazy)
    return {}


async def read_files_async(listing: Listing) -> Mapping[str, bytes]:
    import aiofiles.os

    files: Mapping[str, bytes] = await aiofiles.os.wrap(read_files)(listing)
    return files
