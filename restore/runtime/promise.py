"""The state behind futures, and how a thread or an event loop waits for it."""

import contextlib
import enum
import functools
import itertools
import os
import queue
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from formats.errors import CheckpointError
from restore.errors import reraisable
from restore.runtime.threads import LOCK, Task, call_soon, holds_lock, log, uninterrupted

Hook: TypeAlias = Callable[["Promise"], object]

_settle_order = itertools.count()
_running_hooks: set["Promise"] = set()
_hooks_lost_in_fork: list["Promise"] = []


class Interest(enum.IntEnum):
    """How much a reader wants a pending result."""

    START = 1  # begin, if it lies idle
    WAIT = 2  # a reader waits for it among others
    FIRST = 3  # a reader waits for this one, so it goes ahead of the rest


class Failure:
    """An error in place of a result.

    With `is_shared`, each reader gets a copy, so that the stored error never collects their frames.
    """

    def __init__(self, error: BaseException, *, is_shared: bool = True) -> None:
        self.error, self._is_shared = error, is_shared
        self.must_be_seen = False  # then it is logged if it is dropped unseen
        self.is_seen = False

    def retrieve(self) -> Any:
        self.is_seen = True
        is_copied = self._is_shared and isinstance(self.error, CheckpointError)
        return reraisable(self.error) if is_copied else self.error  # type: ignore[arg-type]

    def __del__(self) -> None:
        if self.must_be_seen and not self.is_seen:
            report = functools.partial(
                log.error, "a restore failed, and nobody retrieved the error: %s", self.error
            )
            # A log handler is the user's code, and the collector may run this under the lock.
            call_soon(report) if holds_lock() else report()


class Promise:
    """The outcomes of one future, or of several that share a read and so settle together.

    An outcome is a result or a `Failure`. Hooks run outside the lock, on the thread that settles. They must
    be quick, and safe to run twice.
    """

    __slots__ = ("_fraction", "_hooks", "measure", "on_interest", "order", "outcomes")

    def __init__(
        self,
        on_interest: Callable[[Interest], object] | None = None,
        measure: Callable[[], float] | None = None,
    ) -> None:
        self.on_interest, self.measure = on_interest, measure
        self.outcomes: Sequence[Any] | None = None
        self.order = -1  # its place among all that have settled
        self._fraction = 1.0
        self._hooks: dict[Hook, None] = {}

    @property
    def fraction(self) -> float:
        """How much of its bytes has been read."""
        if self.outcomes is not None:
            return self._fraction
        return measure() if (measure := self.measure) else 0.0

    @uninterrupted
    def settle(self, outcomes: Sequence[Any], fraction: float = 1.0) -> None:
        """Only the first call counts."""
        with LOCK:
            self._decide(outcomes, fraction)
        self._run_hooks()

    def _decide(self, outcomes: Sequence[Any], fraction: float) -> None:
        if self.outcomes is None:
            self.order, self._fraction = next(_settle_order), fraction
            self.outcomes = outcomes
        _running_hooks.add(self)

    def _run_hooks(self) -> None:
        self.on_interest = self.measure = None
        for hook in self._hooks.copy():
            try:
                hook(self)
            except Exception:
                log.exception("a future's hook failed")
            self._hooks.pop(hook, None)
            del hook  # freeing what it holds is part of running it
        _running_hooks.discard(self)

    def want(self, interest: Interest) -> None:
        while _hooks_lost_in_fork:
            _hooks_lost_in_fork.pop().settle(())
        if on_interest := self.on_interest:
            on_interest(interest)

    def add_hook(self, hook: Hook) -> None:
        """Call `hook` with this promise once it has settled, which may be now."""
        with LOCK:
            if self.outcomes is None:
                self._hooks[hook] = None
                return
        hook(self)

    def remove_hook(self, hook: Hook) -> None:
        # No lock: the collector may call this, when it closes an abandoned coroutine.
        self._hooks.pop(hook, None)


@uninterrupted
def settle_together(endings: Mapping[Promise, tuple[Sequence[Any], float]]) -> None:
    """Give each promise its outcomes and fraction, so that a waiter for one wakes to find all settled."""
    with LOCK:
        for promise, (outcomes, fraction) in endings.items():
            promise._decide(outcomes, fraction)
    for promise in endings:
        promise._run_hooks()


def are_hooks_running() -> bool:
    return bool(_running_hooks)


def after_all(promises: Collection[Promise], then: Task) -> Hook:
    """Call `then` as a hook once all have settled. Returns the hook that each of them was given."""
    pending = set(map(id, promises))

    def count_down(promise: Promise) -> None:
        pending.discard(id(promise))
        if not pending:
            then()

    for promise in promises:
        promise.add_hook(count_down)
    if not promises:
        then()
    return count_down


@contextlib.contextmanager
def _waking(promises: Collection[Promise], interest: Interest, wake: Task) -> Iterator[None]:
    hook = after_all(promises, wake)
    try:
        for promise in promises:
            promise.want(interest)
        yield
    finally:
        for promise in promises:
            promise.remove_hook(hook)


def block(promises: Iterable[Promise], interest: Interest, timeout: float | None = None) -> bool:
    """Wait on this thread. Returns whether all have settled in time."""
    if pending := [promise for promise in promises if promise.outcomes is None]:
        woken: queue.SimpleQueue[None] = queue.SimpleQueue()
        with _waking(pending, interest, functools.partial(woken.put, None)):
            try:
                woken.get(timeout=None if timeout is None else max(0, min(timeout, threading.TIMEOUT_MAX)))
            except queue.Empty:
                return False
    return True


async def suspend(promises: Iterable[Promise], interest: Interest) -> None:
    """Wait on the running loop until all have settled."""
    if pending := [promise for promise in promises if promise.outcomes is None]:
        import asyncio

        loop = asyncio.get_running_loop()
        woken = loop.create_future()

        def resolve() -> None:
            if not woken.done():
                woken.set_result(None)

        def wake() -> None:
            with contextlib.suppress(RuntimeError):  # that loop has closed
                loop.call_soon_threadsafe(resolve)

        with _waking(pending, interest, wake):
            await woken


os.register_at_fork(after_in_child=lambda: _hooks_lost_in_fork.extend(_running_hooks))
