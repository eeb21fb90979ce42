"""Reductions, running totals and sorting."""

from typing import Any

import numpy as np

from formats import dtypes
from formats.dtypes import DType
from savedmodel.core.operand import HANDLERS, Handler, handles
from savedmodel.core.tracer import refusal
from savedmodel.ops.common import extremes
from savedmodel.tracing.dims import axis_index, axis_indices
from savedmodel.tracing.tensor import (
    BOOL,
    INT32,
    INT64,
    Tensor,
    as_tensor,
    carrier,
    emit,
    output_of,
    ring_carrier,
)
from savedmodel.tracing.ufuncs import as_bits


def _result_dtype(function: Handler, x: Tensor, dtype: Any) -> DType:
    """Asks NumPy, which widens small integers for a sum and turns them into floats for a mean."""
    ring_carrier(x.dtype)
    result: DType = function(
        np.ones(1, x.dtype), dtype=None if dtype is None else dtypes.as_dtype(dtype)
    ).dtype
    return result


def _ordered(x: Tensor) -> Tensor:
    if x.dtype.kind in "cO":
        raise refusal(f"{x} cannot be ordered: that needs real numbers.")
    return as_tensor(x, carrier(x.dtype))


def _reduce(op: str, x: Tensor, axis: Any, keepdims: bool) -> Any:
    attributes = {"keep_dims": bool(keepdims), "Tidx": INT32} | ({} if x.dtype == BOOL else {"T": x.dtype})
    if x.known_dims is None and axis is None and not keepdims:
        x = x.ravel()
    axes = axis_indices(axis, x.ndim)
    kept = tuple(
        1 if index in axes else size for index, size in enumerate(x.dims) if keepdims or index not in axes
    )
    return emit(op, [x, as_tensor(np.array(axes, INT32))], x.dtype, kept, **attributes)


