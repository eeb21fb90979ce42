"""Makes a fork wait for a moment at which its child can work.

Heavy libraries are imported on first use. A child that is forked while another thread is in the middle of an
import inherits a half-made module and its held lock, and hangs when it needs that module. So a fork first
waits for other threads' imports of libraries, and then takes the locks that were given to `hold_across_fork`.
"""

import _imp
import concurrent.futures.thread  # noqa: F401 (see below)
import contextlib
import importlib._bootstrap
import logging  # noqa: F401
import os
import sys
import threading
import time
from typing import Any

# Handlers run before a fork in reverse order of registration. The two libraries above hold a lock across
# one, which an importing thread may need, so they are imported first in order to take theirs after the wait.

_MOST_WAIT_SECONDS = 30  # an import may itself be waiting for the thread that forks
_LIBRARIES = {"formats", "restore", "savedmodel", "h5py", "ml_dtypes", "numpy", *sys.stdlib_module_names}
_stuck_imports: set[str] = set()  # those that outlasted the wait, which no later fork repeats
_locks: list[Any] = []
_held = threading.local()


def hold_across_fork(lock: Any) -> None:
    """No fork happens while another thread holds this re-entrant lock. Later ones are taken first."""
    _locks.insert(0, lock)


def _is_library(name: str) -> bool:
    """Whether a fork waits for this module. A program's own module may do all its work in its import."""
    file = getattr(sys.modules.get(name), "__file__", None)  # it has none until its code starts to run
    is_installed = file is None or "site-packages" in file or "dist-packages" in file
    return is_installed or name.partition(".")[0] in _LIBRARIES


def _imports_elsewhere() -> set[str]:
    """The libraries' modules that other threads are in the middle of importing."""
    module_locks = getattr(importlib._bootstrap, "_module_locks", {}).copy()
    owners = {name: getattr(reference(), "owner", None) for name, reference in module_locks.items()}
    elsewhere = (name for name, owner in owners.items() if owner not in (None, threading.get_ident()))
    return set(filter(_is_library, elsewhere))


def _h5py_lock() -> Any:
    """h5py registers its own handler while it is imported, and needs this lock to finish the import."""
    module = sys.modules.get("h5py._objects")
    return module.phil if module and hasattr(module, "_phil_before_fork") else None


def _before() -> None:
    if (h5py_lock := _h5py_lock()) and h5py_lock._is_owned():
        h5py_lock.release()
    deadline = time.monotonic() + _MOST_WAIT_SECONDS
    while True:
        _held.locks = locks = _locks[:]
        for lock in locks:
            lock.acquire()
        _imp.acquire_lock()  # no import begins without it
        unfinished = _imports_elsewhere() - _stuck_imports
        if not unfinished or time.monotonic() > deadline:
            _stuck_imports.update(unfinished)
            break
        _after()
        time.sleep(0.002)
    if h5py_lock := _h5py_lock():
        h5py_lock.acquire()  # its own handler releases it


def _after() -> None:
    """Ctrl-C may have ended `_before` anywhere, and the fork then goes ahead with only some of the locks."""
    for release in (_imp.release_lock, *(lock.release for lock in vars(_held).pop("locks", ()))):
        with contextlib.suppress(RuntimeError):
            release()


os.register_at_fork(before=_before, after_in_parent=_after, after_in_child=_after)
