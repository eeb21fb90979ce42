"""Keeps a gateway running, and gives each of its calls a status and a record in the log."""

import asyncio
import contextlib
import dataclasses
import math
import socket
import time

from google.protobuf.message import DecodeError

from formats.errors import CheckpointError
from formats.extras import require
from restore.interface import off_loop
from savedmodel.protocol.errors import ModelNotFoundError, ServiceError
from savedmodel.protocol.status import code_of
from savedmodel.service import logs
from savedmodel.service.metrics import Metrics
from savedmodel.service.processes.channel import ChildEnd
from savedmodel.service.processes.child import Child
from savedmodel.service.settings import DEFAULT_TIMEOUT, MAX_REQUEST_BYTES, Settings, Tls
from savedmodel.service.transport.connections import most_connections
from savedmodel.service.transport.grpc import heap
from savedmodel.service.transport.grpc.handover import End, Listen, Listening, Stop, tcp_address
from savedmodel.service.transport.grpc.rpc import Line, Rpc
from savedmodel.service.transport.grpc.services import Services

_GATEWAY = "savedmodel.service.transport.grpc.gateway"
_GATEWAY_ENVIRONMENT = {
    "GRPC_VERBOSITY": "NONE",  # the library's own log has another format than ours
    "OMP_NUM_THREADS": "1",  # it has no use for BLAS
    "GLIBC_TUNABLES": heap.TUNABLES,
}
_MOST_DETAIL_BYTES = 2000  # a status travels escaped in a header, and clients take only 8 KiB of those
_MOST_MESSAGE_BYTES = 2**31 - 1  # Protobuf's own limit
_CALLS_PER_TURN = 16
_MOST_STARTS = 5
_EXIT_SECONDS = 2.0


