"""GGUF 2 and 3: typed metadata, a list of tensors, and then their bytes. A model may be split over files."""

import functools
import math
import re
import struct
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np

from formats import dtypes, storage
from formats.codecs.siblings import open_siblings
from formats.dtypes import Array, DType, Shape, StoredType
from formats.errors import CheckpointNotFoundError, LimitError, UnsupportedError, located, size_text
from formats.extras import require
from formats.layout.decoding import add_unreadable, check_disjoint, corrupt, cut_into_bands, refusing
from formats.layout.index import (
    BlockQuantization,
    Dequantizer,
    Index,
    IndexBuilder,
    Piece,
    check_count,
    concatenate,
    make_kind,
)
from formats.limits import MAX_INDEX_BYTES, MAX_NESTING
from formats.storage import File, read_bytes

_PLAIN_TYPES = {
    0: "float32",
    1: "float16",
    24: "int8",
    25: "int16",
    26: "int32",
    27: "int64",
    28: "float64",
    30: "bfloat16",
}
# Each has a name, the values in a block, and the block's bytes.
_BLOCK_TYPES = {
    2: ("Q4_0", 32, 18),
    3: ("Q4_1", 32, 20),
    6: ("Q5_0", 32, 22),
    7: ("Q5_1", 32, 24),
    8: ("Q8_0", 32, 34),
    9: ("Q8_1", 32, 40),
    10: ("Q2_K", 256, 84),
    11: ("Q3_K", 256, 110),
    12: ("Q4_K", 256, 144),
    13: ("Q5_K", 256, 176),
    14: ("Q6_K", 256, 210),
    15: ("Q8_K", 256, 292),
    16: ("IQ2_XXS", 256, 66),
    17: ("IQ2_XS", 256, 74),
    18: ("IQ3_XXS", 256, 98),
    19: ("IQ1_S", 256, 50),
    20: ("IQ4_NL", 32, 18),
    21: ("IQ3_S", 256, 110),
    22: ("IQ2_S", 256, 82),
    23: ("IQ4_XS", 256, 136),
    29: ("IQ1_M", 256, 56),
    34: ("TQ1_0", 256, 54),
    35: ("TQ2_0", 256, 66),
    39: ("MXFP4", 32, 17),
    40: ("NVFP4", 64, 36),
    41: ("Q1_0", 128, 18),
}
_NUMBER_CODES = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_DEFAULT_ALIGNMENT = 32
_FIRST_READ_BYTES = 64 << 10
_PART = re.compile(r"-(\d{5})-of-(\d{5})(\.gguf)\Z", re.IGNORECASE)


class _Header:
    """A cursor over the start of a file, which is read in doubling steps because nothing gives its length."""

    def __init__(self, file: File) -> None:
        self._file, self._data, self.position = file, bytearray(), 4
        self.order = "<" if any(self.take(4)[:2]) else ">"  # a version is small
        self.position = 4

    def skip(self, count: int) -> None:
        self.position += count
        if self.position <= len(self._data):
            return
        if self.position > self._file.size:
            raise corrupt(f"its header runs past the end of its {self._file.size:,} bytes")
        if self.position > MAX_INDEX_BYTES:
            raise LimitError(f"its header is larger than {size_text(MAX_INDEX_BYTES)}, which is the limit.")
        end = min(self._file.size, max(self.position, 2 * len(self._data), _FIRST_READ_BYTES))
        self._data += read_bytes(self._file, len(self._data), end - len(self._data))

    def take(self, count: int) -> bytearray:
        self.skip(count)
        return self._data[self.position - count : self.position]

    def number(self, code: str) -> Any:
        return struct.unpack(self.order + code, self.take(struct.calcsize(self.order + code)))[0]

    def text(self) -> str:
        return self.take(self.number("Q")).decode("utf-8", "surrogateescape")

    def count(self, least_item_bytes: int) -> int:
        count: int = self.number("Q")
        if count * least_item_bytes > self._file.size - self.position:
            raise corrupt(f"its header has a list of {count:,} items, which the file cannot hold")
        return count

    def value(self, value_type: int, depth: int = 0) -> Any:
        """A number or a string. An array is passed over."""
        if value_type in _NUMBER_CODES:
            return self.number(_NUMBER_CODES[value_type])
        if value_type == _STRING:
            return self.text()
        if value_type != _ARRAY or depth > MAX_NESTING:
            raise corrupt(f"its metadata has a value of the unknown type {value_type:,}, or nests too deep")
        item_type, count = self.number("I"), self.count(1)
        if item_type in _NUMBER_CODES:
            self.skip(count * struct.calcsize(self.order + _NUMBER_CODES[item_type]))
        elif item_type == _STRING:
            self._skip_strings(count)
        else:
            for _ in range(count):
                self.value(item_type, depth + 1)
        return None

    def _skip_strings(self, count: int) -> None:
        """A vocabulary has hundreds of thousands, so this loop makes as few calls as it can."""
        unpack, data, position = struct.Struct(self.order + "Q").unpack_from, self._data, self.position
        for _ in range(count):
            try:
                position += 8 + unpack(data, position)[0]
            except (struct.error, OverflowError):  # it is past what has been read
                self.skip(position + 8 - self.position)
                position += 8 + unpack(data, position)[0]
        self.skip(position - self.position)


class _Entry(NamedTuple):
    name: str
    shape: Shape  # in NumPy's order, which is the reverse of the file's
    type_number: int
    offset: int


class _Part(NamedTuple):
    tensors: Index
    metadata: dict[str, Any]


