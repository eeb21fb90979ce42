"""Nested specs and Python values, to and from the StructuredValue message."""

import collections
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from formats import dtypes
from formats.protos.saved_model import StructuredValue
from formats.protos.schema import Message
from formats.protos.tensors import decode_shape, decode_tensor, encode_shape
from savedmodel.values import nest
from savedmodel.values.specs import TensorSpec


@dataclass(frozen=True)
class Composite:
    """Stands for a ragged tensor, a dataset or another type that our functions neither take nor give."""

    name: str


def decode(message: Message) -> Any:
    """A dict's keys come sorted, which is the order of its leaves."""
    kind = message.WhichOneof("kind")
    value: Any = getattr(message, kind) if kind else None
    match kind:
        case None | "none_value":
            return None
        case "tensor_spec_value" | "bounded_tensor_spec_value":
            return TensorSpec(
                decode_shape(value.shape), dtypes.from_number(value.dtype).dtype, value.name or None
            )
        case "list_value":
            return [decode(each) for each in value.values]
        case "tuple_value":
            return tuple(decode(each) for each in value.values)
        case "dict_value":
            return {key: decode(value.fields[key]) for key in sorted(value.fields)}
        case "named_tuple_value":
            return _named_tuple(value)
        case "tensor_shape_value":
            return decode_shape(value)
        case "tensor_dtype_value":
            return dtypes.from_number(value).dtype
        case "tensor_value" | "numpy_value":
            return decode_tensor(value)
        case "type_spec_value":
            return Composite(value.type_spec_class_name or "composite tensor")
    return value


def _named_tuple(message: Message) -> Any:
    fields = [pair.key for pair in message.values]
    try:
        kind: Any = collections.namedtuple(message.name, fields, rename=True)  # type: ignore[misc]
    except ValueError:
        kind = collections.namedtuple("kind", fields, rename=True)  # type: ignore[misc, no-redef]
    return kind(*(decode(pair.value) for pair in message.values))


def encode(value: Any) -> Message:
    if value is None:
        return StructuredValue(none_value={})
    if isinstance(value, TensorSpec):
        number = dtypes.stored_type_of(value.dtype).number
        spec = {"name": value.name or "", "shape": encode_shape(value.shape), "dtype": number}
        return StructuredValue(tensor_spec_value=spec)
    if isinstance(value, Mapping):
        return StructuredValue(dict_value={"fields": {key: encode(item) for key, item in value.items()}})
    if nest.is_named_tuple(value):
        pairs = [{"key": key, "value": encode(item)} for key, item in zip(value._fields, value, strict=True)]
        return StructuredValue(named_tuple_value={"name": type(value).__name__, "values": pairs})
    if isinstance(value, list | tuple):
        field = "list_value" if isinstance(value, list) else "tuple_value"
        return StructuredValue(**{field: {"values": [encode(item) for item in value]}})
    if isinstance(value, np.ndarray | np.generic):
        return encode(value.tolist())
    if isinstance(value, bytes):
        value = value.decode()
    fields = {bool: "bool_value", int: "int64_value", float: "float64_value", str: "string_value"}
    return StructuredValue(**{fields[type(value)]: value})
