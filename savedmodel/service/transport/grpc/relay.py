"""Passes calls between the gRPC library and the front. This runs in the gateway, a thread to a call."""

import contextlib
import math
import socket
import threading
import time
import urllib.parse
from collections.abc import Generator, Iterator
from concurrent.futures import Executor
from typing import Any, NamedTuple

import grpc

from savedmodel.service.processes.channel import ChildEnd
from savedmodel.service.transport.access import Guard, Rejection
from savedmodel.service.transport.grpc.arrivals import RequestArrivals
from savedmodel.service.transport.grpc.handover import (
    End,
    GatewayAccess,
    GatewayCall,
    Listen,
    RequestProgress,
)
from savedmodel.service.transport.grpc.heap import Heap
from savedmodel.service.transport.grpc.pieces import pieces_of

_BYTES_PER_TIMEOUT = 16 << 20  # the library does not tell how much of an answer has been read
_COPIES_OF_ANSWERS = 2  # ours and the library's
_NO_DEADLINE_SECONDS = 1e12  # the library gives a huge time, and not an infinite one
_REJECTIONS = {401: "UNAUTHENTICATED", 403: "PERMISSION_DENIED"}


class _Unread(NamedTuple):
    nbytes: int
    patience_end: float


class Relay:
    def __init__(self, plan: Listen, control: socket.socket, heap: Heap, threads: Executor) -> None:
        assert plan.settings.grpc
        self._methods, self._stall_seconds = plan.methods, plan.stall_seconds
        self._most_request_bytes = plan.most_request_bytes
        self._guard, self._lines, self._heap = Guard(plan.settings), _Lines(control), heap
        self._verifies_clients = plan.tls is not None and plan.tls.client_authority is not None
        self._arrivals = RequestArrivals(plan, heap, threads)
        self._unread: dict[Any, _Unread] = {}  # by the call's context
        self.open_calls: set[Any] = set()

    def answer(self, path: str, requests: Iterator[bytes], context: Any) -> Iterator[bytes]:
        self.open_calls.add(context)
        try:
            status = yield from self._pass_call(path, requests, context)
        except TimeoutError:
            status = End("CANCELLED", "the answer was not read in time.")
        except (EOFError, OSError):
            status = End("UNAVAILABLE", "the server is shutting down, or has run out of descriptors.")
        finally:
            self.open_calls.remove(context)
        context.set_code(grpc.StatusCode[status.code])
        context.set_details(status.details)

    def enforce_limits(self) -> None:
        """Cancel the calls whose answers have been unread for too long, and shed requests."""
        now, unread = time.monotonic(), self._unread.copy()
        for context, answer in unread.items():
            if answer.patience_end <= now and self._unread.pop(context, None) is not None:
                context.cancel()
        self._arrivals.shed(_COPIES_OF_ANSWERS * sum(answer.nbytes for answer in unread.values()))

    def _pass_call(self, path: str, requests: Iterator[bytes], context: Any) -> Generator[bytes, None, End]:
        began, access, peer_host = time.monotonic(), self._methods[path], _host_of(context.peer())
        seconds = context.time_remaining()
        deadline = began + seconds if seconds < _NO_DEADLINE_SECONDS else math.inf
        authorization = dict(context.invocation_metadata()).get("authorization", "")
        rejection = self.rejection(access, peer_host, authorization)
        pieces = pieces_of(
            b"" if rejection else self._arrivals.wait_for(access, requests, context), self._most_request_bytes
        )
        with self._lines.borrowed(context) as line:
            progress, piece = next(pieces)
            line.send(GatewayCall(path, peer_host, began, deadline, rejection, progress), [[piece]])
            self._lines.hang_up_at_end(context)
            if (refusal := _pass_rest(pieces, line)) is not None:
                return refusal
            return (yield from self._pass_answers(line, context))

    def _pass_answers(self, line: ChildEnd, context: Any) -> Generator[bytes, None, End]:
        while True:
            order, parts, _ = line.receive()
            if isinstance(order, End):
                return order
            with self._waiting_for_reader(context, len(parts[0])):
                yield parts.pop()
            line.send(None, [])
            if order.is_last:
                return End("OK")

    @contextlib.contextmanager
    def _waiting_for_reader(self, context: Any, nbytes: int) -> Iterator[None]:
        """Raises TimeoutError if the call was cancelled for stalling. The library may not tell."""
        self._heap.note_message(nbytes)
        seconds = self._stall_seconds * max(1, nbytes / _BYTES_PER_TIMEOUT)
        self._unread[context] = _Unread(nbytes, time.monotonic() + seconds)
        try:
            yield
        finally:
            has_stalled = self._unread.pop(context, None) is None
        if has_stalled:
            raise TimeoutError

    def rejection(self, access: GatewayAccess, peer_host: str, authorization: str) -> End | None:
        try:
            if access is not GatewayAccess.PROBE:
                self._guard.check_token(authorization)
            if access is GatewayAccess.CHANGE and not self._verifies_clients:
                self._guard.check_change(peer_host, authorization)
        except Rejection as error:
            return End(_REJECTIONS[error.status], str(error))
        return None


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


def _pass_rest(pieces: Iterator[tuple[RequestProgress, bytes]], line: ChildEnd) -> End | None:
    """The front fetches each piece, unless it ends the call."""
    for progress, piece in pieces:
        if isinstance(order := line.receive()[0], End):
            return order
        line.send(progress, [[piece]])
    return None


def _host_of(peer: str) -> str:
    """From the likes of `ipv6:%5B::1%5D:5000`. A Unix socket's peer is on this host."""
    kind, _, address = urllib.parse.unquote(peer).partition(":")
    return "localhost" if kind.startswith("unix") else address.rpartition(":")[0].strip("[]")
