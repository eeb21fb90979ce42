"""Starts workers, by asking a process that has done their imports to fork. `main` is that process.

The front cannot fork them itself: it has threads, and they would inherit its connections and its versions.
"""

import os
import socket
import subprocess
import sys

from savedmodel.service import logs

_MODULE = "savedmodel.service.inference.workers.main"


class Launcher:
    def __init__(self, blas_threads: int) -> None:
        self._blas_threads = blas_threads
        self._running: tuple[subprocess.Popen[bytes], socket.socket] | None = None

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
        if self._running is None:
            ours, theirs = socket.socketpair()
            # OpenBLAS and MKL both read this one, and an operator's own setting comes first.
            environment = {"OMP_NUM_THREADS": str(self._blas_threads), **os.environ}
            environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
            command = [sys.executable, "-P", "-m", _MODULE, "json" if logs.is_json() else "text"]
            with theirs:
                # In a group of its own, so that Ctrl-C reaches only the front, which then drains.
                process = subprocess.Popen(command, stdin=theirs.fileno(), env=environment, process_group=0)
            self._running = process, ours
        return self._running[1]

    def close(self) -> None:
        if self._running:
            (process, control), self._running = self._running, None
            process.kill()
            process.wait()
            control.close()
