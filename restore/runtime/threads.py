"""The package's one lock, how it starts threads, and the thread that runs users' callbacks.

`LOCK` guards bookkeeping only: no read, arithmetic, hook or user's code runs under it. A fork holds it, so
a child sees consistent state. Python's `Thread`, `Event` and `Condition` are avoided, because Ctrl-C can
land between their steps and leave a lock of theirs held.
"""

import _thread
import contextlib
import functools
import logging
import os
import queue
import threading
from collections.abc import Callable
from typing import ParamSpec, TypeAlias, TypeVar

from formats.forking import hold_across_fork

LOCK = threading.RLock()
log = logging.getLogger("restore")

Task: TypeAlias = Callable[[], object]
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def holds_lock() -> bool:
    """Whether this thread holds `LOCK`."""
    return bool(LOCK._is_owned())  # type: ignore[attr-defined]


def uninterrupted(step: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Makes a change of state all or nothing: if Ctrl-C lands inside it, it runs again before raising.

    So the step must be safe to repeat from any point, and must raise nothing of its own.
    """

    @functools.wraps(step)
    def run(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        try:
            return step(*args, **kwargs)
        except BaseException:
            step(*args, **kwargs)
            raise

    return run


def start_thread(work: Task, name: str | None = None) -> None:
    """Start a thread that never delays an exit. Raises `RuntimeError` if the process can start no more."""

    def run() -> None:
        if name:
            threading.current_thread().name = name
        work()

    _thread.start_new_thread(run, ())


class Daemon:
    """One thread that repeats `turn` for ever. It starts on demand, and again in a forked child."""

    def __init__(self, name: str, turn: Task) -> None:
        self._name, self._turn = name, turn
        self._forget()
        os.register_at_fork(after_in_child=self._forget)

    def _forget(self) -> None:
        self._is_running = threading.Lock()

    def start(self) -> None:
        """Takes no lock, so a finalizer may call it. If no thread can start, the next call tries again."""
        if not self._is_running.locked():
            with contextlib.suppress(RuntimeError):
                start_thread(self._run, self._name)

    def _run(self) -> None:
        if self._is_running.acquire(blocking=False):
            while True:
                try:
                    self._turn()
                except BaseException:
                    log.exception("the thread %s met an error", self._name)


_callbacks: queue.SimpleQueue[Task] = queue.SimpleQueue()
_callback_thread = Daemon("restore-callbacks", lambda: _callbacks.get()())


def call_soon(callback: Task) -> None:
    """Run a user's callback on the callback thread, where a slow one holds up no read and no waiter."""
    _callbacks.put(callback)
    _callback_thread.start()


def _after_fork() -> None:
    global _callbacks
    _callbacks = queue.SimpleQueue()


hold_across_fork(LOCK)
os.register_at_fork(after_in_child=_after_fork)
