"""The store: cells of immutable values, and the three ways to use several of them in one step.

    snapshot     reads cells at one instant, and copies nothing
    transaction  reads a snapshot and publishes its writes together, in turn with other writers
    install      gives cells the futures of a restore: at once, or as a swap when they have all passed

Each takes `LOCK` only to exchange futures. Waking waiters and dropping old values wait until it is released.
"""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, TypeAlias

from formats.errors import StorageError, bulleted
from restore.engine.restore import Restore
from restore.errors import VariableExistsError
from restore.runtime.future import Future
from restore.runtime.tensors import Tensors
from restore.runtime.threads import LOCK, uninterrupted
from restore.variables.cells import Cell, atomically
from restore.variables.swap import Swap, cancel_swap, pending_swaps, visible_futures
from restore.variables.transaction import Transaction, open_transactions

IfExists: TypeAlias = Literal["fail", "replace", "swap"]
Snapshot: TypeAlias = list[Future[Any] | None]
"""A future for each cell that was asked for, or None where it has no value."""


def check_if_exists(if_exists: str) -> None:
    if if_exists not in ("fail", "replace", "swap"):
        raise ValueError(f"if_exists must be 'fail', 'replace' or 'swap', not {if_exists!r}")


class Store:
    """There is one, `STORE`, since a function may use the cells of any modules and registries at once."""

    def snapshot(self, cells: Sequence[Cell]) -> Snapshot:
        """Never from both sides of a swap or of a commit. It waits for nothing."""
        with LOCK:
            return visible_futures(cells)

    def transaction(
        self,
        reads: Sequence[Cell],
        writes: Sequence[Cell],
        body: Callable[[Snapshot], Mapping[Cell, Any]],
        timeout: float | None = None,
    ) -> None:
        """Wait for the sole right to write `writes`, call `body` with a snapshot of `reads`, and publish.

        `body` returns the new values, which it gives up: arrays become read-only, and a `Patch` changes its
        base in place if nothing else holds that. If `body` raises, nothing changes.
        """
        transaction = Transaction(reads, writes)
        try:  # twice, since Ctrl-C may land on the way into either `end`
            try:
                transaction.commit(body(transaction.begin(timeout)))
            finally:
                transaction.end()
        finally:
            transaction.end()

    def install(self, restore: Restore, values: Mapping[Cell, Future[Any]], if_exists: IfExists) -> Tensors:
        """Start a restore, and give the cells its futures, or ones derived from those: all, or none.

        A swap reads lazy tensors too, since it cannot switch without them. This never blocks.
        """
        swap = Swap(restore, values) if if_exists == "swap" else None
        tensors = swap.mirror(restore.tensors) if swap else restore.tensors

        def bind() -> None:
            if if_exists == "fail" and (taken := [repr(cell.name) for cell in values if cell.has_value]):
                raise VariableExistsError(
                    "these variables have values already. Pass if_exists='replace' or 'swap'."
                    + bulleted(taken)
                )
            _bind(values, swap)

        try:
            check_if_exists(if_exists)
            atomically(bind)
            restore.start()
            if swap:
                swap.follow_reads()
            return tensors
        except BaseException:
            swap.cancel() if swap else restore.abandon()
            raise

    def assign(self, values: Mapping[Cell, Future[Any]], *, only_if_unset: bool = False) -> None:
        """Replace the cells' values in one step, without waiting. This wins over a transaction under way."""
        atomically(
            lambda: _assign([each for each in values.items() if not (only_if_unset and each[0].has_value)])
        )


@uninterrupted
def _assign(values: Iterable[tuple[Cell, Future[Any]]]) -> None:
    for cell, future in values:
        cell.replace(future)


@uninterrupted
def _bind(values: Mapping[Cell, Future[Any]], swap: Swap | None) -> None:
    for cell in values:
        if cell.swap is not swap:
            cancel_swap(cell)
    swap.begin() if swap else _assign(values.items())


def _after_fork() -> None:
    for swap in pending_swaps.copy():
        swap.fail(StorageError("a swap cannot go on in a forked child. Wait for it before forking."))
        swap.conclude()
    for transaction in open_transactions.copy():
        transaction.end()


STORE = Store()
os.register_at_fork(after_in_child=_after_fork)
