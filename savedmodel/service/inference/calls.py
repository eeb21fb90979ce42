"""Runs `:predict`, `:classify` and `:regress` on threads, within the limits on load and time."""

import asyncio
import contextlib
import json
import os
import time
from concurrent.futures import ThreadPoolExecutor

from savedmodel.errors import InputError
from savedmodel.service.inference import bodies, classify, predict
from savedmodel.service.settings import Settings
from savedmodel.service.traffic import Budget
from savedmodel.service.versions.load_throttle import RightOfWay
from savedmodel.service.versions.manager import Manager
from savedmodel.service.versions.models import Load

METHODS = {"predict": predict.predict, "classify": classify.classify, "regress": classify.regress}
_GRACE_SECONDS = 0.25  # lets a call that stops at its deadline say so itself


class Calls:
    def __init__(self, settings: Settings, manager: Manager) -> None:
        self._manager, self._timeout = manager, settings.timeout
        self._slots = Budget(settings.max_requests, f"{settings.max_requests} calls are running or waiting")
        self._right_of_way = RightOfWay(manager.background_jobs)
        # More than the cores, so that a few slow calls do not hold up the quick ones.
        self._threads = ThreadPoolExecutor(min(32, (os.cpu_count() or 1) + 4), "savedmodel-call")

    async def run(self, load: Load, method: str, body: bytes, *, is_gzip: bool) -> bytes:
        if load.servable.signatures is None:
            raise InputError(f"model {load.model!r} is a checkpoint, with no signatures. Read its /tensors.")
        deadline = time.monotonic() + self._timeout
        self._slots.take()
        self._manager.hold(load)
        loop = asyncio.get_running_loop()

        def end(_: object) -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(self._end, load)

        # A thread cannot be cancelled, so the call keeps its slot and its version until it really ends.
        with self._right_of_way.call():
            future = self._threads.submit(_answer, load, deadline, method, body, is_gzip)
            future.add_done_callback(end)
            async with asyncio.timeout(self._timeout + _GRACE_SECONDS):
                return await asyncio.wrap_future(future)

    def _end(self, load: Load) -> None:
        self._slots.give_back()
        self._manager.release(load)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)


def _answer(load: Load, deadline: float, method: str, body: bytes, is_gzip: bool) -> bytes:
    assert load.servable.signatures
    request = bodies.parse(bodies.gunzip(body) if is_gzip else body)
    return json.dumps(METHODS[method](load.servable.signatures.caller(deadline), request)).encode()
