"""Which of a directory's files are checkpoints."""

import contextlib
from collections.abc import Sequence

from formats import storage
from formats.codecs import shards, table
from formats.codecs.bundle.names import INDEX_SUFFIX
from formats.discovery import names
from formats.errors import CorruptCheckpointError
from formats.storage import Entry

UNREADABLE = "unreadable"
"""Stands for the format of a file that is only named as a model, such as a failed download."""

_MOST_POINTER_BYTES = 200


def visible_names(entries: Sequence[Entry]) -> set[str]:
    """The files, without hidden ones such as the `._NAME` that macOS leaves beside each that it copies."""
    return {entry.name for entry in entries if not entry.is_directory and not entry.name.startswith(".")}


def list_checkpoints(directory: str, entries: Sequence[Entry]) -> dict[str, str]:
    """The format of each, by the name that opens it. A checkpoint of several files is listed once."""
    wanted = visible_names(entries) | {names.DISTRIBUTED_METADATA}
    found: dict[str, tuple[str, str]] = {}
    parts: set[str] = set()
    for entry in entries:
        name, key = entry.name, names.without_part_number(entry.name)
        if (
            name not in wanted
            or entry.is_directory
            or names.is_data_file(name)
            or key in found
            or name in parts
        ):
            continue
        format = _format_of(directory, entry)
        if format == table.SHARD_INDEX.name and not entry.is_broken_link:
            members = shards_of(directory, name)
            parts.update(members)
            format = _format_of_shards(members)
        elif format is None and _may_be_model(entry):
            format = UNREADABLE
        if format and not (format in ("pytorch", UNREADABLE) and names.is_training_state(name)):
            found[key] = name.removesuffix(INDEX_SUFFIX), format
    return {name: format for name, format in found.values() if name not in parts}


def _may_be_model(entry: Entry) -> bool:
    is_stub = (
        entry.name.endswith((".bin", ".npz")) and entry.size <= _MOST_POINTER_BYTES and "model" in entry.name
    )
    return is_stub or names.is_model_name(entry.name)


def _format_of(directory: str, entry: Entry) -> str | None:
    if entry.is_broken_link or storage.is_on_hub(directory) or entry.name.endswith(INDEX_SUFFIX):
        return names.format_by_name(entry.name)
    if (file := storage.try_open(storage.join(directory, entry.name))) is None:
        return None
    with contextlib.closing(file):
        row = table.format_of(file)
    return row.name if row else None


def shards_of(directory: str, index_name: str) -> list[str]:
    """The files that a shard index names. Empty if it is damaged, which opening it will tell."""
    with (
        contextlib.suppress(CorruptCheckpointError),
        contextlib.closing(storage.open_file(storage.join(directory, index_name))) as file,
    ):
        return shards.read_weight_map(file).shards
    return []


def _format_of_shards(members: Sequence[str]) -> str:
    is_flax = any(name.endswith(".msgpack") for name in members)
    return UNREADABLE if is_flax else table.SHARD_INDEX.name
