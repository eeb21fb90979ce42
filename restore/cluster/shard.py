"""One shard's part of a restore. Ray runs it as an actor, but it knows nothing of Ray.

Errors are returned and not raised, so that they reach the caller as they are.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import NamedTuple

import formats
from formats.dtypes import Array
from formats.errors import CheckpointError, StorageError
from formats.layout import reading
from formats.layout.index import NO_FILE, Index, Piece
from restore.cluster.layout import Gap, Share, fingerprint
from restore.engine.job import Job, Unit, split_bytes_for
from restore.errors import detached
from restore.futures import Failure, Interest, Promise, suspend
from restore.options import Options
from restore.preparing import make_units
from restore.request import from_items
from restore.work import CheckWork, Results, Work

GAPS = None
"""In place of a tensor's name, the shard's gaps."""


class Origin(NamedTuple):
    """The one save that every shard must read, also after a restart."""

    path: str
    fingerprint: bytes
    with_versions: bool


class Sum(NamedTuple):
    """The checksum of a range that a shard has read."""

    source: int  # which of the tensor's pieces, or for a gap, which guard
    offset: int
    length: int
    checksum: int


class Report(NamedTuple):
    error: CheckpointError | None
    sums: tuple[Sum, ...] | None = None  # None if the bytes could not be read
    overflows: int = 0


class _Observed:
    """Work that shows its results, before the engine judges them."""

    def __init__(self, begin: Callable[[], Work], observe: Callable[[Work], Results]) -> None:
        self._work, self._observe = begin(), observe
        self.steps = self._work.steps

    def results(self) -> Results:
        return self._observe(self._work)


class Shard:
    def __init__(self, origin: Origin, share: Share, options: Options) -> None:
        """Starts the restore, because a restart runs nothing else."""
        self._places: dict[str | None, tuple[Promise, int]] = {}
        self._sources: dict[str | None, dict[Piece, int]] = {}  # pieces whose checksums the caller judges
        self._sums: dict[str | None, tuple[Sum, ...]] = {}
        self._overflows: dict[str | None, int] = {}
        self._error: CheckpointError | None = None
        try:
            self._start(origin, share, options)
        except CheckpointError as error:
            self._error = detached(error)

    def _start(self, origin: Origin, share: Share, options: Options) -> None:
        with ExitStack() as on_failure:
            checkpoint = on_failure.enter_context(formats.open(origin.path))
            index = checkpoint.index
            if fingerprint(index, with_versions=origin.with_versions) != origin.fingerprint:
                raise StorageError(
                    "a shard finds another save here than the restore began with. Restore again.",
                    path=origin.path,
                )
            for name, rows in share.summed.items():
                self._narrow(index, name, rows)
            _, units = make_units(checkpoint, from_items(index, share.items), options)
            if share.gaps:
                reads = self._plan_gaps(index, share.gaps, split_bytes_for(checkpoint, options))
                units.append(Unit([], functools.partial(CheckWork, reads)))
            for unit in units:
                observe = functools.partial(self._observe, unit.keys or [GAPS])
                unit.begin = functools.partial(_Observed, unit.begin, observe)
            # Which bytes a decoder reads is unknown, so its shard has to check the guards whole.
            unsummed = (index.rows[item.key] for item in share.items if item.key not in share.summed)
            if not any(index.kind(row).nbytes for row in unsummed):
                index.guards = ()
            if options.overflow == "warn":  # the caller warns
                options = dataclasses.replace(options, overflow="ignore")
            job = Job(checkpoint, units, options, owns_checkpoint=True)
            on_failure.pop_all()
        for unit in units:
            keys: Sequence[str | None] = unit.keys or [GAPS]
            self._places |= {key: (job.promise_of(unit), position) for position, key in enumerate(keys)}
        job.start()

    def _narrow(self, index: Index, name: str, rows: range | None) -> None:
        """Leave only these rows of a tensor in the index, so that no others are read to verify them."""
        row = index.rows[name]
        kept = self._sources[name] = {}
        for number, piece in enumerate(index.pieces(row)):
            if part := _cut(piece, rows):
                kept[part._replace(checksum=0) if index.guards else part] = (
                    number  # any checksum gets it summed
                )
        index.irregular[row], index.file_ids[row] = tuple(kept), NO_FILE

    def _plan_gaps(self, index: Index, gaps: Sequence[Gap], split_bytes: int) -> list[reading.Read]:
        pieces = self._sources[GAPS] = {
            index.guards[guard]._replace(offset=offset, length=length, shape=(length,)): guard
            for guard, offset, length in gaps
        }
        return reading.plan_guards(dataclasses.replace(index, guards=tuple(pieces)), split_bytes)

    def _observe(self, keys: Sequence[str | None], work: Work) -> Results:
        """On a worker, once the reads of a unit have ended."""
        sources = self._sources.get(keys[0], {})
        checksums: dict[Piece, int] = {}
        for read in work.steps if sources else ():
            if isinstance(read, reading.Read) and read.verify:
                before = checksums.get(read.piece, 0)
                checksums[read.piece] = read.index.algorithm.combine(before, read.checksum, read.nbytes)
                read.verify = False  # or a part would be compared with the checksum of the whole
        results = work.results()
        sums = (Sum(sources[piece], piece.offset, piece.length, each) for piece, each in checksums.items())
        self._sums |= dict.fromkeys(keys, tuple(sums))
        self._overflows |= {keys[position]: count for position, count in results.overflows.items()}
        return results

    async def report(self, names: Sequence[str | None]) -> list[Report]:
        """Once all of these have been read."""
        if self._error:
            return [Report(self._error)] * len(names)
        promises = list({self._places[name][0]: None for name in names})
        await suspend(promises, Interest.FIRST if len(names) < len(self._places) else Interest.WAIT)
        reports = []
        for name in names:
            outcome = self._outcome(name)
            error = outcome.retrieve() if isinstance(outcome, Failure) else None
            reports.append(Report(error, self._sums.get(name), self._overflows.get(name, 0)))
        return reports

    async def take(self, name: str, rows: Array | None) -> tuple[Report, Array | None]:
        """Rows counted from this shard's first, with the checksums of the very bytes that they came from."""
        [report] = await self.report([name])
        outcome = None if report.error else self._outcome(name)
        if outcome is None or isinstance(outcome, Failure):
            return report, None
        return report, outcome if rows is None else outcome.take(rows, axis=0)

    def _outcome(self, name: str | None) -> Array | Failure:
        promise, position = self._places[name]
        return (promise.outcomes or ())[position]


def _cut(piece: Piece, rows: range | None) -> Piece | None:
    """The part of a plain piece that lies in these rows of its tensor."""
    if rows is None:
        return piece
    start = piece.start or (0,) * len(piece.shape)
    first, end = max(rows.start, start[0]), min(rows.stop, start[0] + piece.shape[0])
    if first >= end or not math.prod(piece.shape):
        return None
    row_bytes = piece.length // piece.shape[0]
    return piece._replace(
        offset=piece.offset + (first - start[0]) * row_bytes,
        length=(end - first) * row_bytes,
        shape=(end - first, *piece.shape[1:]),
        start=(first, *start[1:]),
    )
