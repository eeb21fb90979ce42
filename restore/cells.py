"""A variable's storage, and the ways to read and change several in one step.

A cell holds a future of a read-only array. Every change replaces that future, so a snapshot costs nothing.
"""

import os
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from formats.dtypes import OBJECT, Array, dtype_name
from formats.errors import MismatchError
from restore.errors import VariableNotFoundError
from restore.futures import Failure, Interest, TensorFuture
from restore.handles import VarHandle
from restore.pool import LOCK
from restore.updates import add_later, checked_copy

if TYPE_CHECKING:
    from restore.swap import Swap

turns_changed = threading.Condition(LOCK)
_open_transactions: set["Transaction"] = set()


class Cell:
    """Its fields change only under `LOCK`."""

    def __init__(self, handle: VarHandle) -> None:
        self.handle = handle
        self.future: TensorFuture | None = None
        self.swap: Swap | None = None  # the pending one
        self.turn: Transaction | None = None  # the writer that holds it
        self.is_declared = False  # a module holds it, so its registry must keep it

    @property
    def has_value(self) -> bool:
        """True also while a restore is pending, and False after one has failed."""
        return self.future is not None and not isinstance(self.future.peek(), Failure)

    def read(self) -> TensorFuture:
        with LOCK:  # so that no read falls in the middle of a switch or a commit
            future = self.future
        if future is None:
            raise VariableNotFoundError(f"variable {self.handle.name!r} has no value. Restore or assign it.")
        return future

    def replace(self, future: TensorFuture | None) -> None:
        """This comes after the write of a transaction that is under way, and so wins over it."""
        with LOCK:
            self.future = future
            if self.turn:
                self.turn.overtaken.add(self)

    def assign(self, value: Any) -> None:
        """Store a copy of `value`, which must have the same shape and cast safely."""
        self.replace(TensorFuture.ready(self.handle.name, checked_copy(self.handle, value)))

    def assign_add(self, delta: Any) -> None:
        """Atomic, and never waits. It is applied after a pending restore, and fails with it."""
        if self.handle.dtype in (OBJECT, np.dtype(bool)):
            raise MismatchError(
                f"cannot add to {self.handle.name!r}, which is {dtype_name(self.handle.dtype)}."
            )
        delta = checked_copy(self.handle, delta, allow_scalar=True)
        before = self.read()
        value = before.peek()
        total = np.asarray(value + delta) if isinstance(value, np.ndarray) else None
        with LOCK:
            if total is not None and self.future is before:
                self.future = TensorFuture.ready(self.handle.name, total)
            else:
                self.future = add_later(self.read(), delta)
            if self.turn:
                self.turn.deltas.setdefault(self, []).append(delta)

    def __reduce__(self) -> tuple[Any, ...]:
        """Only its value, which this waits for: a future may hold a whole restore."""
        future = self.future
        return _unpickled, (self.handle, None if future is None else future.result())

    def __repr__(self) -> str:
        return f"<Cell {self.handle!r}>"


def _unpickled(handle: VarHandle, value: Array | None) -> Cell:
    cell = Cell(handle)
    cell.replace(None if value is None else TensorFuture.ready(handle.name, value))
    return cell


def snapshot(cells: Sequence[Cell]) -> list[TensorFuture]:
    """Their futures at one instant, never from both sides of a swap."""
    with LOCK:
        if swaps := _awaited_swaps(cells):
            return [cell.swap.futures[cell] if cell.swap in swaps else cell.read() for cell in cells]
        return [cell.read() for cell in cells]


def _awaited_swaps(cells: Iterable[Cell]) -> set["Swap"]:
    """The swaps from which one of these cells is to get its first value."""
    return {cell.swap for cell in cells if cell.swap and cell.swap.is_first_value_of(cell)}


class Transaction:
    """A snapshot of `reads`, and the sole right among transactions and swaps to change `writes`.

    Entering waits for its turn, at most `timeout` seconds. Leaving without `commit` changes nothing.
    """

    def __init__(self, reads: Sequence[Cell], writes: Sequence[Cell], timeout: float | None = None) -> None:
        self._reads, self._writes, self._timeout = reads, writes, timeout
        self.futures: dict[Cell, TensorFuture] = {}
        # What `assign` and `assign_add`, which never wait for a turn, did meanwhile.
        self.overtaken: set[Cell] = set()
        self.deltas: dict[Cell, list[Array]] = {}

    def __enter__(self) -> Self:
        with LOCK:
            if self._writes and not turns_changed.wait_for(self._is_my_turn, self._timeout):
                raise TimeoutError(f"another writer kept the variables for more than {self._timeout} s")
            self.futures = dict(zip(self._reads, snapshot(self._reads), strict=True))
            for cell in self._writes:
                cell.turn = self
                _open_transactions.add(self)
        return self

    def _is_my_turn(self) -> bool:
        # Holding a turn while waiting for a swap would deadlock, since the swap waits for turns.
        swaps = _awaited_swaps(self._reads)
        for swap in swaps:
            swap.want(Interest.FIRST)
        return not swaps and not any(cell.turn or (cell.swap and cell.swap.is_ready) for cell in self._writes)

    def commit(self, values: Mapping[Cell, Array]) -> None:
        """Publish the arrays in one step. The caller gives them up: they become read-only."""
        futures = {
            cell: TensorFuture.ready(cell.handle.name, np.asarray(each)) for cell, each in values.items()
        }
        with LOCK:
            for cell, future in futures.items():
                if cell not in self.overtaken:
                    for delta in self.deltas.get(cell, ()):
                        future = add_later(future, delta)
                    cell.future = future

    def __exit__(self, *exception: object) -> None:
        if self._writes:
            with LOCK:
                self.release()
                for swap in {cell.swap for cell in self._writes if cell.swap}:
                    swap.switch_if_possible()
                turns_changed.notify_all()

    def release(self) -> None:
        _open_transactions.discard(self)
        for cell in self._writes:
            if cell.turn is self:
                cell.turn = None


def _release_turns_of_lost_threads() -> None:
    for transaction in list(_open_transactions):
        transaction.release()


os.register_at_fork(after_in_child=_release_turns_of_lost_threads)
