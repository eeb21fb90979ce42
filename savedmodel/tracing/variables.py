"""Reads and assignments of variables in a method that is being traced."""

from typing import Any

import numpy as np

from formats import dtypes
from formats.errors import MismatchError
from formats.protos.tensors import encode_shape
from restore import VarHandle
from restore.interface import updates
from savedmodel.core.operand import is_weak
from savedmodel.core.tracer import refusal
from savedmodel.core.variable import Variable
from savedmodel.tracing import dims, graph
from savedmodel.tracing.tensor import Tensor, as_operand, as_tensor, carrier, emit, output_of
from savedmodel.values.specs import TensorSpec, shape_fits

_UPDATES: dict[str, Any] = {"AssignAddVariableOp": np.add, "AssignSubVariableOp": np.subtract}


def _access(op: str, variable: Variable, *values: Tensor) -> str:
    inside = graph.current()
    inputs = [inside.handle(variable.cell, variable), *(each.output for each in values)]
    return inside.add(op, inputs, {"dtype": variable.spec.dtype}, {variable.cell: bool(values)})


def read(variable: Variable) -> Tensor:
    name = _access("ReadVariableOp", variable)
    return output_of(f"{name}:value:0", variable.spec.dtype, dims.from_partial(variable.spec.shape))


def assign(variable: Variable, value: Any, op: str = "AssignVariableOp") -> None:
    """By the rules of an assignment outside a trace."""
    spec, update = variable.spec, _UPDATES.get(op)
    tensor = _converted(variable, value)
    if update is not None and tensor.known_dims == () != spec.shape:
        tensor = as_tensor(np.broadcast_to(tensor, read(variable).shape))
    if not dims.can_equal(tensor.known_dims, dims.from_partial(spec.shape)):
        raise refusal(f"{tensor.spec} cannot be assigned to variable {variable.name!r}, which is {spec}.")
    tensor = ensure_shape(tensor, spec)
    if update is None or (spec.dtype.kind in "if" and carrier(spec.dtype) == spec.dtype):
        _access(op, variable, tensor)
    else:
        _access("AssignVariableOp", variable, update(read(variable), tensor))


def _converted(variable: Variable, value: Any) -> Tensor:
    dtype, operand = variable.spec.dtype, as_operand(value)
    if not isinstance(operand, Tensor):
        try:
            return as_tensor(updates.checked_copy(VarHandle.anonymous(dtype, np.shape(operand)), value))
        except MismatchError:
            found = dtypes.dtype_name(np.asarray(operand).dtype)
    elif fits_dtype(operand, dtype, exactly=True):
        return as_tensor(operand, dtype)
    else:
        found = dtypes.dtype_name(operand.dtype)
    raise refusal(
        f"variable {variable.name!r} is {dtypes.dtype_name(dtype)}, which cannot safely hold this {found} "
        "value. Convert it first, with astype."
    )


def fits_dtype(tensor: Tensor, dtype: dtypes.DType, *, exactly: bool) -> bool:
    """Whether the cast loses nothing or, if not `exactly`, is one that a call makes of its arguments."""
    if exactly and not is_weak(tensor):
        return tensor.dtype == dtype or (dtype != dtypes.OBJECT and np.can_cast(tensor.dtype, dtype))
    try:
        TensorSpec(None, dtype).convert(np.zeros(0, tensor.dtype))
    except ValueError:
        return False
    return True


def ensure_shape(tensor: Tensor, spec: TensorSpec) -> Tensor:
    """What the trace cannot tell, each call checks."""
    known, wanted = tensor.known_dims, dims.from_partial(spec.shape)
    if wanted is None or (known is not None and shape_fits(tensor.spec.shape or (), spec.shape)):
        return tensor
    merged = wanted if known is None else tuple(map(dims.best_known, zip(known, wanted, strict=True)))
    return emit("EnsureShape", [tensor], tensor.dtype, merged, T=tensor.dtype, shape=encode_shape(spec.shape))
