"""Which of a directory's files are checkpoints, and which of those the directory stands for."""

import contextlib
import re
from collections.abc import Sequence

from formats import storage
from formats.codecs import table
from formats.codecs.bundle.names import INDEX_SUFFIX, SHARD_SUFFIX
from formats.errors import CheckpointNotFoundError, CorruptCheckpointError, bulleted
from formats.storage import Entry, File

KERAS_CONFIG = "config.json"
V1_SHARD = re.compile(r"-(\d{5}|\?{5})-of-(\d{5}|\?{5})$")
_NUMBERED_SHARD = re.compile(r"-\d{5}-of-(?!00001)\d{5}\.(safetensors|h5)$")


def choose_checkpoint(directory: str, entries: Sequence[Entry]) -> str | None:
    """The name to open in a directory that has no graph and no state file. None if it has no checkpoint."""
    names = _by_convention(_file_names(entries)) or list_checkpoints(directory, entries)
    if names and all(map(_NUMBERED_SHARD.search, names)):
        raise CheckpointNotFoundError(
            f"the directory holds shards such as {names[0]}, but not their index.json. Copy it too.",
            path=directory,
        )
    if len(names) > 1:
        raise CheckpointNotFoundError(
            f"the directory holds several checkpoints. Give one of them:{bulleted(names)}", path=directory
        )
    return names[0] if names else None


def _file_names(entries: Sequence[Entry]) -> list[str]:
    """Without hidden ones, such as the `._NAME` that macOS leaves beside each file that it copies."""
    return [entry.name for entry in entries if not entry.is_directory and not entry.name.startswith(".")]


def _by_convention(names: Sequence[str]) -> list[str]:
    if "model.safetensors.index.json" in names:
        return ["model.safetensors.index.json"]
    if indexes := [name for name in names if name.endswith(".safetensors.index.json")]:
        return indexes
    if "model.safetensors" in names:
        return ["model.safetensors"]
    return [table.KERAS_WEIGHTS] if {table.KERAS_WEIGHTS, KERAS_CONFIG} <= set(names) else []


def list_checkpoints(directory: str, entries: Sequence[Entry]) -> list[str]:
    """The checkpoints among a directory's files, by the names that open them."""
    found: dict[str, str] = {}  # all the files of a V1 checkpoint share a key
    arrays: list[str] = []
    shards: set[str] = set()
    for name in _file_names(entries):
        key = V1_SHARD.sub(r"-of-\2", name)
        if SHARD_SUFFIX.search(name) or key in found or name in shards:
            continue
        if name.endswith(INDEX_SUFFIX):
            found[key] = name.removesuffix(INDEX_SUFFIX)
        elif file := storage.try_open(storage.join(directory, name)):
            with contextlib.closing(file):
                reader = table.reader_for(file)
                if reader is table.NPY:
                    arrays.append(name)
                elif reader and (members := _members(file, reader)) is not None:
                    found[key] = name
                    shards.update(members)
    # A bare array beside a model is a sample or a label list.
    return [name for name in found.values() if name not in shards] or arrays


def _members(file: File, reader: table.Format) -> list[str] | None:
    """The other files that belong to this one. None if it turns out to hold something else than weights."""
    with contextlib.suppress(CorruptCheckpointError):  # opening it will tell of the damage
        if reader is table.SHARD_INDEX:
            from formats.codecs import shards

            names = shards.read_weight_map(file).shards
            return None if any(name.endswith((".bin", ".msgpack")) for name in names) else names
    return []
