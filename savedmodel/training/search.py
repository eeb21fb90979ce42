"""Chooses the step to restore, the same on every rank."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import TypeVar

from formats.errors import CheckpointError, CorruptCheckpointError, MismatchError, bulleted
from formats.interface import DAMAGE, Step, StepDirectory, check_step
from savedmodel.training.ranks import Fault, Meeting
from savedmodel.training.shares import Share, keys_elsewhere, keys_of
from savedmodel.training.trees import StateNode

_T = TypeVar("_T")


class Search:
    """Offers the step that was asked for, or else each step from the latest back. Only rank 0 lists them."""

    def __init__(
        self, directory: StepDirectory, wanted: int | None, meeting: Meeting, live: StateNode | None
    ) -> None:
        self._directory, self._meeting, self._live = directory, meeting, live
        self._wanted = None if wanted is None else check_step(wanted)
        self._damage: dict[Step, CheckpointError] = {}
        self._share = Share(meeting.job, {})

    def next_step(self) -> Step | None:
        meeting, request = self._meeting, (self._directory.path, self._wanted)
        calls = meeting.gather((request, keys_of(self._live) if self._live and meeting.job.size > 1 else {}))
        for rank, (other, _) in enumerate(calls):
            if other != request:
                raise MismatchError(
                    f"rank 0 restores the directory and step {request}, but rank {rank} {other}."
                )
        step = self._choose() if meeting.is_leader else None
        step, elsewhere = meeting.scatter(
            [(step, each) for each in keys_elsewhere([keys for _, keys in calls])]
        )
        self._share = Share(meeting.job, elsewhere)
        return step

    def _choose(self) -> Step | None:
        if self._wanted is not None:
            return self._directory.find(self._wanted)
        # Listed anew each time, because another process may be saving and pruning.
        untried = [each for each in self._directory.steps() if each not in self._damage]
        if untried:
            return untried[-1]
        if self._damage:
            reasons = bulleted([f"step {each.number}: {error}" for each, error in self._damage.items()])
            raise CorruptCheckpointError(f"no step is whole:{reasons}", path=self._directory.path)
        self._directory.check_unused()
        return None

    def verify(self, read: Callable[[str, Share], _T], step: Step) -> _T:
        """What `read` gives, once it has succeeded on all ranks. All raise the damage that one finds."""
        try:
            result = read(step.prefix, self._share)
        except DAMAGE as error:
            self._first_fault(Fault.of(self._meeting.job.rank, error))
            raise
        if fault := self._first_fault(None):
            del result
            raise fault.error()
        return result

    def _first_fault(self, own: Fault | None) -> Fault | None:
        return self._meeting.broadcast(next(filter(None, self._meeting.gather(own)), None))

    @contextlib.contextmanager
    def passing_over_damage(self, step: Step) -> Iterator[None]:
        try:
            yield
        except DAMAGE as error:
            if self._wanted is not None or self._meeting.has_failed:
                raise
            self._damage[step] = error.with_traceback(None)
            message = f"passing over step {step.number}, which is incomplete or damaged: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=4)
