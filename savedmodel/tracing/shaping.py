"""Functions that report shapes, make tensors, or join, split and rearrange them."""

import itertools
import math
from collections import Counter
from typing import Any

import numpy as np

from formats import dtypes
from savedmodel.core.operand import HANDLERS, Handler, handles
from savedmodel.core.tracer import refusal
from savedmodel.tracing import dims
from savedmodel.tracing.dims import Dim, Dims, Unknown, axis_index, axis_indices
from savedmodel.tracing.tensor import (
    FLOAT64,
    INT32,
    INT64,
    Tensor,
    as_operand,
    as_tensor,
    emit,
    integer_vector,
    promoted,
    stand_in,
)

HANDLERS[np.shape] = lambda a: a.shape
HANDLERS[np.ndim] = lambda a: len(a.dims)
HANDLERS[np.size] = lambda a, axis=None: math.prod(map(a.size_of, axis_indices(axis, a.ndim)))
HANDLERS[np.result_type] = lambda *items: np.result_type(
    *(stand_in(x) if isinstance(x, Tensor) else x for x in items)
)
HANDLERS[np.copy] = lambda a: as_tensor(a)


def _inferred(old: Dims | None, new: Dims) -> Dim:
    """The size that -1 stands for. Unknown sizes that are on both sides cancel."""
    if old is None:
        return Unknown()
    unknown = Counter(size for size in old if isinstance(size, Unknown))
    unknown.subtract(size for size in new if isinstance(size, Unknown))
    before, after = (
        math.prod(size for size in each if isinstance(size, int) and size >= 0) for each in (old, new)
    )
    if any(unknown.values()):
        return (
            dims.product(unknown.elements()) if before == after and min(unknown.values()) >= 0 else Unknown()
        )
    if (after == 0 or before % after) if -1 in new else before != after:
        raise refusal(f"a tensor of shape {old} cannot be reshaped to {new}.")
    return before // max(after, 1)


@handles(np.reshape)
def _reshape(a: Any, shape: Any) -> Tensor:
    x, (vector, sizes) = as_tensor(a), integer_vector(shape)
    if sizes.count(-1) > 1 or any(isinstance(size, int) and size < -1 for size in sizes):
        raise refusal(f"the shape {sizes} may have one -1, and no other negative size.")
    inferred = _inferred(x.known_dims, sizes)
    result = tuple(inferred if size == -1 else size for size in sizes)
    return emit("Reshape", [x, vector], x.dtype, result, T=x.dtype, Tshape=INT64)


@handles(np.transpose)
def _transpose(a: Tensor, axes: Any = None) -> Tensor:
    order = axis_indices(axes, a.ndim)[:: -1 if axes is None else 1]
    if len(order) != a.ndim:
        raise refusal(f"the axes {axes} do not list each axis of {a}.")
    if order == sorted(order):
        return as_tensor(a)
    inputs = [a, as_tensor(order, INT32)]
    return emit("Transpose", inputs, a.dtype, tuple(a.dims[axis] for axis in order), T=a.dtype, Tperm=INT32)


@handles(np.swapaxes)
def _swapaxes(a: Tensor, axis1: int, axis2: int) -> Tensor:
    first, second = axis_index(axis1, a.ndim), axis_index(axis2, a.ndim)
    return _transpose(a, [{first: second, second: first}.get(axis, axis) for axis in range(a.ndim)])


HANDLERS[np.ravel] = lambda a: _reshape(a, -1)
HANDLERS[np.matrix_transpose] = lambda x: _swapaxes(x, -1, -2)


@handles(np.moveaxis)
def _moveaxis(a: Tensor, source: Any, destination: Any) -> Tensor:
    sources = axis_indices(source, a.ndim)
    order = [axis for axis in range(a.ndim) if axis not in sources]
    for target, axis in sorted(zip(axis_indices(destination, a.ndim), sources, strict=True)):
        order.insert(target, axis)
    return _transpose(a, order)


@handles(np.expand_dims)
def _expand_dims(a: Any, axis: Any) -> Tensor:
    x = as_tensor(a)
    for index in sorted(axis_indices(axis, x.ndim + np.size(axis))):
        expanded = (*x.dims[:index], 1, *x.dims[index:])
        x = emit("ExpandDims", [x, as_tensor(index, INT32)], x.dtype, expanded, T=x.dtype, Tdim=INT32)
    return x


@handles(np.squeeze)
def _squeeze(a: Tensor, axis: Any = None) -> Tensor:
    if axis is None and any(isinstance(size, Unknown) for size in a.dims):
        raise refusal(f"the rank of squeezed {a} would depend on its unknown sizes. Name the axis.")
    axes = [index for index in axis_indices(axis, a.ndim) if axis is not None or a.dims[index] == 1]
    if any(dims.differ(a.dims[index], 1) for index in axes):
        raise refusal(f"axis {axis} of {a} is not of size 1.")
    kept = tuple(size for index, size in enumerate(a.dims) if index not in axes)
    return emit("Squeeze", [a], a.dtype, kept, T=a.dtype, squeeze_dims=axes) if axes else a


