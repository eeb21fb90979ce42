"""Where the elements of a read go."""

import math
from collections.abc import Sequence

from formats.dtypes import Array, byte_view
from formats.layout import boxes
from formats.layout.boxes import Box, Slices
from formats.layout.index import Piece


class Sink:
    """Copies elements into `out`, a C-contiguous array with the shape of the requested box.

    Threads call it at once, for different elements. A subclass converts them on the way.
    """

    verbatim = True  # stored bytes may be read straight into `out`
    positional = False  # it needs each element's index, so only `put_block` will do

    def __init__(self, out: Array, *, is_fresh: bool = False) -> None:
        """Fresh memory begins on a page, and has never been touched."""
        self.out, self.is_fresh = out, is_fresh
        self.flat = out.reshape(-1)

    def put_run(self, values: Array, first: int) -> None:
        self.flat[first : first + len(values)] = values

    def put_block(self, values: Array, where: Slices) -> None:
        self.out[where] = values


class PieceRouter:
    """Hands a sink any box of any piece. Positions count elements as stored."""

    def __init__(self, sink: Sink, piece: Piece, in_piece: Box, in_result: Box) -> None:
        self.sink = sink
        self._order = -1 if piece.transposed else 1
        self._shape, self._box = piece.shape[:: self._order], in_piece[:: self._order]
        self._in_result = in_result[:: self._order]
        self.span = span = boxes.flat_span(self._box, self._shape)
        target = boxes.flat_span(in_result, sink.out.shape)
        count = math.prod(boxes.box_shape(in_piece))
        self._is_run = len(span) == count == len(target) and not (piece.transposed or sink.positional)
        self._is_swapped = piece.swapped
        self._shift = target.start - span.start

    def runs(self, least_gap: int) -> tuple[Sequence[int], int]:
        """The starts and the length of equal runs that cover the wanted elements, and skip long gaps."""
        box, shape = self._box, self._shape
        strides = boxes.strides(shape)
        split = 0
        for axis, wanted in enumerate(box):
            gap = wanted.step * strides[axis] - len(boxes.flat_span(box[axis + 1 :], shape[axis + 1 :]))
            if len(wanted) > 1 and gap >= max(1, least_gap):
                split = axis + 1
        inner = boxes.flat_span(box[split:], shape[split:])
        starts = [inner.start]
        for wanted, stride in zip(box[:split], strides, strict=False):
            starts = [start + position * stride for start in starts for position in wanted]
        return starts, len(inner)

    def bytes_of(self, first: int, end: int) -> Array | None:
        """The result's own bytes for these elements, if all are wanted just as they are stored."""
        if not self._is_run or self._is_swapped or first < self.span.start or end > self.span.stop:
            return None
        return (
            byte_view(self.sink.flat[first + self._shift : end + self._shift]) if self.sink.verbatim else None
        )

    def put(self, values: Array, first: int) -> None:
        low, high = max(first, self.span.start), min(first + len(values), self.span.stop)
        if low >= high:
            return
        if self._is_run:
            self.sink.put_run(values[low - first : high - first], low + self._shift)
            return
        for block in boxes.flat_blocks(low, high, self._shape):
            shape = boxes.box_shape(block)
            stored = values[low - first : low - first + math.prod(shape)].reshape(shape)
            low += stored.size
            if shared := boxes.meet(self._box, block):
                wanted = stored[boxes.as_slices(shared[0])]
                where = tuple(
                    range(origin.start + axis.start, origin.start + axis.stop)
                    for origin, axis in zip(self._in_result, shared[1], strict=True)
                )
                self.sink.put_block(
                    wanted.T if self._order < 0 else wanted, boxes.as_slices(where[:: self._order])
                )
