"""Unary, binary, comparison, logical and bitwise ops, selection and casts."""

import functools
import operator

import numpy as np

import restore
from formats.dtypes import OBJECT, DType
from savedmodel.ops.common import LARGE, Value, along_rows, clipped, widened
from savedmodel.ops.op import Kernel, Op, plain, row


# A bare ufunc would take a surplus input of a damaged node as `out`, and overwrite it.
def _unary(function: Kernel, output: str = "y") -> Op:
    return plain(lambda x: function(x), output)


def _binary(function: Kernel, ignores: str = "T") -> Op:
    return plain(lambda x, y: function(x, y), "z", ignores)


def _add(*, T: DType | None = None) -> Kernel:
    if T == OBJECT:
        return lambda x, y: np.asarray(np.add(x, y), OBJECT)
    add = along_rows(np.add)
    if T is not None and T.kind == "i":  # a loop's counter, for which a ufunc is ten times as slow
        return lambda x, y: add(x, y) if x.ndim or y.ndim else x + int(y)
    return add


def _less(x: Value, y: Value) -> Value:
    if x.ndim or y.ndim or not x.dtype.kind == y.dtype.kind == "i":
        return np.less(x, y)
    return np.True_ if int(x) < int(y) else np.False_


def _bounding(ufunc: np.ufunc, side: str) -> Op:
    def run(x: Value, y: Value) -> Value:
        return clipped(x, **{side: y}) if y.ndim == 0 and x.size >= LARGE else ufunc(x, y)

    return plain(run, "z")


def _refusing_zero(divide: Kernel) -> Kernel:
    def run(x: Value, y: Value) -> Value:
        if y.dtype.kind in "iu" and x.size and not y.all():
            raise ValueError("integer division by zero")
        return divide(x, y)

    return run


def _divide(x: Value, y: Value) -> Value:
    return (x - np.fmod(x, y)) // y if x.dtype.kind in "iu" else np.divide(x, y)


def _truncate_divide(x: Value, y: Value) -> Value:
    return _divide(x, y) if x.dtype.kind in "iu" else np.trunc(x / y)


def _floor_divide(x: Value, y: Value) -> Value:
    # NumPy floors the exact quotient and TensorFlow the rounded one: 1 // 0.1 is 9 there and 10 here.
    return x // y if x.dtype.kind in "iu" else np.floor(x / y)


def _zero_where(test: Value, result: Value) -> Value:
    return np.where(test == 0, result.dtype.type(0), result)


def _squared_difference(x: Value, y: Value) -> Value:
    difference = x - y
    difference *= difference.conj() if difference.dtype.kind == "c" else difference
    return difference


def _shift(function: Kernel) -> Op:
    return _binary(lambda x, y: function(x, np.clip(y, 0, 8 * x.itemsize - 1)))


def _equality(function: Kernel, if_incompatible: bool) -> Op:
    def bind(*, incompatible_shape_error: bool = True) -> Kernel:
        def run(x: Value, y: Value) -> Value:
            try:
                return function(x, y)
            except ValueError:
                if incompatible_shape_error:
                    raise
                return np.bool_(if_incompatible)

        return run

    return row(bind, "z")


def _approximate_equal(*, tolerance: float = 1e-5) -> Kernel:
    return lambda x, y: np.abs(x - y) < tolerance


def _select(condition: Value, x: Value, y: Value) -> Value:
    """Unlike SelectV2, a vector of conditions picks whole rows."""
    if x.shape != y.shape or condition.shape not in ((), x.shape[:1], x.shape):
        raise ValueError(f"a condition of shape {condition.shape} cannot choose from {x.shape} and {y.shape}")
    return np.where(condition.reshape(condition.shape + (1,) * (x.ndim - condition.ndim)), x, y)


def _complex(real: Value, imaginary: Value) -> Value:
    result = np.empty(np.broadcast_shapes(real.shape, imaginary.shape), np.result_type(real, np.complex64))
    result.real, result.imag = real, imaginary
    return result


def _cast(*, SrcT: DType, DstT: DType, Truncate: bool = False) -> Kernel:
    if SrcT == DstT:
        return lambda x: x
    if SrcT.kind in "biu" and DstT.char in "?bBhHiIlLqQfd":  # NumPy and TensorFlow agree on these
        return lambda x: x.astype(DstT)
    return lambda x: restore.cast(np.asarray(x), DstT, truncate=Truncate)


