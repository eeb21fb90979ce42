"""Waits for the engine's own threads."""

import sys
import threading

from restore.runtime.pool import LOCAL_POOL
from restore.runtime.threads import LOCK, call_soon


def drain_the_pool():
    """Return once no worker holds anything from an earlier read."""
    while True:
        with LOCK:
            is_asleep = LOCAL_POOL._sleeping == LOCAL_POOL._threads and LOCAL_POOL._wakeups.empty()
            if is_asleep and not any(map(_is_busy, list(sys._current_frames().values()))):
                return


def _is_busy(frame):
    """Whether it is a worker that has been woken, or the collector in the middle of a unit."""
    names = []
    while frame:
        names.append(frame.f_code.co_name)
        frame = frame.f_back
    has_work = any(client.has_work(urgent=False) for client in LOCAL_POOL._clients if not client.not_before)
    return has_work or "_collect_finished_units" in names[1:]


def drain_the_callbacks():
    reached = threading.Event()
    call_soon(reached.set)
    assert reached.wait(60)
