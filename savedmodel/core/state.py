"""A call's access to variables and tables: one snapshot in, and all its writes out in one step."""

import contextlib
import os
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from formats.errors import MismatchError
from restore import TensorFuture, VariableNotFoundError, cells
from restore.cells import Cell
from restore.pool import LOCK
from savedmodel.core.variable import Variable
from savedmodel.graph.effects import Effects
from savedmodel.graph.executor import Frame, Pending
from savedmodel.graph.resources import Resource
from savedmodel.graph.tables import Ready, RestoringTable
from savedmodel.values.specs import TensorSpec, shape_fits

_all_tables: "weakref.WeakSet[Tables]" = weakref.WeakSet()


class Tables:
    """A loaded module's lookup tables. `current` is replaced whole, under the lock that cells use."""

    def __init__(self, current: Mapping[Resource, Pending]) -> None:
        self.current = current
        self.turn = threading.Lock()
        _all_tables.add(self)


def _release_turns_of_lost_threads() -> None:
    for tables in _all_tables:
        tables.turn = threading.Lock()


os.register_at_fork(after_in_child=_release_turns_of_lost_threads)


class _Unset(NamedTuple):
    """Stands for a variable with no value, which is a fault only if the call reads it before writing it."""

    variable: Variable

    def result(self, timeout: float | None = None) -> Any:
        return self.variable.numpy(timeout)


class Access:
    """What one program reads and writes, among one module's variables and tables."""

    def __init__(
        self, effects: Effects, variables: Mapping[Resource, Variable], tables: Tables | None
    ) -> None:
        self.reads = {each: variables[each] for each in effects.reads if each in variables}
        self.writes = {each: variables[each] for each in effects.writes if each in variables}
        self._read_cells = [variable.cell for variable in self.reads.values()]
        self._written_cells = [variable.cell for variable in self.writes.values()]
        self._read_tables = [each for each in effects.reads if each.kind == "table"]
        self._tables = tables if self._read_tables else None
        self.changes_state = bool(effects.writes)

    def is_ready(self) -> bool:
        """Whether a call would find nothing to wait for. It starts no read."""
        tables = {each: self._tables.current[each] for each in self._read_tables} if self._tables else {}
        return not pending_in(tables) and all(cell.future and cell.future.done() for cell in self._read_cells)

    def snapshot(self) -> dict[Resource, Pending]:
        """Nothing is waited for, but what is pending goes to the front of the queue, in order of use."""
        with LOCK:
            try:
                found: dict[Resource, Any] = dict(
                    zip(self.reads, cells.snapshot(self._read_cells), strict=True)
                )
            except VariableNotFoundError:
                found = {at: _snapshot_of(variable) for at, variable in self.reads.items()}
            if self._tables:
                found.update((each, self._tables.current[each]) for each in self._read_tables)
        for future in pending_in(found):
            future.prioritize()
        return found

    @contextlib.contextmanager
    def transaction(self, frame: Frame) -> Iterator[None]:
        """Take turns with other writers, give the frame its snapshot, and publish if the block succeeds."""
        valued = [cell for cell in self._read_cells if cell.future or cell.swap]
        with (
            self._table_turn(frame),
            cells.Transaction(valued, self._written_cells, frame.time_left()) as turn,
        ):
            frame.snapshot = self.snapshot() | {
                at: turn.futures[each.cell] for at, each in self.reads.items() if each.cell in turn.futures
            }
            yield
            frame.time_left()
            values = {
                each.cell: _checked(each, frame.values[at])
                for at, each in self.writes.items()
                if at in frame.written
            }
            tables = {each: Ready(frame.values[each]) for each in frame.written if each.kind == "table"}
            with LOCK:
                turn.commit(values)
                if self._tables and tables:
                    self._tables.current = {**self._tables.current, **tables}

    @contextlib.contextmanager
    def _table_turn(self, frame: Frame) -> Iterator[None]:
        if self._tables is None:
            yield
            return
        turn = self._tables.turn
        while not turn.acquire(timeout=frame.time_left() or -1):
            pass  # `time_left` raises once the deadline has passed
        try:
            yield
        finally:
            turn.release()


def _snapshot_of(variable: Variable) -> Pending:
    try:
        return cells.snapshot([variable.cell])[0]
    except VariableNotFoundError:
        return _Unset(variable)


def pending_in(snapshot: Mapping[Resource, Pending]) -> list[TensorFuture]:
    pending = []
    for each in snapshot.values():
        if type(each) is TensorFuture:
            if each.promise.outcomes is None:
                pending.append(each)
        elif isinstance(each, RestoringTable):
            pending += [future for future in each.futures if not future.done()]
    return pending


def _checked(variable: Variable, value: Any) -> Any:
    if value.dtype != variable.dtype or not shape_fits(value.shape, variable.spec.shape):
        held, given = TensorSpec(variable.spec.shape, variable.dtype), TensorSpec(value.shape, value.dtype)
        raise MismatchError(f"variable {variable.name!r} is {held}, but the call wrote {given}.")
    return value


def take_state(
    of: Sequence[Cell], tables: Tables | None
) -> tuple[list[TensorFuture], Mapping[Resource, Pending]]:
    """These variables and all the tables, at one instant."""
    with LOCK:
        return cells.snapshot(of), tables.current if tables else {}
