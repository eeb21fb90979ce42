"""Slices, gathers and scatters."""

import functools
import math

import numpy as np

from formats.dtypes import Array
from savedmodel.ops.common import INT64, Value, axis_of, check_indices, choose, integers, zeros
from savedmodel.ops.op import Kernel, Op, plain, row

_IGNORES_BAD_INDICES = {b"": False, b"DEFAULT": False, b"ERROR": False, b"IGNORE": True}


def gather(params: Value, indices: Value, axis: int = 0, batch_dims: int = 0) -> Array:
    """TensorFlow's gather, as a new array. A negative index is an `IndexError`, like one past the end."""
    batch_dims += indices.ndim if batch_dims < 0 else 0
    axis = axis_of(axis or batch_dims, params.ndim)
    check_indices(indices, params.shape[axis])
    if batch_dims:
        return _gather_batches(params, indices, axis, batch_dims)
    if indices.ndim and params.flags.c_contiguous:  # `take` would copy any other table whole
        taken: Array = params.take(indices, axis)
        return taken
    return np.array(params[(*(slice(None),) * axis, indices, ...)])


def _gather_batches(params: Value, indices: Value, axis: int, batch_dims: int) -> Array:
    batch = params.shape[:batch_dims]
    if not 0 <= batch_dims <= axis or indices.shape[:batch_dims] != batch:
        raise ValueError(f"shapes {params.shape} and {indices.shape} do not share {batch_dims} batch axes")
    between, picked, after = (
        params.shape[batch_dims:axis],
        indices.shape[batch_dims:],
        params.shape[axis + 1 :],
    )
    count = math.prod(batch)
    table = params.reshape(count, math.prod(between), params.shape[axis], math.prod(after))
    rows = table[np.arange(count)[:, None], :, indices.reshape(count, math.prod(picked))]
    result: Array = rows.swapaxes(1, 2).reshape(batch + between + picked + after)
    return result


def _gather_v2(*, batch_dims: int = 0) -> Kernel:
    return lambda params, indices, axis: gather(params, indices, axis.item(), batch_dims)


def _slice(x: Value, begin: Value, size: Value) -> Value:
    index = []
    for extent, start, count in zip(x.shape, integers(begin), integers(size), strict=True):
        stop = extent if count == -1 else start + count
        if not 0 <= start <= stop <= extent:
            raise ValueError(f"begin {begin.tolist()} and size {size.tolist()} do not fit shape {x.shape}")
        index.append(slice(start, stop))
    return x[(*index, ...)]


def _indexer(begin_mask: int, end_mask: int, ellipsis_mask: int, new_mask: int, shrink_mask: int) -> Kernel:
    """A function from a strided slice's three vectors to NumPy's index."""

    def entry(bit: int, begin: int, end: int, stride: int) -> Value:
        if ellipsis_mask & bit:
            return ...
        if new_mask & bit:
            return None
        if not shrink_mask & bit:
            return slice(None if begin_mask & bit else begin, None if end_mask & bit else end, stride)
        if stride <= 0:
            raise ValueError("a single index needs a positive stride")
        return begin

    @functools.lru_cache(maxsize=16)
    def index(*values: int) -> Value:
        count = len(values) // 3
        entries = [entry(1 << position, *values[position::count]) for position in range(count)]
        # With an ellipsis NumPy never unwraps a result, which for strings would give bare bytes.
        return tuple(entries) if ... in entries else (*entries, ...)

    def run(begin: Value, end: Value, strides: Value) -> Value:
        if begin.ndim != 1 or not begin.shape == end.shape == strides.shape:
            raise ValueError("begin, end and strides must be vectors of one length")
        return index(*begin.tolist(), *end.tolist(), *strides.tolist())

    return run


def _strided(apply: Kernel) -> Op:
    def bind(
        *,
        begin_mask: int = 0,
        end_mask: int = 0,
        ellipsis_mask: int = 0,
        new_axis_mask: int = 0,
        shrink_axis_mask: int = 0,
    ) -> Kernel:
        index = _indexer(begin_mask, end_mask, ellipsis_mask, new_axis_mask, shrink_axis_mask)
        return lambda x, begin, end, strides, *rest: apply(x, index(begin, end, strides), *rest)

    return row(bind, ignores="T Index")


def _replaced(x: Value, index: Value, value: Value) -> Value:
    result = np.array(x)
    result[index] = value
    return result


def _coordinates(indices: Value, shape: tuple[int, ...], ignore_bad: bool) -> tuple[Value, Value]:
    """An index into `x[None]` for each coordinate that lies inside `shape`, and which those are."""
    if indices.ndim == 0 or indices.shape[-1] > len(shape):
        raise ValueError(f"indices of shape {indices.shape} do not fit shape {shape}")
    rows = indices.reshape(math.prod(indices.shape[:-1]), indices.shape[-1])
    inside = ((rows >= 0) & (rows < np.array(shape[: rows.shape[1]], INT64))).all(1)
    if not inside.all():
        if not ignore_bad:
            raise IndexError(f"index {rows[~inside][0].tolist()} is outside shape {shape}")
        rows = rows[inside]
    return (np.zeros(len(rows), np.intp), *rows.T), inside


