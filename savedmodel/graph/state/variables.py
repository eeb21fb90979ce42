"""The ops of resource variables and of TF1's reference variables. None changes an array in place."""

import math
from typing import Any

import numpy as np

from formats.dtypes import Array, DType
from restore import VariableNotFoundError
from savedmodel import ops
from savedmodel.graph import kernels
from savedmodel.graph.body import Node
from savedmodel.graph.executor import Frame
from savedmodel.graph.resources import Resource
from savedmodel.graph.row_update import RowUpdate
from savedmodel.graph.state.stateful import StatefulOp, fixed
from savedmodel.ops.common import check_indices
from savedmodel.ops.op import Kernel

_ROW_OVERHEAD = 256  # keeping track of one changed row costs about as much as copying this many elements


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
        if type(value := frame.peek(handle)) is RowUpdate and not axis:
            return _rows_of(value, indices).reshape(indices.shape + value.shape[1:])
        return np.asarray(ops.gather(frame.read(handle), indices, axis, axis), dtype)

    return run


def _gather_nd(node: Node) -> Kernel:
    gather = widening(ops.OPS["GatherNd"].bind(), node.attr("dtype"))

    def run(frame: Frame, handle: Resource, indices: Array) -> Any:
        if type(value := frame.peek(handle)) is not RowUpdate or not indices.size:
            return gather(frame.read(handle), indices)
        rows, renumbered = _rows_of(value, indices[..., 0]), indices.copy()
        renumbered[..., 0] = np.arange(len(rows)).reshape(indices.shape[:-1])
        return gather(rows, renumbered)

    return run


def _rows_of(update: RowUpdate, rows: Array) -> Array:
    check_indices(rows, update.shape[0])
    return update.take(rows.ravel())


def _shape(node: Node) -> Kernel:
    dtype = node.attr("out_type", np.int32)
    return lambda frame, handle: np.array(frame.peek(handle).shape, dtype)


def _is_initialized(frame: Frame, handle: Resource) -> Any:
    try:
        frame.peek(handle)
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
    """A scatter into few rows leaves a `RowUpdate`, and any other a changed copy."""

    def run(frame: Frame, handle: Resource, indices: Array, updates: Any) -> None:
        value, where = frame.peek(handle), tuple(np.moveaxis(indices, -1, 0)) if nd else (indices,)
        for axis, along in enumerate(where):
            check_indices(along, value.shape[axis])
        if where and _are_few(where[0].size, value):
            update = value if type(value) is RowUpdate else RowUpdate(value)
            target, places = update.edit(where[0])
            _scatter(combine, target, (places, *where[1:]), updates)
            frame.write(handle, update)
        else:
            target = frame.read(handle).copy()
            _scatter(combine, target, where, updates)
            _store(frame, handle, target)

    return run


def _are_few(row_count: int, value: Array | RowUpdate) -> bool:
    cost = (row_count + 1) * (_ROW_OVERHEAD + 4 * math.prod(value.shape[1:]))
    return cost < math.prod(value.shape) and not value.dtype.hasobject


def _scatter(combine: np.ufunc | None, target: Array, where: tuple[Any, ...], updates: Any) -> None:
    """`target` must be contiguous."""
    if combine is np.divide and target.dtype.kind in "iu" and not updates.all():
        raise ValueError("an integer is divided by zero")
    if combine is None:
        target[where] = updates
    elif target.ndim > len(where) == 1:
        # `at` is many times quicker on a vector than on rows, so each element gets an index of its own.
        width = math.prod(target.shape[1:])
        elements = where[0].reshape(-1, 1).astype(np.intp) * width + np.arange(width)
        updates = np.broadcast_to(updates, where[0].shape + target.shape[1:])
        if updates.dtype == target.dtype:  # an unpickled array has a copy of its dtype, which slows `at`
            updates = updates.view(target.dtype)
        combine.at(target.reshape(-1), elements.reshape(-1), updates.reshape(-1))
    else:
        combine.at(target, where, updates)


def _assign_slice(node: Node) -> Kernel:
    update, _ = kernels.bind(node, ops.OPS["TensorStridedSliceUpdate"])
    return lambda frame, handle, *inputs: _store(
        frame, handle, np.asarray(update(frame.read(handle), *inputs))
    )


def _read_and_skip(frame: Frame, handle: Resource, _algorithm: Array, count: Array) -> Array:
    """The state of a `tf.random.Generator`: a counter of 128 bits, which moves on, and then a key."""
    state: Array = frame.read(handle)
    counter = (int.from_bytes(state[:2].tobytes(), "little") + 256 * int(count)) % 2**128
    moved = np.frombuffer(counter.to_bytes(16, "little"), state.dtype)
    _store(frame, handle, np.concatenate([moved, state[2:]]))
    return state


_UPDATES = {"Add": np.add, "Sub": np.subtract}
_SCATTERS = {
    "Update": None,
    **_UPDATES,
    "Mul": np.multiply,
    "Div": np.divide,
    "Min": np.minimum,
    "Max": np.maximum,
}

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
    "RngReadAndSkip": StatefulOp(fixed(_read_and_skip), writes=True, outputs=("value",)),
    "StridedSliceAssign": StatefulOp(_assign_slice, writes=True, returns_handle=True),
}
for _name, _combine in _UPDATES.items():
    _row = StatefulOp(fixed(_updating(_combine)), writes=True)
    VARIABLE_OPS |= {f"Assign{_name}VariableOp": _row, f"Assign{_name}": _row._replace(returns_handle=True)}
for _name, _combiner in _SCATTERS.items():
    for _form in ("Scatter", "ScatterNd"):
        _row = StatefulOp(fixed(_scattering(_combiner, nd=_form == "ScatterNd")), writes=True)
        VARIABLE_OPS |= {
            f"Resource{_form}{_name}": _row,
            f"{_form}{_name}": _row._replace(returns_handle=True),
        }
