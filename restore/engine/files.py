"""What the scheduler needs to know of a plan's files: which it may read natively, and which must wait."""

import contextlib
from typing import Any, NamedTuple

import numpy as np

from formats.codecs.delta.patches import PatchedFile
from formats.errors import CheckpointError
from formats.layout.index import Column
from formats.storage import File
from formats.storage.local import Descriptor, LocalFile
from restore.engine.plan import Plan
from restore.engine.units import Unit
from restore.runtime.combinators import when_all
from restore.runtime.future import Future

_PLAIN_READ = LocalFile.read_into


class DelayedFile:
    """A base for files whose bytes cannot be read yet. Their units wait for `available`, on no worker."""

    available: Future[Any]


def availability(unit: Unit) -> Future[Any] | None:
    if not len(unit.slots):
        return None
    pieces = unit.context.index.pieces(unit.context.request.rows.item(unit.slots[0]))
    delayed = list({piece.file.available: None for piece in pieces if isinstance(piece.file, DelayedFile)})
    return when_all(delayed) if len(delayed) > 1 else next(iter(delayed), None)


class NativeFiles(NamedTuple):
    """How native workers read each of a plan's files."""

    numbers: Column  # a descriptor, or -1 where Python must read
    chains: tuple[object, ...]  # the patches of a delta's tensor, or None
    held: list[Descriptor]  # what keeps them open


def open_natively(plan: Plan) -> NativeFiles:
    files, opened = plan.context.files, dict[File, Descriptor | None]()

    def number_of(file: File) -> int:
        if file not in opened:
            opened[file] = _descriptor(file)
        return descriptor.number if (descriptor := opened[file]) else -1

    numbers, chains = np.full(len(files), -1, np.int64), list[object]([None] * len(files))
    for position in np.flatnonzero(np.bincount(plan.rows["file"])).tolist():
        if not isinstance(file := files[position], PatchedFile):
            numbers[position] = number_of(file)
        elif min(parts := list(map(number_of, file.parts))) >= 0 and (chain := file.link(parts)):
            numbers[position], chains[position] = parts[0], chain
    return NativeFiles(numbers, tuple(chains), list(filter(None, opened.values())))


def _descriptor(file: File) -> Descriptor | None:
    """None for a file that reads in a way of its own, or that the process has no room to keep open."""
    with contextlib.suppress(OSError, CheckpointError):  # the Python runner words that error
        if isinstance(file, LocalFile) and type(file).read_into is _PLAIN_READ and file.stays_open:
            return file.descriptor()
    return None
