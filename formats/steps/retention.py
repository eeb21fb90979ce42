"""Which steps a new save pushes out of a directory."""

import itertools
from collections.abc import Collection

from formats.steps.history import History, Record


def expired_steps(history: History, keep: int | None, file_names: Collection[str]) -> list[Record]:
    """The steps to drop from a history whose latest is the new save. One that has vanished takes no place."""
    new = next(reversed(history.steps.values()))
    vanished = dict.fromkeys(each for each in history.vanished_steps(file_names) if each != new)
    surplus = 0 if keep is None else len(history.steps) - len(vanished) - keep
    present = (each for each in history.steps.values() if each not in vanished)
    return [*vanished, *itertools.islice(present, max(0, surplus))]
