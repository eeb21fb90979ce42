"""Makes background loads wait while calls are being answered, though never for long enough to starve."""

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator

from restore.interface import Restore

_LONGEST_PAUSE_SECONDS = 0.04
_PAUSED_SHARE = 0.75
_ANSWER_SECONDS = 0.001  # for a call's answer to be written and read


class RightOfWay:
    """Pauses are paid for with credit, which builds up a little slower than time passes."""

    def __init__(
        self, jobs: Callable[[], Iterable[Restore]], clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._jobs, self._clock = jobs, clock
        self._calls = 0
        self._credit, self._credited_at = _LONGEST_PAUSE_SECONDS, clock()
        self._paused_until = 0.0
        self._paused: list[Restore] = []

    @contextlib.contextmanager
    def call(self) -> Iterator[None]:
        self._calls += 1
        self._pause()
        try:
            yield
        finally:
            self._calls -= 1
            if not self._calls:
                self._resume()

    def _pause(self) -> None:
        now = self._clock()
        if now < self._paused_until:
            return
        earned = (now - self._credited_at) * _PAUSED_SHARE
        self._credit, self._credited_at = min(_LONGEST_PAUSE_SECONDS, self._credit + earned), now
        if self._credit < _LONGEST_PAUSE_SECONDS / 2 or not (jobs := list(self._jobs())):
            return
        self._paused_until, self._credit = now + self._credit, 0.0
        self._paused = jobs
        for job in jobs:
            job.pause(self._paused_until)

    def _resume(self) -> None:
        paused, self._paused = self._paused, []
        resume_at = self._clock() + _ANSWER_SECONDS
        unused = self._paused_until - resume_at
        self._paused_until = 0.0
        if unused > 0:
            self._credit += unused
            for job in paused:
                job.pause(resume_at)
