"""Schedules one restore's reads on the shared pool, and settles its promises.

Unless a method says otherwise, it is called under `LOCK`. A job forgets each unit as it settles, so a
long-lived job keeps no result alive.
"""

import functools
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence

from formats.checkpoint import Checkpoint
from formats.errors import CheckpointError, ExitingError, StorageError
from formats.layout import reading
from formats.storage import Pace
from formats.storage.local import LOCAL_PACE
from restore.errors import RestoreCancelledError
from restore.futures import Failure, Interest, Outcome, Promise
from restore.gates import GatedCheckpoint
from restore.options import Options
from restore.outcomes import Overflows, all_failed, judge, warn_of_overflows
from restore.pool import LOCAL_POOL, LOCK, REMOTE_POOL, Task
from restore.work import CheckWork, Step, Work

_RATE_SLICES_PER_SECOND = 50
_read_ended = threading.Condition(LOCK)
_unfinished: "weakref.WeakSet[Job]" = weakref.WeakSet()


class Unit:
    """The tensors behind one promise, and how far their reads have come."""

    def __init__(self, keys: Sequence[str], begin: Callable[[], Work], *, lazy: bool = False) -> None:
        self.keys, self.begin = keys, begin
        self.idle = lazy
        self.waited_since: float | None = None
        self.reset()

    def reset(self) -> None:
        self.urgent = False
        self.work: Work | None = None
        self.steps: deque[Step] | None = None  # those not yet taken; None before the work begins
        self.steps_left = self.bytes_done = self.bytes_total = 0

    @property
    def label(self) -> str:
        more = f" and {len(self.keys) - 1:,} more" if len(self.keys) > 1 else ""
        return self.keys[0] + more if self.keys else "the file's checksum"


def pace_of(checkpoint: Checkpoint) -> Pace:
    return checkpoint.index.files[0].pace if checkpoint.index.files else LOCAL_PACE


def split_bytes_for(checkpoint: Checkpoint, options: Options) -> int:
    """The most that one worker takes at a time. Under a rate cap it is less, to keep the rate even."""
    usual = pace_of(checkpoint).split_bytes
    if options.max_bytes_per_second is None:
        return usual
    return int(min(usual, max(4096, options.max_bytes_per_second / _RATE_SLICES_PER_SECOND)))


