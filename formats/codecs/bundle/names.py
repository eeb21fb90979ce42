"""The names of a bundle's files, and the keys of its entries."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from formats.dtypes import Shape

if TYPE_CHECKING:  # every format is looked for with this module, and protobuf is slow to import
    from formats.protos.schema import Message

INDEX_SUFFIX = ".index"
SHARD_SUFFIX = re.compile(r"\.data-\d{5,}-of-\d{5,}$")
OBJECT_GRAPH_KEY = "_CHECKPOINTABLE_OBJECT_GRAPH"
WHOLE_AXIS = -1

Extents = Sequence[tuple[int, int]]  # start and length


def shard_path(prefix: str, shard: int, count: int) -> str:
    return f"{prefix}.data-{shard:05d}-of-{count:05d}"


def decode_name(key: bytes) -> str:
    return key.decode("utf-8", "surrogateescape")


def encode_name(name: str) -> bytes:
    return name.encode("utf-8", "surrogateescape")


def read_extents(slice_proto: "Message") -> Extents:
    return [
        (axis.start, axis.length if axis.HasField("length") else WHOLE_AXIS) for axis in slice_proto.extent
    ]


def extents_box(extents: Extents, shape: Shape) -> tuple[Shape, Shape]:
    """The start and the shape of a piece."""
    sizes = (
        shape[axis] if length == WHOLE_AXIS and axis < len(shape) else length
        for axis, (_, length) in enumerate(extents)
    )
    return tuple(start for start, _ in extents), tuple(sizes)


def piece_key(name: str, extents: Extents) -> bytes:
    """The key of one piece of a partitioned tensor. A whole axis and its explicit extent differ here."""
    return piece_prefix(name) + piece_suffix(extents)


def piece_prefix(name: str) -> bytes:
    escaped = b"\0\xff".join(part.replace(b"\xff", b"\xff\0") for part in encode_name(name).split(b"\0"))
    return b"\0" + escaped + b"\0\1"


def piece_suffix(extents: Extents) -> bytes:
    rank = len(extents).to_bytes((len(extents).bit_length() + 7) // 8, "big")
    numbers = b"".join(_ordered_number(number) for extent in extents for number in extent)
    return bytes([len(rank)]) + rank + numbers


def _ordered_number(value: int) -> bytes:
    """Big-endian behind a unary length, so that bytes sort as the numbers do."""
    if value < 0:
        return bytes(byte ^ 0xFF for byte in _ordered_number(~value))
    size = value.bit_length() // 7 + 1
    return (((1 << size) - 1) << 7 * size | value).to_bytes(size, "big")
