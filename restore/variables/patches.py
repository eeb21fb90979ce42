"""Changes a few elements of a large array in place, when nothing could tell that from a copy."""

import abc
import sys

import numpy as np

from formats.dtypes import Array
from restore.engine.memory import is_private
from restore.errors import detached
from restore.runtime.future import TensorFuture
from restore.variables.cells import Cell


class Patch(abc.ABC):
    """A new value, kept as its difference from `base`."""

    __slots__ = ()
    base: Array

    @abc.abstractmethod
    def apply(self, out: Array) -> None:
        """Write the difference into `out`, which has the base's values. It must be safe to repeat."""

    def materialize(self) -> Array:
        """The whole value, as a new read-only array."""
        whole = self.base.copy()
        self.apply(whole)
        whole.flags.writeable = False
        return whole


def holds_alone(cell: Cell, patch: Patch) -> bool:
    """Under the lock: whether only the cell and the patch can reach the base's memory.

    Snapshots, readers and views all hold references, so the counts along the way from the cell to the memory
    tell. They are compared with a probe's, since what a bare count includes differs between Pythons.
    """
    if cell.future is None or cell.future.peek() is not patch.base or not is_private(_owner(patch.base)):
        return False
    return _reference_counts(cell) == _ALONE[patch.base.base is not None]


def _owner(array: Array) -> Array:
    return array.base if isinstance(array.base, np.ndarray) else array


def _reference_counts(cell: Cell) -> list[int]:
    assert cell.future
    promise = cell.future._promise
    array: Array = cell.future.peek()  # type: ignore[assignment]
    return [sys.getrefcount(each) for each in (cell.future, promise, promise.outcomes, array, _owner(array))]


def _probe(is_view: bool) -> list[int]:
    cell = Cell("probe", TensorFuture.ready("probe", np.empty(1)[:] if is_view else np.empty(1)))
    _patch_base = cell.future and cell.future.peek()
    return _reference_counts(cell)


_ALONE = (_probe(False), _probe(True))


def apply_in_place(patch: Patch, future: TensorFuture) -> None:
    """Settle `future` with a new array object, so that anything derived from the old one is seen as stale."""
    if future.done():
        return
    owner, out = _owner(patch.base), patch.base.view()
    owner.flags.writeable = out.flags.writeable = True
    try:
        patch.apply(out)
    except Exception as error:  # the value is half written, so its readers must get an error
        future.set_exception(detached(error, tensor=future.name))
        raise
    owner.flags.writeable = out.flags.writeable = False
    future.set_result(out)
