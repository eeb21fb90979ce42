"""The arguments of a call from one traced method to another function, checked as those from outside are."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from savedmodel.core.calling import Misfit, Parameters, pair_arguments
from savedmodel.core.operand import Operand
from savedmodel.core.tracer import refusal
from savedmodel.tracing import dims
from savedmodel.tracing.tensor import Tensor, as_operand, as_tensor
from savedmodel.tracing.variables import ensure_shape, fits_dtype
from savedmodel.values import nest
from savedmodel.values.specs import TensorSpec


def bind_arguments(
    name: str,
    parameters: Parameters,
    positional: Sequence[Any],
    keywords: Mapping[str, Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> list[Any]:
    """The argument for each of the positional specs, and then for each of the keywords'."""
    try:
        paired = pair_arguments(positional, keywords, parameters, args, kwargs)
    except Misfit as misfit:
        raise refusal(f"function {name!r}: {misfit}.") from None
    return [_passed(name, spec, value, (label,)) for label, spec, value in paired]


def _passed(name: str, spec: Any, value: Any, path: nest.IndexPath) -> Any:
    where = f"function {name!r}: input {path}"
    if type(spec) is TensorSpec:
        return _tensor(where, spec, value)
    wanted = nest.children(spec)
    if not wanted:  # a Python value that a loaded function was traced for
        if isinstance(value, Operand | np.ndarray) or value != spec:
            raise refusal(f"{where}: expected {spec!r}, got {value!r}.")
        return spec
    if [label for label, _ in nest.children(value) or ()] != [label for label, _ in wanted]:
        raise refusal(f"{where}: expected the structure {spec}, got {value}.")
    items = [_passed(name, part, value[label], (*path, label)) for label, part in wanted]
    return nest.pack(spec, nest.flatten(items).values())


def _tensor(where: str, spec: TensorSpec, value: Any) -> Tensor:
    tensor = as_operand(value)
    if not isinstance(tensor, Tensor):
        try:
            return as_tensor(spec.convert(value))
        except ValueError as error:
            raise refusal(f"{where}: {error}.") from None
    fits_shape = dims.can_equal(tensor.known_dims, dims.from_partial(spec.shape))
    if not (fits_shape and fits_dtype(tensor, spec.dtype, exactly=False)):
        raise refusal(f"{where}: expected {spec}, got {tensor.spec}.")
    return ensure_shape(as_tensor(tensor, spec.dtype), spec)
