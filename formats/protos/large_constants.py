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
from formats.protos import wire
from formats.protos.schema import Message
from formats.protos.tensors import HELD_APART_FIELD, decode_tensor
from formats.protos.wire import Span, encode_varint

LEAST_GRAPH_BYTES = 4 << 20
"""A smaller graph is not worth the walk."""

_LEAST_CONSTANT_BYTES = 16 << 10
_WINDOW_BYTES = 64 << 10

# The field numbers that lead to a `tensor_content`, which is None.
_NODE: Any = {5: {2: {8: {4: None}}}}  # attr, its value, tensor
_SAVED_MODEL: Any = {
    2: {2: {1: _NODE, 2: {1: {3: _NODE}}}}
}  # meta_graphs, graph_def, node or library.function

ReadInto: TypeAlias = Callable[[memoryview, int], None]
"""Fills a buffer from an offset of the serialized graph."""


def _read_constant(read_into: ReadInto, span: Span) -> Array:
    content = np.empty(span.length, np.uint8)  # aligned, as the bytes in the graph are not
    read_into(content.data, span.offset)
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
    slim = walk.message(_SAVED_MODEL, Span(0, size))
    contents = [
        partial(_read_constant, read_later, span) if read_later else _read_constant(read_into, span)
        for span in walk.constants
    ]
    return SplitGraph(slim, LargeConstants(contents), list(map(bytes, walk.between)), size)


class _Walk:
    """One pass over protobuf's wire format, entering only the large fields that may lead to a constant."""

    def __init__(self, read_into: ReadInto, size: int) -> None:
        self._read_into, self._size = read_into, size
        self._window, self._window_offset = bytearray(), 0
        self.constants: list[Span] = []
        self.between = [bytearray()]

    def message(self, routes: Mapping[int, Any], span: Span) -> bytes:
        """The message without its large constants."""
        slim, start = bytearray(), span.offset
        for number, value, end in wire.fields(self._read_at, span):
            if isinstance(value, Span) and value.length >= _LEAST_CONSTANT_BYTES and number in routes:
                self._keep(start, value.offset)
                slim += encode_varint(number * 8 + wire.DELIMITED)
                if routes[number] is None:
                    self.constants.append(value)
                    self.between.append(bytearray())
                    slim += encode_varint(0)  # an empty content, and then its number
                    slim += encode_varint(HELD_APART_FIELD * 8 + wire.VARINT) + encode_varint(
                        len(self.constants)
                    )
                else:
                    inner = self.message(routes[number], value)
                    slim += encode_varint(len(inner)) + inner
            else:
                slim += self._keep(start, end)
            start = end
        return bytes(slim)

    def _keep(self, start: int, end: int) -> bytes:
        self.between[-1] += (data := self._read_at(start, end - start))
        return data

    def _read_at(self, offset: int, length: int) -> bytes:
        if not 0 <= offset - self._window_offset <= len(self._window) - length:
            self._window = bytearray(min(max(length, _WINDOW_BYTES), self._size - offset))
            self._window_offset = offset
            self._read_into(memoryview(self._window), offset)
        start = offset - self._window_offset
        return bytes(self._window[start : start + length])
