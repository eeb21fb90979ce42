"""Expressions that must give what NumPy gives, and a module that traces them.

`x` and `y` have the shape (4, 3), of which a trace knows only the 3. `y` has no zero, and `i` holds indices.
"""

import numpy as np

import savedmodel
from formats.dtypes import as_dtype, register_extra_dtypes
from savedmodel import TensorSpec
from tests.savedmodel.ops.harness import sample

register_extra_dtypes()  # so that NumPy knows the name "bfloat16"

_ARITHMETIC = """
x + y; x - y; x * y; x / y; x // y; x % y; -x; +x; abs(x); x ** 2; 2 - x; x * 2.5; 3 // y; x + True; x < y
x <= 1; x > y[0]; x >= 0.5; x == y; x != 1; x < 1000; x * np.float32(2); np.arange(3) * x; x + [1, 2, 3]
x * x.shape[0]; x / x.shape[0]; x / np.sqrt(x.shape[0]); x * (1 / x.size); x.shape[0] // 2 + 1
x < 100 * x.shape[0]; np.maximum(x, y); np.minimum(x, 1); np.fmax(x, y); np.fmin(x, y); np.fmod(x, y)
np.divmod(x, y)[1]; np.sign(x); np.square(x); np.reciprocal(y); np.float_power(y, 2); np.floor(x)
np.ceil(x); np.trunc(x); np.rint(x); np.fabs(x); np.exp(x); np.exp2(x); np.expm1(x); np.log(y); np.log2(y)
np.log10(y); np.log1p(y); np.sqrt(y); np.cbrt(x); np.sin(x); np.cos(x); np.tan(x); np.sinh(x); np.cosh(x)
np.tanh(x); np.arcsin(x / 4); np.arccos(x / 4); np.arctan(x); np.arcsinh(x); np.arccosh(y)
np.arctanh(x / 4); np.arctan2(x, y); np.hypot(x, y[0]); np.logaddexp(x, y); np.deg2rad(x); np.rad2deg(x)
np.signbit(x); np.copysign(y, x); np.heaviside(x, y); np.conj(x); x.real; x.imag; np.isnan(x); np.isinf(x)
np.isfinite(x); np.nan_to_num(np.log(x)); np.isclose(x, y); np.add(x, y, dtype='float64')
np.logical_and(x, y); np.logical_or(x, 0); np.logical_xor(x, y); np.logical_not(x)
(x > 0) & ~(y > 2) | (x == y); x & y; x | y; x ^ y; ~x; x << y; x >> y; x << 70; x >> 70; np.round(x)
x.round(1); np.round(x, -1); np.where(x > 0, x, y); np.where(x, 1, 2.5); np.where(x > 0, x, 0)
np.clip(x, 1, 2); x.clip(max=1.5); x.clip(-999, 999); x.astype('float16'); y.astype('int8')
x.astype(bool); x.astype('bfloat16'); x.astype('complex64')
"""

_REDUCTIONS = """
np.average(x); np.average(x, 1, y); np.average(x, 0, y[:, 0]); np.average(x, -1, y[0], keepdims=True)
x.sum(); x.sum(0); np.sum(x, (0, -1), keepdims=True); x.sum(dtype='float64'); y.prod(1); x.mean()
x.mean(0); x.max(); np.min(x, 1, keepdims=True); x[:0].max(initial=1); x.all(1); x.any(); x.argmax()
x.argmin(0); np.ptp(x, 0); x.argmax(1, keepdims=True); x.cumsum(); x.cumsum(-1); y.cumprod(0); x.var()
x.std(0, ddof=1); np.count_nonzero(x, 1); np.add.reduce(x); np.maximum.reduce(x, 1); np.linalg.norm(x)
np.linalg.norm(x, 1, 1); np.linalg.norm(x, np.inf, 0, True); np.sort(x); np.sort(x, 0)
np.argsort(x, None, kind='stable'); np.argsort(x, 0, kind='stable'); x @ y.T; x @ y[0]; x[:, 0] @ y
x[0] @ y[0]; x[:, None] @ y.T; x[0] @ y[:, :, None]; np.ones((2, 4), 'int8') @ x; x.dot(y.T)
np.dot(x, y[:, :, None]); np.inner(x, y); np.outer(x, y[0]); np.vdot(x, y); np.vecdot(x, y)
np.dot(x, y[0, 0])
np.tensordot(x, y); np.tensordot(x, y, (0, 0)); np.einsum('ab,cb', x, y); np.einsum('ab->b', x)
np.einsum('aa', x[:3]); np.einsum('ab,cb,cd->da', x, y, y); np.einsum('...a,...a->...', x[:, None], y)
np.einsum('ab,ab->a', x, y[:, :1]); np.nansum(np.sqrt(x.astype('float32')), 0); np.nansum(x)
np.nanmean(np.sqrt(x.astype('float32'))); np.nanmean(x, 1); np.median(x); np.median(x, 0); np.allclose(x, y)
np.median(np.sqrt(x.astype('float32')), -1, keepdims=True); np.add.accumulate(x); np.subtract.outer(x, y[0])
np.multiply.accumulate(y, 1); np.linalg.multi_dot([x, y.T, y]); round(x[0, 0] / 1, 1)
np.median(x[None], (2, 0), keepdims=True); x[:0].min(0, initial=1); x[:0].max(initial=0)
"""

