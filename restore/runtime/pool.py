"""The worker threads that all restores share, and the order in which restores get them."""

import contextlib
import functools
import os
import queue
import threading
import time
from collections import deque
from typing import Protocol

from formats.cgroups import usable_cores
from restore.runtime.threads import LOCK, Task, log, start_thread, uninterrupted

_MOST_THREADS = 256


class PoolClient(Protocol):
    """A restore, as the pool sees it. All of this is used under `LOCK`."""

    @property
    def not_before(self) -> float:
        """When its rate cap and any pause allow the next read, on the monotonic clock."""

    def has_work(self, *, urgent: bool) -> bool: ...

    def lease(self, *, is_alone: bool) -> Task:
        """Work for one thread: a short turn, unless the client `is_alone` in the pool."""

    def preempt(self) -> None:
        """End the running leases after their present chunks."""


class Pool:
    """Serves chores first, then clients that a reader waits for, then the rest, each in turn."""

    def __init__(self, name: str, default_size: int, *, grows: bool = False) -> None:
        """A pool that `grows` has threads for all of its clients, so one whose reads hang stops no other."""
        self._grows = grows
        self.default_size = self._size = default_size
        self._name = name
        self._chores: deque[Task] = deque()
        self._running_chores: set[Task] = set()
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._clients: dict[PoolClient, int] = {}  # with its workers. The one served longest ago comes first
        self._wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._threads = self._sleeping = 0
        self._chores.extend(self._running_chores)
        self._running_chores.clear()

    def serve(self, client: PoolClient, workers: int, wanted_now: int = 1) -> None:
        """Raises `RuntimeError` if the pool has no thread, and can start none."""
        with LOCK:
            self._clients[client] = workers
            if self._grows:
                workers = sum(self._clients.values())
            self._size = max(self._size, min(workers, _MOST_THREADS))
            if not all(self._wake() for _ in range(wanted_now)):
                self._preempt(sparing=client)

    def dismiss(self, client: PoolClient) -> None:
        self._clients.pop(client, None)

    def submit(self, chore: Task) -> None:
        """Run `chore` ahead of all reads. It must be safe to run twice, as it may be after a fork."""
        self._chores.append(chore)
        self.resume_chores()

    def resume_chores(self) -> None:
        """A forked child inherits the chores, but no thread."""
        with LOCK:
            if self._chores and not self._wake():
                self._preempt(sparing=None)

    def is_busy(self) -> bool:
        return bool(self._chores) or self._sleeping < self._threads

    def adopt(self, chore: Task) -> Task:
        """A chore for the caller to run itself. A child that is forked meanwhile finishes it."""
        self._running_chores.add(chore)
        return functools.partial(self._do_chore, chore)

    @uninterrupted
    def _do_chore(self, chore: Task) -> None:
        chore()
        self._running_chores.discard(chore)

    def _preempt(self, sparing: PoolClient | None) -> None:
        for client in self._clients:
            if client is not sparing:
                client.preempt()

    def _wake(self) -> bool:
        """Whether one more thread will look for work."""
        if self._wakeups.qsize() < self._sleeping:
            self._wakeups.put(None)
            return True
        if self._threads >= self._size:
            return False
        try:
            start_thread(self._work, f"{self._name}-{self._threads}")
        except RuntimeError:  # the process is exiting, or is out of threads; one worker is enough
            if not self._threads:
                raise
            return False
        self._threads += 1
        return True

    def _work(self) -> None:
        while True:
            try:
                self._next_task()()
            except BaseException:
                log.exception("a restore worker failed")

    def _next_task(self) -> Task:
        is_asleep = False
        while True:
            with LOCK:
                self._sleeping -= is_asleep
                task, delay = self._choose()
                if task:
                    if self._chores or any(client.has_work(urgent=False) for client in self._clients):
                        self._wake()
                    return task
                self._sleeping += 1
            is_asleep = True
            with contextlib.suppress(queue.Empty):
                self._wakeups.get(timeout=delay)

    def _choose(self) -> tuple[Task | None, float | None]:
        """A task, or else how long until there may be one."""
        if self._chores:
            return self.adopt(self._chores.popleft()), None
        now, delay = time.monotonic(), None
        for urgent in (True, False):
            for client in self._clients:
                if not client.has_work(urgent=urgent):
                    continue
                if client.not_before <= now:
                    self._clients[client] = self._clients.pop(client)
                    return client.lease(is_alone=len(self._clients) == 1), None
                delay = min(client.not_before - now, delay or threading.TIMEOUT_MAX)
        return None, delay


LOCAL_POOL = Pool("restore", min(max(usable_cores(), 2), 16))
REMOTE_POOL = Pool("restore-remote", 16, grows=True)
