"""The ops of quantization-aware training, which round floats to the values that a few bits can hold."""

import numpy as np

from savedmodel.ops.common import Value
from savedmodel.ops.op import Kernel, row


def _with_range(*, num_bits: int = 8, narrow_range: bool = False) -> Kernel:
    first, last = int(narrow_range), 2**num_bits - 1

    def run(x: Value, low: Value, high: Value) -> Value:
        if (low > high).any():
            raise ValueError(f"the range from {low} to {high} is empty")
        # The range is moved a little, so that zero is one of the values.
        step, per_unit = (high - low) / (last - first), (last - first) / (high - low)
        zero = np.floor((first - low / step).clip(first, last) + 0.5)
        low, high = (first - zero) * step, (last - zero) * step
        rounded = np.floor((x.clip(low, high) - low) * per_unit + 0.5) * step + low
        return np.where(step > 0, rounded, np.float32(0))

    return run


def _with_fixed_range(
    *, min: float = -6.0, max: float = 6.0, num_bits: int = 8, narrow_range: bool = False
) -> Kernel:
    quantize = _with_range(num_bits=num_bits, narrow_range=narrow_range)
    return lambda x: quantize(x, np.float32(min), np.float32(max))


OPS = {
    "FakeQuantWithMinMaxArgs": row(_with_fixed_range, "outputs", ""),
    "FakeQuantWithMinMaxVars": row(_with_range, "outputs", ""),
    "FakeQuantWithMinMaxVarsPerChannel": row(_with_range, "outputs", ""),
}
