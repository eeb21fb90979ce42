"""Random ops. Dropout has one even where it drops nothing, or in a branch that serving never takes."""

import numpy as np

from formats.dtypes import DType, float_limits
from savedmodel.ops.common import INT64, Value, integers
from savedmodel.ops.op import Kernel, Op, row
from savedmodel.ops.seeded_sampling import choose_classes

# Each call makes a generator of its own, so that neither threads nor forked workers share one.


def _uniform(*, dtype: DType) -> Kernel:
    steps = 2 ** int(float_limits(dtype).nmant)  # each is exact in `dtype`, so none rounds up to 1

    def run(shape: Value) -> Value:
        return (np.random.default_rng().integers(steps, size=integers(shape)) / steps).astype(dtype)

    return run


def _normal(*, dtype: DType) -> Kernel:
    return lambda shape: np.random.default_rng().standard_normal(integers(shape)).astype(dtype)


def _truncated_normal(*, dtype: DType) -> Kernel:
    def run(shape: Value) -> Value:
        random = np.random.default_rng()
        x = random.standard_normal(integers(shape))
        while (far := np.abs(x) >= 2).any():
            x[far] = random.standard_normal(np.count_nonzero(far))
        return x.astype(dtype)

    return run


def _integers(shape: Value, low: Value, high: Value) -> Value:
    return np.random.default_rng().integers(low, high, integers(shape), low.dtype)


def _shuffle(x: Value) -> Value:
    return np.random.default_rng().permutation(x) if x.ndim else x


def _multinomial(*, output_dtype: DType = INT64) -> Kernel:
    return lambda logits, count: choose_classes(
        logits, np.random.default_rng().random((len(logits), int(count))), output_dtype
    )


def _random(bind: Kernel, ignores: str = "") -> Op:
    return row(bind, ignores=f"T seed seed2 {ignores}", foldable=False)


OPS = {
    "Multinomial": _random(_multinomial),
    "RandomShuffle": _random(lambda: _shuffle),
    "RandomStandardNormal": _random(_normal),
    "RandomUniform": _random(_uniform),
    "RandomUniformInt": _random(lambda: _integers, "Tout"),
    "TruncatedNormal": _random(_truncated_normal),
}