class GrpcServer:
    def __init__(self, settings: Settings, metrics: Metrics, services: Services, tls: Tls | None) -> None:
        assert settings.grpc
        require("grpc", "grpc", "serving gRPC")
        self._settings, self._options, self._metrics = settings, settings.grpc, metrics
        self._methods, self._most_calls = services.methods(), services.most_calls
        self._port, self._tls = settings.grpc.port, tls
        self._gateway: Child | None = None
        self._is_listening = False
        self._gateway_ended = asyncio.Event()
        self._starting = asyncio.Semaphore(_CALLS_PER_TURN)

    def prepare(self) -> None:
        """Start the gateway, so that its imports run beside the first loads."""
        try:
            self._gateway = Child(_GATEWAY, _GATEWAY_ENVIRONMENT)
        except OSError as error:
            raise ServiceError(f"cannot start the gRPC gateway: {error.strerror}.") from None

    async def listen(self) -> dict[str, str]:
        """Open its addresses, and return them as the fields of a log record."""
        listening = await self._hand_over_plan()
        if listening.error:
            raise listening.error
        assert self._gateway
        self._port, self._is_listening, control = listening.port, True, self._gateway.connection
        asyncio.get_running_loop().add_reader(control, self._accept_line, control)
        fields = {} if self._port is None else {"grpc": tcp_address(self._settings.host, self._port)}
        return fields | ({"grpc_socket": self._options.socket} if self._options.socket else {})

    def use_tls(self, tls: Tls | None) -> None:
        """For new connections."""
        if tls != self._tls and self._gateway and self._is_listening:
            with contextlib.suppress(OSError):  # it has died, and the next one is given these
                ChildEnd(self._gateway.connection).send(tls, [])
        self._tls = tls

    async def replace_lost_gateways(self) -> None:
        """Runs until it is cancelled, or a new gateway cannot listen."""
        while await self._gateway_ended.wait():
            self._gateway_ended.clear()
            self._replace_gateway()
            await self.listen()

    async def stop(self, grace_seconds: float) -> None:
        """Refuse new calls at once, and give those that are running this long."""
        gateway, self._gateway = self._gateway, None
        if gateway is None:
            return
        try:
            if self._is_listening:
                with contextlib.suppress(OSError):  # it has died, or takes too long
                    ChildEnd(gateway.connection).send(Stop(grace_seconds), [])
                    await asyncio.wait_for(self._gateway_ended.wait(), grace_seconds + _EXIT_SECONDS)
        finally:
            asyncio.get_running_loop().remove_reader(gateway.connection)
            gateway.kill()

    async def _hand_over_plan(self) -> Listening:
        """Whatever killed one gateway, such as a lack of memory, may take the next as it starts."""
        for attempt in range(_MOST_STARTS):
            if attempt:
                await asyncio.sleep(attempt - 1)
                self._replace_gateway()
            assert self._gateway
            gateway = ChildEnd(self._gateway.connection)
            with contextlib.suppress(EOFError, OSError):
                gateway.send(self._plan(), [])
                listening: Listening = (await off_loop(gateway.receive, may_block=True))[0]
                return listening
        raise ServiceError(f"{_MOST_STARTS} gRPC gateways in a row ended before they listened.")

    def _replace_gateway(self) -> None:
        assert self._gateway
        logs.log.warning("gRPC gateway %d died", self._gateway.pid, extra={"event": "gateway-lost"})
        self._metrics.gateway_restarts.inc()
        self._gateway.kill()
        self._gateway = None
        self.prepare()

    def _plan(self) -> Listen:
        timeout = self._options.timeout
        most_bytes = self._options.channel_arguments.get("grpc.max_receive_message_length")
        if not isinstance(most_bytes, int):
            most_bytes = MAX_REQUEST_BYTES
        return Listen(
            dataclasses.replace(self._settings, models={}),
            self._port,
            self._tls,
            {path: method.access for path, method in self._methods.items()},
            timeout if math.isfinite(timeout) else DEFAULT_TIMEOUT,
            most_connections(self._settings),
            self._most_calls,
            most_bytes if most_bytes >= 0 else _MOST_MESSAGE_BYTES,
        )

    def _accept_line(self, control: socket.socket) -> None:
        try:
            data, descriptors, _, _ = socket.recv_fds(control, 1, 1)
        except ConnectionError:
            data, descriptors = b"", []
        # Out of descriptors there is none, and the gateway sees its line close.
        for descriptor in descriptors:
            Line(socket.socket(fileno=descriptor), self._answer)
        if not data:
            asyncio.get_running_loop().remove_reader(control)
            self._is_listening = False
            self._gateway_ended.set()

    async def _answer(self, rpc: Rpc) -> None:
        call, status = rpc.call, End("CANCELLED")
        try:
            async with self._starting:  # a burst takes many turns of the loop, so that REST goes on
                await asyncio.sleep(0)
            if not call.rejection:
                await self._methods[call.path].answer(rpc)
            status = call.rejection or End("OK")
        except Exception as error:
            code, details = _explain(error)
            details = details.encode(errors="backslashreplace")[:_MOST_DETAIL_BYTES].decode(errors="ignore")
            status = End(code, details)
            error.with_traceback(None)  # its frames hold the request, and a cycle would keep that in memory
        finally:
            rpc.end(status)
            if self._settings.access_log:
                logs.log_request(
                    peer=call.peer_host,
                    method="GRPC",
                    path=call.path,
                    status=status.code,
                    seconds=time.monotonic() - call.began,
                    model=rpc.model,
                    version=rpc.version,
                )


def _explain(error: Exception) -> tuple[str, str]:
    """The status code's name, and its details."""
    if isinstance(error, DecodeError):
        return "INVALID_ARGUMENT", "the request is not a valid message for this method."
    if isinstance(error, ModelNotFoundError):  # deployment scripts wait on these words
        return "NOT_FOUND", f"Servable not found for request: {error}"
    if isinstance(error, CheckpointError | TimeoutError):
        return code_of(error), str(error)
    logs.log.error("a request met an unexpected error", exc_info=error)
    return "INTERNAL", f"the server met an unexpected {type(error).__name__}. Its log has the details."
