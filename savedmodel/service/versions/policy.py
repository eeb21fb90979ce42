"""Which version of a model to load or unload next. It is a pure function of what the last scan saw."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from savedmodel.service.settings import VersionPolicy


class Version(NamedTuple):
    number: int
    files: str  # a digest of its files' names, sizes and times


class Candidate(NamedTuple):
    version: Version
    is_unchanged: bool  # its files have stayed the same for a poll
    has_failed: bool  # with these very files
    needs: int | None = None  # a lower version that has to be loaded before this one can be judged


class Start(NamedTuple):
    version: Version
    is_for_comparison: bool = False  # it is loaded only so that a higher version can be judged


class Abandon(NamedTuple):
    """Give up the load that is running."""


class Unload(NamedTuple):
    number: int


Action = Start | Abandon | Unload


def chosen(policy: VersionPolicy, stored: Collection[int], live: Iterable[int]) -> list[int]:
    """The live versions that the policy wants, highest first. `stored` are those whose directory exists."""
    numbers = sorted((each for each in live if each in stored and policy.allows(each)), reverse=True)
    return numbers[: int(min(policy.count, len(numbers)))]


def is_wanted(policy: VersionPolicy, number: int, kept: list[int], labelled: Collection[int]) -> bool:
    """Whether a version has a label, or a place beside or instead of the `kept` ones that `chosen` gave."""
    return number in labelled or (policy.allows(number) and (len(kept) < policy.count or number >= kept[-1]))


def decide(
    policy: VersionPolicy,
    candidates: Collection[Candidate],
    live: Collection[Version],
    loading: Version | None,
    labelled: Collection[int] = (),
    *,
    is_scanned: bool = True,
) -> Action | None:
    """No action makes a request fail: a version leaves only once another answers, and no label names it.

    `is_scanned` is false while the candidates are those that a scan found for an earlier policy.
    """
    kept = chosen(policy, {each.version.number for each in candidates}, (each.number for each in live))
    wanted = [each for each in candidates if is_wanted(policy, each.version.number, kept, labelled)]
    upcoming = [each for each in wanted if each.version not in live and not each.has_failed]
    needed = {each.needs for each in upcoming}
    useful = wanted + [each for each in candidates if each.version.number in needed]
    if loading and all(each.version != loading for each in useful):
        return Abandon()
    # While a successor is on its way, unloading would send the default's requests to an older version.
    if kept and (len(kept) == policy.count or (is_scanned and not upcoming and not loading)):
        for number in sorted({each.number for each in live}.difference(kept, labelled)):
            return Unload(number)
    # A higher version does not interrupt a load, or a quick publisher could keep every one from finishing.
    if loading:
        return None
    ready = [each for each in upcoming if each.is_unchanged]
    best = max(ready, key=lambda each: (policy.allows(each.version.number), each.version), default=None)
    if best is None or best.needs is None:
        return best and Start(best.version)
    [lower] = [each for each in candidates if each.version.number == best.needs]
    return Start(lower.version, is_for_comparison=True) if lower.is_unchanged else None