def read_index(file: File, resources: ExitStack) -> Index:
    """Any part of a split model stands for the whole."""
    index, metadata = _read_part(file)
    count = metadata.get("split.count", 1)
    if not isinstance(count, int) or count <= 1:
        return index
    name = storage.split(file.path)[1]
    if not (match := _PART.search(name)) or int(match[2]) != count:
        raise CheckpointNotFoundError(
            f"it is one of {count:,} parts, and the others cannot be found from its name. "
            f"Give them their names again, such as NAME-00001-of-{count:05}.gguf.",
            path=file.path,
        )
    names = [f"{name[: match.start()]}-{number:05}-of-{match[2]}{match[3]}" for number in range(1, count + 1)]
    files = open_siblings(file, set(names) - {name}, resources)
    parts = storage.overlapped(
        file.path, lambda each: _read_part(files[each]) if each in files else _Part(index, metadata), names
    )
    total = sum(len(part.tensors.names) for part in parts)
    for number, (part, found) in enumerate(parts):
        expected = {"split.no": number, "split.count": count, "split.tensors.count": total}
        if any(found.get(key) != value for key, value in expected.items()):
            with located(part.path):
                raise corrupt(f"it is not part {number + 1} of {count} of a model with {total:,} tensors")
    return concatenate(file.path, [part.tensors for part in parts])


def _read_part(file: File) -> _Part:
    builder = IndexBuilder("gguf", file.path)
    with located(file.path):
        if read_bytes(file, 0, 4) != b"GGUF":
            raise corrupt("it does not start as a GGUF file does")
        header = _Header(file)
        if (version := header.number("I")) not in (2, 3):
            raise UnsupportedError(f"it is GGUF version {version:,}, and only 2 and 3 are read. Convert it.")
        tensor_count, metadata_count = header.count(24), header.count(13)
        check_count(tensor_count, file.path)
        metadata = {header.text(): header.value(header.number("I")) for _ in range(metadata_count)}
        entries = [_read_entry(header) for _ in range(tensor_count)]
        alignment = metadata.get("general.alignment", _DEFAULT_ALIGNMENT)
        if not isinstance(alignment, int) or alignment < 1:
            raise corrupt("its general.alignment is not a positive number")
        data_start = header.position + -header.position % alignment
        ranges = []
        for entry in entries:
            with located(file.path, entry.name):
                if entry.offset % alignment:
                    raise corrupt(f"its offset {entry.offset:,} is not a multiple of {alignment:,}")
                length = _add(builder, file, entry, data_start + entry.offset, header.order == ">")
            ranges.append((entry.offset, length, entry.name))
        check_disjoint(ranges)
    return _Part(builder.build(), metadata)


def _read_entry(header: _Header) -> _Entry:
    name, rank = header.text(), header.number("I")
    shape = struct.unpack(f"{header.order}{rank}Q", header.take(8 * rank))[::-1]
    return _Entry(name, shape, header.number("I"), header.number("Q"))


def _add(builder: IndexBuilder, file: File, entry: _Entry, offset: int, is_big_endian: bool) -> int:
    """Returns the tensor's length in the file."""
    name, shape, number, _ = entry
    dequantizer = None
    if number in _PLAIN_TYPES:
        stored = dtypes.BY_NAME[_PLAIN_TYPES[number]]
    elif number in _BLOCK_TYPES:
        scheme, block_size, block_bytes = _BLOCK_TYPES[number]
        if not shape or shape[-1] % block_size:
            raise corrupt(f"its shape {shape[:8]} is not whole blocks of {block_size} values")
        stored = StoredType(scheme, 0, "", "uint8")
        shape = (*shape[:-1], shape[-1] // block_size * block_bytes)
    else:
        add_unreadable(
            builder, file, name, f"GGML type {number}", shape, "its type is unknown to this release"
        )
        return 0
    length = make_kind(stored, shape).nbytes
    swapped = is_big_endian and stored.itemsize > 1
    piece = Piece(file, offset if length else 0, length, shape, swapped=swapped)
    if number in _BLOCK_TYPES:
        real_pieces = functools.partial(
            _real_pieces, piece._replace(shape=entry.shape), number, is_big_endian
        )
        dequantizer = Dequantizer(
            entry.shape, real_pieces, BlockQuantization(scheme, block_size, entry.shape)
        )
    builder.add(name, stored, shape, [piece], dequantizer=dequantizer)
    return length


def _real_pieces(whole: Piece, number: int, is_big_endian: bool, real: DType) -> list[Piece]:
    if is_big_endian:
        return [whole._replace(decoder=refusing("the blocks of a big-endian file cannot be dequantized"))]
    decoder = functools.partial(_dequantize, number, real)
    return [band._replace(decoder=decoder) for _, band in cut_into_bands(whole, _BLOCK_TYPES[number][1])]


def _dequantize(number: int, real: DType, piece: Piece, verify: bool) -> Iterator[Array]:
    if not math.prod(piece.shape):
        return
    scheme = _BLOCK_TYPES[number][0]
    with located(piece.file.path):
        gguf = require("gguf", "gguf", f"dequantizing {scheme}")
        blocks = np.frombuffer(read_bytes(piece.file, piece.offset, piece.length), np.uint8)
        try:
            with np.errstate(all="ignore"):
                values = gguf.dequantize(blocks, gguf.GGMLQuantizationType[scheme])
        except (KeyError, NotImplementedError):
            raise UnsupportedError(
                f"the installed gguf package cannot dequantize {scheme}. Upgrade it, or read with no dtype."
            ) from None
    yield values.astype(real, copy=False)
