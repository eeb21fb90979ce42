"""The calls that wait for a worker, and each model's fair share of the workers. There is no I/O here."""

import asyncio
import itertools
import math
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from savedmodel.graph.resources import Resource
from savedmodel.service.inference.codec import Codec
from savedmodel.service.inference.image import ModelImage
from savedmodel.service.processes.channel import MessagePart
from savedmodel.service.traffic import OverloadedError


class Answer(NamedTuple):
    chunks: MessagePart
    nbytes: int
    run_seconds: float


@dataclass(eq=False, slots=True)
class Call:
    codec: Codec
    body: MessagePart
    arrived: float
    deadline: float
    answer: asyncio.Future[Answer]
    may_batch: bool
    may_write: bool = False
    is_warm_up: bool = False
    lost_workers: int = 0

    def fail(self, error: Exception) -> None:
        if not self.answer.done():
            self.answer.set_exception(error)


class WrittenState:
    """What calls have written to a version's variables and tables. Workers hold only copies of this."""

    def __init__(self) -> None:
        self.writes = 0
        self.is_being_written = False
        self._values: dict[Resource, tuple[int, MessagePart]] = {}  # each with the number of its write

    def record(self, values: dict[Resource, MessagePart]) -> None:
        self.writes += 1
        self._values |= {resource: (self.writes, value) for resource, value in values.items()}

    def since(self, write: int) -> dict[Resource, MessagePart]:
        return {resource: value for resource, (number, value) in self._values.items() if number > write}


@dataclass(eq=False)
class HostedVersion:
    """A version that the workers run. A call waits in one of three lanes, by how it has to be run."""

    key: int
    image: ModelImage
    blueprint: Sequence[MessagePart]
    batched: deque[Call] = field(default_factory=deque)
    single: deque[Call] = field(default_factory=deque)
    writers: deque[Call] = field(default_factory=deque)
    attaching: int = 0  # workers that will soon be able to run it
    failed_attachments: int = 0  # in a row
    state: WrittenState = field(default_factory=WrittenState)

    @property
    def lanes(self) -> Sequence[deque[Call]]:
        return self.batched, self.single, self.writers

    @property
    def waiting(self) -> Iterator[Call]:
        return itertools.chain(*self.lanes)

    def lane_of(self, call: Call) -> deque[Call]:
        return self.writers if call.may_write else self.batched if call.may_batch else self.single

    @property
    def is_warming_up(self) -> bool:
        return bool(self.writers) and self.writers[0].is_warm_up

    def joins_waiting_batch(self, call: Call) -> bool:
        """Whether this new call neither begins a batch nor fills one, so that nothing more can start."""
        batching = self.image.batching
        return batching is not None and call.may_batch and 1 < len(self.batched) < batching.size

    @property
    def batch_due(self) -> float:
        """When the next batch is to run, full or not."""
        batching = self.image.batching
        if not (batching and self.batched):
            return math.inf
        return self.batched[0].arrived + (batching.wait if len(self.batched) < batching.size else 0)

    def count_jobs(self, now: float) -> int:
        """How many workers it could use now."""
        batching = self.image.batching
        batches = math.ceil(len(self.batched) / batching.size) if batching and self.batch_due <= now else 0
        return batches + len(self.single) + bool(self.writers and not self.state.is_being_written)

    def take_job(self, now: float) -> list[Call]:
        """The oldest call that can run, with the rest of its batch."""
        is_open = (
            self.batch_due <= now,
            bool(self.single),
            bool(self.writers) and not self.state.is_being_written,
        )
        lane = min(itertools.compress(self.lanes, is_open), key=lambda lane: lane[0].arrived)
        count = self.image.batching.size if self.image.batching and lane is self.batched else 1
        return [lane.popleft() for _ in range(min(count, len(lane)))]


class FairShare:
    """Shares the workers, and the places in the queue, among the models that want them.

    A free worker goes to the model that has the fewest. A model that has none may go beyond the number of
    workers, so that it never waits for another model's slow call. So may a warm-up, because a version should
    not fail for the server being busy.
    """

    def __init__(self, workers: int, most_calls: int) -> None:
        self._workers, self._most_calls = workers, most_calls
        self._calls: Counter[str] = Counter()  # running or waiting
        self._busy: Counter[str] = Counter()  # workers
        self._turns: dict[HostedVersion, None] = {}  # those with waiting calls, the longest unserved first

    def admit(self, version: HostedVersion, call: Call) -> None:
        """In a full queue, the call displaces one of a model that has more than its share, or is refused."""
        if not call.is_warm_up:
            self._make_room(version)
        self._calls[version.image.model] += 1
        version.lane_of(call).append(call)
        self._turns[version] = None

    def _make_room(self, version: HostedVersion) -> None:
        model, batching = version.image.model, version.image.batching
        if batching and len(version.batched) >= (batching.max_queued or math.inf) * batching.size:
            raise OverloadedError(f"{batching.max_queued} batches of this model are waiting")
        if self._calls.total() >= self._most_calls:
            refusal = OverloadedError(f"{self._most_calls} calls are running or waiting")
            lanes = [
                (self._calls[each.image.model], lane)
                for each in self._turns
                for lane in each.lanes
                if lane and not lane[-1].is_warm_up
            ]
            most, lane = max(lanes, key=lambda pair: pair[0], default=(0, deque[Call]()))
            if most <= self._calls[model] + 1:
                raise refusal
            lane.pop().fail(refusal)

    def put_back(self, version: HostedVersion, call: Call) -> None:
        """For a call that left the queue and has to run again. It keeps its place."""
        lane = version.lane_of(call)
        lane.insert(sum(each.arrived < call.arrived for each in lane), call)
        self._turns[version] = None

    def leave(self, version: HostedVersion, call: Call) -> None:
        """The call has its answer, or nobody waits for one any more."""
        _decrement(self._calls, version.image.model)
        if call in (lane := version.lane_of(call)):
            lane.remove(call)
        if not any(version.lanes):
            self._turns.pop(version, None)

    def candidates(self, now: float) -> list[HostedVersion]:
        """The versions that have a job and a right to a worker, the most deserving first."""
        is_full = self._busy.total() >= self._workers
        ready = [
            each
            for each in self._turns
            if (not is_full or not self._busy[each.image.model] or each.is_warming_up)
            and each.count_jobs(now)
        ]
        return sorted(ready, key=lambda each: self._busy[each.image.model])

    def next_batch_due(self, now: float) -> float:
        return min((due for each in self._turns if (due := each.batch_due) > now), default=math.inf)

    def occupy(self, version: HostedVersion) -> None:
        self._busy[version.image.model] += 1
        if version in self._turns:
            self._turns[version] = self._turns.pop(version)

    def vacate(self, version: HostedVersion) -> None:
        _decrement(self._busy, version.image.model)


def _decrement(counts: Counter[str], model: str) -> None:
    counts[model] -= 1
    if not counts[model]:
        del counts[model]
