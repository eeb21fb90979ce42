"""Indexing as NumPy does it: slices, integer arrays and masks."""

import operator
from typing import Any

import numpy as np

from savedmodel.core.operand import Operand, handles
from savedmodel.core.tracer import refusal
from savedmodel.tracing import dims
from savedmodel.tracing.dims import Dim, Unknown, axis_index
from savedmodel.tracing.shaping import broadcast_arrays
from savedmodel.tracing.tensor import BOOL, INT32, INT64, Tensor, as_operand, as_tensor, emit, integer_vector

_ALL = slice(None)


def _entry(item: Any) -> Any:
    """An int, a slice, None, an ellipsis, or an array or tensor of integers or booleans."""
    if item is None or item is Ellipsis or isinstance(item, slice):
        return item
    value = np.zeros(0, INT64) if isinstance(item, list) and not item else as_operand(item)
    if not isinstance(value, Tensor):
        value = np.asarray(value)
    if value.dtype.kind not in "iub" or (value.dtype == BOOL and value.ndim == 0):
        raise refusal(
            f"{item!r} is no index. Use integers, slices, None, `...` or a mask; astype converts floats."
        )
    return int(value) if isinstance(value, np.ndarray) and value.ndim == 0 else value


def _is_array(entry: Any) -> bool:
    return isinstance(entry, Tensor | np.ndarray)


def _expand(x: Tensor, index: Any) -> tuple[list[Any], bool]:
    """One entry for each axis and each new axis, and whether the integer and array entries are neighbours."""
    items = [_entry(item) for item in (index if isinstance(index, tuple) else [index])]
    counts = [
        0 if item is None or item is Ellipsis else item.ndim if _is_array(item) and item.dtype == BOOL else 1
        for item in items
    ]
    ellipses = sum(item is Ellipsis for item in items)
    if sum(counts) > x.ndim or ellipses > 1:
        raise refusal(f"there are too many indices for {x}.")
    picking = [at for at, item in enumerate(items) if _is_array(item) or isinstance(item, int)]
    entries: list[Any] = []
    for item in items if ellipses else [*items, ...]:
        if item is Ellipsis:
            entries += [_ALL] * (x.ndim - sum(counts))
        elif _is_array(item) and item.dtype == BOOL:
            entries += _masked(x, sum(entry is not None for entry in entries), as_tensor(item))
        else:
            entries.append(item)
    return entries, not picking or picking[-1] - picking[0] < len(picking)


def _masked(x: Tensor, axis: int, mask: Tensor) -> tuple[Any, ...]:
    covered = x.dims[axis : axis + mask.ndim]
    if not dims.can_equal(mask.dims, covered):
        raise refusal(f"a mask of shape {mask.dims} does not fit axis {axis} of {x}.")
    if mask.dims != covered:  # a short mask would otherwise select without complaint
        mask = mask.reshape(x.shape[axis : axis + mask.ndim])
    return _nonzero(mask)


def _check_bounds(index: Any, size: Dim) -> None:
    if isinstance(size, int) and not isinstance(index, Tensor):
        outside = np.extract((index < -size) | (index >= size), index)
        if outside.size:
            raise refusal(f"index {outside[0]} is out of bounds for an axis of size {size}.")


def _sliced_size(entry: slice, size: Dim) -> Dim:
    if any(isinstance(each, Operand) for each in (entry.start, entry.stop, entry.step)):
        return Unknown()
    if isinstance(size, int):
        return len(range(*entry.indices(size)))
    return size if entry.start is None and entry.stop is None and entry.step in (None, 1, -1) else Unknown()


def _slice(x: Tensor, entries: list[Any]) -> Tensor:
    """Apply integers, slices and new axes."""
    if all(entry is _ALL or (isinstance(entry, slice) and _is_whole(entry)) for entry in entries):
        return as_tensor(x)
    masks = dict.fromkeys(("begin_mask", "end_mask", "new_axis_mask", "shrink_axis_mask"), 0)
    bounds: list[tuple[Any, Any, Any]] = []
    result: list[Dim] = []
    sizes = iter(x.dims)
    for position, entry in enumerate(entries):
        if entry is None:
            masks["new_axis_mask"] |= 1 << position
            bounds.append((0, 0, 1))
            result.append(1)
        elif isinstance(entry, int):
            _check_bounds(entry, next(sizes))
            masks["shrink_axis_mask"] |= 1 << position
            bounds.append((entry, entry + 1, 1))
        else:
            masks["begin_mask"] |= (entry.start is None) << position
            masks["end_mask"] |= (entry.stop is None) << position
            bounds.append((_or(entry.start, 0), _or(entry.stop, 0), _or(entry.step, 1)))
            result.append(_sliced_size(entry, next(sizes)))
    vectors = [integer_vector(column)[0] for column in zip(*bounds, strict=True)]
    return emit("StridedSlice", [x, *vectors], x.dtype, tuple(result), T=x.dtype, Index=INT64, **masks)


