"""Functions that are written in other traced functions, and add no node of their own."""

import functools
import math
from typing import Any

import numpy as np

from savedmodel.core.operand import HANDLERS, Handler, handles
from savedmodel.core.tracer import refusal
from savedmodel.tracing.dims import axis_index, axis_indices
from savedmodel.tracing.tensor import as_operand, as_tensor, promoted


def _outer(ufunc: np.ufunc) -> Handler:
    def handle(a: Any, b: Any) -> Any:
        return ufunc(as_tensor(a)[(..., *[None] * np.ndim(b))], as_tensor(b))

    return handle


def _without_nan(x: Any, stand_in: float) -> Any:
    return np.where(np.isnan(x), np.array(stand_in, x.dtype), x)


@handles(np.nansum)
def _nansum(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
    return _without_nan(a, 0).sum(axis, dtype, keepdims=keepdims)


@handles(np.nanmean)
def _nanmean(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    total = _nansum(a, axis, np.float64, keepdims=keepdims)
    mean = total / (~np.isnan(a)).sum(axis, keepdims=keepdims)
    return mean.astype(np.ones(1, a.dtype).mean().dtype)


@handles(np.median)
def _median(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    axes = tuple(axis_indices(axis, a.ndim))
    kept, size = a.ndim - len(axes), math.prod(map(a.size_of, axes))
    moved: Any = np.moveaxis(a, axes, range(kept, a.ndim))
    ordered: Any = np.sort(moved.reshape((*moved.shape[:kept], size)))
    middle = ordered[..., (size - 1) // 2 : size // 2 + 1].mean(-1)
    result = np.where(np.isnan(ordered[..., -1]), np.array(np.nan, middle.dtype), middle)
    return np.expand_dims(result, axes) if keepdims else result


@handles(np.isin)
def _isin(element: Any, test_elements: Any, *, invert: bool = False) -> Any:
    found = (as_tensor(element)[..., None] == as_tensor(test_elements).ravel()).any(-1)
    return ~found if invert else found


@handles(np.select)
def _select(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    if len(condlist) != len(choicelist):
        raise refusal(f"there are {len(condlist)} conditions, but {len(choicelist)} choices.")
    dtype = promoted(*map(as_operand, [*choicelist, default]))
    result: Any = as_tensor(default, dtype)
    for condition, choice in zip(reversed(condlist), reversed(choicelist), strict=True):
        result = np.where(condition, as_tensor(choice, dtype), result)
    return result


@handles(np.diag)
def _diag(v: Any, k: int = 0) -> Any:
    if v.ndim == 2:
        return v.diagonal(k)
    if v.ndim != 1:
        raise refusal(f"numpy.diag takes a vector or a matrix, not {v}.")
    columns = np.pad(v, (max(k, 0), max(-k, 0)))
    positions = np.arange(columns.shape[0], like=v)
    return np.where(positions - positions[:, None] == k, columns, np.zeros((), v.dtype))


@handles(np.array_split)
def _array_split(ary: Any, indices_or_sections: Any, axis: int = 0) -> Any:
    cuts = indices_or_sections
    if not np.ndim(cuts):
        size = ary.shape[axis_index(axis, ary.ndim)]
        # The first `size % cuts` parts are longer by one.
        cuts = [(size + cuts - 1 - part) // cuts for part in range(cuts - 1)]
        cuts = [sum(cuts[: part + 1]) for part in range(len(cuts))]
    edges = zip([None, *cuts], [*cuts, None], strict=True)
    return [ary[(*[slice(None)] * axis_index(axis, ary.ndim), slice(*pair))] for pair in edges]


HANDLERS.update(
    {
        np.allclose: lambda a, b, *args, **options: np.isclose(a, b, *args, **options).all(),
        np.argwhere: lambda a: np.stack(np.nonzero(a), -1),
        np.flatnonzero: lambda a: np.nonzero(a.ravel())[0],
        np.fliplr: lambda m: np.flip(m, 1),
        np.flipud: lambda m: np.flip(m, 0),
        np.linalg.multi_dot: lambda arrays: functools.reduce(np.dot, arrays),
        np.unstack: lambda x, *, axis=0: tuple(np.moveaxis(x, axis, 0)),
        (np.add, "accumulate"): lambda array, axis=0: np.cumsum(array, axis),
        (np.multiply, "accumulate"): lambda array, axis=0: np.cumprod(array, axis),
    }
)
HANDLERS.update(((ufunc, "outer"), _outer(ufunc)) for ufunc in (np.add, np.subtract, np.multiply, np.equal))
