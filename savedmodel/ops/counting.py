"""Ops that count how often each value occurs, in all or in each row of a dense, sparse or ragged tensor."""

import math
from typing import NamedTuple

import numpy as np

from formats.dtypes import DType
from savedmodel.ops.common import INT32, INT64, Value, check_indices
from savedmodel.ops.op import Kernel, Op, plain, row
from savedmodel.ops.rows import distinct, lengths_of, rows_of


class _Rows(NamedTuple):
    values: Value
    rows: Value  # of each value
    shape: tuple[int, ...]  # the number of rows, or nothing for a single vector


def _of_dense(x: Value) -> _Rows:
    if x.ndim > 2:
        raise ValueError(f"expected a vector or a matrix, found shape {x.shape}")
    rows = np.arange(len(x)).repeat(x.shape[1]) if x.ndim == 2 else np.zeros(x.size, INT64)
    return _Rows(x, rows, x.shape[:-1])


def _of_sparse(indices: Value, values: Value, shape: Value) -> _Rows:
    if len(shape) == 1:
        return _of_dense(values)
    check_indices(indices[:, 0], int(shape[0]), "row")
    return _Rows(values, indices[:, 0], (int(shape[0]),))


def _of_ragged(splits: Value, values: Value) -> _Rows:
    return _Rows(values, rows_of(lengths_of(splits, len(values))), (len(splits) - 1,))


def _kept(given: _Rows, weights: Value, end: float) -> tuple[Value, Value, Value]:
    """The row, value and weight of each value below `end`. No weights means ones."""
    if weights.size and weights.shape != given.values.shape:
        raise ValueError(f"weights of shape {weights.shape} do not fit values of shape {given.values.shape}")
    values = given.values.reshape(-1)
    if values.size and values.min() < 0:
        raise ValueError("values to count must not be negative")
    kept = values < end
    return (
        given.rows[kept],
        values[kept],
        weights.reshape(-1)[kept] if weights.size else weights.dtype.type(1),
    )


def _totals(places: Value, count: int, weights: Value, binary: bool) -> Value:
    totals = np.zeros(count, weights.dtype)
    if binary:
        totals[places] = 1
    else:
        np.add.at(totals, places, weights)
    return totals


def _count(given: _Rows, size: Value, weights: Value, binary: bool = False) -> Value:
    rows, values, weights = _kept(given, weights, int(size))
    count = math.prod(given.shape) * int(size)
    return _totals(rows * int(size) + values, count, weights, binary).reshape(*given.shape, int(size))


def _bincount(read: Kernel) -> Op:
    def bind(*, binary_output: bool = False) -> Kernel:
        return lambda *inputs: _count(read(*inputs[:-2]), inputs[-2], inputs[-1], binary_output)

    return row(bind, ignores="T Tidx")


def _flat_bincount(x: Value, size: Value, weights: Value) -> Value:
    return _count(_Rows(x, np.zeros(x.size, INT64), ()), size, weights)


def _sparse_count(read: Kernel) -> Op:
    def bind(*, binary_output: bool, minlength: int = -1, maxlength: int = -1) -> Kernel:
        def run(*inputs: Value) -> Value:
            given = read(*inputs[:-1])
            rows, values, weights = _kept(given, inputs[-1], math.inf if maxlength < 0 else maxlength)
            indices, places = distinct(np.stack([rows, values] if given.shape else [values], 1).astype(INT64))
            size = max(int(values.max(initial=0)) + 1, minlength) if maxlength < 0 else maxlength
            totals = _totals(places, len(indices), weights, binary_output)
            return indices, totals, np.array([*given.shape, size], INT64)

        return run

    return row(bind, "output_indices output_values output_dense_shape", "T output_type")


def _histogram(*, dtype: DType = INT32) -> Kernel:
    def run(x: Value, limits: Value, count: Value) -> Value:
        low, high = limits
        if not low < high or count < 1 or np.isnan(x).any():
            raise ValueError(f"cannot make {count} bins from {low} to {high}, or count a NaN")
        step = (float(high) - float(low)) / int(count)
        bins = ((np.maximum(x, low).astype(np.float64) - float(low)) / step).clip(max=int(count) - 1)
        return np.bincount(bins.astype(np.intp).ravel(), minlength=int(count)).astype(dtype)

    return run


OPS = {
    "Bincount": plain(_flat_bincount, "bins"),
    "DenseBincount": _bincount(_of_dense),
    "RaggedBincount": _bincount(_of_ragged),
    "SparseBincount": _bincount(_of_sparse),
    "DenseCountSparseOutput": _sparse_count(_of_dense),
    "RaggedCountSparseOutput": _sparse_count(_of_ragged),
    "SparseCountSparseOutput": _sparse_count(_of_sparse),
    "HistogramFixedWidth": row(_histogram, "out"),
}
