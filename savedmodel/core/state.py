"""How a module's variables and tables are read at one instant, and how a call publishes its writes.

Both are cells of the store, so a snapshot, a transaction and a swap cover them alike.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from formats.errors import MismatchError
from restore.interface import STORE, Cell, Future, Snapshot
from savedmodel.core.variable import Variable
from savedmodel.graph.effects import Effects
from savedmodel.graph.executor import Frame, Pending
from savedmodel.graph.resources import Resource
from savedmodel.values.specs import TensorSpec, shape_fits

_Key = TypeVar("_Key")


def snapshot(cells: Mapping[_Key, Cell]) -> dict[_Key, Any]:
    """The futures of these cells, all of one version. Those with no value are left out."""
    futures = STORE.snapshot(list(cells.values()))
    return {key: future for key, future in zip(cells, futures, strict=True) if future is not None}


class _Unset(NamedTuple):
    """Stands for a variable with no value, which is a fault only if the call reads it before writing it."""

    variable: Variable

    def result(self, timeout: float | None = None) -> Any:
        raise self.variable._no_value()


class Access:
    """What one program reads and writes, among one module's variables and tables."""

    def __init__(
        self, effects: Effects, variables: Mapping[Resource, Variable], cells: Mapping[Resource, Cell]
    ) -> None:
        self.reads = {each: variables[each] for each in effects.reads if each in variables}
        self.writes = {each: variables[each] for each in effects.writes if each in variables}
        self.changes_state = bool(effects.writes)
        self._read = [each for each in effects.reads if each in cells]
        self._read_cells = [cells[each] for each in self._read]
        self._written_cells = {each: cells[each] for each in effects.writes if each in cells}

    def pending(self) -> list[Future[Any]]:
        """What a call would have to wait for now. This starts no read."""
        return [each for each in STORE.snapshot(self._read_cells) if each and not each.done()]

    def run(self, frame: Frame, call: Callable[[], Sequence[Any]], *, publishes: bool) -> Sequence[Any]:
        """Give the frame its snapshot and make the call. Its writes go out in one step, or not at all."""
        if not (publishes and self.changes_state):
            frame.snapshot = self._by_resource(STORE.snapshot(self._read_cells))
            return call()
        outputs: list[Any] = []

        def write(futures: Snapshot) -> dict[Cell, Any]:
            frame.snapshot = self._by_resource(futures)
            outputs.extend(call())
            frame.time_left()
            frame.snapshot = {}  # it would count as a reader of the old values
            written = ((at, cell) for at, cell in self._written_cells.items() if at in frame.written)
            return {cell: self._checked(at, frame.values[at]) for at, cell in written}

        STORE.transaction(self._read_cells, list(self._written_cells.values()), write, frame.time_left())
        return outputs

    def _by_resource(self, futures: Snapshot) -> dict[Resource, Pending]:
        """What is pending goes to the front of the queue, in order of use."""
        found: dict[Resource, Any] = dict(zip(self._read, futures, strict=True))
        for position, future in enumerate(futures):
            if future is None:
                found[self._read[position]] = _Unset(self.reads[self._read[position]])
            elif not future.done():
                future.prioritize()
        return found

    def _checked(self, resource: Resource, value: Any) -> Any:
        if (variable := self.writes.get(resource)) is None:
            return value
        if value.dtype != variable.dtype or not shape_fits(value.shape, variable.spec.shape):
            held, given = (
                TensorSpec(variable.spec.shape, variable.dtype),
                TensorSpec(value.shape, value.dtype),
            )
            raise MismatchError(f"variable {variable.name!r} is {held}, but the call wrote {given}.")
        return value
