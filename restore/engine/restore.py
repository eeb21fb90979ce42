"""`Restore`: from a path and a request to a future for each tensor."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

import formats
from formats.checkpoint import Checkpoint
from formats.dtypes import Array
from formats.layout.index import Index
from formats.opening import open_alone
from formats.storage import PathLike
from formats.subtrees import select_subtree
from restore.engine.destinations import Destination, Mapped, Nowhere, Targets
from restore.engine.plan import make_plan
from restore.engine.reuse import Reuse, find_reuse
from restore.engine.scheduler import Job
from restore.request.items import Item, Recipe, Request, from_items
from restore.request.options import Options
from restore.request.selection import Selection
from restore.runtime.future import Future
from restore.runtime.tensors import Columns, Tensors

Source: TypeAlias = PathLike | Checkpoint
"""A path, or an open checkpoint, which stays open for its owner to close."""

Wanted: TypeAlias = Selection | Request | Sequence[Item] | Callable[[Checkpoint], Sequence[Item]]


class Restore:
    """Making one reads the index, checks the whole request and plans it, and so blocks. No method does,
    but `cancel`.

    It closes the files that it opened when its last tensor settles.
    """

    def __init__(
        self,
        source: Source,
        wanted: Wanted,
        options: Options,
        destination: Destination | None = None,
        *,
        subtree: str | None = None,
        live: Callable[[], Mapping[str, Array]] | None = None,
    ) -> None:
        """By default, results go to the request's targets, or else to mappings or fresh memory.

        `live` gives the arrays that the results are to replace, by name. A delta draws on those that are its
        base's, and an unchanged result is that very array.
        """
        open_path = open_alone if live else formats.open
        with contextlib.ExitStack() as on_failure:
            opened = source if isinstance(source, Checkpoint) else on_failure.enter_context(open_path(source))
            if opened.index.must_verify:
                options = dataclasses.replace(options, verify=True)
            checkpoint = opened if subtree is None else select_subtree(opened, subtree, verify=options.verify)
            request = _request(checkpoint, wanted)
            if destination is None and request.targets:
                destination = Targets(request.targets)
            destination = destination or (
                Mapped(writable=options.writable) if options.mmap else Destination()
            )
            is_delta = checkpoint.format == "delta"
            reuse = (
                find_reuse(checkpoint, request, live())
                if live and is_delta
                else Reuse(checkpoint, request, {})
            )
            plan = make_plan(reuse.checkpoint.index, reuse.unread, options, destination)
            self._destination = destination
            self._job = Job(plan, destination, (lambda: None) if opened is source else opened.close)
            promises = np.array(self._job.promises(), object)[plan.unit_numbers].tolist()
            columns = Columns(reuse.unread.names, reuse.unread.recipes, promises, plan.positions.tolist())
            self.tensors = Tensors(reuse.with_kept(request, columns), self._job.cancel)
            on_failure.pop_all()

    def start(self) -> Tensors:
        try:
            self._destination.prepare()
            self._job.start()
            return self.tensors
        except BaseException:
            self.cancel()
            raise

    def pause(self, until: float) -> None:
        """Read nothing before this `time.monotonic()` value, which replaces any earlier one."""
        self._job.pause(until)

    def cancel(self) -> None:
        """Fail what is pending. Once this returns, nothing writes to the destination."""
        self._job.cancel()

    def abandon(self) -> None:
        """Cancel without waiting or warning, when nobody will see any of its tensors."""
        self._job.abandon()

    def control(self) -> "Control":
        return Control(self._job)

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

    def cancel(self, *, sparing: Iterable[Future[Any]] = ()) -> None:
        """Fail what is pending, except these futures and the neighbours that share their reads."""
        self._job.cancel(sparing={future._promise for future in sparing})

    def when_stopped(self, close: Callable[[], object]) -> None:
        """Call `close`, which must be quick, once the restore needs its files no more. That may be now."""
        self._job.stopped._promise.add_hook(lambda _: close())


def _request(checkpoint: Checkpoint, wanted: Wanted) -> Request:
    if isinstance(wanted, Request):
        return wanted
    if isinstance(wanted, Selection):
        return wanted.request(checkpoint.index)
    return from_items(checkpoint.index, wanted(checkpoint) if callable(wanted) else wanted)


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
