"""`Restore`: from a path and a request to a future for each tensor."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from formats.checkpoint import Checkpoint
from formats.layout.index import Index
from formats.layout.vouching import with_local_copies, with_recorded_checksums
from restore.engine.destinations import Destination, Mapped, Nowhere, Targets
from restore.engine.digest_units import join_by_digest
from restore.engine.plan import make_plan
from restore.engine.scattering import Scattered
from restore.engine.scheduler import Job
from restore.errors import RestoreCancelledError
from restore.request.items import Recipe, Request
from restore.request.options import Options
from restore.runtime.future import Future, TensorFuture
from restore.runtime.promise import Interest
from restore.runtime.tensors import Columns, Tensors


class Restore:
    """One request's reads. The constructor, which plans them, and `cancel` block; no other method does."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        request: Request,
        options: Options,
        destination: Destination | None = None,
        *,
        close: Callable[[], object] = lambda: None,
    ) -> None:
        """By default, results go to the request's targets, or else to mappings or fresh memory.

        It calls `close` once it needs the checkpoint no more, also if it raises.
        """
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(close)
            if checkpoint.index.must_verify:
                options = dataclasses.replace(options, verify=True)
            if destination is None and request.targets:
                destination = Targets(request.targets)
            if destination is None:
                destination = Mapped(writable=options.writable) if options.mmap else Destination()
            if request.blocks:
                destination = Scattered(destination, options.memory_limit)
            index = with_recorded_checksums(checkpoint.index, verify=options.verify)
            if options.verify and not options.on_checksum:  # or else the cache checks its reads itself
                index = with_local_copies(index)
            plan = join_by_digest(make_plan(index, request, options, destination))
            self._destination, self._job = destination, Job(plan, destination, close)
            self._control = Control(self._job)
            promises = np.array(self._job.promises(), object)[plan.unit_numbers].tolist()
            columns = Columns(request.names, request.recipes, promises, plan.positions.tolist())
            self.tensors = Tensors(columns, self._job.cancel)
            on_failure.pop_all()

    def present(self, futures: Mapping[str, TensorFuture], unread: Iterable[TensorFuture] = ()) -> None:
        """Before `start`, make these its `tensors`. It starts and cancels the `unread` with its own."""
        self._control.adopt(unread)
        self.tensors = Tensors(futures, self._control.cancel)

    def start(self) -> Tensors:
        try:
            self._destination.prepare()
            self._job.start()
            for future in self._control.adopted():
                future.want(Interest.START)
            return self.tensors
        except BaseException:
            self.cancel()
            raise

    def pause(self, until: float) -> None:
        """Read nothing before this `time.monotonic()` value, which replaces any earlier one."""
        self._job.pause(until)

    def cancel(self) -> None:
        """Fail what is pending. Once this returns, nothing writes to the destination."""
        self._control.cancel()

    def abandon(self) -> None:
        """Cancel without waiting or warning, when nobody will see any of its tensors."""
        self._job.abandon()
        self._control.cancel_adopted()

    def control(self) -> "Control":
        return self._control

    @property
    def non_finite(self) -> dict[str, tuple[int, int]]:
        """With `count_non_finite`: the NaNs and infinities of each arrived result that has any."""
        return self._job.non_finite

    @property
    def overflows(self) -> dict[str, int]:
        """By stored name, how many finite values a cast has overflowed."""
        return self._job.overflows


class Control:
    """A handle on a restore that keeps none of its results alive."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._adopted: dict[str, TensorFuture] = {}  # only while they are pending

    def adopt(self, futures: Iterable[TensorFuture]) -> None:
        adopted = self._adopted
        for future in futures:
            adopted[future.name] = future
            future._promise.add_hook(lambda _, name=future.name: adopted.pop(name, None))  # type: ignore[misc]

    def adopted(self) -> list[TensorFuture]:
        return list(self._adopted.copy().values())

    def cancel_adopted(self) -> None:
        TensorFuture.fail_all(self.adopted(), RestoreCancelledError("the restore was cancelled."))

    def cancel(self, *, sparing: Iterable[Future[Any]] = ()) -> None:
        """Fail what is pending, except these futures and the neighbours that share their reads."""
        self.cancel_adopted()
        self._job.cancel(sparing={future._promise for future in sparing})

    def when_stopped(self, close: Callable[[], object]) -> None:
        """Call `close`, which must be quick, once the restore needs its files no more. That may be now."""
        self._job.stopped._promise.add_hook(lambda _: close())


def verify(checkpoint: Checkpoint, *, finite: bool = False) -> Restore:
    """Start to check every byte, and keep none. With `finite`, it also counts what is not finite."""
    restore = Restore(checkpoint, _everything(checkpoint.index), Options(count_non_finite=finite), Nowhere())
    restore.start()
    return restore


def _everything(index: Index) -> Request:
    """Each tensor as it is stored, also those that only TensorFlow can decode."""
    recipes = [Recipe(stored, stored, shape, nbytes, nbytes) for stored, shape, nbytes in index.kinds]
    request = Request(index.names, np.arange(len(index.names)), index.kind_ids.copy(), recipes)
    for row in index.irregular:
        request.recipe_ids[row] = request.add_recipe(
            request.recipe(row)._replace(nbytes=index.info(row).nbytes)
        )
    return request
