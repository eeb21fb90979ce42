"""Runs one plan on the shared pool, and settles its promises.

A unit passes through these states, and a job forgets it after the last, so keeps no result alive:

    idle      it is lazy, its file is delayed, or the process has forked; a reader's interest queues it
    queued    workers take its steps, in the step queue's order
    rereading it failed a checksum on bytes from the host's cache, and a thread of its own fetches them anew
    judged    its steps have ended, and its verdict waits for the guard's, if there is a guard
    decided   its outcomes are fixed, by that verdict or by a cancel
    retired   its promise has settled, and no step of it is running
"""

import functools
import os
import time
import weakref
from collections.abc import Collection, Sequence
from typing import Any

from formats.errors import CheckpointError, CorruptCheckpointError, ExitingError, StorageError
from formats.layout import digests, reading
from formats.storage import File
from formats.storage.threads import Background, map_concurrently
from restore.engine import native
from restore.engine.destinations import Destination
from restore.engine.files import availability, is_delayed_file, open_natively
from restore.engine.plan import RATE_SLICES_PER_SECOND, Plan
from restore.engine.step_queue import NO_STEP, StepQueue, make_queue
from restore.engine.units import Turn, Unit
from restore.engine.verdicts import Overflows, Verdict, all_failed, judge, warn_of_overflows
from restore.errors import RestoreCancelledError, detached
from restore.runtime.future import Future
from restore.runtime.pool import LOCAL_POOL, REMOTE_POOL
from restore.runtime.promise import Failure, Interest, Promise, block
from restore.runtime.threads import LOCK, Daemon, Task, log, uninterrupted

_TURN_BYTES = 32 << 20  # of a worker that other restores wait for
_UNLIMITED = 1 << 62
_unfinished: "weakref.WeakSet[Job]" = weakref.WeakSet()
_working: set["Job"] = set()


class _Entry:
    """A unit, and its state."""

    available: Future[Any] | None = None
    is_queued = is_urgent = is_rereading = False
    waited_since: float | None = None
    fetching = 0  # how many of its steps are reading into a worker's own buffer
    error: CheckpointError | None = None  # why its other steps were dropped
    verdict: Verdict | None = None
    outcomes: Sequence[Any] | None = None
    promise: Promise

    def __init__(self, number: int, unit: Unit) -> None:
        self.number, self.unit = number, unit


