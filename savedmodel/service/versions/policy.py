"""Which version of a model to load next. It is a pure function of what the last scan saw."""

from collections.abc import Iterable
from typing import NamedTuple


class Version(NamedTuple):
    number: int
    files: str  # a digest of its files' names, sizes and times


class Candidate(NamedTuple):
    version: Version
    is_still: bool  # its files have not changed for a poll
    has_failed: bool  # with these very files


class Start(NamedTuple):
    version: Version


class Abandon(NamedTuple):
    """Give up the load that is running."""


def decide(
    candidates: Iterable[Candidate], live: Version | None, loading: Version | None, pin: int | None
) -> Start | Abandon | None:
    """Nothing here unloads: the live version leaves only when another is ready to take its place."""
    allowed = sorted((each for each in candidates if pin in (None, each.version.number)), reverse=True)
    # While the live version's directory is there, whatever state it is in, no lower one is wanted.
    if live and any(each.version.number == live.number for each in allowed):
        allowed = [each for each in allowed if each.version.number >= live.number]
    if loading:
        # A higher version does not interrupt it, or a quick publisher could keep every one from finishing.
        return None if any(each.version == loading for each in allowed) else Abandon()
    for version, is_still, has_failed in allowed:
        if version == live:
            return None
        if is_still and not has_failed:
            return Start(version)
    return None
