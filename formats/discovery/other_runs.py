"""Finds the saves that other tools have left in a directory, however those tools nest them."""

import contextlib
import re

from formats import storage
from formats.codecs import table
from formats.discovery import names, state_file
from formats.discovery.nearby import list_children
from formats.errors import CheckpointError

_MOST_LEVELS = 7  # Hydra puts Lightning's lightning_logs/version_0/checkpoints below outputs/DATE/TIME
_MOST_DIRECTORIES = 5000  # on each level
_MOST_OPENED = 200
SAVE_WORD = re.compile("model|ckpt|checkpoint|weights|params|snapshot", re.IGNORECASE)
_GENERAL_SUFFIX = re.compile(r"\.(bin|npz|npy|pkl|pickle|tar|zip)$")  # logs and data have these too
_PICKLED_STEP = re.compile(r"^((train_)?state|step|epoch|iter)[-_]?\d*\.(pkl|pickle)$")
_OTHER_SAVE = re.compile(r"^checkpoint_\d+$|\.(index|pdparams|nemo|weights\.json)$")  # the first is Flax's
_LOG = re.compile(r"tfevents|\.(log|txt|out|err|jsonl?|csv|tsv|ya?ml|toml|md|py|sh|png|jpe?g|html|wandb)$")


def find_saves(directory: str, *, but_steps: str = "", levels: int = _MOST_LEVELS) -> list[str]:
    """The saves on the nearest level that has any, by relative path. Empty for a folder of logs.

    `but_steps` is the stem of the directory's own steps, which do not count.
    """
    level, unknown = [""], list[str]()
    for _ in range(levels):
        places = [storage.join(directory, each).rstrip("/") for each in level]
        found, below = [], []
        for place, listing in zip(level, storage.overlapped(directory, list_children, places), strict=True):
            own = {} if place else dict(state_file.step_files(but_steps, listing.files))
            files = sorted(set(listing.files).difference(own))
            if any(map(names.marks_directory, files)):
                found.append(place or ".")
                continue
            files = [name for name in files if not name.startswith(".") and name != "training_args.bin"]
            found += [storage.join(place, name) for name in files if _is_named_as_save(name)]
            unknown += [storage.join(place, name) for name in files if _may_be_save(name)]
            below += [storage.join(place, name) for name in sorted(listing.directories)]
        if found:
            return found
        level = below[:_MOST_DIRECTORIES]
    return [each for each in unknown[:_MOST_OPENED] if _is_torch_save(storage.join(directory, each))]


def _is_named_as_save(name: str) -> bool:
    if _GENERAL_SUFFIX.search(name):
        return bool(SAVE_WORD.search(name) or _PICKLED_STEP.search(name))
    return names.is_model_name(name) or _OTHER_SAVE.search(name) is not None


def _may_be_save(name: str) -> bool:
    return not _LOG.search(name) and not names.is_data_file(name)


def _is_torch_save(path: str) -> bool:
    """`torch.save` takes any name."""
    if storage.is_on_hub(path):  # where a look inside would download it
        return False
    with contextlib.suppress(CheckpointError), contextlib.closing(storage.open_file(path)) as file:
        row = table.format_of(file)
        return row is not None and row.name == "pytorch"
    return False
