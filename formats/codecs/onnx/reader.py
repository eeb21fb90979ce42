"""Finds a model's initializers, those of its subgraphs included, and turns them into an index."""

import functools
import math
from collections import Counter
from collections.abc import Iterator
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
from formats.storage import File
from formats.storage.streams import Stream

_MODEL_GRAPH = 7
_GRAPH_NODE, _GRAPH_INITIALIZER, _GRAPH_SPARSE_INITIALIZER = 1, 5, 15
_NODE_ATTRIBUTE = 5
_ATTRIBUTE_GRAPHS = 6, 11
_SPARSE_VALUES, _SPARSE_DIMS = 1, 3
_DIMS, _TYPE, _SEGMENT, _NAME, _RAW_DATA, _EXTERNAL_DATA, _LOCATION = 1, 2, 3, 8, 9, 13, 14
_FLOAT_LISTS = {"float32": 4, "complex64": 4, "float64": 10, "complex128": 10}
_SMALL_NODE_BYTES = 4096
_GRAPH_ATTRIBUTE_TYPES = b"\xa0\x01\x05", b"\xa0\x01\x0a"  # as encoded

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


def read_index(file: File, resources: ExitStack) -> Index:
    read_at, builder = Stream(file).read_at, IndexBuilder("onnx", file.path)
    tensors: dict[str, _Tensor] = {}
    clashes: Counter[str] = Counter()
    with located(file.path):
        if not (graphs := list(wire.messages(read_at, Span(0, file.size), _MODEL_GRAPH))):
            raise corrupt("it starts as an ONNX model does, but has no graph")
        for tensor in _initializers(read_at, graphs):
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


def _initializers(read_at: ReadAt, graphs: list[Span]) -> Iterator[_Tensor]:
    """Outer graphs come first."""
    for _ in range(MAX_NESTING):
        inner: list[Span] = []
        for number, value, _ in (each for graph in graphs for each in wire.fields(read_at, graph)):
            if not isinstance(value, Span):
                continue
            if number == _GRAPH_INITIALIZER:
                yield _read_tensor(read_at, value)
            elif number == _GRAPH_SPARSE_INITIALIZER:
                yield _read_sparse(read_at, value)
            elif number == _GRAPH_NODE and _may_hold_graphs(read_at, value):
                for attribute in wire.messages(read_at, value, _NODE_ATTRIBUTE):
                    inner += wire.messages(read_at, attribute, *_ATTRIBUTE_GRAPHS)
        if not (graphs := inner):
            return
    raise LimitError(f"its graphs nest more than {MAX_NESTING} deep, which is the limit.")


def _may_hold_graphs(read_at: ReadAt, node: Span) -> bool:
    """Spares most nodes the time that walking them takes."""
    return node.length > _SMALL_NODE_BYTES or any(map(read_at(*node).__contains__, _GRAPH_ATTRIBUTE_TYPES))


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
        piece = Piece(file, *tensor.message, shape, decoder=functools.partial(_decode_list, stored))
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


def _decode_list(stored: StoredType, piece: Piece, verify: bool) -> Iterator[Array]:
    from formats.codecs.onnx import lists  # it imports protobuf, which most models do not need

    return lists.decode(stored, piece, verify)
