"""Turns a safetensors header into an index."""

import itertools
import json
import math
import re
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np

from formats import dtypes
from formats.checksums import CRC32C
from formats.codecs.safetensors import checksums
from formats.codecs.safetensors.header import METADATA, PACKED, PREFIX_BYTES, SAFETENSORS_TYPES
from formats.dtypes import Array
from formats.errors import CorruptCheckpointError, LimitError, located, size_text
from formats.layout.decoding import (
    STALE_CHECKSUM_ADVICE,
    corrupt,
    foreign_type,
    read_chunks,
    refusing,
    unpack_bits,
)
from formats.layout.index import (
    NO_CHECKSUM,
    NO_FILE,
    Column,
    Index,
    Kind,
    Piece,
    check_count,
    make_kind,
)
from formats.layout.reading import checksum_error
from formats.limits import MAX_INDEX_BYTES, MAX_TENSORS
from formats.storage import File, read_bytes

_MOST_UNKNOWN_BYTES = 256 << 20

# An entry as nearly every writer spells it: the name, the dtype with the shape, and the offsets.
_COMPACT_ENTRY = re.compile(
    r'"([^"\\\0-\x1f]*+)":\{"dtype":("\w++","shape":\[[0-9,]*+\]),'
    r'"data_offsets":\[([0-9]{1,18}+,[0-9]{1,18}+)\]\}(?:,(?=")|\} *+\Z)'
)


class _Header(NamedTuple):
    metadata: Any
    names: list[str]
    kinds: list[Kind]
    kind_ids: Column
    bounds: Column


def read_index(file: File, resources: ExitStack) -> Index:
    with located(file.path):
        (metadata, names, kinds, kind_ids, bounds), data_start = _read_header(file)
        metadata = metadata or {}
        if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
            raise corrupt(f"its {METADATA} is not a map of strings")
        _check_layout(names, kinds, kind_ids, bounds, file.size - data_start)
    starts, ends = bounds.T
    unknown = np.full(len(names), NO_CHECKSUM)
    table = np.stack([kind_ids, np.zeros_like(starts), starts + data_start, ends - starts, unknown], axis=1)
    index = Index("safetensors", file.path, names, kinds, [file], table)
    if (record := metadata.pop(checksums.CHECKSUMS_KEY, None)) is not None:
        with located(file.path):
            checksums.attach(record, index)
    index.metadata, index.damage_advice = metadata, STALE_CHECKSUM_ADVICE
    needs_decoder = np.array([kind.stored.name == PACKED or _is_unknown(kind) for kind in kinds], bool)
    for row in np.flatnonzero(needs_decoder[kind_ids]).tolist():
        problem = f"its dtype {index.kind(row).stored.name!r} is unknown to this release"
        decoder = refusing(problem) if _is_unknown(index.kind(row)) else _decode_packed
        index.irregular[row] = (index.pieces(row)[0]._replace(decoder=decoder),)
        index.file_ids[row] = NO_FILE
    return index


def _is_unknown(kind: Kind) -> bool:
    return kind.stored.is_object


def _decode_packed(piece: Piece, verify: bool) -> Iterator[Array]:
    left, checksum = math.prod(piece.shape), 0
    for chunk in read_chunks(piece.file, piece.offset, piece.length):
        checksum = CRC32C.update(chunk, checksum)
        values = unpack_bits(chunk, dtypes.BY_NAME[PACKED].dtype, 4)[:left]
        left -= len(values)
        yield values
    if verify and piece.checksum not in (None, checksum):
        raise checksum_error(piece, checksum, STALE_CHECKSUM_ADVICE)


def _read_header(file: File) -> tuple[_Header, int]:
    length = int.from_bytes(read_bytes(file, 0, PREFIX_BYTES), "little")
    if length > file.size - PREFIX_BYTES:
        raise corrupt(f"its header claims {length:,} bytes, but the file has only {file.size:,}")
    if length > MAX_INDEX_BYTES:
        raise LimitError(f"its header is {size_text(length)}; the limit is {size_text(MAX_INDEX_BYTES)}.")
    checksums.check_seal(header := read_bytes(file, PREFIX_BYTES, length))
    try:
        text = header.decode()
        del header  # the parse reuses its memory, which is quicker than fresh pages
        if length > MAX_TENSORS:  # parsing so many would take a minute, and many GiB
            check_count(text.count('"data_offsets"'), file.path)
        return _parse_compact(text) or _parse(text), PREFIX_BYTES + length
    except (ValueError, RecursionError) as error:
        raise corrupt(f"its header is not valid JSON ({error})") from None


