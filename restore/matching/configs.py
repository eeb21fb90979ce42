"""A checkpoint's JSON configs. They lie beside it, or are in its metadata under their files' names."""

import json
from typing import Any

from formats import storage
from formats.checkpoint import Checkpoint
from formats.errors import CorruptCheckpointError
from formats.layout import vouching

_MOST_BYTES = 16 << 20


def read(checkpoint: Checkpoint, name: str, *, verify: bool) -> dict[str, Any] | None:
    """None if it has none. A delta's record goes first, since the file may be another version's."""
    index = checkpoint.index
    if index.format == "tensors":
        return None
    record = index.metadata.get(name)
    found = None if record and index.format == "delta" else read_beside(checkpoint.path, name, verify=verify)
    return _parse(record, checkpoint.path) if record and found is None else found


def read_beside(path: str, name: str, *, verify: bool) -> dict[str, Any] | None:
    """None if the directory of `path` has no such file."""
    if not (file := storage.try_open(place := storage.join(storage.split(path)[0], name))):
        return None
    file.close()
    return _parse((vouching.read_file if verify else storage.read_file)(place, _MOST_BYTES), place)


def _parse(text: str | bytes, path: str) -> dict[str, Any]:
    try:
        return dict(json.loads(text))
    except (TypeError, ValueError, RecursionError) as error:
        raise CorruptCheckpointError(f"the config is no JSON object: {error}.", path=path) from None
