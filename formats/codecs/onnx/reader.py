"""Turns a model's initializers and its nodes' weights into an index, from subgraphs and functions too."""

import functools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Container, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field

from formats import dtypes
from formats.codecs.siblings import open_siblings
from formats.dtypes import Array, StoredType
from formats.errors import LimitError, located
from formats.layout.decoding import PACKED_BITS, add_unreadable, corrupt, decode_packed, unique_name
from formats.layout.index import Index, IndexBuilder, Piece, check_count, make_kind
from formats.limits import MAX_NESTING
from formats.protos import wire
from formats.protos.wire import ReadAt, Span
from formats.storage import File, read_bytes
from formats.storage.streams import FileStream

_MODEL_GRAPH, _MODEL_TRAINING, _MODEL_FUNCTION = 7, 20, 25
_TRAINING_GRAPHS = 1, 2
_FUNCTION_NAME, _FUNCTION_NODE, _FUNCTION_DEFAULT = 1, 7, 11
_GRAPH_NODE, _GRAPH_INITIALIZER, _GRAPH_SPARSE_INITIALIZER = 1, 5, 15
_NODE_OUTPUT, _NODE_OPERATOR, _NODE_ATTRIBUTE, _NODE_DOMAIN = 2, 4, 5, 7
_ATTRIBUTE_NAME = 1
_ATTRIBUTE_GRAPHS, _ATTRIBUTE_TENSORS, _ATTRIBUTE_SPARSE = (6, 11), (5, 10), (22, 23)
_FLOAT, _INT, _STRING, _FLOATS, _INTS, _STRINGS = 2, 3, 4, 7, 8, 9  # an attribute's plain values
_PLAIN_TYPES = {_FLOAT: 1, _INT: 7, _STRING: 8, _FLOATS: 1, _INTS: 7, _STRINGS: 8}  # as in `_TYPES`
_STANDARD_DOMAINS, _CLASSICAL_DOMAIN = ("", "ai.onnx"), "ai.onnx.ml"
_SPARSE_VALUES, _SPARSE_DIMS = 1, 3
_DIMS, _TYPE, _SEGMENT, _NAME, _RAW_DATA, _EXTERNAL_DATA, _LOCATION = 1, 2, 3, 8, 9, 13, 14
_FLOAT_LISTS = {"float32": 4, "complex64": 4, "float64": 10, "complex128": 10}
_SMALL_NODE_BYTES = 4096
# A node that holds weights has such a name, or an attribute whose type is a tensor, a graph or floats.
_SIGN_OF_WEIGHTS = re.compile(rb"Constant|ai\.onnx\.ml|\xa0\x01[\x04-\x06\x09-\x0c]")

_TYPES = {
    1: "float32",
    2: "uint8",
    3: "int8",
    4: "uint16",
    5: "int16",
    6: "int32",
    7: "int64",
    8: "string",
    9: "bool",
    10: "float16",
    11: "float64",
    12: "uint32",
    13: "uint64",
    14: "complex64",
    15: "complex128",
    16: "bfloat16",
    17: "float8_e4m3fn",
    18: "float8_e4m3fnuz",
    19: "float8_e5m2",
    20: "float8_e5m2fnuz",
    21: "uint4",
    22: "int4",
    23: "float4_e2m1fn",
    24: "float8_e8m0fnu",
    25: "uint2",
    26: "int2",
}


@dataclass
class _Tensor:
    message: Span
    name: str = ""
    type_number: int = 0
    dims: list[int] = field(default_factory=list)
    data: dict[int, Span] = field(default_factory=dict)  # by field
    external: dict[str, str] = field(default_factory=dict)
    is_external: bool = False
    unsupported: str = ""  # its form, if that cannot be read
    plain_field: int = 0  # which holds its values, if `message` is an attribute and no tensor


def read_index(file: File, resources: ExitStack) -> Index:
    read_at, builder = FileStream(file).read_at, IndexBuilder("onnx", file.path)
    tensors: dict[str, _Tensor] = {}
    clashes: Counter[str] = Counter()
    with located(file.path):
        if not (graphs := list(wire.messages(read_at, Span(0, file.size), _MODEL_GRAPH))):
            raise corrupt("it starts as an ONNX model does, but has no graph")
        for tensor in _Search(read_at).tensors(Span(0, file.size), graphs):
            tensors[unique_name(tensor.name, tensors, clashes)] = tensor  # two branches may share a name
            check_count(len(tensors), file.path)
    locations = {each.external.get("location", "") for each in tensors.values() if each.is_external}
    files = open_siblings(file, locations, resources)
    for name, tensor in tensors.items():
        with located(file.path, name):
            _add(
                builder,
                files[tensor.external.get("location", "")] if tensor.is_external else file,
                name,
                tensor,
            )
    return builder.build()


