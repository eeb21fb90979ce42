"""A process that runs the Hub's client for large downloads.

The client needs the GIL after each 16 KiB, so beside a busy thread it gets a few MB/s. This file is also that
process's script, which is why it imports nothing of ours. Each download has a socket of its own: one JSON
line asks for it, and the answers are counts of bytes, and then the path. Closing the socket cancels it.
"""

import contextlib
import io
import json
import os
import select
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import Any

_IDLE_SECONDS = 10
_LAUNCHER = "import runpy, sys; sys.path[:] = sys.argv[2:]; runpy.run_path(sys.argv[1], None, '__main__')"


def download_here(hub: Any, request: dict[str, Any], on_bytes: Callable[[int], None]) -> str:
    """`hub.hf_hub_download(**request)`. `on_bytes` gets the size of each arrival, and may raise."""

    class Counter(hub.utils.tqdm):  # type: ignore[misc]
        """A progress bar that draws nothing."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **{**options, "file": io.StringIO(), "disable": True})
            self._counts = "downloading bytes" not in options.get("desc", "")  # Xet has two bars

        def update(self, count: float | None = 1) -> None:
            on_bytes(int(count or 0) * self._counts)

    return str(hub.hf_hub_download(**request, tqdm_class=Counter))


def download(hub: Any, request: dict[str, Any], on_bytes: Callable[[int], None]) -> str:
    """The same, in the other process. After a failure there it is tried here, which raises the cause."""
    counted, http = 0, hub.utils._http
    # A client of the user's own making, as for a proxy, cannot be carried over.
    if getattr(http, "_GLOBAL_CLIENT_FACTORY", None) is http.default_client_factory:
        constants = vars(hub.constants).items()
        settings = {key: x for key, x in constants if key.isupper() and isinstance(x, str | int | float)}
        sent = request | {"headers": hub.utils.build_hf_headers(), "token": False}
        sent["cache_dir"] = os.path.abspath(os.path.expanduser(hub.constants.HF_HUB_CACHE))
        with contextlib.suppress(OSError, ValueError), _process.connect() as channel:
            channel.sendall(json.dumps([settings, sent]).encode() + b"\n")
            with channel.makefile("rb") as answers:
                for answer in map(json.loads, answers):
                    if isinstance(answer, str):
                        return answer
                    counted += answer
                    on_bytes(answer)
        on_bytes(-counted)
    return download_here(hub, request, on_bytes)


def start_early() -> None:
    """For a caller that expects a download: the process takes half a second to start."""
    with contextlib.suppress(OSError):
        _process.connect().close()


class _Process:
    """It starts on demand, and ends when it is idle or this process has ended."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._control: socket.socket | None = None

    def connect(self) -> socket.socket:
        ours, theirs = _socket_pair()
        with theirs, self._lock, contextlib.ExitStack() as on_failure:
            on_failure.enter_context(ours)
            self._control = self._control or self._launch()
            socket.send_fds(self._control, [b"."], [theirs.fileno()])
            on_failure.pop_all()
        return ours

    def _launch(self) -> socket.socket:
        if not os.path.basename(sys.executable or "").lower().startswith("python"):
            raise OSError("the interpreter is embedded in another program")
        ours, theirs = _socket_pair()
        with theirs:
            child = subprocess.Popen(
                [sys.executable, "-c", _LAUNCHER, __file__, *map(str, sys.path)],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            )
        threading.Thread(target=self._reap, args=(child,), name="storage", daemon=True).start()
        return ours

    def _reap(self, child: "subprocess.Popen[bytes]") -> None:
        child.wait()
        with self._lock:
            self.let_go()

    def let_go(self) -> None:
        if self._control:
            self._control.close()
        self._control = None

    def after_fork(self) -> None:
        self._lock = threading.Lock()
        self.let_go()


def _socket_pair() -> tuple[socket.socket, socket.socket]:
    pair = socket.socketpair()
    for each in pair:
        each.setblocking(True)  # whatever the program's default timeout
    return pair


_process = _Process()
os.register_at_fork(after_in_child=_process.after_fork)

# ---- In the other process


def _serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the program to handle
    import huggingface_hub as hub
    import huggingface_hub.file_download

    hub.get_session()  # ahead of the first request
    control = socket.socket(fileno=0)
    threads: list[threading.Thread] = []
    while (is_asked := select.select([control], [], [], _IDLE_SECONDS)[0]) or threads:
        if is_asked:
            if not (descriptors := socket.recv_fds(control, 1, 1)[1]):
                break
            threads.append(threading.Thread(target=_answer, args=(hub, descriptors[0])))
            threads[-1].start()
        threads = [each for each in threads if each.is_alive()]
    for thread in threads:
        thread.join(0.5)  # with its next arrival it fails, and deletes its partial file
    os._exit(0)


def _answer(hub: Any, descriptor: int) -> None:
    with contextlib.suppress(Exception), socket.socket(fileno=descriptor) as channel:

        def say(answer: int | str) -> None:
            channel.sendall(json.dumps(answer).encode() + b"\n")

        with channel.makefile("rb") as lines:
            settings, request = json.loads(lines.readline())
        vars(hub.constants).update(settings)
        say(download_here(hub, request, say))


if __name__ == "__main__":
    _serve()
