"""Units that no rows describe, which `formats` plans and reads."""

import threading
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from formats.dtypes import OBJECT, byte_view
from formats.layout import boxes, reading
from formats.layout.index import Column
from formats.layout.sinks import Sink
from restore.engine.destinations import FileView, ResultMemory, Stream
from restore.engine.memory import allocate
from restore.engine.sinks import CastSink, CountingSink, count_non_finite
from restore.engine.units import Context, Findings, Turn, Unit

_STAGED_BYTES = 2 << 20


class PieceUnit(Unit):
    """One tensor that is decoded, scattered or lazy. The first of its steps to run plans its reads.

    Its steps are only seats for workers, which all take reads from one list.
    """

    def __init__(self, context: Context, slots: Column, outputs: Mapping[int, ResultMemory]) -> None:
        super().__init__(context, slots, outputs)
        self._recipe = context.request.recipe(slots[0])
        self.reset()

    def reset(self) -> None:
        self._planning = threading.Lock()
        self._reads: Sequence[reading.Read] = ()
        self._unread: deque[reading.Read] | None = None
        self._sizes_read: list[int] = []
        self._total_bytes = 0

    def fraction(self) -> float:
        return sum(self._sizes_read) / self._total_bytes if self._total_bytes else 0.0

    def run(self, turn: Turn) -> tuple[int, bool]:
        with self._planning:
            if self._unread is None:
                self._reads = self._plan()
                self._unread, self._total_bytes = deque(self._reads), sum(each.nbytes for each in self._reads)
        try:
            read = self._unread.popleft()
        except IndexError:
            return 0, True
        read.run()
        self._sizes_read.append(read.nbytes)
        return read.nbytes, not self._unread

    def _plan(self) -> list[reading.Read]:
        context, recipe = self.context, self._recipe
        index, row = context.index, context.request.rows.item(self.slots[0])
        if recipe.dequantize:
            index, row = index.dequantized(row, recipe.source.dtype), 0
        box = boxes.box_at(None, index.kind(row).shape) if recipe.box is None else recipe.box
        parts = reading.find_parts(index, row, box)
        self._sink = self._make_sink(boxes.box_shape(box))
        verify = context.options.verify
        return reading.plan(index, row, parts, self._sink, verify=verify, split_bytes=context.read_bytes)

    def _make_sink(self, shape: tuple[int, ...]) -> Sink:
        recipe, output = self._recipe, self.outputs.get(0)
        if not self.context.keeps_results:
            return CountingSink(shape, self.context.options.count_non_finite)
        if isinstance(output, np.ndarray):
            self._array = output.view()
        elif recipe.dtype == OBJECT:
            self._array = np.empty(recipe.shape, OBJECT)
        else:
            self._array = np.ndarray(recipe.shape, recipe.dtype, allocate(recipe.result_bytes))
        if recipe.is_cast:
            return CastSink(self._array.reshape(shape), recipe.source.dtype, recipe.truncate)
        return Sink(self._array.reshape(shape), is_fresh=not isinstance(output, np.ndarray))

    def findings(self) -> Findings:
        sink, options, findings = self._sink, self.context.options, Findings([None])
        for piece, checksum in reading.found_checksums(self._reads):
            self._compare(0, piece, checksum, findings)
        if isinstance(sink, CastSink) and sink.overflows:
            findings.overflows[0] = sum(sink.overflows)
        if isinstance(sink, CountingSink):
            counts = sink.total()
        else:
            counts = count_non_finite(self._array) if options.count_non_finite else (0, 0)
            self._array.setflags(write=options.writable)
            output = self.outputs.get(0)
            is_staged = output is not None and not isinstance(output, np.ndarray | FileView)
            findings.results = [self._send(output) if is_staged else self._array]  # type: ignore[arg-type]
        if any(counts):
            findings.non_finite[0] = counts
        return findings

    def _send(self, stream: Stream) -> Any:
        data = byte_view(self._array)
        for start in range(0, len(data), _STAGED_BYTES):
            part = data[start : start + _STAGED_BYTES]
            with stream.window(start, len(part)) as out:
                out[:] = part
        return stream.close()
