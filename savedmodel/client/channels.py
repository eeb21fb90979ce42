"""Blocking connections to the server. Each request has its own, so threads and forked children share none."""

import contextlib
import functools
import http.client
import json
import os
import socket
import ssl
import urllib.parse
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, Self, TypeVar

from formats import storage
from formats.dtypes import Array
from formats.errors import ChecksumError, located
from formats.storage import PathLike
from restore.interface import allocate, off_loop
from savedmodel.protocol import wire
from savedmodel.protocol.addresses import is_loopback
from savedmodel.protocol.errors import ServiceError, ServiceTimeoutError, decode_error
from savedmodel.protocol.wire import Header

_Result = TypeVar("_Result")
_MOST_DESCRIPTORS = 253  # that one message carries
_CONNECT_SECONDS = 30
_MOST_ERROR_BYTES = 4096
_PROXY_FAILURES = (502, 503, 504)


@dataclass(frozen=True)
class Address:
    location: str
    token: str | None = field(default=None, repr=False)
    ca_file: PathLike | None = None
    insecure: bool = False

    def __post_init__(self) -> None:
        if self.is_http:
            try:
                url = urllib.parse.urlsplit(self.location)
                is_valid = url.scheme in ("http", "https") and bool(url.hostname) and url.port != 0
            except ValueError:
                is_valid = False
            if not is_valid or url.username is not None:
                raise ServiceError("the address must be a socket's path, or like http://HOST:PORT.")
            if self.token and url.scheme == "http" and not (self.insecure or is_loopback(url.hostname or "")):
                raise ServiceError(
                    "the token would cross the network unencrypted. Use https://. If the network itself "
                    "encrypts the traffic, pass insecure=True.",
                    path=self.location,
                )
        if self.token is not None and not (self.token.isascii() and self.token.isprintable()):
            raise ServiceError("a token is one line of ASCII text.")

    @property
    def is_http(self) -> bool:
        return storage.is_url(self.location)

    @functools.cached_property
    def ssl_context(self) -> ssl.SSLContext:
        """Kept, because reading the system's authorities takes longer than a request."""
        return ssl.create_default_context(cafile=self.ca_file and os.path.expanduser(self.ca_file))


class ConnectionLostError(ServiceError):
    """The connection failed, or a proxy could not reach the server. Another may succeed."""


class PartialFrame(NamedTuple):
    """A frame whose connection was cut in its payload."""

    header: Header
    payload: Array
    received: int  # bytes


class Interruptible(Protocol):
    def interrupt(self) -> None: ...


class Scope:
    """Connections and transfers that end together. Closing one wakes the threads that wait on them."""

    def __init__(self, parent: "Scope | None" = None) -> None:
        self._parent, self._closed = parent, False
        self._members: set[weakref.ref[Interruptible]] = set()

    @property
    def closed(self) -> bool:
        return self._closed or (self._parent is not None and self._parent.closed)

    def add(self, member: Interruptible) -> None:
        """It joins before the check, and `close` marks before it looks, so they need no lock."""
        self._members.add(weakref.ref(member, self._members.discard))
        if self._parent:
            self._parent.add(member)
        if self._closed:
            raise ServiceError("the client is closed.")

    def close(self) -> None:
        self._closed = True
        for reference in self._members.copy():
            if member := reference():
                member.interrupt()

    async def off_loop(self, work: Callable[["Scope"], _Result]) -> _Result:
        """Run `work` on a thread, in an inner scope. Cancelling closes that, which ends the thread."""
        inner = Scope(self)
        try:
            return await off_loop(lambda: work(inner), may_block=True)
        finally:
            inner.close()