class Job:
    def __init__(
        self, checkpoint: Checkpoint, units: Sequence[Unit], options: Options, *, owns_checkpoint: bool
    ) -> None:
        """Needs no lock. Nothing is read until `start`."""
        self._checkpoint: Checkpoint | None = checkpoint
        self._gate = checkpoint if isinstance(checkpoint, GatedCheckpoint) else None
        self._path, self._options, self._owns_checkpoint = checkpoint.path, options, owns_checkpoint
        self._is_remote = pace_of(checkpoint).remote
        self._pool = REMOTE_POOL if self._is_remote else LOCAL_POOL
        self._workers = options.workers or self._pool.default_size
        self.fills_targets = False
        self.not_before = 0.0
        self._running = 0
        self._queue: deque[Unit] = deque()
        self._urgent: deque[Unit] = deque()
        self._held: set[Unit] = set()
        self._reading: set[Unit] = set()  # queued or running
        self._overflows: Overflows = {}
        self._guard = None
        if options.verify and checkpoint.index.guards and units:
            plan = functools.partial(
                reading.plan_guards, checkpoint.index, split_bytes_for(checkpoint, options)
            )
            self._guard = Unit([], lambda: CheckWork(plan()), lazy=all(unit.idle for unit in units))
        self._promises = {unit: Promise(functools.partial(self._want, unit)) for unit in units}
        self._guard_promise = Promise()
        if self._guard:
            self._promises[self._guard] = self._guard_promise

    def promise_of(self, unit: Unit) -> Promise:
        return self._promises[unit]

    def start(self) -> None:
        with LOCK:
            _unfinished.add(self)
            for unit in self._promises:
                if not unit.idle:
                    self._enqueue(unit)
            self._serve()
            self._close_if_finished()

    def cancel(self) -> None:
        """Fail what is pending, and warn of overflows in what has arrived. Once started, not under `LOCK`."""
        with LOCK:
            overflows = self._overflows
            self.abandon()
            if self.fills_targets:
                _read_ended.wait_for(lambda: not self._running)
        warn_of_overflows(self._path, overflows)

    def abandon(self) -> None:
        """Cancel a restore of which nobody will see any tensor."""
        self._overflows = {}
        self._fail_pending(RestoreCancelledError("the restore was cancelled.", path=self._path))

    def has_work(self, *, urgent: bool) -> bool:
        if self._running >= self._workers:
            return False
        return self._trim(self._urgent) or (not urgent and self._trim(self._queue))

    def take(self) -> Task | None:
        is_urgent = self._trim(self._urgent)
        unit = (self._urgent if is_urgent else self._queue)[0]
        if is_urgent:
            self._urgent.rotate(-1)  # so that a small tensor need not wait for all of a large one
        if unit.work is None or unit.steps is None:
            try:
                unit.work = unit.begin()
            except Exception as error:
                self._running += 1
                unit.steps = deque()
                return functools.partial(self._end_step, unit, all_failed(error, self._path, unit.keys), {})
            unit.steps = deque(unit.work.steps)
            unit.steps_left, unit.bytes_total = len(unit.steps), sum(step.nbytes for step in unit.steps)
        step = unit.steps.popleft()
        self._running += 1
        if rate := self._options.max_bytes_per_second:
            earliest = time.monotonic() - 1 / _RATE_SLICES_PER_SECOND
            self.not_before = max(self.not_before or time.monotonic(), earliest) + step.nbytes / rate
        return functools.partial(self._run, unit, unit.work, step)

    def _trim(self, units: deque[Unit]) -> bool:
        """Drop the leading units that have no step left to take. True if any remain."""
        while units and units[0].steps is not None and not units[0].steps:
            units.popleft()
        return bool(units)

    def _enqueue(self, unit: Unit) -> None:
        unit.idle = False
        if self._gate and (key := next(filter(self._gate.is_held, unit.keys), None)) is not None:
            self._gate.on_release(key, functools.partial(self._resume, unit))
            self._held.add(unit)
            return
        self._reading.add(unit)
        (self._urgent if unit.urgent else self._queue).append(unit)

    def _resume(self, unit: Unit) -> None:
        if unit in self._held:
            self._held.remove(unit)
            self._enqueue(unit)
            self._serve()

    def _serve(self) -> None:
        if self._reading:
            self._pool.serve(self, self._workers)

    def _want(self, unit: Unit, interest: Interest) -> None:
        overtakes = interest == Interest.FIRST and not unit.urgent
        if interest >= Interest.WAIT:
            unit.waited_since = unit.waited_since or time.perf_counter()
            if self._gate:
                for key in unit.keys:
                    self._gate.note_waiter(key, overtakes=overtakes)
        unit.urgent |= overtakes
        if unit.idle:
            self._enqueue(unit)
            self._serve()
        elif overtakes and unit in self._reading:
            self._urgent.append(unit)
        if self._guard in self._promises and self._guard and unit is not self._guard:
            self._want(self._guard, interest)

    def _run(self, unit: Unit, work: Work, step: Step) -> None:
        """On a worker, without the lock."""
        started = time.perf_counter()
        outcomes: Sequence[Outcome] | None = None
        overflows: Overflows = {}
        try:
            step.run()
            if self._options.trace:
                self._options.trace.add_read(unit.label, started, step.nbytes)
            with LOCK:
                unit.steps_left -= 1
                unit.bytes_done += step.nbytes
                is_last = not unit.steps_left and unit.work is work
                if promise := self._promises.get(unit):
                    promise.fraction = unit.bytes_done / unit.bytes_total if unit.bytes_total else 1.0
            if is_last:
                outcomes, overflows = judge(work.results(), self._path, unit.keys, self._options.overflow)
        except BaseException as error:
            outcomes = all_failed(error, self._path, unit.keys)
        self._end_step(unit, outcomes, overflows)

    def _end_step(self, unit: Unit, outcomes: Sequence[Outcome] | None, overflows: Overflows) -> None:
        """On a worker, without the lock. With outcomes, the unit is over."""
        with LOCK:
            self._running -= 1
            if self.fills_targets:
                _read_ended.notify_all()
            if outcomes is None or unit not in self._reading:
                return
            self._reading.remove(unit)
            unit.work, unit.steps = None, deque()
            self._overflows |= overflows
            to_report: Overflows = {}
            if not self._reading and not self._held:
                to_report, self._overflows = self._overflows, {}
                self._pool.dismiss(self)
        # Before the last promise settles, so that whoever waits for them all has seen the warning.
        warn_of_overflows(self._path, to_report)
        with LOCK:
            if self._guard and unit is not self._guard:
                self._guard_promise.add_hook(functools.partial(self._settle_guarded, unit, outcomes))
            else:
                self._settle(unit, outcomes, log_failures=unit is not self._guard)

    def _settle_guarded(self, unit: Unit, outcomes: Sequence[Outcome]) -> None:
        [verdict] = self._guard_promise.outcomes or ()
        self._settle(unit, [verdict] * len(outcomes) if isinstance(verdict, Failure) else outcomes)

    def _settle(self, unit: Unit, outcomes: Sequence[Outcome], *, log_failures: bool = True) -> None:
        promise = self._promises.pop(unit, None)
        if promise is None:
            return
        if log_failures and Failure in map(type, outcomes):
            for outcome in outcomes:
                if isinstance(outcome, Failure) and not isinstance(outcome.error, ExitingError):
                    outcome.expect_retrieval()
        if self._options.trace and unit.waited_since:
            self._options.trace.add_wait(unit.label, unit.waited_since)
        self._close_if_finished()
        promise.settle(outcomes)

    def _fail_pending(self, error: CheckpointError) -> None:
        failure = Failure(error, retrieved=True)
        self._reading.clear()
        for unit in list(self._promises):
            unit.work, unit.steps = None, deque()
            self._settle(unit, [failure] * max(1, len(unit.keys)), log_failures=False)

    def _close_if_finished(self) -> None:
        if self._promises or self._checkpoint is None:
            return
        if self._owns_checkpoint:
            self._checkpoint.close()
        self._checkpoint = self._gate = self._guard = None
        self._queue.clear()
        self._urgent.clear()
        self._held.clear()
        self._pool.dismiss(self)
        _unfinished.discard(self)

    def after_fork(self) -> None:
        """The workers are gone. What is pending lies idle, and is read again on its first wait."""
        self._running, self._overflows = 0, {}
        if self.fills_targets or self._is_remote:
            what = "a restore with into=" if self.fills_targets else "a restore from a bucket"
            problem = f"{what} cannot go on in a forked child. Wait for it before forking."
            self._fail_pending(StorageError(problem, path=self._path))
            return
        for collection in (self._queue, self._urgent, self._held, self._reading):
            collection.clear()
        for unit, promise in self._promises.items():
            unit.reset()
            unit.idle, promise.fraction = True, 0.0


def _after_fork() -> None:
    with LOCK:
        for job in list(_unfinished):
            job.after_fork()


os.register_at_fork(after_in_child=_after_fork)
