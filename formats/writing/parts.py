"""Saves one bundle from many processes. Each writes a data file of its own, and one commits them all.

Tickets and parts are plain tuples that can be pickled. Carrying them between processes is the caller's job.
"""

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeAlias

from formats import storage
from formats.codecs.bundle import partitions, writer
from formats.codecs.bundle.names import shard_path
from formats.codecs.bundle.partitions import PlacedBox
from formats.codecs.bundle.writer import IndexRecord
from formats.codecs.writer import Feed
from formats.dtypes import Array
from formats.errors import MismatchError, located
from formats.layout.boxes import Box, box_at, box_shape
from formats.layout.index import TensorInfo
from formats.storage import sums
from formats.writing import check_replaceable, check_tensors


class Ticket(NamedTuple):
    """Lets another process write into a save, until that is committed or given up."""

    prefix: str
    token: str  # the stage's
    ranks: int
    shard_count: int  # one more than `ranks`, if the bundle that is being replaced has those file names


class Part(NamedTuple):
    """What one rank has written."""

    token: str
    rank: int
    records: list[IndexRecord]
    boxes: list[PlacedBox]


Gather: TypeAlias = Callable[[Ticket], Sequence[Part]]
"""Has every rank call `write_part` with the ticket, and returns their parts."""


def save(prefix: str, ranks: int, gather: Gather, *, overwrite: bool = False) -> None:
    """Call this in one process. It commits only if the ranks' boxes tile every tensor."""
    with located(prefix), storage.stage(prefix) as stage:
        check_replaceable(prefix, "bundle", overwrite)
        name, count = storage.split(prefix)[1], writer.count_shards(prefix, ranks)
        stage.expect([shard_path(name, rank, count) for rank in range(ranks)])
        parts = gather(ticket := Ticket(prefix, stage.token, ranks, count))
        _check_complete(ticket, parts)
        records = partitions.join(
            (record for part in parts for record in part.records),
            (each for part in parts for each in part.boxes),
        )
        for padding in range(ranks, count):
            storage.create_file(stage, shard_path(name, padding, count), b"")
        writer.write_index(stage, name, count, records)
        with sums.withdrawn([prefix], are_prefixes=True):
            stage.commit(overwrite=overwrite)
        writer.delete_shards(prefix, but_of=count)


def write_part(
    ticket: Ticket,
    rank: int,
    infos: Sequence[TensorInfo],
    arrays: Iterable[Array],
    boxes: Sequence[Box | None] | None = None,
) -> Part:
    """Write this rank's data file, durably.

    Each info describes a whole tensor, and its array is the box of it at the same position, or all of it for
    None. A name may come several times. Over all ranks, each element must be written exactly once.
    """
    with located(ticket.prefix):
        check_tensors(ticket.prefix, "bundle", list({info.name: info for info in infos}.values()), writer)
        if not 0 <= rank < ticket.ranks:
            raise MismatchError(f"rank {rank} is not one of this save's {ticket.ranks}.")
        placed = [
            partitions.place(info, box_at(None, info.shape) if box is None else box)
            for info, box in zip(infos, boxes or [None] * len(infos), strict=True)
        ]
        feed = Feed.of(
            [_describe_box(info, each.box) for info, each in zip(infos, placed, strict=True)], arrays
        )
        name = storage.split(ticket.prefix)[1]

        def attempt() -> list[IndexRecord]:
            with storage.join_stage(ticket.prefix, ticket.token) as stage:
                keys = map(partitions.key_of, placed)
                return writer.write_shard(stage, name, rank, ticket.shard_count, feed, keys)

        return Part(ticket.token, rank, feed.with_restarts(attempt), placed)


def _check_complete(ticket: Ticket, parts: Sequence[Part]) -> None:
    missing = set(range(ticket.ranks)) - {part.rank for part in parts if part.token == ticket.token}
    if missing or len(parts) != ticket.ranks:
        raise MismatchError(
            f"the save needs one part from each of its {ticket.ranks} ranks, and got {len(parts)}. "
            f"Ranks that have none: {sorted(missing)[:20]}."
        )


def _describe_box(whole: TensorInfo, box: Box) -> TensorInfo:
    shape = box_shape(box)
    nbytes = whole.nbytes * math.prod(shape) // max(1, math.prod(whole.shape))
    return dataclasses.replace(whole, shape=shape, nbytes=nbytes)
