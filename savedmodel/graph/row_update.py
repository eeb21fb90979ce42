"""A variable's value after scatters, kept as the rows that changed so that the rest is never copied."""

import itertools

import numpy as np

from formats.dtypes import Array, DType, Shape
from restore.interface import Patch


class RowUpdate(Patch):
    """`base` with some of its rows replaced. It belongs to one call, and never changes `base` itself."""

    __slots__ = ("_positions", "_values", "base")

    def __init__(self, base: Array) -> None:
        self.base = base
        self._positions: dict[int, int] = {}  # from a changed row to its place in `_values`
        self._values = np.empty((0, *base.shape[1:]), base.dtype)

    @property
    def dtype(self) -> DType:
        return self.base.dtype

    @property
    def shape(self) -> Shape:
        return self.base.shape

    def edit(self, rows: Array) -> tuple[Array, Array]:
        """An array to write to, and the place in it of each of `rows`, which must be in range."""
        positions, listed = self._positions, rows.ravel().tolist()
        start = len(positions)
        fresh = [row for row in dict.fromkeys(listed) if row not in positions]
        end = start + len(fresh)
        if end > len(self._values):
            grown = np.empty((max(end, 2 * start), *self.shape[1:]), self.dtype)
            grown[:start] = self._values[:start]
            self._values = grown
        self._values[start:end] = self.base.take(fresh, 0)
        positions.update(zip(fresh, itertools.count(start)))
        places = np.fromiter(map(positions.__getitem__, listed), np.intp, rows.size)
        return self._values, places.reshape(rows.shape)

    def take(self, rows: Array) -> Array:
        """The present values of a vector of rows, which must be in range."""
        listed = map(self._positions.get, rows.tolist(), itertools.repeat(-1))
        places, result = np.fromiter(listed, np.intp, rows.size), self.base.take(rows, 0)
        changed = places >= 0
        result[changed] = self._values[places[changed]]
        return result

    def apply(self, out: Array) -> None:
        """Write the changed rows into `out`, which is the base's memory or a copy of it."""
        count = len(self._positions)
        out[np.fromiter(self._positions, np.intp, count)] = self._values[:count]
