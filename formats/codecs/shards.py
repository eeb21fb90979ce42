"""A JSON index that spreads a model over several safetensors or HDF5 files."""

import json
from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np

from formats import storage
from formats.codecs import table
from formats.codecs.wrong_files import HEAD_BYTES, explain_impostor
from formats.errors import CheckpointNotFoundError, CorruptCheckpointError, UnsupportedError, bulleted
from formats.layout.index import NO_FILE, Index, Kind, Piece, check_count
from formats.limits import MAX_INDEX_BYTES
from formats.storage import File


class WeightMap(NamedTuple):
    """Its keys are tensors, or in Keras's index groups, which may span several shards."""

    places: dict[str, list[str]]
    shards: list[str]


def read_weight_map(file: File) -> WeightMap:
    data = storage.read_whole(file, MAX_INDEX_BYTES)
    if error := explain_impostor(file.path, data[:HEAD_BYTES]):
        raise error
    check_count(data.count(b'.safetensors"'), file.path)  # before parsing so many
    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise _invalid(file, f"is not valid JSON ({error})") from None
    weight_map = document.get("weight_map") if isinstance(document, dict) else None
    if not isinstance(weight_map, dict):
        raise _invalid(file, "has no weight_map")
    places = {key: value if isinstance(value, list) else [value] for key, value in weight_map.items()}
    for key, names in places.items():
        if not names or not all(isinstance(name, str) for name in names):
            raise _invalid(file, f"gives no file name for {key!r}")
    shards = sorted({name for names in places.values() for name in names})
    for name in shards:
        if not name.isprintable() or not storage.is_inside(name):
            raise _invalid(file, f"names {name!r}, which is no file inside its directory")
    return WeightMap(places, shards)


def _invalid(file: File, problem: str) -> CorruptCheckpointError:
    return CorruptCheckpointError(f"the shard index {problem}. Repair it, or copy it again.", path=file.path)


def read_index(file: File, resources: ExitStack) -> Index:
    places, names = read_weight_map(file)
    if not names:
        raise _invalid(file, "has an empty weight_map")
    shards = dict(zip(names, _open_shards(file, names, resources), strict=True))
    formats = {shard.format for shard in shards.values()}
    if formats == {"safetensors"}:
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
        raise UnsupportedError("its shards must be all safetensors or all HDF5 files.", path=file.path)
    if missing:
        problems = [f"{key!r} is not in {', '.join(places[key])}" for key in missing]
        raise CorruptCheckpointError(
            f"the index and the shards are not of one save. Copy them again.{bulleted(problems)}",
            path=file.path,
        )
    return _merge(file.path, list(shards.values()), kept)


def _open_shards(file: File, names: Sequence[str], resources: ExitStack) -> list[Index]:
    directory = storage.split(file.path)[0]

    def open_shard(name: str) -> Index | None:
        shard = storage.try_open(storage.join(directory, name))
        if shard is None:
            return None
        resources.callback(shard.close)
        if table.reader_for(shard) is table.SHARD_INDEX:
            raise _invalid(file, f"names {name!r}, which is an index itself")
        return table.read_index(shard, resources)

    indexes = storage.overlapped(directory, open_shard, names)
    missing = [f"shard {name} is missing" for name, index in zip(names, indexes, strict=True) if not index]
    if missing:
        raise CheckpointNotFoundError(
            f"the checkpoint is incomplete. Copy it again.{bulleted(missing)}", path=file.path
        )
    return [index for index in indexes if index]


def _merge(path: str, shards: Sequence[Index], kept: Sequence[list[int]]) -> Index:
    names: list[str] = []
    kinds: list[Kind] = []
    files: list[File] = []
    irregular: dict[int, tuple[Piece, ...]] = {}
    metadata: dict[str, str] = {}
    tables = []
    for shard, rows in zip(shards, kept, strict=True):
        table = shard.table[rows]
        table[:, 0] += len(kinds)
        table[table[:, 1] != NO_FILE, 1] += len(files)
        irregular |= {
            new: shard.irregular[row] for new, row in enumerate(rows, len(names)) if row in shard.irregular
        }
        names += [shard.names[row] for row in rows]
        kinds += shard.kinds
        files += shard.files
        tables.append(table)
        metadata = shard.metadata | metadata
    index = Index(shards[0].format, path, names, kinds, files, np.concatenate(tables), irregular)
    index.damage_advice, index.metadata = shards[0].damage_advice, metadata
    return index
