"""`swap`."""

import os
from collections.abc import Callable
from typing import Any, Unpack

import torch

from formats.errors import MismatchError
from formats.forking import hold_across_fork
from restore import RestoreCancelledError, TensorFuture, Tensors
from restore.errors import detached
from restore.frameworks import framework_call, is_dtensor
from restore.interface import (
    Rename,
    Restore,
    RestoreOptions,
    Source,
    as_completed,
    in_background,
    open_catalogue,
)
from savedmodel.torch import pending, stale
from savedmodel.torch.calls import LOCK, between_calls, module_ids
from savedmodel.torch.dtensors import fsdp1_wrappers
from savedmodel.torch.huggingface import generation_config_update
from savedmodel.torch.leaves import LeafSettings
from savedmodel.torch.names import uncompiled, unwrapped
from savedmodel.torch.reading import WeightReads, read_options, read_policy

hold_across_fork(LOCK)  # which also decides between a switch and a cancel
_pending_swaps: set["_Swap"] = set()
_SHARDED = (
    "a sharded model cannot be swapped, since its ranks would switch at different calls. "
    "Call savedmodel.torch.load on every rank, between two calls."
)


def swap(
    model: torch.nn.Module,
    source: Source,
    subtree: str | None = None,
    rename: Rename | None = None,
    strict: bool = True,
    *,
    narrow: bool = False,
    truncate: bool = False,
    **options: Unpack[RestoreOptions],
) -> Tensors:
    """Read and verify new weights while the model serves, then put them all in between two forward calls.

    Every future resolves after that switch. If any tensor fails, they all do, and the model is unchanged.
    Of a delta over the present weights, only the delta is read, and unchanged weights keep their memory.
    A later `swap` or `load` of the model, of a part of it or of a model around it cancels this one.
    """
    policy, engine = read_policy(strict, narrow, truncate), read_options(options)
    # Before the state dict is taken, for which FSDP1 waits for the other ranks.
    if any(each.sharding_strategy.name != "NO_SHARD" for each in fsdp1_wrappers(uncompiled(model))):
        raise MismatchError(_SHARDED)
    with open_catalogue(source, engine, subtree=subtree, rename=rename, is_swap=True) as catalogue:
        reads = WeightReads(model, catalogue, LeafSettings(), policy, engine)
        if any(map(is_dtensor, reads.filled_tensors)):
            raise MismatchError(_SHARDED)
        update_generation = generation_config_update(unwrapped(model), catalogue, verify=engine.verify)
        restore = reads.plan([*reads.replaced, *reads.on_host], reuses_old=True)
    restore.start()
    this = _Swap(reads, restore, update_generation)
    cancel_swaps(reads, successor=this)
    in_background(lambda: this.run(model, reads, restore.tensors))
    return Tensors(reads.by_state_names(this.futures), this.cancel)


def cancel_swaps(later: WeightReads, successor: "_Swap | None" = None) -> None:
    """End the pending swaps that share a module or a weight with a later load or swap."""
    with LOCK:
        members = _members(later) if _pending_swaps else set()
        overtaken = [each for each in _pending_swaps if each.members & members]
        if successor:
            _pending_swaps.add(successor)
    for each in overtaken:
        each.cancel()


def _members(reads: WeightReads) -> set[int]:
    return module_ids(reads.leaves.model) | set(map(id, reads.filled_tensors))


class _Swap:
    """It is open until its thread switches or fails, or until a cancel."""

    def __init__(self, reads: WeightReads, restore: Restore, update_generation: Callable[[], None]) -> None:
        self._update_generation = update_generation
        self._is_open, self._cancel_reads = True, restore.control().cancel
        self._switched: WeightReads | None = None  # until the futures are resolved
        self.futures, self.members = reads.futures(), _members(reads)

    def cancel(self) -> None:
        with LOCK:
            was_open, self._is_open = self._is_open, False
        if was_open:
            self._fail(RestoreCancelledError("the swap was cancelled."))

    def _fail(self, error: BaseException) -> None:
        TensorFuture.fail_all(list(self.futures.values()), error)
        self._cancel_reads()

    def run(self, model: torch.nn.Module, reads: WeightReads, tensors: Tensors) -> None:
        try:
            self._switch(uncompiled(model), reads, _verified_values(reads, tensors))
        except BaseException as error:
            self._is_open = False
            self._fail(detached(error))
            tensors.exception()  # one error speaks for the swap, so the others are not to be logged
        with LOCK:
            _pending_swaps.discard(self)

    def _switch(self, model: torch.nn.Module, reads: WeightReads, values: dict[str, Any]) -> None:
        old: list[torch.Tensor] = []

        def switch() -> None:
            with framework_call():
                if self._is_open:
                    self._is_open = False
                    if problems := stale.copy_problems(reads.leaves.modules.items()):  # since the swap began
                        raise MismatchError(f"{problems[0]}.")
                    # Kept, because freeing memory would make the calls wait longer.
                    replaced = (weight.tensors[0] for weight in reads.replaced.values())
                    old.extend(each.detach() for each in replaced if not pending.arrival_of(each))
                    with reads.installation.undo_on_error():
                        reads.installation.install(values)
                    self._update_generation()
                    stale.refuse_recomputation(reads.filled_tensors)
                    self._switched = reads

        stale.open_checkpoints()  # its first search is slow, so it runs before calls are held back
        between_calls(model, switch, lambda: self._is_open)
        with framework_call():
            old.clear()
        self.resolve()

    def resolve(self) -> None:
        if reads := self._switched:
            reads.resolve(self.futures, [*reads.leaves.weights.values(), *reads.leaves.own_weights])
            self._switched = None


def _verified_values(reads: WeightReads, tensors: Tensors) -> dict[str, Any]:
    futures = list(tensors.values())
    for positions in as_completed(futures):
        for position in positions:
            futures[position].result()  # the first failure ends the reads
    with framework_call():
        values = {name: reads.values_of(name, future.result()) for name, future in tensors.items()}
        reads.installation.check(values)
    return values


def _end_parents_swaps() -> None:
    """A forked child has none of their threads."""
    while _pending_swaps:
        each = _pending_swaps.pop()
        each.cancel()
        each.resolve()


os.register_at_fork(after_in_child=_end_parents_swaps)
