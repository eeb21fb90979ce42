"""The requests that are on their way to the gateway, and their bounds in time, number and memory."""

import asyncio
import contextlib
import queue
import threading
from collections.abc import Iterator
from concurrent.futures import Executor
from typing import Any, TypeAlias

import grpc

from formats.errors import size_text
from savedmodel.errors import InputError
from savedmodel.service.traffic import OverloadedError
from savedmodel.service.transport.grpc.handover import GatewayAccess, Listen
from savedmodel.service.transport.grpc.heap import Heap

ArrivedPiece: TypeAlias = bytes | BaseException
"""A request, or what the front is to raise in its place."""

_MOST_BYTES = 1 << 30
_NEVER_SHED = 8  # as many of the largest requests as the front's budget takes


class RequestArrivals:
    def __init__(self, plan: Listen, heap: Heap, threads: Executor) -> None:
        self._stall_seconds, self._heap, self._threads = plan.stall_seconds, heap, threads
        # Probes need no token, so they have places of their own, and neither kind can keep the other out.
        self._probe_places = threading.Semaphore(plan.most_calls // 4)
        self._places = threading.Semaphore(plan.most_calls * 3 // 4)
        self._awaited: dict[queue.SimpleQueue[ArrivedPiece], None] = {}  # oldest first

    def wait_for(self, access: GatewayAccess, requests: Iterator[bytes], context: Any) -> ArrivedPiece:
        places = self._probe_places if access is GatewayAccess.PROBE else self._places
        if not places.acquire(blocking=False):
            return OverloadedError("too many requests are on their way")
        outcome: queue.SimpleQueue[ArrivedPiece] = queue.SimpleQueue()
        self._awaited[outcome] = None
        try:
            # Nothing interrupts the library's read, and only this thread can end the call with a status.
            self._threads.submit(lambda: outcome.put(self._read(requests, context)))
            return outcome.get(timeout=min(self._stall_seconds, threading.TIMEOUT_MAX))
        except queue.Empty:
            return TimeoutError(f"the request did not arrive within {self._stall_seconds:g} s.")
        finally:
            del self._awaited[outcome]
            places.release()

    def shed(self, answer_bytes: int) -> None:
        """Refuse some, if the process is too large even without its answers.

        The library tells a request's size only once it is whole. Small ones pass quickly, so they are among
        the newest, which are spared.
        """
        others = list(self._awaited)[_NEVER_SHED:]
        if len(others) > 1 and self._heap.used_bytes() - answer_bytes > _MOST_BYTES:
            for outcome in others[: len(others) // 2]:
                outcome.put(OverloadedError(f"over {size_text(_MOST_BYTES)} of requests are on their way"))

    def _read(self, requests: Iterator[bytes], context: Any) -> ArrivedPiece:
        with contextlib.suppress(StopIteration, grpc.RpcError):
            request = next(requests)
            self._heap.note_message(len(request))
            return request
        if context.is_active():
            return InputError("the call ended before its request.")
        return asyncio.CancelledError()
