"""Calls into the HDF5 library. No file stays open in it, so none is caught by a fork or by the exit."""

import atexit
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import h5py

from formats.errors import CheckpointError, ExitingError, clear_locals, located
from formats.forking import hold_across_fork
from formats.layout.decoding import corrupt
from formats.storage.streams import Stream

# What h5py turns the library's failures into.
_FAILURES = (
    OSError,
    RuntimeError,
    LookupError,
    ValueError,
    TypeError,
    OverflowError,
    MemoryError,
    SystemError,
)

# For any other order it builds a table, and frees parts that it never filled if a read fails meanwhile.
AS_STORED = h5py.h5.ITER_NATIVE

_Result = TypeVar("_Result")

# The library runs one call at a time anyway.
_in_use = threading.RLock()
_exiting = threading.Event()
hold_across_fork(_in_use)


@atexit.register
def _let_readers_leave() -> None:
    # The library closes what is still open after the interpreter has gone, and calls back into it.
    _exiting.set()
    with _in_use:
        pass


def call(stream: Stream, work: Callable[[Any], _Result]) -> _Result:
    """Run `work` on an `h5py.File` that reads through the storage seam, and so takes no file lock.

    It must return no h5py object. Freeing one takes h5py's own lock, which a worker would keep for ever if a
    fork or the exit stopped it there, so all of them are freed before `_in_use` is released.
    """
    with _in_use, located(stream.file.path):
        if _exiting.is_set():
            raise ExitingError("the process is exiting.")
        outer = sys.exception()
        try:
            return _open_and_call(stream, work)
        except BaseException as error:
            clear_locals(error, outer)
            if isinstance(error, CheckpointError) or not isinstance(error, _FAILURES):
                raise
            raise stream.fault or corrupt(f"the HDF5 library cannot read it ({str(error)[:300]})") from None
        finally:
            # Its frames lead through the library back to the stream: a cycle that would crash the exit.
            stream.fault = None


def _open_and_call(stream: Stream, work: Callable[[Any], _Result]) -> _Result:
    with h5py.File(stream, "r") as root:
        return work(root)
