"""Settles the futures that were not ready in shared memory when the client attached.

Threads run only while there is something to fetch.
"""

import contextlib
import functools
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from formats.dtypes import Array
from formats.errors import CheckpointError
from formats.interface import Box
from restore import RestoreCancelledError, TensorFuture
from restore.errors import detached
from restore.interface import Allotment, Future, Interest, Spec, in_background, uninterrupted
from savedmodel.client.channels import Address, Channel, ConnectionLostError, PartialFrame, Scope
from savedmodel.protocol import wire
from savedmodel.protocol.errors import ServiceError, ServiceTimeoutError, decode_error

_BATCH_BYTES = 32 << 20  # each batch costs a connection, and a wait for its last tensor costs all of it
_BATCH_TENSORS = 20_000
_RETRY_PAUSES = (0, 0.1, 0.2, 0.4, 0.8, 1.6)  # in seconds, between connections that bring nothing
_unfinished: "weakref.WeakSet[Fetcher]" = weakref.WeakSet()


class PendingFetch(NamedTuple):
    slot: int  # in the server's list
    name: str
    spec: Spec
    box: Box | None
    mapped: Array | None  # its place in shared memory; without one, its bytes are sent


class _Lane:
    def __init__(self, *, urgent: bool, most_threads: int) -> None:
        self.urgent, self.most_threads = urgent, most_threads
        self.queue: deque[int] = deque()
        self.asked: set[int] = set()
        self.threads = 0


