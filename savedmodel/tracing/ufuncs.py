"""NumPy's ufuncs, and the other elementwise functions."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from formats import dtypes
from formats.dtypes import DType
from savedmodel.core.operand import HANDLERS, Handler, handles, is_weak
from savedmodel.core.tracer import refusal
from savedmodel.tracing import dims
from savedmodel.tracing.shaping import broadcast_arrays
from savedmodel.tracing.tensor import (
    BOOL,
    FLOAT64,
    Tensor,
    as_operand,
    as_tensor,
    carrier,
    emit,
    promoted,
    ring_carrier,
    stand_in,
)

_PYTHON_TYPES = {"i": int, "f": float, "c": complex}


def elementwise(op: str, inputs: list[Tensor], dtype: DType, **attributes: Any) -> Tensor:
    ranked = all(each.known_dims is not None for each in inputs)
    return emit(
        op, inputs, dtype, dims.broadcast(*(each.dims for each in inputs)) if ranked else None, **attributes
    )


def _op(op: str, result: DType | None = None) -> Handler:
    return lambda *xs: elementwise(op, list(xs), xs[0].dtype if result is None else result, T=xs[0].dtype)


def _logical(op: str) -> Handler:
    return lambda *xs: elementwise(op, [x if x.dtype == BOOL else x != 0 for x in xs], BOOL)


def _by_kind(**handlers: Handler) -> Handler:
    """`other` serves the dtype kinds that are not named."""
    return lambda *xs: handlers.get(xs[0].dtype.kind, handlers["other"])(*xs)


def _same(x: Any) -> Any:
    return x


def _part(op: str) -> Handler:
    return lambda x: elementwise(op, [x], np.finfo(x.dtype).dtype, T=x.dtype, Tout=np.finfo(x.dtype).dtype)


def _rounding(op: str) -> Handler:
    return _by_kind(f=_op(op), other=_same)


def _float_test(op: str, otherwise: bool) -> Handler:
    return _by_kind(f=_op(op, BOOL), other=lambda x: x == x if otherwise else x != x)


def _floor_divide(x: Any, y: Any) -> Any:
    # TensorFlow's FloorDiv floors a rounded quotient, so its 1 // 0.1 is 10 where NumPy's is 9.
    return np.where(y == 0, x / y, np.where(np.isinf(y), _under_infinity(x, y), np.rint((x - x % y) / y)))


def _under_infinity(x: Any, y: Any) -> Any:
    return x * 0 - (x * y < 0)


def _log_add_exp(x: Any, y: Any) -> Any:
    return np.where(x == y, x + math.log(2), np.maximum(x, y) + np.log1p(np.exp(-abs(x - y))))


def _logarithm(base: int) -> Handler:
    return lambda x: np.log(x.astype(np.result_type(x.dtype, FLOAT64))) / math.log(base)


def _hypot(x: Any, y: Any) -> Any:
    dtype = np.result_type(x.dtype, np.complex64)
    return abs(elementwise("Complex", list(broadcast_arrays(x, y)), dtype, T=x.dtype, Tout=dtype))


def as_bits(x: Any) -> Any:
    """A float's bits as a signed integer."""
    bits = np.dtype(f"i{x.dtype.itemsize}")
    return elementwise("Bitcast", [x], bits, T=x.dtype, type=bits)


def _shift(op: str, beyond: Handler) -> Handler:
    # TensorFlow clamps the count, where NumPy shifts every bit out.
    return lambda x, y: np.where((y >= 0) & (y < 8 * x.dtype.itemsize), _op(op)(x, y), beyond(x))


def _skipping_nan(ufunc: Handler) -> Handler:
    return lambda x, y: np.where(np.isnan(x), y, np.where(np.isnan(y), x, ufunc(x, y)))


