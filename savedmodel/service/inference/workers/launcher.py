"""Starts workers, by asking a process that has done their imports to fork. `main` is that process.

The front cannot fork them itself: it has threads, and they would inherit its connections and its versions.
"""

import socket

from savedmodel.service.processes.child import Child

_MODULE = "savedmodel.service.inference.workers.main"


class Launcher:
    def __init__(self, blas_threads: int) -> None:
        self._blas_threads = blas_threads
        self._child: Child | None = None

    def launch(self) -> socket.socket:
        """The front's end of a new worker's channel. It can be written to before the worker has started."""
        ours, theirs = socket.socketpair()
        with theirs:
            try:
                try:
                    socket.send_fds(self._control(), [b"."], [theirs.fileno()])
                except ConnectionError:  # the process was killed, which leaves its workers running
                    self.close()
                    socket.send_fds(self._control(), [b"."], [theirs.fileno()])
            except OSError:
                ours.close()
                raise
        return ours

    def _control(self) -> socket.socket:
        if self._child is None:
            # OpenBLAS and MKL both read this one.
            self._child = Child(_MODULE, {"OMP_NUM_THREADS": str(self._blas_threads)})
        return self._child.connection

    def close(self) -> None:
        if self._child:
            self._child.kill()
        self._child = None
