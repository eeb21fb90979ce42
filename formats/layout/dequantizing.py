"""The real values of a quantized tensor: `(stored - zero_point) * scale`, by tensor, channel or block."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from formats.dtypes import Array, DType
from formats.layout.decoding import cut_into_bands, stored_runs
from formats.layout.index import Dequantizer, Piece, Quantization


class Groups(NamedTuple):
    """Runs of `size` elements in C order. Each takes the next scale and zero point, which repeat."""

    size: int
    scales: Array
    zero_points: Array


def by_channel(piece: Piece, stored: DType, quantization: Quantization) -> Dequantizer:
    inner = piece.shape[quantization.axis + 1 :] if len(quantization.scales) > 1 else piece.shape
    return by_group(
        piece,
        stored,
        lambda: Groups(math.prod(inner), np.array(quantization.scales), np.array(quantization.zero_points)),
    )


def by_group(piece: Piece, stored: DType, read_groups: Callable[[], Groups]) -> Dequantizer:
    """`read_groups` runs on a worker, since the scales may have to be read from the file."""

    def real_pieces(real: DType) -> Sequence[Piece]:
        decode = functools.partial(_decode, stored, real, functools.cache(read_groups))
        if piece.decoder:
            return [piece._replace(decoder=functools.partial(decode, piece, 0))]
        return [
            band._replace(decoder=functools.partial(decode, band, first))
            for first, band in cut_into_bands(piece)
        ]

    return Dequantizer(piece.shape, real_pieces)


def _decode(
    stored: DType,
    real: DType,
    read_groups: Callable[[], Groups],
    source: Piece,
    first: int,
    piece: Piece,
    verify: bool,
) -> Iterator[Array]:
    size, scales, zero_points = read_groups()
    for values in stored_runs(source, stored, verify):
        if not len(values):
            continue
        end = first + len(values)
        edges = np.arange(first // size, (end - 1) // size + 2)
        counts: Array = np.diff(np.clip(edges * size, first, end))
        groups = edges[:-1] % len(scales)
        wide = values.astype(np.float64)
        wide -= np.repeat(zero_points[groups], counts)
        wide *= np.repeat(scales[groups], counts)
        yield wide.astype(real, copy=False)
        first = end
