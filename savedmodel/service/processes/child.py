"""A process that runs one of the service's modules, and has a socket to the front."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from savedmodel.service import logs

# A supervisor may signal all of a service's processes. The front alone acts on that, and drains.
_FRONTS_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Child:
    def __init__(self, module: str, default_environment: Mapping[str, str]) -> None:
        """The module is to call `connect_to_front`. An operator's own variables replace the defaults."""
        environment = {**default_environment, **os.environ}
        environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
        command = [sys.executable, "-P", "-m", module, "json" if logs.is_json() else "text"]
        self.connection, theirs = socket.socketpair()
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _FRONTS_SIGNALS)  # inherited, for the child's imports
        try:
            # In a group of its own, so that Ctrl-C reaches only the front, which then drains.
            self._process = subprocess.Popen(command, stdin=theirs.fileno(), env=environment, process_group=0)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            theirs.close()
        self.pid = self._process.pid

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()
        self.connection.close()


def connect_to_front() -> socket.socket:
    """A child's first step. It also takes on the front's format for the log."""
    for number in _FRONTS_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _FRONTS_SIGNALS)
    logs.configure(as_json=sys.argv[1] == "json")
    connection = socket.socket(fileno=os.dup(0))
    # Standard input stays open, on nothing, so that no later file takes its number.
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    return connection


def volunteer_for_oom_kill() -> None:
    """When memory runs out, the kernel should take a process that can be replaced, and not the front."""
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
