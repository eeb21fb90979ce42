"""Ops on a ragged tensor, which is flat values and, outermost first, the row splits of each ragged axis."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from formats.dtypes import OBJECT, DType
from formats.errors import UnsupportedError
from savedmodel.ops.common import INT64, Value, check_indices
from savedmodel.ops.op import Kernel, plain, row
from savedmodel.ops.rows import columns_of, coordinates_of, lengths_of, rows_of, splits_of
from savedmodel.ops.sparse.tensors import fill_empty_rows


def _nested_lengths(nested_splits: Sequence[Value], values: Value) -> list[Value]:
    counts = [*(splits.size - 1 for splits in nested_splits[1:]), len(values)]
    return [lengths_of(splits, count) for splits, count in zip(nested_splits, counts, strict=False)]


def _coordinates(nested_lengths: Sequence[Value]) -> list[Value]:
    """For each axis, every value's coordinate."""
    coordinates = [np.arange(len(nested_lengths[0]), dtype=INT64)]
    for lengths in nested_lengths:
        coordinates = [*(np.repeat(outer, lengths) for outer in coordinates), columns_of(lengths)]
    return coordinates


def _bounds(nested_lengths: Sequence[Value]) -> list[int]:
    """The least shape that holds every row."""
    return [len(nested_lengths[0]), *(int(each.max(initial=0)) for each in nested_lengths)]


def _to_dense(*, row_partition_types: tuple[bytes, ...]) -> Kernel:
    has_count = row_partition_types[:1] == (b"FIRST_DIM_SIZE",)
    kinds = row_partition_types[has_count:]
    if (
        not kinds
        or set(kinds) - {b"ROW_SPLITS", b"VALUE_ROWIDS"}
        or not (has_count or kinds[0] == b"ROW_SPLITS")
    ):
        raise UnsupportedError(f"the row partitions {row_partition_types} are not splits or row ids.")

    def partition_lengths(partitions: Sequence[Value]) -> list[Value]:
        count, nested = int(partitions[0]) if has_count else partitions[0].size - 1, []
        for kind, partition in zip(kinds, partitions[has_count:], strict=True):
            if kind == b"ROW_SPLITS":
                lengths = lengths_of(partition, partition[-1])
            else:
                check_indices(partition, count, "row")
                if (partition[1:] < partition[:-1]).any():
                    raise ValueError("the row ids of a ragged tensor are out of order")
                lengths = np.bincount(partition, minlength=count)
            nested.append(lengths)
            count = int(lengths.sum())
        return nested

    def run(shape: Value, values: Value, default: Value, *partitions: Value) -> Value:
        nested = partition_lengths(partitions)
        if nested[-1].sum() != len(values):
            raise ValueError(f"the rows of a ragged tensor do not cover its {len(values)} values")
        natural = [*_bounds(nested), *values.shape[1:]]
        wanted = shape.tolist() if shape.ndim else natural
        sizes = [own if size < 0 else size for size, own in zip(wanted, natural, strict=True)]
        result = np.full(sizes, default, values.dtype)
        if len(nested) == values.ndim == 1 and sizes[0] == natural[0] and sizes[1] >= natural[1]:
            result[np.arange(sizes[1]) < nested[0][:, None]] = values  # rows that are only padded
            return result
        coordinates = _coordinates(nested)
        kept = np.logical_and.reduce([each < size for each, size in zip(coordinates, sizes, strict=False)])
        result[tuple(each[kept] for each in coordinates)] = values[kept]
        return result

    return run


def _to_sparse(*inputs: Value) -> Value:
    *nested_splits, values = inputs
    nested = _nested_lengths(nested_splits, values)
    coordinates, bounds = _coordinates(nested), _bounds(nested)
    inner = coordinates_of(np.arange(np.prod(values.shape[1:], dtype=int)), values.shape[1:])
    indices = np.hstack([np.stack(coordinates, 1).repeat(len(inner), 0), np.tile(inner, (len(values), 1))])
    return indices, values.reshape(-1), np.array([*bounds, *values.shape[1:]], INT64)


def _gather(*inputs: Value) -> Value:
    *nested_splits, values, indices = inputs
    dtype, rows = nested_splits[0].dtype, indices.reshape(-1)
    check_indices(rows, nested_splits[0].size - 1)
    counts = np.cumprod(indices.shape, dtype=INT64)
    results = [
        np.arange(count + 1, dtype=dtype) * size
        for count, size in zip(counts, indices.shape[1:], strict=False)
    ]
    for splits, lengths in zip(nested_splits, _nested_lengths(nested_splits, values), strict=True):
        lengths = lengths[rows]
        results.append(splits_of(lengths, dtype))
        rows = np.repeat(splits[rows], lengths) + columns_of(lengths)
    return [*results[indices.ndim == 0 :], values[rows]]  # one index takes a row, which is not ragged itself


