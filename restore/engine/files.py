"""What the scheduler needs to know of a plan's files: which it may read natively, and which must wait."""

from typing import Any, NamedTuple

import numpy as np

from formats.layout.digests import VouchedFile
from formats.layout.index import Column
from formats.storage import File
from formats.storage.downloads import HubFile
from formats.storage.local import Descriptor, natively
from restore.engine.plan import Plan
from restore.engine.units import Unit
from restore.runtime.combinators import when_all
from restore.runtime.future import Future
from restore.runtime.promise import Interest


class DelayedFile:
    """A base for files whose bytes cannot be read yet. Their units wait for `available`, on no worker."""

    available: Future[Any]


def is_delayed_file(file: File) -> bool:
    return isinstance(file, DelayedFile) or (isinstance(file, VouchedFile) and file.is_downloading)


def _available(file: File) -> Future[Any]:
    if isinstance(file, DelayedFile):
        return file.available
    assert isinstance(file, VouchedFile) and isinstance(file.raw, HubFile)
    download = file.raw
    # After a failed download it is "available" too: the first read meets the error.
    arrived: Future[None] = Future(
        lambda interest: download.start(
            is_awaited=interest == Interest.FIRST, then=lambda: arrived.set_result(None)
        )
    )
    return arrived


def availability(unit: Unit) -> Future[Any] | None:
    if not len(unit.slots):
        return None
    pieces = unit.context.index.pieces(unit.context.request.rows.item(unit.slots[0]))
    files = filter(is_delayed_file, dict.fromkeys(piece.file for piece in pieces))
    delayed = list(dict.fromkeys(map(_available, files)))
    return when_all(delayed) if len(delayed) > 1 else next(iter(delayed), None)


class NativeFiles(NamedTuple):
    """How native workers read each of a plan's files."""

    numbers: Column  # a descriptor, or -1 where Python must read
    chains: tuple[object, ...]  # the patches of a delta's tensor, or None
    held: list[Descriptor]  # what keeps them open


def open_natively(plan: Plan) -> NativeFiles:
    files, held = plan.context.files, set[Descriptor]()
    numbers, chains = np.full(len(files), -1, np.int64), list[object]([None] * len(files))
    for position in np.flatnonzero(np.bincount(plan.rows["file"])).tolist():
        if read := natively(files[position]):
            numbers[position], chains[position] = read.descriptors[0].number, read.patches
            held.update(read.descriptors)
    return NativeFiles(numbers, tuple(chains), list(held))
