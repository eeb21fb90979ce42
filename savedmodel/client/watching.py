"""An iterator over the versions of a model as they go live."""

import sys
from collections.abc import Callable
from typing import Self, TypeAlias

from restore.interface import in_background
from savedmodel.client.channels import Scope
from savedmodel.protocol.errors import ServiceError
from savedmodel.protocol.wire import Header

Ask: TypeAlias = Callable[[Scope, Header], Header]


class Watch:
    """For both `for` and `async for`. It ends when it or its client is closed.

    It holds nothing on the server between steps: each asks what came after the load that it saw last.
    """

    def __init__(self, ask: Ask, scope: Scope, model: str, after: int | None) -> None:
        self._ask, self._scope, self._model, self._after = ask, Scope(scope), model, after
        self._load: str | None = None
        self._start = in_background(lambda: self._live(self._scope))
        self._has_started = False
        if not _loop_is_running():
            self._start.result()

    def _live(self, scope: Scope) -> Header:
        return self._ask(scope, {"op": "next", "model": self._model, "now": True})

    def _next(self, scope: Scope) -> tuple[str | None, int | None]:
        """The next load and its version. This changes nothing, so that a cancelled step loses none."""
        load = self._load
        try:
            if not self._has_started:
                # The server may have been away when the watch began, and be back now.
                live = self._live(scope) if self._start.exception() else self._start.result()
                load = live.get("load")
                if live and self._after not in (None, live["version"]):
                    return load, live["version"]
            while True:
                if found := self._ask(scope, {"op": "next", "model": self._model, "after": load}):
                    return found["load"], found["version"]
        except ServiceError:
            if scope.closed:
                return load, None
            raise

    def _advance(self, step: tuple[str | None, int | None], end: type[Exception]) -> int:
        if step[1] is None:
            raise end
        self._load, self._has_started = step[0], True
        return step[1]

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> int:
        return self._advance(self._next(self._scope), StopIteration)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> int:
        return self._advance(await self._scope.off_loop(self._next), StopAsyncIteration)

    def close(self) -> None:
        """Any thread may call this."""
        self._scope.close()


def _loop_is_running() -> bool:
    try:
        return "asyncio" in sys.modules and bool(sys.modules["asyncio"].get_running_loop())
    except RuntimeError:
        return False
