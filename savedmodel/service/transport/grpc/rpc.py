"""One gRPC call, as the methods see it, and the line over which the gateway hands it over."""

import asyncio
import socket
import time
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any, NamedTuple

from formats.protos.schema import Message
from savedmodel.service.inference.bodies import too_large
from savedmodel.service.processes.channel import FrontEnd, MessagePart
from savedmodel.service.transport.grpc.handover import End, Fetch, GatewayAccess, GatewayCall, WriteAnswer

_MOST_CONTROL_BYTES = 1 << 20


class Line:
    """Answers each call in a task, which is cancelled if the gateway hangs up."""

    def __init__(
        self, connection: socket.socket, answer: Callable[["Rpc"], Coroutine[Any, Any, None]]
    ) -> None:
        self._answer = answer
        self._channel: FrontEnd | None = FrontEnd(connection, self._receive, self._lose)
        self._task: asyncio.Task[None] | None = None
        self._reply: asyncio.Future[tuple[Any, list[MessagePart]]] | None = None

    def tell(self, order: object, parts: Sequence[MessagePart] = ()) -> None:
        if self._channel:
            self._channel.send(order, parts)

    async def ask(self, order: object, parts: Sequence[MessagePart] = ()) -> tuple[Any, list[MessagePart]]:
        self._reply = asyncio.get_running_loop().create_future()
        self.tell(order, parts)
        return await self._reply

    def _receive(self, message: object, parts: list[MessagePart]) -> None:
        reply, self._reply = self._reply, None
        if isinstance(message, GatewayCall):
            self._task = asyncio.create_task(self._answer(Rpc(self, message, parts)))
        elif reply and not reply.done():
            reply.set_result((message, parts))

    def _lose(self, _: bool) -> None:
        self._channel = None
        if self._task:
            self._task.cancel()
        self._task = None  # its frames would keep this line, and the request, in a cycle


class Rpc:
    def __init__(self, line: Line, call: GatewayCall, parts: list[MessagePart]) -> None:
        self.call, self._line, self._parts = call, line, parts
        self._has_ended = False
        self.model = ""
        self.version: int | None = None
        """What was asked for, once it has been found among what is served."""

    @property
    def seconds_left(self) -> float:
        """Until the client's deadline."""
        return max(0, self.call.deadline - time.monotonic())

    async def read(self, admit: Callable[[int], None]) -> MessagePart:
        """`admit` is told the request's size as that becomes known, and raises to refuse it."""
        progress, chunks = self.call.progress, [*self._parts[0]]
        while not progress.failure:
            admit(progress.request_bytes)
            if progress.is_whole:
                return chunks
            progress, (piece,) = await self._line.ask(Fetch())
            chunks += piece
        raise progress.failure

    async def read_message(self, kind: Message) -> Message:
        """For a request that the front decodes itself, and so has to be small."""

        def admit(nbytes: int) -> None:
            if nbytes > _MOST_CONTROL_BYTES:
                raise too_large(limit=_MOST_CONTROL_BYTES)

        return kind.FromString(b"".join(await self.read(admit)))

    async def write(self, answer: MessagePart, *, is_last: bool = True) -> None:
        """Returns once the client has taken it. If that takes too long, the call is cancelled."""
        self._has_ended = is_last
        await self._line.ask(WriteAnswer(is_last), [answer])

    async def write_message(self, answer: Message, *, is_last: bool = True) -> None:
        await self.write([answer.SerializeToString()], is_last=is_last)

    def end(self, status: End) -> None:
        if not self._has_ended:
            self._line.tell(status)


class Method(NamedTuple):
    answer: Callable[[Rpc], Awaitable[None]]
    access: GatewayAccess = GatewayAccess.READ