class Job:
    def __init__(self, plan: Plan, destination: Destination, close_files: Task) -> None:
        """Nothing is read until `start`, or until a reader shows interest."""
        context = plan.context
        self._path, self._options, self._close_files = context.index.path, context.options, close_files
        self._destination: Destination = destination
        self._is_remote, self._read_bytes = plan.read_sizes.remote, context.read_bytes
        self._pool = REMOTE_POOL if self._is_remote else LOCAL_POOL
        self._workers = int(min(self._options.workers or self._pool.default_size, _UNLIMITED))
        self._steps, self._first_steps = plan.steps, plan.first_steps
        self._first_rows = plan.steps["next_row"].copy()
        self._rows = plan.rows
        numbers, chains, self._descriptors = open_natively(plan)
        algorithm = context.index.algorithm.number
        self._make_queue = functools.partial(
            make_queue, plan.rows, plan.steps, plan.first_steps, numbers, algorithm, chains
        )
        self._queue: StepQueue = self._make_queue()
        self._running = 0
        self._next_read_at = self._paused_until = 0.0
        self._entries = {number: _Entry(number, unit) for number, unit in enumerate(plan.units)}
        is_delayed = any(map(is_delayed_file, context.files))
        for entry in self._entries.values():
            entry.promise = Promise(functools.partial(self._want, entry), entry.unit.fraction)
            entry.available = availability(entry.unit) if is_delayed else None
        self._lazy = set(plan.unit_numbers[list(context.request.lazy)].tolist())
        self._lazy -= {number for number in self._lazy if len(plan.units[number].slots) > 1}
        self._guard = self._entries[0].promise if plan.has_guard else None
        self._reading: set[int] = set()  # the units that are wanted, and not yet judged
        self._open = set(self._entries)  # the units that may still need the files
        self._unreported: Overflows = {}
        self.overflows: Overflows = {}
        self.non_finite: dict[str, tuple[int, int]] = {}
        self.stopped: Future[None] = Future()
        """Done once no unit needs the files, and nothing writes to the destination."""
        with LOCK:
            _unfinished.add(self)

    def promises(self) -> list[Promise]:
        """By unit. Ask before starting."""
        return [entry.promise for entry in self._entries.values()]

    # ---- Queuing

    def start(self) -> None:
        skipped = self._lazy | ({0} if self._guard else set())
        wanted = [entry for number, entry in self._entries.copy().items() if number not in skipped]
        if wanted and self._guard:
            self._guard.want(Interest.START)
        self._queue_units(wanted)
        self._release_if_stopped()

    @uninterrupted
    def _want(self, entry: _Entry, interest: Interest) -> None:
        if interest >= Interest.WAIT and not entry.waited_since:
            entry.waited_since = time.monotonic()
        if self._guard and entry.number:
            self._guard.want(interest)
        entry.is_urgent |= interest == Interest.FIRST
        if interest == Interest.FIRST or not entry.is_queued:
            self._queue_units([entry])
        if entry.available:
            entry.available.want(interest)

    @uninterrupted
    def _queue_units(self, entries: Sequence[_Entry]) -> None:
        ready, queue = [], self._queue
        with LOCK:
            entries = [each for each in entries if each.verdict is None and each.outcomes is None]
            self._reading.update(each.number for each in entries)
        for entry in entries:
            if entry.available is None or entry.available.done():
                queue.add(entry.number, entry.is_urgent)
                ready.append(entry)
            elif not entry.is_queued:
                entry.available._promise.add_hook(functools.partial(self._on_available, entry.number))
                entry.available.want(Interest.FIRST if entry.is_urgent else Interest.START)
        if ready:
            self._call_workers(min(self._workers, len(ready)))
        for entry in entries:
            entry.is_queued = True

    def _call_workers(self, count: int) -> None:
        """A job is in the pool only while it has units to read, or nothing would ever take it out."""
        try:
            with LOCK:
                if self._reading:
                    self._pool.serve(self, self._workers, count)
        except RuntimeError as error:
            self.fail(detached(error, self._path))

    def _stop_reading(self, entry: _Entry) -> None:
        """Under `LOCK`."""
        self._reading.discard(entry.number)
        if not self._reading:
            self._pool.dismiss(self)

    def _on_available(self, number: int, _: Promise) -> None:
        if entry := self._entries.get(number):
            self._queue_units([entry])

    @uninterrupted
    def pause(self, until: float) -> None:
        self._paused_until = until
        self._queue.preempt()
        self._call_workers(1)  # a sleeping worker may now have less long to wait

    # ---- The pool's side, under its lock

    @property
    def not_before(self) -> float:
        return max(self._next_read_at, self._paused_until)

    def has_work(self, *, urgent: bool) -> bool:
        return self._running < self._workers and self._queue.has_work(urgent)

    def preempt(self) -> None:
        self._queue.preempt()

    def lease(self, *, is_alone: bool) -> Task:
        self._running += 1
        _working.add(self)
        budget = _UNLIMITED if is_alone else _TURN_BYTES
        if rate := self._options.max_bytes_per_second:
            budget, now = self._read_bytes, time.monotonic()
            earliest = max(now - 1 / RATE_SLICES_PER_SECOND, self._paused_until)  # no burst to catch up
            self._next_read_at = max(self._next_read_at or now, earliest) + budget / rate
        return functools.partial(self._work, self._queue.epoch(), budget)

    # ---- On a worker

    def _work(self, epoch: int, budget: int) -> None:
        spent, trace = 0, self._options.trace
        try:
            if native.workers:
                _collector.start()
            thread = trace.add_worker() if trace else 0
            spent, step = self._queue.run(epoch, budget, thread)
            if step != NO_STEP:
                spent += self._run_in_python(step, min(budget, self._read_bytes), thread)
        except MemoryError as error:
            self.fail(detached(error, self._path))
        finally:
            with LOCK:
                self._running -= 1
                if not self._running:
                    _working.discard(self)
                if rate := self._options.max_bytes_per_second:
                    self._next_read_at += (spent - budget) / rate
        self.collect()

    def _run_in_python(self, number: int, budget: int, thread: int) -> int:
        entry = self._entries[int(self._first_steps.searchsorted(number, "right")) - 1]
        step, nbytes, is_finished = self._steps[number], 0, True
        step["started"], step["thread"] = step["started"] or time.monotonic(), thread
        try:
            with digests.verifying(self._options.verify):
                nbytes, is_finished = entry.unit.run(
                    Turn(step, budget, functools.partial(self._fetch, entry))
                )
        except BaseException as error:
            entry.error = entry.error or detached(error)
            self._queue.drop(entry.number)
        step["ended"], step["python_bytes"] = time.monotonic(), step["python_bytes"] + nbytes
        self._queue.give_back(number, is_finished)
        return nbytes

    def _fetch(self, entry: _Entry, file: File, buffer: memoryview, offset: int) -> None:
        with LOCK:
            entry.fetching += 1
        try:
            file.read_into(buffer, offset)
        finally:
            with LOCK:
                entry.fetching -= 1
                error = entry.error
        if error:
            raise detached(error)

    def collect(self) -> None:
        """Judge the units whose steps have ended."""
        for number in self._queue.finished():
            if entry := self._entries.get(number):
                self._judge(entry)

    def _judge(self, entry: _Entry) -> None:
        unit = entry.unit
        try:
            if entry.error:
                unit.discard()
            verdict = all_failed(unit, entry.error) if entry.error else judge(unit)
        except BaseException as error:
            verdict = all_failed(unit, entry.error or error)
        if _forget_cached_damage(unit, verdict) and self._start_rereading(entry):
            return
        if self._options.trace:
            self._trace_reads(entry)
        overflows: Overflows = {}
        with LOCK:
            entry.verdict, entry.is_rereading = verdict, False
            self.overflows |= verdict.overflows
            self.non_finite |= verdict.non_finite
            if self._options.overflow == "warn" and entry.outcomes is None:
                self._unreported |= verdict.overflows
            self._stop_reading(entry)
            if not self._reading:
                overflows, self._unreported = self._unreported, {}
        # Before the last promise settles, so that whoever waits for them all has seen the warning.
        warn_of_overflows(self._path, overflows)
        if self._guard and entry.number:
            self._guard.add_hook(functools.partial(self._conclude, entry))
        else:
            self._conclude(entry)

    def _start_rereading(self, entry: _Entry) -> bool:
        """False if it has had its second try, or cannot have one."""
        with LOCK:
            if entry.is_rereading or entry.error or not entry.unit.can_run_again:
                return False
            entry.is_rereading = True
        try:
            Background(functools.partial(self._reread, entry))
        except RuntimeError:  # no more threads can be had
            return False
        return True

    def _reread(self, entry: _Entry) -> None:
        def run(number: int) -> None:
            turn = Turn(self._steps[number], _UNLIMITED, functools.partial(self._fetch, entry))
            if not entry.error:
                entry.unit.run(turn)

        numbers = range(*self._first_steps[entry.number : entry.number + 2])
        try:
            entry.unit.reset()
            self._steps["next_row"][numbers] = self._first_rows[numbers]
            map_concurrently(run, numbers)
        except BaseException as error:
            entry.error = entry.error or detached(error)
        self._judge(entry)

    def _trace_reads(self, entry: _Entry) -> None:
        assert self._options.trace
        numbers = range(*self._first_steps[entry.number : entry.number + 2])
        for step, first_row in zip(self._steps[numbers], self._first_rows[numbers], strict=True):
            if step["ended"]:
                nbytes = int(self._rows["done"][first_row : step["end_row"]].sum() or step["python_bytes"])
                self._options.trace.add_read(
                    entry.unit.label, int(step["thread"]), step["started"], step["ended"], nbytes
                )

    # ---- Settling

    def _conclude(self, entry: _Entry, guard: Promise | None = None) -> None:
        assert entry.verdict
        outcomes = entry.verdict.outcomes
        if guard and guard.outcomes and type(guard.outcomes[0]) is Failure:
            outcomes = [guard.outcomes[0]] * len(outcomes)
        if Failure in map(type, outcomes) and len(entry.unit.slots):
            for failure in (each for each in outcomes if type(each) is Failure):
                failure.must_be_seen = not isinstance(failure.error, ExitingError | RestoreCancelledError)
        self._retire(entry, outcomes)
        if entry.outcomes is not outcomes:  # a cancel came first
            for failure in (each for each in outcomes if type(each) is Failure):
                failure.must_be_seen = False

    def _settle(self, entry: _Entry, outcomes: Sequence[Any]) -> None:
        with LOCK:
            if entry.outcomes is None:
                entry.outcomes = outcomes
        if self._options.trace and entry.waited_since and entry.promise.outcomes is None:
            self._options.trace.add_wait(entry.unit.label, entry.waited_since)
        is_complete = entry.verdict is not None and not entry.error
        entry.promise.settle(entry.outcomes, 1.0 if is_complete else entry.unit.fraction())

    def _retire(self, entry: _Entry, outcomes: Sequence[Any]) -> None:
        with LOCK:
            if entry.outcomes is None:
                entry.outcomes = outcomes
            self._open.discard(entry.number)
            self._stop_reading(entry)
        # Before the last promise settles, so that whoever waits for them all finds the files closed.
        self._release_if_stopped()
        self._settle(entry, outcomes)
        self._entries.pop(entry.number, None)

    @uninterrupted
    def _release_if_stopped(self) -> None:
        if not self._open:
            self._descriptors = []
            try:
                self._close_files()
            except Exception:  # the last tensor's waiters must still be woken
                log.exception("closing %s failed", self._path)
            self._destination, self._close_files = Destination(), lambda: None
            self.stopped.set_result(None)

    # ---- Cancelling

    def cancel(self, *, sparing: Collection[Promise] = ()) -> None:
        """Fail what is pending, and warn of overflows in what has arrived. It waits for writes to end."""
        with LOCK:
            overflows, self._unreported = self._unreported, {}
        is_borrowed = self._destination.is_borrowed
        self.fail(RestoreCancelledError("the restore was cancelled.", path=self._path), sparing)
        if is_borrowed and not sparing:
            block([self.stopped._promise], Interest.WAIT)
        warn_of_overflows(self._path, overflows)

    def abandon(self) -> None:
        """Cancel a restore of which nobody will see any tensor. It never waits."""
        self._unreported = {}
        self.fail(RestoreCancelledError("the restore was cancelled.", path=self._path))

    @uninterrupted
    def fail(self, error: CheckpointError, sparing: Collection[Promise] = ()) -> None:
        destination, failure = self._destination, Failure(error)
        doomed = [
            entry
            for entry in self._entries.copy().values()
            if not (sparing and (entry.promise in sparing or entry.promise is self._guard))
        ]
        with LOCK:
            for entry in doomed:
                entry.error = entry.error or error
            running = [self._queue.drop(entry.number) + entry.is_rereading for entry in doomed]
            is_written = [x.is_rereading or n > x.fetching for x, n in zip(doomed, running, strict=True)]
        destination.drain()
        for entry, count, written in zip(doomed, running, is_written, strict=True):
            outcomes = [failure] * max(1, len(entry.unit.slots))
            if not count:
                self._retire(entry, outcomes)
                if entry.verdict is None:
                    entry.unit.discard()
            elif not (written and destination.is_borrowed):
                self._settle(entry, outcomes)  # and the worker that ends its last step retires it
        self._release_if_stopped()

    def after_fork(self) -> None:
        """The workers are gone. What is pending lies idle, and is read again on its first wait."""
        self._queue, self._running, self._unreported = self._make_queue(), 0, {}
        self._steps["next_row"] = self._first_rows
        self._reading.clear()
        for entry in list(self._entries.values()):
            entry.is_queued = entry.is_urgent = entry.is_rereading = False
            entry.fetching = 0
            if entry.outcomes is not None:
                self._retire(entry, entry.outcomes)
            elif entry.verdict is None:
                entry.unit.reset()
                entry.error = None
            elif self._guard and entry.number:
                self._guard.add_hook(functools.partial(self._conclude, entry))
            else:
                self._conclude(entry)
        if self._destination.is_borrowed or self._is_remote:
            what = "a restore from a bucket" if self._is_remote else "a restore with into="
            self._destination = Destination()  # its copies are the parent's to wait for
            problem = f"{what} cannot go on in a forked child. Wait for it before forking."
            self.fail(StorageError(problem, path=self._path))


def _forget_cached_damage(unit: Unit, verdict: Verdict) -> bool:
    """Take the unit's damaged tensors out of the host's cache. False if it has none there."""
    if Failure not in map(type, verdict.outcomes):
        return False
    index, rows = unit.context.index, unit.context.request.rows[unit.slots].tolist()
    return reading.forget_cached(
        piece
        for position, outcome in enumerate(verdict.outcomes)
        if type(outcome) is Failure and isinstance(outcome.error, CorruptCheckpointError)
        for piece in (index.pieces(rows[position]) if rows else index.guards)
    )


def fail_unfinished(error: CheckpointError) -> None:
    """End every restore of this process, without waiting."""
    with LOCK:
        jobs = list(_unfinished)
    for job in jobs:
        job.fail(error)


def _collect_finished_units() -> None:
    """Native workers only ring a bell, so that none of them ever waits for the GIL."""
    assert native.workers
    native.workers.wait_for_finished_units()
    for job in _working.copy():
        job.collect()


_collector = Daemon("restore-collector", _collect_finished_units)


def _after_fork() -> None:
    _working.clear()
    for job in list(_unfinished):
        if job._entries:
            job.after_fork()


os.register_at_fork(after_in_child=_after_fork)
