"""Sinks that convert or inspect a chunk while it is in cache."""

import numpy as np

from formats.dtypes import Array, DType, Shape, is_floating
from formats.layout.boxes import Slices
from formats.layout.sinks import Sink
from restore.engine.casts import converter

_COUNTED_ELEMENTS = 1 << 18


class CastSink(Sink):
    verbatim = False

    def __init__(self, out: Array, source: DType, truncate: bool) -> None:
        super().__init__(out)
        self._convert = converter(source, out.dtype, truncate)
        self.overflows: list[int] = []  # a list, because threads can append without a lock

    def put_run(self, values: Array, first: int) -> None:
        self._fill(values, self.flat[first : first + len(values)])

    def put_block(self, values: Array, where: Slices) -> None:
        converted = np.empty(values.shape, self.out.dtype)
        self._fill(values, converted.reshape(-1))
        self.out[where] = converted

    def _fill(self, values: Array, out: Array) -> None:
        if count := self._convert(values.ravel(), out):
            self.overflows.append(count)


class CountingSink(Sink):
    """Keeps no values, and if asked counts those that are not finite."""

    verbatim = False

    def __init__(self, shape: Shape, counts: bool) -> None:
        super().__init__(np.broadcast_to(False, shape))
        self._counts = counts
        self._found: list[tuple[int, int]] = []

    def put_run(self, values: Array, first: int) -> None:
        if self._counts:
            self._found.append(count_non_finite(values))

    def put_block(self, values: Array, where: Slices) -> None:
        self.put_run(values, 0)

    def total(self) -> tuple[int, int]:
        return sum(nans for nans, _ in self._found), sum(infinities for _, infinities in self._found)


def count_non_finite(values: Array) -> tuple[int, int]:
    """How many NaNs, and how many infinities."""
    nans = infinities = 0
    flat = values.reshape(-1) if is_floating(values.dtype) or values.dtype.kind == "c" else ()
    with np.errstate(all="ignore"):
        for first in range(0, len(flat), _COUNTED_ELEMENTS):
            chunk = flat[first : first + _COUNTED_ELEMENTS]
            if bad := len(chunk) - int(np.count_nonzero(np.isfinite(chunk))):
                found = int(np.count_nonzero(np.isnan(chunk)))
                nans, infinities = nans + found, infinities + bad - found
    return nans, infinities
