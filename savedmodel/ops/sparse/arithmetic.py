"""Sums, products and reductions of sparse tensors."""

import numpy as np

from savedmodel.ops import linear_algebra
from savedmodel.ops.common import FLOAT32, INT64, Value, axis_of, extremes, integers, widened
from savedmodel.ops.op import Kernel, Op, plain, row
from savedmodel.ops.rows import SPARSE_OUTPUTS, distinct, in_order, offsets_of


def _reduce_groups(function: np.ufunc, values: Value, groups: Value, count: int) -> Value:
    start = extremes(values.dtype)[0] if function is np.maximum else 0
    totals = np.full((count, *values.shape[1:]), start, values.dtype)
    function.at(totals, groups, values)
    return totals


def _aligned(*inputs: Value) -> tuple[Value, Value, Value]:
    """The coordinates at which either of two sparse tensors has a value, the values of both there (zero
    where one has none), and which coordinates they share.
    """
    a_indices, a_values, a_shape, b_indices, b_values, b_shape = inputs
    if a_shape.tolist() != b_shape.tolist():
        raise ValueError(f"sparse tensors of shapes {a_shape.tolist()} and {b_shape.tolist()} do not match")
    indices, groups = distinct(np.concatenate([a_indices, b_indices]))
    values = np.zeros((2, len(indices)), a_values.dtype)
    values[0, groups[: len(a_values)]], values[1, groups[len(a_values) :]] = a_values, b_values
    return indices, values, np.bincount(groups) > 1


def _add(*inputs: Value) -> Value:
    indices, (a, b), shared = _aligned(*inputs[:-1])
    kept = ~shared | (np.abs(a + b) >= inputs[-1])
    return indices[kept], (a + b)[kept], inputs[2]


def _of_both(function: np.ufunc) -> Op:
    def run(*inputs: Value) -> Value:
        indices, values, _ = _aligned(*inputs)
        return indices, function(*values)

    return plain(run, "output_indices output_values")


def _with_dense(function: Kernel) -> Op:
    def run(indices: Value, values: Value, shape: Value, dense: Value) -> Value:
        offsets_of(indices, shape.tolist())
        return function(values, np.broadcast_to(dense, shape.tolist())[tuple(indices.T)]).astype(values.dtype)

    return plain(run)


def _add_to_dense(indices: Value, values: Value, shape: Value, dense: Value) -> Value:
    if shape.tolist() != list(dense.shape):
        raise ValueError(f"a sparse tensor of shape {shape.tolist()} does not match shape {dense.shape}")
    result = dense.flatten()
    np.add.at(result, offsets_of(indices, shape.tolist()), values)
    return result.reshape(dense.shape)


def _matmul(*, adjoint_a: bool = False, adjoint_b: bool = False) -> Kernel:
    def run(values: Value, indices: Value, shape: Value, b: Value) -> Value:
        offsets_of(indices, shape.tolist())
        step = -1 if adjoint_a else 1
        (rows, columns), (count, inner) = indices.T[::step], shape.tolist()[::step]
        values, b = values.conj() if adjoint_a else values, b.T.conj() if adjoint_b else b
        if b.ndim != 2 or len(b) != inner:
            raise ValueError(f"cannot multiply a sparse matrix of shape {[count, inner]} by shape {b.shape}")
        order = np.argsort(rows, kind="stable")
        filled, starts = np.unique(rows[order], return_index=True)
        result = np.zeros((count, b.shape[1]), b.dtype)
        result[filled] = np.add.reduceat(b[columns[order]] * values[order, None], starts)
        return result

    product = widened(run)
    return lambda indices, values, shape, b: product(values, indices, shape, b)


def _hinted_matmul(*, transpose_a: bool = False, transpose_b: bool = False) -> Kernel:
    """A product of two dense matrices, one of which is said to be mostly zeros."""
    product = linear_algebra.OPS["MatMul"].bind(transpose_a=transpose_a, transpose_b=transpose_b)
    return lambda a, b: product(a.astype(FLOAT32, copy=False), b.astype(FLOAT32, copy=False))


def _reduction(function: np.ufunc, *, stays_sparse: bool) -> Op:
    def bind(*, keep_dims: bool = False) -> Kernel:
        def run(indices: Value, values: Value, shape: Value, axes: Value) -> Value:
            kept = np.ones(len(shape), bool)
            kept[[axis_of(axis, len(shape)) for axis in integers(axes)]] = False
            if keep_dims:
                indices, shape = indices * kept, np.where(kept, shape, 1).astype(INT64)
            else:
                indices, shape = indices[:, kept], shape[kept]
            indices, groups = distinct(indices)
            totals = _reduce_groups(function, values, groups, len(indices))
            if stays_sparse:
                return indices, totals, shape
            result = np.zeros(shape.tolist(), values.dtype)
            result.reshape(-1)[offsets_of(indices, shape.tolist())] = totals
            return result

        return run

    return row(bind, SPARSE_OUTPUTS if stays_sparse else "output")


def _softmax(indices: Value, values: Value, _shape: Value) -> Value:
    order = in_order(indices)
    values, (rows, groups) = values[order], distinct(indices[order, :-1])
    powers = np.exp(values - _reduce_groups(np.maximum, values, groups, len(rows))[groups])
    return powers / _reduce_groups(np.add, powers, groups, len(rows))[groups]


OPS = {
    "SparseAdd": plain(_add, "sum_indices sum_values sum_shape", "T Treal"),
    "SparseDenseCwiseAdd": _with_dense(np.add),
    "SparseDenseCwiseDiv": _with_dense(np.divide),
    "SparseDenseCwiseMul": _with_dense(np.multiply),
    "SparseMatMul": row(_hinted_matmul, "product", "Ta Tb a_is_sparse b_is_sparse"),
    "SparseReduceMax": _reduction(np.maximum, stays_sparse=False),
    "SparseReduceMaxSparse": _reduction(np.maximum, stays_sparse=True),
    "SparseReduceSum": _reduction(np.add, stays_sparse=False),
    "SparseReduceSumSparse": _reduction(np.add, stays_sparse=True),
    "SparseSoftmax": plain(_softmax),
    "SparseSparseMaximum": _of_both(np.maximum),
    "SparseSparseMinimum": _of_both(np.minimum),
    "SparseTensorDenseAdd": plain(_add_to_dense, ignores="T Tindices"),
    "SparseTensorDenseMatMul": row(_matmul, "product", "T Tindices"),
}
