"""Walks a protocol buffer in a file without reading its long fields, which the protobuf library cannot do."""

from collections.abc import Iterator
from typing import NamedTuple

from formats.layout.decoding import corrupt
from formats.storage.streams import Stream

_VARINT, _LENGTH = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_MOST_VARINT_BYTES = 10


class Span(NamedTuple):
    offset: int
    length: int


def fields(stream: Stream, message: Span) -> Iterator[tuple[int, int | Span | None]]:
    """Each field's number, with its varint, the span of its bytes, or None if it has a fixed width."""
    position, end = message.offset, message.offset + message.length
    while position < end:
        data = stream.read_at(position, min(2 * _MOST_VARINT_BYTES, end - position))
        tag, used = _varint(data, 0)
        number, wire_type = divmod(tag, 8)
        value: int | Span | None = None
        if wire_type == _VARINT and number:
            value, used = _varint(data, used)
        elif wire_type == _LENGTH and number:
            length, used = _varint(data, used)
            value, used = Span(position + used, length), used + length
        elif wire_type in _FIXED_BYTES and number:
            used += _FIXED_BYTES[wire_type]
        else:
            raise corrupt(f"there is no valid field at offset {position:,}")
        if position + used > end:
            raise corrupt(
                f"the field at offset {position:,} needs {used:,} bytes, but has {end - position:,}"
            )
        position += used
        yield number, value


def messages(stream: Stream, message: Span, *numbers: int) -> Iterator[Span]:
    return (each for number, each in fields(stream, message) if number in numbers and isinstance(each, Span))


def packed_varints(data: bytes) -> Iterator[int]:
    position = 0
    while position < len(data):
        value, position = _varint(data, position)
        yield value


def _varint(data: bytes, position: int) -> tuple[int, int]:
    """The value, and the position after it."""
    value = 0
    for count, byte in enumerate(data[position : position + _MOST_VARINT_BYTES]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, position + count + 1
    raise corrupt("a number has no end")
