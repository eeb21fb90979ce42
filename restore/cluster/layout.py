"""Decides which shard holds which rows. It needs only the index."""

import hashlib
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from formats.layout.index import Index, Piece
from restore.request.items import Item, Request
from restore.runtime.future import Spec

_LARGEST_WHOLE_FRACTION = 1 / 16  # of a shard's share, which bounds how uneven the shares get
_GAP_BYTES = 64 << 20


class Holding(NamedTuple):
    shard: int
    rows: range | None  # None is the whole tensor


class Gap(NamedTuple):
    """Bytes that a guard covers, and that belong to no tensor being restored."""

    guard: int
    offset: int
    length: int


@dataclass
class Share:
    """What one shard is told. It is all that a restarted shard knows."""

    items: list[Item] = field(default_factory=list)
    summed: dict[str, range | None] = field(default_factory=dict)
    """The tensors, and their rows, whose checksums span several shards."""
    gaps: list[Gap] = field(default_factory=list)
    nbytes: int = 0


class Layout:
    def __init__(self, index: Index, request: Request, shards: int, *, verify: bool) -> None:
        self.index, self.verify = index, verify
        self.guards = index.guards if verify else ()
        self.specs: dict[str, Spec] = {
            name: Spec(recipe.dtype, recipe.shape, recipe.nbytes)
            for name, recipe in zip(request.names, request.recipes, strict=True)
        }
        self.holdings: dict[str, list[Holding]] = {}
        self.shares = [Share() for _ in range(shards)]
        self.guarded: dict[tuple[str, int], int] = {}
        """By tensor and piece: the guard that is made up of it, of others, and of the gaps."""
        self._recipes = dict(zip(request.names, request.recipes, strict=True))
        self._spread()
        for number, guard in enumerate(self.guards):
            for gap, share in zip(self._tile(number, guard), itertools.cycle(self.shares)):
                share.gaps.append(gap)

    def pieces(self, name: str) -> Sequence[Piece]:
        return self.index.pieces(self.index.rows[name])

    def _is_divisible(self, name: str) -> bool:
        """Whether any of its rows are plain ranges of bytes."""
        is_plain = not any(piece.decoder or piece.transposed for piece in self.pieces(name))
        return is_plain and not self._recipes[name].dequantize and 0 not in self.specs[name].shape

    def _spread(self) -> None:
        sizes = {name: recipe.result_bytes for name, recipe in self._recipes.items()}
        fair = sum(sizes.values()) / len(self.shares)
        large = [name for name in sizes if sizes[name] > fair * _LARGEST_WHOLE_FRACTION]
        # What cannot be cut goes first, so that the rest can even it out.
        for name in sorted(large, key=lambda name: (self._can_cut(name), -sizes[name])):
            by_load = sorted(range(len(self.shares)), key=lambda shard: self.shares[shard].nbytes)
            if not self._can_cut(name):
                self._assign(name, by_load[0], None)
                continue
            count = self.specs[name].shape[0]
            counts = _level([share.nbytes for share in self.shares], count, sizes[name] / count)
            for shard, (first, end) in enumerate(itertools.pairwise(itertools.accumulate(counts, initial=0))):
                if first < end:
                    self._assign(name, shard, range(first, end))
        # Small neighbours stay together, where they share reads.
        shard = 0
        for name in sorted((name for name in sizes if name not in self.holdings), key=self._file_order):
            while shard + 1 < len(self.shares) and self.shares[shard].nbytes + sizes[name] / 2 > fair:
                shard += 1
            self._assign(name, shard, None)

    def _can_cut(self, name: str) -> bool:
        return self._is_divisible(name) and math.prod(self.specs[name].shape[:1]) > 1

    def _file_order(self, name: str) -> list[tuple[str, int]]:
        return [(piece.file.path, piece.offset) for piece in self.pieces(name)[:1]]

    def _assign(self, name: str, shard: int, rows: range | None) -> None:
        recipe, share = self._recipes[name], self.shares[shard]
        self.holdings.setdefault(name, []).append(Holding(shard, rows))
        wanted = None if rows is None else slice(rows.start, rows.stop)
        share.items.append(Item(name, name, recipe.dtype, recipe.truncate, index=wanted))
        share.nbytes += recipe.result_bytes * len(rows) // recipe.shape[0] if rows else recipe.result_bytes
        if self.verify and (rows or (self.guards and self._is_divisible(name))):
            share.summed[name] = rows

    def _tile(self, number: int, guard: Piece) -> Iterator[Gap]:
        """Make up a guard's range from pieces that are read anyway, and yield what they leave."""
        position, end = guard.offset, guard.offset + guard.length
        inside = sorted(
            (piece.offset, piece.length, name, place)
            for name in filter(self._is_divisible, self.specs)
            for place, piece in enumerate(self.pieces(name))
            if piece.file is guard.file and piece.offset + piece.length <= end
        )
        for offset, length, name, place in inside:
            if offset >= position:
                yield from _gaps(number, position, offset)
                self.guarded[name, place] = number
                position = offset + length
        yield from _gaps(number, position, end)


def _gaps(guard: int, first: int, end: int) -> Iterator[Gap]:
    return (Gap(guard, offset, min(_GAP_BYTES, end - offset)) for offset in range(first, end, _GAP_BYTES))


def _level(loads: Sequence[int], count: int, row_bytes: float) -> list[int]:
    """How many of `count` rows each shard takes, to bring the emptiest ones to one level."""
    order = sorted(range(len(loads)), key=loads.__getitem__)
    totals = itertools.accumulate(loads[shard] for shard in order)
    level = min((total + count * row_bytes) / filled for filled, total in enumerate(totals, 1))
    wanted = [max(0.0, level - load) / row_bytes for load in loads]
    counts = [int(each) for each in wanted]
    for shard in sorted(order, key=lambda shard: counts[shard] - wanted[shard])[: count - sum(counts)]:
        counts[shard] += 1
    return counts


def fingerprint(index: Index, *, with_versions: bool) -> bytes:
    """Tells one save from another. Checksums do that for any copy of it; without them, file versions must."""
    pieces = [(row, piece) for row, held in index.irregular.items() for piece in held]
    pieces += [(-1, guard) for guard in index.guards]
    described = (
        index.names,
        [(kind.stored.name, kind.shape) for kind in index.kinds],
        [(row, each.offset, each.length, each.start, each.shape, each.checksum) for row, each in pieces],
        [file.digests[0].sha256 for file in index.vouched],
        [file.version for file in index.files] if with_versions else None,
    )
    return hashlib.sha256(ascii(described).encode() + index.table.tobytes()).digest()
