"""Ops that parse `tf.train.SequenceExample` records: a context, and lists of features in steps."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from formats.dtypes import DType
from formats.protos.example import SequenceExample
from formats.protos.schema import Message
from savedmodel.ops.common import INT64, Value, by_part, zeros
from savedmodel.ops.op import Kernel, row
from savedmodel.ops.parsing.examples import (
    SPARSE_PARTS,
    Batch,
    FeatureShape,
    check_features,
    feature_reader,
    parse_records,
    values_of,
)
from savedmodel.ops.rows import columns_of, from_rows, rows_of, splits_of


class _FeatureLists:
    """The feature lists of some records. `shape` is their count, or empty for one that is no batch."""

    def __init__(self, records: Sequence[Message], shape: FeatureShape) -> None:
        self._lists, self._shape = [each.feature_lists.feature_list for each in records], shape

    def _steps(self, key: bytes, dtype: DType, *, required: bool = False) -> tuple[list[list[Any]], Value]:
        """The values of every step of every record, and how many steps each record has."""
        name, steps, lengths = key.decode(errors="replace"), [], []
        for position, lists in enumerate(self._lists):
            if required and name not in lists:
                raise ValueError(f"example {position} lacks the required feature list {name!r}")
            features = lists[name].feature if name in lists else ()
            steps += [values_of(feature, dtype, name, position) or [] for feature in features]
            lengths.append(len(features))
        return steps, np.array(lengths, INT64)

    def dense(self, key: bytes, dtype: DType, shape: FeatureShape, may_lack: bool) -> tuple[Value, Value]:
        steps, lengths = self._steps(key, dtype, required=not may_lack)
        if wrong := {len(values) for values in steps} - {math.prod(shape)}:
            raise ValueError(f"a step of the feature list {key!r} has {min(wrong)} values for shape {shape}")
        result = zeros((len(lengths), lengths.max(initial=0), *shape), dtype)
        result[rows_of(lengths), columns_of(lengths)] = np.array(steps, dtype).reshape(len(steps), *shape)
        return result.reshape(self._shape + result.shape[1:]), lengths.reshape(self._shape)

    def sparse(self, key: bytes, dtype: DType) -> tuple[Value, Value, Value]:
        steps, lengths = self._steps(key, dtype)
        within, values, (_, longest) = from_rows(steps, dtype)
        owners = within[:, 0]
        indices = np.stack([rows_of(lengths)[owners], columns_of(lengths)[owners], within[:, 1]], 1)
        shape = np.array([*self._shape, lengths.max(initial=0), longest], INT64)
        return indices[:, -len(shape) :], values, shape

    def ragged(self, key: bytes, dtype: DType, split_dtype: DType) -> tuple[Value, Value, Value]:
        steps, lengths = self._steps(key, dtype)
        values = np.array(list(itertools.chain.from_iterable(steps)), dtype)
        outer = splits_of(lengths, split_dtype)
        return values, outer if self._shape else outer[:0], splits_of(list(map(len, steps)), split_dtype)


def _parse_v2(
    *,
    Tcontext_dense: Sequence[DType] = (),
    context_sparse_types: Sequence[DType] = (),
    context_ragged_value_types: Sequence[DType] = (),
    context_ragged_split_types: Sequence[DType] = (),
    context_dense_shapes: Sequence[FeatureShape] = (),
    feature_list_dense_types: Sequence[DType] = (),
    feature_list_sparse_types: Sequence[DType] = (),
    feature_list_ragged_value_types: Sequence[DType] = (),
    feature_list_ragged_split_types: Sequence[DType] = (),
    feature_list_dense_shapes: Sequence[FeatureShape] = (),
) -> Kernel:
    read_context = feature_reader(
        context_sparse_types,
        Tcontext_dense,
        context_dense_shapes,
        context_ragged_value_types,
        context_ragged_split_types,
    )
    dense_specs = feature_list_dense_types, feature_list_dense_shapes
    ragged_specs = feature_list_ragged_value_types, feature_list_ragged_split_types
    check_features([*feature_list_sparse_types, *dense_specs[0], *ragged_specs[0]], dense_specs[1])

    def run(serialized: Value, _names: Value, *inputs: Value) -> Value:
        context_keys, (sparse, dense, ragged, may_lack), defaults = inputs[:3], inputs[3:7], inputs[7:]
        records = parse_records(SequenceExample, serialized)
        context = Batch((each.context for each in records), serialized.shape)
        lists = _FeatureLists(records, serialized.shape)
        return [
            *read_context(context, *context_keys, defaults),
            *by_part([lists.sparse(*each) for each in zip(sparse, feature_list_sparse_types, strict=True)]),
            *by_part([lists.dense(*each) for each in zip(dense, *dense_specs, may_lack, strict=True)]),
            *by_part([lists.ragged(*each) for each in zip(ragged, *ragged_specs, strict=True)]),
        ]

    return run


def _parse_single(**specs: Any) -> Kernel:
    """TF1's op for one record, whose keys are each an input, and which gives no lengths."""
    parse = _parse_v2(**specs)
    kinds = "context_sparse_types", "Tcontext_dense", "feature_list_sparse_types", "feature_list_dense_types"
    edges = splits_of([len(specs.get(kind, ())) for kind in kinds]).tolist()

    def run(serialized: Value, optional: Value, *inputs: Value) -> Value:
        keys, defaults = [key.item() for key in inputs[: edges[-1]]], inputs[edges[-1] : -1]
        *context, sparse, dense = (keys[start:stop] for start, stop in itertools.pairwise(edges))
        may_lack = [key in optional.tolist() for key in dense]
        outputs = parse(serialized.reshape(()), None, *context, (), sparse, dense, (), may_lack, *defaults)
        return outputs[: len(outputs) - len(dense)]

    return run


