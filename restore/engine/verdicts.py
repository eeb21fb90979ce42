"""What a finished unit's tensors come to: results, failures, and a warning of overflows."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from formats.errors import CheckpointError, bulleted
from restore.engine.units import Unit
from restore.errors import CastError, detached
from restore.runtime.promise import Failure
from restore.runtime.threads import log

Overflows: TypeAlias = dict[str, int]


class Verdict(NamedTuple):
    outcomes: list[Any]  # a result or a `Failure` for each tensor
    overflows: Overflows  # by stored name
    non_finite: dict[str, tuple[int, int]]  # by result name


def judge(unit: Unit) -> Verdict:
    """On a worker, once the unit's reads have ended."""
    context, findings = unit.context, unit.findings()
    outcomes, errors, overflows = findings.results, findings.errors, {}
    for position, count in findings.overflows.items():
        if context.options.overflow == "error":
            dtype = context.request.recipe(unit.slots[position]).dtype
            errors.setdefault(
                position, CastError(f"{count:,} finite values overflow {dtype}. Use a wider dtype.")
            )
        elif position not in errors:
            overflows[unit.key(position)] = count
    if (convert := context.options.convert) and len(unit.slots):
        for position in set(range(len(outcomes))) - errors.keys():
            try:
                outcomes[position] = convert(outcomes[position])
            except CheckpointError as error:
                errors[position] = error
    for position, problem in errors.items():
        outcomes[position] = Failure(
            detached(problem, context.index.path, unit.key(position) if len(unit.slots) else None)
        )
    names = context.request.names
    non_finite = {names[unit.slots[position]]: counts for position, counts in findings.non_finite.items()}
    return Verdict(outcomes, overflows, non_finite)


def all_failed(unit: Unit, error: BaseException) -> Verdict:
    path = unit.context.index.path
    keys: Sequence[str | None] = unit.keys or (None,)
    return Verdict([Failure(detached(error, path, key)) for key in keys], {}, {})


def warn_of_overflows(path: str, counts: Overflows) -> None:
    """This runs the user's handlers, so never call it under `LOCK`."""
    if not counts:
        return
    lines = [f"{key!r}: {count:,} values" for key, count in counts.items()]
    message = f"finite values overflowed their new dtype while restoring {path!r}:{bulleted(lines)}"
    try:
        warnings.warn(message, RuntimeWarning, stacklevel=1)
    except Exception:  # a filter made it an error, and a worker has nobody to raise it to
        log.warning("%s", message)
