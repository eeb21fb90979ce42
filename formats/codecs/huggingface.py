"""Writes a Hugging Face model directory: `model.safetensors`, or shards and their index.

A new directory appears in one rename. In one that exists, the weights are replaced and every other file
stays: new shards never take the names of old ones, so the old model is whole until the new one is.
"""

import itertools
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from formats import storage
from formats.codecs.safetensors import writer as safetensors
from formats.dtypes import Array
from formats.errors import CheckpointExistsError, already_exists
from formats.layout.index import TensorInfo
from formats.storage.cloud.uploads import cannot_replace

CONFIG = "config.json"
_SINGLE_FILE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
# PyTorch's files count, since accelerate would load those and not ours.
_WEIGHTS = re.compile(r"(model(-\d+-of-\d+)?\.safetensors|pytorch_model(-\d+-of-\d+)?\.bin)(\.index\.json)?")
_COMPANION = re.compile(
    r"(\w+_)?config\.json|(\w+_)?tokenizer\w*\.(json|model(\.v\d+)?)|tekken\.json|special_tokens_map\.json"
    r"|added_tokens\.json|normalizer\.json|vocab[\w-]*\.\w+|merges\.txt|bpe\.codes|chat_template\.\w+"
    r"|(spiece|spm|sentencepiece|tiktoken)[\w.]*\.model|[\w.]+\.(spm|tiktoken)"
    r"|(configuration|modeling|tokenization|processing|image_processing)_\w+\.py"
)
_MOST_COMPANION_BYTES = 1 << 30

refusal = safetensors.refusal


def read_companions(directory: str) -> dict[str, bytes]:
    """The config and tokenizer files in a directory, and the code that they may name."""
    return {
        entry.name: storage.read_file(storage.join(directory, entry.name), _MOST_COMPANION_BYTES)
        for entry in storage.list_directory(directory or ".")
        if not entry.is_directory and _COMPANION.fullmatch(entry.name)
    }


def write_directory(
    destination: str,
    infos: Sequence[TensorInfo],
    arrays: Iterable[Array],
    *,
    overwrite: bool,
    max_shard_bytes: int | None,
    metadata: Mapping[str, str],
    companions: Mapping[str, bytes],
) -> None:
    """Companions that the directory has already are replaced only with `overwrite`."""
    found = storage.stat(destination)
    if found and not found.is_directory:
        raise CheckpointExistsError("it is a file, and this format is a directory. Choose another name.")
    is_new = found is None and not storage.is_url(destination)
    with storage.stage(destination if is_new else storage.join(destination, _SINGLE_FILE)) as stage:
        present = {entry.name for entry in storage.list_directory(destination)}
        old_weights = set(filter(_WEIGHTS.fullmatch, present))
        if old_weights and not overwrite:
            raise already_exists(destination)
        if old_weights & {_SINGLE_FILE, _INDEX} and storage.is_url(destination):
            raise cannot_replace(destination)
        names = [name for name in companions if overwrite or name not in present]
        for name in names:
            Path(stage.directory, name).write_bytes(companions[name])
        shards = _divide(infos, max_shard_bytes)
        names += _write_weights(stage.directory, shards, arrays, metadata, taken=old_weights)
        if is_new:
            stage.commit_directory(names[-1], overwrite=False)
        else:
            stage.commit_files(names, overwrite=overwrite)
        # Shards go last, so that no index is ever without them.
        for name in sorted(old_weights.difference(names), key=lambda name: "-of-" in name):
            storage.delete(storage.join(destination, name))


def _divide(infos: Sequence[TensorInfo], max_shard_bytes: int | None) -> list[list[TensorInfo]]:
    shards: list[list[TensorInfo]] = [[]]
    size = 0
    for info in infos:
        size += safetensors.stored_bytes(info)
        if shards[-1] and max_shard_bytes is not None and size > max_shard_bytes:
            shards.append([])
            size = safetensors.stored_bytes(info)
        shards[-1].append(info)
    return shards


def _write_weights(
    directory: str,
    shards: Sequence[Sequence[TensorInfo]],
    arrays: Iterable[Array],
    metadata: Mapping[str, str],
    taken: set[str],
) -> list[str]:
    """Returns the names of the files. The last is the one that readers look for."""
    names = _shard_names(len(shards), taken) if len(shards) > 1 else [_SINGLE_FILE]
    remaining = iter(arrays)
    for name, shard in zip(names, shards, strict=True):
        part = list(itertools.islice(remaining, len(shard))) if isinstance(arrays, Sequence) else remaining
        safetensors.write_file(os.path.join(directory, name), shard, part, metadata)
    if len(shards) == 1:
        return names
    index = {
        "metadata": {"total_size": sum(safetensors.stored_bytes(info) for shard in shards for info in shard)},
        "weight_map": {info.name: name for name, shard in zip(names, shards, strict=True) for info in shard},
    }
    Path(directory, _INDEX).write_text(json.dumps(index, indent=2) + "\n")
    return [*names, _INDEX]


def _shard_names(count: int, taken: set[str], digits: int = 5) -> list[str]:
    """The count gets another leading zero if the old shards have the usual names."""
    names = [f"model-{number:05d}-of-{count:0{digits}d}.safetensors" for number in range(1, count + 1)]
    return names if taken.isdisjoint(names) else _shard_names(count, taken, digits + 1)
