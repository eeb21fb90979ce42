"""Optional values. Keras 2 saves a branch with them, to carry its intermediate results to a gradient."""

from dataclasses import dataclass

import numpy as np

from savedmodel.ops.common import Value
from savedmodel.ops.op import plain, row


@dataclass(frozen=True, eq=False)
class _Optional:
    tensors: tuple[Value, ...] | None


def _get_value(optional: _Optional) -> Value:
    if optional.tensors is None:
        raise ValueError("the optional has no value")
    return optional.tensors


OPS = {
    "OptionalFromValue": plain(lambda *tensors: _Optional(tensors), "optional", "Toutput_types"),
    "OptionalGetValue": row(
        lambda: _get_value,
        lambda given: {"components": len(given["output_types"])},
        "output_types output_shapes",
    ),
    "OptionalHasValue": plain(lambda optional: np.bool_(optional.tensors is not None), "has_value", ""),
    "OptionalNone": plain(lambda: _Optional(None), "optional", ""),
}
