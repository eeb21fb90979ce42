"""Calls into the HDF5 library, which runs in a helper process because a damaged file can hang or crash it.

One helper serves the process, a call at a time, from its first use. It opens no file: it asks for each range
of bytes, so every kind of storage works and no file lock is taken. `helper.py` is its side.
"""

import atexit
import contextlib
import io
import os
import pickle
import signal
import subprocess
import sys
import threading
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from formats import dtypes
from formats.errors import CheckpointError, StorageError, located
from formats.layout.decoding import corrupt
from formats.storage import File, ReadSizes, read_bytes

_PATIENCE_SECONDS = 5.0


class LibraryCall(NamedTuple):
    function: str  # as "module:name"
    arguments: tuple[Any, ...]
    path: str
    size: int
    read_sizes: ReadSizes
    has_plugins: bool
    patience_seconds: float  # of processor time, in which it must end or go on to new bytes


def send(connection: Connection, message: object, file: object) -> None:
    """The file and the stored types go by name, and stand for the other side's own."""

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: object) -> str | None:
            if isinstance(value, dtypes.StoredType) and dtypes.BY_NAME.get(value.name) is value:
                return value.name
            return "" if value is file else None

    Pickler(data := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(message)
    connection.send_bytes(data.getbuffer())


def _receive(connection: Connection, file: File) -> Any:
    unpickler = _Unpickler(io.BytesIO(connection.recv_bytes()))
    unpickler.file = file
    return unpickler.load()


class _Unpickler(pickle.Unpickler):
    file: File

    def persistent_load(self, name: str) -> object:
        return dtypes.BY_NAME[name] if name else self.file


class _Helper:
    def __init__(self) -> None:
        self.connection, theirs = Pipe()
        self.has_served = False
        search_path = os.pathsep.join(filter(None, sys.path))
        try:
            with theirs:
                self.process = subprocess.Popen(
                    [sys.executable, "-P", "-m", "formats.codecs.hdf5.helper"],
                    stdin=theirs.fileno(),
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    env=os.environ | {"PYTHONPATH": search_path, "OPENBLAS_NUM_THREADS": "1"},
                    process_group=0,  # out of reach of Ctrl-C; it ends with the connection
                )
        except OSError as error:
            raise StorageError(f"the process that reads HDF5 cannot be started ({error}).") from None

    def run(self, request: LibraryCall, file: File) -> Any:
        """The call's result or its exception. EOFError or OSError is raised if the helper has died."""
        self.connection.send(request)
        fault = None
        while True:
            match _receive(self.connection, file):
                case "read", offset, length:
                    try:
                        data = read_bytes(file, offset, length)
                    except CheckpointError as error:
                        fault, data = fault or error, b""
                    self.connection.send_bytes(data)
                case _, outcome:
                    self.has_served = True
                    return fault or outcome  # the library may reword or swallow a failed read

    def stop(self) -> int:
        self.process.kill()
        self.connection.close()
        return self.process.wait()


_in_use = threading.Lock()
_helpers: list[_Helper] = []  # the idle one, if any


def call(file: File, function: str, *arguments: object, reads_ahead: bool = False) -> Any:
    """Run the function "module:name" on an `h5py.File`, `file` and `arguments`. It returns no h5py object.

    Each read is a round trip, so `reads_ahead` suits a function that goes through many small chunks.
    """
    sizes = file.read_sizes._replace(remote=True) if reads_ahead else file.read_sizes
    has_plugins = "hdf5plugin" in sys.modules
    request = LibraryCall(function, arguments, file.path, file.size, sizes, has_plugins, _PATIENCE_SECONDS)
    with _in_use, located(file.path):
        outcome = _run(request, file)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome


def _run(request: LibraryCall, file: File) -> Any:
    helper = _helpers.pop() if _helpers else _Helper()
    try:
        outcome = helper.run(request, file)
    except (EOFError, OSError):
        with contextlib.suppress(subprocess.TimeoutExpired):
            helper.process.wait(_PATIENCE_SECONDS)  # for its own status
        status = helper.stop()
    except BaseException:
        helper.stop()
        raise
    else:
        _helpers.append(helper)
        return outcome
    if status == -signal.SIGPROF:
        raise corrupt("the HDF5 library does not finish reading it")
    if helper.has_served:  # it may have been killed while idle, or harmed by an earlier file
        return _run(request, file)
    if status < 0 and status != -signal.SIGKILL:
        raise corrupt(f"the HDF5 library crashes on it ({signal.strsignal(-status)})")
    raise StorageError(f"the process that reads HDF5, run by {sys.executable!r}, ended with status {status}.")


@atexit.register
def _stop_idle_helper() -> None:
    if _in_use.acquire(blocking=False):
        while _helpers:
            _helpers.pop().stop()
        _in_use.release()


def _leave_helper_to_parent() -> None:
    global _in_use
    _in_use = threading.Lock()
    while _helpers:
        (helper := _helpers.pop()).connection.close()
        helper.process.poll()  # which finds that it is no child of ours


os.register_at_fork(after_in_child=_leave_helper_to_parent)
