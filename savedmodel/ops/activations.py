"""Activations, softmaxes, bias and normalization."""

import numpy as np

from savedmodel.ops.common import FLOAT32, LARGE, Value, along_rows, check_indices, choose, clipped, widened
from savedmodel.ops.op import Kernel, plain, row
from savedmodel.ops.reductions import total

SELU_SCALE, SELU_ALPHA = 1.0507009873554805, 1.6732632423543772
CHANNELS_FIRST = {b"NHWC": False, b"NCHW": True, b"NDHWC": False, b"NCDHW": True}
_SAFE_EXPONENT = 40  # a softmax of logits within this of zero can neither overflow nor underflow

_add, _subtract, _multiply = map(along_rows, (np.add, np.subtract, np.multiply))


def _relu(x: Value) -> Value:
    zero = x.dtype.type(0)
    return np.maximum(x, zero) if x.size < LARGE else clipped(x, zero)


def _sigmoid(x: Value) -> Value:
    return np.reciprocal(np.exp(-x) + 1)


def _elu(x: Value, alpha: float = 1.0) -> Value:
    return np.maximum(x, 0) + alpha * np.expm1(np.minimum(x, 0))


def _leaky_relu(*, alpha: float = 0.2) -> Kernel:
    alpha = float(np.float32(alpha))  # as a graph stores it
    if 0 < alpha <= 1:
        return widened(lambda x: np.maximum(x, x * alpha))
    return widened(lambda x: np.where(x > 0, x, x * alpha))


def _shifted(logits: Value) -> Value:
    if logits.ndim == 0:
        raise ValueError("logits must have at least one dimension")
    return logits - np.maximum.reduce(logits, -1, keepdims=True, initial=-np.inf)


def _softmax(logits: Value) -> Value:
    # Two passes over the whole tensor cost far less than the maximum of each short row.
    if logits.size >= LARGE and logits.min() > -_SAFE_EXPONENT and logits.max() < _SAFE_EXPONENT:
        result = np.exp(logits)
    else:
        result = _shifted(logits)
        np.exp(result, out=result)
    result /= total(result, (-1,), True)
    return result


def _log_softmax(logits: Value) -> Value:
    result = _shifted(logits)
    result -= np.log(total(np.exp(result), (-1,), True))
    return result


def _cross_entropy(logits: Value, labels: Value) -> tuple[Value, Value]:
    logs = widened(_log_softmax)(logits)
    return -total(labels * logs, (-1,), False), np.exp(logs) - labels


def _sparse_cross_entropy(logits: Value, labels: Value) -> tuple[Value, Value]:
    if logits.ndim != 2 or labels.shape != logits.shape[:1]:
        raise ValueError(f"labels of shape {labels.shape} do not fit logits of shape {logits.shape}")
    check_indices(labels, logits.shape[1], "label")
    logs, is_label = widened(_log_softmax)(logits), labels[:, None] == np.arange(logits.shape[1])
    return -logs[is_label], np.exp(logs) - is_label.astype(logs.dtype)


def per_channel(vector: Value, x: Value, channels_first: bool) -> Value:
    """`vector`, shaped to broadcast along the channels of `x`."""
    if x.ndim < 2 or vector.shape != (x.shape[1 if channels_first else -1],):
        raise ValueError(f"shape {vector.shape} is not one value for each channel of shape {x.shape}")
    return vector.reshape((-1,) + (1,) * (x.ndim - 2)) if channels_first else vector


def _bias_add(*, data_format: bytes = b"NHWC") -> Kernel:
    channels_first = choose("data_format", data_format, CHANNELS_FIRST)
    return lambda x, bias: _add(x, per_channel(bias, x, channels_first))


def _batch_norm(outputs: int) -> Kernel:
    def bind(
        *,
        epsilon: float = 1e-4,
        exponential_avg_factor: float = 1.0,
        data_format: bytes = b"NHWC",
        is_training: bool = True,
    ) -> Kernel:
        channels_first = choose("data_format", data_format, CHANNELS_FIRST)

        def blend(old: Value, new: Value) -> Value:
            return new if exponential_avg_factor == 1 else old + exponential_avg_factor * (new - old)

        def run(x: Value, scale: Value, offset: Value, mean: Value, variance: Value) -> Value:
            wide, running = x.astype(scale.dtype, copy=False), (mean, variance)
            if is_training:
                axes = (0, *range(2, x.ndim)) if channels_first else tuple(range(x.ndim - 1))
                mean = wide.mean(axes, np.float64).astype(scale.dtype)
                variance = wide.var(axes, np.float64).astype(scale.dtype)
                count = x.size // max(scale.size, 1)
                running = blend(running[0], mean), blend(running[1], variance * (count / max(count - 1, 1)))
            result = _subtract(wide, per_channel(mean, x, channels_first))
            result = _multiply(result, per_channel(scale / np.sqrt(variance + epsilon), x, channels_first))
            result = _add(result, per_channel(offset, x, channels_first))
            return (result.astype(x.dtype, copy=False), *running, mean, variance, FLOAT32.type(0))[:outputs]

        return run

    return bind


def _local_response_norm(
    *, depth_radius: int = 5, bias: float = 1.0, alpha: float = 1.0, beta: float = 0.5
) -> Kernel:
    def run(x: Value) -> Value:
        squares = x * x
        nearby = squares.copy()
        for distance in range(1, min(depth_radius + 1, x.shape[-1])):
            nearby[..., distance:] += squares[..., :-distance]
            nearby[..., :-distance] += squares[..., distance:]
        return x * (bias + alpha * nearby) ** -beta

    return widened(run)


_NORM_OUTPUTS = "y batch_mean batch_variance reserve_space_1 reserve_space_2"

OPS = {
    "Elu": plain(widened(_elu), "activations"),
    "LeakyRelu": row(_leaky_relu, "activations"),
    "Relu": plain(_relu, "activations"),
    "Relu6": plain(widened(lambda x: x.clip(x.dtype.type(0), x.dtype.type(6))), "activations"),
    "Selu": plain(widened(lambda x: SELU_SCALE * _elu(x, SELU_ALPHA)), "activations"),
    "Sigmoid": plain(widened(_sigmoid), "y"),
    "Softplus": plain(widened(lambda x: np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))), "activations"),
    "Softsign": plain(widened(lambda x: x / (np.abs(x) + 1)), "activations"),
    "Softmax": plain(widened(_softmax), "softmax"),
    "LogSoftmax": plain(widened(_log_softmax), "logsoftmax"),
    "SoftmaxCrossEntropyWithLogits": plain(_cross_entropy, "loss backprop"),
    "SparseSoftmaxCrossEntropyWithLogits": plain(_sparse_cross_entropy, "loss backprop", "T Tlabels"),
    "BiasAdd": row(_bias_add),
    "BiasAddV1": plain(_bias_add()),
    "FusedBatchNorm": row(_batch_norm(5), _NORM_OUTPUTS),
    "FusedBatchNormV2": row(_batch_norm(5), _NORM_OUTPUTS, "T U"),
    "FusedBatchNormV3": row(_batch_norm(6), f"{_NORM_OUTPUTS} reserve_space_3", "T U"),
    "L2Loss": plain(widened(lambda x: np.sum(x * x) / 2)),
    "LRN": row(_local_response_norm),
}
