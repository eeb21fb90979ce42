"""Ops that order, search and deduplicate."""

import functools

import numpy as np

from formats.dtypes import DType
from savedmodel.ops.common import FLOAT32, INT32, Value, axis_of, check_indices, is_half
from savedmodel.ops.op import Kernel, Op, plain, row

_SORT_WHOLE_BELOW = 256


def _largest(keys: Value, k: int) -> Value:
    """For each row, the positions of the k least keys in order; of equal keys, the first."""
    if keys.shape[1] >= max(_SORT_WHOLE_BELOW, 4 * k) and k:
        chosen = keys <= np.partition(keys, k - 1)[:, k - 1 : k]
        if (np.count_nonzero(chosen, axis=1) == k).all():  # no tie at the cut
            positions = np.nonzero(chosen)[1].reshape(-1, k)
            order = np.argsort(np.take_along_axis(keys, positions, 1), kind="stable")
            return np.take_along_axis(positions, order, 1)
    return np.argsort(keys, kind="stable")[:, :k]


def _top_k(*, index_type: DType = INT32) -> Kernel:
    def run(x: Value, k: Value) -> Value:
        if x.ndim == 0 or not 0 <= k <= x.shape[-1]:
            raise ValueError(f"cannot take the top {k} from shape {x.shape}")
        keys = ~x if x.dtype.kind in "iu" else -(x.astype(FLOAT32) if is_half(x.dtype) else x)
        rows = keys.reshape(int(np.prod(x.shape[:-1])), x.shape[-1])
        positions = _largest(rows, int(k)).reshape(*x.shape[:-1], int(k))
        return np.take_along_axis(x, positions, -1), positions.astype(index_type)

    return run


def _in_top_k(predictions: Value, targets: Value, k: Value) -> Value:
    known = (targets >= 0) & (targets < predictions.shape[1])
    scores = np.take_along_axis(predictions, np.where(known, targets, 0)[:, None], 1)
    return known & np.isfinite(predictions).all(1) & ((predictions > scores).sum(1) < k)


def _unique(outputs: str, ignores: str = "T") -> Op:
    def bind(*, out_idx: DType = INT32) -> Kernel:
        def run(x: Value, axes: Value = None) -> Value:
            if axes is None or not axes.size:
                if x.ndim != 1:
                    raise ValueError(f"expected a vector, found shape {x.shape}")
                axis, items = 0, x
            else:
                axis = axis_of(axes, x.ndim)
                numbers: dict[Value, int] = {}
                slices = (tuple(np.ravel(each).tolist()) for each in np.moveaxis(x[..., None], axis, 0))
                items = np.array([numbers.setdefault(each, len(numbers)) for each in slices])
            _, first, inverse, counts = np.unique(items, True, True, True, equal_nan=False)
            order = np.argsort(first)  # TensorFlow lists values as they first appear
            places = np.argsort(order).astype(out_idx)[inverse]
            return (x.take(first[order], axis), places, counts[order].astype(out_idx))[: len(outputs.split())]

        return run

    return row(bind, outputs, ignores)


def _nth_element(*, reverse: bool = False) -> Kernel:
    def run(x: Value, n: Value) -> Value:
        check_indices(n, x.shape[-1])
        place = x.shape[-1] - 1 - int(n) if reverse else int(n)
        return np.partition(x, place)[..., place]

    return run


def _list_diff(*, out_idx: DType = INT32) -> Kernel:
    def run(x: Value, y: Value) -> Value:
        removed = set(y.tolist())
        positions = np.array([i for i, item in enumerate(x.tolist()) if item not in removed], out_idx)
        return x[positions], positions

    return run


def _bound(side: Value) -> Op:
    def bind(*, out_type: DType = INT32) -> Kernel:
        def run(sorted_rows: Value, values: Value) -> Value:
            found = [np.searchsorted(a, b, side) for a, b in zip(sorted_rows, values, strict=True)]
            return np.array(found, out_type).reshape(values.shape)

        return run

    return row(bind)


def _bucketize(*, boundaries: tuple[float, ...]) -> Kernel:
    edges = np.array(boundaries, FLOAT32)
    return lambda x: np.searchsorted(edges, x if x.dtype.kind == "f" else x.astype(FLOAT32), "right").astype(
        INT32
    )


def _bucketize_by_input(x: Value, boundaries: Value) -> Value:
    """Unlike `Bucketize`, it casts the boundaries to the input's dtype, which truncates them for integers."""
    edges = boundaries.ravel().astype(x.dtype)
    if (edges[1:] < edges[:-1]).any():
        raise ValueError("the boundaries are not sorted")
    return np.searchsorted(edges, x, "right").astype(INT32)


def _bucketize_features(*inputs: Value) -> list[Value]:
    """A value on a boundary goes below it, one past them all in the last bucket, and NaN in the first."""
    half = len(inputs) // 2
    pairs = zip(inputs[:half], inputs[half:], strict=True)
    return [np.searchsorted(edges[:-1], np.fmax(x, -np.inf)).astype(INT32) for x, edges in pairs]


def _invert_permutation(x: Value) -> Value:
    inverse = np.argsort(x)
    if x.ndim != 1 or (x[inverse] != np.arange(x.size)).any():
        raise ValueError("the input is not a permutation")
    return inverse.astype(x.dtype)


OPS = {
    "BoostedTreesBucketize": row(
        lambda: _bucketize_features, lambda given: {"buckets": given["num_features"]}, "num_features"
    ),
    "Bucketize": row(_bucketize),
    # From TF1's contrib, which tf.Transform used for quantile buckets.
    "BucketizeWithInputBoundaries": plain(_bucketize_by_input),
    "InTopK": row(lambda *, k: functools.partial(_in_top_k, k=k), "precision"),
    "InTopKV2": plain(_in_top_k, "precision"),
    "InvertPermutation": plain(_invert_permutation, "y"),
    "ListDiff": row(_list_diff, "out idx"),
    "LowerBound": _bound("left"),
    "UpperBound": _bound("right"),
    "NthElement": row(_nth_element, "values"),
    "TopKV2": row(_top_k, "values indices", "T Tk sorted"),
    "Unique": _unique("y idx"),
    "UniqueWithCounts": _unique("y idx count"),
    "UniqueV2": _unique("y idx", "T Taxis"),
    "UniqueWithCountsV2": _unique("y idx count", "T Taxis"),
}
