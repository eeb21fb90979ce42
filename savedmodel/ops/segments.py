"""Reductions over groups of rows."""

import numpy as np

from formats.dtypes import float_limits
from savedmodel.ops.common import Value, check_indices, widened
from savedmodel.ops.indexing import gather
from savedmodel.ops.op import Kernel, Op, plain


def _reduce_sorted(function: np.ufunc, data: Value, ids: Value, count: int, empty: Value = 0) -> Value:
    if ids.ndim != 1 or ids.shape != data.shape[:1]:
        raise ValueError(f"segment ids of shape {ids.shape} do not fit data of shape {data.shape}")
    check_indices(ids, count, "segment id")
    steps = np.diff(ids, prepend=-1)
    if (steps < 0).any():
        raise ValueError("segment ids are not in increasing order")
    result = np.full((count, *data.shape[1:]), empty, data.dtype)
    starts = np.flatnonzero(steps)
    result[ids[starts]] = function.reduceat(data, starts, 0, data.dtype)
    return result


def _segments(function: np.ufunc, empty: int = 0, scale: Kernel | None = None) -> Kernel:
    """`scale` maps a segment's size to what its total is divided by."""

    def run(data: Value, ids: Value, count: Value = None) -> Value:
        if count is None:
            count = ids.max() + 1 if ids.size else 0
        result = _reduce_sorted(function, data, ids, int(count), empty)
        if scale is None:
            return result
        divisors = scale(np.maximum(np.bincount(ids, minlength=int(count)), 1))
        return (result / divisors.reshape((-1,) + (1,) * (data.ndim - 1))).astype(data.dtype)

    return widened(run)


def _sparse_segments(scale: Kernel | None, ignores: str = "") -> Op:
    reduce = _segments(np.add, scale=scale)
    return plain(
        lambda data, indices, *rest: reduce(gather(data, indices), *rest),
        ignores=f"T Tidx Tsegmentids sparse_gradient {ignores}",
    )


def _unsorted(function: np.ufunc, empty: int | str) -> Op:
    """`empty` fills a segment with no rows: a number, or the name of one of the dtype's finite limits."""

    def run(data: Value, ids: Value, count: Value) -> Value:
        if data.shape[: ids.ndim] != ids.shape:
            raise ValueError(f"segment ids of shape {ids.shape} do not fit data of shape {data.shape}")
        limits = np.iinfo if data.dtype.kind in "iu" else float_limits
        fill = getattr(limits(data.dtype), empty) if isinstance(empty, str) else empty
        rows, ids = data.reshape(ids.size, *data.shape[ids.ndim :]), ids.reshape(-1)
        order = np.argsort(ids, kind="stable")[np.count_nonzero(ids < 0) :]  # negative ids drop their rows
        return widened(lambda kept: _reduce_sorted(function, kept, ids[order], int(count), fill))(rows[order])

    return plain(run, ignores="T Tindices Tnumsegments")


OPS = {
    "SegmentMax": plain(_segments(np.maximum), ignores="T Tindices"),
    "SegmentMean": plain(_segments(np.add, scale=np.positive), ignores="T Tindices"),
    "SegmentMin": plain(_segments(np.minimum), ignores="T Tindices"),
    "SegmentProd": plain(_segments(np.multiply, 1), ignores="T Tindices"),
    "SegmentSum": plain(_segments(np.add), ignores="T Tindices"),
    "SparseSegmentMean": _sparse_segments(np.positive),
    "SparseSegmentSqrtN": _sparse_segments(np.sqrt),
    "SparseSegmentSum": _sparse_segments(None),
    "SparseSegmentMeanWithNumSegments": _sparse_segments(np.positive, "Tnumsegments"),
    "SparseSegmentSqrtNWithNumSegments": _sparse_segments(np.sqrt, "Tnumsegments"),
    "SparseSegmentSumWithNumSegments": _sparse_segments(None, "Tnumsegments"),
    "UnsortedSegmentMax": _unsorted(np.maximum, "min"),
    "UnsortedSegmentMin": _unsorted(np.minimum, "max"),
    "UnsortedSegmentProd": _unsorted(np.multiply, 1),
    "UnsortedSegmentSum": _unsorted(np.add, 0),
}
