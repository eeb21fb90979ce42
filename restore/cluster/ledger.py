"""Joins the shards' partial checksums, and remembers which have passed."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

from formats.errors import CheckpointError, ChecksumError
from formats.layout.index import Piece
from formats.layout.reading import checksum_error
from restore.cluster.layout import Layout
from restore.cluster.shard import GAPS, ShardOutcome, Sum
from restore.errors import detached

Reports: TypeAlias = Mapping[tuple[int, str | None], ShardOutcome]
"""By shard and tensor."""


class Ledger:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._passed: dict[str, dict[int, tuple[Sum, ...] | None]] = {}  # by tensor, then by shard

    def questions(self, names: Iterable[str]) -> dict[int, list[str | None]]:
        """What each shard must report on, before these tensors can be judged."""
        layout, asked = self._layout, defaultdict[int, list[str | None]](list)
        for name in self._affected(names):
            for holding in layout.holdings[name]:
                asked[holding.shard].append(name)
        for shard, share in enumerate(layout.shares if asked else ()):
            if share.gaps:
                asked[shard].append(GAPS)
        return dict(asked)

    def _affected(self, names: Iterable[str]) -> list[str]:
        waiting = [name for name in names if name not in self._passed]
        return list(self._layout.specs) if waiting and self._layout.guards else waiting

    def judge(self, reports: Reports) -> tuple[dict[str, CheckpointError], dict[str, int]]:
        """Takes the answers to `questions`. Gives the failures, and the overflows of what newly passed."""
        failures, overflows = {}, {}
        damage = self._check_guards(reports) if reports else None
        for name in dict.fromkeys(name for _, name in reports if name is not None):
            own = {shard: reports[shard, name] for shard, _ in self._layout.holdings[name]}
            error = next((report.error for report in own.values() if report.error), damage)
            if error := error or self._check_pieces(name, list(own.values())):
                failures[name] = detached(error, self._layout.index.path, name)
            elif name not in self._passed:
                self._passed[name] = {shard: report.sums for shard, report in own.items()}
                if count := sum(report.overflows for report in own.values()):
                    overflows[name] = count
        return failures, overflows

    def confirm(self, name: str, shard: int, report: ShardOutcome) -> None:
        """Raises unless a shard, which may have restarted, answers from the bytes that have passed."""
        if report.error:
            raise detached(report.error, self._layout.index.path, name)
        if report.sums != self._passed[name][shard]:
            raise ChecksumError(
                f"shard {shard} has restarted, and read other bytes than were verified. "
                + self._layout.index.damage_advice,
                path=self._layout.index.path,
                tensor=name,
            )

    def _check_pieces(self, name: str, reports: Sequence[ShardOutcome]) -> CheckpointError | None:
        layout = self._layout
        if name not in layout.shares[layout.holdings[name][0].shard].summed:
            return None  # its one shard has checked it
        by_piece = defaultdict[int, list[Sum]](list)
        for report in reports:
            for each in report.sums or ():
                by_piece[each.source].append(each)
        errors = (self._compare(piece, by_piece[number]) for number, piece in enumerate(layout.pieces(name)))
        return next(filter(None, errors), None)

    def _check_guards(self, reports: Reports) -> CheckpointError | None:
        if not self._layout.guards:
            return None
        by_guard = defaultdict[int | None, list[Sum]](list)
        for (_, name), report in reports.items():
            if report.sums is None and (name is GAPS or (name, 0) in self._layout.guarded):
                return report.error
            for each in report.sums or ():
                by_guard[
                    each.source if name is None else self._layout.guarded.get((name, each.source))
                ].append(each)
        errors = (self._compare(guard, by_guard[number]) for number, guard in enumerate(self._layout.guards))
        return next(filter(None, errors), None)

    def _compare(self, piece: Piece, sums: list[Sum]) -> CheckpointError | None:
        if piece.checksum is None:
            return None
        index, checksum = self._layout.index, 0
        for each in sorted(sums, key=lambda each: each.offset):
            checksum = index.algorithm.combine(checksum, each.checksum, each.length)
        return None if checksum == piece.checksum else checksum_error(piece, checksum, index.damage_advice)
