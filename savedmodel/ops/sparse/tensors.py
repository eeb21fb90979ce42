"""Ops that rearrange a sparse tensor, which is three tensors: coordinates, values and the dense shape."""

import math

import numpy as np

from savedmodel.ops.common import INT64, Value, axis_of, by_part, check_indices
from savedmodel.ops.op import Kernel, plain, row
from savedmodel.ops.rows import SPARSE_OUTPUTS, coordinates_of, in_order, offsets_of, splits_of


def _to_dense(*, validate_indices: bool = True) -> Kernel:
    def run(indices: Value, shape: Value, values: Value, default: Value) -> Value:
        positions = offsets_of(indices if indices.ndim == 2 else indices.reshape(-1, 1), shape.tolist())
        if validate_indices and (np.diff(positions) <= 0).any():
            raise ValueError("the indices of a sparse tensor are repeated or out of order")
        result = np.full(shape.tolist(), default, values.dtype)
        result.reshape(-1)[positions] = values
        return result

    return run


def _reshape(indices: Value, shape: Value, new_shape: Value) -> Value:
    sizes, total = new_shape.tolist(), math.prod(shape.tolist())
    if -1 in sizes:
        sizes[sizes.index(-1)] = total // max(-math.prod(sizes), 1)
    if math.prod(sizes) != total or min(sizes, default=0) < 0:
        raise ValueError(f"cannot reshape a sparse tensor from {shape.tolist()} to {new_shape.tolist()}")
    return coordinates_of(offsets_of(indices, shape.tolist()), sizes), np.array(sizes, INT64)


def fill_empty_rows(indices: Value, values: Value, shape: Value, default: Value) -> Value:
    check_indices(indices[:, 0], int(shape[0]), "row")
    empty = np.bincount(indices[:, 0], minlength=int(shape[0])) == 0
    added = np.zeros((np.count_nonzero(empty), indices.shape[1]), INT64)
    added[:, 0] = np.flatnonzero(empty)
    all_indices = np.concatenate([indices, added])
    all_values = np.concatenate([values, np.full(len(added), default, values.dtype)])
    order = np.argsort(all_indices[:, 0], kind="stable")
    return all_indices[order], all_values[order], empty, np.argsort(order)[: len(indices)]


def _reorder(indices: Value, values: Value, _shape: Value) -> Value:
    order = in_order(indices)
    return indices[order], values[order]


def _concat(*, concat_dim: int, N: int) -> Kernel:
    def run(*inputs: Value) -> Value:
        indices, values, shapes = np.concatenate(inputs[:N]), inputs[N : 2 * N], np.stack(inputs[2 * N :])
        axis = axis_of(concat_dim, shapes.shape[1])
        if np.delete(shapes != shapes[0], axis, 1).any():
            raise ValueError(f"cannot join sparse tensors of shapes {shapes.tolist()} along axis {axis}")
        starts, shape = splits_of(shapes[:, axis]), shapes[0]
        indices[:, axis] += np.repeat(starts[:-1], list(map(len, values)))
        shape[axis] = starts[-1]
        return *_reorder(indices, np.concatenate(values), shape), shape

    return run


def _slice(indices: Value, values: Value, shape: Value, start: Value, size: Value) -> Value:
    if not start.shape == size.shape == shape.shape:
        raise ValueError(f"start {start.tolist()} and size {size.tolist()} do not fit shape {shape.tolist()}")
    moved = indices - start
    inside = ((moved >= 0) & (moved < size)).all(1)
    return moved[inside], values[inside], np.minimum(size, shape - start).clip(0)


def _split(*, num_split: int) -> Kernel:
    def run(axis: Value, indices: Value, values: Value, shape: Value) -> Value:
        axis = axis_of(axis, len(shape))
        if not 1 <= num_split <= shape[axis]:
            raise ValueError(f"cannot split axis {axis} of shape {shape.tolist()} in {num_split}")
        least, longer = divmod(int(shape[axis]), num_split)
        start, size, pieces = np.zeros_like(shape), shape.copy(), []
        for number in range(num_split):
            size[axis] = least + (number < longer)
            pieces.append(_slice(indices, values, shape, start, size))
            start[axis] += size[axis]
        return by_part(pieces)

    return run


OPS = {
    "SparseConcat": row(_concat, SPARSE_OUTPUTS),
    "SparseFillEmptyRows": plain(
        fill_empty_rows, "output_indices output_values empty_row_indicator reverse_index_map"
    ),
    "SparseReorder": plain(_reorder, "output_indices output_values"),
    "SparseReshape": plain(_reshape, "output_indices output_shape", ""),
    "SparseSlice": plain(_slice, SPARSE_OUTPUTS),
    "SparseSplit": row(_split, lambda given: dict.fromkeys(SPARSE_OUTPUTS.split(), given["num_split"])),
    "SparseToDense": row(_to_dense, "dense", "T Tindices"),
}
