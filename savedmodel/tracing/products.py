"""Matrix products and their generalizations."""

import string
from typing import Any

import numpy as np

from formats import dtypes
from formats.dtypes import DType
from savedmodel.core.operand import HANDLERS, handles
from savedmodel.core.tracer import refusal
from savedmodel.ops.linear_algebra import spell_out
from savedmodel.tracing import dims
from savedmodel.tracing.dims import Dim, axis_indices
from savedmodel.tracing.tensor import Tensor, as_tensor, emit, promoted, ring_carrier
from savedmodel.tracing.ufuncs import loop_dtypes

_ELLIPSIS = "."  # one character, so that a term is a sequence of labels


def _carried(x: Tensor, dtype: DType) -> Tensor:
    return as_tensor(as_tensor(x, dtype), ring_carrier(dtype))


@handles(np.matmul)
def _matmul(x1: Any, x2: Any, *, dtype: Any = None) -> Tensor:
    left, right = as_tensor(x1), as_tensor(x2)
    if not left.dims or not right.dims or dims.differ(left.dims[-1], right.dims[-2:][0]):
        raise refusal(f"{left} and {right} cannot be multiplied as matrices.")
    result = loop_dtypes(np.matmul, [left, right], dtype)[-1]
    a, b = (
        _carried(left if left.ndim > 1 else left[None], result),
        _carried(right if right.ndim > 1 else right[:, None], result),
    )
    shape = (*dims.broadcast(a.dims[:-2], b.dims[:-2]), a.dims[-2], b.dims[-1])
    product = emit("MatMul" if len(shape) == 2 else "BatchMatMulV2", [a, b], a.dtype, shape, T=a.dtype)
    return as_tensor(product.squeeze([axis for axis, x in ((-2, left), (-1, right)) if x.ndim == 1]), result)


def _contract(terms: list[str], result: str, operands: list[Tensor]) -> Tensor:
    """One Einsum node, for one operand or two."""
    equation = f"{','.join(terms)}->{result}".replace(_ELLIPSIS, "...")
    try:
        spelled, labels = spell_out(equation, tuple(each.ndim for each in operands))
    except ValueError as error:
        raise refusal(f"the einsum {error}.") from None
    sizes: dict[str, list[Dim]] = {}
    for term, operand in zip(spelled, operands, strict=True):
        for label, size in zip(term, operand.dims, strict=True):
            sizes.setdefault(label, []).append(size)
    merged = {label: dims.broadcast(*((size,) for size in found))[0] for label, found in sizes.items()}
    if any(label not in equation and label not in labels for label in merged):
        raise refusal(f"the result of the einsum {equation!r} needs `...` too.")
    operands = [
        _stretched(x, term, equation, spelled, operands) for term, x in zip(spelled, operands, strict=True)
    ]
    dtype, shape = operands[0].dtype, tuple(merged[label] for label in labels)
    return emit("Einsum", operands, dtype, shape, equation=equation, N=len(operands), T=dtype)


def _stretched(x: Tensor, term: str, equation: str, terms: list[str], operands: list[Tensor]) -> Tensor:
    """NumPy stretches a named axis of size 1 to fit the other operand; TensorFlow does not."""
    for axis, label in enumerate(term):
        if label in equation and x.dims[axis] == 1:
            for labels, other in zip(terms, operands, strict=True):
                if label in labels and other.dims[labels.index(label)] != 1:
                    x = x.repeat(other.size_of(labels.index(label)), axis)
                    break
    return x


def _parse(subscripts: str, count: int) -> tuple[list[str], str]:
    left, arrow, result = subscripts.replace(" ", "").replace("...", _ELLIPSIS).partition("->")
    terms = left.split(",")
    if not arrow:
        once = sorted(label for label in left if label.isalpha() and left.count(label) == 1)
        result = _ELLIPSIS * (_ELLIPSIS in left) + "".join(once)
    known = set(left) - {","} | {_ELLIPSIS}
    if (
        len(terms) != count
        or known - set(string.ascii_letters + _ELLIPSIS)
        or set(result) - known
        or len(set(result)) < len(result)
    ):
        raise refusal(f"{subscripts!r} is no einsum equation for {count} operands.")
    return terms, result if _ELLIPSIS in left else result.replace(_ELLIPSIS, "")


@handles(np.einsum)
def _einsum(subscripts: Any, *operands: Any, dtype: Any = None, optimize: Any = False) -> Tensor:
    if not isinstance(subscripts, str):
        raise refusal("numpy.einsum can be traced with an equation only, such as 'ab,bc->ac'.")
    terms, result = _parse(subscripts, len(operands))
    tensors = [as_tensor(each) for each in operands]
    common = promoted(*tensors) if dtype is None else dtypes.as_dtype(dtype)
    tensors = [_carried(each, common) for each in tensors]
    while len(tensors) > 2:
        later = "".join(terms[2:]) + result
        kept = "".join(label for label in dict.fromkeys(terms[0] + terms[1]) if label in later)
        terms[:2], tensors[:2] = [kept], [_contract(terms[:2], kept, tensors[:2])]
    return as_tensor(_contract(terms, result, tensors), common)


@handles(np.tensordot)
def _tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    a, b = as_tensor(a), as_tensor(b)
    first, second = (range(-axes, 0), range(axes)) if isinstance(axes, int) else axes
    first, second = axis_indices(first, a.ndim), axis_indices(second, b.ndim)
    if not dims.can_equal(tuple(a.dims[axis] for axis in first), tuple(b.dims[axis] for axis in second)):
        raise refusal(f"axes {first} of {a} do not match axes {second} of {b}.")
    left, right = string.ascii_lowercase[: a.ndim], list(string.ascii_uppercase[: b.ndim])
    for mine, theirs in zip(first, second, strict=True):
        right[theirs] = left[mine]
    result = [label for label in left if label not in right] + [label for label in right if label.isupper()]
    return _einsum(f"{left},{''.join(right)}->{''.join(result)}", a, b)


@handles(np.dot)
def _dot(a: Any, b: Any) -> Any:
    a, b = as_tensor(a), as_tensor(b)
    if not a.dims or not b.dims:
        return a * b
    return as_tensor(a @ b, promoted(a, b)) if b.ndim <= 2 else _tensordot(a, b, (-1, -2))


def _conjugate(value: Any) -> Any:
    x = as_tensor(value)
    return x.conj() if x.dtype.kind == "c" else x


@handles(np.vecdot)
def _vecdot(x1: Any, x2: Any) -> Tensor:
    dtype = loop_dtypes(np.vecdot, [as_tensor(x1), as_tensor(x2)])[-1]
    return _einsum("...a,...a", _conjugate(x1), x2, dtype=dtype)


HANDLERS[np.inner] = lambda a, b: _tensordot(a, b, (-1, -1) if np.ndim(a) and np.ndim(b) else 0)
HANDLERS[np.outer] = lambda a, b: as_tensor(a).reshape(-1, 1) * as_tensor(b).ravel()
HANDLERS[np.vdot] = lambda a, b: _dot(_conjugate(a).ravel(), as_tensor(b).ravel())
