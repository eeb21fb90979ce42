"""`save`: writes a module as a SavedModel, all or nothing."""

import functools

from formats import storage
from formats.errors import UnsupportedError, located
from formats.interface import GRAPH_FILES, Feed, write_saved_model
from formats.storage import PathLike
from restore.interface import off_loop
from savedmodel.core.module import Module
from savedmodel.exporting.contents import Contents
from savedmodel.exporting.snapshot import ModuleSnapshot, take_snapshot


def save(module: Module, path: PathLike, *, overwrite: bool = False) -> None:
    """Write a SavedModel that this project and TensorFlow both load, with the values as they are now."""
    _write(take_snapshot(module), storage.normalize(path), overwrite)


async def save_async(module: Module, path: PathLike, *, overwrite: bool = False) -> None:
    """Like `save`, off the loop. Cancelling the wait does not stop the write, which is whole or absent."""
    await off_loop(functools.partial(_write, take_snapshot(module), storage.normalize(path), overwrite))


def _write(snapshot: ModuleSnapshot, destination: str, overwrite: bool) -> None:
    with located(destination):
        if storage.split(destination)[1] in GRAPH_FILES and not storage.stat(destination):
            raise UnsupportedError("a SavedModel is a directory. Give its path, without this file name.")
        contents = Contents(snapshot)
        feed = Feed.of(contents.infos, contents.arrays)
        write_saved_model(destination, feed, contents.files, overwrite=overwrite)
