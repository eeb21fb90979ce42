"""The caller's side of a restore across shards."""

import dataclasses
import operator
import os
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self, Unpack

import numpy as np
import numpy.typing as npt

import formats
from formats import storage
from formats.dtypes import Array
from formats.errors import MismatchError, TensorNotFoundError, describe_unknown, located
from formats.storage import PathLike
from restore.cluster.actors import Actors
from restore.cluster.layout import Layout, fingerprint
from restore.cluster.ledger import Ledger
from restore.cluster.shard import PinnedSave
from restore.engine.plan import check_memory
from restore.engine.verdicts import warn_of_overflows
from restore.errors import RestoreCancelledError, combine_failures
from restore.request.options import Options, RestoreOptions
from restore.request.selection import DTypes, Selection
from restore.runtime.future import Spec

_READY_SECONDS = 0.1


def load(
    path: PathLike,
    shards: int,
    dtype: DTypes | None = None,
    truncate: bool = False,
    *,
    names: Iterable[str] | None = None,
    actor_options: Mapping[str, Any] | None = None,
    **options: Unpack[RestoreOptions],
) -> "Sharded":
    """Read the index, spread the tensors over `shards` Ray actors, and return while they restore.

    `workers` and `memory_limit` are for each actor, and `max_bytes_per_second` is for them all together.
    `actor_options` go to Ray as they are.
    """
    if operator.index(shards) < 1:
        raise ValueError(f"shards must be at least 1, not {shards}")
    settings = Options.of(options)
    with formats.open(storage.normalize(path) + "/" * os.fsdecode(path).endswith("/")) as checkpoint:
        index = checkpoint.index
        request = Selection(names=names, dtype=dtype, truncate=truncate).request(index)
    layout = Layout(index, request, shards, verify=settings.verify)
    if settings.memory_limit is not None:
        check_memory(max(share.nbytes for share in layout.shares), settings.memory_limit, index.path)
    with_versions = not (
        settings.verify and all(index.info(row).checksummed for row in request.rows.tolist())
    )
    # The save that the path means now: a directory may have a later one by the time of a restart.
    resolved = index.path if storage.is_url(index.path) else os.path.join(os.getcwd(), index.path)
    origin = PinnedSave(resolved, fingerprint(index, with_versions=with_versions), with_versions)
    if settings.max_bytes_per_second:
        settings = dataclasses.replace(settings, max_bytes_per_second=settings.max_bytes_per_second / shards)
    actors = Actors(origin, layout.shares, settings, actor_options or {})
    return Sharded(layout, actors, warns=settings.overflow == "warn")


