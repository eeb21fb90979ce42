"""Futures that belong to no event loop: any loop may await one, and any thread may block on it."""

import copy
from collections.abc import Callable, Generator, Sequence
from typing import Any, Generic, NamedTuple, Protocol, Self, TypeVar

from formats.dtypes import Array, DType, Shape, dtype_name
from formats.errors import CheckpointError
from restore.errors import RestoreCancelledError
from restore.runtime.promise import Failure, Interest, Promise, block, suspend
from restore.runtime.threads import call_soon

_T = TypeVar("_T")


class Future(Generic[_T]):
    """A result, now or later. A waiter that times out or is cancelled leaves the work running.

    Its producer calls `set_result` or `set_exception`, of which only the first counts, and hears of
    readers through `on_interest`. A future is a view of one outcome of a `Promise`.
    """

    __slots__ = ("__weakref__", "_position", "_promise")

    def __init__(self, on_interest: Callable[[Interest], object] | None = None) -> None:
        self._promise, self._position = Promise(on_interest), 0

    @staticmethod
    def of(value: _T) -> "Future[_T]":
        future: Future[_T] = Future()
        future._promise.outcomes = (value,)
        return future

    def set_result(self, value: _T) -> None:
        self._settle(value)

    def set_exception(self, error: BaseException) -> None:
        self._settle(Failure(error, is_shared=False))

    def _settle(self, outcome: _T | Failure) -> None:
        if self._promise.measure:
            raise RuntimeError("a restore settles its own futures. To stop it, use cancel().")
        self._promise.settle((outcome,))

    def done(self) -> bool:
        return self._promise.outcomes is not None

    def peek(self) -> _T | Failure | None:
        """Its outcome so far. This starts no work, and does not count as retrieving a failure."""
        outcomes = self._promise.outcomes
        return None if outcomes is None else outcomes[self._position]

    def has_result(self) -> bool:
        return self.done() and not self.has_failed()

    def has_failed(self) -> bool:
        return type(self.peek()) is Failure

    def has_unseen_failure(self) -> bool:
        return isinstance(outcome := self.peek(), Failure) and not outcome.is_seen

    def want(self, interest: Interest) -> None:
        """Show interest without waiting."""
        if self._promise.outcomes is None:
            self._promise.want(interest)

    def prioritize(self) -> None:
        """Move its work ahead of all that nobody waits for, without waiting."""
        self.want(Interest.FIRST)

    def result(self, timeout: float | None = None) -> _T:
        outcomes = self._promise.outcomes
        outcome: _T | Failure = self._wait(timeout) if outcomes is None else outcomes[self._position]
        if isinstance(outcome, Failure):
            try:
                raise outcome.retrieve()
            finally:
                del self, outcomes, outcome  # the traceback keeps this frame, and must not keep other results
        return outcome

    def exception(self, timeout: float | None = None) -> Any:
        """Waits as `result` does, and returns what it would raise, or None."""
        outcome = self._wait(timeout)
        return outcome.retrieve() if isinstance(outcome, Failure) else None

    def _wait(self, timeout: float | None) -> Any:
        if not block((self._promise,), Interest.FIRST, timeout):
            raise TimeoutError(f"{self._overdue()} within {timeout} s")
        return self.peek()

    def _overdue(self) -> str:
        return "the result did not arrive"

    def add_done_callback(self, callback: Callable[[Self], object]) -> None:
        """Call it with this future, on the callback thread, also if the future is done already."""
        uncalled = [callback]  # a hook may run twice
        self._promise.add_hook(lambda _: call_soon(lambda: uncalled and uncalled.pop()(self)))
        self.want(Interest.START)

    def __await__(self) -> Generator[Any, None, _T]:
        try:
            yield from suspend((self._promise,), Interest.FIRST).__await__()
            return self.result()
        finally:
            del self

    def _on(self, promise: Promise) -> Self:
        """The same view of another promise."""
        other = copy.copy(self)
        other._promise = promise
        return other


class Described(Protocol):
    """What is known of a tensor before it is read."""

    @property
    def dtype(self) -> DType: ...
    @property
    def shape(self) -> Shape: ...
    @property
    def nbytes(self) -> int:
        """What it counts for in progress."""


class Spec(NamedTuple):
    dtype: DType
    shape: Shape
    nbytes: int


class TensorFuture(Future[Array]):
    """One tensor, now or later. Waiting for it moves its reads to the front."""

    __slots__ = ("name", "spec")

    def __init__(
        self, name: str, spec: Described, on_interest: Callable[[Interest], object] | None = None
    ) -> None:
        super().__init__(on_interest)
        self.name, self.spec = name, spec

    @classmethod
    def ready(cls, name: str, array: Array) -> Self:
        """A future that holds `array`, which the caller gives up: it becomes read-only."""
        array.setflags(write=False)
        future = cls(name, Spec(array.dtype, array.shape, array.nbytes))
        future._promise.outcomes = (array,)
        return future

    @classmethod
    def _view(cls, name: str, spec: Described, promise: Promise, position: int) -> Self:
        future = cls.__new__(cls)
        future.name, future.spec, future._promise, future._position = name, spec, promise, position
        return future

    @property
    def dtype(self) -> DType:
        return self.spec.dtype

    @property
    def shape(self) -> Shape:
        return self.spec.shape

    def set_exception(self, error: BaseException) -> None:
        self.fail_all([self], error)

    @staticmethod
    def fail_all(futures: Sequence["TensorFuture"], error: BaseException) -> None:
        """Unless it is a cancel, the error is logged once if nobody retrieves it from any of them."""
        failure = Failure(error)
        for future in futures:
            future._settle(failure)
        is_used = any(future.peek() is failure for future in futures)
        failure.must_be_seen = is_used and not isinstance(error, RestoreCancelledError)

    def exception(self, timeout: float | None = None) -> CheckpointError | None:
        error: CheckpointError | None = super().exception(timeout)
        return error

    def _overdue(self) -> str:
        return f"tensor {self.name!r} did not arrive"

    def __repr__(self) -> str:
        state = "failed" if self.has_failed() else "ready" if self.done() else "pending"
        return f"<TensorFuture {self.name!r} {dtype_name(self.dtype)}{list(self.shape)} {state}>"
