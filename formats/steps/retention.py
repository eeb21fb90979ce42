"""Which steps a new save pushes out of a directory."""

import itertools
import math
import operator
from collections.abc import Collection, Iterable

from formats.codecs.delta.manifest import DELTA_SUFFIX
from formats.discovery.dependents import find_dependents
from formats.discovery.state_file import Milestones
from formats.steps.history import RECOVERED, History, SaveRecord


def check_milestones(keep_every: int | None, keep_best: tuple[str, str] | None) -> Milestones:
    every = None if keep_every is None else operator.index(keep_every)
    if every is not None and every < 1:
        raise ValueError(f"keep_every must be at least 1, not {keep_every}")
    match keep_best:
        case None:
            return Milestones(every)
        case [str(metric), "min" | "max" as mode] if metric:
            return Milestones(every, metric, mode)
    raise ValueError(f'keep_best must be (metric, "min") or (metric, "max"), not {keep_best!r}')


def overlay(recorded: Milestones, given: Milestones) -> Milestones:
    """A run keeps its milestones until it is given others, so a writer that omits them deletes none."""
    return Milestones._make(new or old for old, new in zip(recorded, given, strict=True))


def best_step(steps: Iterable[SaveRecord], milestones: Milestones) -> SaveRecord | None:
    """The earliest of those with the best value. A step without the metric, or with NaN, is never best."""
    if milestones.metric is None:
        return None
    values = {step: dict(step.metrics).get(milestones.metric, math.nan) for step in steps}
    choose = min if milestones.mode == "min" else max
    return choose(
        (step for step in values if not math.isnan(values[step])), key=values.__getitem__, default=None
    )


def expired_steps(
    history: History, keep: int | None, file_names: Collection[str], own_deltas: Iterable[str]
) -> list[SaveRecord]:
    """The steps to drop from a history whose latest is the new save.

    One that has vanished takes no place. A base stays for as long as a delta over it does, whether that is a
    step, as `own_deltas` are, or another file nearby.
    """
    new = next(reversed(history.steps.values()))
    vanished = dict.fromkeys(each for each in history.vanished_steps(file_names) if each != new)
    expired = vanished.copy()
    if keep is not None:
        present = list(itertools.filterfalse(vanished.__contains__, history.steps.values()))
        best, every = best_step(present, history.milestones), history.milestones.every
        old = [
            step
            for step in present[:-keep]
            if step != best
            and step.timestamp != RECOVERED
            and not (every and (step.number or 0) % every == 0)
        ]
        expired |= dict.fromkeys(old)
        _spare_bases(history, expired)
        deleted = {
            each.prefix + suffix: each
            for each in expired
            if each.is_here and each not in vanished
            for suffix in (("", DELTA_SUFFIX) if each.base else ("",))
        }
        for needed in find_dependents(list(deleted), ignoring=own_deltas).values():
            expired.pop(deleted[needed], None)
    _spare_bases(history, expired)
    return list(expired)


def _spare_bases(history: History, expired: dict[SaveRecord, None]) -> None:
    for step in history.steps.values() if expired else ():
        if step.base and step not in expired and history.records.get(step.base) in expired:
            for base in history.bases_of(step):
                expired.pop(base, None)