class Sharded:
    """Tensors that live in Ray actors until `close()`. Any number of threads may use it."""

    def __init__(self, layout: Layout, actors: Actors, *, warns: bool) -> None:
        self.tensors: Mapping[str, Spec] = layout.specs
        """Each tensor's `dtype` and `shape`."""
        self.actors: Sequence[Any] = actors.handles
        """Ray's handles, by shard."""
        self._layout, self._actors, self._warns = layout, actors, warns
        self._ledger, self._path = Ledger(layout), layout.index.path
        self._lock = threading.Lock()
        self._asked: dict[tuple[int, tuple[str | None, ...]], Any] = {}  # so that polling adds no calls
        self._is_closed = False

    def wait(self, names: Iterable[str] | None = None, timeout: float | None = None) -> None:
        """Until these tensors, by default all, are restored and verified. They are read first."""
        wanted = self._known(self.tensors if names is None else [names] if isinstance(names, str) else names)
        with self._lock:
            questions = [(shard, tuple(keys)) for shard, keys in self._ledger.questions(wanted).items()]
            for shard, keys in questions:
                if (shard, keys) not in self._asked:
                    self._asked[shard, keys] = self._actors.call(shard, "report", keys)
            calls = [self._asked[question] for question in questions]
        answers = self._results(calls, timeout)
        reports = {
            (shard, key): report
            for (shard, keys), answer in zip(questions, answers, strict=True)
            for key, report in zip(keys, answer, strict=True)
        }
        with self._lock:
            for question in questions:
                self._asked.pop(question, None)
            failures, overflows = self._ledger.judge(reports)
        if overflows and self._warns:
            warn_of_overflows(self._path, overflows)
        if failures := {name: failures[name] for name in wanted if name in failures}:
            raise combine_failures(failures, len(wanted))

    def ready(self, name: str) -> bool:
        """Whether a tensor has been restored and verified, told within a moment. Raises if it has failed."""
        try:
            self.wait([name], _READY_SECONDS)
        except TimeoutError:
            return False
        return True

    def gather(self, name: str, ids: npt.ArrayLike, timeout: float | None = None) -> Array:
        """What NumPy's `tensor[ids]` gives for integers. Waits for this tensor only."""
        self._known([name])
        dtype, shape, _ = self.tensors[name]
        with located(self._path, name):
            rows = _checked_rows(ids, shape)
        flat, holdings = rows.reshape(-1), self._layout.holdings[name]
        firsts = [held.start if held else 0 for _, held in holdings]
        owners = np.searchsorted(firsts, flat, side="right") - 1
        places = {owner: np.flatnonzero(owners == owner) for owner in np.unique(owners).tolist()}
        wanted = {holdings[owner].shard: flat[where] - firsts[owner] for owner, where in places.items()}
        out = np.empty((flat.size, *shape[1:]), dtype)
        for where, values in zip(places.values(), self._take(name, wanted, timeout), strict=True):
            out[where] = values
        return out.reshape(rows.shape + shape[1:])

    def read(self, name: str, timeout: float | None = None) -> Array:
        """A copy of a whole tensor, which must fit this process."""
        self._known([name])
        parts = self._take(name, {shard: None for shard, _ in self._layout.holdings[name]}, timeout)
        return parts[0].copy() if len(parts) == 1 else np.concatenate(parts)

    def _take(self, name: str, wanted: Mapping[int, Array | None], timeout: float | None) -> list[Array]:
        started = time.monotonic()
        self.wait([name], timeout)
        calls = [self._actors.call(shard, "take", name, rows) for shard, rows in wanted.items()]
        answers = self._results(calls, timeout and max(0, started + timeout - time.monotonic()))
        for shard, (report, _) in zip(wanted, answers, strict=True):
            self._ledger.confirm(name, shard, report)
        return [values for _, values in answers]

    def _results(self, calls: list[Any], timeout: float | None) -> list[Any]:
        try:
            with located(self._path):
                return self._actors.results(calls, timeout)
        finally:
            self._check_open()

    def _known(self, names: Iterable[str]) -> list[str]:
        self._check_open()
        wanted = list(dict.fromkeys(names))
        if unknown := [name for name in wanted if name not in self.tensors]:
            raise TensorNotFoundError(
                "; ".join(describe_unknown(unknown, self.tensors)) + ".", path=self._path
            )
        return wanted

    def _check_open(self) -> None:
        if self._is_closed:
            raise RestoreCancelledError("the shards have been closed.", path=self._path) from None

    def close(self) -> None:
        """End the actors, which frees their memory. Calls that are waiting fail."""
        if not self._is_closed:
            self._is_closed = True
            self._actors.end()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Sharded {self._path!r}: {len(self.tensors):,} tensors on {len(self.actors)} shards>"


def _checked_rows(ids: npt.ArrayLike, shape: tuple[int, ...]) -> Array:
    rows = np.asarray(ids)
    if not shape:
        raise MismatchError("a scalar has no rows to gather. Use read().")
    if rows.size and rows.dtype.kind not in "iu":
        raise MismatchError(f"ids must be integers, not {rows.dtype}.")
    for extreme in (int(rows.min()), int(rows.max())) if rows.size else ():
        if not -shape[0] <= extreme < shape[0]:
            raise MismatchError(f"id {extreme} is out of bounds for its {shape[0]:,} rows.")
    rows = rows.astype(np.int64)
    return np.where(rows < 0, rows + shape[0], rows)
