"""A transaction is one writer's turn at some cells, among other transactions and swaps."""

import functools
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from formats.dtypes import Array
from restore.runtime.future import Future, Spec, TensorFuture
from restore.runtime.pool import LOCAL_POOL
from restore.runtime.promise import Interest, Promise, block
from restore.runtime.threads import LOCK, Task, uninterrupted
from restore.variables.cells import Cell, afterwards, atomically
from restore.variables.patches import Patch, apply_in_place, holds_alone
from restore.variables.swap import awaited_swaps, visible_futures
from restore.variables.updates import add_later

open_transactions: set["Transaction"] = set()


class Transaction:
    def __init__(self, reads: Sequence[Cell], writes: Sequence[Cell]) -> None:
        self._reads, self._writes = reads, writes
        self.ended = Promise()
        self._has_ended = False
        # What `assign` and `assign_add`, which never wait for a turn, have done meanwhile.
        self.overtaken: set[Cell] = set()
        self.deltas: dict[Cell, list[Array]] = {}

    def begin(self, timeout: float | None) -> list[Future[Any] | None]:
        """Wait for the turn, and return the snapshot."""
        deadline = None if timeout is None else time.monotonic() + timeout
        while True:
            with LOCK:
                if (obstacle := self._obstacle()) is None:
                    open_transactions.add(self)
                    for cell in self._writes:
                        cell.writer = self
                    return visible_futures(self._reads)
            if not block([obstacle], Interest.FIRST, deadline and deadline - time.monotonic()):
                raise TimeoutError(f"another writer kept the variables for more than {timeout} s")

    def _obstacle(self) -> Promise | None:
        """What must end before its turn: a swap that it reads, another writer, or a swap that is ready."""
        # Holding a turn while waiting for a swap would deadlock, since the swap waits for turns.
        obstacles = [swap.concluded for swap in awaited_swaps(self._reads)]
        obstacles += [cell.writer.ended for cell in self._writes if cell.writer]
        obstacles += [cell.swap.concluded for cell in self._writes if cell.swap and cell.swap.is_ready]
        return obstacles[0] if obstacles else None

    def commit(self, values: Mapping[Cell, Any]) -> None:
        futures = {
            cell: _ready(cell, value) for cell, value in values.items() if not isinstance(value, Patch)
        }
        patches = {cell: value for cell, value in values.items() if isinstance(value, Patch)}
        while shared := atomically(functools.partial(self._publish_unless_shared, futures, patches)):
            futures |= {cell: _ready(cell, patches.pop(cell).materialize()) for cell in shared}

    def _publish_unless_shared(
        self, futures: dict[Cell, Future[Any]], patches: Mapping[Cell, Patch]
    ) -> list[Cell]:
        """Returns the cells whose patches need a copy. With any, it publishes nothing."""
        if shared := [cell for cell, patch in patches.items() if not holds_alone(cell, patch)]:
            return shared
        # A patched cell is pending while its rows are written, which is after the lock is released.
        pending = {cell: _pending(cell, patch.base) for cell, patch in patches.items()}
        final = {
            cell: functools.reduce(add_later, self.deltas.get(cell, ()), future)
            for cell, future in (futures | pending).items()
            if cell not in self.overtaken
        }
        _publish(
            final, [functools.partial(apply_in_place, patches[cell], each) for cell, each in pending.items()]
        )
        return []

    def end(self) -> None:
        """Safe to call at any point, and again."""
        if not self._has_ended:
            atomically(self._release)
            self._has_ended = True

    @uninterrupted
    def _release(self) -> None:
        for cell in self._writes:
            if cell.writer is self:
                cell.writer = None
        for swap in {cell.swap for cell in self._writes if cell.swap}:
            swap.switch_if_possible()
        afterwards(self._announce_end)

    def _announce_end(self) -> None:
        self.ended.settle(())
        open_transactions.discard(self)


@uninterrupted
def _publish(futures: Mapping[Cell, Future[Any]], patchings: Sequence[Task]) -> None:
    for cell, future in futures.items():
        cell.publish(future)
    for patching in patchings:
        afterwards(LOCAL_POOL.adopt(patching))


def _ready(cell: Cell, value: Any) -> Future[Any]:
    is_array = isinstance(value, np.ndarray | np.generic)
    return TensorFuture.ready(cell.name, np.asarray(value)) if is_array else Future.of(value)


def _pending(cell: Cell, base: Array) -> TensorFuture:
    """A child that is forked in the middle of a patch finishes it when a reader waits."""
    spec = Spec(base.dtype, base.shape, base.nbytes)
    return TensorFuture(cell.name, spec, lambda _: LOCAL_POOL.resume_chores())