@handles(np.atleast_1d)
def _at_least_1d(a: Any) -> Tensor:
    return _expand_dims(a, tuple(range(1 - np.ndim(a))))


@handles(np.atleast_2d)
def _at_least_2d(a: Any) -> Tensor:
    return _expand_dims(a, tuple(range(2 - np.ndim(a))))


@handles(np.broadcast_to)
def _broadcast_to(array: Any, shape: Any) -> Tensor:
    x, (vector, sizes) = as_tensor(array), integer_vector(shape)
    pairs = zip(reversed(x.dims), reversed(sizes), strict=False)
    if x.ndim > len(sizes) or any(size != 1 and dims.differ(size, wanted) for size, wanted in pairs):
        raise refusal(f"{x} cannot be broadcast to shape {sizes}.")
    return emit("BroadcastTo", [x, vector], x.dtype, sizes, T=x.dtype, Tidx=INT64)


@handles(np.broadcast_arrays)
def broadcast_arrays(*args: Any) -> tuple[Tensor, ...]:
    tensors = [as_tensor(each) for each in args]
    result = dims.broadcast(*(each.dims for each in tensors))
    shape, *others = (integer_vector(each.shape)[0] for each in tensors)
    for other in others:
        shape = emit("BroadcastArgs", [shape, other], INT64, (Unknown(),), T=INT64)
    return tuple(
        x if x.dims == result else emit("BroadcastTo", [x, shape], x.dtype, result, T=x.dtype, Tidx=INT64)
        for x in tensors
    )


@handles(np.concatenate)
def _concatenate(arrays: Any, axis: Any = 0, *, dtype: Any = None) -> Tensor:
    parts = [as_tensor(each).ravel() if axis is None else as_tensor(each) for each in arrays]
    common = promoted(*parts) if dtype is None else dtypes.as_dtype(dtype)
    parts, axis = [as_tensor(each, common) for each in parts], axis_index(axis or 0, parts[0].ndim)
    across = [each.dims[:axis] + each.dims[axis + 1 :] for each in parts]
    if any(
        x.ndim != parts[0].ndim or not dims.can_equal(rest, across[0])
        for x, rest in zip(parts, across, strict=True)
    ):
        raise refusal(
            f"shapes {', '.join(str(each.dims) for each in parts)} cannot be joined along axis {axis}."
        )
    if len(parts) == 1:
        return parts[0]
    result = [dims.best_known(column) for column in zip(*across, strict=True)]
    known = [size for each in parts if isinstance(size := each.dims[axis], int)]
    result.insert(axis, sum(known) if len(known) == len(parts) else Unknown())
    inputs = [*parts, as_tensor(axis, INT32)]
    return emit("ConcatV2", inputs, common, tuple(result), N=len(parts), T=common, Tidx=INT32)


@handles(np.stack)
def _stack(arrays: Any, axis: int = 0, *, dtype: Any = None) -> Tensor:
    return _concatenate([_expand_dims(each, axis) for each in arrays], axis, dtype=dtype)


HANDLERS[np.vstack] = lambda tup: _concatenate([_at_least_2d(each) for each in tup])
HANDLERS[np.hstack] = lambda tup: _concatenate([_at_least_1d(each) for each in tup], int(np.ndim(tup[0]) > 1))
HANDLERS[np.column_stack] = lambda tup: _concatenate(
    [x if np.ndim(x) > 1 else _reshape(x, (-1, 1)) for x in tup], 1
)
HANDLERS[np.append] = lambda arr, values, axis=None: _concatenate([arr, values], axis)


def _along(x: Tensor, axis: int, index: Any) -> Any:
    return x[(*[slice(None)] * axis_index(axis, x.ndim), index)]


