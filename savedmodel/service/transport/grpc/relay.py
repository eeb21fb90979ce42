"""Passes calls between the gRPC library and the front. This runs in the gateway, a thread to a call."""

import asyncio
import contextlib
import math
import socket
import threading
import time
import urllib.parse
from collections.abc import Iterator
from typing import Any

import grpc

from savedmodel.errors import InputError
from savedmodel.service.processes.channel import ChildEnd
from savedmodel.service.settings import DEFAULT_MAX_REQUESTS
from savedmodel.service.traffic import OverloadedError
from savedmodel.service.transport.access import Guard, Rejection
from savedmodel.service.transport.grpc.handover import (
    MOST_UNASKED_BYTES,
    Access,
    Call,
    End,
    Fetch,
    Listen,
)
from savedmodel.service.transport.grpc.heap import Heap

_BYTES_PER_TIMEOUT = 16 << 20  # the library does not tell how much of an answer has been read
_NO_DEADLINE_SECONDS = 1e12  # the library gives a huge time, and not an infinite one
_REJECTIONS = {401: "UNAUTHENTICATED", 403: "PERMISSION_DENIED"}


class Relay:
    def __init__(self, plan: Listen, control: socket.socket, heap: Heap) -> None:
        assert plan.settings.grpc
        self._methods, self._stall_seconds = plan.methods, plan.stall_seconds
        self._guard, self._lines, self._heap = Guard(plan.settings), _Lines(control), heap
        tls = plan.settings.grpc.tls
        self._verifies_clients = tls is not None and tls.client_authority is not None
        # A message's size is known only once it is all here, so those on their way are bounded by number.
        self._arriving = {access: threading.Semaphore(DEFAULT_MAX_REQUESTS) for access in Access}
        self._arriving[Access.READ] = threading.Semaphore(plan.settings.max_requests)
        self._patience_ends: dict[Any, float] = {}  # of the calls that are waiting for their clients

    def answer(self, path: str, requests: Iterator[bytes], context: Any) -> Iterator[bytes]:
        call, request = self._take_call(path, requests, context)
        self._heap.note_message(len(request))
        try:
            with self._lines.borrowed(context) as line:
                line.send(call, [[request]] if len(request) <= MOST_UNASKED_BYTES else [])
                self._lines.hang_up_at_end(context)
                order, parts, _ = line.receive()
                if isinstance(order, Fetch):
                    line.send(None, [[request]])
                    del request
                    order, parts, _ = line.receive()
                while not isinstance(order, End):
                    self._heap.note_message(len(parts[0]))
                    with self._waiting_for_client(context, len(parts[0])):
                        yield parts.pop()
                    line.send(None, [])
                    order, parts = (End("OK"), []) if order.is_last else line.receive()[:2]
        except (EOFError, OSError):
            order = End("UNAVAILABLE", "the server is shutting down, or has run out of descriptors.")
        context.set_code(grpc.StatusCode[order.code])
        context.set_details(order.details)

    def cancel_stalled(self) -> None:
        """End the calls whose clients have kept them waiting for too long."""
        now = time.monotonic()
        for context, end in self._patience_ends.copy().items():
            if end <= now and self._patience_ends.pop(context, None) is not None:
                context.cancel()

    @contextlib.contextmanager
    def _waiting_for_client(self, context: Any, nbytes: int = 0) -> Iterator[None]:
        """Raises TimeoutError if the call was cancelled for stalling. The library may not tell."""
        seconds = self._stall_seconds * max(1, nbytes / _BYTES_PER_TIMEOUT)
        self._patience_ends[context] = time.monotonic() + seconds
        try:
            yield
        finally:
            has_stalled = self._patience_ends.pop(context, None) is None
        if has_stalled:
            raise TimeoutError

    def _take_call(self, path: str, requests: Iterator[bytes], context: Any) -> tuple[Call, bytes]:
        began, access, peer_host = time.monotonic(), self._methods[path], _host_of(context.peer())
        seconds = context.time_remaining()
        deadline = began + seconds if seconds < _NO_DEADLINE_SECONDS else math.inf
        authorization = dict(context.invocation_metadata()).get("authorization", "")
        rejection = self.rejection(access, peer_host, authorization)
        request = b"" if rejection else self._read(access, requests, context)
        if isinstance(request, BaseException):
            return Call(path, peer_host, began, deadline, 0, None, request), b""
        return Call(path, peer_host, began, deadline, len(request), rejection, None), request

    def rejection(self, access: Access, peer_host: str, authorization: str) -> End | None:
        try:
            if access is not Access.PROBE:
                self._guard.check_token(authorization)
            if access is Access.CHANGE and not self._verifies_clients:
                self._guard.check_change(peer_host, authorization)
        except Rejection as error:
            return End(_REJECTIONS[error.status], str(error))
        return None

    def _read(self, access: Access, requests: Iterator[bytes], context: Any) -> bytes | BaseException:
        """The request, or what the front is to raise in its place."""
        if not self._arriving[access].acquire(blocking=False):
            return OverloadedError("too many requests are on their way")
        try:
            with self._waiting_for_client(context), contextlib.suppress(StopIteration, grpc.RpcError):
                return next(requests)
        except TimeoutError:
            return TimeoutError(f"the request did not arrive within {self._stall_seconds:g} s.")
        finally:
            self._arriving[access].release()
        if context.is_active():
            return InputError("the call ended before its request.")
        return asyncio.CancelledError()


class _Lines:
    """The lines to the front. One is opened whenever all are busy, and serves later calls too."""

    def __init__(self, control: socket.socket) -> None:
        self._control = control
        self._lock = threading.Lock()  # so that a call's end never hangs up a line that another has by then
        self._idle: list[socket.socket] = []
        self._busy: dict[Any, socket.socket] = {}

    @contextlib.contextmanager
    def borrowed(self, context: Any) -> Iterator[ChildEnd]:
        """The line is used again only if the block ends without an error."""
        with self._lock:
            line = self._idle.pop() if self._idle else None
        self._busy[context] = line = line or self._open()
        is_sound = False
        try:
            yield ChildEnd(line)
            is_sound = True
        finally:
            with self._lock:
                if self._busy.pop(context, None) and is_sound:
                    self._idle.append(line)
                else:
                    line.close()

    def hang_up_at_end(self, context: Any) -> None:
        """If the call ends while it has its line, this wakes its thread, and the front stops its work."""

        def hang_up() -> None:
            with self._lock, contextlib.suppress(OSError):
                if line := self._busy.pop(context, None):
                    line.shutdown(socket.SHUT_RDWR)

        if not context.add_callback(hang_up):
            hang_up()

    def _open(self) -> socket.socket:
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(self._control, [b"."], [theirs.fileno()])
        return ours


def _host_of(peer: str) -> str:
    """From the likes of `ipv6:%5B::1%5D:5000`. A Unix socket's peer is on this host."""
    kind, _, address = urllib.parse.unquote(peer).partition(":")
    return "localhost" if kind.startswith("unix") else address.rpartition(":")[0].strip("[]")
