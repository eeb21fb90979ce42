"""Special functions that NumPy lacks."""

import functools
import math

import numpy as np

from formats.dtypes import Array, DType
from savedmodel.ops.common import Value, widened
from savedmodel.ops.op import Kernel, plain

_BLOCK = 32_768  # elements; the many passes of a polynomial then stay in cache
_SHIFT = 3.0
_SERIES_BELOW = 0.5
_DIGAMMA_SERIES = np.array([0, 1 / 12, -1 / 120, 1 / 252, -1 / 240, 1 / 132, -691 / 32760])


@functools.cache
def _tail_fit(dtype: DType) -> tuple[Array, Value, Value]:
    """Coefficients, offset and scale with erfc(x) = exp(-x*x) * t * P(offset + scale*t), t = 1 / (x + 3).

    P is fitted to the C library's erfc, up to where the result underflows.
    """
    end, degree = (10.0, 8) if dtype.itemsize == 4 else (26.5, 22)
    nodes = np.interp(np.cos(np.linspace(0, np.pi, 400)), [-1, 1], [1 / (end + _SHIFT), 1 / _SHIFT])
    xs = (1 / nodes - _SHIFT).astype(np.float32).astype(np.float64)  # so that x*x is exact
    ys = np.array([math.erfc(x) * math.exp(x * x) * (x + _SHIFT) for x in xs])
    fit = np.polynomial.Chebyshev.fit(1 / (xs + _SHIFT), ys, degree, w=1 / ys)
    offset, scale = fit.mapparms()
    powers = fit.convert(domain=fit.domain, kind=np.polynomial.Polynomial).coef
    return powers.astype(dtype), dtype.type(offset), dtype.type(scale)


@functools.cache
def _series(dtype: DType) -> Array:
    """The Taylor coefficients of erf(x) / x in powers of x*x."""
    terms = range(6 if dtype.itemsize == 4 else 13)
    return np.array(
        [(-1) ** n * 2 / math.sqrt(math.pi) / math.factorial(n) / (2 * n + 1) for n in terms], dtype
    )


def _polynomial(coefficients: Array, x: Array) -> Value:
    total = x * coefficients[-1]
    for coefficient in coefficients[-2:0:-1]:
        total += coefficient
        total *= x
    total += coefficients[0]
    return total


def _tail(x: Array) -> Value:
    """erfc(|x|)."""
    coefficients, offset, scale = _tail_fit(x.dtype)
    t = np.abs(x)
    t += _SHIFT
    np.divide(1, t, out=t)
    scratch = t * scale
    scratch += offset
    result = _polynomial(coefficients, scratch)
    result *= t
    np.square(x, out=scratch)
    np.negative(scratch, out=scratch)
    result *= np.exp(scratch, out=scratch)
    return result


def _erfc(x: Array) -> Value:
    # 2 - tail below zero. Arithmetic is several times quicker than `where` on unpredictable signs.
    result = (x < 0).astype(x.dtype)
    result += result
    result -= _tail(x)
    return np.abs(result, out=result)


def _erf(x: Array) -> Value:
    near_zero = x * _polynomial(_series(x.dtype), x * x)  # where 1 - erfc would cancel
    return np.where(np.abs(x) < _SERIES_BELOW, near_zero, np.copysign(1 - _tail(x), x))


def _in_blocks(function: Kernel) -> Kernel:
    def run(x: Value) -> Value:
        flat = x.reshape(-1)
        result = np.empty_like(flat)
        for start in range(0, flat.size, _BLOCK):
            result[start : start + _BLOCK] = function(flat[start : start + _BLOCK])
        return result.reshape(x.shape)

    return widened(run)


def _log_gamma(x: float) -> float:
    try:
        return math.lgamma(x)
    except (ValueError, OverflowError):
        return math.inf


def _digamma(x: Value) -> Value:
    """The asymptotic series at x + 10, brought back by the recurrence, and reflected below zero."""
    x = x.astype(np.float64)
    y = np.where(x > 0, x, 1 - x)
    far = y + 10
    series = _polynomial(_DIGAMMA_SERIES, 1 / (far * far))
    result = np.log(far) - 0.5 / far - series - sum(1 / (y + step) for step in range(10))
    return np.select([x > 0, x % 1 != 0], [result, result - np.pi / np.tan(np.pi * (x % 1))], np.nan)


def _normal_quantiles(x: Value) -> Value:
    from statistics import NormalDist  # slow to import, and rarely needed

    quantile, ends = NormalDist().inv_cdf, {0: -math.inf, 1: math.inf}
    return np.array([quantile(p) if 0 < p < 1 else ends.get(p, math.nan) for p in x.tolist()])


def _inverse_erf(x: Value) -> Value:
    return _normal_quantiles((x.astype(np.float64) + 1) / 2) / math.sqrt(2)


def _scaled_bessel(x: Value) -> Value:
    """exp(-|x|) I0(x). Past where I0 overflows, its asymptotic series is exact enough."""
    x = np.abs(x.astype(np.float64))
    far = _polynomial(np.array([1, 1 / 8, 9 / 128, 75 / 1024]), 1 / x) / np.sqrt(2 * np.pi * x)
    return np.where(x < 700, np.i0(x) * np.exp(-x), far)


OPS = {
    "BesselI0": plain(_in_blocks(np.i0), "y"),
    "BesselI0e": plain(_in_blocks(_scaled_bessel), "y"),
    "Digamma": plain(_in_blocks(_digamma), "y"),
    "Erfinv": plain(_in_blocks(_inverse_erf), "y"),
    "Ndtri": plain(_in_blocks(_normal_quantiles), "y"),
    "Erf": plain(_in_blocks(_erf), "y"),
    "Erfc": plain(_in_blocks(_erfc), "y"),
    "Lgamma": plain(_in_blocks(lambda block: [_log_gamma(x) for x in block.tolist()]), "y"),
}
