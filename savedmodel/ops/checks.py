"""Ops that check a value, or pass it on."""

import numpy as np

from formats.errors import printable
from savedmodel.ops.common import Value
from savedmodel.ops.op import Kernel, plain, row
from savedmodel.ops.text.printing import summary
from savedmodel.values.specs import PartialShape, shape_fits


def _assert(*, summarize: int = 3) -> Kernel:
    def run(condition: Value, *data: Value) -> tuple[()]:
        if not condition:
            raise ValueError(" ".join(["assertion failed:", *(summary(each, summarize) for each in data)]))
        return ()

    return run


def _check_numerics(*, message: bytes) -> Kernel:
    def run(x: Value) -> Value:
        if not np.isfinite(x).all():
            found = "NaN" if np.isnan(x).any() else "infinite"
            raise ValueError(f"{printable(message.decode(errors='replace'))}: the tensor has {found} values")
        return x

    return run


def _ensure_shape(*, shape: PartialShape) -> Kernel:
    def run(x: Value) -> Value:
        if not shape_fits(x.shape, shape):
            raise ValueError(f"expected shape {shape}, found {x.shape}")
        return x

    return run


OPS = {
    "Assert": row(_assert, "", foldable=False),
    "CheckNumerics": row(_check_numerics, foldable=False),
    "CheckNumericsV2": row(_check_numerics, foldable=False),
    "DeepCopy": plain(lambda x: x, "y"),
    "GuaranteeConst": plain(lambda x: x),
    "EnsureShape": row(_ensure_shape, foldable=False),
    "Snapshot": plain(lambda x: x),
}