def _parse_v1(
    *,
    feature_list_dense_missing_assumed_empty: Sequence[bytes],
    context_sparse_keys: Sequence[bytes],
    context_dense_keys: Sequence[bytes],
    feature_list_sparse_keys: Sequence[bytes],
    feature_list_dense_keys: Sequence[bytes],
    **specs: Any,
) -> Kernel:
    """TF1's op for a batch, whose keys are attributes."""
    parse = _parse_v2(**specs)
    may_lack = [key in feature_list_dense_missing_assumed_empty for key in feature_list_dense_keys]
    keys = context_sparse_keys, context_dense_keys, (), feature_list_sparse_keys, feature_list_dense_keys, ()
    return lambda serialized, names, *defaults: parse(serialized, names, *keys, may_lack, *defaults)


def _outputs(*, ragged: bool, lengths: bool) -> Kernel:
    """Each group of outputs has one tensor for each dtype that an attribute lists."""
    groups = {
        "context_sparse_types": [f"context_{part}" for part in SPARSE_PARTS],
        "Tcontext_dense": ["context_dense_values"],
        "context_ragged_value_types": ["context_ragged_values", "context_ragged_row_splits"] * ragged,
        "feature_list_sparse_types": [f"feature_list_{part}" for part in SPARSE_PARTS],
        "feature_list_dense_types": ["feature_list_dense_values"] + ["feature_list_dense_lengths"] * lengths,
        "feature_list_ragged_value_types": [
            f"feature_list_ragged_{part}" for part in ("values", "outer_splits", "inner_splits") if ragged
        ],
    }

    def counts(attributes: Mapping[str, Any]) -> dict[str, int]:
        return {name: len(attributes.get(types, ())) for types, names in groups.items() for name in names}

    return counts


_COUNTS = "Ncontext_sparse Nfeature_list_sparse Nfeature_list_dense"

OPS = {
    "ParseSequenceExample": row(_parse_v1, _outputs(ragged=False, lengths=True), f"{_COUNTS} Ncontext_dense"),
    "ParseSequenceExampleV2": row(_parse_v2, _outputs(ragged=True, lengths=True), _COUNTS),
    "ParseSingleSequenceExample": row(
        _parse_single, _outputs(ragged=False, lengths=False), f"{_COUNTS} Ncontext_dense"
    ),
}
