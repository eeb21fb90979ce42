"""Writes a Hugging Face model directory: one safetensors file, or shards and their index.

A new directory appears in one rename. In one that exists, the weights are replaced, and so are the
settings that extend a replaced config. New shards never take the names of old ones, so the old model is whole
until the new one is.
"""

import json
import re
from collections.abc import Collection, Mapping, Sequence, Set

from formats import storage
from formats.codecs.safetensors import writer as safetensors
from formats.codecs.writer import WriteRequest
from formats.errors import CheckpointNotFoundError, UnsupportedError, already_exists, cannot_replace
from formats.storage import Stage

CONFIG, ADAPTER_CONFIG, PIPELINE_CONFIG = "config.json", "adapter_config.json", "model_index.json"
GENERATION_CONFIG = "generation_config.json"
SINGLE_FILE = "model.safetensors"
MOST_COMPANION_BYTES = 1 << 30
_DIFFUSERS_STEM, _PEFT_STEM = "diffusion_pytorch_model", "adapter_model"
# PyTorch's files count, since accelerate would load those and not ours.
MODEL_WEIGHTS = re.compile(
    rf"((model|{_DIFFUSERS_STEM})(-\d+-of-\d+)?\.safetensors"
    rf"|(pytorch_model|{_DIFFUSERS_STEM})(-\d+-of-\d+)?\.bin)(\.index\.json)?"
)
ADAPTER_WEIGHTS = re.compile(rf"{_PEFT_STEM}\.(safetensors|bin)")
# Also as a variant, such as `model.fp16.safetensors`, or as a delta.
ANY_MODEL_WEIGHTS = re.compile(
    rf"(model|pytorch_model|{_DIFFUSERS_STEM})(-\d+-of-\d+)?(\..+)?"
    r"\.(safetensors|bin|delta)(\.index(\..+)?\.json)?"
)
ANY_ADAPTER_WEIGHTS = re.compile(rf"{_PEFT_STEM}(\..+)?\.(safetensors|bin|delta)")
MODEL_DELTAS, ADAPTER_DELTA = {"model.delta", f"{_DIFFUSERS_STEM}.delta"}, f"{_PEFT_STEM}.delta"
_CONFIG_EXTENSIONS = re.compile(r"(generation|quantize|quantization|(hf_)?quant)_config\.json")

refusal = safetensors.refusal


def is_adapter(names: Sequence[str]) -> bool:
    """Whether these are names as PEFT stores them."""
    return bool(names) and all(name.startswith(("base_model.", "prompt_embeddings")) for name in names)


def needed_files(missing: Collection[str], present: Collection[str]) -> list[str]:
    """Those of a directory's missing files without which its other files would load as another model.

    People leave out a README, a tokenizer, other variants and formats, or all but the weights, on purpose.
    """
    has_model = any(map(ANY_MODEL_WEIGHTS.fullmatch, present))
    has_adapter = any(map(ANY_ADAPTER_WEIGHTS.fullmatch, present))
    needed = set()
    if has_model and CONFIG in present:
        needed |= {GENERATION_CONFIG, ADAPTER_CONFIG}
    if has_model and ADAPTER_CONFIG in present:  # or else the adapter goes on the base that it names
        needed.add(CONFIG)
    if ADAPTER_CONFIG in present and not has_adapter and not MODEL_DELTAS.intersection(present):
        needed.update(filter(ADAPTER_WEIGHTS.fullmatch, missing))
    return sorted(needed.intersection(missing))


def missing_file(path: str, listing: str) -> CheckpointNotFoundError:
    return CheckpointNotFoundError(
        f"it is missing, though {listing} lists it, and the model is not the same without it. "
        "Copy it again, or, if it was left out on purpose, take it out of that list.",
        path=path,
    )


def write(stage: Stage, request: WriteRequest) -> Sequence[str]:
    """Companions that the directory has already are replaced only with `overwrite`."""
    destination, present = request.destination, set(storage.list_names(request.destination))
    companions = {
        name: data
        for name, data in request.companions.items()
        if request.overwrite or not storage.stat(storage.join(destination, name))
    }
    stem = _choose_stem(request, companions, present)
    single, index_name = f"{stem}.safetensors", f"{stem}.safetensors.index.json"
    old_weights = _old_weights(stem, present)
    if old_weights and not request.overwrite:
        raise already_exists(destination)
    if old_weights & {single, index_name} and storage.is_url(destination):
        raise cannot_replace(destination)
    shards = request.feed.divide(request.max_shard_bytes, safetensors.stored_bytes)
    if len(shards) > 1 and stem == _PEFT_STEM:
        raise UnsupportedError("PEFT loads an adapter from one file only. Do not pass max_shard_bytes=.")
    for name, data in companions.items():
        storage.create_file(stage, name, data)
    names = _shard_names(stem, len(shards), old_weights) if len(shards) > 1 else [single]
    for name, shard in zip(names, shards, strict=True):
        safetensors.write_file(stage, name, shard, request.metadata)
    if len(shards) > 1:
        files = {info.name: name for name, shard in zip(names, shards, strict=True) for info in shard.infos}
        total = sum(map(safetensors.stored_bytes, request.feed.infos))
        index = json.dumps({"metadata": {"total_size": total}, "weight_map": files}, indent=2)
        storage.create_file(stage, index_name, f"{index}\n".encode())
        names.append(index_name)
    # Shards go last, so that no index is ever without them.
    stale = sorted(old_weights.difference(names), key=lambda name: "-of-" in name)
    if old_weights and CONFIG in companions:  # the old model's would override the new config
        stale[:0] = sorted(filter(_CONFIG_EXTENSIONS.fullmatch, present - companions.keys()))
    return [storage.join(destination, name) for name in stale]


def _old_weights(stem: str, present: set[str]) -> set[str]:
    if stem != _PEFT_STEM:
        return {name for name in present if MODEL_WEIGHTS.fullmatch(name) or name in MODEL_DELTAS}
    deltas = {ADAPTER_DELTA} if CONFIG in present else {ADAPTER_DELTA, *MODEL_DELTAS}
    return {name for name in present if ADAPTER_WEIGHTS.fullmatch(name) or name in deltas}


def _choose_stem(request: WriteRequest, companions: Mapping[str, bytes], present: Set[str]) -> str:
    """Each library looks for its own file name. The config that the directory will have tells which it is."""
    if PIPELINE_CONFIG in present:
        raise UnsupportedError("it is a Diffusers pipeline. Give the folder of one component, such as unet.")
    if ADAPTER_CONFIG in {*companions, *present} and is_adapter([each.name for each in request.feed.infos]):
        return _PEFT_STEM
    if any(map(ADAPTER_WEIGHTS.fullmatch, present - request.companions.keys())):
        raise UnsupportedError(
            "it holds a PEFT adapter, which from_pretrained would apply to the new weights. "
            "Move the adapter, or choose another directory."
        )
    config = companions.get(CONFIG, b"")
    if not config and CONFIG in present:
        config = storage.read_file(storage.join(request.destination, CONFIG), MOST_COMPANION_BYTES)
    is_diffusers = b'"_diffusers_version"' in config and b'"transformers_version"' not in config
    return _DIFFUSERS_STEM if is_diffusers else "model"


def _shard_names(stem: str, count: int, taken: set[str], digits: int = 5) -> list[str]:
    """The count gets another leading zero if the old shards have the usual names."""
    names = [f"{stem}-{number:05d}-of-{count:0{digits}d}.safetensors" for number in range(1, count + 1)]
    return names if taken.isdisjoint(names) else _shard_names(stem, count, taken, digits + 1)
