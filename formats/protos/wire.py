"""Walks a protocol buffer without reading its long fields, which the protobuf library cannot do."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

from formats.errors import CorruptCheckpointError

VARINT, DELIMITED = 0, 2  # wire types
_FIXED_BYTES = {1: 8, 5: 4}
_MOST_VARINT_BYTES = 10

ReadAt: TypeAlias = Callable[[int, int], bytes]
"""Takes an offset and a length."""


class MalformedError(CorruptCheckpointError, ValueError):
    """The bytes are not in the wire format."""


class Span(NamedTuple):
    offset: int
    length: int


def fields(read_at: ReadAt, message: Span) -> Iterator[tuple[int, int | Span | None, int]]:
    """Each field's number, its value, and the offset of its end.

    A value is a varint, the span of a delimited field's bytes, or None if it has a fixed width.
    """
    position, end = message.offset, message.offset + message.length
    while position < end:
        data = read_at(position, min(2 * _MOST_VARINT_BYTES, end - position))
        tag, used = decode_varint(data, 0)
        number, wire_type = divmod(tag, 8)
        value: int | Span | None = None
        if wire_type == VARINT and number:
            value, used = decode_varint(data, used)
        elif wire_type == DELIMITED and number:
            length, used = decode_varint(data, used)
            value, used = Span(position + used, length), used + length
        elif wire_type in _FIXED_BYTES and number:
            used += _FIXED_BYTES[wire_type]
        else:
            raise _malformed(f"there is no valid field at offset {position:,}")
        if position + used > end:
            raise _malformed(
                f"the field at offset {position:,} needs {used:,} bytes, but has {end - position:,}"
            )
        position += used
        yield number, value, position


def messages(read_at: ReadAt, message: Span, *numbers: int) -> Iterator[Span]:
    return (
        each for number, each, _ in fields(read_at, message) if number in numbers and isinstance(each, Span)
    )


def packed_varints(data: bytes) -> Iterator[int]:
    position = 0
    while position < len(data):
        value, position = decode_varint(data, position)
        yield value


def decode_varint(data: bytes, position: int) -> tuple[int, int]:
    """The value, and the position after it."""
    value = 0
    for count, byte in enumerate(data[position : position + _MOST_VARINT_BYTES]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, position + count + 1
    raise _malformed("a number has no end")


def encode_varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)


def _malformed(problem: str) -> MalformedError:
    return MalformedError(f"{problem}. The file is truncated or damaged: copy it again.")
