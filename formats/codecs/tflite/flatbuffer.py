"""Reads FlatBuffers tables from a stream, with every offset checked.

The `flatbuffers` library needs the whole file in memory, and trusts its offsets.
"""

import struct
from collections.abc import Iterator
from typing import Any

import numpy as np

from formats.dtypes import Array
from formats.layout.decoding import corrupt
from formats.storage.streams import FileStream

_MOST_PASSES = 32  # tables can be shared, so that a small file could otherwise take for ever


class Buffer:
    def __init__(self, stream: FileStream) -> None:
        self._stream = stream
        self._budget = _MOST_PASSES * stream.file.size

    def root(self) -> "FlatTable":
        return FlatTable(self, self.follow(0))

    def read(self, position: int, length: int) -> bytes:
        self._budget -= length
        if self._budget < 0:
            raise corrupt("its tables refer to one another over and over")
        return self._stream.read_at(position, length)

    def number(self, code: str, position: int) -> Any:
        return struct.unpack(f"<{code}", self.read(position, struct.calcsize(f"<{code}")))[0]

    def follow(self, position: int) -> int:
        return position + int(self.number("I", position))


class FlatTable:
    """Fields go by their slot in the schema. An absent one is 0, empty or None."""

    def __init__(self, buffer: Buffer, position: int) -> None:
        self._buffer, self._position = buffer, position
        slots = position - buffer.number("i", position)
        count = min(max(buffer.number("H", slots) // 2 - 2, 0), 16)  # later slots are not used here
        self._offsets = struct.unpack(f"<{count}H", buffer.read(slots + 4, 2 * count))

    def _field(self, slot: int) -> int | None:
        offset = self._offsets[slot] if slot < len(self._offsets) else 0
        return self._position + offset if offset else None

    def number(self, slot: int, code: str) -> int:
        field = self._field(slot)
        return 0 if field is None else int(self._buffer.number(code, field))

    def table(self, slot: int) -> "FlatTable | None":
        field = self._field(slot)
        return None if field is None else FlatTable(self._buffer, self._buffer.follow(field))

    def vector(self, slot: int) -> tuple[int, int]:
        """The position of the first element, and the count."""
        if (field := self._field(slot)) is None:
            return 0, 0
        start = self._buffer.follow(field)
        return start + 4, self._buffer.number("I", start)

    def array(self, slot: int, dtype: str) -> Array:
        start, count = self.vector(slot)
        return np.frombuffer(self._buffer.read(start, count * np.dtype(dtype).itemsize), dtype)

    def text(self, slot: int) -> str:
        return self._buffer.read(*self.vector(slot)).decode("utf-8", "surrogateescape")

    def item(self, slot: int, position: int) -> "FlatTable":
        start, count = self.vector(slot)
        if not 0 <= position < count:
            raise corrupt(f"it refers to item {position:,} of a list of {count:,}")
        return FlatTable(self._buffer, self._buffer.follow(start + 4 * position))

    def items(self, slot: int) -> Iterator["FlatTable"]:
        start, count = self.vector(slot)
        return (FlatTable(self._buffer, self._buffer.follow(start + 4 * each)) for each in range(count))
