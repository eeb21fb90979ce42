"""Futures made from other futures, and from blocking work."""

import contextvars
import functools
import os
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self, TypeVar

from restore.errors import detached
from restore.runtime.future import Future
from restore.runtime.pool import LOCAL_POOL
from restore.runtime.promise import Failure, Interest, Promise, after_all, block, suspend
from restore.runtime.threads import LOCK, start_thread

_T = TypeVar("_T")
_Future = TypeVar("_Future", bound=Future[Any])


def when_all(futures: Iterable[Future[Any]], interest: Interest = Interest.WAIT) -> Future[None]:
    """Done once they all are, whether well or badly. Waiting for it shows `interest` in each."""
    pending = list({each._promise: None for each in futures if not each.done()})

    def forward(_: Interest) -> None:
        for promise in pending:
            promise.want(interest)

    joined: Future[None] = Future(forward)
    after_all(pending, functools.partial(joined.set_result, None))
    return joined


class _Sources:
    """Passes interest straight to the reads at the start of a chain of derived futures, however long."""

    def __init__(self, sources: Iterable[Future[Any]]) -> None:
        self.reads: list[Promise] = []
        for promise in (each._promise for each in sources if not each.done()):
            earlier = promise.on_interest
            self.reads += earlier.reads if isinstance(earlier, _Sources) else [promise]

    def __call__(self, interest: Interest) -> None:
        for promise in self.reads:
            promise.want(interest)
        LOCAL_POOL.resume_chores()


def derive(
    future: _Future, sources: Sequence[Future[Any]], compute: Callable[..., Any], *, is_quick: bool = False
) -> _Future:
    """Settle `future` with `compute(*results)`, on a worker, or else with the first source's failure.

    One that `is_quick` runs as a hook instead, and so takes no worker away from its reads.
    """
    promise = future._promise
    promise.on_interest = _Sources(sources)

    def run() -> None:
        outcomes = [each.peek() for each in sources]
        try:
            outcome = next((each for each in outcomes if type(each) is Failure), None) or compute(*outcomes)
        except Exception as error:
            outcome = Failure(detached(error))
        promise.settle((outcome,))

    then = run if is_quick else functools.partial(LOCAL_POOL.submit, run)
    after_all([each._promise for each in sources], then)
    return future


def as_completed(futures: Sequence[Future[Any]], interest: Interest = Interest.WAIT) -> "Arrivals":
    """The futures' positions, in groups as they settle."""
    return Arrivals([each._promise for each in futures], interest)


class _Inbox:
    """Kept apart from `Arrivals`, so that a pending promise does not keep the arrived results alive."""

    def __init__(self) -> None:
        self.arrived: deque[int] = deque()  # the promises' ids
        self.bell = Promise()

    def deliver(self, promise: Promise) -> None:
        self.arrived.append(id(promise))
        self.bell.settle(())


class Arrivals:
    """An iterator for both `for` and `async for`."""

    def __init__(self, promises: Sequence[Promise], interest: Interest) -> None:
        self._positions: dict[int, list[int]] = {}
        for position, promise in enumerate(promises):
            self._positions.setdefault(id(promise), []).append(position)
        self._promises = sorted(dict.fromkeys(promises), key=lambda promise: promise.order)
        self._inbox, self._interest = _Inbox(), interest
        for promise in self._promises:
            promise.add_hook(self._inbox.deliver)
        self._show_interest()

    def _show_interest(self) -> None:
        for promise in self._promises:
            promise.want(self._interest)
        self._process = os.getpid()

    def _next(self) -> list[int] | Promise | None:
        """The next group, or else what to wait for. None at the end."""
        if self._process != os.getpid():  # in a forked child, pending reads lie idle
            self._show_interest()
        inbox = self._inbox
        with LOCK:
            if inbox.bell.outcomes is not None:
                inbox.bell = Promise()
            while inbox.arrived:
                if group := self._positions.pop(inbox.arrived.popleft(), None):
                    return group
            if self._positions:
                return inbox.bell
        self._promises = []
        inbox.bell.settle(())  # other readers of this iterator are at the end too
        return None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> list[int]:
        while isinstance(found := self._next(), Promise):
            block([found], Interest.WAIT)
        if found is None:
            raise StopIteration
        return found

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[int]:
        while isinstance(found := self._next(), Promise):
            await suspend([found], Interest.WAIT)
        if found is None:
            raise StopAsyncIteration
        return found


def _fulfil(future: Future[_T], work: Callable[[], _T]) -> None:
    try:
        future.set_result(work())
    except BaseException as error:
        future.set_exception(error)
        del future, work  # the error keeps this frame, and a cycle would keep whatever the work holds


def in_background(work: Callable[[], _T]) -> Future[_T]:
    """Run `work` on a thread of its own, which never delays an exit."""
    future: Future[_T] = Future()
    handed = [(future, work)]
    start_thread(lambda: _fulfil(*handed.pop()))
    return future


async def off_loop(
    work: Callable[[], _T], *, discard: Callable[[_T], object] | None = None, may_block: bool = False
) -> _T:
    """Run `work` on the loop's executor; on a thread of its own if it `may_block` for any length of time.

    A thread cannot be stopped. If the caller is cancelled, `discard` gets the result, and cleans it up.
    """
    import asyncio

    work = functools.partial(contextvars.copy_context().run, work)
    future: Future[_T] = in_background(work) if may_block else Future()
    queued = None if may_block else asyncio.get_running_loop().run_in_executor(None, _fulfil, future, work)
    try:
        await asyncio.sleep(0)  # however quick the work is, other tasks get a turn, and may cancel this one
        return await future
    except asyncio.CancelledError:
        if queued:
            queued.cancel()
        if discard:
            future._promise.add_hook(functools.partial(_discard_result, discard))
        raise
    finally:
        del future, queued


def _discard_result(discard: Callable[[Any], object], promise: Promise) -> None:
    for outcome in promise.outcomes or ():
        if type(outcome) is not Failure:
            discard(outcome)
