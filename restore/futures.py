"""Futures that belong to no event loop: any loop may await one, and any thread may block on it."""

import contextlib
import enum
import functools
import itertools
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, NamedTuple, Self, TypeAlias

from formats.dtypes import Array, DType, Shape, dtype_name
from formats.errors import CheckpointError
from restore import callbacks
from restore.errors import reraisable
from restore.pool import LOCK, Task, holds_lock, log

_settle_order = itertools.count()


class Interest(enum.IntEnum):
    """How much a reader wants a pending tensor."""

    START = 1  # begin, if it lies idle
    WAIT = 2  # a reader waits for it among others
    FIRST = 3  # a reader waits for this one


class Spec(NamedTuple):
    dtype: DType
    shape: Shape
    nbytes: int  # what it counts for in progress


class Failure:
    """An error in place of an array. It is logged if nobody ever looks at it."""

    def __init__(self, error: CheckpointError, *, retrieved: bool = False) -> None:
        self.error, self.retrieved = error, retrieved

    def retrieve(self) -> CheckpointError:
        self.retrieved = True
        return self.error

    def expect_retrieval(self) -> None:
        """Call it under `LOCK`, when readers can first see it."""
        self.retrieved = False
        with contextlib.suppress(RuntimeError):  # out of threads, which must not keep it from them
            callbacks.start()

    def __del__(self) -> None:
        if self.retrieved:
            return
        report = functools.partial(
            log.error, "a restore failed, and nobody retrieved the error: %s", self.error
        )
        if holds_lock():  # a handler is the user's code, and has a lock of its own
            callbacks.schedule(report)
        else:
            report()


Outcome: TypeAlias = Array | Failure


class Promise:
    """The producer's side of one future, or of several that share a read and so settle together."""

    __slots__ = ("_hooks", "fraction", "on_interest", "order", "outcomes")

    def __init__(self, on_interest: Callable[[Interest], None] | None = None) -> None:
        self.on_interest = on_interest  # called under `LOCK`, while it is pending
        self.outcomes: Sequence[Outcome] | None = None
        self.fraction = 0.0  # of its bytes that have been read
        self.order = -1
        self._hooks: dict[Task, None] = {}

    def settle(self, outcomes: Sequence[Outcome]) -> None:
        """Only the first call counts."""
        with LOCK:
            if self.outcomes is None:
                self.order = next(_settle_order)
                self.outcomes, self.on_interest = outcomes, None
                hooks, self._hooks = self._hooks, {}
                for hook in list(hooks):
                    hook()

    def want(self, interest: Interest) -> None:
        with LOCK:
            if self.on_interest:
                self.on_interest(interest)

    def add_hook(self, hook: Task) -> None:
        """Run `hook` under `LOCK` once this is settled, which may be now. It must be quick, and not raise."""
        with LOCK:
            if self.outcomes is None:
                self._hooks[hook] = None
            else:
                hook()

    def remove_hook(self, hook: Task) -> None:
        # No lock: the collector may call this, when it closes an abandoned coroutine.
        self._hooks.pop(hook, None)


@contextlib.contextmanager
def when_settled(promises: Sequence[Promise], interest: Interest, wake: Task) -> Iterator[None]:
    """Within the block, `wake` is called once all of the promises, which are distinct, have settled."""
    left = len(promises)

    def count_down() -> None:
        nonlocal left
        left -= 1
        if not left:
            wake()

    try:
        with LOCK:
            for promise in promises:
                promise.add_hook(count_down)
                promise.want(interest)
        yield
    finally:
        for promise in promises:
            promise.remove_hook(count_down)


def block(promises: Sequence[Promise], interest: Interest, timeout: float | None) -> bool:
    """Whether all have settled in time."""
    pending = [promise for promise in promises if promise.outcomes is None]
    if not pending:
        return True
    settled = threading.Event()
    with when_settled(pending, interest, settled.set):
        return settled.wait(timeout if timeout is None else min(timeout, threading.TIMEOUT_MAX))


def loop_signal() -> tuple[Task, Any]:
    """A function for any thread to call, and what the running loop awaits until then."""
    import asyncio

    loop = asyncio.get_running_loop()
    woken = loop.create_future()

    def resolve() -> None:
        if not woken.done():
            woken.set_result(None)

    def wake() -> None:
        with contextlib.suppress(RuntimeError):  # that loop has closed
            loop.call_soon_threadsafe(resolve)

    return wake, woken


async def suspend(promises: Sequence[Promise], interest: Interest) -> None:
    if pending := [promise for promise in promises if promise.outcomes is None]:
        wake, woken = loop_signal()
        with when_settled(pending, interest, wake):
            await woken


class TensorFuture:
    """One tensor, now or later. A waiter that times out or is cancelled leaves the read running."""

    __slots__ = ("__weakref__", "name", "position", "promise", "spec")

    def __init__(self, name: str, spec: Spec, promise: Promise, position: int = 0) -> None:
        self.name, self.spec, self.promise, self.position = name, spec, promise, position

    @classmethod
    def ready(cls, name: str, array: Array) -> Self:
        """A future that holds `array`, which the caller gives up: it becomes read-only."""
        array.setflags(write=False)
        promise = Promise()
        promise.outcomes, promise.fraction = (array,), 1.0
        return cls(name, Spec(array.dtype, array.shape, array.nbytes), promise)

    @property
    def dtype(self) -> DType:
        return self.spec.dtype

    @property
    def shape(self) -> Shape:
        return self.spec.shape

    def done(self) -> bool:
        return self.promise.outcomes is not None

    def peek(self) -> Outcome | None:
        """Its outcome so far. This starts no read, and does not count as retrieving a failure."""
        outcomes = self.promise.outcomes
        return None if outcomes is None else outcomes[self.position]

    def has_result(self) -> bool:
        return self.done() and not isinstance(self.peek(), Failure)

    def prioritize(self) -> None:
        """Move its reads ahead of all that nobody waits for, without waiting."""
        if self.promise.outcomes is None:
            self.promise.want(Interest.FIRST)

    def result(self, timeout: float | None = None) -> Array:
        outcomes = self.promise.outcomes
        outcome = self._wait(timeout) if outcomes is None else outcomes[self.position]
        if isinstance(outcome, Failure):
            del self, outcomes  # the traceback keeps this frame, and must not keep the neighbours
            raise reraisable(outcome.retrieve())
        return outcome

    def exception(self, timeout: float | None = None) -> CheckpointError | None:
        outcome = self._wait(timeout)
        return reraisable(outcome.retrieve()) if isinstance(outcome, Failure) else None

    def _wait(self, timeout: float | None) -> Outcome:
        block((self.promise,), Interest.FIRST, timeout)
        if (outcome := self.peek()) is None:
            raise TimeoutError(f"tensor {self.name!r} did not arrive within {timeout} s")
        return outcome

    def add_done_callback(self, callback: Callable[[Self], object]) -> None:
        """Call it with this future, on the callback thread, also if the future is done already."""

        def call() -> None:
            callback(self)

        self.promise.add_hook(lambda: callbacks.schedule(call))
        self.promise.want(Interest.START)

    def __await__(self) -> Generator[Any, None, Array]:
        try:
            yield from suspend((self.promise,), Interest.FIRST).__await__()
            return self.result()
        finally:
            del self

    def __repr__(self) -> str:
        outcome = self.peek()
        state = "pending" if outcome is None else "failed" if isinstance(outcome, Failure) else "ready"
        return f"<TensorFuture {self.name!r} {dtype_name(self.dtype)}{list(self.shape)} {state}>"
