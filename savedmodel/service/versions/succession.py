"""Whether each stored version of a model may follow the one before it. There is no I/O here.

A version is compared with its predecessor: the highest accepted version below it. So the files alone decide,
and a server that starts now agrees with one that has seen every version arrive. Most versions would pass
against any predecessor, and for those no other version has to be loaded.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from formats.errors import CheckpointError
from restore.errors import detached
from savedmodel.service.settings import Settings
from savedmodel.service.versions import checks
from savedmodel.service.versions.checks import VersionOutline
from savedmodel.service.versions.policy import Version


class Objection(NamedTuple):
    """Why a version that is sound in itself may not follow its predecessor."""

    version: Version
    error: CheckpointError
    predecessor: VersionOutline


class StoredVersion(NamedTuple):
    version: Version
    has_graph: bool
    contents: VersionOutline | None  # None until it has been loaded once
    is_live: bool
    objection: Objection | None  # from the last judgement


class Judgement(NamedTuple):
    """By number. A version that has `contents` and is in neither of these is accepted."""

    objections: dict[int, Objection]
    needs: dict[int, int]  # the lower version that has to be loaded before this one can be judged


def judge(
    stored: Iterable[StoredVersion], live: Mapping[int, VersionOutline], settings: Settings
) -> Judgement:
    """`stored` is in ascending order, without the versions that failed by themselves."""
    objections, needs = Judgement({}, {})
    accepted: VersionOutline | None = None
    unknown: list[int] = []  # above `accepted`, the versions that are yet to be loaded
    has_unknown_graph = False
    for version, has_graph, contents, is_live, earlier in stored:
        number = version.number
        predecessor = accepted or _stand_in(live, number)
        if is_live:
            accepted, unknown, has_unknown_graph = contents, [], False
        elif unknown and not predecessor and checks.needs_sameness(settings):
            needs[number] = unknown[0]  # all accepted versions are like the first
        elif contents is None:
            unknown.append(number)
            has_unknown_graph |= has_graph
        elif unknown and checks.depends_on_predecessor(contents, settings, may_run=has_unknown_graph):
            needs[number] = unknown[-1]
            has_unknown_graph |= has_graph
        elif objection := _object(version, contents, [live.get(number), predecessor], earlier, settings):
            objections[number] = objection
        else:
            accepted, unknown, has_unknown_graph = contents, [], False
    return Judgement(objections, needs)


def _stand_in(live: Mapping[int, VersionOutline], number: int) -> VersionOutline | None:
    """A live version is the predecessor if all the stored ones have been deleted."""
    return live.get(max((each for each in live if each <= number), default=-1))


def _object(
    version: Version,
    contents: VersionOutline,
    predecessors: list[VersionOutline | None],
    earlier: Objection | None,
    settings: Settings,
) -> Objection | None:
    """An earlier objection is lifted only by a predecessor that the version passes against."""
    known = list(filter(None, predecessors))
    if earlier and (not known or any(earlier.predecessor is each for each in known)):
        return earlier
    for predecessor in known:
        try:
            checks.check_succession(contents, predecessor, settings)
        except CheckpointError as error:
            return Objection(version, detached(error), predecessor)
    return None
