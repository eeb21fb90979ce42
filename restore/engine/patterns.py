"""Which bytes of a piece a slice wants, and where they go, in the form that the native workers follow."""

import bisect
import functools
from typing import NamedTuple

import numpy as np

from formats.dtypes import Array, Shape
from formats.layout import boxes
from formats.layout.boxes import Box

_WINDOW_BYTES = 16
_MOST_TILE_BYTES = 512
_Axis = tuple[int, int, int]  # count, stride and pitch


class Pattern(NamedTuple):
    """A box of a piece, and the box of a result that it fills."""

    piece_shape: Shape
    in_piece: Box
    result_shape: Shape
    in_result: Box
    first: int  # of the stored bytes that it spans
    end: int
    start: int  # in the result's bytes
    table: Array  # a `Pattern` of workers.c
    is_run: bool  # whether one run of stored bytes is one run of the result, which needs no table

    @property
    def is_sparse(self) -> bool:
        """Whether it has gaps that need not be read."""
        return bool(self.table[1])


@functools.lru_cache(maxsize=4096)  # most tensors are cut as others are
def find_pattern(
    piece_shape: Shape,
    in_piece: Box,
    result_shape: Shape,
    in_result: Box,
    itemsizes: tuple[int, int],
    least_gap: int,
) -> Pattern:
    """The `itemsizes` are the stored one and the result's. Gaps of `least_gap` bytes need not be read."""
    stored_size, result_size = itemsizes
    axes = [(1, stored_size, result_size)]  # innermost first
    for wanted, stride, pitch in zip(
        in_piece[::-1], boxes.strides(piece_shape)[::-1], boxes.strides(result_shape)[::-1], strict=True
    ):
        axis = len(wanted), wanted.step * stride * stored_size, pitch * result_size
        count, inner_stride, inner_pitch = axes[-1]
        if axis[1:] == (count * inner_stride, count * inner_pitch):
            axes[-1] = count * len(wanted), inner_stride, inner_pitch
        elif len(wanted) > 1:
            axes.append(axis)
    run = axes.pop(0)[0]
    spans = [run * stored_size]  # of a run, and then of each axis
    for count, stride, _ in axes:
        spans.append(spans[-1] + (count - 1) * stride)
    dense = next((at for at, axis in enumerate(axes) if axis[1] - spans[at] >= least_gap), len(axes))
    head = len(axes), len(axes) - dense, spans[dense], spans[0], run * result_size
    tile, windows = _tile(axes, spans, run * result_size)
    table = np.array([*head, *tile, *(each for axis in axes[::-1] for each in axis), *windows], np.int64)
    first = boxes.flat_span(in_piece, piece_shape).start * stored_size
    start = boxes.flat_span(in_result, result_shape).start * result_size
    return Pattern(
        piece_shape, in_piece, result_shape, in_result, first, first + spans[-1], start, table, not axes
    )


def _tile(axes: list[_Axis], spans: list[int], result_width: int) -> tuple[tuple[int, ...], list[int]]:
    """A tile's fields and windows, for the outermost axis whose short steps meet in the result."""
    width, depth = spans[0], 0
    for (count, _, pitch), span in zip(axes, spans, strict=False):
        if pitch != result_width or span > _MOST_TILE_BYTES:
            break
        depth, result_width = depth + 1, result_width * count
    if depth > 1 and axes[depth - 1][0] < _WINDOW_BYTES <= axes[depth - 2][0]:  # too few steps for tiles
        depth -= 1
    stride = axes[depth - 1][1] if depth else 0
    steps = max(1, (_WINDOW_BYTES - spans[depth - 1]) // stride + 1) if depth else 0
    is_one_move = depth == steps == 1 and width in (1, 2, 4, 8, 16)
    if not depth or is_one_move or width > 4 * _WINDOW_BYTES:
        return (-1, 0, 0, 0), []
    wanted = list(range(width))
    for count, step, _ in (*axes[: depth - 1], (steps, stride, 0)):
        wanted = [n * step + each for n in range(count) for each in wanted]
    windows, at = [], 0
    while at < len(wanted):
        end = bisect.bisect_left(wanted, wanted[at] + _WINDOW_BYTES)
        picks = bytes(each - wanted[at] for each in wanted[at:end]).ljust(_WINDOW_BYTES, b"\0")
        windows += [wanted[at], end - at, *memoryview(picks).cast("q")]
        at = end
    return (len(axes) - depth, steps, len(wanted), len(windows) // 4), windows
