"""Runs saves one after another off the caller's thread, and lets no failure go unnoticed."""

import logging
import os
import threading
import weakref
from collections.abc import Callable
from typing import TypeAlias

from formats.errors import CheckpointError, StorageError, clear_locals
from restore.interface import Future, when_all

log = logging.getLogger("savedmodel")

Write: TypeAlias = Callable[[], str]
_queues: "weakref.WeakSet[SaveQueue]" = weakref.WeakSet()


class SaveFuture(Future[str]):
    """A save under way, which cannot be cancelled. Its result is the step's prefix, once that is durable."""

    def __init__(self, step: int) -> None:
        super().__init__()
        self.step = step

    def _overdue(self) -> str:
        return f"step {self.step} was not saved"

    def __repr__(self) -> str:
        state = "failed" if self.has_failed() else "saved" if self.done() else "pending"
        return f"<SaveFuture of step {self.step}: {state}>"


class SaveQueue:
    """Each save has a thread, which waits for the earlier ones. It is no daemon, so an exit waits for it."""

    def __init__(self, most_pending: int) -> None:
        self._most_pending = most_pending
        self._submitting = threading.RLock()
        self._saves: list[SaveFuture] = []  # those that are pending, or whose failure nobody has seen
        self._is_closed = False
        _queues.add(self)
        weakref.finalize(self, _log_unseen, self._saves)

    def submit(self, step: int, prepare: Callable[[], Write]) -> SaveFuture:
        """`prepare` runs here, once there is room, so that the bound is also one on snapshots."""
        future, writes = SaveFuture(step), list[Write]()
        with self._submitting:
            if len(pending := self._pending()) >= self._most_pending:
                when_all(pending[:1]).result()
            if self._is_closed:
                raise ValueError("the CheckpointManager is closed")
            self.raise_failure()
            writes.append(prepare())
            work = threading.Thread(
                target=self._write,
                args=(future, writes, when_all(pending)),
                name="savedmodel-save",
                daemon=False,
            )
            try:
                self._saves[:] = [
                    *(each for each in self._saves if not each.done() or each.has_unseen_failure()),
                    future,
                ]
                _start_or_run(work)
            except BaseException:
                if _take(writes):  # Ctrl-C came before the thread had begun, so there is no such save
                    self._saves[:] = [each for each in self._saves if each is not future]
                raise
        if (
            not threading.main_thread().is_alive()
        ):  # as in an `atexit` function: nothing waits for a new thread
            self.drain()
        return future

    def _write(self, future: SaveFuture, writes: list[Write], earlier: Future[None]) -> None:
        if not (write := _take(writes)):
            return
        earlier.result()
        try:
            prefix = write()
        except BaseException as error:
            clear_locals(error)  # a kept error must not keep a snapshot
            error.add_note(f"Step {future.step} was being saved in the background.")
            del write
            future.set_exception(error)
        else:
            del write
            future.set_result(prefix)

    def _pending(self) -> list[SaveFuture]:
        return [each for each in self._saves if not each.done()]

    def drain(self, timeout: float | None = None) -> None:
        """Wait for the saves that have been submitted so far."""
        try:
            when_all(self._pending()).result(timeout)
        except TimeoutError:
            raise TimeoutError(f"the pending saves did not finish within {timeout} s") from None

    async def drain_async(self) -> None:
        await when_all(self._pending())

    def close(self) -> None:
        self._is_closed = True

    def raise_failure(self) -> None:
        """The first that nobody has seen. Any others are told in its notes."""
        if unseen := [each for each in self._saves if each.has_unseen_failure()]:
            error = unseen[0].exception()
            for other in unseen[1:]:
                error.add_note(f"Step {other.step} failed too: {other.exception()}")
            raise error

    def forget_parents_saves(self) -> None:
        self._submitting = threading.RLock()
        for future in self._pending():
            future.set_exception(
                StorageError(f"step {future.step} is being saved by the parent of this process.")
            )
        self._saves.clear()


def _take(writes: list[Write]) -> Write | None:
    try:
        return writes.pop()
    except IndexError:
        return None


def _start_or_run(thread: threading.Thread) -> None:
    try:
        thread.start()
    except RuntimeError:  # Python 3.12 starts none once it is exiting
        if thread.ident is not None:
            raise
        thread.run()


def _log_unseen(saves: list[SaveFuture]) -> None:
    for future in saves:
        if future.has_unseen_failure():
            error = future.exception()
            log.error(
                "step %d was not saved: %s",
                future.step,
                error if isinstance(error, CheckpointError) else repr(error),
            )


def _after_fork() -> None:
    for queue in list(_queues):
        queue.forget_parents_saves()


os.register_at_fork(after_in_child=_after_fork)
