"""Keeps background threads out of PyTorch and JAX once the interpreter exits.

Python ends such a thread where it next takes the GIL, and inside those libraries that aborts the process.
"""

import atexit
import contextlib
import math
import os
import time
from collections.abc import Callable, Iterator

from formats.errors import ExitingError
from restore.engine.scheduler import fail_unfinished
from restore.runtime.pool import LOCAL_POOL, REMOTE_POOL
from restore.runtime.promise import are_hooks_running

_calls: set[object] = set()
_is_exiting = _has_been_called = False
_MOST_WAIT_SECONDS = 1.0
_POLL_SECONDS = 0.001  # calls are many and an exit is one, so it is the exit that pays


@contextlib.contextmanager
def framework_call() -> Iterator[None]:
    """Marks a short call into either library. An exit waits for it, and refuses later ones."""
    global _has_been_called
    _has_been_called = True
    call = object()
    try:
        _calls.add(call)
        if _is_exiting:
            raise ExitingError("the interpreter is exiting.")
        yield
    finally:
        _calls.discard(call)


@atexit.register
def _wait_for_calls() -> None:
    global _is_exiting
    _is_exiting = True
    _wait_while(lambda: _calls, math.inf)
    if _has_been_called:  # freeing one of their tensors is a call too, and workers and hooks do that
        fail_unfinished(ExitingError("the interpreter is exiting."))
        for is_running in (LOCAL_POOL.is_busy, REMOTE_POOL.is_busy, are_hooks_running):
            _wait_while(is_running, _MOST_WAIT_SECONDS)


def _wait_while(condition: Callable[[], object], most_seconds: float) -> None:
    deadline = time.monotonic() + most_seconds
    while condition() and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)


os.register_at_fork(after_in_child=_calls.clear)
