"""Gradients, for signatures that explain a prediction, as saliency maps do.

Most gradients are ordinary ops. These have a kernel of their own, as do those in convolution.py.
"""

import numpy as np

from savedmodel.ops.activations import CHANNELS_FIRST, SELU_ALPHA, SELU_SCALE, per_channel
from savedmodel.ops.common import FLOAT32, Value, axis_of, choose, extremes, integers, widened
from savedmodel.ops.op import Kernel, Op, plain, row
from savedmodel.ops.windows import Geometry

# Each takes the incoming gradient, and then the activation's input or, for Elu and Selu, its output.
_OF_ACTIVATIONS = {
    "EluGrad": lambda dy, y: np.where(y < 0, dy * (y + 1), dy),
    "ReluGrad": lambda dy, x: dy * (x > 0),
    "Relu6Grad": lambda dy, x: dy * ((x > 0) & (x < 6)),
    "SeluGrad": lambda dy, y: dy * np.where(y < 0, y + SELU_SCALE * SELU_ALPHA, SELU_SCALE),
    "SoftplusGrad": lambda dy, x: dy / (np.exp(-x) + 1),
    "SoftsignGrad": lambda dy, x: dy / np.square(np.abs(x) + 1),
}
# Each gives a function's slope from its output.
_SLOPES = {
    "ReciprocalGrad": lambda y: -y * y,
    "RsqrtGrad": lambda y: -0.5 * y * y * y,
    "SigmoidGrad": lambda y: y * (1 - y),
    "SqrtGrad": lambda y: 0.5 / y,
    "TanhGrad": lambda y: 1 - y * y,
}


def _chained(slope: Kernel) -> Op:
    return plain(widened(lambda y, dy: dy * slope(y.conj())), "z")


def _leaky_relu(*, alpha: float = 0.2) -> Kernel:
    return widened(lambda dy, x: np.where(x > 0, dy, dy * float(np.float32(alpha))))


def _all_but_channels(x: Value, channels_first: bool) -> tuple[int, ...]:
    return (0, *range(2, x.ndim)) if channels_first else tuple(range(x.ndim - 1))


def _bias_add(*, data_format: bytes = b"NHWC") -> Kernel:
    channels_first = choose("data_format", data_format, CHANNELS_FIRST)
    return widened(lambda dy: dy.sum(_all_but_channels(dy, channels_first), dy.dtype))


def _batch_norm(*, epsilon: float = 1e-4, data_format: bytes = b"NHWC", is_training: bool = True) -> Kernel:
    channels_first = choose("data_format", data_format, CHANNELS_FIRST)

    def run(dy: Value, x: Value, scale: Value, mean: Value, variance: Value, _scratch: Value) -> Value:
        scale, mean, variance = (per_channel(each, x, channels_first) for each in (scale, mean, variance))
        axes, deviation = _all_but_channels(x, channels_first), np.sqrt(variance + epsilon)
        dy, normal = dy.astype(FLOAT32), (x.astype(FLOAT32) - mean) / deviation
        d_scale, d_offset = (each.sum(axes, keepdims=True) for each in (dy * normal, dy))
        if is_training:  # the mean and the variance depend on `x` too
            dy -= (d_offset + normal * d_scale) * scale.size / x.size
        unused = np.empty(0, FLOAT32)
        return (dy * scale / deviation).astype(x.dtype), d_scale.ravel(), d_offset.ravel(), unused, unused

    return run


def _check_pooled(dy: Value, windows: Value) -> None:
    if dy.shape[:3] != windows.shape[:3]:
        raise ValueError(f"a gradient of shape {dy.shape} does not fit {windows.shape[:3]} windows")


def _average_pool(
    *, ksize: tuple[int, ...], strides: tuple[int, ...], padding: bytes, data_format: bytes = b"NHWC"
) -> Kernel:
    geometry = Geometry(2, data_format, padding, strides)
    window = geometry.spatial("ksize", ksize)

    def run(dy: Value, sizes: list[int]) -> Value:
        shape = (len(dy), *(sizes[2:] if geometry.channels_first else sizes[1:3]), dy.shape[3])
        inside = geometry.patches(np.ones((*shape[:3], 1), dy.dtype), window)
        _check_pooled(dy, inside)
        share = dy / inside.sum((3, 4))
        return geometry.spread(shape, dy.dtype, window, lambda _: share)

    oriented = widened(geometry.oriented(run))
    return lambda sizes, dy: oriented(dy, integers(sizes))


def _max_pool(
    *,
    ksize: tuple[int, ...],
    strides: tuple[int, ...],
    padding: bytes,
    explicit_paddings: tuple[int, ...] = (),
    data_format: bytes = b"NHWC",
) -> Kernel:
    geometry = Geometry(2, data_format, padding, strides, (), explicit_paddings)
    window = geometry.spatial("ksize", ksize)

    def run(x: Value, dy: Value) -> Value:
        """The first maximum of each window gets all of its gradient."""
        dy = np.moveaxis(dy, 1, -1) if geometry.channels_first else dy
        values = geometry.patches(x, window, extremes(x.dtype)[0])
        _check_pooled(dy, values)
        first = np.stack([values[:, :, :, i, j] for i, j in np.ndindex(*window)], -1).argmax(-1)
        return geometry.spread(
            x.shape, x.dtype, window, lambda tap: np.where(first == tap[0] * window[1] + tap[1], dy, 0)
        )

    oriented = widened(geometry.oriented(run))
    return lambda x, _pooled, dy: oriented(x, dy)


def _concat_offsets(axis: Value, *shapes: Value) -> list[Value]:
    sizes, axis = np.stack(shapes), axis_of(axis, len(shapes[0]))
    offsets = np.zeros_like(sizes)
    offsets[1:, axis] = sizes[:-1, axis].cumsum()
    return list(offsets)


OPS = {
    **{name: plain(widened(kernel), "backprops") for name, kernel in _OF_ACTIVATIONS.items()},
    **{name: _chained(slope) for name, slope in _SLOPES.items()},
    "AvgPoolGrad": row(_average_pool),
    "BiasAddGrad": row(_bias_add),
    "ConcatOffset": row(lambda: _concat_offsets, lambda given: {"offset": given["N"]}, "N shape_type"),
    "FusedBatchNormGradV3": row(
        _batch_norm, "x_backprop scale_backprop offset_backprop reserve_space_4 reserve_space_5", "T U"
    ),
    "LeakyReluGrad": row(_leaky_relu, "backprops"),
    "MaxPoolGrad": row(_max_pool),
}
