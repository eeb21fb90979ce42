"""Runs saves one after another off the caller's thread, and lets no failure go unnoticed."""

import contextlib
import functools
import logging
import os
import queue
import threading
import weakref
from collections.abc import Callable
from typing import TypeAlias

from formats.errors import CheckpointError, StorageError, clear_locals
from restore.interface import Future, holds_lock, start_thread, when_all

log = logging.getLogger("savedmodel")

StepWrite: TypeAlias = Callable[[], str]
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


class _Save:
    """One save's work. Any thread may `finish` it, at any time after `prepare`, and the first one writes."""

    def __init__(self, step: int, prepare: Callable[[], StepWrite]) -> None:
        self.future = SaveFuture(step)
        self._prepare: Callable[[], StepWrite] | None = prepare
        self._write: StepWrite | None = None
        self._writing = threading.Lock()
        self._outcome: str | BaseException | None = None  # stays None if it is withdrawn

    def prepare(self) -> None:
        """Take the snapshot. A signal handler may meanwhile take another, and write that."""
        if prepare := self._prepare:
            self._write, self._prepare = prepare(), None

    def withdraw(self) -> bool:
        """False if the write has begun."""
        if not self._writing.acquire(blocking=False):
            return False
        try:
            self._prepare = self._write = None
            return self._outcome is None
        finally:
            self._writing.release()

    def finish(self) -> None:
        with self._writing:
            try:
                self.prepare()
                if self._write and self._outcome is None:
                    self._outcome = self._write()
            except BaseException as error:
                clear_locals(error)  # a kept error must not keep a snapshot
                error.add_note(f"Step {self.future.step} was being saved in the background.")
                self._outcome = error
            self._prepare = self._write = None
        if isinstance(self._outcome, str):
            self.future.set_result(self._outcome)
        elif self._outcome:
            self.future.set_exception(self._outcome)


class SaveQueue:
    """Each save has a thread, which finishes the earlier ones first. An exit waits for it.

    A signal handler may call in at any point. Where the code that it has interrupted holds a lock that those
    threads need, or has a save half submitted, the handler finishes all the saves itself.
    """

    def __init__(self, most_pending: int) -> None:
        self._most_pending = most_pending
        self._submitting = threading.RLock()
        self._saves: list[_Save] = []  # those that are pending, or whose failure nobody has seen
        self._is_closed = False
        _queues.add(self)
        weakref.finalize(self, _log_unseen, self._saves)

    def submit(self, step: int, prepare: Callable[[], StepWrite], *, despite_failure: bool) -> SaveFuture:
        """`prepare` runs here, once there is room, so that the bound is also one on snapshots."""
        save, is_interrupting = _Save(step, prepare), self._finish_if_interrupting()
        with self._submitting:
            earlier = self._pending()
            try:
                # Listed at once, so that a handler's save comes after this one.
                self._saves[:] = [*filter(_is_open, self._saves), save]
                if len(earlier) >= self._most_pending:
                    when_all([earlier[0].future]).result()
                if not save.future.done():
                    if self._is_closed:
                        raise ValueError("the CheckpointManager is closed")
                    if not despite_failure:
                        self.raise_failure()
                save.prepare()
                work = functools.partial(self._finish_all, [*earlier, save])
                # In an `atexit` function, nothing waits for a new thread.
                if is_interrupting or not (threading.main_thread().is_alive() and _start(work)):
                    work()
            except BaseException:
                if save.withdraw():
                    self._saves[:] = [each for each in self._saves if each is not save]
                    save.future.set_result("")  # for a `drain` on another thread
                raise
        return save.future

    def _finish_all(self, saves: list[_Save]) -> None:
        """A method, so that a thread keeps the queue, whose end logs the failures that nobody has seen."""
        for save in saves:
            save.finish()

    def _finish_if_interrupting(self) -> bool:
        if is_interrupting := holds_lock() or self._submitting._is_owned():  # type: ignore[attr-defined]
            self._finish_all(self._pending())
        return bool(is_interrupting)

    def _pending(self) -> list[_Save]:
        return [each for each in self._saves if not each.future.done()]

    def drain(self, timeout: float | None = None) -> None:
        """Wait for the saves that have been submitted so far."""
        self._finish_if_interrupting()
        try:
            when_all([each.future for each in self._pending()]).result(timeout)
        except TimeoutError:
            raise TimeoutError(f"the pending saves did not finish within {timeout} s") from None

    async def drain_async(self) -> None:
        await when_all([each.future for each in self._pending()])

    def close(self) -> None:
        self._is_closed = True

    def raise_failure(self, but: SaveFuture | None = None) -> None:
        """The first that nobody has seen. Any others are told in its notes."""
        futures = [each.future for each in self._saves if each.future is not but]
        if unseen := [each for each in futures if each.has_unseen_failure()]:
            error = unseen[0].exception()
            for other in unseen[1:]:
                error.add_note(f"Step {other.step} failed too: {other.exception()}")
            raise error

    def forget_parents_saves(self) -> None:
        self._submitting = threading.RLock()
        for future in (each.future for each in self._pending()):
            future.set_exception(
                StorageError(f"step {future.step} is being saved by the parent of this process.")
            )
        self._saves.clear()


def _is_open(save: _Save) -> bool:
    return not save.future.done() or save.future.has_unseen_failure()


def _start(work: Callable[[], None]) -> bool:
    """False if no thread can start, as in Python 3.12 once it is exiting.

    Another thread starts it, because a signal handler inside `Thread.start` would hold up all new threads.
    """
    answers: queue.SimpleQueue[bool] = queue.SimpleQueue()

    def start() -> None:
        thread = threading.Thread(target=work, name="savedmodel-save", daemon=False)
        with contextlib.suppress(RuntimeError):
            thread.start()
        answers.put(thread.ident is not None)

    try:
        start_thread(start)
    except RuntimeError:
        return False
    return answers.get()


def _log_unseen(saves: list[_Save]) -> None:
    for future in (each.future for each in saves):
        if future.has_unseen_failure():
            error = future.exception()
            log.error(
                "step %d was not saved: %s",
                future.step,
                error if isinstance(error, CheckpointError) else repr(error),
            )


def _after_fork() -> None:
    for each in list(_queues):
        each.forget_parents_saves()


os.register_at_fork(after_in_child=_after_fork)
