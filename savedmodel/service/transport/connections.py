"""Accepts connections within the limit on descriptors, and drops those whose peers keep it waiting.

asyncio's own servers do neither. Out of descriptors, they log a traceback for every place in the backlog.
"""

import asyncio
import contextlib
import errno
import math
import resource
import socket
import ssl
import time
from collections.abc import Callable
from typing import NamedTuple

from savedmodel.protocol.errors import ServiceError
from savedmodel.service.logs import log
from savedmodel.service.settings import Settings

BACKLOG = 1024
_MOST_RESERVED_DESCRIPTORS = 1024  # for files, regions and workers
_MOST_DESCRIPTORS = 2**31 - 1
_ACCEPTS_PER_TURN = 16
_LEAST_IDLE_SECONDS = 0.25
_PAUSE_SECONDS = 0.05
_WARNING_SECONDS = 60.0


def most_connections(settings: Settings) -> int:
    """For HTTP and the socket together. gRPC, whose library accepts its own, may have as many again."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    limit = _MOST_DESCRIPTORS if limit < 0 else min(limit, _MOST_DESCRIPTORS)
    return (limit - min(limit // 3, _MOST_RESERVED_DESCRIPTORS)) // (2 if settings.grpc else 1)


def tcp_listeners(host: str, port: int) -> list[socket.socket]:
    """One for each of the host's addresses, where an empty host stands for all. They share one port."""
    listeners: list[socket.socket] = []
    try:
        flags = socket.AI_PASSIVE | (0 if host else socket.AI_ADDRCONFIG)
        found = socket.getaddrinfo(host or None, port, type=socket.SOCK_STREAM, flags=flags)
        for family, _, _, _, (address, _, *scope) in dict.fromkeys(found):
            port = listeners[0].getsockname()[1] if listeners else port
            try:
                listeners.append(
                    socket.create_server((address, port, *scope), family=family, backlog=BACKLOG)
                )
            except OSError as error:  # `localhost` may also name ::1 on a machine without IPv6
                if len(found) == 1 or error.errno not in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
                    raise
        if not listeners:
            raise OSError("this machine has no such address")
    except OSError as error:
        raise ServiceError(f"cannot listen on {host}, port {port}: {error.strerror or error}.") from None
    return listeners


class _Accepted(socket.socket):
    """A socket that says when its transport has closed it, whatever the protocol."""

    on_close: Callable[[int], None]

    def close(self) -> None:
        if self.fileno() >= 0 and hasattr(self, "on_close"):  # a duplicate has none
            self.on_close(self.fileno())
        super().close()


class Endpoint(NamedTuple):
    """How a listener's connections are answered."""

    make_protocol: Callable[[], asyncio.BaseProtocol]
    ssl_context: Callable[[], ssl.SSLContext | None] = lambda: None  # asked for each connection


async def _start(connection: socket.socket, endpoint: Endpoint) -> asyncio.Transport | None:
    connect = asyncio.get_running_loop().connect_accepted_socket
    try:
        transport, _ = await connect(endpoint.make_protocol, connection, ssl=endpoint.ssl_context())
    except OSError:  # the peer has already reset it, or fails the TLS handshake
        connection.close()
        return None
    return transport


class _Busy:
    """Takes a connection off the idle ones, and puts it back as their newest if it is still open."""

    def __init__(self, connection: socket.socket | None, idle_since: dict[int, float]) -> None:
        self._connection, self._idle_since = connection, idle_since

    def __enter__(self) -> None:
        if self._connection:
            self._idle_since.pop(self._connection.fileno(), None)

    def __exit__(self, *_: object) -> None:
        if self._connection and (descriptor := self._connection.fileno()) >= 0:
            self._idle_since[descriptor] = time.monotonic()


class Connections:
    """A connection is busy while a request of its own is being answered, and otherwise idle.

    One that stays idle for `timeout` is dropped: it is silent, is in the middle of its headers, or does not
    read the end of an answer. When descriptors run short, the one that has been idle for longest goes early.
    """

    def __init__(self, timeout: float, most: int) -> None:
        self._timeout, self._most = timeout, most
        self._listeners: dict[socket.socket, Endpoint] = {}
        # By descriptor:
        self._open: dict[int, asyncio.Task[asyncio.Transport | None]] = {}  # each gives its transport
        self._idle_since: dict[int, float] = {}  # the longest idle comes first
        self._warned_at = -math.inf

    def listen(self, listener: socket.socket, endpoint: Endpoint) -> None:
        listener.setblocking(False)
        self._listeners[listener] = endpoint
        self._resume(listener)

    def stop_listening(self) -> None:
        for listener in self._listeners:
            asyncio.get_running_loop().remove_reader(listener)
            listener.close()
        self._listeners.clear()

    def busy(self, transport: asyncio.BaseTransport | None) -> contextlib.AbstractContextManager[None]:
        return _Busy(transport.get_extra_info("socket") if transport else None, self._idle_since)

    async def drop_idle(self) -> None:
        """Runs until it is cancelled."""
        while True:
            while self._drop_longest_idle(self._timeout):
                await asyncio.sleep(0)
            since = next(iter(self._idle_since.values()), time.monotonic())
            await asyncio.sleep(since + self._timeout - time.monotonic())

    def _drop_longest_idle(self, least_seconds: float) -> bool:
        descriptor, since = next(iter(self._idle_since.items()), (-1, math.inf))
        if time.monotonic() - since < least_seconds:
            return False
        del self._idle_since[descriptor]
        starting = self._open[descriptor]
        if not starting.cancel() and (transport := starting.result()):  # a handshake is cancelled
            transport.abort()
        return True

    def _forget(self, descriptor: int) -> None:
        self._open.pop(descriptor, None)
        self._idle_since.pop(descriptor, None)

    def _resume(self, listener: socket.socket) -> None:
        if listener in self._listeners:
            asyncio.get_running_loop().add_reader(listener, self._accept, listener)

    def _accept(self, listener: socket.socket) -> None:
        if len(self._open) >= self._most:
            self._make_room(listener)
            return
        for _ in range(min(_ACCEPTS_PER_TURN, self._most - len(self._open))):
            try:
                connection = _Accepted(fileno=listener.accept()[0].detach())
            except (BlockingIOError, ConnectionError):
                return
            except OSError:
                self._make_room(listener)
                return
            connection.on_close = self._forget
            self._open[connection.fileno()] = asyncio.create_task(
                _start(connection, self._listeners[listener])
            )
            self._idle_since[connection.fileno()] = time.monotonic()

    def _make_room(self, listener: socket.socket) -> None:
        """Drop a connection that has had time to send a request, or else accept nothing for a moment."""
        if time.monotonic() > self._warned_at + _WARNING_SECONDS:
            self._warned_at = time.monotonic()
            notice = (
                "descriptors are running out, at %d connections. Idle ones are dropped; raise `ulimit -n`."
            )
            log.warning(notice, len(self._open), extra={"event": "descriptors"})
        if not self._drop_longest_idle(_LEAST_IDLE_SECONDS):
            loop = asyncio.get_running_loop()
            loop.remove_reader(listener)
            loop.call_later(_PAUSE_SECONDS, self._resume, listener)