@handles(np.split)
def _split(ary: Tensor, indices_or_sections: Any, axis: int = 0) -> list[Any]:
    axis, cuts = axis_index(axis, ary.ndim), indices_or_sections
    if np.ndim(cuts):
        return [_along(ary, axis, slice(*pair)) for pair in itertools.pairwise([None, *cuts, None])]
    shape = ary.shape
    grouped = _reshape(ary, (*shape[:axis], cuts, shape[axis] // cuts, *shape[axis + 1 :]))
    return [_along(grouped, axis, index) for index in range(cuts)]


@handles(np.flip)
def _flip(m: Tensor, axis: Any = None) -> Any:
    axes = axis_indices(axis, m.ndim)
    return m[tuple(slice(None, None, -1 if index in axes else 1) for index in range(m.ndim))]


@handles(np.diff)
def _diff(a: Any, n: int = 1, axis: int = -1) -> Any:
    for _ in range(n):
        later, earlier = _along(a, axis, slice(1, None)), _along(a, axis, slice(-1))
        a = later != earlier if a.dtype == bool else later - earlier
    return a


@handles(np.roll)
def _roll(a: Any, shift: Any, axis: Any = None) -> Any:
    if axis is None:
        return _roll(a.ravel(), shift, 0).reshape(a.shape)
    if np.ndim(shift) or np.ndim(axis):
        shifts, axes = (list(each) if np.ndim(each) else [each] for each in (shift, axis))
        for at in range(dims.broadcast((len(shifts),), (len(axes),))[0]):  # type: ignore[arg-type]
            a = _roll(a, shifts[at % len(shifts)], axes[at % len(axes)])
        return a
    size = a.size_of(axis_index(axis, a.ndim))
    return np.take(a, (_arange(size) - shift) % np.maximum(size, 1), axis)


@handles(np.tile)
def _tile(A: Any, reps: Any) -> Tensor:
    counts = list(reps) if isinstance(reps, list | tuple | np.ndarray) else [reps]
    x = _expand_dims(A, tuple(range(len(counts) - np.ndim(A))))
    for axis, count in enumerate(counts, x.ndim - len(counts)):
        x = x if type(count) is int and count == 1 else _repeated(x, count, axis, axis)
    return x


@handles(np.repeat)
def _repeat(a: Any, repeats: Any, axis: Any = None) -> Tensor:
    if np.ndim(repeats):
        raise refusal(
            "numpy.repeat can be traced with one count only. Index with the positions that you want."
        )
    x = as_tensor(a).ravel() if axis is None else as_tensor(a)
    axis = axis_index(axis or 0, x.ndim)
    return _repeated(x, repeats, axis, axis + 1)


def _repeated(x: Tensor, count: Any, axis: int, at: int) -> Tensor:
    """Copies along a new axis `at`, which is then merged with `axis`."""
    shape = list(x.shape)
    copies = _broadcast_to(_expand_dims(x, at), [*shape[:at], count, *shape[at:]])
    shape[axis] = count if x.dims[axis] == 1 else shape[axis] * count
    return _reshape(copies, shape)


@handles(np.pad)
def _pad(array: Tensor, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Tensor:
    if mode != "constant" or np.ndim(constant_values):
        raise refusal("numpy.pad can be traced with one constant only. Use np.concatenate of slices.")
    for axis, widths in enumerate(np.broadcast_to(pad_width, (array.ndim, 2)).tolist()):
        shape = array.shape
        before, after = (
            _full((*shape[:axis], n, *shape[axis + 1 :]), constant_values, array.dtype) for n in widths
        )
        array = _concatenate([before, array, after], axis) if any(widths) else array
    return array


@handles(np.full)
def _full(shape: Any, fill_value: Any, dtype: Any = None, order: str = "C", *, device: Any = None) -> Tensor:
    return _broadcast_to(as_tensor(fill_value, None if dtype is None else dtypes.as_dtype(dtype)), shape)


@handles(np.full_like)
def _full_like(a: Tensor, fill_value: Any, dtype: Any = None, *, shape: Any = None) -> Tensor:
    return _full(a.shape if shape is None else shape, fill_value, a.dtype if dtype is None else dtype)


def _filled(value: int) -> Handler:
    return lambda shape, dtype=None, order="C", *, device=None: _full(
        shape, value, FLOAT64 if dtype is None else dtype
    )


HANDLERS.update({np.zeros: _filled(0), np.empty: _filled(0), np.ones: _filled(1)})
HANDLERS[np.zeros_like] = HANDLERS[np.empty_like] = lambda a, dtype=None, *, shape=None: _full_like(
    a, 0, dtype, shape=shape
)
HANDLERS[np.ones_like] = lambda a, dtype=None, *, shape=None: _full_like(a, 1, dtype, shape=shape)


@handles(np.arange)
def _arange(start: Any, stop: Any = None, step: Any = 1, dtype: Any = None) -> Any:
    if stop is None and type(step) is int and step == 1:
        start, stop = 0, start
        size = stop.as_size if isinstance(stop, Tensor) else None
    else:
        start, stop, size = (0, start, None) if stop is None else (start, stop, None)
    if not any(isinstance(each, Tensor) for each in (start, stop, step)):
        return as_tensor(np.arange(start, stop, step, dtype=dtype))
    common = promoted(np.int64(0), *map(as_operand, (start, stop, step)))
    first, last, stride = (as_tensor(each, common) for each in (start, stop, step))
    count = -((first - last) // stride) if common.kind == "i" else np.ceil((last - first) / stride)
    inputs = [as_tensor(each, INT64) for each in (0, np.maximum(count, 0), 1)]  # Range refuses to be empty
    values = first + emit("Range", inputs, INT64, (size or Unknown(),), Tidx=INT64) * stride
    return values if dtype is None else values.astype(dtype)


def _triangle(keep: Handler) -> Handler:
    def handle(m: Any, k: int = 0) -> Any:
        rows, columns = _arange(m.size_of(-2 if m.ndim > 1 else -1)), _arange(m.size_of(-1))
        return np.where(keep(columns - rows[:, None], k), m, np.zeros((), m.dtype))

    return handle


HANDLERS.update({np.tril: _triangle(np.less_equal), np.triu: _triangle(np.greater_equal)})
