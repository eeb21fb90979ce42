"""From a path as people give it to the file that describes the checkpoint."""

import contextlib
import re
from collections.abc import Collection, Sequence

from formats import storage
from formats.codecs import table
from formats.codecs.bundle.names import INDEX_SUFFIX, SHARD_SUFFIX
from formats.codecs.delta.manifest import DELTA_SUFFIX
from formats.codecs.wrong_files import HEAD_BYTES, explain_impostor, read_head
from formats.discovery import diagnosis, hub_cache, orbax, state_file
from formats.discovery.directories import CONFIG, choose_checkpoint
from formats.discovery.names import DISTRIBUTED_DATA_SUFFIX, DISTRIBUTED_METADATA, V1_SHARD
from formats.discovery.names import GRAPH_FILES as GRAPH_FILES
from formats.discovery.state_file import STATE_FILE
from formats.errors import CheckpointNotFoundError, bulleted
from formats.limits import MAX_GRAPH_BYTES, MAX_STATE_BYTES
from formats.storage import Entry, File

VARIABLES_PREFIX = "variables/variables"


def locate(path: str, *, prefer_directory: bool = False) -> File | None:
    """The open file to read an index from. None for a SavedModel that has no variables."""
    directory, name = storage.split(path)
    if name in GRAPH_FILES and storage.stat(path):
        return _in_saved_model(directory, name)
    if prefer_directory and (entries := storage.list_directory(path)):
        return _in_directory(path, entries)
    if name.endswith(DISTRIBUTED_DATA_SUFFIX) and (found := storage.stat(path)) and not found.is_directory:
        if file := storage.try_open(storage.join(directory, DISTRIBUTED_METADATA)):
            return file
        raise diagnosis.explain_missing_metadata(directory)
    companion = SHARD_SUFFIX.search(path) or re.search(r"\.meta$", path)
    file = (companion and storage.try_open(path[: companion.start()] + INDEX_SUFFIX)) or _open_exactly(path)
    if file and file.path == path:
        if companion and table.format_of(file) is None:
            file.close()
            return _found(_open_prefix(path[: companion.start()]), path[: companion.start()])
        if _is_state_file(file):
            file.close()
            return _follow_state(path)
    if file:
        return file
    entries = storage.list_directory(path)
    if entries or ((found := storage.stat(path)) and found.is_directory):
        return _in_directory(path, entries)
    return _found(_open_by_stem(path), path)


def is_unzipped_keras(path: str, located: File) -> bool:
    is_its_weights = located.path == storage.join(path, table.KERAS_WEIGHTS)
    return is_its_weights and storage.stat(storage.join(path, CONFIG)) is not None


def _open_exactly(prefix: str) -> File | None:
    return storage.open_first([prefix + INDEX_SUFFIX, prefix])


def _open_v1_shard(prefix: str) -> File | None:
    """The first file of a sharded V1 checkpoint, from its prefix or from TensorFlow's pattern for it."""
    pattern = V1_SHARD.search(prefix) if "?????" in prefix else None
    directory, name = storage.split(prefix[: pattern.start()] if pattern else prefix)
    by_count: dict[str, str] = {}
    for entry in storage.list_directory(directory, name):
        shard = V1_SHARD.match(entry.name, len(name))
        if shard and (not pattern or pattern[2] in ("?????", shard[2])):
            by_count.setdefault(shard[2], entry.name)
    if len(by_count) > 1:
        choices = bulleted(list(by_count.values()))
        raise CheckpointNotFoundError(
            f"several saves have this prefix. Give one of them:{choices}", path=prefix
        )
    return storage.try_open(storage.join(directory, *by_count.values())) if by_count else None


def _open_by_stem(prefix: str) -> File | None:
    """A delta answers to the prefix that a bundle in its place would have."""
    return storage.try_open(prefix + DELTA_SUFFIX) or _open_v1_shard(prefix)


def _open_prefix(prefix: str) -> File | None:
    return _open_exactly(prefix) or _open_by_stem(prefix)


def _found(file: File | None, path: str) -> File:
    if file is None:
        raise diagnosis.explain_absent(path)
    return file


def _is_state_file(file: File) -> bool:
    if file.path.endswith(INDEX_SUFFIX):
        return False
    named = storage.split(file.path)[1] == STATE_FILE and file.size <= MAX_STATE_BYTES
    return (named or b"model_checkpoint_path" in read_head(file)) and table.format_of(file) is None


def _follow_state(path: str, file_names: Collection[str] | None = None) -> File:
    directory = storage.split(path)[0]
    state = state_file.read(path)
    state_file.check_directory(state, file_names or storage.list_names(directory))
    while True:
        for prefix in state_file.places(directory, state.latest):
            if prefix != path and (file := _open_prefix(prefix)):
                return file
        # A save that commits meanwhile may prune the checkpoint that was named a moment ago.
        tried, state = state, state_file.read(path)
        if state.latest == tried.latest:
            raise state_file.missing_save(state)


def _in_saved_model(directory: str, graph_name: str) -> File | None:
    prefix = storage.join(directory, VARIABLES_PREFIX)
    if file := _open_prefix(prefix):
        return file
    graph_path = storage.join(directory, graph_name)
    graph = storage.read_file(graph_path, MAX_GRAPH_BYTES)
    if error := explain_impostor(graph_path, graph[:HEAD_BYTES]):
        raise error
    # Only a model that restores nothing may lack them; any other is half copied.
    has_shards = any(
        SHARD_SUFFIX.search(each.name) for each in storage.list_directory(storage.split(prefix)[0])
    )
    if has_shards or b"RestoreV2" in graph:
        raise CheckpointNotFoundError(
            f"the SavedModel is incomplete: {VARIABLES_PREFIX}{INDEX_SUFFIX} is missing. Copy it again.",
            path=directory or ".",
        )
    return None


def _in_directory(directory: str, entries: Sequence[Entry]) -> File | None:
    names = [entry.name for entry in entries if not entry.is_directory]
    for name in GRAPH_FILES:
        if name in names:
            return _in_saved_model(directory, name)
    if path := orbax.find_metadata(directory, entries):
        return storage.open_file(path)
    if STATE_FILE in names:
        path = storage.join(directory, STATE_FILE)
        with contextlib.closing(storage.open_file(path)) as file:
            is_state_file = _is_state_file(file)
        if is_state_file:
            return _follow_state(path, names)
    if chosen := choose_checkpoint(directory, entries):
        path = storage.join(directory, chosen)
        return _found(_open_exactly(path), path)
    if hub_cache.is_model_cache(directory, entries):
        snapshot = hub_cache.find_snapshot(directory)
        return _in_directory(snapshot, storage.list_directory(snapshot))
    raise diagnosis.explain_no_checkpoint(directory, entries)