class _Search:
    """Goes through a model's graphs, the outer ones first."""

    def __init__(self, read_at: ReadAt) -> None:
        self._read_at = read_at
        self._graphs: list[Span] = []  # of the next level
        self._in_nodes: list[_Tensor] = []

    def tensors(self, model: Span, graphs: list[Span]) -> Iterator[_Tensor]:
        """Initializers come first, so that they keep their names where a node has the same."""
        yield from self._initializers(graphs)
        for number, value, _ in wire.fields(self._read_at, model):
            if number == _MODEL_TRAINING and isinstance(value, Span):
                self._graphs += wire.messages(self._read_at, value, *_TRAINING_GRAPHS)
            elif number == _MODEL_FUNCTION and isinstance(value, Span):
                self._note_function(value)
        yield from self._initializers(self._graphs)
        yield from self._in_nodes

    def _initializers(self, graphs: list[Span]) -> Iterator[_Tensor]:
        for _ in range(MAX_NESTING):
            self._graphs = []
            for number, value, _ in (each for graph in graphs for each in wire.fields(self._read_at, graph)):
                if not isinstance(value, Span):
                    continue
                if number == _GRAPH_INITIALIZER:
                    yield _read_tensor(self._read_at, value)
                elif number == _GRAPH_SPARSE_INITIALIZER:
                    yield _read_sparse(self._read_at, value)
                elif number == _GRAPH_NODE:
                    self._note_node(value)
            if not (graphs := self._graphs):
                return
        raise LimitError(f"its graphs nest more than {MAX_NESTING} deep, which is the limit.")

    def _parts(self, message: Span) -> defaultdict[int, list[Span]]:
        parts = defaultdict[int, list[Span]](list)
        for number, value, _ in wire.fields(self._read_at, message):
            if isinstance(value, Span):
                parts[number].append(value)
        return parts

    def _first_text(self, spans: list[Span]) -> str:
        return _text(self._read_at, spans[0]) if spans else ""

    def _note_function(self, function: Span) -> None:
        parts = self._parts(function)
        for node in parts[_FUNCTION_NODE]:
            self._note_node(node)
        for attribute in parts[_FUNCTION_DEFAULT]:
            self._note_attribute(attribute, self._first_text(parts[_FUNCTION_NAME]), [_FLOATS])

    def _note_node(self, node: Span) -> None:
        if node.length <= _SMALL_NODE_BYTES and not _SIGN_OF_WEIGHTS.search(self._read_at(*node)):
            return  # spares most nodes the time that walking them takes
        parts = self._parts(node)
        output, operator, domain = (
            self._first_text(parts[each]) for each in (_NODE_OUTPUT, _NODE_OPERATOR, _NODE_DOMAIN)
        )
        for attribute in parts[_NODE_ATTRIBUTE]:
            if domain not in _STANDARD_DOMAINS:
                self._note_attribute(
                    attribute, output, [_FLOATS, _INTS] if domain == _CLASSICAL_DOMAIN else [_FLOATS]
                )
            elif operator == "Constant":
                self._note_attribute(attribute, output, _PLAIN_TYPES, is_the_output=True)
            else:  # the attributes of a standard operator are settings
                self._graphs += wire.messages(self._read_at, attribute, *_ATTRIBUTE_GRAPHS)

    def _note_attribute(
        self, attribute: Span, owner: str, plain_fields: Container[int], *, is_the_output: bool = False
    ) -> None:
        """Its tensors count as weights, and so do its values in `plain_fields`."""
        name, found = "", []
        for number, value, _ in wire.fields(self._read_at, attribute):
            if number in plain_fields:
                from formats.codecs.onnx import lists  # it imports protobuf, which most models do not need

                dims = list(lists.attribute_values(self._read_at(*attribute), number).shape)
                found.append(_Tensor(attribute, "", _PLAIN_TYPES[number], dims, plain_field=number))
                break  # a list has a field for each value
            if not isinstance(value, Span):
                continue
            if number == _ATTRIBUTE_NAME:
                name = _text(self._read_at, value)
            elif number in _ATTRIBUTE_GRAPHS:
                self._graphs.append(value)
            elif number in _ATTRIBUTE_TENSORS:
                found.append(_read_tensor(self._read_at, value))
            elif number in _ATTRIBUTE_SPARSE:
                found.append(_read_sparse(self._read_at, value))
        for tensor in found:
            tensor.name = owner if is_the_output else f"{owner}.{name}"
        self._in_nodes += found


