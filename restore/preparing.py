"""From a path and a request to a job that is ready to start."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

import formats
from formats.checkpoint import Checkpoint
from formats.errors import LimitError, size_text
from formats.layout.index import Column, Index
from formats.storage import PathLike
from restore.engine import headroom
from restore.engine.job import Job, Unit, pace_of, split_bytes_for
from restore.futures import Spec
from restore.grouping import group_slots
from restore.memory import Arena
from restore.options import Options
from restore.request import Item, Request, from_items
from restore.tensors import Columns, Tensors
from restore.work import Context, NeighboursWork, TensorWork

Source: TypeAlias = PathLike | Checkpoint
"""A path, or an open checkpoint, which stays open for its owner to close."""


class Prepared(NamedTuple):
    job: Job
    tensors: Tensors

    def start(self) -> Tensors:
        self.job.start()
        return self.tensors


def prepare(source: Source, make_request: Callable[[Index], Request], options: Options) -> Prepared:
    """Read the index and check the request. This blocks; starting does not."""
    with contextlib.ExitStack() as on_failure:
        checkpoint = (
            source if isinstance(source, Checkpoint) else on_failure.enter_context(formats.open(source))
        )
        request = make_request(checkpoint.index)
        groups, units = make_units(checkpoint, request, options)
        job = Job(checkpoint, units, options, owns_checkpoint=checkpoint is not source)
        job.fills_targets = bool(request.targets)
        specs = [recipe.spec for recipe in request.recipes]
        on_failure.pop_all()
    return Prepared(job, tensors_of(job, request.names, specs, groups, units))


def prepare_items(source: Source, items: Sequence[Item], options: Options) -> Prepared:
    return prepare(source, lambda index: from_items(index, items), options)


def tensors_of(
    job: Job, names: list[str], specs: list[Spec], groups: list[Column], units: list[Unit]
) -> Tensors:
    promises, positions = np.empty(len(names), object), np.empty(len(names), np.int64)
    for slots, unit in zip(groups, units, strict=True):
        promises[slots], positions[slots] = job.promise_of(unit), np.arange(len(slots))
    return Tensors(Columns(names, specs, promises.tolist(), positions.tolist()), job.cancel)


def make_units(checkpoint: Checkpoint, request: Request, options: Options) -> tuple[list[Column], list[Unit]]:
    index, recipes, targets = checkpoint.index, request.recipes, request.targets
    # Floats, because a damaged index may claim more than 64 bits can count.
    sizes = np.array([recipe.result_bytes for recipe in recipes], np.float64)
    needed = int(np.delete(sizes, [*targets, *request.lazy]).sum())
    check_memory(needed, options.memory_limit, checkpoint.path)
    may_share = np.array([recipe.box is None and not recipe.dequantize for recipe in recipes], bool)
    may_share[list(request.lazy)] = False
    split_bytes = split_bytes_for(checkpoint, options)
    result_bytes = np.minimum(sizes, 2.0**60).astype(np.int64)
    groups = group_slots(index, request.rows, result_bytes, may_share, pace_of(checkpoint), split_bytes)
    context = Context(index, Arena(needed), options.verify, options.writable, split_bytes)
    units = []
    for group in groups:
        slots, rows = group.tolist(), request.rows[group]
        keys = [index.names[row] for row in rows.tolist()]
        if len(slots) == 1:
            [slot] = slots
            begin = functools.partial(TensorWork, context, rows.item(), recipes[slot], targets.get(slot))
            units.append(Unit(keys, begin, lazy=slot in request.lazy))
        else:
            own = (
                {place: targets[slot] for place, slot in enumerate(slots) if slot in targets}
                if targets
                else {}
            )
            shared = functools.partial(NeighboursWork, context, rows, [recipes[slot] for slot in slots], own)
            units.append(Unit(keys, shared))
    return groups, units


def check_memory(needed: int, limit: int | None, path: str) -> None:
    allowed = headroom.available_bytes() if limit is None else limit
    if needed > allowed:
        bound = "the memory that is free" if limit is None else "memory_limit"
        raise LimitError(
            f"the tensors need {needed:,} bytes ({size_text(needed)}), but {bound} is {allowed:,} bytes "
            f"({size_text(allowed)}). Restore fewer tensors, slices, or a narrower dtype.",
            path=path,
        )
