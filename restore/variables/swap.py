"""A swap is a restore that changes all of its cells in one step, or none.

    reading   the cells show their old values; one that had none shows the swap's own future
    ready     every read has passed, and it waits for the transactions that are writing its cells
    ended     it has switched or failed, under the lock; `conclude` then tells its waiters

Workers move it on as reads settle, and so does the last transaction to end.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from formats.errors import CheckpointError
from restore.engine.restore import Restore
from restore.errors import RestoreCancelledError
from restore.runtime.future import Future
from restore.runtime.promise import Failure, Interest, Promise, settle_together
from restore.runtime.tensors import Tensors
from restore.runtime.threads import uninterrupted
from restore.variables.cells import Cell, afterwards, atomically

pending_swaps: set["Swap"] = set()


class Swap:
    def __init__(self, restore: Restore, values: Mapping[Cell, Future[Any]]) -> None:
        """It changes nothing until `begin`."""
        self._restore: Restore | None = restore
        self._values = values
        reads = dict.fromkeys([*restore.tensors._promises, *(each._promise for each in values.values())])
        # Each read has a mirror, which is what readers see: it settles only at the switch.
        self._mirrors = {
            read: Promise(self.want, functools.partial(getattr, read, "fraction")) for read in reads
        }
        self._unread = set(reads)
        self._before: dict[Cell, Future[Any] | None] = {}  # of the cells that had no value
        self._interest = 0  # the most `Interest` that it has passed on to its reads
        self._failure: Failure | None = None
        self._has_ended = False
        self.concluded = Promise(self.want)

    @property
    def is_ready(self) -> bool:
        return not self._unread

    def future_of(self, cell: Cell) -> Future[Any]:
        """The cell's new value as readers see it: pending until the switch."""
        value = self._values[cell]
        return value._on(self._mirrors[value._promise])

    def is_first_value_of(self, cell: Cell) -> bool:
        """Whether the cell had no value, and still shows the future that `begin` gave it."""
        value = self._values[cell]
        return cell.future is not None and cell.future._promise is self._mirrors[value._promise]

    def begin(self) -> None:
        """Under `atomically`."""
        pending_swaps.add(self)
        for cell in self._values:
            cell.swap = self
            if not cell.has_value:  # it has nothing to show meanwhile, so its readers wait for the switch
                self._before[cell] = cell.future
                cell.publish(self.future_of(cell))

    def mirror(self, tensors: Tensors) -> Tensors:
        """The restore's tensors as readers see them. Ask before `begin`."""
        columns = tensors._columns
        return Tensors(
            columns._replace(promises=[self._mirrors[each] for each in columns.promises]), self.cancel
        )

    def follow_reads(self) -> None:
        """After `begin`: start every read, and switch or fail as they settle."""
        for read in self._mirrors:
            read.add_hook(self._on_read)
        self.want(Interest.START)
        atomically(self.switch_if_possible)

    def want(self, interest: Interest) -> None:
        """Whoever waits for one tensor of a swap waits for them all."""
        if interest > self._interest:
            for read in self._mirrors:
                read.want(min(interest, Interest.WAIT))
            self._interest = interest

    def _on_read(self, read: Promise) -> None:
        if failures := [each for each in read.outcomes or () if type(each) is Failure]:
            atomically(lambda: self._end_with_first(failures))
        else:
            self._unread.discard(read)
            atomically(self.switch_if_possible)

    def _end_with_first(self, failures: Sequence[Failure]) -> None:
        """Readers get only the swap's first failure, so only that one is logged if nobody retrieves it."""
        self._end(failures[0])
        for failure in failures:
            failure.is_seen |= failure is not self._failure

    def switch_if_possible(self) -> None:
        """Under `atomically`."""
        if self.is_ready and not any(cell.writer for cell in self._values):
            self._end(None)

    def cancel(self, reason: str = "the restore was cancelled.") -> None:
        self.fail(RestoreCancelledError(reason))

    def fail(self, error: CheckpointError) -> None:
        atomically(lambda: self._end(Failure(error)))

    def _end(self, failure: Failure | None) -> None:
        if not self._has_ended:
            self._leave_cells(failure)

    @uninterrupted
    def _leave_cells(self, failure: Failure | None) -> None:
        self._failure, self._has_ended = failure, True
        afterwards(self.conclude)
        for cell, future in self._values.items():
            if cell.swap is self:
                if failure is None:
                    cell.publish(future)
                elif self.is_first_value_of(cell):
                    cell.publish(self._before[cell])
                cell.swap = None

    def conclude(self) -> None:
        """Once it has ended, and without the lock: wake its waiters, and let go of the restore."""
        restore, mirrors, failure = self._restore, self._mirrors, self._failure
        if restore is None:
            return
        failed = [failure] * max(1, len(restore.tensors))
        settle_together(
            {
                mirror: (failed if failure else read.outcomes or (), read.fraction)
                for read, mirror in mirrors.items()
            }
        )
        if failure:
            restore.abandon()
        self.concluded.settle(())
        self._restore, self._mirrors, self._values, self._before = None, {}, {}, {}
        pending_swaps.discard(self)


def cancel_swap(cell: Cell) -> None:
    if cell.swap:
        cell.swap.cancel(f"the swap was cancelled by a later restore or removal of {cell.name!r}.")


def awaited_swaps(cells: Sequence[Cell]) -> set[Swap]:
    """Under the lock: the swaps from which one of these cells is to get its first value."""
    return {cell.swap for cell in cells if cell.swap and cell.swap.is_first_value_of(cell)}


def visible_futures(cells: Sequence[Cell]) -> list[Future[Any] | None]:
    """Under the lock. A reader that must wait for a swap sees the other cells' new values too."""
    if pending_swaps and (swaps := awaited_swaps(cells)):
        return [cell.swap.future_of(cell) if cell.swap in swaps else cell.future for cell in cells]
    return [cell.future for cell in cells]