# Each takes tensors that are already in their carrier dtype.
_RING: dict[Any, Handler] = {
    np.subtract: _op("Sub"),
    np.multiply: _op("Mul"),
    np.negative: _op("Neg"),
    np.positive: _same,
    np.square: _op("Square"),
    np.power: _op("Pow"),
    np.float_power: _op("Pow"),
    np.divide: _op("RealDiv"),
    np.conjugate: _by_kind(c=_op("Conj"), other=_same),
    np.sqrt: _op("Sqrt"),
    np.exp: _op("Exp"),
    np.exp2: lambda x: 2**x,
    np.expm1: _op("Expm1"),
    np.log: _op("Log"),
    np.log1p: _op("Log1p"),
    np.log2: _logarithm(2),
    np.log10: _logarithm(10),
    np.sin: _op("Sin"),
    np.cos: _op("Cos"),
    np.tan: _op("Tan"),
    np.sinh: _op("Sinh"),
    np.cosh: _op("Cosh"),
    np.tanh: _op("Tanh"),
}
_REAL: dict[Any, Handler] = {
    np.arcsin: _op("Asin"),
    np.arccos: _op("Acos"),
    np.arctan: _op("Atan"),
    np.arcsinh: _op("Asinh"),
    np.arccosh: _op("Acosh"),
    np.arctanh: _op("Atanh"),
    np.arctan2: _op("Atan2"),
    np.cbrt: lambda x: np.sign(x) * abs(x) ** (1 / 3),
    np.hypot: _hypot,
    np.logaddexp: _log_add_exp,
    np.deg2rad: lambda x: x * (math.pi / 180),
    np.radians: lambda x: x * (math.pi / 180),
    np.rad2deg: lambda x: x * (180 / math.pi),
    np.degrees: lambda x: x * (180 / math.pi),
    np.fabs: _op("Abs"),
    np.sign: _by_kind(u=lambda x: x != 0, other=_op("Sign")),
    np.signbit: lambda x: as_bits(x) < 0,
    np.copysign: lambda x, y: np.where(np.signbit(y), -abs(x), abs(x)),
    np.heaviside: lambda x, y: np.where(x == 0, y, np.maximum(np.sign(x), 0)),
    np.floor: _rounding("Floor"),
    np.ceil: _rounding("Ceil"),
    np.rint: _rounding("Rint"),
    np.trunc: lambda x: np.where(x < 0, np.ceil(x), np.floor(x)),
    np.floor_divide: _by_kind(f=_floor_divide, other=_op("FloorDiv")),
    np.remainder: _op("FloorMod"),
    np.fmod: _by_kind(u=_op("FloorMod"), other=_op("Mod")),
    np.maximum: _op("Maximum"),
    np.minimum: _op("Minimum"),
    np.fmax: _skipping_nan(np.maximum),
    np.fmin: _skipping_nan(np.minimum),
    np.less: _op("Less", BOOL),
    np.less_equal: _op("LessEqual", BOOL),
    np.greater: _op("Greater", BOOL),
    np.greater_equal: _op("GreaterEqual", BOOL),
    np.isnan: _float_test("IsNan", False),
    np.isinf: _float_test("IsInf", False),
    np.isfinite: _float_test("IsFinite", True),
    np.left_shift: _shift("LeftShift", lambda x: 0),
    np.right_shift: _shift("RightShift", lambda x: -(x < 0).astype(x.dtype)),
}
_NUMERIC: dict[Any, Handler] = {
    np.absolute: _by_kind(c=_part("ComplexAbs"), u=_same, other=_op("Abs")),
    np.reciprocal: _by_kind(
        i=lambda x: _op("Div")(as_tensor(1, x.dtype), x), u=lambda x: 1 // x, other=_op("Reciprocal")
    ),
}
_NUMERIC_OR_STRING: dict[Any, Handler] = {
    np.add: _by_kind(O=_op("Add"), other=_op("AddV2")),
    np.equal: _op("Equal", BOOL),
    np.not_equal: _op("NotEqual", BOOL),
}
# These take any of their dtypes as it is.
_BITS: dict[Any, Handler] = {
    np.logical_and: _logical("LogicalAnd"),
    np.logical_or: _logical("LogicalOr"),
    np.logical_not: _logical("LogicalNot"),
    np.logical_xor: lambda x, y: np.logical_not(x) != np.logical_not(y),
    np.bitwise_and: _by_kind(b=np.logical_and, other=_op("BitwiseAnd")),
    np.bitwise_or: _by_kind(b=np.logical_or, other=_op("BitwiseOr")),
    np.bitwise_xor: _by_kind(b=np.not_equal, other=_op("BitwiseXor")),
    np.invert: _by_kind(b=np.logical_not, other=_op("Invert")),
}
_COMPARISONS = (np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal)


def loop_dtypes(ufunc: np.ufunc, operands: list[Any], dtype: Any = None) -> tuple[DType, ...]:
    """The dtypes that NumPy casts the operands to, and then that of its result."""
    given: list[Any] = [promoted(each) for each in operands]
    if not all(map(is_weak, operands)):
        given = [
            _PYTHON_TYPES[kind.kind] if is_weak(x) else kind for x, kind in zip(operands, given, strict=True)
        ]
    signature = (*[None] * len(given), None if dtype is None else dtypes.as_dtype(dtype))
    try:
        resolved: tuple[DType, ...] = ufunc.resolve_dtypes((*given, None), signature=signature)
    except TypeError as error:
        raise refusal(f"{str(error).rstrip('.')}. Convert the operands with astype.") from None
    return resolved


