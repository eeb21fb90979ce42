"""Which steps a new save pushes out of a directory."""

import itertools
from collections.abc import Collection

from formats.steps.history import History, Record


def expired_steps(history: History, keep: int | None, file_names: Collection[str]) -> list[Record]:
    """The steps to drop from a history whose latest is the new save.

    One that has vanished takes no place. A base stays for as long as a delta over it does.
    """
    new = next(reversed(history.steps.values()))
    vanished = dict.fromkeys(each for each in history.vanished_steps(file_names) if each != new)
    surplus = 0 if keep is None else len(history.steps) - len(vanished) - keep
    present = (each for each in history.steps.values() if each not in vanished)
    expired = dict.fromkeys([*vanished, *itertools.islice(present, max(0, surplus))])
    for step in history.steps.values() if expired else ():
        if step.base and step not in expired and history.records.get(step.base) in expired:
            for base in history.bases_of(step):
                expired.pop(base, None)
    return list(expired)
