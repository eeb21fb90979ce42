"""A JSON index that spreads a model over several safetensors, PyTorch or HDF5 files."""

import functools
import json
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple, TypeAlias

from formats import storage
from formats.codecs.siblings import open_siblings
from formats.codecs.wrong_files import HEAD_BYTES, explain_impostor
from formats.errors import CorruptCheckpointError, UnsupportedError, bulleted
from formats.layout.index import Index, check_count, concatenate
from formats.limits import MAX_INDEX_BYTES
from formats.storage import File

ReadShard: TypeAlias = Callable[[File, ExitStack], Index]


class WeightMap(NamedTuple):
    """What an index says."""

    places: dict[str, list[str]]  # the shards of each tensor; Keras lists groups, which may span several
    shards: list[str]


def read_weight_map(file: File) -> WeightMap:
    data = storage.read_whole(file, MAX_INDEX_BYTES)
    if error := explain_impostor(file.path, data[:HEAD_BYTES]):
        raise error
    check_count(data.count(b'.safetensors"'), file.path)  # before parsing so many
    try:
        document = json.loads(data, object_pairs_hook=functools.partial(_without_conflicts, file))
    except (ValueError, RecursionError) as error:
        raise _invalid(file, f"is not valid JSON ({error})") from None
    weight_map = document.get("weight_map") if isinstance(document, dict) else None
    if not isinstance(weight_map, dict):
        raise _invalid(file, "has no weight_map")
    places = {key: value if isinstance(value, list) else [value] for key, value in weight_map.items()}
    for key, names in places.items():
        if not names or not all(isinstance(name, str) for name in names):
            raise _invalid(file, f"gives no file name for {key!r}")
    return WeightMap(places, sorted({name for names in places.values() for name in names}))


def _without_conflicts(file: File, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A damaged name that becomes another's would hide a tensor, and with it perhaps a whole shard."""
    entries = dict(pairs)
    for key, value in pairs if len(entries) < len(pairs) else ():
        if entries[key] != value:
            raise _invalid(file, f"has two entries for {key!r}")
    return entries


def _invalid(file: File, problem: str) -> CorruptCheckpointError:
    return CorruptCheckpointError(f"the shard index {problem}. Repair it, or copy it again.", path=file.path)


def read_index(file: File, resources: ExitStack, read_shard: ReadShard) -> Index:
    places, names = read_weight_map(file)
    if not names:
        raise _invalid(file, "has an empty weight_map")
    shards = _read_shards(file, names, resources, read_shard)
    formats = {shard.format for shard in shards.values()}
    if formats in ({"safetensors"}, {"pytorch"}):
        missing = [key for key, held in places.items() if key not in shards[held[0]].rows]
        # A tensor that is in several shards counts where the index puts it.
        kept = [
            [row for row, key in enumerate(shard.names) if places.get(key, [name])[0] == name]
            for name, shard in shards.items()
        ]
    elif formats == {"hdf5"}:
        groups = {
            name: {f"/{key}".rpartition("/")[0] for key in shard.names} for name, shard in shards.items()
        }
        keras_places = {key: held for key, held in places.items() if key.startswith("/")}
        missing = [key for key, held in keras_places.items() if not any(key in groups[name] for name in held)]
        kept = [list(range(len(shard.names))) for shard in shards.values()]
    else:
        raise UnsupportedError(
            "its shards must be all safetensors, all PyTorch or all HDF5 files.", path=file.path
        )
    if missing:
        problems = [f"{key!r} is not in {', '.join(places[key])}" for key in missing]
        raise CorruptCheckpointError(
            f"the index and the shards are not of one save. Copy them again.{bulleted(problems)}",
            path=file.path,
        )
    return concatenate(file.path, [each.take(rows) for each, rows in zip(shards.values(), kept, strict=True)])


def _read_shards(
    file: File, names: Sequence[str], resources: ExitStack, read_shard: ReadShard
) -> dict[str, Index]:
    files = open_siblings(file, names, resources, "shard")
    indexes = storage.overlapped(file.path, lambda name: read_shard(files[name], resources), names)
    return dict(zip(names, indexes, strict=True))
