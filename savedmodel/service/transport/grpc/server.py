"""Listens for gRPC, and does what every method needs: the token, the timeouts, the status and the log."""

import functools
import logging
import math
import os
import socket
import time
import urllib.parse
from collections.abc import AsyncIterator
from typing import Any

from google.protobuf.message import DecodeError

from formats.errors import CheckpointError
from formats.extras import require
from restore.interface import in_background
from savedmodel.protocol.errors import ModelNotFoundError, ServiceError
from savedmodel.protocol.status import code_of
from savedmodel.service import logs
from savedmodel.service.settings import DEFAULT_TIMEOUT, MAX_REQUEST_BYTES, Settings
from savedmodel.service.transport import sockets
from savedmodel.service.transport.access import Guard, Rejection
from savedmodel.service.transport.connections import most_connections
from savedmodel.service.transport.grpc import peers
from savedmodel.service.transport.grpc.rpc import Access, Method, Rpc
from savedmodel.service.transport.grpc.services import Services

_MOST_DETAIL_BYTES = 2000  # a status travels escaped in a header, and clients take only 8 KiB of those
_LEAST_PING_TIMEOUT_MS = 5000
_NEVER_MS = 2**31 - 1
_REJECTIONS = {401: "UNAUTHENTICATED", 403: "PERMISSION_DENIED"}


class GrpcServer:
    def __init__(self, settings: Settings, guard: Guard, services: Services) -> None:
        assert settings.grpc
        self._settings, self._options = settings, settings.grpc
        self._guard, self._services = guard, services
        self._stall_seconds = (
            settings.grpc.timeout if math.isfinite(settings.grpc.timeout) else DEFAULT_TIMEOUT
        )
        os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # its own log has another format than ours
        logging.getLogger("grpc").setLevel(logging.CRITICAL)  # it takes a client that left for a fault
        self._grpc = require("grpc", "grpc", "serving gRPC")
        self._server: Any = None
        self._port: int | None = None

    def listen(self) -> dict[str, str]:
        """Open its addresses, and return them as the fields of a log record. Connections wait for `start`."""
        host, port, path = self._settings.host, self._options.port, self._options.socket
        self._server = self._grpc.aio.server(options=list(self._channel_arguments().items()))
        for service, methods in self._services.methods().items():
            # As streams, so that a request is read only after its token, and within a timeout.
            handlers = {
                name: self._grpc.stream_stream_rpc_method_handler(
                    functools.partial(self._handle, f"/{service}/{name}", method)
                )
                for name, method in methods.items()
            }
            generic = self._grpc.method_handlers_generic_handler(service, handlers)
            self._server.add_generic_rpc_handlers([generic])
        fields = {}
        if port is not None:
            _check_port(host, port)
            spelled = f"[{host or '::'}]" if ":" in host or not host else host
            self._port = self._bind(f"{spelled}:{port}")
            fields["grpc"] = f"{spelled}:{self._port}"
        if path:
            with sockets.bound_socket(path, None):
                pass  # the library would replace even a socket that is in use
            self._bind(f"unix:{urllib.parse.quote(path)}")
            fields["grpc_socket"] = path
        return fields

    async def start(self) -> None:
        await self._server.start()

    async def stop(self, grace_seconds: float) -> None:
        """Refuse new calls at once, and give those that are running this long."""
        if self._server:
            await self._server.stop(grace_seconds)

    def _channel_arguments(self) -> dict[str, int | str]:
        stall_ms = min(int(self._stall_seconds * 1000), _NEVER_MS)
        # TensorFlow Serving never closes an idle channel, so its clients may not expect that.
        idle_ms = _NEVER_MS if self._settings.like_tensorflow_serving else stall_ms
        return {
            "grpc.so_reuseport": 0,  # or a second server would silently share the port
            "grpc.max_allowed_incoming_connections": most_connections(self._settings),
            "grpc.max_receive_message_length": MAX_REQUEST_BYTES,
            "grpc.server_handshake_timeout_ms": stall_ms,
            "grpc.max_connection_idle_ms": idle_ms,
            # During a call, a peer that has stopped reading is found by its silence after a ping.
            "grpc.keepalive_time_ms": stall_ms,
            "grpc.keepalive_timeout_ms": max(stall_ms, _LEAST_PING_TIMEOUT_MS),
            "grpc.http2.ping_timeout_ms": max(stall_ms, _LEAST_PING_TIMEOUT_MS),
            **self._options.channel_arguments,
        }

    def _bind(self, address: str) -> int:
        try:
            if (tls := self._options.tls) is None:
                return int(self._server.add_insecure_port(address))
            credentials = self._grpc.ssl_server_credentials(
                [(tls.key, tls.certificate)], tls.client_authority, tls.client_authority is not None
            )
            return int(self._server.add_secure_port(address, credentials))
        except RuntimeError:
            hint = " The TLS key and certificates must be PEM, and belong together." * bool(self._options.tls)
            raise ServiceError(f"cannot listen for gRPC on {address}.{hint}") from None

    async def _handle(self, path: str, method: Method, _: AsyncIterator[bytes], context: Any) -> None:
        started, status, peer = time.perf_counter(), "CANCELLED", context.peer()
        rpc = Rpc(context, self._stall_seconds, functools.partial(self._drop, peer))
        try:
            self._authorize(method.access, context)
            await method.answer(rpc)
            status = "OK"
        except Exception as error:
            status, details = _explain(error)
            details = details.encode(errors="backslashreplace")[:_MOST_DETAIL_BYTES].decode(errors="ignore")
            # `abort` would leave the request in a cycle of frames, until the next collection.
            context.set_code(self._grpc.StatusCode[status])
            context.set_details(details)
        finally:
            if self._settings.access_log:
                logs.log_request(
                    peer=peers.address_of(peer)[0],
                    method="GRPC",
                    path=path,
                    status=status,
                    seconds=time.perf_counter() - started,
                    model=rpc.model,
                    version=rpc.version,
                )

    def _drop(self, peer: str) -> None:
        if self._port is not None:
            in_background(functools.partial(peers.drop, peer, self._port))

    def _authorize(self, access: Access, context: Any) -> None:
        if access is Access.PROBE:
            return
        authorization = dict(context.invocation_metadata() or ()).get("authorization", "")
        self._guard.check_token(authorization)
        has_certificate = self._options.tls is not None and self._options.tls.client_authority is not None
        if access is Access.CHANGE and not has_certificate:
            self._guard.check_change(peers.address_of(context.peer())[0], authorization)


def _check_port(host: str, port: int) -> None:
    """The library does not say why it cannot bind, so we try first."""
    try:
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as trial:
            trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            trial.bind((host, port))
    except OSError as error:
        raise ServiceError(f"cannot listen for gRPC on {host}, port {port}: {error.strerror}.") from None


def _explain(error: Exception) -> tuple[str, str]:
    """The status code's name, and its details."""
    if isinstance(error, Rejection):
        return _REJECTIONS[error.status], str(error)
    if isinstance(error, DecodeError):
        return "INVALID_ARGUMENT", "the request is not a valid message for this method."
    if isinstance(error, ModelNotFoundError):  # deployment scripts wait on these words
        return "NOT_FOUND", f"Servable not found for request: {error}"
    if isinstance(error, CheckpointError | TimeoutError):
        return code_of(error), str(error)
    logs.log.error("a request met an unexpected error", exc_info=error)
    return "INTERNAL", f"the server met an unexpected {type(error).__name__}. Its log has the details."
