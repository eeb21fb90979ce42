"""Orbax's directories: a run holds steps, a step holds items, and an item of arrays has `_METADATA`."""

from collections.abc import Sequence

from formats import storage
from formats.discovery.names import ORBAX_METADATA, ORBAX_STEP_METADATA, is_orbax_file
from formats.errors import CheckpointNotFoundError, UnsupportedError, bulleted
from formats.storage import Entry

_UNFINISHED = ".orbax-checkpoint-tmp"


def find_metadata(directory: str, entries: Sequence[Entry]) -> str | None:
    """The file to open for an item, or for a step with one item of arrays. None for any other directory."""
    names = {entry.name for entry in entries if not entry.is_directory}
    if not any(map(is_orbax_file, names)):
        return None
    if any(_UNFINISHED in name for name in directory.split("/")[-2:]):
        raise CheckpointNotFoundError("Orbax has not finished this save. Give another step.", path=directory)
    if ORBAX_METADATA in names:
        return storage.join(directory, ORBAX_METADATA)
    folders = [entry.name for entry in entries if entry.is_directory and ORBAX_STEP_METADATA in names]
    items = [name for name in folders if storage.stat(storage.join(directory, name, ORBAX_METADATA))]
    if len(items) == 1:
        return storage.join(directory, items[0], ORBAX_METADATA)
    if items:
        problem = f"the step holds several items. Give one of them:{bulleted([f'{name}/' for name in items])}"
        raise CheckpointNotFoundError(problem, path=directory)
    raise UnsupportedError(
        f"it is an Orbax checkpoint without the file {ORBAX_METADATA}. If that was left out of a copy, "
        "copy it too. Otherwise restore it with orbax.checkpoint, and save it again.",
        path=directory,
    )
