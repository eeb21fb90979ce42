"""Says why a path opens no checkpoint, and what to do about it."""

import contextlib
import re
from collections.abc import Sequence

from formats import storage
from formats.codecs import table
from formats.codecs.bundle.names import INDEX_SUFFIX, SHARD_SUFFIX
from formats.discovery import names
from formats.errors import CheckpointError, CheckpointNotFoundError, UnsupportedError, bulleted, nearest
from formats.storage import Entry

_WRAPPED_WEIGHTS = re.compile(r"\.(zip|tar|tgz|gz|bz2|xz|zst|7z|rar|nemo|mar|msgpack|pkl)$")


def explain_absent(path: str) -> CheckpointError:
    directory, name = storage.split(path)
    beside = storage.list_names(directory)
    if any(SHARD_SUFFIX.sub("", other) == name != other for other in beside):
        message = (
            f"{name}{INDEX_SUFFIX} is missing, and the data files cannot be read without it. Copy it too."
        )
    elif name in beside:
        message = "it is not a regular file or a directory."
    else:
        prefixes = {other.removesuffix(INDEX_SUFFIX) for other in beside if not SHARD_SUFFIX.search(other)}
        message = f"no such checkpoint, file or directory{nearest(name, sorted(prefixes))}."
    return CheckpointNotFoundError(message, path=path)


def explain_missing_metadata(directory: str) -> CheckpointError:
    return CheckpointNotFoundError(
        f"it is a torch.distributed.checkpoint without its hidden file {names.DISTRIBUTED_METADATA}. "
        "Copy that too; if it was never written, the save did not finish.",
        path=directory or ".",
    )


def explain_no_checkpoint(directory: str, entries: Sequence[Entry]) -> CheckpointError:
    below = [entry.name for entry in entries if entry.is_directory and not entry.name.startswith(".")]
    state = [entry.name for entry in entries if names.is_training_state(entry.name)]
    for entry in entries:
        if entry.name not in state and (error := _explain_file(directory, entry)):
            return error
    hint = f" Try one of its subdirectories:{bulleted([f'{name}/' for name in below])}" if below else ""
    if state:
        hint = f" These hold a trainer's state, and open by their own paths:{bulleted(state)}\n{hint.strip()}"
    return CheckpointNotFoundError(f"the directory holds no checkpoint.{hint.rstrip()}", path=directory)


def _explain_file(directory: str, entry: Entry) -> CheckpointError | None:
    """None unless it looks like a model, or like a part of one."""
    path = storage.join(directory, entry.name)
    if shard := SHARD_SUFFIX.search(path):
        return explain_absent(path[: shard.start()])
    if entry.name.endswith(names.DISTRIBUTED_DATA_SUFFIX):
        return explain_missing_metadata(directory)
    if names.is_data_file(entry.name):
        return CheckpointNotFoundError("the .onnx file that explains it is missing. Copy it too.", path=path)
    format = names.format_by_name(entry.name)
    is_suspect = format not in (None, table.SHARD_INDEX.name) or _WRAPPED_WEIGHTS.search(entry.name)
    if entry.name.startswith(".") or not (is_suspect or entry.is_broken_link):
        return None
    if storage.is_on_hub(path):  # a look inside would download it
        return UnsupportedError("this is the repository's model, in a format that is not read.", path=path)
    if (file := storage.try_open(path)) is None:
        return None
    with contextlib.closing(file):
        return table.explain_unknown(file)