def _total(op: str, function: Handler) -> Handler:
    def handle(a: Tensor, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
        result = _result_dtype(function, a, dtype)
        return as_tensor(
            _reduce(op, as_tensor(as_tensor(a, result), ring_carrier(result)), axis, keepdims), result
        )

    return handle


def _extreme(op: str, combine: Handler) -> Handler:
    def handle(a: Tensor, axis: Any = None, *, keepdims: bool = False, initial: Any = None) -> Any:
        result = _reduce(op, _ordered(a), axis, keepdims)
        if a.dtype.kind in "biu" and result.dtype != a.dtype:  # that of nothing is the carrier's own extreme
            result = result.clip(*((0, 1) if a.dtype == BOOL else extremes(a.dtype)))
        result = as_tensor(result, a.dtype)
        return result if initial is None else combine(result, as_tensor(initial, a.dtype))

    return handle


def _logical(op: str) -> Handler:
    return lambda a, axis=None, *, keepdims=False: _reduce(op, a.astype(BOOL), axis, keepdims)


def _position(op: str) -> Handler:
    def handle(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
        x = _ordered(a.ravel() if axis is None else a)
        index = axis_index(axis or 0, x.ndim)
        kept = x.dims[:index] + x.dims[index + 1 :]
        result: Any = emit(
            op, [x, as_tensor(index, INT32)], INT64, kept, T=x.dtype, Tidx=INT32, output_type=INT64
        )
        return np.expand_dims(result, tuple(axis_indices(axis, a.ndim))) if keepdims else result

    return handle


def _running(op: str, function: Handler) -> Handler:
    def handle(a: Tensor, axis: Any = None, dtype: Any = None) -> Tensor:
        result = _result_dtype(function, a, dtype)
        x = as_tensor(as_tensor(a.ravel() if axis is None else a, result), ring_carrier(result))
        along = as_tensor(axis_index(axis or 0, x.ndim), INT32)
        return as_tensor(emit(op, [x, along], x.dtype, x.dims, T=x.dtype, Tidx=INT32), result)

    return handle


def _along_first_axis(function: Handler) -> Handler:
    return lambda array, axis=0, **options: function(array, axis, **options)


HANDLERS.update(
    {
        np.sum: _total("Sum", np.sum),
        np.prod: _total("Prod", np.prod),
        np.mean: _total("Mean", np.mean),
        np.max: _extreme("Max", np.maximum),
        np.amax: _extreme("Max", np.maximum),
        np.min: _extreme("Min", np.minimum),
        np.amin: _extreme("Min", np.minimum),
        np.all: _logical("All"),
        np.any: _logical("Any"),
        np.argmax: _position("ArgMax"),
        np.argmin: _position("ArgMin"),
        np.cumsum: _running("Cumsum", np.cumsum),
        np.cumprod: _running("Cumprod", np.cumprod),
        (np.add, "reduce"): _along_first_axis(np.sum),
        (np.multiply, "reduce"): _along_first_axis(np.prod),
        (np.maximum, "reduce"): _along_first_axis(np.max),
        (np.minimum, "reduce"): _along_first_axis(np.min),
        (np.logical_and, "reduce"): _along_first_axis(np.all),
        (np.logical_or, "reduce"): _along_first_axis(np.any),
    }
)


@handles(np.var)
def _variance(a: Any, axis: Any = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Any:
    x = a.astype(carrier(_result_dtype(np.mean, a, dtype)))
    squares = np.square(abs(x - x.mean(axis, keepdims=True))).sum(axis, keepdims=keepdims)
    count = 1
    for index in axis_indices(axis, x.ndim):
        count = count * x.size_of(index)
    return (squares / np.maximum(count - ddof, 0).astype(squares.dtype)).astype(
        _result_dtype(np.var, a, dtype)
    )


@handles(np.std)
def _deviation(
    a: Any, axis: Any = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False
) -> Any:
    return np.sqrt(_variance(a, axis, dtype, ddof=ddof, keepdims=keepdims))


@handles(np.average)
def _average(a: Any, axis: Any = None, weights: Any = None, *, keepdims: bool = False) -> Any:
    x: Any = as_tensor(a)
    if weights is None:
        return x.mean(axis, keepdims=keepdims)
    weights = as_tensor(weights)
    if weights.ndim == 1 and x.ndim > 1 and axis is not None:
        weights = np.expand_dims(weights, tuple(at for at in range(x.ndim) if at != axis_index(axis, x.ndim)))
    dtype = np.result_type(x.dtype, weights.dtype, *([np.float64] if x.dtype.kind in "biu" else []))
    total = np.multiply(x, weights, dtype=dtype).sum(axis, keepdims=keepdims)
    return total / weights.sum(axis, dtype, keepdims=keepdims)


@handles(np.ptp)
def _range(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return a.max(axis, keepdims=keepdims) - a.min(axis, keepdims=keepdims)


@handles(np.count_nonzero)
def _count_nonzero(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return a.astype(BOOL).sum(axis, keepdims=keepdims)


@handles(np.linalg.norm)
def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    sizes = abs(x if np.issubdtype(x.dtype, np.inexact) else x.astype(np.float64))
    of_vectors = len(axis_indices(axis, x.ndim)) == 1
    if ord is None or ord == (2 if of_vectors else "fro"):
        return np.sqrt(np.square(sizes).sum(axis, keepdims=keepdims))
    if not of_vectors or isinstance(ord, str):
        raise refusal(f"the matrix norm {ord!r} cannot be traced. Give one axis, or leave `ord` out.")
    if abs(ord) == np.inf:
        return (sizes.max if ord > 0 else sizes.min)(axis, keepdims=keepdims)
    if ord == 0:
        return (sizes != 0).sum(axis, sizes.dtype, keepdims=keepdims)
    return (sizes ** float(ord)).sum(axis, keepdims=keepdims) ** (1 / float(ord))


def _descending(x: Any) -> Any:
    """Keys in the opposite order, with NaN below all others, so that it sorts last."""
    if x.dtype.kind != "f":
        return ~x
    bits = as_bits(x)  # integers have room below the key of infinity
    limits = np.iinfo(bits.dtype)
    magnitude = bits & limits.max
    return np.where(np.isnan(x), limits.min, np.where(bits < 0, magnitude, -magnitude))


@handles(np.argsort)
def _argsort(a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Any:
    """Always stable: of equal elements, TopKV2 lists the first one first."""
    x: Any = _ordered(a.ravel() if axis is None else a)
    axis = axis_index(axis or 0, x.ndim)
    keys = _descending(x).swapaxes(axis, -1)
    top = emit("TopKV2", [keys, as_tensor(x.size_of(axis), INT32)], keys.dtype, keys.dims, T=keys.dtype)
    positions = output_of(top.output.name.replace(":values:", ":indices:"), INT32, keys.dims)
    return positions.astype(INT64).swapaxes(axis, -1)


@handles(np.sort)
def _sort(a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Any:
    return np.take_along_axis(a, _argsort(a, axis), axis)
