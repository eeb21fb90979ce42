"""The writers' lock of a local destination, which neither Ctrl-C nor a fork can leave held."""

import contextlib
import errno
import fcntl
import functools
import io
import os
import weakref
from collections.abc import Callable, Generator
from typing import Any, Generic, TypeVar

from formats.errors import CheckpointExistsError
from formats.storage.local import UNSUPPORTED_CALL

LOCK_FILE = "lock"

_Value = TypeVar("_Value")
_open_locks: set[io.FileIO] = set()


class _PerUse(property):
    """A method that is made anew for each use. `ExitStack` calls it on the class, as it does any other."""

    def __call__(self, instance: object, *arguments: object) -> Any:
        return self.__get__(instance)(*arguments)


class InterruptSafe(Generic[_Value]):
    """A generator as a context manager, whose cleanup runs wherever Ctrl-C lands.

    An interrupt at the entry of `__exit__` skips all of it, and a notebook then keeps the generator suspended
    in its last traceback. But the `with` statement always drops its `__exit__`, so that closes the generator.
    """

    def __init__(self, body: Generator[_Value, None, None]) -> None:
        self._body = body
        self._manager = contextlib.contextmanager(lambda: body)()
        self._watch: object = None

    def __enter__(self) -> _Value:
        return self._manager.__enter__()

    def _make_exit(self) -> Callable[..., None]:
        leave = functools.partial(self._leave)
        self._watch = weakref.ref(leave, lambda _: self._body.close())
        return leave

    __exit__: Any = _PerUse(_make_exit)

    def _leave(self, *exception: Any) -> None:
        try:
            self._manager.__exit__(*exception)
        finally:
            self._watch = None
            self._body.close()


def writer_lock(area: str) -> InterruptSafe[None]:
    """Make the directory `area`, and wait for the lock file in it. Both are removed on leaving."""
    return InterruptSafe(_hold(area))


def _hold(area: str) -> Generator[None, None, None]:
    path, owner = os.path.join(area, LOCK_FILE), os.getpid()
    while True:
        if (lock := _open_lock(area, path)) is None:
            continue
        with lock:  # closing it releases it, and runs no Python code that could be interrupted
            _open_locks.add(lock)
            try:
                _flock(lock, fcntl.LOCK_EX)
                if not _is_at(lock, path):  # its last holder removed it
                    continue
                try:
                    yield
                    return
                finally:
                    if os.getpid() == owner:
                        _release(lock, path)
            finally:
                _open_locks.discard(lock)


def _open_lock(area: str, path: str) -> io.FileIO | None:
    """None if the last holder removed the directory meanwhile."""
    with contextlib.suppress(FileExistsError):
        os.mkdir(area)
    if os.path.islink(area):
        raise CheckpointExistsError("a save needs this name for its work, but it is a link.", path=area)
    try:
        return io.FileIO(path, "w+", opener=_open_unfollowed)
    except FileNotFoundError:
        return None


def _open_unfollowed(path: str, flags: int) -> int:
    return os.open(path, flags & ~os.O_TRUNC | os.O_NOFOLLOW, 0o666)


def _is_at(lock: io.FileIO, path: str) -> bool:
    try:
        return os.path.samestat(os.fstat(lock.fileno()), os.stat(path))
    except FileNotFoundError:
        return False


def _release(lock: io.FileIO, path: str) -> None:
    with contextlib.suppress(OSError):  # the next writer may have moved in already
        os.unlink(path)
        os.rmdir(os.path.dirname(path))
    _flock(lock, fcntl.LOCK_UN)  # closing is not enough if a forked child has a copy


def _flock(lock: io.FileIO, operation: int) -> None:
    try:
        fcntl.flock(lock.fileno(), operation)
    except OSError as error:
        # Some cluster file systems are mounted without locks. There, as in a bucket, there is one writer.
        if error.errno not in (*UNSUPPORTED_CALL, errno.ENOLCK):
            raise


def _close_inherited_locks() -> None:
    """A child that kept its copies could outlive a killed parent, and make every later writer wait."""
    while _open_locks:
        _open_locks.pop().close()


os.register_at_fork(after_in_child=_close_inherited_locks)
