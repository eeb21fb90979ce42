"""Keeps background threads out of PyTorch and JAX once the interpreter exits.

Python ends such a thread where it next takes the GIL, and inside those libraries that aborts the process.
"""

import atexit
import contextlib
import os
from collections.abc import Iterator

from formats.errors import ExitingError
from restore.engine.scheduler import fail_unfinished
from restore.runtime.combinators import when_all
from restore.runtime.future import Future
from restore.runtime.pool import LOCAL_POOL, REMOTE_POOL

_calls: set[Future[None]] = set()
_is_exiting = _has_been_called = False
_MOST_WAIT_SECONDS = 1.0


@contextlib.contextmanager
def framework_call() -> Iterator[None]:
    """Marks a short call into either library. An exit waits for it, and refuses later ones."""
    global _has_been_called
    _has_been_called = True
    ended: Future[None] = Future()
    try:
        _calls.add(ended)
        if _is_exiting:
            raise ExitingError("the interpreter is exiting.")
        yield
    finally:
        _calls.discard(ended)
        ended.set_result(None)


@atexit.register
def _wait_for_calls() -> None:
    global _is_exiting
    _is_exiting = True
    when_all(_calls.copy()).result()
    if _has_been_called:  # freeing one of their tensors is a call too, and a worker does that at any point
        fail_unfinished(ExitingError("the interpreter is exiting."))
        for pool in (LOCAL_POOL, REMOTE_POOL):
            pool.wait_until_idle(_MOST_WAIT_SECONDS)


os.register_at_fork(after_in_child=_calls.clear)