def _parse_compact(text: str) -> _Header | None:
    """Six times as fast as `_parse`, as it makes no containers. None for any other spelling."""
    metadata, start = None, 1
    if text.startswith(opening := f'{{"{METADATA}":{{'):
        metadata, end = json.JSONDecoder().raw_decode(text, len(opening) - 1)
        start = end + 1
    if text[start - 1 : start] != ("{" if metadata is None else ","):
        return None
    parts = _COMPACT_ENTRY.split(text[start:])
    names, spellings = parts[1::4], parts[2::4]
    if not names or any(parts[::4]) or METADATA in names:
        return None
    first_rows: dict[str, int] = {}
    rows = np.fromiter(map(first_rows.setdefault, spellings, itertools.count()), np.int64, len(names))
    entries = json.loads("[" + ",".join(f'{{"dtype":{spelling}}}' for spelling in first_rows) + "]")
    kinds = [_make_kind(names[row], entry) for row, entry in zip(first_rows.values(), entries, strict=True)]
    bounds = np.fromstring(",".join(parts[3::4]), np.int64, sep=",").reshape(-1, 2)
    return _Header(metadata, names, kinds, np.searchsorted(list(first_rows.values()), rows), bounds)


def _parse(text: str) -> _Header:
    entries = json.loads(text)
    if not isinstance(entries, dict):
        raise corrupt("its header is not a JSON object")
    metadata = entries.pop(METADATA, None)
    numbers: dict[tuple[Any, ...], int] = {}
    kinds: list[Kind] = []
    kind_ids = []
    for name, entry in entries.items():
        if not _is_entry(entry):
            raise corrupt("its entry lacks a valid dtype, shape or pair of data_offsets", name)
        kind_ids.append(numbers.setdefault((entry["dtype"], *entry["shape"]), len(numbers)))
        if len(kinds) < len(numbers):
            kinds.append(_make_kind(name, entry))
    bounds = np.array([entry["data_offsets"] for entry in entries.values()], np.int64).reshape(-1, 2)
    return _Header(metadata, list(entries), kinds, np.array(kind_ids, np.int64), bounds)


def _is_entry(entry: Any) -> bool:
    match entry:
        case {"dtype": str(), "shape": list(shape), "data_offsets": [start, end]}:
            return set(map(type, (*shape, start, end))) == {int} and abs(start) + abs(end) < 1 << 63
    return False


def _make_kind(name: str, entry: dict[str, Any]) -> Kind:
    stored = SAFETENSORS_TYPES.get(entry["dtype"]) or foreign_type(entry["dtype"][:40].upper())
    try:
        kind = make_kind(stored, entry["shape"])
    except (LimitError, CorruptCheckpointError) as error:
        error.tensor = name
        raise
    # A read allocates before it is refused, so a vast tensor of an unknown type is listed without its shape.
    return make_kind(stored, ()) if _is_unknown(kind) and kind.nbytes > _MOST_UNKNOWN_BYTES else kind


def _check_layout(names: list[str], kinds: list[Kind], kind_ids: Column, bounds: Column, room: int) -> None:
    sizes = [math.ceil(kind.nbytes / 2) if kind.stored.name == PACKED else kind.nbytes for kind in kinds]
    starts, ends = bounds.T
    is_sized = np.array([not _is_unknown(kind) for kind in kinds], bool)[kind_ids]
    misfit = (
        (starts < 0) | (ends < starts) | is_sized & (ends - starts != np.array(sizes, np.int64)[kind_ids])
    )
    for row in np.flatnonzero(misfit)[:1]:
        stored, shape, _ = kinds[kind_ids[row]]
        raise corrupt(
            f"its offsets {bounds[row].tolist()} do not fit {stored.name} of shape {shape}", names[row]
        )
    for row in np.flatnonzero(ends > room)[:1]:
        raise corrupt(
            f"it ends at offset {ends[row]:,} of the data, which has only {room:,} bytes", names[row]
        )
    order = np.flatnonzero(ends > starts)
    order = order[np.argsort(starts[order], kind="stable")]
    gaps = np.append(starts[order], room) - np.append(0, ends[order])
    for position in np.flatnonzero(gaps < 0)[:1]:
        raise corrupt(f"its bytes overlap those of {names[order[position - 1]]!r}", names[order[position]])
    if gaps.any():
        raise corrupt(f"{gaps.sum():,} bytes belong to no tensor, so an entry is missing or named twice")
