"""Calls into the HDF5 library. No file stays open in it, so none is caught by a fork or by the exit."""

import atexit
import contextlib
import os
import threading
from collections.abc import Iterator
from typing import Any

import h5py

from formats.decoding import corrupt
from formats.errors import CheckpointError, StorageError, located
from formats.storage import File
from formats.storage.streams import Stream

# What h5py turns the library's failures into.
FAILURES = (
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

# The library runs one call at a time anyway.
_in_use = threading.RLock()
_exiting = threading.Event()
os.register_at_fork(before=_in_use.acquire, after_in_parent=_in_use.release, after_in_child=_in_use.release)


@atexit.register
def _let_readers_leave() -> None:
    # The library closes what is still open after the interpreter has gone, and calls back into it.
    _exiting.set()
    with _in_use:
        pass


@contextlib.contextmanager
def opened(stream: Stream) -> Iterator[Any]:
    """An `h5py.File` that reads through the storage seam, and so takes no file lock."""
    file: File = stream.file
    with _in_use, located(file.path):
        if _exiting.is_set():
            raise StorageError("the process is exiting.")
        try:
            with h5py.File(stream, "r") as root:
                yield root
        except CheckpointError:
            raise
        except FAILURES as error:
            raise stream.fault or corrupt(f"the HDF5 library cannot read it ({str(error)[:300]})") from None
        finally:
            # Its frames lead through the library back to the stream: a cycle that would crash the exit.
            stream.fault = None
