"""`save`: writes a module as a SavedModel, all or nothing."""

import functools
import os
from collections.abc import Mapping

from formats import storage
from formats.codecs.bundle.writer import write_files
from formats.discovery.locate import GRAPH_FILES, VARIABLES_PREFIX
from formats.errors import CheckpointExistsError, UnsupportedError, already_exists, located
from formats.storage import PathLike
from formats.storage.cloud.uploads import cannot_replace
from restore.interface import off_loop
from savedmodel.core.module import Module
from savedmodel.exporting.contents import Contents
from savedmodel.exporting.snapshot import Snapshot, take_snapshot
from savedmodel.loading.messages import BINARY_GRAPH


def save(module: Module, path: PathLike, *, overwrite: bool = False) -> None:
    """Write a SavedModel that this project and TensorFlow both load, with the values as they are now."""
    _write(take_snapshot(module), storage.normalize(path), overwrite)


async def save_async(module: Module, path: PathLike, *, overwrite: bool = False) -> None:
    """Like `save`, off the loop. Cancelling the wait does not stop the write, which is whole or absent."""
    await off_loop(functools.partial(_write, take_snapshot(module), storage.normalize(path), overwrite))


def _write(snapshot: Snapshot, destination: str, overwrite: bool) -> None:
    with located(destination):
        if storage.split(destination)[1] in GRAPH_FILES and not storage.stat(destination):
            raise UnsupportedError("a SavedModel is a directory. Give its path, without this file name.")
        contents = Contents(snapshot)
        with storage.stage(destination) as stage:
            _check_destination(destination, overwrite)
            _stage_files(stage.directory, contents.files)
            if contents.infos:
                prefix = os.path.join(stage.directory, VARIABLES_PREFIX)
                os.mkdir(os.path.dirname(prefix))
                write_files(prefix, contents.infos, contents.arrays())
            stage.commit_directory(BINARY_GRAPH, overwrite=overwrite)


def _check_destination(destination: str, overwrite: bool) -> None:
    found = storage.stat(destination)
    names = {entry.name for entry in storage.list_directory(destination)}
    if not names and (found is None or found.is_directory):
        return
    # What is left of a save that never got its graph may be replaced too.
    if not names or (names.isdisjoint(GRAPH_FILES) and not names <= {"variables", "assets", "assets.extra"}):
        raise CheckpointExistsError(
            "it exists and is not a SavedModel, so it is never replaced. Choose another name."
        )
    if storage.is_url(destination):  # where a dead writer's files lie in place, and need no permission
        if not names.isdisjoint(GRAPH_FILES):
            raise cannot_replace(destination)
    elif not overwrite:
        raise already_exists(destination)


def _stage_files(directory: str, files: Mapping[str, bytes]) -> None:
    for name, data in files.items():
        path = os.path.join(directory, name)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "wb") as file:
            file.write(data)