def _bitcast(*, type: DType) -> Kernel:
    def run(x: Value) -> Value:
        if x.itemsize < type.itemsize and x.shape[-1:] != (type.itemsize // x.itemsize,):
            raise ValueError(f"cannot view {x.dtype} of shape {x.shape} as {type}")
        shape = x.shape[:-1] if x.itemsize < type.itemsize else x.shape
        if x.itemsize > type.itemsize:
            shape += (x.itemsize // type.itemsize,)
        return np.ascontiguousarray(x).reshape(-1).view(type).reshape(shape)

    return run


OPS = {
    "Abs": _unary(np.abs),
    "Acos": _unary(np.arccos),
    "Acosh": _unary(np.arccosh),
    "Asin": _unary(np.arcsin),
    "Asinh": _unary(np.arcsinh),
    "Atan": _unary(np.arctan),
    "Atanh": _unary(np.arctanh),
    "Ceil": _unary(np.ceil),
    "Cos": _unary(np.cos),
    "Cosh": _unary(np.cosh),
    "Exp": _unary(np.exp),
    "Expm1": _unary(np.expm1),
    "Floor": _unary(np.floor),
    "Inv": _unary(np.reciprocal),
    "Invert": _unary(np.invert),
    "IsFinite": _unary(np.isfinite),
    "IsInf": _unary(np.isinf),
    "IsNan": _unary(np.isnan),
    "Log": _unary(np.log),
    "Log1p": _unary(np.log1p),
    "LogicalNot": plain(lambda x: np.logical_not(x), "y", ""),
    "Neg": _unary(np.negative),
    "PopulationCount": _unary(lambda x: np.bitwise_count(x.astype(f"u{x.itemsize}"))),
    "Reciprocal": _unary(np.reciprocal),
    "Rint": _unary(np.rint),
    "Round": _unary(lambda x: x if x.dtype.kind in "iu" else np.rint(x)),
    "Rsqrt": plain(widened(lambda x: np.reciprocal(np.sqrt(x))), "y"),
    "Sign": _unary(np.sign),
    "Sin": _unary(np.sin),
    "Sinh": _unary(np.sinh),
    "Sqrt": _unary(np.sqrt),
    "Square": _unary(np.square),
    "Tan": _unary(np.tan),
    "Tanh": _unary(np.tanh),
    "Add": row(_add, "z", ""),
    "AddV2": row(_add, "z", ""),
    "AddN": plain(lambda *terms: functools.reduce(np.add, terms), "sum", "N T"),
    "Atan2": _binary(np.arctan2),
    "Div": _binary(_refusing_zero(_divide)),
    "DivNoNan": _binary(lambda x, y: _zero_where(y, x / y)),
    "FloorDiv": _binary(_refusing_zero(_floor_divide)),
    "FloorMod": _binary(_refusing_zero(np.mod)),
    "Maximum": _bounding(np.maximum, "low"),
    "Minimum": _bounding(np.minimum, "high"),
    "Mod": _binary(_refusing_zero(np.fmod)),
    "Mul": plain(along_rows(np.multiply), "z"),
    "MulNoNan": _binary(lambda x, y: _zero_where(y, x * y)),
    "NextAfter": plain(lambda x, y: np.nextafter(x, y)),
    "Pow": _binary(np.power),
    "RealDiv": _binary(_refusing_zero(_divide)),
    "SquaredDifference": plain(_squared_difference, "z"),
    "Sub": plain(along_rows(np.subtract), "z"),
    "TruncateDiv": _binary(_refusing_zero(_truncate_divide)),
    "TruncateMod": _binary(_refusing_zero(np.fmod)),
    "Xdivy": _binary(lambda x, y: _zero_where(x, x / y)),
    "Xlog1py": _binary(lambda x, y: _zero_where(x, x * np.log1p(y))),
    "Xlogy": _binary(lambda x, y: _zero_where(x, x * np.log(y))),
    "ApproximateEqual": row(_approximate_equal, "z"),
    "Equal": _equality(np.equal, False),
    "NotEqual": _equality(np.not_equal, True),
    "Greater": _binary(np.greater),
    "GreaterEqual": _binary(np.greater_equal),
    "Less": plain(_less, "z"),
    "LessEqual": _binary(np.less_equal),
    "LogicalAnd": _binary(operator.and_, ""),
    "LogicalOr": _binary(np.logical_or, ""),
    "BitwiseAnd": _binary(np.bitwise_and),
    "BitwiseOr": _binary(np.bitwise_or),
    "BitwiseXor": _binary(np.bitwise_xor),
    "LeftShift": _shift(np.left_shift),
    "RightShift": _shift(np.right_shift),
    "ClipByValue": plain(lambda x, low, high: np.maximum(np.minimum(x, high), low)),
    "Select": plain(_select),
    "SelectV2": plain(lambda condition, x, y: np.where(condition, x, y)),
    "Angle": plain(lambda x: np.angle(x), ignores="T Tout"),
    "Complex": plain(_complex, "out", "T Tout"),
    "ComplexAbs": plain(lambda x: np.abs(x), "y", "T Tout"),
    "Conj": _unary(np.conj, "output"),
    "Imag": plain(np.imag, ignores="T Tout"),
    "Real": plain(np.real, ignores="T Tout"),
    "ToBool": plain(lambda x: np.bool_(x.size if x.ndim else x.item())),
    "Bitcast": row(_bitcast),
    "Cast": row(_cast, "y", ""),
}
