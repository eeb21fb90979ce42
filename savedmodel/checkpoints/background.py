"""Runs saves one after another off the caller's thread, and lets no failure go unnoticed."""

import contextlib
import logging
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Generator
from typing import Any, Self, TypeAlias

from formats.errors import CheckpointError, StorageError, clear_locals
from restore import callbacks
from restore.futures import Interest, Promise, block, suspend

log = logging.getLogger("savedmodel")

Write: TypeAlias = Callable[[], str]
_queues: "weakref.WeakSet[SaveQueue]" = weakref.WeakSet()


class SaveFuture:
    """A save under way, which cannot be cancelled. Any thread may block on it, and any loop await it."""

    def __init__(self, step: int) -> None:
        self.step = step
        self._promise = Promise()
        self._prefix = ""
        self._error: BaseException | None = None
        self._is_seen = False

    def done(self) -> bool:
        return self._promise.outcomes is not None

    def result(self, timeout: float | None = None) -> str:
        """The step's prefix, once it is durable."""
        if error := self.exception(timeout):
            raise error
        return self._prefix

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if not block([self._promise], Interest.WAIT, timeout):
            raise TimeoutError(f"step {self.step} was not saved within {timeout} s")
        self._is_seen = True
        return self._error

    def add_done_callback(self, callback: Callable[[Self], object]) -> None:
        """Call it with this future, on the callback thread, also if the save is done already."""

        def call() -> None:
            callback(self)

        def schedule() -> None:
            with contextlib.suppress(RuntimeError):  # no thread can start, as the interpreter is exiting
                callbacks.schedule(call)

        self._promise.add_hook(schedule)

    def __await__(self) -> Generator[Any, None, str]:
        yield from suspend([self._promise], Interest.WAIT).__await__()
        return self.result()

    def __repr__(self) -> str:
        state = "pending" if not self.done() else "failed" if self._error else "saved"
        return f"<SaveFuture of step {self.step}: {state}>"


class SaveQueue:
    """Its thread lives only while there is work, and is no daemon, so the interpreter waits for it."""

    def __init__(self, most_pending: int) -> None:
        self._most_pending = most_pending
        self._changed = threading.Condition()
        self._pending: deque[tuple[SaveFuture, Write]] = deque()
        self._failed: list[SaveFuture] = []
        self._is_closed = False
        _queues.add(self)
        weakref.finalize(self, _log_unseen, self._failed)

    def submit(self, step: int, prepare: Callable[[], Write]) -> SaveFuture:
        """`prepare` runs here, once there is room, so that the bound is also one on snapshots."""
        future = SaveFuture(step)
        with self._changed:
            self._changed.wait_for(lambda: len(self._pending) < self._most_pending)
            if self._is_closed:
                raise ValueError("the CheckpointManager is closed")
            self.raise_failure()
            self._pending.append((future, prepare()))
            is_served = len(self._pending) > 1 or self._start_thread()
        if not is_served:
            self._work()
        elif _is_exiting():
            self.drain()
        return future

    def _start_thread(self) -> bool:
        try:
            threading.Thread(target=self._work, name="savedmodel-save", daemon=False).start()
        except RuntimeError:  # Python 3.12 starts none once it is exiting
            return False
        return True

    def _work(self) -> None:
        has_more = True
        while has_more:
            with self._changed:
                future, write = self._pending[0]
            try:
                future._prefix = write()
            except BaseException as error:
                clear_locals(error)  # a kept error must not keep a snapshot
                error.add_note(f"Step {future.step} was being saved in the background.")
                future._error = error
            del write
            with self._changed:
                self._pending.popleft()
                if future._error:
                    self._failed.append(future)
                future._promise.settle(())
                has_more = bool(self._pending)
                self._changed.notify_all()

    def _promises(self) -> list[Promise]:
        with self._changed:
            return [future._promise for future, _ in self._pending]

    def drain(self, timeout: float | None = None) -> None:
        """Wait for the saves that have been submitted so far."""
        if not block(self._promises(), Interest.WAIT, timeout):
            raise TimeoutError(f"the pending saves did not finish within {timeout} s")

    async def drain_async(self) -> None:
        await suspend(self._promises(), Interest.WAIT)

    def close(self) -> None:
        with self._changed:
            self._is_closed = True

    def raise_failure(self) -> None:
        """The first that nobody has seen. Any others are told in its notes."""
        with self._changed:
            unseen = [each for each in self._failed if not each._is_seen]
            self._failed.clear()
        if unseen and (error := unseen[0].exception()):
            for other in unseen[1:]:
                error.add_note(f"Step {other.step} failed too: {other.exception()}")
            raise error

    def forget_parents_saves(self) -> None:
        self._changed = threading.Condition()
        self._failed.clear()
        inherited, self._pending = self._pending, deque()
        for future, _ in inherited:
            future._error = StorageError(f"step {future.step} is being saved by the parent of this process.")
            future._promise.settle(())


def _is_exiting() -> bool:
    """From then on, as in an `atexit` function, nothing may be left to wait for a new thread."""
    return not threading.main_thread().is_alive()


def _log_unseen(failed: list[SaveFuture]) -> None:
    for future in failed:
        if not future._is_seen:
            is_ours = isinstance(future._error, CheckpointError)
            log.error(
                "step %d was not saved: %s", future.step, future._error if is_ours else repr(future._error)
            )


def _after_fork() -> None:
    for queue in list(_queues):
        queue.forget_parents_saves()


os.register_at_fork(after_in_child=_after_fork)
