"""The process in which the HDF5 library runs. `library.py` starts it, with a connection as its input."""

import contextlib
import importlib
import os
import pkgutil
import resource
import signal
from multiprocessing.connection import Connection

import h5py

from formats.codecs.hdf5.library import LibraryCall, send
from formats.errors import CheckpointError, StorageError
from formats.layout.decoding import corrupt
from formats.storage.streams import FileStream

_SLOWEST_BYTES_PER_SECOND = 1 << 20  # at which a filter gets through what was read


class _ParentsFile:
    version = ""

    def __init__(self, connection: Connection, call: LibraryCall) -> None:
        self.path, self.size, self.read_sizes = call.path, call.size, call.read_sizes
        self._connection, self._patience_seconds = connection, call.patience_seconds
        self._offsets_read: set[int] = set()

    def read_into(self, buffer: memoryview, offset: int) -> None:
        if offset not in self._offsets_read:  # an endless loop may read too, but nothing new
            self._offsets_read.add(offset)
            _die_after(self._patience_seconds + len(buffer) / _SLOWEST_BYTES_PER_SECOND)
        self._connection.send(("read", offset, len(buffer)))
        if self._connection.recv_bytes_into(buffer) != len(buffer):
            raise StorageError("a read failed.")  # the parent has the cause

    def close(self) -> None:
        pass


def _die_after(seconds: float) -> None:
    """Of processor time, so that neither a slow disk nor a busy machine counts. 0 is never."""
    signal.setitimer(signal.ITIMER_PROF, seconds)


def _run(call: LibraryCall, file: _ParentsFile) -> object:
    stream, function = FileStream(file), pkgutil.resolve_name(call.function)
    if call.has_plugins:
        importlib.import_module("hdf5plugin")
    _die_after(call.patience_seconds)
    try:
        with h5py.File(stream, "r") as root:
            return function(root, file, *call.arguments)
    except CheckpointError as error:
        return error
    except Exception as error:  # h5py turns the library's failures into many types
        return stream.fault or corrupt(f"the HDF5 library cannot read it ({str(error)[:300]})")
    finally:
        _die_after(0)


def _serve(connection: Connection) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    with contextlib.suppress(EOFError, OSError):
        while True:
            call = connection.recv()
            file = _ParentsFile(connection, call)
            send(connection, ("outcome", _run(call, file)), file)


if __name__ == "__main__":
    _serve(Connection(0))
    os._exit(0)  # the library's own exit handler would call back into an interpreter that has gone
