"""A delta's header, and the list of its tensors that ends the file."""

import array
import contextlib
import functools
import itertools
import json
import math
import re
import struct
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from formats.checksums import CRC32C
from formats.codecs.delta.coding import CODED_SIZES
from formats.codecs.delta.patches import MOST_UNIT_BYTES, StoredPatch, record_bytes, segment_units
from formats.codecs.wrong_files import explain_impostor, read_head
from formats.dtypes import BY_NAME, Shape
from formats.errors import (
    CheckpointNotFoundError,
    CorruptCheckpointError,
    LimitError,
    UnsupportedError,
    size_text,
)
from formats.layout.decoding import corrupt
from formats.layout.index import check_written_index
from formats.limits import MAX_INDEX_BYTES
from formats.storage import File, open_file, read_bytes
from formats.storage.ranges import check_range
from formats.storage.streams import FileStream

DELTA_SUFFIX = ".delta"
MAGIC = b"\x89SMDELTA"
VERSION = 2
HEADER = struct.Struct("<8sIIQQ")  # magic, version, and the manifest's CRC-32C, offset and length
BLANK_HEADER = HEADER.pack(MAGIC, VERSION, 0, 0, 0)  # a bucket cannot go back, so the full one ends the file
_PEEKED_BYTES = 8192
_NO_RECORDS = array.array("q", [0])


class DeltaEntry(NamedTuple):
    """How to rebuild one tensor's `nbytes` bytes: take `kept` from the base, patch them, and add the rest.

    The patch's records lie at `offset`, and the rest follows them.
    """

    name: str
    type: str
    shape: Shape
    nbytes: int
    checksum: int  # of the rebuilt bytes
    offset: int = 0
    kept: int = 0
    base_bytes: int = 0  # the size and the checksum of the whole of the base's tensor
    base_checksum: int = 0
    unit: int = 0  # the bytes that one record replaces: an element, or a row
    bounds: Sequence[int] = ()  # how many records lie before each segment, and then how many there are
    is_coded: bool = False  # then `bounds` counts bytes

    @property
    def stored_bytes(self) -> int:
        records = self.bounds[-1] if self.bounds else 0
        return records * record_bytes(self.unit, self.is_coded) + self.nbytes - self.kept

    def patch(self, file: File) -> StoredPatch:
        unit, bounds = self.unit or 1, self.bounds or _NO_RECORDS
        per_segment = segment_units(unit, self.is_coded)
        return StoredPatch(
            file, self.offset, self.kept, self.nbytes, unit, per_segment, self.is_coded, bounds
        )

    @property
    def encoding(self) -> str:
        if not self.kept:
            return "whole"
        if self.kept == self.nbytes and not self.bounds:
            return "unchanged"
        stored = BY_NAME[self.type]
        return "elements" if stored.is_object or self.unit == stored.itemsize else "rows"


class Manifest(NamedTuple):
    base: str  # relative to the delta's directory
    metadata: dict[str, str]
    tensors: list[DeltaEntry]


def encode(manifest: Manifest, offset: int) -> bytes:
    """The end of the file, from `offset` on."""
    text = json.dumps(manifest._asdict(), separators=(",", ":")).encode()
    check_written_index(len(text))
    data = zlib.compress(text)
    return data + HEADER.pack(MAGIC, VERSION, CRC32C.update(data, 0), offset, len(data))


def _read_stored(file: File, most_bytes: int = MAX_INDEX_BYTES) -> tuple[bytes, int]:
    """The start of the compressed manifest, and the checksum of all of it."""
    if not (head := read_head(file)).startswith(MAGIC):
        raise explain_impostor(file.path, head) or corrupt("it does not start as a delta does")
    read_at: Callable[[int, int], bytes] = functools.partial(read_bytes, file)
    header, known = read_at(0, HEADER.size), (1, VERSION)
    if (version := HEADER.unpack(header)[1]) not in known:
        if any((version ^ each).bit_count() == 1 for each in known):  # no version is one bit from another
            raise corrupt("a bit of the delta's version is flipped")
        raise UnsupportedError(
            f"it is a delta of version {version}, and this release reads up to version {max(known)}. "
            "Upgrade savedmodel; or else the file is damaged."
        )
    if version > 1:
        read_at = FileStream(file).read_at  # which mostly brings the manifest in the same request
        blank, header = header, read_at(file.size - HEADER.size, HEADER.size)
        if blank != BLANK_HEADER or HEADER.unpack(header)[:2] != (MAGIC, version):
            raise corrupt("it does not end as it begins, so it may be truncated")
    *_, checksum, offset, length = HEADER.unpack(header)
    check_range(file, offset, length)
    if length > MAX_INDEX_BYTES:
        raise _too_large()
    return read_at(offset, min(length, most_bytes)), checksum