def _gather_nd(*, bad_indices_policy: bytes = b"") -> Kernel:
    ignore_bad = choose("bad_indices_policy", bad_indices_policy, _IGNORES_BAD_INDICES)

    def run(params: Value, indices: Value) -> Value:
        index, inside = _coordinates(indices, params.shape, ignore_bad)
        found = params[None][index]
        if len(found) < len(inside):
            found = _replaced(zeros((len(inside), *found.shape[1:]), found.dtype), inside, found)
        return found.reshape(indices.shape[:-1] + found.shape[1:])

    return run


def _scatter(function: np.ufunc | None, *, into_zeros: bool = False) -> Op:
    def bind(*, bad_indices_policy: bytes = b"") -> Kernel:
        ignore_bad = choose("bad_indices_policy", bad_indices_policy, _IGNORES_BAD_INDICES)

        def write(result: Value, indices: Value, updates: Value) -> Value:
            index, inside = _coordinates(indices, result.shape, ignore_bad)
            inner = result.shape[indices.shape[-1] :]
            if updates.shape != indices.shape[:-1] + inner:
                raise ValueError(
                    f"updates of shape {updates.shape} do not fit indices of shape {indices.shape}"
                )
            rows = updates.reshape(len(inside), *inner)[inside]
            if function is None:
                result[None][index] = rows
            else:
                function.at(result[None], index, rows)
            return result

        if into_zeros:
            return lambda indices, updates, shape: write(
                zeros(shape.tolist(), updates.dtype), indices, updates
            )
        return lambda x, indices, updates: write(np.array(x), indices, updates)

    return row(bind, ignores="T Tindices")


def _dynamic_partition(*, num_partitions: int) -> Kernel:
    def run(data: Value, partitions: Value) -> Value:
        check_indices(partitions, num_partitions, "partition")
        return [data[partitions == number] for number in range(num_partitions)]

    return run


def _dynamic_stitch(*inputs: Value) -> Value:
    indices, data = inputs[: len(inputs) // 2], inputs[len(inputs) // 2 :]
    count = max(int(np.max(each, initial=-1)) for each in indices) + 1
    result = zeros((count, *data[0].shape[indices[0].ndim :]), data[0].dtype)
    for positions, rows in zip(indices, data, strict=True):
        check_indices(positions, count)
        if rows.shape != positions.shape + result.shape[1:]:
            raise ValueError(f"data of shape {rows.shape} does not fit indices of shape {positions.shape}")
        result[positions, ...] = rows
    return result


def _update_slice(x: Value, update: Value, starts: Value) -> Value:
    """As in XLA, the update is moved as far as it must be to lie inside `x`."""
    if update.ndim != x.ndim or np.greater(update.shape, x.shape).any():
        raise ValueError(f"an update of shape {update.shape} does not fit shape {x.shape}")
    starts = starts.clip(0, np.subtract(x.shape, update.shape))
    return _replaced(x, (*map(slice, starts, starts + update.shape), ...), update)


def _update_rows(function: np.ufunc | None) -> Op:
    scatter = _scatter(function).bind()
    return plain(lambda x, rows, updates: scatter(x, rows[:, None], updates), "y")


OPS = {
    "Slice": plain(_slice, ignores="T Index"),
    "StridedSlice": _strided(lambda x, index: x[index]),
    "StridedSliceGrad": _strided(
        lambda shape, index, dy: _replaced(zeros(integers(shape), dy.dtype), index, dy)
    ),
    "TensorStridedSliceUpdate": _strided(_replaced),
    "Gather": plain(
        lambda params, indices: gather(params, indices), ignores="Tparams Tindices validate_indices"
    ),
    "GatherV2": row(_gather_v2, ignores="Tparams Tindices Taxis"),
    "GatherNd": row(_gather_nd, ignores="Tparams Tindices"),
    "ScatterNd": _scatter(np.add, into_zeros=True),
    "TensorScatterAdd": _scatter(np.add),
    "TensorScatterMax": _scatter(np.maximum),
    "TensorScatterMin": _scatter(np.minimum),
    "TensorScatterSub": _scatter(np.subtract),
    "TensorScatterUpdate": _scatter(None),
    "XlaDynamicUpdateSlice": plain(_update_slice, ignores="T Tindices"),
    "InplaceAdd": _update_rows(np.add),
    "InplaceSub": _update_rows(np.subtract),
    "InplaceUpdate": _update_rows(None),
    "UnravelIndex": plain(
        lambda x, shape: np.array(np.unravel_index(x, shape.tolist()), x.dtype), ignores="Tidx"
    ),
    "DynamicPartition": row(_dynamic_partition, lambda attributes: {"outputs": attributes["num_partitions"]}),
    "DynamicStitch": plain(_dynamic_stitch, "merged", "N T"),
    "ParallelDynamicStitch": plain(_dynamic_stitch, "merged", "N T"),
    "Where": plain(lambda x: np.argwhere(x).astype(INT64, copy=False), "index"),
}
