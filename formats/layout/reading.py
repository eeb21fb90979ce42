"""The one read path: plan the reads for a box of a tensor, and run each: fetch, checksum, decode, sink."""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from formats.dtypes import Array, DType, Shape
from formats.errors import ChecksumError, CorruptCheckpointError
from formats.layout import boxes, digests
from formats.layout.boxes import Box
from formats.layout.buffers import scratch
from formats.layout.index import Index, Piece, PieceTable
from formats.layout.sinks import PieceRouter, Sink
from formats.storage import cache
from formats.storage.threads import map_concurrently

_BYTES: DType = np.dtype(np.uint8)
_LEAST_GAP_BYTES = 128 << 10  # reading fewer costs less than one more read from Python does


class PieceRead(NamedTuple):
    """A piece, and what a request takes from it."""

    piece: Piece
    in_piece: Box
    in_result: Box
    number: int  # of the piece, among its tensor's


class Read:
    """One worker's share of a piece: runs of `count` elements, at each of `starts`."""

    __slots__ = ("checked", "checksum", "count", "dtype", "index", "piece", "placement", "starts", "verify")

    def __init__(
        self,
        index: Index,
        piece: Piece,
        dtype: DType,
        placement: PieceRouter | None,
        starts: Sequence[int],
        count: int,
        verify: bool,
        checked: Piece | None = None,
    ) -> None:
        self.index, self.piece, self.dtype, self.placement = index, piece, dtype, placement
        self.starts, self.count, self.verify = starts, count, verify
        self.checked = checked  # the checksummed range that it is a part of; a decoder checks its own
        self.checksum = 0  # of the bytes that it has read, if it verifies

    @property
    def nbytes(self) -> int:
        return (
            self.piece.length if self.piece.decoder else len(self.starts) * self.count * self.dtype.itemsize
        )

    def run(self) -> None:
        if self.piece.decoder:
            self._decode(self.piece.decoder(self.piece, self.verify))
            return
        placement = self.placement
        for first in self.starts:
            end = first + self.count
            if placement and (target := placement.bytes_of(first, end)) is not None:
                offset = self.piece.offset + first * self.dtype.itemsize
                self._fill_bytes(target.data, offset, placement.sink.is_fresh)
            else:
                self._fill_sink(first, end)

    def _fetch(self, memory: memoryview, offset: int) -> None:
        self.piece.file.read_into(memory, offset)
        if self.verify:
            self.checksum = self.index.algorithm.update(memory, self.checksum)

    def _fill_bytes(self, target: memoryview, offset: int, is_fresh: bool) -> None:
        """The OS is quickest at filling pages that it has just cleared. Our own copy suits any others."""
        file, copy = self.piece.file, self.index.algorithm.copy_and_update
        if is_fresh or copy is None or file.read_sizes.remote:
            self._fetch(target, offset)
            return
        for done in range(0, len(target), file.read_sizes.chunk_bytes):
            part = target[done : done + file.read_sizes.chunk_bytes]
            chunk = scratch(len(part)).data
            file.read_into(chunk, offset + done)
            self.checksum = copy(part, chunk, self.checksum)

    def _fill_sink(self, start: int, end: int) -> None:
        piece, itemsize = self.piece, self.dtype.itemsize
        step = max(1, piece.file.read_sizes.chunk_bytes // itemsize)
        for first in range(start, end, step):
            chunk = scratch(min(step, end - first) * itemsize)
            self._fetch(chunk.data, piece.offset + first * itemsize)
            if not self.placement:
                continue
            if piece.swapped:
                # The two halves of a complex number are swapped separately.
                chunk.view(f"u{itemsize // 2 if self.dtype.kind == 'c' else itemsize}").byteswap(inplace=True)
            self.placement.put(chunk.view(self.dtype), first)

    def _decode(self, runs: Iterator[Array]) -> None:
        position = 0
        for values in runs:
            if self.placement:
                self.placement.put(values, position)
            position += len(values)
        if position != self.count:
            raise CorruptCheckpointError(
                f"{position:,} values are stored for shape {self.piece.shape}. The file is damaged.",
                path=self.piece.file.path,
            )


def find_parts(index: Index, row: int, box: Box) -> list[PieceRead]:
    """The pieces that a box meets. Call it before allocating: it proves that the file fills the box."""
    pieces = index.pieces(row)
    if not all(box):
        # Nothing is wanted, but an empty tensor still has a checksum.
        return [PieceRead(piece, box, box, number) for number, piece in enumerate(pieces) if 0 in piece.shape]
    numbers = pieces.grid.near(box) if isinstance(pieces, PieceTable) else range(len(pieces))
    near = [pieces[number] for number in numbers]
    shares = _shares(box, tuple([(piece.start, piece.shape) for piece in near]))
    if isinstance(shares, str):
        raise CorruptCheckpointError(
            f"{shares}. It was saved wrongly.", path=index.path, tensor=index.names[row]
        )
    return [PieceRead(near[at], in_piece, in_result, numbers[at]) for at, in_piece, in_result in shares]


@functools.lru_cache(maxsize=64)  # most tensors are cut as others are
def _shares(box: Box, places: Sequence[tuple[Shape | None, Shape]]) -> list[tuple[int, Box, Box]] | str:
    """Each place that meets the box, by its number, and what they share; or why they do not fill it."""
    met = (boxes.meet(box, boxes.box_at(*place)) for place in places)
    shares, shape = [(at, *share) for at, share in enumerate(met) if share], boxes.box_shape(box)
    covered = sum(math.prod(boxes.box_shape(in_result)) for _, _, in_result in shares)
    if covered < math.prod(shape):
        return f"its stored pieces hold only {covered:,} of the {math.prod(shape):,} values asked for"
    if len(shares) > 1 and not boxes.tiles((in_result for _, _, in_result in shares), shape):
        return "its stored pieces overlap"
    return shares


def plan(
    index: Index,
    row: int,
    parts: Sequence[PieceRead],
    sink: Sink,
    *,
    verify: bool,
    split_bytes: int | None = None,
) -> list[Read]:
    """Reads that may run in any order, on any threads. After them all, compare their `found_checksums`."""
    dtype = index.kind(row).stored.dtype
    reads = []
    for piece, in_piece, in_result, _ in parts:
        if verify:
            digests.confirm(piece.file)  # a decoder may have taken its values with the index
        placement = PieceRouter(sink, piece, in_piece, in_result) if sink.out.size else None
        reads += plan_piece(index, piece, dtype, placement, verify=verify, split_bytes=split_bytes)
    return reads


def plan_guards(index: Index, split_bytes: int | None = None) -> list[Read]:
    """Reads that check the ranges which vouch for all the tensors."""
    guards = (guard._replace(shape=(guard.length,)) for guard in index.guards)
    return [
        read
        for guard in guards
        for read in plan_piece(index, guard, _BYTES, None, verify=True, split_bytes=split_bytes)
    ]


def plan_piece(
    index: Index,
    piece: Piece,
    dtype: DType,
    placement: PieceRouter | None,
    *,
    verify: bool,
    split_bytes: int | None = None,
) -> list[Read]:
    """Without a placement, the reads only check the piece."""
    total = math.prod(piece.shape)
    if piece.decoder:
        return [Read(index, piece, dtype, placement, (0,), total, verify)]
    span = placement.span if placement else range(total)
    first, end = span.start * dtype.itemsize, span.stop * dtype.itemsize
    checked = index.checked_range(piece, first, end) if verify else None
    gap = max(piece.file.read_sizes.gap_bytes, _LEAST_GAP_BYTES) // dtype.itemsize

    def reads(
        piece: Piece, dtype: DType, placement: PieceRouter | None, starts: Sequence[int], count: int
    ) -> list[Read]:
        share = max(1, (split_bytes or piece.file.read_sizes.split_bytes) // dtype.itemsize)
        shares: list[tuple[Sequence[int], int]]
        if count > share:
            shares = [
                ((at + done,), min(share, count - done)) for at in starts for done in range(0, count, share)
            ]
        else:
            # Each run is a read of its own, which in a bucket is a round trip.
            together = 1 if piece.file.read_sizes.remote else max(1, share // (count + gap))
            shares = [(starts[at : at + together], count) for at in range(0, len(starts), together)]
        return [Read(index, piece, dtype, placement, *each, bool(checked), checked) for each in shares]

    if not checked:
        return reads(piece, dtype, placement, *(placement.runs(gap) if placement else ((0,), total)))
    # What lies around the wanted elements is read only for its checksum.
    before, after = (
        piece.offset + first - checked.offset,
        checked.offset + checked.length - piece.offset - end,
    )
    return [
        *(reads(checked, _BYTES, None, (0,), before) if before else ()),
        *reads(piece, dtype, placement, (span.start,), len(span)),
        *(reads(checked, _BYTES, None, (checked.length - after,), after) if after else ()),
    ]


def found_checksums(reads: Sequence[Read]) -> Iterator[tuple[Piece, int]]:
    """Each checksummed range of finished reads, given in planned order, with the checksum found."""
    checksum = done = 0
    for read in reads:
        if read.checked:
            checksum = (
                read.index.algorithm.combine(checksum, read.checksum, read.nbytes) if done else read.checksum
            )
            done += read.nbytes
            if done == read.checked.length:
                yield read.checked, checksum
                done = 0


def run_reads(reads: Sequence[Read]) -> None:
    is_remote = bool(reads) and reads[0].piece.file.read_sizes.remote
    map_concurrently(Read.run, reads, 16 if is_remote else 1)
    for checked, found in found_checksums(reads):
        if found != checked.checksum:
            forget_cached([checked])
            raise checksum_error(checked, found, reads[0].index.damage_advice)


def forget_cached(pieces: Iterable[Piece]) -> bool:
    """Take damaged pieces out of the host's cache. False if none came from there."""
    files = ((x.file.raw if isinstance(x.file, digests.VouchedFile) else x.file, x) for x in pieces)
    return sum(cache.forget(file, piece.offset, piece.length) for file, piece in files) > 0


def checksum_error(piece: Piece, found: int, advice: str) -> ChecksumError:
    return ChecksumError(
        f"checksum mismatch in the {piece.length:,} bytes at offset {piece.offset:,} "
        f"(stored {piece.checksum:08x}, computed {found:08x}). {advice}",
        path=piece.file.path,
    )
