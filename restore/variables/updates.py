"""New values for a variable: checking one that a user gives, and adding to one."""

import functools
from typing import Any

import numpy as np

from formats import dtypes
from formats.dtypes import OBJECT, Array, DType, dtype_name, is_floating, is_integer
from formats.errors import MismatchError
from restore.errors import no_value
from restore.runtime.combinators import derive
from restore.runtime.future import Future, TensorFuture
from restore.runtime.threads import uninterrupted
from restore.variables.cells import Cell, atomically
from restore.variables.handles import VarHandle
from restore.variables.swap import awaited_swaps


def checked_copy(handle: VarHandle, value: Any, *, allow_scalar: bool = False) -> Array:
    """`value` in the variable's dtype. An array must cast safely; Python numbers must fit."""
    array = dtypes.as_tensor(value)
    if array.shape != handle.shape and not (allow_scalar and array.ndim == 0):
        raise MismatchError(
            f"variable {handle.name!r} has shape {handle.shape}, but the value has {array.shape}."
        )
    is_literal = isinstance(value, int | float | complex | list | tuple) and not isinstance(value, np.generic)
    if (array.dtype == object) != (handle.dtype == object):
        is_safe = not array.size and is_literal
    else:
        is_safe = np.can_cast(array.dtype, handle.dtype) or (is_literal and _fits(array, handle.dtype))
    if not is_safe:
        raise MismatchError(
            f"variable {handle.name!r} is {dtype_name(handle.dtype)}, which cannot safely hold this "
            f"{dtype_name(array.dtype)} value. Convert it first, with restore.cast."
        )
    return array.astype(handle.dtype, order="C")


def _fits(array: Array, dtype: DType) -> bool:
    if not array.size:
        return True
    with np.errstate(all="ignore"):
        if is_integer(dtype):
            return array.dtype.kind in "biu" and array.astype(dtype).tolist() == array.tolist()
        is_same_kind = dtype.kind == "c" or (is_floating(dtype) and array.dtype.kind != "c")
        return is_same_kind and bool((np.isfinite(array.astype(dtype)) == np.isfinite(array)).all())


def assign_add(cell: Cell, handle: VarHandle, delta: Any) -> None:
    """Atomic, and never waits. It is applied after a pending restore, and fails with it."""
    if handle.dtype in (OBJECT, np.dtype(bool)):
        raise MismatchError(f"cannot add to {handle.name!r}, which is {dtype_name(handle.dtype)}.")
    delta = checked_copy(handle, delta, allow_scalar=True)
    before = cell.future
    total = (
        TensorFuture.ready(cell.name, _sum(delta, before.result()))
        if before and before.has_result()
        else None
    )

    def publish() -> None:
        if cell.future is None:
            raise no_value(handle.name)
        if awaited_swaps([cell]):  # it has no old value to add to, and the switch overwrites every write
            return
        future = total if total and cell.future is before else add_later(cell.future, delta)
        _publish_sum(cell, future, [*cell.writer.deltas.get(cell, ()), delta] if cell.writer else [])

    atomically(publish)


@uninterrupted
def _publish_sum(cell: Cell, future: Future[Any], deltas: list[Array]) -> None:
    cell.publish(future)
    if cell.writer:
        cell.writer.deltas[cell] = deltas


def add_later(before: Future[Any], delta: Array) -> Future[Any]:
    """A future of the sum. A worker does the arithmetic."""
    assert isinstance(before, TensorFuture)
    return derive(TensorFuture(before.name, before.spec), [before], functools.partial(_sum, delta))


def _sum(delta: Array, value: Array) -> Array:
    total = np.asarray(value + delta)
    total.setflags(write=False)
    return total