def _read_tensor(read_at: ReadAt, message: Span) -> _Tensor:
    tensor = _Tensor(message)
    for number, value, _ in wire.fields(read_at, message):
        if number == _DIMS:
            tensor.dims += _numbers(read_at, value)
        elif not isinstance(value, Span):
            if number == _TYPE:
                tensor.type_number = value or 0
            elif number == _LOCATION:
                tensor.is_external = value == 1
        elif number == _NAME:
            tensor.name = _text(read_at, value)
        elif number == _EXTERNAL_DATA:
            pair = {
                key: _text(read_at, each)
                for key, each, _ in wire.fields(read_at, value)
                if isinstance(each, Span)
            }
            tensor.external[pair.get(1, "")] = pair.get(2, "")
        elif number == _SEGMENT:
            tensor.unsupported = "segmented"
        else:
            tensor.data[number] = value
    return tensor


def _read_sparse(read_at: ReadAt, message: Span) -> _Tensor:
    tensor = _Tensor(message, unsupported="sparse")
    for number, value, _ in wire.fields(read_at, message):
        if number == _SPARSE_VALUES and isinstance(value, Span):
            tensor.name = _read_tensor(read_at, value).name
        elif number == _SPARSE_DIMS:
            tensor.dims += _numbers(read_at, value)
    return tensor


def _numbers(read_at: ReadAt, value: int | Span | None) -> list[int]:
    return list(wire.packed_varints(read_at(*value))) if isinstance(value, Span) else [value or 0]


def _text(read_at: ReadAt, span: Span) -> str:
    return read_at(*span).decode("utf-8", "surrogateescape")


def _add(builder: IndexBuilder, file: File, name: str, tensor: _Tensor) -> None:
    """`file` holds its values."""
    if tensor.unsupported or tensor.type_number not in _TYPES:
        kind = tensor.unsupported or f"ONNX type {tensor.type_number}"
        add_unreadable(builder, file, name, kind, tuple(tensor.dims), f"its type ({kind}) cannot be read")
        return
    stored = dtypes.BY_NAME[_TYPES[tensor.type_number]]
    shape = make_kind(stored, tensor.dims).shape
    count, bits = math.prod(shape), PACKED_BITS.get(stored.name)
    length = (count * bits + 7) // 8 if bits else count * stored.itemsize
    raw = _find_raw_bytes(tensor, stored, length)
    if raw is None:
        if count > 4 * tensor.message.length:
            raise corrupt(f"{tensor.message.length:,} bytes cannot hold the values of shape {shape}")
        piece = Piece(
            file, *tensor.message, shape, decoder=functools.partial(_decode_list, stored, tensor.plain_field)
        )
    elif raw.length != length:
        raise corrupt(f"{raw.length:,} bytes do not fit {stored.name} of shape {shape}")
    else:
        decoder = functools.partial(decode_packed, stored.dtype, bits) if bits else None
        piece = Piece(file, *raw, shape, decoder=decoder)
    builder.add(name, stored, shape, [piece])


def _find_raw_bytes(tensor: _Tensor, stored: StoredType, length: int) -> Span | None:
    if tensor.is_external:
        numbers = tensor.external.get("offset") or "0", tensor.external.get("length") or str(length)
        if not all(each.isdecimal() and len(each) < 20 for each in numbers):
            raise corrupt("the offset or the length of its external data is no number")
        return Span(*map(int, numbers))
    if stored.is_object:
        return None
    floats = tensor.data.get(_FLOAT_LISTS.get(stored.name, 0))  # a packed list of them is their raw bytes
    return tensor.data.get(_RAW_DATA) or (floats if floats and floats.length == length else None)


def _decode_list(stored: StoredType, plain_field: int, piece: Piece, verify: bool) -> Iterator[Array]:
    from formats.codecs.onnx import lists  # it imports protobuf, which most models do not need

    if plain_field:
        return iter(
            [lists.attribute_values(read_bytes(piece.file, piece.offset, piece.length), plain_field).ravel()]
        )
    return lists.decode(stored, piece, verify)
