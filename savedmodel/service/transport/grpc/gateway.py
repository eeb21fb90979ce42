"""The process that runs the gRPC library. It ends when the front says so, or goes."""

import contextlib
import functools
import gc
import logging
import os
import select
import socket
import sys
import threading
import time
import urllib.parse
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NoReturn

import grpc

from formats.errors import CheckpointError
from savedmodel.protocol.errors import ServiceError
from savedmodel.service.logs import log
from savedmodel.service.processes import child
from savedmodel.service.processes.channel import ChildEnd
from savedmodel.service.settings import Tls
from savedmodel.service.transport import sockets
from savedmodel.service.transport.grpc.handover import Listen, Listening, tcp_address
from savedmodel.service.transport.grpc.heap import Heap
from savedmodel.service.transport.grpc.relay import Relay

_CHECK_SECONDS = 0.05  # requests may take a gigabyte more each second
_LAST_WRITES_SECONDS = 5.0
_LEAST_PING_TIMEOUT_MS = 5000
_NEVER_MS = 2**31 - 1


def _serve(control: socket.socket) -> None:
    front = ChildEnd(control)
    plan: Listen = front.receive()[0]
    heap = Heap()
    threads = ThreadPoolExecutor(2 * plan.most_calls)  # a call takes a second one for its request
    relay = Relay(plan, control, heap, threads)
    server = _new_server(plan, relay, threads)
    renewals: list[Tls] = []
    try:
        port = _listen(server, plan, plan.tls and _credentials(plan.tls, renewals))
    except CheckpointError as error:
        front.send(Listening(None, error), [])
        return
    front.send(Listening(port), [])
    gc.freeze()  # a collection holds up every call, so it should not visit the imported modules
    server.start()
    while True:
        while not select.select([control], [], [], _CHECK_SECONDS)[0]:
            relay.enforce_limits()
            heap.trim_if_quiet()
        if not isinstance(order := front.receive()[0], Tls):
            return _drain(server.stop(order.grace_seconds), relay, control)
        renewals[:] = [order]


def _credentials(first: Tls, renewals: list[Tls]) -> Any:
    """The library asks for a renewal before each handshake."""

    def configure(tls: Tls) -> Any:
        return grpc.ssl_server_certificate_configuration([(tls.key, tls.certificate)], tls.client_authority)

    return grpc.dynamic_ssl_server_credentials(
        configure(first), lambda: configure(renewals[0]) if renewals else None, bool(first.client_authority)
    )


def _drain(stopped: threading.Event, relay: Relay, control: socket.socket) -> None:
    """The library also waits for peers that have no call, and a silent one takes it 20 s."""
    last_busy = time.monotonic()
    while not stopped.wait(_CHECK_SECONDS) and time.monotonic() < last_busy + _LAST_WRITES_SECONDS:
        if select.select([control], [], [], 0)[0]:
            return  # the front has gone
        relay.enforce_limits()
        if relay.open_calls:
            last_busy = time.monotonic()


def _new_server(plan: Listen, relay: Relay, threads: ThreadPoolExecutor) -> Any:
    """The kind with a thread for each call, because the asyncio one cannot cancel a call."""
    # As streams, so that a request is read only after its token, and within a timeout.
    handlers = {
        path: grpc.stream_stream_rpc_method_handler(functools.partial(relay.answer, path))
        for path in plan.methods
    }

    class ByPath(grpc.GenericRpcHandler):  # type: ignore[misc]
        def service(self, details: Any) -> Any:
            return handlers.get(details.method)

    return grpc.server(
        threads,
        [ByPath()],
        options=list(_channel_arguments(plan).items()),
        maximum_concurrent_rpcs=plan.most_calls,
    )


def _channel_arguments(plan: Listen) -> dict[str, int | str]:
    assert plan.settings.grpc
    stall_ms = min(int(plan.stall_seconds * 1000), _NEVER_MS)
    idle_ms = stall_ms if plan.settings.grpc.closes_idle_channels else _NEVER_MS
    return {
        "grpc.so_reuseport": 0,  # or a second server would silently share the port
        "grpc.max_allowed_incoming_connections": plan.most_connections,
        "grpc.max_receive_message_length": plan.most_request_bytes,
        "grpc.per_message_decompression": 0,  # see `pieces`
        "grpc.server_handshake_timeout_ms": stall_ms,
        "grpc.max_connection_idle_ms": idle_ms,
        # During a call, a peer that has stopped reading is found by its silence after a ping.
        "grpc.keepalive_time_ms": stall_ms,
        "grpc.keepalive_timeout_ms": max(stall_ms, _LEAST_PING_TIMEOUT_MS),
        "grpc.http2.ping_timeout_ms": max(stall_ms, _LEAST_PING_TIMEOUT_MS),
        **plan.settings.grpc.channel_arguments,
    }


def _listen(server: Any, plan: Listen, credentials: Any) -> int | None:
    """Open the addresses, and return the port. Connections wait for the server's start."""
    host, port, options = plan.settings.host, plan.port, plan.settings.grpc
    assert options
    if port is not None:
        _check_port(host, port, is_shared=options.channel_arguments.get("grpc.so_reuseport") == 1)
        port = _bind(server, tcp_address(host, port), credentials)
    if options.socket:
        with sockets.bound_socket(options.socket, None):
            pass  # the library would replace even a socket that is in use
        _bind(server, f"unix:{urllib.parse.quote(options.socket)}", credentials)
    return port


def _check_port(host: str, port: int, *, is_shared: bool) -> None:
    """The library does not say why it cannot bind, so we try first."""
    try:
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as trial:
            trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, is_shared)
            trial.bind((host, port))
    except OSError as error:
        raise ServiceError(f"cannot listen for gRPC on {host}, port {port}: {error.strerror}.") from None


def _bind(server: Any, address: str, credentials: Any) -> int:
    try:
        if credentials is None:
            return int(server.add_insecure_port(address))
        return int(server.add_secure_port(address, credentials))
    except RuntimeError:
        hint = " The TLS key and certificates must be PEM, and belong together." * (credentials is not None)
        raise ServiceError(f"cannot listen for gRPC on {address}.{hint}") from None


def _fail(error: BaseException | None) -> NoReturn:
    """Without one of its threads the library would accept calls and never answer. The front starts anew."""
    log.error("the gRPC gateway met an unexpected error", exc_info=error)
    os._exit(1)


if __name__ == "__main__":
    _control = child.connect_to_front()
    child.volunteer_for_oom_kill()
    # The library logs every metadata value that is not UTF-8, whoever sent it, and it may be a secret.
    logging.getLogger("grpc._cython.cygrpc").addFilter(
        lambda record: not isinstance(sys.exception(), UnicodeDecodeError)
    )
    threading.excepthook = lambda failed: _fail(failed.exc_value)
    try:
        with contextlib.suppress(EOFError, ConnectionError):
            _serve(_control)
    except Exception as _error:
        _fail(_error)
    os._exit(0)  # an orderly exit would wait for the threads of calls
