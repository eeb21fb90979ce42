"""An immutable map from keys to rows of values, whose changed copies share nearly all their memory.

As in a log-structured merge tree, a change is a new run of entries on top of the old ones, and a run is
merged into the one below once it is no longer much the smaller. So a change costs, on average, its own size
times the logarithm of the map's.
"""

import itertools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from formats.dtypes import Array

_RATIO = 16  # each run has over this many times the keys of the run above it


def _hashable(keys: Array) -> list[Hashable]:
    listed: list[Hashable] = keys.tolist() if keys.ndim == 1 else list(map(tuple, keys.tolist()))
    return listed


class _Run(NamedTuple):
    """Distinct keys. One that is not `present` has been removed, and hides its entry in the runs below."""

    keys: Array
    values: Array
    present: Array
    rows: dict[Hashable, int]

    @classmethod
    def of(cls, keys: Array, values: Array, present: Array) -> "_Run":
        """The last entry of each key wins."""
        rows = dict(zip(_hashable(keys), itertools.count()))
        if len(rows) < len(keys):
            last = np.fromiter(rows.values(), np.intp, len(rows))
            keys, values, present = keys[last], values[last], present[last]
            rows = dict(zip(rows, itertools.count()))
        keys.flags.writeable = values.flags.writeable = False
        return cls(keys, values, present, rows)

    def rows_of(self, keys: Array) -> Array:
        """-1 for a key that it lacks."""
        return np.fromiter(map(self.rows.get, _hashable(keys), itertools.repeat(-1)), np.intp, len(keys))


def _merge(runs: Sequence[_Run], *, is_bottom: bool) -> _Run:
    merged = _Run.of(*(np.concatenate([run[part] for run in runs]) for part in range(3)))
    if not is_bottom or merged.present.all():
        return merged
    return _Run.of(merged.keys[merged.present], merged.values[merged.present], merged.present[merged.present])


class TableEntries:
    """Takes over the arrays that it is given. Any number of threads may use it at once."""

    def __init__(self, runs: tuple[_Run, ...], count: int) -> None:
        self._runs, self._count = runs, count

    @classmethod
    def of(cls, keys: Array, values: Array) -> "TableEntries":
        run = _Run.of(keys, values, np.ones(len(keys), bool))
        return cls((run,), len(run.keys))

    def __len__(self) -> int:
        return self._count

    def arrays(self) -> tuple[Array, Array]:
        """All keys and their values, read-only."""
        runs = self._runs
        if len(runs) > 1:  # the entries stay the same, so no reader can tell
            runs = self._runs = (_merge(runs, is_bottom=True),)
        return runs[0].keys, runs[0].values

    def find(self, keys: Array, out: Array) -> int:
        """Write each key's value to its row of `out`, leave the other rows, and count the keys found."""
        if len(self._runs) == 1 and self._count:  # every table that has not changed
            rows = self._runs[0].rows_of(keys)
            known = rows >= 0
            np.copyto(out.T, self._runs[0].values.take(rows, 0).T, where=known)
            return int(np.count_nonzero(known))
        waiting, found = np.arange(len(keys)), 0
        for run in reversed(self._runs):
            rows = run.rows_of(keys)
            known = rows >= 0
            (hits,) = known.nonzero()
            if len(hits):
                hits = hits[run.present[rows[hits]]]
                out[waiting[hits]] = run.values[rows[hits]]
                keys, waiting, found = keys[~known], waiting[~known], found + len(hits)
        return found

    def inserting(self, keys: Array, values: Array) -> "TableEntries":
        return self._with(_Run.of(keys, values, np.ones(len(keys), bool)))

    def removing(self, keys: Array) -> "TableEntries":
        like = self._runs[0].values
        blank = np.zeros((len(keys), *like.shape[1:]), like.dtype)
        return self._with(_Run.of(keys, blank, np.zeros(len(keys), bool)))

    def _with(self, run: _Run) -> "TableEntries":
        if not len(run.keys):
            return self
        count = self._count - self.find(run.keys, np.empty_like(run.values)) + int(run.present.sum())
        below = list(self._runs)
        while below and len(run.keys) * _RATIO >= len(below[-1].keys):
            lower = below.pop()
            run = _merge([lower, run], is_bottom=not below)
        return TableEntries((*below, run), count)
