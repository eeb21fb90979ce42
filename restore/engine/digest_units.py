"""The first load of a file with a SHA-256: one pass, which hashes the very bytes that it keeps."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from formats.dtypes import Array
from formats.errors import CheckpointError
from formats.layout.digests import VouchedFile
from formats.storage.downloads import HubFile
from restore.engine.plan import Plan
from restore.engine.tables import STEP
from restore.engine.units import Findings, Turn, Unit

_DOWNLOAD_SHARE = 0.95  # of the progress, where there is a download


class _Member(NamedTuple):
    unit: Unit
    steps: Array
    offset: int  # of its first byte in the file


class DigestUnit(Unit):
    """The units of one unconfirmed file, which settle together. Its one step runs theirs, in file order."""

    def __init__(self, file: VouchedFile, members: Sequence[_Member]) -> None:
        super().__init__(members[0].unit.context, np.concatenate([each.unit.slots for each in members]), {})
        self.file, self._members = file, members
        self._begin()

    def _begin(self) -> None:
        self._member = self._step = 0
        self._errors: dict[int, CheckpointError] = {}  # by member

    def reset(self) -> None:
        self._begin()
        for member in self._members:
            member.unit.reset()

    def discard(self) -> None:
        for member in self._members:
            member.unit.discard()

    def fraction(self) -> float:
        file = self.file
        if isinstance(file.raw, HubFile):
            downloaded = min(1.0, file.raw.downloaded_bytes / max(1, file.size))
            return _DOWNLOAD_SHARE * downloaded + (1 - _DOWNLOAD_SHARE) * self._member / len(self._members)
        return file.hashed_bytes / max(1, file.size)

    def run(self, turn: Turn) -> tuple[int, bool]:
        """Several steps in one turn, since each turn has to wait for the GIL."""
        spent = 0
        while True:
            count, is_finished = self._advance(turn)
            spent += count
            if is_finished or spent >= turn.budget:
                return spent, is_finished
            turn.fetch(self.file, memoryview(bytearray()), 0)  # it raises after a cancel

    def _advance(self, turn: Turn) -> tuple[int, bool]:
        file, is_last = self.file, self._member == len(self._members)
        if count := file.hash_towards(
            file.size if is_last else self._members[self._member].offset, turn.budget
        ):
            return count, False
        if is_last:
            file.confirm()
            return 0, True
        unit, steps, _ = self._members[self._member]
        try:
            with file.provisionally():
                count, is_finished = unit.run(turn._replace(step=steps[self._step]))
            self._step += is_finished
        except CheckpointError as error:  # it fails alone, unless the digest shows that the file is damaged
            self._errors[self._member], self._step = error, len(steps)
        if self._step == len(steps):
            self._member, self._step = self._member + 1, 0
        return count, False

    def findings(self) -> Findings:
        joint = Findings([])
        for number, (unit, _, _) in enumerate(self._members):
            if error := self._errors.get(number):
                unit.discard()
                own = Findings([None] * len(unit.slots), dict.fromkeys(range(len(unit.slots)), error))
            else:
                own = unit.findings()
            first = len(joint.results)
            joint.results += own.results
            joint.errors |= {first + position: each for position, each in own.errors.items()}
            joint.overflows |= {first + position: each for position, each in own.overflows.items()}
            joint.non_finite |= {first + position: each for position, each in own.non_finite.items()}
        return joint


def join_by_digest(plan: Plan) -> Plan:
    """The same plan, with a `DigestUnit` in place of the units of each file that is to be hashed."""
    context = plan.context
    unconfirmed = {
        file
        for file in context.files
        if isinstance(file, VouchedFile)
        and not file.blocks
        and (context.options.verify or file.is_downloading)
    }
    if not unconfirmed:
        return plan
    units: list[Unit] = []
    steps: list[Array] = []
    numbers, shifts = np.zeros((2, len(plan.units)), np.int64)
    for file, run in itertools.groupby(_members(plan, unconfirmed), lambda each: each[0]):
        found = [(number, member) for _, number, member in run]
        for together in [found] if file else [[each] for each in found]:
            old, members = [number for number, _ in together], [member for _, member in together]
            numbers[old], shifts[old] = len(units), np.cumsum([0, *(len(x.unit.slots) for x in members[:-1])])
            units.append(DigestUnit(file, members) if file else members[0].unit)
            steps.append(np.zeros(1, STEP) if file else members[0].steps)
            steps[-1]["needs_python"] |= file is not None
    return dataclasses.replace(
        plan,
        units=units,
        steps=np.concatenate([plan.steps[:0], *steps]),
        first_steps=np.cumsum([0, *map(len, steps)]),
        unit_numbers=numbers[plan.unit_numbers],
        positions=plan.positions + shifts[plan.unit_numbers],
    )


def _members(plan: Plan, unconfirmed: set[VouchedFile]) -> Iterator[tuple[VouchedFile | None, int, _Member]]:
    """Each unit, with the one unconfirmed file that has all its bytes. A lazy tensor is left to itself."""
    index, request = plan.context.index, plan.context.request
    for number, unit in enumerate(plan.units):
        is_alone = not len(unit.slots) or (len(unit.slots) == 1 and unit.slots.item(0) in request.lazy)
        pieces = () if is_alone else index.pieces(request.rows.item(unit.slots[0]))
        file = pieces[0].file if len({piece.file for piece in pieces}) == 1 else None
        steps = plan.steps[plan.first_steps[number] : plan.first_steps[number + 1]]
        offset = min((piece.offset for piece in pieces), default=0)
        yield (
            file if isinstance(file, VouchedFile) and file in unconfirmed else None,
            number,
            _Member(unit, steps, offset),
        )
