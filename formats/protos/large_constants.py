"""Keeps a graph's large constants out of its message, so that each is in memory once, or not at all.

Parsing a message copies its bytes, and reading a field copies them again. So the serialized SavedModel is
walked first, and each large `tensor_content` is replaced by a number that says where it is held.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from formats.dtypes import Array
from formats.errors import CorruptCheckpointError
from formats.protos.schema import Message
from formats.protos.tensors import HELD_APART_FIELD, decode_tensor

LEAST_GRAPH_BYTES = 4 << 20
"""A smaller graph is not worth the walk."""

_LEAST_CONSTANT_BYTES = 16 << 10
_WINDOW_BYTES = 64 << 10
_VARINT, _DELIMITED = 0, 2  # wire types
_FIXED_SIZES = {1: 8, 5: 4}

# The field numbers that lead to a `tensor_content`, which is None.
_NODE: Any = {5: {2: {8: {4: None}}}}  # attr, its value, tensor
_SAVED_MODEL: Any = {
    2: {2: {1: _NODE, 2: {1: {3: _NODE}}}}
}  # meta_graphs, graph_def, node or library.function

ReadInto: TypeAlias = Callable[[memoryview, int], None]
"""Fills a buffer from an offset of the serialized graph."""


class _Span(NamedTuple):
    offset: int
    size: int

    def read(self, read_into: ReadInto) -> Array:
        content = np.empty(self.size, np.uint8)  # aligned, as the bytes in the graph are not
        read_into(content.data, self.offset)
        content.flags.writeable = False
        return content


class LargeConstants:
    """The contents taken out of one graph. Each is an array of bytes, or a function that reads it."""

    def __init__(self, contents: Sequence[Array | Callable[[], Array]] = ()) -> None:
        self._contents = dict(enumerate(contents, 1))

    def content(self, number: int) -> Array:
        if number not in self._contents:
            raise CorruptCheckpointError("the graph is damaged: a constant has no content.")
        content = self._contents[number]
        return content() if callable(content) else content

    def is_unread(self, tensor: Message) -> bool:
        return callable(self._contents.get(tensor.held_apart))

    def decode(self, tensor: Message) -> Array:
        """The array in a TensorProto of this graph. That of a large one is a view, and not a copy."""
        return decode_tensor(tensor, self.content(tensor.held_apart) if tensor.held_apart else None)

    def put_back(self, nodes: Sequence[Message]) -> None:
        """Make copies of this graph's NodeDefs whole again, so that they can be used without it."""
        for attr in (attr for node in nodes if self._contents for attr in node.attr.values()):
            if attr.tensor.held_apart:
                attr.tensor.tensor_content = self.content(attr.tensor.held_apart).tobytes()
                attr.tensor.ClearField("held_apart")

    def put_back_in_graph(self, graph_def: Message) -> None:
        for nodes in (graph_def.node, *(function.node_def for function in graph_def.library.function)):
            self.put_back(nodes)


class SplitGraph(NamedTuple):
    """A serialized SavedModel, as a smaller one and the constants that it lacks."""

    slim: bytes
    constants: LargeConstants
    between: Sequence[bytes]
    """The original bytes before, between and after the constants."""

    size: int

    def pieces(self) -> Iterator[bytes | memoryview]:
        """The original, byte for byte, with no copy."""
        yield self.between[0]
        for number, following in enumerate(self.between[1:], 1):
            yield self.constants.content(number).data
            yield following


def split_graph(read_into: ReadInto, size: int, read_later: ReadInto | None = None) -> SplitGraph:
    """With `read_later`, the constants stay unread, and that function fetches one whenever it is needed.

    Malformed bytes raise ValueError.
    """
    walk = _Walk(read_into, size)
    slim = walk.message(_SAVED_MODEL, size)
    contents = [
        partial(span.read, read_later) if read_later else span.read(read_into) for span in walk.constants
    ]
    return SplitGraph(slim, LargeConstants(contents), list(map(bytes, walk.between)), size)


class _Walk:
    """One pass over protobuf's wire format, entering only the large fields that may lead to a constant."""

    def __init__(self, read_into: ReadInto, size: int) -> None:
        self._read_into, self._size = read_into, size
        self._offset = 0
        self._ahead = memoryview(b"")
        self.constants: list[_Span] = []
        self.between = [bytearray()]

    def message(self, routes: Mapping[int, Any], end: int) -> bytes:
        """The message that lies from here to `end`, without its large constants."""
        slim = bytearray()
        while self._offset < end:
            key = self._varint()
            number, kind = divmod(key, 8)
            slim += _encode_varint(key)
            if kind == _VARINT:
                slim += _encode_varint(self._varint())
            elif kind in _FIXED_SIZES:
                slim += self._take(_FIXED_SIZES[kind])
            elif kind != _DELIMITED or (size := self._varint()) > end - self._offset:
                raise ValueError(f"the field before byte {self._offset:,} is malformed or runs past the end")
            elif size < _LEAST_CONSTANT_BYTES or number not in routes:
                slim += _encode_varint(size) + self._take(size)
            elif routes[number] is None:
                self._skip_constant(size)
                slim += _encode_varint(0)  # an empty content, and then its number
                slim += _encode_varint(HELD_APART_FIELD * 8 + _VARINT) + _encode_varint(len(self.constants))
            else:
                inner = self.message(routes[number], self._offset + size)
                slim += _encode_varint(len(inner)) + inner
        if self._offset > end:
            raise ValueError(f"a field runs past the end of its message at byte {end:,}")
        return bytes(slim)

    def _skip_constant(self, size: int) -> None:
        self.constants.append(_Span(self._offset, size))
        self.between.append(bytearray())
        self._offset, self._ahead = self._offset + size, self._ahead[size:]

    def _take(self, size: int) -> memoryview:
        if size > len(self._ahead):
            if size > self._size - self._offset:
                raise ValueError("it ends in the middle of a field")
            self._ahead = memoryview(bytearray(min(max(size, _WINDOW_BYTES), self._size - self._offset)))
            self._read_into(self._ahead, self._offset)
        taken, self._ahead = self._ahead[:size], self._ahead[size:]
        self._offset += size
        self.between[-1] += taken
        return taken

    def _varint(self) -> int:
        value = 0
        for shift in range(0, 70, 7):
            (byte,) = self._take(1)
            value |= (byte & 127) << shift
            if byte < 128:
                return value
        raise ValueError(f"the number before byte {self._offset:,} is too long")


def _encode_varint(value: int) -> bytes:
    encoded = bytearray()
    while value > 127:
        encoded.append(value & 127 | 128)
        value >>= 7
    return bytes([*encoded, value])
