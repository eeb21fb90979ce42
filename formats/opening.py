"""`formats.open`."""

import abc
import os
from contextlib import ExitStack

from formats import storage
from formats.checkpoint import Checkpoint
from formats.codecs import table
from formats.discovery.locate import is_unzipped_keras, locate
from formats.errors import CheckpointNotFoundError, located
from formats.layout.index import IndexBuilder
from formats.storage import File, PathLike


class Source(os.PathLike[str]):
    """A path that opens its own checkpoint, and so can stand between a reader and the files."""

    @abc.abstractmethod
    def open_checkpoint(self) -> Checkpoint: ...


def open(path: PathLike) -> Checkpoint:
    """Read a checkpoint's metadata. `path` is a prefix, any of its files, or a directory that holds it."""
    if isinstance(path, Source):
        return path.open_checkpoint()
    normalized = storage.normalize(path)
    with located(normalized):
        retries = 8
        while True:
            file = locate(normalized, prefer_directory=os.fsdecode(path).endswith("/"))
            if file is None:
                return Checkpoint(IndexBuilder("bundle", normalized).build(), ExitStack())
            try:
                return _read(file, normalized)
            except CheckpointNotFoundError:
                # If the index has gone too, the save was pruned meanwhile, and a later one may be there.
                if not retries or storage.stat(file.path):
                    raise
                retries -= 1


def _read(file: File, path: str) -> Checkpoint:
    with ExitStack() as resources:
        resources.callback(file.close)
        index = table.read_index(file, resources)
        if index.format == "hdf5" and is_unzipped_keras(path, file):
            index.format = "keras"
        return Checkpoint(index, resources.pop_all())
