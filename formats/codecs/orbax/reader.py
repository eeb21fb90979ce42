"""Turns a checkpoint's `_METADATA` into an index. Each leaf is a Zarr array, and each chunk a piece."""

import functools
import itertools
import json
import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple, NoReturn

import cramjam
import numpy as np

from formats import dtypes
from formats.codecs.orbax import stores
from formats.codecs.orbax.library import decoding, in_memory, tensorstore
from formats.codecs.orbax.stores import StoredValue
from formats.dtypes import Array, Shape, StoredType
from formats.errors import CorruptCheckpointError, LimitError, located
from formats.layout import boxes
from formats.layout.decoding import add_unreadable, corrupt
from formats.layout.index import Decoder, Index, IndexBuilder, Piece, check_count, make_kind
from formats.limits import MAX_INDEX_BYTES
from formats.storage import File, join, read_bytes, split, stat

_NO_ARRAYS = ("None", "Dict", "List", "Tuple", "NamedTuple", "string")


class _Array(NamedTuple):
    """A Zarr array, as its own metadata describes it."""

    is_version_3: bool
    description: bytes
    stored: StoredType
    shape: Shape
    chunk_shape: Shape
    is_bare_zstandard: bool  # each chunk is its values in C order, compressed: Orbax's default

    def chunks(self) -> dict[str, boxes.Box]:
        """Each chunk's box, by its key within the array."""
        counts = [-(-size // step) for size, step in zip(self.shape, self.chunk_shape, strict=True)]
        check_count(math.prod(counts), "")
        found = {}
        for cell in itertools.product(*map(range, counts)):
            key = "/".join(["c", *map(str, cell)]) if self.is_version_3 else ".".join(map(str, cell)) or "0"
            axes = zip(cell, self.chunk_shape, self.shape, strict=True)
            found[key] = tuple(range(at * step, min((at + 1) * step, size)) for at, step, size in axes)
        return found


def read_index(file: File, resources: ExitStack) -> Index:
    with located(file.path):
        settings, leaves = _read_metadata(file)
        is_version_3 = bool(settings.get("use_zarr3"))
        is_database = bool(settings.get("use_ocdbt") or stat(join(split(file.path)[0], stores.MANIFEST)))
        store = (stores.database if is_database else stores.plain_files)(file, resources)
        # Older writers left out a chunk of zeros. Only a database's checksummed tree tells that from a loss.
        omits_zeros = (
            is_database and is_version_3 and not settings.get("store_array_data_equal_to_fill_value")
        )
        keys = {name: f"{name}/{_description_key(is_version_3)}" for name, is_array in leaves if is_array}
        descriptions = store(list(keys.values()))
        arrays = {}
        for name, key in keys.items():
            with located(file.path, name):
                if key not in descriptions:
                    raise corrupt(f"{key} is missing")
                arrays[name] = _describe(is_version_3, descriptions[key].read(), file.path)
        chunks = {name: array.chunks() for name, array in arrays.items()}
        values = store([f"{name}/{key}" for name in arrays for key in chunks[name]])
        builder = IndexBuilder("orbax", file.path)
        for name, is_array in leaves:
            if is_array:
                pieces = _pieces(file, name, arrays[name], chunks[name], values, omits_zeros)
                builder.add(name, arrays[name].stored, arrays[name].shape, list(pieces))
            else:
                problem = "it is in the checkpoint's msgpack file, which is not read"
                add_unreadable(builder, file, name, "aggregated", (), problem)
    return builder.build()


def _read_metadata(file: File) -> tuple[dict[str, Any], list[tuple[str, bool]]]:
    """The checkpoint's settings; and each numeric leaf's dotted name, with whether it is a Zarr array."""
    if file.size > MAX_INDEX_BYTES:
        raise LimitError(f"it is larger than {MAX_INDEX_BYTES:,} bytes, which is the limit.")
    try:
        settings = json.loads(read_bytes(file, 0, file.size))
        entries = [
            (each["key_metadata"], each["value_metadata"]) for each in settings["tree_metadata"].values()
        ]
        return settings, [
            (".".join(str(part["key"]) for part in path), not value.get("skip_deserialize"))
            for path, value in entries
            if value["value_type"] not in _NO_ARRAYS
        ]
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError):
        raise corrupt("it does not describe a tree of arrays") from None


def _description_key(is_version_3: bool) -> str:
    return "zarr.json" if is_version_3 else ".zarray"


def _open(is_version_3: bool, description: bytes, chunks: Mapping[str, bytes]) -> Any:
    """The array, with only these of its chunks. If one is given, it must hold all of its values."""
    spec = {"driver": "zarr3" if is_version_3 else "zarr", "fill_missing_data_reads": not chunks}
    store = in_memory({_description_key(is_version_3): description, **chunks})
    return tensorstore().open(spec, kvstore=store, open=True, read=True).result()


@functools.lru_cache(64)  # a model has few shapes
def _describe(is_version_3: bool, description: bytes, path: str) -> _Array:
    with decoding("its Zarr metadata", path):
        array = _open(is_version_3, description, {})
    stored = dtypes.as_stored_type(array.dtype.name)
    shape = make_kind(stored, array.shape).shape
    chunk_shape = make_kind(stored, array.chunk_layout.write_chunk.shape or ()).shape
    zarr = array.spec().to_json()["metadata"]
    is_bare = zarr.get("order") == "C" and str(zarr["dtype"]).startswith(("<", "bfloat16"))
    is_bare_zstandard = is_bare and (zarr["compressor"] or {}).get("id") == "zstd"
    return _Array(is_version_3, description, stored, shape, chunk_shape, is_bare_zstandard)


def _pieces(
    file: File,
    name: str,
    array: _Array,
    chunks: Mapping[str, boxes.Box],
    values: Mapping[str, StoredValue],
    omits_zeros: bool,
) -> Iterator[Piece]:
    for key, box in chunks.items():
        value = values.get(f"{name}/{key}")
        decoder: Decoder
        if (
            value
            and not value.inline
            and array.is_bare_zstandard
            and boxes.box_shape(box) == array.chunk_shape
        ):
            decoder = functools.partial(_decompress, array.stored, key)
        elif value or omits_zeros:
            decoder = functools.partial(_decode, array, key, value)
        else:
            decoder = functools.partial(_report_missing, f"{name}/{key}")
        place = value[:3] if value else (file, 0, 0)
        yield Piece(*place, boxes.box_shape(box), start=tuple(axis.start for axis in box), decoder=decoder)
    if not chunks:
        yield Piece(file, 0, 0, array.shape)


def _decode(
    array: _Array, key: str, value: StoredValue | None, piece: Piece, verify: bool
) -> Iterator[Array]:
    chunks = {key: value.read()} if value else {}
    with decoding(f"its chunk {key}", piece.file.path):
        whole = _open(array.is_version_3, array.description, chunks)
        values = whole[boxes.as_slices(boxes.box_at(piece.start, piece.shape))].read().result()
    yield np.asarray(values).reshape(-1).view(array.stored.dtype)


def _decompress(stored: StoredType, key: str, piece: Piece, verify: bool) -> Iterator[Array]:
    """`_decode` for the usual chunk, without the copies that TensorStore needs."""
    compressed = np.empty(piece.length, np.uint8)
    piece.file.read_into(compressed.data, piece.offset)
    values = np.empty(math.prod(piece.shape), stored.dtype)
    try:
        nbytes = cramjam.zstd.decompress_into(compressed.data, dtypes.byte_view(values).data)
    except cramjam.DecompressionError as error:
        raise corrupt(f"its chunk {key} cannot be decompressed ({error})") from None
    yield values[: nbytes // stored.itemsize]  # the caller counts them


def _report_missing(key: str, piece: Piece, verify: bool) -> NoReturn:
    problem = f"its chunk {key} is missing. The checkpoint is incomplete: copy it again."
    raise CorruptCheckpointError(problem, path=piece.file.path)