_SHAPES = """
x.T; x.mT; x.reshape(-1); x.reshape(x.shape[0], -1, 1); np.reshape(x, (2, 6)); x.flatten(); x.copy()
x.swapaxes(0, 1); x[None].transpose(2, 0, 1); np.moveaxis(x[None], 0, -1); np.expand_dims(x, (0, 2))
x[:, :1].squeeze(1); x[0, :1].squeeze(); np.atleast_2d(x[0, 0]); np.broadcast_to(x[0], (y.shape[0], 2, 3))
np.broadcast_arrays(x[:, :1], y[0])[1]; np.concatenate([x, y]); np.concatenate([x, y[:, :1] * 0.5], 1)
np.concatenate([x, y], None); np.stack([x, y], -1); np.vstack([x, y[0]]); np.hstack([x, y])
np.column_stack([x, y[:, 0]]); np.append(x, 1); np.split(x, 2)[1]; np.split(x, [1], 1)[1]; np.flip(x)
np.flip(x, 1); np.roll(x, 1, 0); np.roll(x, -5); np.diff(x, axis=0); np.tile(x, (2, 1, 2))
np.repeat(x, 2, 0); x.repeat(2); np.pad(x, ((1, 0), (0, 2)), constant_values=1); np.zeros_like(x)
np.ones_like(x, 'int8'); np.full_like(x, 2, shape=(x.shape[0], 1)); np.zeros((1, 2), like=x)
np.full(x.shape, 1.5, like=x); np.ones(x.shape[0], 'int32', like=x); np.arange(x.shape[0], like=x)
np.arange(x.shape[0], 1, -2, like=x); np.arange(9, x.shape[0], like=x); np.tril(x); np.triu(x, 1)
x.diagonal(-1); x.trace(); x[1]; x[-1, -2]; x[1:]; x[::-1, 1::2]; x[..., None, 0]; x[None, :, None]
x[: x.shape[0] - 1]; x[i[0] :, : i[1]]; x[9:]; x[...]; x[i]; x[:, i]; x[i[1]]; x[i, i]; x[i, 0]
x[i[:, None], i]; x[[0, -1]]; x[[]]; x[i, None, 1:]; x[i.astype('uint8') % 3]; x[None][:, i, i]
x[:, None][i, :, i]; x[:, None][1, :, i]; x[None][:, i, ..., i]; x[x > 0]; x[x[:, 0] > 0]
x[:, [True, False, True]]; np.take(x, i); x.take(i, 1); np.take(x, 5 * i, 0, mode='wrap')
np.take(x, 5 * i, mode='clip'); np.nonzero(x)[1]; np.where(x)[0]; np.take_along_axis(x, i[None], 0)
savedmodel.constant(np.arange(5.0))[i]; x + [x[0, 0], y[0, 0], y[0, 1]]; np.isin(x, [1, 2])
np.isin(i, x, invert=True); np.select([x > 1, x > 0], [x, 2.5]); np.diag(x); np.diag(x[:, 0], 1)
np.diag(x[0], -2); np.array_split(x, 3)[1]; np.array_split(x, 2, 1)[0]; np.array_split(x, [1])[1]
np.argwhere(x); np.flatnonzero(x); np.fliplr(x); np.flipud(x); np.unstack(x, axis=1)[2]; round(i[0] / 3)
np.roll(x, (1, 2), (0, 1)); np.roll(x, (1, 1, 2), 1); np.roll(x, 1, (0, 1)); np.roll(x, (1, 2))
x.astype(np.result_type(x, x.shape[0]))
"""

GROUPS = {
    name: [each.strip() for each in text.strip().replace("\n", ";").split(";")]
    for name, text in {"arithmetic": _ARITHMETIC, "reductions": _REDUCTIONS, "shapes": _SHAPES}.items()
}
DTYPES = (
    "float32",
    "float64",
    "float16",
    "bfloat16",
    "int8",
    "int32",
    "int64",
    "uint8",
    "uint32",
    "uint64",
    "bool",
)


def arguments(dtype):
    x, y = sample(4, 3, dtype=dtype), sample(4, 3, dtype=dtype, low=1)
    return x, y | True if y.dtype == bool else y, np.int32([2, -1, 0])


def evaluate(expression, x, y, i):
    return eval(expression, {"np": np, "savedmodel": savedmodel, "x": x, "y": y, "i": i})


def numpy_results(expressions, dtype):
    """The results of those expressions that NumPy allows for this dtype."""
    results = {}
    for expression in expressions:
        try:
            with np.errstate(all="ignore"):
                results[expression] = np.asarray(evaluate(expression, *arguments(dtype)))
        except (TypeError, OverflowError):
            continue
    return results


def module_of(function, *specs):
    """A module whose method `run` is `function`."""

    class Holder(savedmodel.Module):
        @savedmodel.export(list(specs))
        def run(self, values):
            return function(*values)

    return Holder()


def module_for(expressions, dtype):
    matrix = TensorSpec([None, 3], as_dtype(dtype))
    specs = matrix, matrix, TensorSpec([None], "int32")
    return module_of(lambda *values: [evaluate(each, *values) for each in expressions], *specs)