def _range(*, Tsplits: DType = INT64) -> Kernel:
    def run(*bounds: Value) -> Value:
        starts, limits, deltas = np.broadcast_arrays(*map(np.atleast_1d, bounds))
        if starts.ndim != 1 or not deltas.all():
            raise ValueError("ranges need scalars or vectors, and steps that are not zero")
        if starts.dtype.kind == "i":
            lengths = -((starts.astype(INT64) - limits) // deltas)
        else:
            lengths = np.ceil((limits - starts) / deltas).astype(INT64)
        lengths = lengths.clip(0)
        rows = rows_of(lengths)
        return splits_of(lengths, Tsplits), starts[rows] + columns_of(lengths).astype(starts.dtype) * deltas[
            rows
        ]

    return run


def _fill_empty_rows(rows: Value, values: Value, count: Value, default: Value) -> Value:
    indices, *rest = fill_empty_rows(rows[:, None], values, count.reshape(1), default)
    return indices[:, 0], *rest


@dataclass(frozen=True, eq=False)
class _Boxed:
    """A ragged tensor as one element of a variant tensor, which is how `tf.map_fn` carries it."""

    nested_splits: Sequence[Value]
    values: Value

    def row_count(self) -> int:
        return len(self.nested_splits[0]) - 1 if self.nested_splits else len(self.values)

    def rows(self, start: int, stop: int) -> "_Boxed":
        nested_splits = []
        for splits in self.nested_splits:
            nested_splits.append(splits[start : stop + 1] - splits[start])
            start, stop = splits[start], splits[stop]
        return _Boxed(nested_splits, self.values[start:stop])


def _to_variant(*, batched_input: bool) -> Kernel:
    def run(*inputs: Value) -> Value:
        *nested_splits, values = inputs
        if not batched_input:
            return np.array(_Boxed(nested_splits, values), OBJECT)
        if not nested_splits:
            return np.array([_Boxed((), values[at, ...]) for at in range(len(values))], OBJECT)
        _nested_lengths(nested_splits, values)
        inner = _Boxed(nested_splits[1:], values)
        return np.array([inner.rows(*ends) for ends in itertools.pairwise(nested_splits[0].tolist())], OBJECT)

    return run


def _from_variant(*, output_ragged_rank: int, Tvalues: DType, Tsplits: DType = INT64) -> Kernel:
    def run(encoded: Value) -> Value:
        boxes, inner_rank = encoded.ravel().tolist(), max(output_ragged_rank - encoded.ndim, 0)
        if any(len(box.nested_splits) != inner_rank or box.values.dtype != Tvalues for box in boxes):
            raise ValueError(f"expected ragged tensors of {Tvalues} with {inner_rank} ragged axes")
        if encoded.ndim == 0:
            return [*boxes[0].nested_splits, boxes[0].values]
        if output_ragged_rank == 0:
            return [np.stack([box.values for box in boxes]) if boxes else np.empty(0, Tvalues)]
        counts = np.cumprod(encoded.shape)
        nested = [np.full(count, size) for count, size in zip(counts, encoded.shape[1:], strict=False)]
        nested.append(np.array([box.row_count() for box in boxes], INT64))
        for level in range(inner_rank):
            nested.append(
                np.concatenate([np.empty(0, INT64), *(np.diff(box.nested_splits[level]) for box in boxes)])
            )
        values = np.concatenate([box.values for box in boxes]) if boxes else np.empty(0, Tvalues)
        return [*(splits_of(lengths, Tsplits) for lengths in nested), values]

    return run


def _ragged_outputs(rank: str) -> Kernel:
    def counts(attributes: Mapping[str, Any]) -> dict[str, int]:
        return {"output_nested_splits": attributes[rank], "output_dense_values": 1}

    return counts


OPS = {
    "RaggedFillEmptyRows": plain(
        _fill_empty_rows, "output_value_rowids output_values empty_row_indicator reverse_index_map"
    ),
    "RaggedGather": row(
        lambda: _gather,
        _ragged_outputs("OUTPUT_RAGGED_RANK"),
        "Tvalues Tindices Tsplits PARAMS_RAGGED_RANK OUTPUT_RAGGED_RANK",
    ),
    "RaggedRange": row(_range, "rt_nested_splits rt_dense_values"),
    "RaggedTensorFromVariant": row(_from_variant, _ragged_outputs("output_ragged_rank"), "input_ragged_rank"),
    "RaggedTensorToSparse": plain(
        _to_sparse, "sparse_indices sparse_values sparse_dense_shape", "RAGGED_RANK T Tsplits"
    ),
    "RaggedTensorToTensor": row(_to_dense, "result", "T Tindex Tshape num_row_partition_tensors"),
    "RaggedTensorToVariant": row(_to_variant, "encoded_ragged", "RAGGED_RANK Tvalues Tsplits"),
}
