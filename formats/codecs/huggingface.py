"""Writes a Hugging Face model directory: `model.safetensors`, or shards and their index.

A new directory appears in one rename. In one that exists, the weights are replaced and every other file
stays: new shards never take the names of old ones, so the old model is whole until the new one is.
"""

import json
import re
from collections.abc import Sequence

from formats import storage
from formats.codecs.safetensors import writer as safetensors
from formats.codecs.writer import WriteRequest
from formats.errors import already_exists, cannot_replace
from formats.storage import Stage

CONFIG = "config.json"
SINGLE_FILE = "model.safetensors"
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


def write(stage: Stage, request: WriteRequest) -> Sequence[str]:
    """Companions that the directory has already are replaced only with `overwrite`."""
    destination = request.destination
    old_weights = set(filter(_WEIGHTS.fullmatch, storage.list_names(destination)))
    if old_weights and not request.overwrite:
        raise already_exists(destination)
    if old_weights & {SINGLE_FILE, _INDEX} and storage.is_url(destination):
        raise cannot_replace(destination)
    for name, data in request.companions.items():
        if request.overwrite or not storage.stat(storage.join(destination, name)):
            storage.create_file(stage, name, data)
    shards = request.feed.divide(request.max_shard_bytes, safetensors.stored_bytes)
    names = _shard_names(len(shards), old_weights) if len(shards) > 1 else [SINGLE_FILE]
    for name, shard in zip(names, shards, strict=True):
        safetensors.write_file(stage, name, shard, request.metadata)
    if len(shards) > 1:
        files = {info.name: name for name, shard in zip(names, shards, strict=True) for info in shard.infos}
        total = sum(map(safetensors.stored_bytes, request.feed.infos))
        index = json.dumps({"metadata": {"total_size": total}, "weight_map": files}, indent=2)
        storage.create_file(stage, _INDEX, f"{index}\n".encode())
        names.append(_INDEX)
    # Shards go last, so that no index is ever without them.
    stale = sorted(old_weights.difference(names), key=lambda name: "-of-" in name)
    return [storage.join(destination, name) for name in stale]


def _shard_names(count: int, taken: set[str], digits: int = 5) -> list[str]:
    """The count gets another leading zero if the old shards have the usual names."""
    names = [f"model-{number:05d}-of-{count:0{digits}d}.safetensors" for number in range(1, count + 1)]
    return names if taken.isdisjoint(names) else _shard_names(count, taken, digits + 1)
