"""The index of a 10 TB step of 1,024 ranks. Its data files are holes, so nothing here reads a tensor."""

import math
import os
import pickle
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.harness import MIB, Process, Row, status_bytes
from formats import storage
from formats.checksums import mask
from formats.codecs.bundle import blocks, partitions, writer
from formats.codecs.bundle.names import shard_path
from formats.codecs.bundle.partitions import PlacedBox
from formats.layout.boxes import Box, box_at
from formats.writing import parts
from restore.interface import Leaf, Options, Policy, match, open_catalogue, plan

_RANKS, _TENSORS = 1024, 1000
_SLICE = (300, 8192)  # of float32
_SHAPE = (_RANKS * _SLICE[0], _SLICE[1])
_SLICE_BYTES = math.prod(_SLICE) * 4
_NAMES = [f"optimizer.state.model.layers.{number // 8}.mlp.{number % 8}.weight" for number in range(_TENSORS)]


def run(directory: Path, repeats: int) -> list[Row]:
    """Once, since that takes most of a minute."""
    rows = []
    for measure in (_commit, _resume):
        with Process() as process:
            rows += process(measure, str(directory / "step"))
    return rows


def _timed(call: Callable[[], Any]) -> tuple[Any, list[float]]:
    started = time.process_time()
    return call(), [time.process_time() - started]


def _part(ticket: parts.Ticket, rank: int) -> parts.Part:
    """What `write_part` would give."""
    checksum, packed = blocks.pack(_SLICE_BYTES, range(blocks.block_count(_SLICE_BYTES)))
    box = box_at((rank * _SLICE[0], 0), _SLICE)
    placed, where = [PlacedBox(name, "float32", _SHAPE, box) for name in _NAMES], {"crc32c": mask(checksum)}
    where |= {"shard_id": rank, "size": _SLICE_BYTES}
    records = [
        (
            partitions.key_of(each),
            writer.encode_entry("float32", _SLICE, offset=at * _SLICE_BYTES, **where),
            packed,
        )
        for at, each in enumerate(placed)
    ]
    name = shard_path("step", rank, _RANKS)
    with storage.join_stage(ticket.prefix, ticket.token) as stage, stage.create(name) as sink:
        sink.truncate(_TENSORS * _SLICE_BYTES)
    return parts.Part(ticket.token, rank, records, placed)


def _commit(prefix: str) -> list[Row]:
    gathered = []

    def gather(ticket: parts.Ticket) -> list[parts.Part]:
        sent = [pickle.dumps(_part(ticket, rank)) for rank in range(_RANKS)]
        gathered.append(time.process_time())
        return list(map(pickle.loads, sent))

    parts.save(prefix, _RANKS, gather)
    return [
        Row(
            "one rank joins 1,024,000 slices, and writes the index", [time.process_time() - gathered[0]], "s"
        ),
        Row("that index", [os.path.getsize(f"{prefix}.index") / MIB], "MiB"),
    ]


def _resume(prefix: str) -> list[Row]:
    before, options = len(os.listdir("/proc/self/fd")), Options(memory_limit=1 << 40)
    catalogue, seconds = _timed(lambda: open_catalogue(prefix, options))
    rows = [
        Row("a rank opens it", seconds, "s", at_most=5),
        Row("that rank's peak memory", [status_bytes("VmHWM") / MIB], "MiB"),
    ]

    def planned(box: Box) -> Any:
        leaves = [Leaf([name], boxes=[box]) for name in _NAMES]
        return plan(match(catalogue, leaves, Policy()), options)

    for case, count in (("the same 1,024 ranks", _SLICE[0]), ("768 ranks", _SHAPE[0] // 768)):
        restore, seconds = _timed(lambda count=count: planned(box_at((701 * count, 0), (count, _SLICE[1]))))
        rows.append(Row(f"it plans its rows, for {case}", seconds, "s", at_most=1))
        restore.abandon()
    return [*rows, Row("files that it has open", [len(os.listdir("/proc/self/fd")) - before], "", at_most=4)]
