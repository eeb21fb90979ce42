"""Shapes, slices and tensors as messages, and their conversion to and from NumPy."""

import math
from collections.abc import Sequence

import numpy as np

from formats import dtypes
from formats.dtypes import Array, Shape, StoredType
from formats.errors import CorruptCheckpointError, LimitError, UnsupportedError
from formats.limits import MAX_GRAPH_BYTES, MAX_RANK
from formats.protos.schema import Message, define

_DATA_TYPES = {"DT_INVALID": 0}
_DATA_TYPES |= {row.enum_name: row.number for row in dtypes.STORED_TYPES}
_DATA_TYPES |= {f"{row.enum_name}_REF": row.number + dtypes.REFERENCE_OFFSET for row in dtypes.STORED_TYPES}

HELD_APART_FIELD = 1 << 20
"""Our own field of a TensorProto, which large_constants.py sets. It is never written to a file."""

_classes = define(
    "tensors",
    {
        "Dim": [("size", 1, "int64"), ("name", 2, "string")],
        "TensorShapeProto": [("dim", 2, "Dim[]"), ("unknown_rank", 3, "bool")],
        "Extent": [("start", 1, "int64"), ("length", 2, "int64", "has_length")],
        "TensorSliceProto": [("extent", 1, "Extent[]")],
        "VersionDef": [
            ("producer", 1, "int32"),
            ("min_consumer", 2, "int32"),
            ("bad_consumers", 3, "int32[]"),
        ],
        "TensorProto": [
            ("dtype", 1, "DataType"),
            ("tensor_shape", 2, "TensorShapeProto"),
            ("version_number", 3, "int32"),
            ("tensor_content", 4, "bytes"),
            ("float_val", 5, "float[]"),
            ("double_val", 6, "double[]"),
            ("int_val", 7, "int32[]"),
            ("string_val", 8, "bytes[]"),
            ("scomplex_val", 9, "float[]"),
            ("int64_val", 10, "int64[]"),
            ("bool_val", 11, "bool[]"),
            ("dcomplex_val", 12, "double[]"),
            ("half_val", 13, "int32[]"),
            ("uint32_val", 16, "uint32[]"),
            ("uint64_val", 17, "uint64[]"),
            ("float8_val", 18, "bytes"),
            ("held_apart", HELD_APART_FIELD, "uint32"),
        ],
    },
    enums={"DataType": _DATA_TYPES},
)
TensorProto = _classes["TensorProto"]
TensorShapeProto = _classes["TensorShapeProto"]

# The list that holds a type's values, and the dtype of its items. The other integers are in `int_val`.
VALUE_LISTS = {
    "float32": ("float_val", "float32"),
    "float64": ("double_val", "float64"),
    "complex64": ("scomplex_val", "float32"),
    "complex128": ("dcomplex_val", "float64"),
    "int64": ("int64_val", "int64"),
    "bool": ("bool_val", "bool"),
    "float16": ("half_val", "uint16"),
    "bfloat16": ("half_val", "uint16"),
    "uint32": ("uint32_val", "uint32"),
    "uint64": ("uint64_val", "uint64"),
}


def decode_shape(proto: Message) -> tuple[int | None, ...] | None:
    """None for an unknown rank, and for each unknown dimension."""
    if proto.unknown_rank:
        return None
    if len(proto.dim) > MAX_RANK:
        raise LimitError(f"a shape has rank {len(proto.dim):,}; the limit is {MAX_RANK}.")
    return tuple(None if dim.size < 0 else dim.size for dim in proto.dim)


def encode_shape(shape: Sequence[int | None] | None) -> Message:
    if shape is None:
        return TensorShapeProto(unknown_rank=True)
    return TensorShapeProto(dim=[{"size": -1 if size is None else size} for size in shape])


def decode_tensor(proto: Message, content: Array | None = None) -> Array:
    """The array in a graph's TensorProto. A short value list is padded with its last value.

    `content` has the bytes of one whose content is held apart.
    """
    if proto.held_apart and content is None:
        raise UnsupportedError("a tensor this large can only be the value of a Const node.")
    stored = dtypes.from_number(proto.dtype)
    dims = decode_shape(proto.tensor_shape)
    shape: Shape = tuple(size for size in dims or () if size is not None)
    if shape != dims:
        raise CorruptCheckpointError(f"a constant has the incomplete shape {dims}.")
    if math.prod(max(size, 1) for size in shape) * stored.dtype.itemsize > MAX_GRAPH_BYTES:
        raise LimitError(f"a constant of shape {shape} is over the limit of 2 GiB for a graph.")
    values, count = decode_values(proto, stored, content), math.prod(shape)
    if values.size > count or (values.size != count and (proto.held_apart or proto.tensor_content)):
        raise CorruptCheckpointError(f"a constant of shape {shape} holds {values.size:,} values.")
    if values.size == count:
        return values.reshape(shape)
    padded = np.full(count, b"", object) if stored.dtype == object else np.zeros(count, stored.dtype)
    if values.size:
        padded[: values.size] = values
        padded[values.size :] = values[-1]
    return padded.reshape(shape)


def decode_values(proto: Message, stored: StoredType, content: Array | None = None) -> Array:
    """The values that a TensorProto lists, flat, whatever shape it declares."""
    if stored.name == "string":
        return np.array(list(proto.string_val), dtype=object)
    if stored.dtype == object:
        raise UnsupportedError(f"a constant of type {stored.name} cannot be read.")
    try:
        if content is not None:
            return content.view(stored.dtype)
        if packed := proto.tensor_content or proto.float8_val:
            return np.frombuffer(packed, stored.dtype)
        if stored.name not in VALUE_LISTS:
            return np.array(proto.int_val, np.int32).astype(stored.dtype)
        field, item = VALUE_LISTS[stored.name]
        return np.array(getattr(proto, field)).astype(item, copy=False).view(stored.dtype)
    except ValueError:
        raise CorruptCheckpointError(f"a {stored.name} tensor ends in the middle of a value.") from None


def encode_tensor(array: Array) -> Message:
    proto = TensorProto(dtype=dtypes.stored_type_of(array.dtype).number)
    proto.tensor_shape.CopyFrom(encode_shape(array.shape))
    if array.dtype == object:
        proto.string_val.extend(array.ravel().tolist())
    else:
        proto.tensor_content = array.tobytes()
    return proto
