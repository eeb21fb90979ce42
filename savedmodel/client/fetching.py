"""Settles the futures that were not ready in shared memory when the client attached.

Threads run only while there is something to fetch. All state is guarded by the restore engine's `LOCK`.
"""

import functools
import os
import threading
import weakref
from collections import deque
from typing import NamedTuple

from formats.dtypes import Array
from formats.layout.boxes import Box
from restore.errors import RestoreCancelledError, detached
from restore.futures import Failure, Interest, Outcome, Promise, Spec
from restore.pool import LOCK
from savedmodel.client.channels import Address, Channel, Scope
from savedmodel.protocol import wire
from savedmodel.protocol.errors import decode_error

_BATCH_BYTES = 8 << 20
_BATCH_TENSORS = 20_000
_unfinished: "weakref.WeakSet[Fetcher]" = weakref.WeakSet()


class Wanted(NamedTuple):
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
        self._pending: dict[int, tuple[Wanted, Promise]] = {}
        self.reset()

    def reset(self) -> None:
        """All that is pending lies idle until its next wait."""
        self._background = _Lane(urgent=False, most_threads=2)
        self._urgent = _Lane(urgent=True, most_threads=4)
        self._in_flight: set[int] = set()

    def add(self, wanted: Wanted) -> Promise:
        promise = Promise(functools.partial(self._want, wanted.slot))
        self._pending[wanted.slot] = wanted, promise
        return promise

    def start(self, *, lazy: bool) -> None:
        with LOCK:
            _unfinished.add(self)
            for slot in () if lazy else self._pending:
                self._want(slot, Interest.START)
            self._release_if_finished()

    def cancel(self) -> None:
        error = RestoreCancelledError("the tensors were cancelled, or their client closed.")
        with LOCK:
            self._fail(list(self._pending), Failure(error, retrieved=True))
            self._scope.close()

    def _want(self, slot: int, interest: Interest) -> None:
        lane = self._urgent if interest == Interest.FIRST else self._background
        if slot in lane.asked or slot in self._urgent.asked:
            return
        lane.asked.add(slot)
        lane.queue.append(slot)
        if lane.threads < lane.most_threads:
            lane.threads += 1
            threading.Thread(target=self._work, args=(lane,), name="savedmodel-fetch", daemon=True).start()

    def _work(self, lane: _Lane) -> None:
        while batch := self._take(lane):
            try:
                self._fetch(batch, lane.urgent)
            except Exception as error:
                with LOCK:
                    if self._scope.closed:  # closing wakes this thread before it cancels what is pending
                        self.cancel()
                    self._fail(list(batch), Failure(detached(error, self._address.location)))

    def _take(self, lane: _Lane) -> dict[int, Wanted]:
        batch: dict[int, Wanted] = {}
        nbytes = 0
        with LOCK:
            while lane.queue and nbytes < _BATCH_BYTES and len(batch) < _BATCH_TENSORS:
                slot = lane.queue.popleft()
                # Asking twice is how a tensor that the server has yet to read gets ahead of the others.
                asks_again = lane.urgent and self._is_loading
                if slot in self._pending and (asks_again or slot not in self._in_flight):
                    batch[slot] = wanted = self._pending[slot][0]
                    nbytes += wanted.spec.nbytes if wanted.mapped is None else 0
            self._in_flight.update(batch)
            if not batch:
                lane.threads -= 1
        return batch

    def _fetch(self, batch: dict[int, Wanted], urgent: bool) -> None:
        """Each tensor leaves `batch` as it is settled."""
        request = {
            "op": "fetch",
            "load": self._load,
            "urgent": urgent,
            "mapped": [slot for slot, wanted in batch.items() if wanted.mapped is not None],
            "sent": [
                [slot, wanted.box and [[axis.start, axis.stop, axis.step] for axis in wanted.box]]
                for slot, wanted in batch.items()
                if wanted.mapped is None
            ],
        }
        with Channel(self._address, self._scope, request, None) as channel:
            while batch:
                header, payload = channel.read_frame()
                for slot in header["slots"]:
                    _, name, (dtype, shape, _), _, mapped = batch[slot]
                    if "failure" in header:
                        self._settle(slot, Failure(decode_error(header["failure"])))
                    elif payload is None:
                        self._settle(slot, Failure(channel.damaged(name)))
                    else:
                        self._settle(
                            slot, wire.decode_array(payload, dtype, shape) if mapped is None else mapped
                        )
                    del batch[slot]

    def _settle(self, slot: int, outcome: Outcome) -> None:
        with LOCK:
            if entry := self._pending.pop(slot, None):
                self._release_if_finished()
                entry[1].fraction = 1.0
                entry[1].settle((outcome,))
            elif isinstance(outcome, Failure):
                outcome.retrieved = True

    def _fail(self, slots: list[int], failure: Failure) -> None:
        if slots := [slot for slot in slots if slot in self._pending]:
            for slot in slots:
                self._settle(slot, failure)
        else:
            failure.retrieved = True

    def _release_if_finished(self) -> None:
        if not self._pending:
            self._lease = None
            _unfinished.discard(self)


def cancel_closed() -> None:
    """Fail what is pending for the clients that have been closed."""
    with LOCK:
        for fetcher in list(_unfinished):
            if fetcher._scope.closed:
                fetcher.cancel()


def _after_fork() -> None:
    for fetcher in list(_unfinished):
        fetcher.reset()


os.register_at_fork(after_in_child=_after_fork)