class Channel:
    """Sends one request, and reads the frames of its answer. It closes with its last reference."""

    def __init__(self, address: Address, scope: Scope, request: Header, timeout: float | None) -> None:
        self._address, self._scope, self._timeout = address, scope, timeout
        self._owner: int | None = os.getpid()
        self._resources = contextlib.ExitStack()
        self.close = weakref.finalize(self, self._resources.close)
        self.descriptors: list[int] = []
        """The regions of shared memory that came with the answer. They close with the channel."""
        self.partial: PartialFrame | None = None
        self._received = 0  # of what is being filled
        self._read_into: Callable[[memoryview], int]
        with self._explained("cannot reach the server"):
            (self._open_http if address.is_http else self._open_socket)(wire.encode_head(request))

    def _adopt(self, connected: socket.socket) -> None:
        self._socket = connected
        connected.settimeout(self._timeout)
        self._scope.add(self)

    def _open_socket(self, request: bytes) -> None:
        connection = self._resources.enter_context(socket.socket(socket.AF_UNIX))
        # Blocking, because with a timeout a full backlog is an error and not a wait.
        connection.connect(self._address.location)
        self._adopt(connection)
        connection.sendall(request)
        first, descriptors, flags, _ = socket.recv_fds(connection, 1, _MOST_DESCRIPTORS)
        for descriptor in descriptors:
            self._resources.callback(os.close, descriptor)
            os.set_inheritable(descriptor, False)
        if not flags & socket.MSG_CTRUNC:  # a process that is out of descriptors fetches copies
            self.descriptors = descriptors
        self._unread, self._read_into = first, connection.recv_into

    def _open_http(self, request: bytes) -> None:
        url = urllib.parse.urlsplit(self._address.location)
        timeout = self._timeout or _CONNECT_SECONDS
        connection = (
            http.client.HTTPSConnection(url.netloc, timeout=timeout, context=self._address.ssl_context)
            if url.scheme == "https"
            else http.client.HTTPConnection(url.netloc, timeout=timeout)
        )
        self._resources.callback(connection.close)
        connection.connect()
        _notice_dead_peers(connection.sock)
        self._adopt(connection.sock)
        headers = {"Authorization": f"Bearer {self._address.token}"} if self._address.token else {}
        connection.request("POST", url.path.rstrip("/") + wire.HTTP_ROUTE, request, headers)
        response = self._resources.enter_context(connection.getresponse())
        if response.status != 200:
            reason = response.read(_MOST_ERROR_BYTES).decode(errors="replace").strip()
            kind = ConnectionLostError if response.status in _PROXY_FAILURES else ServiceError
            raise kind(f"the server answered {response.status}: {reason}")
        self._unread, self._read_into = b"", functools.partial(_read_available, response)

    @contextlib.contextmanager
    def _explained(self, problem: str) -> Iterator[None]:
        with located(self._address.location), contextlib.ExitStack() as on_failure:
            on_failure.callback(self.close)
            try:
                yield
            except (OSError, http.client.HTTPException) as error:
                # Its frames would form a cycle with contextlib's, and keep the callers' version in memory.
                error.__traceback__ = None
                if isinstance(error, TimeoutError):
                    raise ServiceTimeoutError(f"{problem}: it did not answer in time.") from None
                if self._scope.closed:
                    raise ServiceError("the client is closed.") from None
                raise ConnectionLostError(
                    f"{problem}: {getattr(error, 'strerror', None) or error}."
                ) from None
            on_failure.pop_all()

    def _read(self, count: int) -> bytes:
        data = bytearray(count)
        self._fill(memoryview(data))
        return bytes(data)

    def _fill(self, buffer: memoryview, start: int = 0) -> None:
        self._received = start
        if self._unread and len(buffer):
            buffer[:1], self._received, self._unread = self._unread, 1, b""
        while self._received < len(buffer):
            if not (count := self._read_into(buffer[self._received :])):
                raise ConnectionResetError("it closed the connection")
            self._received += count

    def read_frame(
        self, resumed: PartialFrame | None = None, allocate: Callable[[int], Array] = allocate
    ) -> tuple[Header, Array | None]:
        """The payload is None if it fails its checksum. An error that the server sent is raised.

        A frame with the header of `resumed` holds the rest of that one. A cut in a payload sets `partial`.
        """
        with self._explained("lost the server, which may have stopped"):
            prefix = wire.decode_prefix(self._read(wire.PREFIX_BYTES))
            text = self._read(prefix.header_bytes if prefix else 0)
            if prefix is None or wire.checksum(text) != prefix.header_checksum:
                raise self.damaged()
            header: Header = json.loads(text)
            payload, start = (
                resumed[1:] if resumed and resumed.header == header else (allocate(prefix.payload_bytes), 0)
            )
            try:
                self._fill(payload.data, start)
            except (OSError, http.client.HTTPException):
                self.partial = PartialFrame(header, payload, self._received)
                raise
        if "error" in header:
            self.close()
            raise decode_error(header["error"])
        return header, payload if wire.checksum(payload.data) == prefix.payload_checksum else None

    def read(self) -> tuple[Header, bytes]:
        header, payload = self.read_frame()
        if payload is None:
            raise self.damaged()
        return header, payload.tobytes()

    def damaged(self, tensor: str | None = None) -> ChecksumError:
        problem = "the bytes that the server sent fail their checksum: they were damaged on the way."
        return ChecksumError(problem, path=self._address.location, tensor=tensor)

    def outlive_scope(self) -> None:
        self._owner = None

    def interrupt(self) -> None:
        # A forked child must leave alone the connections that it shares with its parent.
        if self._owner == os.getpid():
            with contextlib.suppress(OSError):
                socket.socket.shutdown(self._socket, socket.SHUT_RDWR)  # TLS's own is not thread-safe

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _read_available(response: http.client.HTTPResponse, buffer: memoryview) -> int:
    """`readinto` would wait for the whole buffer, and after a cut would not tell how much it had filled."""
    data = response.read1(len(buffer))
    buffer[: len(data)] = data
    return len(data)


def _notice_dead_peers(connection: socket.socket) -> None:
    """A host that loses power closes nothing. With these probes, a read fails after about a minute."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in (("TCP_KEEPIDLE", 30), ("TCP_KEEPINTVL", 10), ("TCP_KEEPCNT", 3)):
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