def read(file: File) -> Manifest:
    data, checksum = _read_stored(file)
    if CRC32C.update(data, 0) != checksum:
        raise corrupt("the delta's list of tensors fails its checksum")
    try:
        manifest = _parse(json.loads(_inflate(data)))
    except (zlib.error, ValueError, OverflowError, TypeError, LookupError, AttributeError, RecursionError):
        raise corrupt("the delta's list of tensors cannot be decoded") from None
    for entry in manifest.tensors:
        _check(entry, file)
    return manifest


def peek_base(path: str) -> str | None:
    """The base that a delta names, from the start of its manifest alone. None if that cannot be read."""
    try:
        with contextlib.closing(open_file(path)) as file:
            data, _ = _read_stored(file, _PEEKED_BYTES)
        found = re.match(rb'\{"base":("(\\.|[^"\\])*")', zlib.decompressobj().decompress(data, _PEEKED_BYTES))
        return str(json.loads(found[1])) if found else None
    except (
        CheckpointNotFoundError,
        CorruptCheckpointError,
        UnsupportedError,
        LimitError,
        zlib.error,
        ValueError,
    ):
        return None


def _too_large() -> LimitError:
    return LimitError(f"its index is larger than {size_text(MAX_INDEX_BYTES)}, which is the limit.")


def _inflate(data: bytes) -> bytes:
    inflater = zlib.decompressobj()
    text = inflater.decompress(data, MAX_INDEX_BYTES)
    if inflater.unconsumed_tail:
        raise _too_large()
    return text


def _parse(document: Any) -> Manifest:
    base, metadata, rows = (document[field] for field in Manifest._fields)
    entries = [
        DeltaEntry(row[0], row[1], tuple(row[2]), *row[3:10], array.array("q", row[10]), *row[11:])  # type: ignore[call-arg]
        for row in rows
    ]
    texts = [base, *metadata.values(), *(each.name for each in entries), *(each.type for each in entries)]
    numbers = array.array("q", itertools.chain.from_iterable(each.shape + each[3:-2] for each in entries))
    if set(map(type, texts)) != {str} or np.frombuffer(numbers, np.int64).min(initial=0) < 0:
        raise ValueError
    return Manifest(base, metadata, entries)


def _check(entry: DeltaEntry, file: File) -> None:
    if entry.type not in BY_NAME:
        raise UnsupportedError(f"its type {entry.type!r} is unknown to this release.", tensor=entry.name)
    stored, count = BY_NAME[entry.type], math.prod(entry.shape)
    fits = count <= entry.nbytes < 1 << 59 if stored.is_object else entry.nbytes == count * stored.itemsize
    if entry.is_coded is not False:
        element = 1 if stored.is_object else stored.itemsize
        fits &= entry.is_coded is True and entry.unit == element and element in CODED_SIZES
    if entry.bounds:
        fits &= 0 < entry.unit <= MOST_UNIT_BYTES and entry.kept % entry.unit == 0
        per_segment = segment_units(entry.unit or 1, entry.is_coded)
        fits = fits and len(entry.bounds) - 1 == -(-entry.kept // entry.unit // per_segment)
    if not fits or entry.checksum >> 32 or entry.kept > min(entry.nbytes, entry.base_bytes):
        raise corrupt("its sizes do not fit one another", entry.name)
    check_range(file, entry.offset, entry.stored_bytes, entry.name)
