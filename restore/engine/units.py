"""A unit is the tensors behind one promise: one that has its reads to itself, or small neighbours."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from formats.errors import CheckpointError
from formats.layout import reading
from formats.layout.index import Column, Index, Piece
from formats.storage import File
from restore.engine.destinations import FileView, ResultMemory
from restore.engine.patterns import Pattern
from restore.request.items import Request
from restore.request.options import Options


@dataclass(frozen=True)
class Context:
    """What all the units of a restore share."""

    index: Index
    request: Request
    options: Options
    keeps_results: bool
    files: list[File]
    read_bytes: int  # the most that one read takes
    patterns: dict[int, Pattern] = field(default_factory=dict)  # by the address of their tables


@dataclass
class Findings:
    """What a unit's finished reads have found. Each dict is by the tensor's position in the unit."""

    results: list[Any]
    errors: dict[int, CheckpointError] = field(default_factory=dict)
    overflows: dict[int, int] = field(default_factory=dict)
    non_finite: dict[int, tuple[int, int]] = field(default_factory=dict)


class Turn(NamedTuple):
    """A worker's go at one step."""

    step: np.void
    budget: int  # in bytes
    fetch: Callable[[File, memoryview, int], None]
    """Reads into the worker's own buffer. A cancel need not wait for this, as it does for a write."""


class Unit:
    """The unit that checks the ranges which vouch for a whole file has no slots, and one outcome."""

    def __init__(self, context: Context, slots: Column, outputs: Mapping[int, ResultMemory]) -> None:
        self.context, self.slots = context, slots
        self.outputs = outputs  # by position

    @property
    def keys(self) -> list[str]:
        """The stored names."""
        index, request = self.context.index, self.context.request
        return [index.names[row] for row in request.rows[self.slots].tolist()]

    def key(self, position: int) -> str:
        return self.context.index.names[self.context.request.rows.item(self.slots[position])]

    @property
    def label(self) -> str:
        more = f" and {len(self.slots) - 1:,} more" if len(self.slots) > 1 else ""
        return self.key(0) + more if len(self.slots) else "the file's checksum"

    @property
    def can_run_again(self) -> bool:
        """Whether one more turn at each step, after `findings` and a `reset`, gives its results anew."""
        return False

    def fraction(self) -> float:
        """Of its bytes that have been read."""
        raise NotImplementedError

    def run(self, turn: Turn) -> tuple[int, bool]:
        """Go on with a step, in Python. Returns the bytes read, and whether the step is finished."""
        raise NotImplementedError

    def findings(self) -> Findings:
        """Called after the last step."""
        raise NotImplementedError

    def reset(self) -> None:
        """Forget all progress, in a forked child."""
        raise NotImplementedError

    def discard(self) -> None:
        """Give up its memory, once no step is running."""
        for output in self.outputs.values():
            if not isinstance(output, np.ndarray | FileView):
                output.close()

    def _compare(self, position: int, piece: Piece, found: int, findings: Findings) -> None:
        context = self.context
        on_checksum = context.options.on_checksum
        if on_checksum and len(self.slots) and on_checksum(self.key(position), piece, found):
            return
        if found != piece.checksum:
            error = reading.checksum_error(piece, found, context.index.damage_advice)
            findings.errors.setdefault(position, error)
