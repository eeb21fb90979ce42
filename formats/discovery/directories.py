"""Which of a directory's checkpoints it stands for. docs/paths.md gives the order."""

import re
import warnings
from collections.abc import Collection, Sequence

from formats import storage
from formats.codecs import table
from formats.discovery import names as file_names
from formats.discovery.survey import list_checkpoints, shards_of, visible_names
from formats.errors import CheckpointNotFoundError, bulleted, printable
from formats.storage import Entry

CONFIG = "config.json"  # of a Keras or a Hugging Face model
_INDEX = ".index.json"
_DIFFUSERS = "diffusion_pytorch_model."
_SAFETENSORS_NAMES = ("model.safetensors", f"{_DIFFUSERS}safetensors")
_PYTORCH_NAMES = ("pytorch_model.bin", f"{_DIFFUSERS}bin")
_MODEL_STEMS = ("model", "tf_model", "diffusion_pytorch_model", "consolidated")
_WEIGHTS_WORD = re.compile("model|weight|param|embed", re.IGNORECASE)
_WHOLE_MODEL_NAME = re.compile(r"[^.].*\.(pth?|ckpt|gguf|onnx)")
_MOST_POINTER_BYTES = 200
# Files of these formats often lie beside another copy of the model, or hold a trainer's state.
_SECONDARY_FORMATS = ("pytorch", "pytorch-dcp", "gguf", "onnx")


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
    indexes = sorted(name for name in names if name.endswith(f".safetensors{_INDEX}"))
    for single in _SAFETENSORS_NAMES:
        # An index of a variant, such as model.fp16.safetensors.index.json, does not displace the plain file.
        has_other_index = not all(name.startswith(single.removesuffix("safetensors")) for name in indexes)
        if single + _INDEX in names or (single in names and not has_other_index):
            return [_single_or_index(directory, single, names)]
    is_keras = table.KERAS_WEIGHTS in names and CONFIG in names
    return indexes or ([table.KERAS_WEIGHTS] if is_keras else [])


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
    arrays = [name for name, format in found.items() if format == table.NPY.name]
    secondary = [name for name, format in found.items() if format in _SECONDARY_FORMATS]
    primary = [name for name, format in found.items() if format not in (*_SECONDARY_FORMATS, table.NPY.name)]
    # A bare array beside a model is most often a sample or a list of labels.
    choices = primary or secondary or arrays
    if not primary or (len(primary) > 1 and CONFIG in names):
        for single in _PYTORCH_NAMES:
            if single in names or single + _INDEX in names:
                return [_single_or_index(directory, single, names)]
    if choices and all(file_names.is_numbered_shard(name, found[name]) for name in choices):
        raise CheckpointNotFoundError(
            f"the directory holds shards such as {choices[0]}, but not their index.json. Copy it too. "
            "To open one of them alone, give its own path.",
            path=directory,
        )
    if len(primary) > 1:
        return [*primary, *secondary]
    if not secondary:
        return choices
    if primary:
        if not _is_same_model(primary[0], secondary):
            _warn_of_others(directory, primary[0], secondary)
        return primary
    # An earlier release opened a single array, whatever lay beside it.
    if len(arrays) == 1 and (len(secondary) > 1 or _may_be_weights(arrays[0], secondary[0], entries)):
        _warn_of_others(directory, arrays[0], secondary)
        return arrays
    return [*secondary, *_failed_downloads(entries, secondary)]


def _may_be_weights(array: str, other: str, entries: Sequence[Entry]) -> bool:
    sizes = {entry.name: entry.size for entry in entries}
    return _WEIGHTS_WORD.search(array) is not None or sizes[array] > sizes.get(other, 0) > 0


def _failed_downloads(entries: Sequence[Entry], found: Sequence[str]) -> list[str]:
    """Files that are named as models, but are empty or Git LFS pointers. One of them may be what is meant."""
    known = set(map(file_names.without_part_number, found))
    return [
        entry.name
        for entry in entries
        if _WHOLE_MODEL_NAME.fullmatch(entry.name)
        and not entry.is_directory
        and entry.size <= _MOST_POINTER_BYTES
        and not file_names.is_training_state(entry.name)
        and file_names.without_part_number(entry.name) not in known
    ]


def _is_same_model(name: str, others: Sequence[str]) -> bool:
    """Whether its name marks it as the model, and not as statistics, a sample or an adapter beside it."""
    stems = {*_MODEL_STEMS, *(other.partition(".")[0] for other in others)}
    return name.partition(".")[0] in stems


def _warn_of_others(directory: str, chosen: str, others: Sequence[str]) -> None:
    message = f"{printable(directory)}: opening {chosen!r}. For one of {others}, give its path."
    warnings.warn(message, RuntimeWarning, stacklevel=1)
