"""Which bytes of a piece a slice wants, and where they go, in the form that the native workers follow."""

import functools
from typing import NamedTuple

import numpy as np

from formats.dtypes import Array, Shape
from formats.layout import boxes
from formats.layout.boxes import Box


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
    axes = [(1, stored_size, result_size)]  # count, stride and pitch, innermost first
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
    table = np.array([*head, *(each for axis in axes[::-1] for each in axis)], np.int64)
    first = boxes.flat_span(in_piece, piece_shape).start * stored_size
    start = boxes.flat_span(in_result, result_shape).start * result_size
    return Pattern(
        piece_shape, in_piece, result_shape, in_result, first, first + spans[-1], start, table, not axes
    )
