"""What the scheduler needs to know of a plan's files: which it may read natively, and which must wait."""

import contextlib
from typing import Any

import numpy as np

from formats.errors import CheckpointError
from formats.layout.index import Column
from formats.storage import File
from formats.storage.local import Descriptor, LocalFile
from restore.engine.plan import Plan
from restore.engine.units import Unit
from restore.runtime.future import Future

_PLAIN_READ = LocalFile.read_into


class DelayedFile:
    """A base for files whose bytes cannot be read yet. Their units wait for `available`, on no worker."""

    available: Future[Any]


def availability(unit: Unit) -> Future[Any] | None:
    if not len(unit.slots):
        return None
    pieces = unit.context.index.pieces(unit.context.request.rows.item(unit.slots[0]))
    return next((piece.file.available for piece in pieces if isinstance(piece.file, DelayedFile)), None)


def open_descriptors(plan: Plan) -> tuple[Column, list[Descriptor]]:
    """A descriptor for each of the plan's files, or -1 where Python must read; and what keeps them open."""
    files = plan.context.files
    numbers, held = np.full(len(files), -1, np.int64), list[Descriptor]()
    for position in np.flatnonzero(np.bincount(plan.rows["file"])).tolist():
        with contextlib.suppress(OSError, CheckpointError):  # the Python runner words that error
            if descriptor := _descriptor(files[position]):
                held.append(descriptor)
                numbers[position] = descriptor.number
    return numbers, held


def _descriptor(file: File) -> Descriptor | None:
    """None for a file that reads in a way of its own, or that the process has no room to keep open."""
    if isinstance(file, LocalFile) and type(file).read_into is _PLAIN_READ and file.stays_open:
        return file.descriptor()
    return None