def _compare_integers(ufunc: Handler, x: Any, y: Any) -> Any:
    """NumPy is exact, even where neither dtype can hold the other operand. None if one can."""
    orders: list[tuple[Any, Any, Handler]] = [(x, y, ufunc), (y, x, lambda a, b: ufunc(b, a))]
    for first, second, compare in orders:
        if promoted(second).kind != "i" or (type(second) is int and 0 <= second < 128):
            continue
        if promoted(first) == np.uint64:
            signed = as_tensor(second)
            return np.where(signed < 0, compare(0, -1), compare(first, signed.astype(np.uint64)))
        if is_weak(second):
            return compare(first, as_tensor(second))
    return None


def _ufunc(ufunc: np.ufunc, build: Handler, compute_in: Callable[[DType], DType], refused: str) -> Handler:
    def handle(*inputs: Any, dtype: Any = None) -> Tensor:
        operands = [as_operand(each) for each in inputs]
        kinds = {promoted(each).kind for each in operands}
        if kinds & set(refused) or ("O" in kinds and len(kinds) > 1):
            names = " and ".join(dtypes.dtype_name(promoted(each)) for each in operands)
            raise refusal(f"numpy.{ufunc.__name__} cannot be traced for {names}.")
        if ufunc in _COMPARISONS and kinds <= set("iu"):
            exact: Tensor | None = _compare_integers(ufunc, *operands)
            if exact is not None:
                return exact
        *wanted, result = loop_dtypes(ufunc, operands, dtype)
        cast = [
            as_tensor(as_tensor(x, kind), compute_in(kind)) for x, kind in zip(operands, wanted, strict=True)
        ]
        return as_tensor(build(*cast), result)

    return handle


for _table, _compute_in, _refused in (
    (_RING, ring_carrier, "O"),
    (_REAL, carrier, "cO"),
    (_NUMERIC, carrier, "O"),
    (_NUMERIC_OR_STRING, carrier, ""),
    (_BITS, _same, "O"),
):
    HANDLERS.update({ufunc: _ufunc(ufunc, build, _compute_in, _refused) for ufunc, build in _table.items()})
HANDLERS[np.divmod] = lambda x, y: (x // y, x % y)
HANDLERS[np.real] = lambda val: _by_kind(c=_part("Real"), other=_same)(val)
HANDLERS[np.imag] = lambda val: _by_kind(c=_part("Imag"), other=np.zeros_like)(val)


@handles(np.astype)
def _astype(x: Tensor, dtype: Any, *, copy: bool = True) -> Any:
    target = dtypes.as_dtype(dtype)
    return x != 0 if target == BOOL and x.dtype.kind == "c" else as_tensor(x, target)


@handles(np.where)
def _where(condition: Any, x: Any = None, y: Any = None) -> Any:
    if x is None and y is None:
        return np.nonzero(condition)
    x, y = as_operand(x), as_operand(y)
    dtype = promoted(x, y)
    test: Any = as_tensor(condition)
    return elementwise(
        "SelectV2", [test.astype(BOOL), as_tensor(x, dtype), as_tensor(y, dtype)], dtype, T=dtype
    )


@handles(np.clip)
def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    result: Any = as_tensor(a)
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    if result.dtype.kind in "iu":  # NumPy drops a Python bound that the dtype cannot pass
        low = None if type(low) is int and low <= np.iinfo(result.dtype).min else low
        high = None if type(high) is int and high >= np.iinfo(result.dtype).max else high
    bounds = [None if each is None else stand_in(as_operand(each)) for each in (low, high)]
    result = as_tensor(result, np.clip(stand_in(result), bounds[0], bounds[1]).dtype)
    result = result if low is None else np.maximum(result, low)
    return result if high is None else np.minimum(result, high)


@handles(np.round, np.around)
def _round(a: Any, decimals: int = 0) -> Any:
    if decimals >= 0 and a.dtype.kind in "iu":
        return a
    scale = 10.0 ** abs(decimals)
    if decimals < 0:
        return (np.rint(a / scale) * scale).astype(a.dtype)
    return (np.rint(a * scale) / scale).astype(a.dtype) if decimals else np.rint(a)


@handles(np.nan_to_num)
def _nan_to_num(x: Any, *, nan: float = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    if not np.issubdtype(x.dtype, np.inexact):
        return x
    limits = np.finfo(x.dtype)
    high, low = limits.max if posinf is None else posinf, limits.min if neginf is None else neginf
    return np.where(np.isnan(x), nan, np.where(np.isinf(x), np.where(x > 0, high, low), x)).astype(x.dtype)


@handles(np.isclose)
def _is_close(a: Any, b: Any, rtol: float = 1e-5, atol: float = 1e-8) -> Any:
    b = b * 1.0
    return ((abs(a - b) <= atol + rtol * abs(b)) & np.isfinite(b)) | (a == b)
