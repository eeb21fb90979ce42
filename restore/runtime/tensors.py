"""The futures of one restore, or of one snapshot, by name."""

from collections import deque
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

from formats.dtypes import Array
from formats.errors import CheckpointError, TensorNotFoundError, nearest
from restore.errors import combine_failures
from restore.runtime.combinators import Arrivals, off_loop
from restore.runtime.future import Described, TensorFuture
from restore.runtime.lending import Lender
from restore.runtime.promise import Failure, Interest, Promise, block, suspend
from restore.runtime.threads import Task


class Progress(NamedTuple):
    bytes_done: int
    bytes_total: int
    tensors_done: int
    tensors_total: int


class Columns(NamedTuple):
    """Many futures, with no object for any until it is asked for. Each list has an entry per tensor."""

    names: list[str]
    specs: Sequence[Described]
    promises: list[Promise]
    positions: list[int]

    @classmethod
    def of(cls, values: Mapping[str, TensorFuture | Array]) -> Self:
        """An array stands for a future that is done."""
        arrived, arrays = Promise(), list[Array]()
        specs: list[Described] = []
        promises, positions = [], []
        for value in values.values():
            if isinstance(value, TensorFuture):
                specs.append(value.spec)
                promises.append(value._promise)
                positions.append(value._position)
            else:
                specs.append(value)
                promises.append(arrived)
                positions.append(len(arrays))
                arrays.append(value)
        arrived.settle(arrays)
        return cls(list(values), specs, promises, positions)


class Tensors(Mapping[str, TensorFuture]):
    """A future for each tensor, by name, and a future of them all.

    Dropping it cancels nothing. Leaving its `with` block cancels what is pending.
    """

    lender: Lender | None = None
    """Set if a model may take their memory."""

    def __init__(
        self,
        futures: Mapping[str, TensorFuture | Array] | Columns,
        cancel: Task | None = None,
        *,
        interest: Interest = Interest.WAIT,
    ) -> None:
        """`interest` is what waiting for them all shows. `FIRST` suits a few tensors out of a restore."""
        self._futures: dict[str, TensorFuture] = {}
        if not isinstance(futures, Columns):
            self._futures = {name: each for name, each in futures.items() if isinstance(each, TensorFuture)}
            futures = Columns.of(futures)
        self._columns, self._cancel, self._interest = futures, cancel, interest
        self._promises = list(dict.fromkeys(futures.promises))
        self._slots: dict[str, int] = {}

    def _slot(self, name: Any) -> int | None:
        if not self._slots:
            self._slots = dict(zip(self._columns.names, range(len(self)), strict=True))
        return self._slots.get(name)

    def __getitem__(self, name: str) -> TensorFuture:
        if future := self._futures.get(name):
            return future
        if (slot := self._slot(name)) is None:
            raise TensorNotFoundError(f"not among these tensors{nearest(name, self)}.", tensor=name)
        _, specs, promises, positions = self._columns
        future = TensorFuture._view(name, specs[slot], promises[slot], positions[slot])
        return self._futures.setdefault(name, future)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401 (a miss would search for a hint)

    def __contains__(self, name: object) -> bool:
        return self._slot(name) is not None

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns.names)

    def __len__(self) -> int:
        return len(self._columns.names)

    # By identity, unlike other mappings: `asyncio.gather` hashes what it awaits.
    __hash__ = object.__hash__
    __eq__ = object.__eq__

    def done(self) -> bool:
        """Whether every tensor has arrived or failed. It never blocks, and starts reads that lie idle."""
        pending = [promise for promise in self._promises if promise.outcomes is None]
        for promise in pending:
            promise.want(Interest.START)
        return not pending

    def result(self, timeout: float | None = None) -> dict[str, Array]:
        """All the arrays, or one error that lists every failure."""
        if error := self.exception(timeout):
            del self  # the traceback keeps this frame, and must not keep the good arrays
            raise error
        return self._outcomes()

    def exception(self, timeout: float | None = None) -> CheckpointError | None:
        """Waits as `result` does, and returns what it would raise."""
        if not block(self._promises, self._interest, timeout):
            _, _, done, total = self.progress
            raise TimeoutError(f"only {done:,} of {total:,} tensors arrived within {timeout} s")
        if all(Failure not in map(type, promise.outcomes or ()) for promise in self._promises):
            return None
        failures = {name: each for name, each in self._outcomes().items() if type(each) is Failure}
        errors = {failure: failure.retrieve() for failure in set(failures.values())}
        named = {name: errors[failure] for name, failure in failures.items()}
        return combine_failures(named, len(self)) if named else None

    def _outcomes(self) -> dict[str, Any]:
        names, _, promises, positions = self._columns
        slots = zip(names, promises, positions, strict=True)
        return {name: promise.outcomes[position] for name, promise, position in slots}  # type: ignore[index]

    def __await__(self) -> Generator[Any, None, dict[str, Array]]:
        try:
            yield from suspend(self._promises, self._interest).__await__()
            return self.result()
        finally:
            del self

    def as_completed(self) -> "TensorArrivals":
        """`(name, array)` pairs as they arrive. Failures are raised together, after the last good one."""
        return TensorArrivals(self)

    @property
    def progress(self) -> Progress:
        """Bytes are counted as stored. A tensor that failed is done."""
        _, specs, promises, _ = self._columns
        fractions = {promise: promise.fraction for promise in self._promises}
        return Progress(
            sum(int(spec.nbytes * fractions[each]) for spec, each in zip(specs, promises, strict=True)),
            sum(spec.nbytes for spec in specs),
            sum(promise.outcomes is not None for promise in promises),
            len(promises),
        )

    def cancel(self) -> None:
        """Fail what is pending. Once this returns, nothing writes to an `into=` target."""
        if self._cancel:
            self._cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.cancel()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await off_loop(self.cancel, may_block=True)  # it may wait for a read into a target

    def __repr__(self) -> str:
        return f"<Tensors: {self.progress.tensors_done:,} of {len(self):,} done>"


class TensorArrivals:
    """An iterator for both `for` and `async for`."""

    def __init__(self, tensors: Tensors) -> None:
        self._tensors = tensors
        self._groups = Arrivals(tensors._columns.promises, tensors._interest)
        self._ready: deque[tuple[str, Array]] = deque()

    def _accept(self, slots: list[int] | None, end: type[Exception]) -> None:
        if slots is None:
            tensors, self._tensors = self._tensors, Tensors({})
            error = tensors.exception()
            del tensors  # the traceback keeps this frame, and must not keep the good arrays
            raise error or end
        names, _, promises, positions = self._tensors._columns
        outcomes = promises[slots[0]].outcomes or ()
        pairs = ((names[slot], outcomes[positions[slot]]) for slot in slots)
        self._ready.extend(pair for pair in pairs if type(pair[1]) is not Failure)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> tuple[str, Array]:
        while not self._ready:
            self._accept(next(self._groups, None), StopIteration)
        return self._ready.popleft()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> tuple[str, Array]:
        while not self._ready:
            self._accept(await anext(self._groups, None), StopAsyncIteration)
        return self._ready.popleft()
