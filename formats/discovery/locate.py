"""From a path as people give it to the file that describes the checkpoint."""

import contextlib
import os
import re
from collections.abc import Sequence

from formats import storage
from formats.codecs import table
from formats.codecs.bundle.names import INDEX_SUFFIX, SHARD_SUFFIX
from formats.codecs.wrong_files import HEAD_BYTES, explain_impostor, read_head
from formats.discovery.directories import KERAS_CONFIG, V1_SHARD, choose_checkpoint, list_checkpoints
from formats.errors import CheckpointError, CheckpointNotFoundError, bulleted, nearest
from formats.limits import MAX_GRAPH_BYTES, MAX_STATE_BYTES
from formats.storage import Entry, File

GRAPH_FILES = ("saved_model.pb", "saved_model.pbtxt", "saved_model.cpb")
VARIABLES_PREFIX = "variables/variables"
_CACHED_REVISION = "refs/main"


def locate(path: str, *, prefer_directory: bool = False) -> File | None:
    """The open file to read an index from. None for a SavedModel that has no variables."""
    directory, name = storage.split(path)
    if name in GRAPH_FILES and storage.stat(path):
        return _in_saved_model(directory, name)
    if prefer_directory and (entries := storage.list_directory(path)):
        return _in_directory(path, entries)
    companion = SHARD_SUFFIX.search(path) or re.search(r"\.meta$", path)
    file = (companion and storage.try_open(path[: companion.start()] + INDEX_SUFFIX)) or _open_exactly(path)
    if file and file.path == path:
        if companion and table.reader_for(file) is None:
            file.close()
            return _open_prefix(path[: companion.start()]) or _raise_absent(path[: companion.start()])
        if _is_state_file(file):
            file.close()
            return _follow_state(path)
    if file:
        return file
    entries = storage.list_directory(path)
    if entries or ((found := storage.stat(path)) and found.is_directory):
        return _in_directory(path, entries)
    return _open_v1_shard(path) or _raise_absent(path)


def is_unzipped_keras(path: str, located: File) -> bool:
    is_its_weights = located.path == storage.join(path, table.KERAS_WEIGHTS)
    return is_its_weights and storage.stat(storage.join(path, KERAS_CONFIG)) is not None


def _open_exactly(prefix: str) -> File | None:
    return storage.open_first([prefix + INDEX_SUFFIX, prefix])


def _open_v1_shard(prefix: str) -> File | None:
    """The first file of a sharded V1 checkpoint, from its prefix or from TensorFlow's pattern for it."""
    pattern = V1_SHARD.search(prefix) if "?????" in prefix else None
    directory, name = storage.split(prefix[: pattern.start()] if pattern else prefix)
    by_count: dict[str, str] = {}
    for entry in storage.list_directory(directory):
        shard = entry.name.startswith(name) and V1_SHARD.match(entry.name, len(name))
        if shard and (not pattern or pattern[2] in ("?????", shard[2])):
            by_count.setdefault(shard[2], entry.name)
    if len(by_count) > 1:
        choices = bulleted(list(by_count.values()))
        raise CheckpointNotFoundError(
            f"several saves have this prefix. Give one of them:{choices}", path=prefix
        )
    return storage.try_open(storage.join(directory, *by_count.values())) if by_count else None


def _open_prefix(prefix: str) -> File | None:
    return _open_exactly(prefix) or _open_v1_shard(prefix)


def _raise_absent(path: str) -> File:
    directory, name = storage.split(path)
    beside = [entry.name for entry in storage.list_directory(directory)]
    if any(SHARD_SUFFIX.sub("", other) == name != other for other in beside):
        message = (
            f"{name}{INDEX_SUFFIX} is missing, and the data files cannot be read without it. Copy it too."
        )
    elif name in beside:
        message = "it is not a regular file or a directory."
    else:
        prefixes = {other.removesuffix(INDEX_SUFFIX) for other in beside if not SHARD_SUFFIX.search(other)}
        message = f"no such checkpoint, file or directory{nearest(name, sorted(prefixes))}."
    raise CheckpointNotFoundError(message, path=path)


def _is_state_file(file: File) -> bool:
    if file.path.endswith(INDEX_SUFFIX):
        return False
    named = storage.split(file.path)[1] == "checkpoint" and file.size <= MAX_STATE_BYTES
    return (named or b"model_checkpoint_path" in read_head(file)) and table.reader_for(file) is None


def _follow_state(path: str) -> File:
    from formats.discovery import state_file

    directory = storage.split(path)[0]
    recorded = None
    # A save that commits meanwhile may prune the checkpoint that was named a moment ago.
    while recorded != (recorded := state_file.read_state(path).model_checkpoint_path):
        for prefix in state_file.places(directory, recorded):
            if prefix != path and (file := _open_prefix(prefix)):
                return file
    candidates = list_checkpoints(directory, storage.list_directory(directory))
    choices = f" Give one of these instead:{bulleted(candidates)}" if candidates else ""
    raise CheckpointNotFoundError(
        f"the state file names {os.fsdecode(recorded or b'')[:500]!r}, which is missing.{choices}", path=path
    )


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
    if "checkpoint" in names:
        return locate(storage.join(directory, "checkpoint"))
    if chosen := choose_checkpoint(directory, entries):
        return _open_exactly(storage.join(directory, chosen)) or _raise_absent(directory)
    if {"refs", "snapshots"} <= {entry.name for entry in entries}:
        return _in_model_cache(directory)
    raise _explain_no_checkpoint(directory, entries)


def _in_model_cache(directory: str) -> File | None:
    """Hugging Face's cache holds a snapshot for each revision of a model, and notes the current one."""
    revision = os.fsdecode(storage.read_file(storage.join(directory, _CACHED_REVISION), 1024)).strip()
    if not revision.isalnum():
        raise CheckpointNotFoundError(f"{_CACHED_REVISION} names no snapshot. Give one.", path=directory)
    snapshot = storage.join(directory, "snapshots", revision)
    return _in_directory(snapshot, storage.list_directory(snapshot))


def _explain_no_checkpoint(directory: str, entries: Sequence[Entry]) -> CheckpointError:
    for entry in entries:
        path = storage.join(directory, entry.name)
        if shard := SHARD_SUFFIX.search(path):
            _raise_absent(path[: shard.start()])
        is_weights = re.search(r"\.(bin|pth?|ckpt|safetensors|h5|hdf5|keras|npz|tflite|gguf)$", entry.name)
        if is_weights and (file := storage.try_open(path)):
            with contextlib.closing(file):
                return table.explain_unknown(file)
    below = [f"{entry.name}/" for entry in entries if entry.is_directory and not entry.name.startswith(".")]
    hint = f" Try one of its subdirectories:{bulleted(below)}" if below else ""
    return CheckpointNotFoundError(f"the directory holds no checkpoint.{hint}", path=directory)