class Fetcher:
    def __init__(self, address: Address, scope: Scope, load: str, lease: Channel, is_loading: bool) -> None:
        self._address, self._scope, self._load = address, Scope(scope), load
        self._lease: Channel | None = lease
        self._is_loading = is_loading
        self._pending: dict[int, tuple[PendingFetch, TensorFuture]] = {}
        self.reset()

    def reset(self) -> None:
        """All that is pending lies idle until its next wait."""
        self._lock = threading.Lock()  # for the lanes
        self._background = _Lane(urgent=False, most_threads=2)
        self._urgent = _Lane(urgent=True, most_threads=4)
        self._in_flight: set[int] = set()

    def add(self, wanted: PendingFetch) -> TensorFuture:
        future = TensorFuture(wanted.name, wanted.spec, functools.partial(self._want, [wanted.slot]))
        self._pending[wanted.slot] = wanted, future
        return future

    def start(self, *, lazy: bool) -> None:
        _unfinished.add(self)
        try:
            self._scope.add(self)
        except ServiceError:
            self.cancel()
        self._want([] if lazy else list(self._pending), Interest.START)
        self._release_if_finished()

    @uninterrupted
    def interrupt(self) -> None:
        """Fail what is pending, as the scope closes."""
        error = RestoreCancelledError("the tensors were cancelled, or their client closed.")
        self._fail(list(self._pending), error)

    def cancel(self, *, sparing: Iterable[Future[Any]] = ()) -> None:
        self.interrupt()
        self._scope.close()

    def when_stopped(self, close: Callable[[], object]) -> None:
        close()

    @uninterrupted
    def _want(self, slots: list[int], interest: Interest) -> None:
        lane = self._urgent if interest == Interest.FIRST else self._background
        with self._lock:
            new = [slot for slot in slots if slot not in lane.asked and slot not in self._urgent.asked]
            lane.queue.extend(new)
            with contextlib.suppress(RuntimeError):  # out of threads; the next wait tries again
                for _ in range(min(len(new), lane.most_threads - lane.threads)):
                    in_background(functools.partial(self._work, lane))
                    lane.threads += 1
                lane.asked.update(new)

    def _work(self, lane: _Lane) -> None:
        while batch := self._take(lane):
            try:
                self._fetch(batch, lane.urgent)
            except Exception as error:
                if self._scope.closed:  # closing may wake this thread before it cancels what is pending
                    self.interrupt()
                self._fail(list(batch), detached(error, self._address.location))

    def _take(self, lane: _Lane) -> dict[int, PendingFetch]:
        batch: dict[int, PendingFetch] = {}
        nbytes = 0
        with self._lock:
            while lane.queue and nbytes < _BATCH_BYTES and len(batch) < _BATCH_TENSORS:
                slot = lane.queue.popleft()
                # Asking twice is how a tensor that the server has yet to read gets ahead of the others.
                asks_again = lane.urgent and self._is_loading
                if (entry := self._pending.get(slot)) and (asks_again or slot not in self._in_flight):
                    batch[slot] = wanted = entry[0]
                    nbytes += wanted.spec.nbytes if wanted.mapped is None else 0
            self._in_flight.update(batch)
            if not batch:
                lane.threads = max(0, lane.threads - 1)
        return batch

    def _fetch(self, batch: dict[int, PendingFetch], urgent: bool) -> None:
        """Each tensor leaves `batch` as it is settled. Over HTTP, a new connection goes on from a cut."""
        partial: PartialFrame | None = None
        failures = 0
        while batch:
            channel, left = None, len(batch)
            try:
                with Channel(
                    self._address, self._scope, self._request(batch, urgent, partial), None
                ) as channel:
                    self._receive(channel, batch, partial)
            except (ConnectionLostError, ServiceTimeoutError):
                cut = channel and channel.partial
                if len(batch) < left or (cut and cut.received > (partial.received if partial else 0)):
                    failures = 0
                if not self._address.is_http or failures == len(_RETRY_PAUSES):
                    raise
                partial = cut or (partial if partial and partial.header["slots"][0] in batch else None)
                time.sleep(_RETRY_PAUSES[failures])
                failures += 1

    def _request(
        self, batch: dict[int, PendingFetch], urgent: bool, partial: PartialFrame | None
    ) -> wire.Header:
        return {
            "op": "fetch",
            "load": self._load,
            "urgent": urgent,
            "received": [[partial.header["slots"][0], partial.received]] if partial else [],
            "mapped": [slot for slot, wanted in batch.items() if wanted.mapped is not None],
            "sent": [
                [slot, wanted.box and [[axis.start, axis.stop, axis.step] for axis in wanted.box]]
                for slot, wanted in batch.items()
                if wanted.mapped is None
            ],
        }

    def _receive(
        self, channel: Channel, batch: dict[int, PendingFetch], partial: PartialFrame | None
    ) -> None:
        allotment = Allotment(wanted.spec.nbytes for wanted in batch.values() if wanted.mapped is None)
        while batch:
            header, payload = channel.read_frame(partial, allotment)
            for slot in header["slots"]:
                _, name, (dtype, shape, _), _, mapped = batch[slot]
                if "failure" in header:
                    self._settle(slot, decode_error(header["failure"]))
                elif payload is None:
                    self._settle(slot, channel.damaged(name))
                else:
                    self._settle(slot, wire.decode_array(payload, dtype, shape) if mapped is None else mapped)
                del batch[slot]

    def _fail(self, slots: list[int], error: CheckpointError) -> None:
        TensorFuture.fail_all([entry[1] for entry in map(self._pending.get, slots) if entry], error)
        for slot in slots:
            self._settle(slot, error)

    def _settle(self, slot: int, outcome: Array | CheckpointError) -> None:
        if not (entry := self._pending.get(slot)):
            return
        if len(self._pending) == 1:
            self._lease = None  # first, so that a reader who drops the last array frees the version
        if isinstance(outcome, CheckpointError):
            entry[1].set_exception(outcome)
        else:
            entry[1].set_result(outcome)
        self._pending.pop(slot, None)
        self._release_if_finished()

    def _release_if_finished(self) -> None:
        if not self._pending:
            self._lease = None
            _unfinished.discard(self)


def _after_fork() -> None:
    for fetcher in list(_unfinished):
        fetcher.reset()


os.register_at_fork(after_in_child=_after_fork)
