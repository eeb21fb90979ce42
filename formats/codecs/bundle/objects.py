"""String and variant tensors, whose checksums are not those of their bytes on disk."""

import itertools
import math
import struct
from collections.abc import Iterator, Sequence

import numpy as np

from formats.checksums import CRC32C, mask
from formats.codecs.bundle.sorted_table import damaged
from formats.codecs.output import Output
from formats.dtypes import Array
from formats.layout.index import Index, Piece
from formats.layout.reading import checksum_error
from formats.protos.wire import decode_varint, encode_varint
from formats.storage import read_bytes

_STRINGS_AT_ONCE = 1 << 16


def decode_strings(piece: Piece, verify: bool) -> Iterator[Array]:
    """All the lengths come first, then a checksum of them, then the bytes."""
    checksum = total = position = 0
    for lengths, position in _read_lengths(piece):  # noqa: B007
        checksum = CRC32C.update(_checksummed_lengths(lengths), checksum)
        total += sum(lengths)
    if position + 4 + total != piece.length:
        raise damaged(f"the lengths of the strings at offset {piece.offset:,} do not add up to their size")
    checksum = CRC32C.update(read_bytes(piece.file, piece.offset + position, 4), checksum)
    offset = piece.offset + position + 4
    # A second pass over the lengths keeps memory constant.
    for lengths, _ in _read_lengths(piece):
        for group in _groups(lengths, piece.file.read_sizes.chunk_bytes):
            data = read_bytes(piece.file, offset, sum(group))
            offset += len(data)
            checksum = CRC32C.update(data, checksum)
            bounds = itertools.pairwise(itertools.accumulate(group, initial=0))
            yield np.array([data[start:end] for start, end in bounds], dtype=object)
    if verify and checksum != piece.checksum:
        raise checksum_error(piece, checksum, Index.damage_advice)


def _read_lengths(piece: Piece) -> Iterator[tuple[list[int], int]]:
    """Runs of lengths, each with the position in the piece at which it ends."""
    position, left = 0, math.prod(piece.shape)
    while left:
        count = min(left, _STRINGS_AT_ONCE)
        data = read_bytes(piece.file, piece.offset + position, min(10 * count, piece.length - position))
        if len(data) >= count and data[:count].isascii():
            lengths, used = list(data[:count]), count
        else:
            lengths, used = [], 0
            for _ in range(count):
                length, used = decode_varint(data, used)
                lengths.append(length)
        if max(lengths) > piece.length:
            raise damaged(f"a string at offset {piece.offset:,} is longer than its tensor")
        position, left = position + used, left - count
        yield lengths, position


def _groups(lengths: list[int], nbytes: int) -> Iterator[list[int]]:
    windows = np.cumsum(lengths) // nbytes
    cuts = [0, *(np.flatnonzero(np.diff(windows)) + 1).tolist(), len(lengths)]
    return (lengths[start:end] for start, end in itertools.pairwise(cuts))


def _checksummed_lengths(lengths: Sequence[int]) -> bytes:
    if max(lengths, default=0) < 1 << 32:
        return np.array(lengths, "<u4").tobytes()
    return b"".join(length.to_bytes(4 if length < 1 << 32 else 8, "little") for length in lengths)


def write_strings(output: Output, array: Array) -> int:
    strings = array.ravel().tolist()
    lengths = list(map(len, strings))
    output.write(b"".join(map(encode_varint, lengths)))
    checksum = CRC32C.update(_checksummed_lengths(lengths), 0)
    data = b"".join([struct.pack("<I", mask(checksum)), *strings])
    output.write(data)
    return CRC32C.update(data, checksum)


def decode_variants(piece: Piece, verify: bool) -> Iterator[Array]:
    """Each element is a length, an opaque message, and the checksum so far."""
    offset, end, checksum = piece.offset, piece.offset + piece.length, 0
    for _ in range(math.prod(piece.shape)):
        length, used = decode_varint(read_bytes(piece.file, offset, min(10, end - offset)), 0)
        if offset + used + length + 4 > end:
            raise damaged(f"a variant at offset {offset:,} is longer than its tensor")
        data = read_bytes(piece.file, offset + used, length + 4)
        checksum = CRC32C.update(data, CRC32C.update(struct.pack("<Q", length), checksum))
        offset += used + len(data)
        yield np.array([data[:-4]], dtype=object)
    if verify and checksum != piece.checksum:
        raise checksum_error(piece, checksum, Index.damage_advice)


def write_variants(output: Output, array: Array) -> int:
    checksum = 0
    for element in array.ravel().tolist():
        checksum = CRC32C.update(struct.pack("<Q", len(element)) + element, checksum)
        so_far = struct.pack("<I", mask(checksum))
        output.write(encode_varint(len(element)) + element + so_far)
        checksum = CRC32C.update(so_far, checksum)
    return checksum
