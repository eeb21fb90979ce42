"""Counts the work in progress, to refuse more than fits and to know when a drain is over."""

import asyncio
from typing import Self

from formats.errors import size_text
from savedmodel.protocol.errors import ServiceError

_MOST_HELD_BYTES = 512 << 20
_SMALL_BYTES = 256 << 10
_RESERVE_BYTES = 64 << 20


class OverloadedError(ServiceError):
    """The request may succeed later."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"the server is overloaded: {cause}. Try again later.")


class Activity:
    """The requests that are being answered. Each is a `with` block."""

    def __init__(self) -> None:
        self._count = 0
        self._ended = asyncio.Event()

    def __enter__(self) -> None:
        self._count += 1

    def __exit__(self, *_: object) -> None:
        self._count -= 1
        if not self._count:
            self._ended.set()

    async def ended(self) -> None:
        while self._count:
            self._ended.clear()
            await self._ended.wait()


class ByteBudget:
    """The bodies, or the answers, that the front holds. Small ones have a reserve of their own."""

    def __init__(self, what: str) -> None:
        self._what = what
        self._large = self._small = 0

    def resize(self, before: int, after: int) -> None:
        """Change what one holder has, where 0 is nothing. A large one always fits if there is no other."""
        large, small = self._large, self._small
        if before > _SMALL_BYTES:
            large -= before
        else:
            small -= before
        if after > _SMALL_BYTES:
            fits = not large or large + after <= _MOST_HELD_BYTES
            large += after
        else:
            fits = not after or small + after <= _RESERVE_BYTES
            small += after
        if not fits:
            held = size_text(self._large + self._small)
            raise OverloadedError(f"it holds {held} of {self._what}")
        self._large, self._small = large, small


class Held:
    """One body's or answer's part of a budget, which is given back at the end of the `with` block."""

    def __init__(self, budget: ByteBudget) -> None:
        self._budget, self.nbytes = budget, 0

    def add(self, nbytes: int) -> None:
        self.resize(self.nbytes + nbytes)

    def resize(self, nbytes: int) -> None:
        self._budget.resize(self.nbytes, nbytes)
        self.nbytes = nbytes

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._budget.resize(self.nbytes, 0)
