"""The order in which one restore's steps run.

Urgent units go first, a step of each in turn, so that a small tensor need not wait for all of a large one.
The others go in file order. workers.c has the same queue for workers that hold no GIL; this one serves an
install without a compiler, and one suite tests both.
"""

import itertools
from collections import deque
from typing import Protocol

from formats.dtypes import Array
from formats.layout.index import Column
from restore.engine import native
from restore.runtime.threads import LOCK, uninterrupted

NO_STEP = -1


class StepQueue(Protocol):
    """Any thread may call any method. A unit's steps wait until it is added."""

    def add(self, unit: int, urgent: bool, /) -> None:
        """Let a unit's steps run, or make it urgent."""

    def drop(self, unit: int, /) -> int:
        """Start no more of a unit's steps. Returns how many are running; if none, it is never `finished`."""

    def has_work(self, urgent: bool, /) -> bool: ...

    def epoch(self) -> int: ...

    def preempt(self) -> None:
        """Begin a new epoch, which ends each `run` after its present chunk."""

    def run(self, epoch: int, budget: int, thread: int, /) -> tuple[int, int]:
        """Run steps natively for about `budget` bytes. Returns those, and a step for Python or NO_STEP."""

    def give_back(self, step: int, is_finished: bool, /) -> None:
        """End Python's work on a step. One that is not finished is taken again later."""

    def finished(self) -> list[int]:
        """The units whose last step has ended since the previous call."""


def make_queue(
    rows: Array,
    steps: Array,
    first_steps: Column,
    descriptors: Column,
    algorithm: int,
    chains: tuple[object, ...] = (),
) -> StepQueue:
    if native.workers is None:
        return PythonQueue(first_steps)
    queue: StepQueue = native.workers.Queue(
        rows.data, steps.data, first_steps.data, descriptors.data, algorithm, chains
    )
    return queue


class PythonQueue:
    def __init__(self, first_steps: Column) -> None:
        self._first_steps = first_steps
        self._untaken = [range(first, end) for first, end in itertools.pairwise(first_steps.tolist())]
        self._given_back: dict[int, list[int]] = {}
        self._running = [0] * len(self._untaken)
        self._added: set[int] = set()
        self._dropped: set[int] = set()
        self._urgent: deque[int] = deque()
        self._made_urgent: set[int] = set()
        self._cursor = len(self._untaken)  # no added unit before it has a step to take
        self._finished: list[int] = []

    @uninterrupted
    def add(self, unit: int, urgent: bool) -> None:
        with LOCK:
            self._added.add(unit)
            self._cursor = min(self._cursor, unit)
            if urgent:
                if unit not in self._made_urgent:
                    self._urgent.append(unit)
                self._made_urgent.add(unit)

    def drop(self, unit: int) -> int:
        with LOCK:
            self._dropped.add(unit)
            return self._running[unit]

    def _has_step(self, unit: int) -> bool:
        is_open = unit in self._added and unit not in self._dropped
        return is_open and bool(self._untaken[unit] or self._given_back.get(unit))

    def has_work(self, urgent: bool) -> bool:
        with LOCK:
            while self._urgent and not self._has_step(self._urgent[0]):
                self._urgent.popleft()
            while self._cursor < len(self._untaken) and not self._has_step(self._cursor):
                self._cursor += 1
            return bool(self._urgent) or (not urgent and self._cursor < len(self._untaken))

    def epoch(self) -> int:
        return 0

    def preempt(self) -> None:
        """Each `run` hands over one step, so there is nothing to end."""

    def run(self, epoch: int, budget: int, thread: int) -> tuple[int, int]:
        with LOCK:
            if not self.has_work(False):
                return 0, NO_STEP
            unit = self._urgent[0] if self._urgent else self._cursor
            self._urgent.rotate(-1)
            self._running[unit] += 1
            if self._given_back.get(unit):
                return 0, self._given_back[unit].pop()
            step, self._untaken[unit] = self._untaken[unit][0], self._untaken[unit][1:]
            return 0, step

    def give_back(self, step: int, is_finished: bool) -> None:
        unit = int(self._first_steps.searchsorted(step, "right")) - 1
        with LOCK:
            self._running[unit] -= 1
            if not is_finished:
                self._given_back.setdefault(unit, []).append(step)
                self._cursor = min(self._cursor, unit)
                if unit in self._made_urgent and unit not in self._urgent:
                    self._urgent.append(unit)
            if not self._running[unit] and not self._has_step(unit):
                self._finished.append(unit)

    def finished(self) -> list[int]:
        with LOCK:
            finished, self._finished = self._finished, []
        return finished
