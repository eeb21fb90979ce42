"""One gRPC call, as the methods see it. Messages cross it as bytes."""

import asyncio
import enum
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from formats.errors import LimitError, size_text
from formats.protos.schema import Message
from savedmodel.errors import InputError

_MOST_CONTROL_BYTES = 1 << 20
_BYTES_PER_TIMEOUT = 16 << 20  # the library does not tell how much of an answer has been read


class Rpc:
    def __init__(self, context: Any, stall_seconds: float, drop_connection: Callable[[], object]) -> None:
        self._context, self._stall_seconds, self._drop_connection = context, stall_seconds, drop_connection
        self.model = ""
        self.version: int | None = None
        """What was asked for, once it has been found among what is served."""

    @property
    def seconds_left(self) -> float:
        """Until the client's deadline."""
        seconds: float | None = self._context.time_remaining()
        return float("inf") if seconds is None else seconds

    async def read(self) -> bytes:
        try:
            async with asyncio.timeout(self._stall_seconds):
                body = await self._context.read()
        except TimeoutError:
            raise TimeoutError(f"the request did not arrive within {self._stall_seconds:g} s.") from None
        if not isinstance(body, bytes):
            raise InputError("the call ended before its request.")
        return body

    async def read_message(self, kind: Message) -> Message:
        """For a request that the front decodes itself, and so has to be small."""
        if len(body := await self.read()) > _MOST_CONTROL_BYTES:
            raise LimitError(f"the request is larger than the limit of {size_text(_MOST_CONTROL_BYTES)}.")
        return kind.FromString(body)

    async def write(self, answer: bytes) -> None:
        """The library cannot take back an answer that is not read, so that costs the peer its connection."""
        seconds = self._stall_seconds * max(1, len(answer) / _BYTES_PER_TIMEOUT)
        timer = asyncio.get_running_loop().call_later(seconds, self._drop_connection)
        try:
            await self._context.write(answer)
        except Exception:  # the library's word for a client that left, if it has yet to cancel this task
            raise asyncio.CancelledError from None
        finally:
            timer.cancel()


class Access(enum.Enum):
    PROBE = enum.auto()  # tells only whether the server is up, and needs no token
    READ = enum.auto()
    CHANGE = enum.auto()  # changes what is served


class Method(NamedTuple):
    answer: Callable[[Rpc], Awaitable[None]]
    access: Access = Access.READ
