"""Reads all of a SavedModel that is not its checkpoint, so that saving it again needs no old directory."""

from collections.abc import Iterator
from typing import NamedTuple

from formats import storage
from formats.codecs.bundle.names import INDEX_SUFFIX
from formats.discovery.locate import GRAPH_FILES
from formats.errors import CheckpointNotFoundError, LimitError, StorageError, located
from formats.limits import MAX_GRAPH_BYTES
from formats.storage import Entry, PathLike
from savedmodel.loading import messages

# The fingerprint is left out: it describes the weights as they were, and nothing checks it.
_COMPANIONS = ("assets", "assets.extra", "keras_metadata.pb")
_MOST_FILES = 100_000


class Listing(NamedTuple):
    directory: str
    entries: dict[str, Entry]
    """By relative path, with the graph first."""

    def is_current(self) -> bool:
        """False if another save has taken the directory's place since it was listed."""
        name, entry = next(iter(self.entries.items()))
        found = storage.stat(storage.join(self.directory, name))
        return found is not None and found.version == entry.version


def list_model(path: PathLike) -> Listing:
    """`path` is the model's directory, or its graph file."""
    directory = storage.normalize(path)
    if storage.split(directory)[1] in GRAPH_FILES:
        directory = storage.split(directory)[0] or "."
    with located(directory):
        top = {entry.name: entry for entry in storage.list_directory(directory)}
        if not (top or storage.stat(directory) or storage.stat(directory + INDEX_SUFFIX)):
            raise CheckpointNotFoundError("no such directory.")
        versions = [name for name, entry in top.items() if entry.is_directory and name.isdecimal()]
        if versions and top.keys().isdisjoint(GRAPH_FILES):
            example = storage.join(directory, max(versions, key=int))
            raise CheckpointNotFoundError(f"it holds versions, and is no SavedModel itself. Try {example!r}.")
        graph = messages.graph_name(top)
        messages.check_graph_size(top[graph].size)
        companions = _below(directory, [top[name] for name in _COMPANIONS if name in top])
        return Listing(directory, {graph: top[graph], **dict(companions)})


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


def read_files(listing: Listing) -> dict[str, bytes]:
    return {
        name: storage.read_file(storage.join(listing.directory, name), MAX_GRAPH_BYTES)
        for name in listing.entries
    }


async def read_files_async(listing: Listing) -> dict[str, bytes]:
    import asyncio

    import aiofiles

    files = {}
    for name, entry in listing.entries.items():
        path = storage.join(listing.directory, name)
        # The storage layer knows buckets, and refuses what is oversized or, like a pipe, has no size.
        if storage.is_url(path) or not 0 < entry.size <= MAX_GRAPH_BYTES:
            files[name] = await asyncio.to_thread(storage.read_file, path, MAX_GRAPH_BYTES)
            continue
        try:
            async with aiofiles.open(path, "rb") as file:
                files[name] = await file.read()
        except OSError as error:
            raise StorageError(f"cannot read it: {error.strerror or error}.", path=path) from error
    return files