def _is_whole(entry: slice) -> bool:
    return entry.start is None and entry.stop is None and entry.step is None


def _or(value: Any, default: int) -> Any:
    return default if value is None else value


def _wrapped(index: Any, x: Tensor, axis: int) -> Tensor:
    """Negative indices count from the end. TensorFlow's gathers refuse them."""
    _check_bounds(index, x.dims[axis])
    if not isinstance(index, Tensor) and np.all(index >= 0):
        return as_tensor(index, INT64)
    size, positions = x.size_of(axis), as_tensor(index, INT64)
    if isinstance(index, Tensor) and index.dtype.kind == "u":
        return positions
    return as_tensor(np.where(positions < 0, positions + size, positions))


def _gather(x: Tensor, index: Any, axis: int) -> Tensor:
    positions = _wrapped(index, x, axis)
    result = x.dims[:axis] + positions.dims + x.dims[axis + 1 :]
    inputs = [x, positions, as_tensor(axis, INT32)]
    return emit("GatherV2", inputs, x.dtype, result, Tparams=x.dtype, Tindices=INT64, Taxis=INT32)


def _gather_points(x: Any, picks: dict[int, Any], neighbours: bool) -> Any:
    coordinates: Any = broadcast_arrays(*(_wrapped(index, x, axis) for axis, index in picks.items()))
    points: Any = np.stack(coordinates, -1)
    x = np.moveaxis(x, list(picks), range(len(picks)))
    result: Any = emit(
        "GatherNd",
        [x, points],
        x.dtype,
        points.dims[:-1] + x.dims[len(picks) :],
        Tparams=x.dtype,
        Tindices=INT64,
    )
    # NumPy puts the points' axes where the indices were if those are neighbours, and first if not.
    count, start = points.ndim - 1, min(picks) if neighbours else 0
    return np.moveaxis(result, range(count), range(start, start + count))


@handles(operator.getitem)
def _getitem(x: Tensor, index: Any) -> Any:
    entries, neighbours = _expand(x, index)
    if not any(map(_is_array, entries)):
        return _slice(x, entries)
    picks = {axis: entry for axis, entry in enumerate(entries) if _is_array(entry) or isinstance(entry, int)}
    x = _slice(x, [_ALL if axis in picks else entry for axis, entry in enumerate(entries)])
    if len(picks) > 1:
        return _gather_points(x, picks, neighbours)
    ((axis, positions),) = picks.items()
    return _gather(x, positions, axis)


@handles(np.take)
def _take(a: Any, indices: Any, axis: Any = None, *, mode: str = "raise") -> Tensor:
    x = as_tensor(a).ravel() if axis is None else as_tensor(a)
    axis, positions = axis_index(axis or 0, x.ndim), _entry(indices)
    if mode not in ("raise", "wrap", "clip"):
        raise refusal(f"the mode must be 'raise', 'wrap' or 'clip', not {mode!r}.")
    if mode != "raise":
        positions, size = as_tensor(positions, INT64), x.size_of(axis)
        positions = positions % size if mode == "wrap" else positions.clip(0, size - 1)
    return _gather(x, positions, axis)


@handles(np.take_along_axis)
def _take_along_axis(arr: Any, indices: Any, axis: Any = -1) -> Any:
    x: Any = as_tensor(arr).ravel() if axis is None else as_tensor(arr)
    if np.ndim(indices) != x.ndim:
        raise refusal(f"the indices must have {x.ndim} dimensions, like {x}.")
    index = [np.arange(size, like=x)[(..., *[None] * (x.ndim - 1 - at))] for at, size in enumerate(x.shape)]
    index[axis_index(axis or 0, x.ndim)] = indices
    return x[tuple(index)]


@handles(np.nonzero)
def _nonzero(a: Tensor) -> tuple[Any, ...]:
    if not a.dims:
        raise refusal("a scalar has no nonzero positions. Use np.atleast_1d.")
    points = emit("Where", [a.astype(BOOL)], INT64, (Unknown(), a.ndim), T=BOOL)
    return tuple(points[:, axis] for axis in range(a.ndim))


@handles(np.diagonal)
def _diagonal(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Any:
    x: Any = np.moveaxis(a, (axis1, axis2), (-2, -1))[..., max(-offset, 0) :, max(offset, 0) :]
    steps = np.arange(np.minimum(*x.shape[-2:]), like=x)
    return x[..., steps, steps]


@handles(np.trace)
def _trace(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Any:
    return _diagonal(a, offset, axis1, axis2).sum(-1, dtype)
