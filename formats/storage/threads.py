"""Overlaps round trips. `concurrent.futures` would delay an exit, and refuses work during one."""

import contextlib
import contextvars
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class Background(Generic[_Result]):
    """One call, on a thread of its own."""

    def __init__(self, function: Callable[[], _Result]) -> None:
        self._error: BaseException | None = None
        self._thread = threading.Thread(target=self._run, args=(function,), name="storage", daemon=True)
        self._thread.start()

    def _run(self, function: Callable[[], _Result]) -> None:
        try:
            self._result = function()
        except BaseException as error:
            self._error = error

    def wait(self, seconds: float | None = None) -> bool:
        """Whether it has ended in time."""
        self._thread.join(seconds)
        return not self._thread.is_alive()

    def result(self) -> _Result:
        self.wait()
        if self._error:
            raise self._error
        return self._result


def map_concurrently(
    function: Callable[[_Item], _Result], items: Sequence[_Item], width: int = 16
) -> list[_Result]:
    """The results in order. After a failure no further call starts, and the earliest item's is raised."""
    if len(items) <= 1 or width <= 1:
        return [function(item) for item in items]
    waiting = deque(enumerate(items))
    results: dict[int, _Result] = {}
    errors: dict[int, BaseException] = {}

    def work() -> None:
        while not errors:
            try:
                position, item = waiting.popleft()
            except IndexError:
                return
            try:
                results[position] = function(item)
            except BaseException as error:
                errors[position] = error

    threads = []
    with contextlib.suppress(RuntimeError):  # with no more threads to be had, the caller does the work
        for _ in range(min(width, len(items)) - 1):
            context = contextvars.copy_context()
            thread = threading.Thread(target=context.run, args=(work,), name="storage", daemon=True)
            thread.start()
            threads.append(thread)
    work()
    for thread in threads:
        thread.join()
    if errors:
        try:
            raise errors[min(errors)]
        finally:
            errors.clear()  # or the error would keep itself, and its buffers, alive
    return [results[position] for position in range(len(items))]
