"""`swap`."""

import os
import threading
import weakref
from typing import Unpack

import torch

from formats.errors import MismatchError
from formats.forking import hold_across_fork
from restore import RestoreCancelledError, TensorFuture, Tensors
from restore.interface import Rename, RestoreOptions, as_completed, detached, framework_call, in_background
from savedmodel.checkpoints.sources import Source
from savedmodel.torch import pending
from savedmodel.torch.calls import between_calls
from savedmodel.torch.matching import Settings, Weight, uncompiled
from savedmodel.torch.reading import WeightReads, values_of

_lock = threading.RLock()  # decides between a switch and a cancel
hold_across_fork(_lock)
_pending_swaps: "weakref.WeakKeyDictionary[torch.nn.Module, _Swap]" = weakref.WeakKeyDictionary()


def swap(
    model: torch.nn.Module,
    source: Source,
    subtree: str | None = None,
    rename: Rename | None = None,
    strict: bool = True,
    **options: Unpack[RestoreOptions],
) -> Tensors:
    """Read and verify new weights while the model serves, then put them all in between two forward calls.

    Every future resolves after that switch. If any tensor fails, they all do, and the model is unchanged.
    Of a delta over the present weights, only the delta is read, and unchanged weights keep their memory.
    A later `swap` or `load` of the model cancels this one.
    """
    model = uncompiled(model)
    reads = WeightReads(model, source, Settings(strict=strict), subtree, rename, options, is_swap=True)
    if reads.match.replacements:
        reads.cancel()
        raise MismatchError("the model is on the meta device, and has no weights to swap. Load it first.")
    this = _Swap(reads)
    with _lock:
        earlier, _pending_swaps[model] = _pending_swaps.get(model), this
    if earlier:
        earlier.cancel()
    in_background(lambda: this.run(model, reads))
    return Tensors(this.futures, this.cancel)


def cancel_swap(model: torch.nn.Module) -> None:
    if earlier := _pending_swaps.get(model):
        earlier.cancel()


class _Swap:
    """It is open until its thread switches or fails, or until a cancel."""

    def __init__(self, reads: WeightReads) -> None:
        self._is_open, self._cancel_reads = True, reads.cancel
        self._switched: list[Weight] = []
        self.futures: dict[str, TensorFuture] = {}
        for weight in reads.match.weights:
            read = reads.futures(weight)[0]
            self.futures.update({name: TensorFuture(name, read.spec) for name in weight.names})

    def cancel(self) -> None:
        with _lock:
            was_open, self._is_open = self._is_open, False
        if was_open:
            self._fail(RestoreCancelledError("the swap was cancelled."))

    def _fail(self, error: BaseException) -> None:
        TensorFuture.fail_all(list(self.futures.values()), error)
        self._cancel_reads()

    def run(self, model: torch.nn.Module, reads: WeightReads) -> None:
        try:
            self._switch(model, reads, self._verified_values(reads))
        except BaseException as error:
            self._is_open = False
            self._fail(detached(error))
            reads.tensors.exception()  # one error speaks for the swap, so the others are not to be logged
        with _lock:
            if _pending_swaps.get(model) is self:
                del _pending_swaps[model]

    def _verified_values(self, reads: WeightReads) -> list[torch.Tensor]:
        futures = list(reads.tensors.values())
        for positions in as_completed(futures):
            for position in positions:
                futures[position].result()  # the first failure ends the reads
        with framework_call():
            return [values_of(weight, reads.results(weight)) for weight in reads.match.weights]

    def _switch(self, model: torch.nn.Module, reads: WeightReads, values: list[torch.Tensor]) -> None:
        weights, old = reads.match.weights, []

        def switch() -> None:
            with _lock, framework_call():
                if self._is_open:
                    self._is_open = False
                    for weight, new in zip(weights, values, strict=True):
                        for tensor in weight.tensors:
                            # Kept, because freeing memory would make the calls wait longer.
                            old.append(None if pending.arrival_of(tensor) else tensor.detach())
                            pending.fill(tensor, new)
                            # A backward pass that needs the old values then raises.
                            torch.autograd.graph.increment_version(tensor)
                    self._switched = weights

        between_calls(model, switch, lambda: self._is_open)
        with framework_call():
            old.clear()
        self.resolve()

    def resolve(self) -> None:
        for weight in self._switched:
            for name in weight.names:
                self.futures[name].set_result(weight.tensors[0])


def _end_parents_swaps() -> None:
    """A forked child has none of their threads."""
    while _pending_swaps:
        _, each = _pending_swaps.popitem()
        each.cancel()
        each.resolve()


os.register_at_fork(after_in_child=_end_parents_swaps)
