"""Decoders and checks that several formats' readers share."""

import functools
import math
from collections import Counter
from collections.abc import Container, Iterable, Iterator
from typing import NoReturn

import numpy as np

from formats.dtypes import BY_NAME, OBJECT, Array, DType, Shape, StoredType, from_number
from formats.errors import CorruptCheckpointError, LimitError, UnsupportedError, size_text
from formats.layout import boxes
from formats.layout.index import Decoder, IndexBuilder, Piece
from formats.limits import MAX_RANK
from formats.storage import File, read_bytes

STALE_CHECKSUM_ADVICE = (
    "Either the file is damaged, or another tool changed the tensor and left its checksum stale. "
    "If it was changed on purpose, read it with verify=False and save it again."
)
PACKED_BITS = {"int4": 4, "uint4": 4, "float4_e2m1fn": 4, "int2": 2, "uint2": 2}
_BAND_ELEMENTS = 1 << 19
_FREE_EXPANSION_BYTES = 256 << 20
_MOST_EXPANSION = 2048  # twice what deflate can reach


def corrupt(problem: str, tensor: str | None = None) -> CorruptCheckpointError:
    return CorruptCheckpointError(
        f"{problem}. The file is truncated or damaged: copy it again.", tensor=tensor
    )


def is_unicode(name: str) -> bool:
    """False for a name that carries undecodable bytes, as surrogates."""
    return name.isascii() or not any("\ud800" <= char <= "\udfff" for char in name)


def unique_name(name: str, taken: Container[str], clashes: Counter[str]) -> str:
    """`name`, or if that is taken the next of `name#2`, `name#3` and so on. `clashes` keeps the count."""
    unique = name
    while unique in taken:
        clashes[name] += 1
        unique = f"{name}#{clashes[name] + 1}"
    return unique


def check_expansion(nbytes: int, stored_bytes: int) -> None:
    """For layouts that need not store every value, where a small file could ask for any allocation."""
    if nbytes > max(_FREE_EXPANSION_BYTES, _MOST_EXPANSION * stored_bytes):
        raise LimitError(
            f"it declares {size_text(nbytes)} but stores {size_text(stored_bytes)}. Above "
            f"{size_text(_FREE_EXPANSION_BYTES)}, the limit is {_MOST_EXPANSION:,} times what is stored."
        )


def check_disjoint(ranges: Iterable[tuple[int, int, str]]) -> None:
    """Refuse byte ranges that overlap. Each is an offset, a length and a name."""
    end, previous = 0, ""
    for offset, length, name in sorted(ranges):
        if length:
            if offset < end:
                raise corrupt(f"the bytes of {name!r} overlap those of {previous!r}")
            end, previous = offset + length, name


def foreign_type(name: str) -> StoredType:
    """A type that can be listed but not read, so that it does not keep the rest of its file from use."""
    return StoredType(name, 0, "", "object")


def tensorflow_type(number: int) -> StoredType:
    try:
        return from_number(number)
    except UnsupportedError:
        return foreign_type(f"TensorFlow type {number}")


def refusing(problem: str) -> Decoder:
    return functools.partial(_refuse, problem)


def _refuse(problem: str, piece: Piece, verify: bool) -> NoReturn:
    raise UnsupportedError(f"{problem}. Leave it out.", path=piece.file.path)


def add_unreadable(
    builder: IndexBuilder, file: File, name: str, type_name: str, shape: Shape, problem: str
) -> None:
    """List a tensor whose reads fail with `problem`. A vast one loses its shape: reads allocate first."""
    if len(shape) > MAX_RANK or math.prod(filter(None, shape)) * OBJECT.itemsize > _FREE_EXPANSION_BYTES:
        shape = ()
    stored = foreign_type(f"unreadable {type_name}" if type_name in BY_NAME else type_name)
    builder.add(name, stored, shape, [Piece(file, 0, 0, shape, decoder=refusing(problem))])


def read_chunks(file: File, offset: int, length: int, multiple: int = 1) -> Iterator[bytes]:
    step = max(1, file.read_sizes.chunk_bytes // multiple) * multiple
    for done in range(0, length, step):
        yield read_bytes(file, offset + done, min(step, length - done))


def stored_runs(piece: Piece, dtype: DType, verify: bool) -> Iterator[Array]:
    """The elements of a piece that has no checksum, as flat runs."""
    if piece.decoder:
        return piece.decoder(piece, verify)
    chunks = read_chunks(piece.file, piece.offset, piece.length, dtype.itemsize)
    return (np.frombuffer(chunk, dtype) for chunk in chunks)


def cut_into_bands(piece: Piece, block_size: int = 1) -> Iterator[tuple[int, Piece]]:
    """Cut a whole tensor into pieces, so that workers share its decoding and a slice decodes little.

    Every `block_size` elements along the last axis take equal bytes, and stay together. Each band comes
    with the position of its first element.
    """
    total, first = math.prod(piece.shape), 0
    if total <= _BAND_ELEMENTS:
        yield 0, piece
        return
    step = next(
        stride for stride in (*boxes.strides(piece.shape)[:-1], block_size) if stride <= _BAND_ELEMENTS
    )
    step *= _BAND_ELEMENTS // step
    while first < total:
        box = next(boxes.flat_blocks(first, min(first + step, total), piece.shape))
        shape, start = boxes.box_shape(box), tuple(axis.start for axis in box)
        count = math.prod(shape)
        offset, length = piece.offset + piece.length * first // total, piece.length * count // total
        yield first, piece._replace(offset=offset, length=length, shape=shape, start=start)
        first += count


def unpack_bits(data: bytes, dtype: DType, bits: int) -> Array:
    """Give each of the values that share a byte, lowest bits first, a byte of its own."""
    packed = np.frombuffer(data, np.uint8)
    fields = [packed >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
    return np.stack(fields, axis=1).reshape(-1).view(dtype)


def decode_packed(dtype: DType, bits: int, piece: Piece, verify: bool) -> Iterator[Array]:
    left = math.prod(piece.shape)
    for chunk in read_chunks(piece.file, piece.offset, piece.length):
        values = unpack_bits(chunk, dtype, bits)[:left]
        left -= len(values)
        yield values
