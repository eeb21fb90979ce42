"""One shard's part of a restore. Ray runs it as an actor, but it knows nothing of Ray.

Errors are returned and not raised, so that they reach the caller as they are.
"""

import dataclasses
import math
from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple

import formats
from formats.checkpoint import Checkpoint
from formats.dtypes import BY_NAME, Array
from formats.errors import CheckpointError, StorageError
from formats.layout.index import NO_FILE, Index, IndexBuilder, Piece
from restore.cluster.layout import Share, fingerprint
from restore.engine.destinations import Nowhere
from restore.engine.restore import Restore
from restore.errors import CastError, detached
from restore.request.items import from_items
from restore.request.options import Options
from restore.request.selection import Selection
from restore.runtime.combinators import when_all
from restore.runtime.future import TensorFuture
from restore.runtime.promise import Interest

GAPS = None
"""In place of a tensor's name, the shard's gaps."""


class PinnedSave(NamedTuple):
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


class ShardOutcome(NamedTuple):
    error: CheckpointError | None
    sums: tuple[Sum, ...] | None = None  # None if the bytes could not be read
    overflows: int = 0


class Shard:
    """It restores its share through an index of its own, which lists only the bytes that it is to read."""

    def __init__(self, origin: PinnedSave, share: Share, options: Options) -> None:
        """Starts the restore, because a restart runs nothing else."""
        self._futures: dict[str | None, list[TensorFuture]] = {}
        self._sources: dict[tuple[str | None, Piece], int] = {}  # of the pieces that the caller judges
        self._sums: dict[str | None, list[Sum]] = {}
        self._error: CheckpointError | None = None
        try:
            self._start(origin, share, options)
        except CheckpointError as error:
            self._error = detached(error)

    def _start(self, origin: PinnedSave, share: Share, options: Options) -> None:
        with ExitStack() as on_failure:
            checkpoint = on_failure.enter_context(formats.open(origin.path))
            if fingerprint(checkpoint.index, with_versions=origin.with_versions) != origin.fingerprint:
                raise StorageError(
                    "a shard finds another save here than the restore began with. Restore again.",
                    path=origin.path,
                )
            overflow = "ignore" if options.overflow == "warn" else options.overflow  # the caller warns
            options = dataclasses.replace(options, overflow=overflow, mmap=False, on_checksum=self._note_sum)
            own = _view(self._narrowed(checkpoint.index, share))
            self._restore = Restore(own, from_items(own.index, share.items), options)
            self._futures = {name: [future] for name, future in self._restore.start().items()}
            if share.gaps:
                gaps = dataclasses.replace(
                    options, on_checksum=lambda _, *found: self._note_sum(GAPS, *found)
                )
                unowned = _view(self._gaps(checkpoint.index, share))
                checks = Restore(unowned, Selection().request(unowned.index), gaps, Nowhere())
                self._futures[GAPS] = list(checks.start().values())
            on_failure.pop_all()
        everything = when_all(each for futures in self._futures.values() for each in futures)
        everything.add_done_callback(lambda _: checkpoint.close())

    def _narrowed(self, index: Index, share: Share) -> Index:
        """With only the share's rows of each tensor, so that no others are read to verify them."""
        table, irregular = index.table.copy(), dict(index.irregular)
        for name, rows in share.summed.items():
            row, kept = index.rows[name], []
            for number, piece in enumerate(index.pieces(row)):
                if part := _cut(piece, rows):
                    kept.append(part._replace(checksum=0) if index.guards else part)  # any gets it summed
                    self._sources[name, kept[-1]] = number
            irregular[row], table[row, 1] = tuple(kept), NO_FILE
        # Which bytes a decoder reads is unknown, so its shard has to check the guards whole.
        unsummed = (index.rows[item.key] for item in share.items if item.key not in share.summed)
        guards = index.guards if any(index.kind(row).nbytes for row in unsummed) else ()
        return dataclasses.replace(index, table=table, irregular=irregular, guards=guards, blocks={})

    def _gaps(self, index: Index, share: Share) -> Index:
        builder = IndexBuilder(index.format, index.path)
        for number, (guard, offset, length) in enumerate(share.gaps):
            piece = Piece(index.guards[guard].file, offset, length, (length,), checksum=0)
            builder.add(f"gap {number}", BY_NAME["uint8"], piece.shape, [piece])
            self._sources[GAPS, piece] = guard
        return dataclasses.replace(builder.build(), algorithm=index.algorithm)

    def _note_sum(self, name: str | None, piece: Piece, checksum: int) -> bool:
        """Returns whether the caller judges it. Otherwise the engine does."""
        if (source := self._sources.get((name, piece))) is not None:
            self._sums.setdefault(name, []).append(Sum(source, piece.offset, piece.length, checksum))
        return source is not None

    async def report(self, names: Sequence[str | None]) -> list[ShardOutcome]:
        """Once all of these have been read."""
        if self._error:
            return [ShardOutcome(self._error)] * len(names)
        interest = Interest.FIRST if len(names) < len(self._futures) else Interest.WAIT
        await when_all((each for name in names for each in self._futures[name]), interest)
        return [self._report(name) for name in names]

    def _report(self, name: str | None) -> ShardOutcome:
        error = next(filter(None, [future.exception() for future in self._futures[name]]), None)
        was_read = error is None or isinstance(error, CastError)
        sums = tuple(sorted(self._sums.get(name, ()))) if was_read else None
        return ShardOutcome(error, sums, self._restore.overflows.get(name, 0) if name is not None else 0)

    async def take(self, name: str, rows: Array | None) -> tuple[ShardOutcome, Array | None]:
        """Rows counted from this shard's first, with the checksums of the very bytes that they came from."""
        [report] = await self.report([name])
        if report.error:
            return report, None
        values = self._futures[name][0].result()
        return report, values if rows is None else values.take(rows, axis=0)


def _view(index: Index) -> Checkpoint:
    return Checkpoint(index, ExitStack())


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
