"""Checks every byte of a checkpoint in parallel, and keeps none of them."""

import functools
from collections.abc import Sequence

import numpy as np

from formats.checkpoint import Checkpoint
from formats.dtypes import Array, DType, Shape, is_floating
from formats.layout import boxes, reading
from formats.layout.boxes import Slices
from formats.layout.buffers import scratch
from formats.layout.index import Column, Index
from formats.layout.sinks import Sink
from restore.engine.job import Job, Unit, pace_of
from restore.futures import Spec
from restore.grouping import group_slots
from restore.options import Options
from restore.preparing import tensors_of
from restore.tensors import Tensors
from restore.work import CheckWork, Results, Step, span_bytes

_COUNT: DType = np.dtype(np.int64)


def verify(checkpoint: Checkpoint, *, finite: bool = False) -> Tensors:
    """A future per tensor, which fails if it is damaged. With `finite`, it counts NaNs and infinities."""
    index = checkpoint.index
    rows, pace = np.arange(len(index.names)), pace_of(checkpoint)
    groups = group_slots(index, rows, index.lengths, np.ones(len(rows), bool), pace, pace.split_bytes)
    units = [
        Unit(
            [index.names[row] for row in group.tolist()],
            functools.partial(_TensorCheck if len(group) == 1 else _NeighboursCheck, index, group, finite),
        )
        for group in groups
    ]
    job = Job(checkpoint, units, Options(), owns_checkpoint=False)
    specs = [Spec(_COUNT, (), index.info(row).nbytes) for row in rows.tolist()]
    tensors = tensors_of(job, index.names, specs, groups, units)
    job.start()
    return tensors


def _count_non_finite(values: Array) -> int:
    if not is_floating(values.dtype) and values.dtype.kind != "c":
        return 0
    with np.errstate(all="ignore"):
        return values.size - int(np.count_nonzero(np.isfinite(values)))


class _CountingSink(Sink):
    verbatim = False

    def __init__(self, shape: Shape, finite: bool) -> None:
        super().__init__(np.broadcast_to(False, shape))
        self._finite = finite
        self.counts: list[int] = []

    def put_run(self, values: Array, first: int) -> None:
        if self._finite and (count := _count_non_finite(values)):
            self.counts.append(count)

    def put_block(self, values: Array, where: Slices) -> None:
        self.put_run(values, 0)


class _TensorCheck(CheckWork):
    def __init__(self, index: Index, rows: Column, finite: bool) -> None:
        row = int(rows[0])
        shape = index.kind(row).shape
        parts = reading.find_parts(index, row, boxes.box_at(None, shape))
        self._sink = _CountingSink(shape, finite)
        super().__init__(reading.plan(index, row, parts, self._sink, verify=True))

    def results(self) -> Results:
        return super().results()._replace(arrays=[np.array(sum(self._sink.counts), _COUNT)])


class _NeighboursCheck:
    def __init__(self, index: Index, rows: Column, finite: bool) -> None:
        self._index, self._rows, self._finite = index, rows, finite
        self.nbytes = span_bytes(index, rows)

    @property
    def steps(self) -> Sequence[Step]:
        return (self,)

    def run(self) -> None:
        index, rows, stored = self._index, self._rows, scratch(self.nbytes)
        errors = reading.read_neighbours(index, rows, stored, verify=True)
        counts = [np.zeros((), _COUNT)] * len(rows)
        for position, row in enumerate(rows.tolist() if self._finite else ()):
            values = stored[index.offsets[row] - index.offsets[rows[0]] :][: index.lengths[row]]
            counts[position] = np.array(_count_non_finite(values.view(index.kind(row).stored.dtype)), _COUNT)
        self._results = Results(counts, errors, {})

    def results(self) -> Results:
        return self._results
