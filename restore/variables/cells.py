"""A cell holds a future of an immutable value. Every change replaces it, so a snapshot costs nothing."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

from formats.dtypes import Array
from restore.runtime.future import Future, TensorFuture
from restore.runtime.threads import LOCK, Task, holds_lock, uninterrupted

_T = TypeVar("_T")


class Cell:
    """Its fields belong to the store, and change only under `LOCK`."""

    def __init__(self, name: str, future: Future[Any] | None = None) -> None:
        self.name = name
        self.future = future
        self.swap: Any = None  # the pending `Swap`
        self.writer: Any = None  # the `Transaction` that has the right to write it

    @property
    def has_value(self) -> bool:
        """True also while a restore is pending, and False after one has failed."""
        future = self.future
        return future is not None and not future.has_failed()

    def replace(self, future: Future[Any] | None) -> None:
        """Under `atomically`. It counts as later than the write of an open transaction, and so wins."""
        if self.writer:
            self.writer.overtaken.add(self)
        self.publish(future)

    def publish(self, future: Future[Any] | None) -> None:
        """Under `atomically`."""
        _afterwards.garbage.append(self.future)
        self.future = future

    def __deepcopy__(self, memo: dict[int, Any]) -> "Cell":
        return Cell(self.name, self.future)

    def __reduce__(self) -> tuple[Any, ...]:
        """Only its array, which this waits for: a future may hold a whole restore."""
        future = self.future
        return _rebuilt, (self.name, None if future is None else future.result())

    def __repr__(self) -> str:
        return f"<Cell {self.name!r}>"


def _rebuilt(name: str, array: Array | None) -> Cell:
    return Cell(name, None if array is None else TensorFuture.ready(name, array))


class _Afterwards(threading.local):
    """What this thread has put off until it releases the lock."""

    def __init__(self) -> None:
        self.tasks: list[Task] = []
        self.garbage: list[object] = []  # dropping a value may free memory, and run a user's finalizer


_afterwards = _Afterwards()


def afterwards(task: Task) -> None:
    """Under `atomically`: run `task` once the lock is released. It must be safe to run twice."""
    _afterwards.tasks.append(task)


def atomically(step: Callable[[], _T]) -> _T:
    """Run `step` under the lock, and then what it has put off."""
    try:  # twice, since Ctrl-C may land on the way into either `_catch_up`
        try:
            with LOCK:
                return step()
        finally:
            _catch_up()
    finally:
        _catch_up()


def _catch_up() -> None:
    if (_afterwards.tasks or _afterwards.garbage) and not holds_lock():
        tasks = _afterwards.tasks[:]
        _run_all(tasks)
        del tasks
        _afterwards.garbage = []


@uninterrupted
def _run_all(tasks: list[Task]) -> None:
    _afterwards.tasks = []  # a task may itself call `atomically`
    for task in tasks:
        task()
