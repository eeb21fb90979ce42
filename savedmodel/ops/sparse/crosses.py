"""Feature crosses: for each row, every combination of one value from each input, spelled out or hashed."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

import numpy as np

from formats.dtypes import OBJECT, DType
from savedmodel.ops.common import INT64, Value, check_indices
from savedmodel.ops.op import Kernel, row
from savedmodel.ops.rows import SPARSE_OUTPUTS, from_rows, lengths_of, splits_of
from savedmodel.ops.text.fingerprint import fingerprint, joined
from savedmodel.ops.text.hashing import salted

_Feature: TypeAlias = bytes | int
_Column: TypeAlias = list[list[_Feature]]  # the features of each row


def _sparse_column(indices: Value, values: Value, shape: Value) -> _Column:
    rows: _Column = [[] for _ in range(int(shape[0]))]
    check_indices(indices[:, 0], len(rows), "row")
    for at, value in zip(indices[:, 0].tolist(), values.tolist(), strict=True):
        rows[at].append(value)
    return rows


def _ragged_column(values: Value, splits: Value) -> _Column:
    lengths_of(splits, len(values))
    return [values[start:stop].tolist() for start, stop in itertools.pairwise(splits.tolist())]


def _columns(inputs: Sequence[Value], sparse_count: int) -> list[_Column]:
    """The inputs are all the sparse tensors' indices, their values and their shapes, then dense tensors."""
    end = 3 * sparse_count
    sparse = [_sparse_column(*inputs[at:end:sparse_count]) for at in range(sparse_count)]
    return sparse + [dense.tolist() for dense in inputs[end:]]


def _crossed(columns: Iterable[_Column], convert: Kernel, combine: Kernel) -> list[list[Value]]:
    converted = ([list(map(convert, features)) for features in column] for column in columns)
    return [list(map(combine, itertools.product(*each))) for each in zip(*converted, strict=True)]


def _spelling(feature: _Feature) -> bytes:
    return feature if isinstance(feature, bytes) else b"%d" % feature


def _number(feature: _Feature) -> int:
    return fingerprint(feature) if isinstance(feature, bytes) else feature


def _bucket(count: int, *seed: int) -> Kernel:
    return lambda numbers: functools.reduce(joined, numbers, *seed) % (count or 2**63 - 1)


def _crosser(hashed: bool, bucket_count: int, seed: int) -> Kernel:
    if hashed:
        return lambda columns: from_rows(_crossed(columns, _number, _bucket(bucket_count, seed)), INT64)
    return lambda columns: from_rows(_crossed(columns, _spelling, b"_X_".join), OBJECT)


def _cross(*, N: int, hashed_output: bool, num_buckets: int, hash_key: int) -> Kernel:
    cross = _crosser(hashed_output, num_buckets, hash_key)
    return lambda *inputs: cross(_columns(inputs, N))


def _cross_spelled(*, N: int) -> Kernel:
    def run(*inputs: Value) -> Value:
        return from_rows(_crossed(_columns(inputs[:-1], N), _spelling, inputs[-1].item().join), OBJECT)

    return run


def _cross_hashed(*, N: int) -> Kernel:
    def hashed(column: _Column, function: Callable[[bytes], int]) -> _Column:
        # TensorFlow hashes only the low four bytes of an integer.
        return [
            [
                function(each if isinstance(each, bytes) else (each % 2**32).to_bytes(4, "little"))
                for each in features
            ]
            for features in column
        ]

    def run(*inputs: Value) -> Value:
        *tensors, count, is_strong, salt = inputs
        columns, function = _columns(tensors, N), salted(salt.tolist()) if is_strong else fingerprint
        columns = [hashed(each, function) if is_strong or at < N else each for at, each in enumerate(columns)]
        return from_rows(_crossed(columns, lambda each: _number(each) % 2**64, _bucket(int(count))), INT64)

    return run


def _cross_ragged(
    *, input_order: bytes, hashed_output: bool, num_buckets: int, hash_key: int, out_row_splits_type: DType
) -> Kernel:
    cross = _crosser(hashed_output, num_buckets, hash_key)
    ragged_count, sparse_count = input_order.count(b"R"), input_order.count(b"S")

    def run(*inputs: Value) -> Value:
        end = 2 * ragged_count
        ragged = [_ragged_column(*inputs[at:end:ragged_count]) for at in range(ragged_count)]
        others = _columns(inputs[end:], sparse_count)
        kinds = {"R": ragged, "S": others[:sparse_count], "D": others[sparse_count:]}
        indices, values, shape = cross([kinds[kind].pop(0) for kind in input_order.decode()])
        return values, splits_of(np.bincount(indices[:, 0], minlength=shape[0]), out_row_splits_type)

    return run


OPS = {
    "RaggedCross": row(
        _cross_ragged,
        "output_values output_row_splits",
        "Nsparse ragged_values_types ragged_splits_types sparse_values_types dense_types out_values_type",
    ),
    "SparseCross": row(_cross, SPARSE_OUTPUTS, "sparse_types dense_types out_type internal_type"),
    "SparseCrossHashed": row(_cross_hashed, SPARSE_OUTPUTS, "sparse_types dense_types"),
    "SparseCrossV2": row(_cross_spelled, SPARSE_OUTPUTS, "sparse_types dense_types"),
}
