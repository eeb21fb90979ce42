"""Which of a directory's checkpoints it stands for: the one that a library would load, or the only one."""

import re
from collections.abc import Collection, Sequence

from formats import storage
from formats.codecs import table
from formats.discovery import names as file_names
from formats.discovery.other_runs import SAVE_WORD, find_saves
from formats.discovery.survey import UNREADABLE, list_checkpoints, shards_of, visible_names
from formats.errors import CheckpointNotFoundError, bulleted
from formats.storage import Entry

CONFIG = "config.json"  # of a Keras or a Hugging Face model
_INDEX = ".index.json"
_DIFFUSERS = "diffusion_pytorch_model."
_ADAPTER_CONFIG, _PIPELINE_CONFIG = "adapter_config.json", "model_index.json"
# The names under which each library looks for a model, in its own order.
_TRANSFORMERS_NAMES = ("model.safetensors", "pytorch_model.bin")
_DIFFUSERS_NAMES = (f"{_DIFFUSERS}safetensors", f"{_DIFFUSERS}bin")
_PEFT_NAMES = ("adapter_model.safetensors", "adapter_model.bin")
_OPEN_CLIP_NAMES = ("open_clip_model.safetensors", "open_clip_pytorch_model.bin")
_NAMES_BESIDE_CONFIG = (table.KERAS_WEIGHTS, "tf_model.h5")
# A later version, or a second model as accelerate numbers it: no library's convention speaks for these.
_RIVAL = re.compile(r".*\.delta|(pytorch_)?model_[1-9]\.(safetensors|bin)")


def choose_checkpoint(directory: str, entries: Sequence[Entry]) -> str | None:
    """The name to open in a directory that has no graph and no state file. None if it has no checkpoint."""
    names = visible_names(entries)
    choices = _by_convention(directory, names) or _by_content(directory, entries, names)
    if len(choices) > 1:
        for entry in entries:
            if entry.is_broken_link and entry.name in choices:
                storage.open_file(storage.join(directory, entry.name))  # raises, and names the link's target
        raise CheckpointNotFoundError(
            f"the directory holds several checkpoints. Give one of them:{bulleted(choices)}", path=directory
        )
    return choices[0] if choices else None


def _by_convention(directory: str, names: Collection[str]) -> list[str]:
    """What each library would load from these files, with any rivals."""

    def first(order: Sequence[str]) -> list[str]:
        found = [each for each in order if each in names or each + _INDEX in names]
        return [_single_or_index(directory, each, names) for each in found[:1]]

    models = first(_TRANSFORMERS_NAMES) + first(_DIFFUSERS_NAMES) or first(_OPEN_CLIP_NAMES)
    if CONFIG in names:
        models = models or first(_NAMES_BESIDE_CONFIG)
    if _ADAPTER_CONFIG in names:  # Transformers would load the adapter as well, so neither is the model
        models += first(_PEFT_NAMES)
    if not models:
        return []
    # Such an index may name the single file as one of its shards. A variant's starts as its model's does.
    others = [name for name in names if name.endswith(f".safetensors{_INDEX}")]
    if models[0].endswith(".safetensors") and any(
        not name.startswith(models[0].split(".")[0]) for name in others
    ):
        return []
    return models + sorted(filter(_RIVAL.fullmatch, names))


def _single_or_index(directory: str, single: str, names: Collection[str]) -> str:
    """Saving over a model leaves the old one's single file or index. Choose as the writer's loader does."""
    index = single + _INDEX
    if single not in names or index not in names:
        return single if single in names else index
    shards = shards_of(directory, index)
    if single in shards:  # then it may be only a part
        return index if len(shards) > 1 else single
    # Transformers prefers the single file. Diffusers prefers the index, but deletes the shards of an old one.
    return index if single.startswith(_DIFFUSERS) and any(name in names for name in shards) else single


def _by_content(directory: str, entries: Sequence[Entry], names: Collection[str]) -> list[str]:
    found = list_checkpoints(directory, entries)
    if all(format == UNREADABLE for format in found.values()):
        return []
    if all(file_names.is_numbered_shard(name, format) for name, format in found.items()):
        raise CheckpointNotFoundError(
            f"the directory holds shards such as {next(iter(found))}, but not their index.json. Copy it too. "
            "To open one of them alone, give its own path.",
            path=directory,
        )
    if found.keys() == set(_PEFT_NAMES):
        return [_PEFT_NAMES[0]]
    # A pipeline's models lie in its folders, and so may the model that some statistics belong to.
    is_model = any(SAVE_WORD.search(name) and kind not in ("npy", "npz") for name, kind in found.items())
    if _PIPELINE_CONFIG in names or not is_model:
        folders = [entry.name for entry in entries if entry.is_directory and not entry.name.startswith(".")]
        return [
            *found,
            *(f"{name}/" for name in folders if find_saves(storage.join(directory, name), levels=1)),
        ]
    return list(found)
