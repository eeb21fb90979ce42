"""One worker, as the front sees it."""

import asyncio
import contextlib
import os
import signal
import socket
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from savedmodel.service.inference.workers import messages
from savedmodel.service.inference.workers.queues import Call, HostedVersion
from savedmodel.service.processes.channel import FrontEnd, MessagePart


class Loss(NamedTuple):
    """Stands in for the reply of a worker that has gone."""

    reason: str  # "died", or why it was killed
    was_unread: bool = False  # it never began its job


class Worker:
    """It is idle, or has one job. `on_end` is called after each job, and when the worker has gone."""

    def __init__(self, connection: socket.socket, on_end: Callable[["Worker", Loss | None], None]) -> None:
        self.pid: int | None = None
        self.attached: dict[HostedVersion, int] = {}
        """The versions that it can run, each with the number of the last write that it has seen."""
        self.calls: Sequence[Call] = ()
        self._on_end = on_end
        self._on_reply: Callable[[Any, list[MessagePart]], None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._is_gone = False
        self._channel = FrontEnd(connection, self._receive, lambda unread: self._lose(Loss("died", unread)))

    @property
    def is_idle(self) -> bool:
        return self._on_reply is None

    def ask(
        self,
        message: object,
        on_reply: Callable[[Any, list[MessagePart]], None],
        parts: Sequence[MessagePart] = (),
        descriptors: Sequence[int] = (),
    ) -> None:
        """`on_reply` gets the worker's message and its parts, or else a `Loss`."""
        self._cancel_timer()
        self._on_reply = on_reply
        self._channel.send(message, parts, descriptors)

    def limit_job(self, seconds: float, reason: str) -> None:
        """Kill it, unless its present job ends within this time."""
        self.set_timer(seconds, lambda: self.kill(reason))

    def set_timer(self, seconds: float, action: Callable[[], None]) -> None:
        """It has one timer, which the start or the end of a job cancels."""
        self._cancel_timer()
        self._timer = asyncio.get_running_loop().call_later(seconds, action)

    def _cancel_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None

    def kill(self, reason: str) -> None:
        self._channel.close()
        if self.pid:  # one that has yet to start will find its channel closed
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)
        self._lose(Loss(reason))

    def _receive(self, message: object, parts: list[MessagePart]) -> None:
        if isinstance(message, messages.Started):
            self.pid = message.pid
            return
        self._end_job(message, parts)
        if not self._is_gone:
            self._on_end(self, None)

    def _lose(self, loss: Loss) -> None:
        self._is_gone = True
        self._end_job(loss, [])
        self._on_end(self, loss)

    def _end_job(self, reply: object, parts: list[MessagePart]) -> None:
        self._cancel_timer()
        on_reply, self._on_reply, self.calls = self._on_reply, None, ()
        if on_reply:
            on_reply(reply, parts)
