"""`formats.open`: finds a path's checkpoint and reads its index, again if a save gets in between."""

import abc
import os
from contextlib import ExitStack

from formats import storage
from formats.checkpoint import Checkpoint
from formats.codecs import table
from formats.discovery.locate import is_unzipped_keras, locate
from formats.errors import CheckpointError, CheckpointNotFoundError, StorageError, located
from formats.layout.index import IndexBuilder
from formats.storage import File, PathLike

_ATTEMPTS = 8


class Source(os.PathLike[str]):
    """A path that opens its own checkpoint, and so can stand between a reader and the files."""

    @abc.abstractmethod
    def open_checkpoint(self) -> Checkpoint: ...


def open(path: PathLike) -> Checkpoint:
    """Read a checkpoint's metadata. `path` is a prefix, any of its files, or a directory that holds it."""
    if isinstance(path, Source):
        return path.open_checkpoint()
    normalized = storage.pin(storage.normalize(path))
    with located(normalized):
        for _ in range(_ATTEMPTS):
            if checkpoint := _try_open(normalized, prefer_directory=os.fsdecode(path).endswith("/")):
                return checkpoint
        raise StorageError("it is being overwritten faster than it can be opened.")


def _try_open(path: str, *, prefer_directory: bool) -> Checkpoint | None:
    """None if a save replaced or pruned the checkpoint meanwhile, so that its files may be of two saves."""
    version, file = storage.local_version(path), None
    try:
        file = locate(path, prefer_directory=prefer_directory)
        if file is None:
            return Checkpoint(IndexBuilder("bundle", path).build(), ExitStack())
        checkpoint = _read(file, path)
    except CheckpointError as error:
        was_pruned = file and isinstance(error, CheckpointNotFoundError) and not storage.stat(file.path)
        if was_pruned or (file and _was_replaced(file)) or storage.local_version(path) != version:
            return None
        raise
    if checkpoint.index.files != [file] and _was_replaced(file):
        checkpoint.close()
        return None
    return checkpoint


def _was_replaced(file: File) -> bool:
    return storage.local_version(file.path) not in (None, file.version)


def _read(file: File, path: str) -> Checkpoint:
    with ExitStack() as resources:
        resources.callback(file.close)
        index = table.read_index(file, resources)
        if index.format == "hdf5" and is_unzipped_keras(path, file):
            index.format = "keras"
        return Checkpoint(index, resources.pop_all())
