"""Ops that parse serialized `tf.train.Example` records."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from google.protobuf.message import DecodeError

from formats.dtypes import OBJECT, DType, dtype_name
from formats.errors import UnsupportedError
from formats.protos.example import Example
from formats.protos.schema import Message
from savedmodel.ops.common import FLOAT32, INT64, Value, by_part, for_each
from savedmodel.ops.op import Kernel, plain, row
from savedmodel.ops.rows import from_rows, splits_of

_LISTS = {OBJECT: "bytes_list", FLOAT32: "float_list", INT64: "int64_list"}
SPARSE_PARTS = ("sparse_indices", "sparse_values", "sparse_shapes")
FeatureShape: TypeAlias = tuple[Any, ...]  # the first size is None for a feature of any length


def check_features(dtypes: Iterable[DType], shapes: Sequence[FeatureShape]) -> None:
    if unknown := set(dtypes) - _LISTS.keys():
        raise UnsupportedError(f"an example cannot hold {', '.join(map(dtype_name, unknown))}.")
    if any(shape is None or None in shape[1:] for shape in shapes):
        raise UnsupportedError(f"only the first size of a feature may be unknown: {shapes}.")


def parse_records(message: Message, serialized: Value) -> list[Message]:
    if serialized.ndim > 1:
        raise ValueError(f"serialized examples must be a vector, but have shape {serialized.shape}")
    records = []
    for position, record in enumerate(serialized.ravel().tolist()):
        try:
            records.append(message.FromString(record))
        except DecodeError:
            kind = message.DESCRIPTOR.name
            raise ValueError(f"example {position} is not a serialized tf.train.{kind}") from None
    return records


def values_of(feature: Message, dtype: DType, name: str, position: int) -> list[Any] | None:
    """The values of the feature `name` of an example, or None if it holds no list."""
    kind, wanted = feature.WhichOneof("kind"), _LISTS[dtype]
    if kind not in (None, wanted):
        raise ValueError(f"example {position}: feature {name!r} has a {kind}, but must have a {wanted}")
    return getattr(feature, wanted).value[:] if kind else None


class Batch:
    """The features of some examples. `shape` is their count, or empty for one example that is no batch."""

    def __init__(self, features: Iterable[Message], shape: FeatureShape) -> None:
        self._examples, self._shape = [each.feature for each in features], shape

    def _column(self, key: bytes, dtype: DType) -> list[Any]:
        """Each example's values, or None where it lacks the feature."""
        name = key.decode(errors="replace")
        return [
            values_of(features[name], dtype, name, position) if name in features else None
            for position, features in enumerate(self._examples)
        ]

    def dense(self, key: bytes, dtype: DType, shape: FeatureShape, default: Value) -> Value:
        column, name = self._column(key, dtype), key.decode(errors="replace")
        if shape[:1] == (None,):
            return self._padded(name, [values or [] for values in column], shape[1:], default)
        result = np.empty((len(column), math.prod(shape)), dtype)
        for position, values in enumerate(column):
            if values is None and default.size == 0 and result.size:
                raise ValueError(f"example {position} lacks the required feature {name!r}")
            if values is not None and len(values) != result.shape[1]:
                raise ValueError(
                    f"example {position}: feature {name!r} has {len(values)} values for shape {shape}"
                )
            result[position] = default.ravel() if values is None else values
        return result.reshape(self._shape + shape)

    def _padded(self, name: str, column: list[Any], inner: FeatureShape, fill: Value) -> Value:
        step, longest = max(math.prod(inner), 1), max(map(len, column), default=0)
        result = np.full((len(column), longest), fill.reshape(()), fill.dtype)
        for position, values in enumerate(column):
            if len(values) % step:
                raise ValueError(
                    f"example {position}: feature {name!r} has {len(values)} values for rows of {step}"
                )
            result[position, : len(values)] = values
        return result.reshape(*self._shape, longest // step, *inner)

    def sparse(self, key: bytes, dtype: DType) -> tuple[Value, Value, Value]:
        indices, values, shape = from_rows([values or [] for values in self._column(key, dtype)], dtype)
        return (indices, values, shape) if self._shape else (indices[:, 1:], values, shape[1:])

    def ragged(self, key: bytes, dtype: DType, split_dtype: DType) -> tuple[Value, Value]:
        column = [values or [] for values in self._column(key, dtype)]
        splits = splits_of(list(map(len, column)), split_dtype)
        return from_rows(column, dtype)[1], splits if self._shape else splits[:0]


def feature_reader(
    sparse_types: Sequence[DType],
    dense_types: Sequence[DType],
    dense_shapes: Sequence[FeatureShape],
    ragged_types: Sequence[DType] = (),
    split_types: Sequence[DType] = (),
) -> Kernel:
    """A function from a batch, the keys of each kind and the dense defaults to an op's outputs."""
    check_features([*sparse_types, *dense_types, *ragged_types], dense_shapes)

    def read(batch: Batch, sparse: Value, dense: Value, ragged: Value, defaults: Value) -> list[Value]:
        sparse = [batch.sparse(*each) for each in zip(sparse, sparse_types, strict=True)]
        dense = [batch.dense(*each) for each in zip(dense, dense_types, dense_shapes, defaults, strict=True)]
        ragged = [batch.ragged(*each) for each in zip(ragged, ragged_types, split_types, strict=True)]
        return [*by_part(sparse), *dense, *by_part(ragged)]

    return read


def _batch(serialized: Value) -> Batch:
    return Batch((each.features for each in parse_records(Example, serialized)), serialized.shape)


def _parse_v2(
    *,
    Tdense: Sequence[DType],
    dense_shapes: Sequence[FeatureShape],
    sparse_types: Sequence[DType],
    ragged_value_types: Sequence[DType],
    ragged_split_types: Sequence[DType],
) -> Kernel:
    read = feature_reader(sparse_types, Tdense, dense_shapes, ragged_value_types, ragged_split_types)
    return lambda serialized, _names, sparse, dense, ragged, *defaults: read(
        _batch(serialized), sparse, dense, ragged, defaults
    )


def _parse(
    *, Tdense: Sequence[DType], dense_shapes: Sequence[FeatureShape], sparse_types: Sequence[DType]
) -> Kernel:
    read = feature_reader(sparse_types, Tdense, dense_shapes)
    sparse, keyed = len(sparse_types), len(sparse_types) + len(Tdense)

    def run(serialized: Value, _names: Value, *inputs: Value) -> Value:
        keys = [key.item() for key in inputs[:keyed]]
        return read(_batch(serialized), keys[:sparse], keys[sparse:], (), inputs[keyed:])

    return run


def _parse_single(
    *,
    sparse_keys: Sequence[bytes],
    dense_keys: Sequence[bytes],
    sparse_types: Sequence[DType],
    Tdense: Sequence[DType],
    dense_shapes: Sequence[FeatureShape],
) -> Kernel:
    read = feature_reader(sparse_types, Tdense, dense_shapes)
    return lambda serialized, *defaults: read(
        _batch(serialized.reshape(())), sparse_keys, dense_keys, (), defaults
    )


def _from_json(text: bytes) -> bytes:
    from google.protobuf import json_format  # slow to import, and rarely needed

    try:
        return bytes(json_format.Parse(text, Example()).SerializeToString())
    except json_format.ParseError as error:
        raise ValueError(f"the input is not a tf.train.Example in JSON: {str(error)[:200]!r}") from None


def _outputs(attributes: Mapping[str, Any]) -> dict[str, int]:
    sparse = dict.fromkeys(SPARSE_PARTS, len(attributes["sparse_types"]))
    return sparse | {"dense_values": len(attributes["Tdense"])}


def _outputs_v2(attributes: Mapping[str, Any]) -> dict[str, int]:
    ragged = dict.fromkeys(("ragged_values", "ragged_row_splits"), len(attributes["ragged_value_types"]))
    return _outputs(attributes) | ragged


OPS = {
    "DecodeJSONExample": plain(for_each(_from_json), "binary_examples", ""),
    "ParseExample": row(_parse, _outputs, "Nsparse Ndense"),
    "ParseExampleV2": row(_parse_v2, _outputs_v2, "num_sparse"),
    "ParseSingleExample": row(_parse_single, _outputs, "num_sparse"),
}
