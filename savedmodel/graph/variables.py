"""The ops of resource variables and of TF1's reference variables. An update makes a new array."""

from typing import Any

import numpy as np

from formats.dtypes import Array, DType
from restore import VariableNotFoundError
from savedmodel import ops
from savedmodel.graph import kernels
from savedmodel.graph.body import Node
from savedmodel.graph.executor import Frame
from savedmodel.graph.resources import Resource
from savedmodel.graph.stateful import StatefulOp, fixed
from savedmodel.ops.op import Kernel


def widener(dtype: DType) -> Kernel:
    """Casts a variable's value to the dtype that the graph declares, if it is held narrower."""
    return lambda value: value if value.dtype == dtype else value.astype(dtype)


def widening(kernel: Kernel, dtype: DType) -> Kernel:
    """For a kernel that only selects from a variable, so that it widens no more than it selected."""

    def run(*inputs: Any) -> Any:
        return np.asarray(kernel(*inputs), dtype)

    return run


def _gather(node: Node) -> Kernel:
    dtype, batch_dims = node.attr("dtype"), node.attr("batch_dims", 0)

    def run(frame: Frame, handle: Resource, indices: Array) -> Any:
        axis = batch_dims + indices.ndim if batch_dims < 0 else batch_dims
        return np.asarray(ops.gather(frame.read(handle), indices, axis, axis), dtype)

    return run


def _gather_nd(node: Node) -> Kernel:
    gather = widening(ops.OPS["GatherNd"].bind(), node.attr("dtype"))
    return lambda frame, handle, indices: gather(frame.read(handle), indices)


def _shape(node: Node) -> Kernel:
    dtype = node.attr("out_type", np.int32)
    return lambda frame, handle: np.array(frame.read(handle).shape, dtype)


def _is_initialized(frame: Frame, handle: Resource) -> Any:
    try:
        frame.read(handle)
    except (VariableNotFoundError, ValueError):
        return np.False_
    return np.True_


def _store(frame: Frame, handle: Resource, value: Array) -> None:
    value.flags.writeable = False  # so that a result which is a view of it gets copied
    frame.write(handle, value)


def _assign(frame: Frame, handle: Resource, value: Array) -> None:
    _store(frame, handle, np.array(value, order="C"))  # a copy, since it may be the caller's


def _updating(combine: np.ufunc) -> Kernel:
    def run(frame: Frame, handle: Resource, delta: Array) -> None:
        value = frame.read(handle)
        if value.shape != delta.shape:
            raise ValueError(f"{handle} has shape {value.shape}, but its update has shape {delta.shape}")
        _store(frame, handle, np.asarray(combine(value, delta)))

    return run


def _scattering(combine: np.ufunc | None, *, nd: bool = False) -> Kernel:
    def run(frame: Frame, handle: Resource, indices: Array, updates: Any) -> None:
        value = frame.read(handle).copy()
        if indices.size and indices.min() < 0:
            raise IndexError(f"index {indices.min()} is negative")
        where: Any = tuple(np.moveaxis(indices, -1, 0)) if nd else indices
        if combine is None:
            value[where] = updates
        else:
            combine.at(value, where, updates)
        _store(frame, handle, value)

    return run


def _assign_slice(node: Node) -> Kernel:
    update, _ = kernels.bind(node, ops.OPS["TensorStridedSliceUpdate"])
    return lambda frame, handle, *inputs: _store(
        frame, handle, np.asarray(update(frame.read(handle), *inputs))
    )


_UPDATES = {"Add": np.add, "Sub": np.subtract}
_SCATTERS = {"Update": None, **_UPDATES, "Mul": np.multiply, "Min": np.minimum, "Max": np.maximum}

VARIABLE_OPS = {
    "ReadVariableOp": StatefulOp(fixed(Frame.read)),
    "ResourceGather": StatefulOp(_gather),
    "ResourceGatherNd": StatefulOp(_gather_nd),
    "VariableShape": StatefulOp(_shape),
    "VarIsInitializedOp": StatefulOp(fixed(_is_initialized)),
    "IsVariableInitialized": StatefulOp(fixed(_is_initialized)),
    "AssignVariableOp": StatefulOp(fixed(_assign), reads=False, writes=True),
    "Assign": StatefulOp(fixed(_assign), reads=False, writes=True, returns_handle=True),
    "ResourceStridedSliceAssign": StatefulOp(_assign_slice, writes=True),
    "StridedSliceAssign": StatefulOp(_assign_slice, writes=True, returns_handle=True),
}
for _name, _combine in _UPDATES.items():
    _row = StatefulOp(fixed(_updating(_combine)), writes=True)
    VARIABLE_OPS |= {f"Assign{_name}VariableOp": _row, f"Assign{_name}": _row._replace(returns_handle=True)}
for _name, _scatter in _SCATTERS.items():
    for _form in ("Scatter", "ScatterNd"):
        _row = StatefulOp(fixed(_scattering(_scatter, nd=_form == "ScatterNd")), writes=True)
        VARIABLE_OPS |= {
            f"Resource{_form}{_name}": _row,
            f"{_form}{_name}": _row._replace(returns_handle=True),
        }
