"""A timeline of reads and waits, in the JSON trace format that Perfetto opens."""

import json
import threading
import time
from typing import Any


class Trace:
    """Times are `time.monotonic()` values. Any thread may record."""

    def __init__(self) -> None:
        self._origin = time.monotonic()
        self._events: list[dict[str, Any]] = []
        self._threads: dict[int, str] = {}

    def _microseconds(self, moment: float) -> float:
        return round((moment - self._origin) * 1e6, 1)

    def add_worker(self) -> int:
        """Give this thread a track, and return its number."""
        thread = threading.get_native_id()
        self._threads[thread] = threading.current_thread().name
        return thread

    def add_read(self, name: str, thread: int, started: float, ended: float, nbytes: int) -> None:
        duration = round((ended - started) * 1e6, 1)
        event = {"ph": "X", "cat": "read", "name": name, "pid": 1, "tid": thread, "args": {"bytes": nbytes}}
        self._events.append(event | {"ts": self._microseconds(started), "dur": duration})

    def add_wait(self, name: str, started: float) -> None:
        # Waits overlap, so each is a pair of asynchronous events and gets a track of its own.
        event = {"cat": "wait", "name": f"wait for {name}", "pid": 1, "tid": 0, "id": len(self._events)}
        self._events.append(event | {"ph": "b", "ts": self._microseconds(started)})
        self._events.append(event | {"ph": "e", "ts": self._microseconds(time.monotonic())})

    def to_json(self) -> str:
        names = [
            {"ph": "M", "name": "thread_name", "pid": 1, "tid": thread, "ts": 0, "args": {"name": name}}
            for thread, name in self._threads.items()
        ]
        return json.dumps({"traceEvents": names + self._events, "displayTimeUnit": "ms"})
