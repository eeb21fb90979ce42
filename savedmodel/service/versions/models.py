"""What the service knows about one model and its versions. There is no I/O here."""

import enum
import math
import secrets
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from formats.errors import CheckpointError, LimitError, StorageError
from restore.interface import Progress
from savedmodel.protocol.errors import ModelNotFoundError
from savedmodel.service.settings import ModelConfig, Settings
from savedmodel.service.versions import policy, succession
from savedmodel.service.versions.checks import VersionOutline
from savedmodel.service.versions.policy import Candidate, Version
from savedmodel.service.versions.scanning import Found, ModelScan
from savedmodel.service.versions.servable import Servable

_MOST_REMEMBERED = 64


class NoRoomError(LimitError):
    """A version does not fit now. It may, once another has been freed."""


class State(enum.StrEnum):
    """TensorFlow Serving's names."""

    START = "START"  # found, and waiting for its files to stop changing or for its turn
    LOADING = "LOADING"
    AVAILABLE = "AVAILABLE"
    UNLOADING = "UNLOADING"  # replaced, and still in use
    END = "END"  # unloaded, or failed


class Status(NamedTuple):
    version: int
    state: State
    progress: Progress | None = None
    error: CheckpointError | None = None
    verified_by: Sequence[str] = ()


@dataclass(eq=False)
class Load:
    """One attempt to serve a version. Its memory is freed when its last holder lets go."""

    model: str
    version: Version
    servable: Servable
    is_for_comparison: bool = False
    name: str = field(default_factory=lambda: secrets.token_hex(12))
    holders: int = 1  # the manager is one, while it loads or is live
    reserved: int = 0
    has_started: bool = False  # its futures exist
    is_abandoned: bool = False


@dataclass
class Sighting:
    """A version's files, as the scans have seen them since a certain time."""

    found: Found
    since: float
    is_unchanged: bool = False  # for a whole poll


class Refusal(NamedTuple):
    """Why a version failed by itself. It stands until the version's files change, or until `retry_at`."""

    version: Version
    error: CheckpointError
    retry_at: float = math.inf
    attempts: int = 1

    @property
    def is_circumstantial(self) -> bool:
        """Whether it says nothing about the version."""
        return isinstance(self.error, StorageError | NoRoomError)


class Model:
    def __init__(self, name: str, config: ModelConfig) -> None:
        self.name, self.config = name, config
        self.live: dict[int, Load] = {}
        self.default: Load | None = None
        """The live version that answers a request which names none."""
        self.labels: dict[str, int] = {}
        """Where each label points now. One that the config moves stays until its new version is live."""
        self.loading: Load | None = None
        self.sightings: dict[int, Sighting] = {}
        self.refusals: dict[int, Refusal] = {}
        self.examined: dict[Version, VersionOutline] = {}
        """The versions that have been loaded once, and passed the checks that need no predecessor."""
        self.objections: dict[int, succession.Objection] = {}
        self._needs: dict[int, int] = {}
        self.history: deque[tuple[str, int]] = deque(maxlen=_MOST_REMEMBERED)
        """Each change of the default: a unique name, which watchers go on from, and the version."""
        self.unloaded: deque[int] = deque(maxlen=_MOST_REMEMBERED)
        self.is_scanned = False
        """Whether a scan has looked for the versions of its present config."""
        self.scan_error: CheckpointError | None = None
        self.is_from_cache = False
        """Whether its sightings are of the cache's copies, since its bucket is down."""
        self._has_tried_copies = False

    def configure(self, config: ModelConfig) -> None:
        if config.directory != self.config.directory:
            self.sightings, self.refusals, self.objections, self.scan_error = {}, {}, {}, None
            self.is_from_cache = self._has_tried_copies = False
        self.config, self.is_scanned = config, False

    def usable_copies(self, copies: Sequence[Found]) -> Sequence[Found]:
        """All of them if the bucket cannot be listed. Otherwise those that it still holds, and only once.

        So a version that was withdrawn does not come back, and a bad copy cannot interrupt every slow load.
        """
        if self.scan_error:
            return copies
        stored = {each.found.version for each in self.sightings.values()}
        return [each for each in copies if each.version in stored and not self._has_tried_copies]

    def see_copies(self, copies: Iterable[Found]) -> None:
        self.sightings = {each.version.number: Sighting(each, 0, is_unchanged=True) for each in copies}
        self.refusals, self.objections = {}, {}
        self.is_from_cache = self._has_tried_copies = True

    def see(self, scan: ModelScan, started: float, ended: float, interval: float) -> None:
        """A version is unchanged once two scans that are `interval` apart have seen the same files."""
        if self.is_from_cache:
            # A bucket that lists may still refuse reads, so the copies of what it holds are loaded first.
            pending = {self.sightings[number].found.version for number in self.waiting}
            if pending and pending <= {each.version for each in scan.found.values()}:
                return
            self.sightings, self.refusals, self.objections, self.is_from_cache = {}, {}, {}, False
        before, self.sightings, self.is_scanned = self.sightings, {}, True
        for number, found in scan.found.items():
            sighting = before.get(number)
            if sighting and sighting.found.version == found.version:
                sighting.is_unchanged |= started - sighting.since >= interval
            else:
                sighting = Sighting(found, ended, is_unchanged=found.is_step)
            self.sightings[number] = sighting
        # A run may prune its steps faster than they load. The files are open, so the load can finish.
        number = self.loading.version.number if self.loading else -1
        if number in before and before[number].found.is_step and number < max(scan.numbers, default=0):
            self.sightings.setdefault(number, before[number])

        def is_stored(version: Version) -> bool:
            found = scan.found.get(version.number)
            return version.number in scan.numbers and (found is None or found.version == version)

        self.refusals = {number: each for number, each in self.refusals.items() if is_stored(each.version)}
        self.objections = {
            number: each for number, each in self.objections.items() if is_stored(each.version)
        }
        stored = sorted(filter(is_stored, self.examined))
        remembered = [each for each in stored if each.number in scan.found] + stored[-_MOST_REMEMBERED:]
        self.examined = {version: self.examined[version] for version in remembered}

    def judge(self, settings: Settings) -> list[succession.Objection]:
        """Compare the versions with their predecessors, as far as those are known. Returns new objections."""
        live = {load.version: load.servable.contents for load in self.live.values()}
        stored = [
            succession.StoredVersion(
                found.version,
                found.has_graph or found.problem is not None,
                live.get(found.version) or self.examined.get(found.version),
                found.version in live,
                self.objections.get(number),
            )
            for number, found in sorted((number, each.found) for number, each in self.sightings.items())
            if number not in self.refusals or self.refusals[number].is_circumstantial
        ]
        by_number = {version.number: contents for version, contents in live.items()}
        objections, self._needs = succession.judge(stored, by_number, settings)
        new = [each for number, each in objections.items() if number not in self.objections]
        for number, objection in self.objections.items():
            if number not in self.sightings or number in self._needs:  # it has not been judged again
                objections[number] = objection
        self.objections = objections
        return new

    def may_go_live(self, load: Load) -> bool:
        """For a load that has been examined and judged."""
        number = load.version.number
        if number in self.objections or number in self._needs or not self._is_wanted(number, self._chosen()):
            return False
        # One that was loaded for comparison must not answer for a moment in place of a higher one.
        is_step_forward = self.default is not None and self.default.version.number < number
        return not load.is_for_comparison or is_step_forward or max(self.waiting, default=0) <= number

    def next_action(self, now: float) -> policy.Action | None:
        refused = {number for number, refusal in self.refusals.items() if now < refusal.retry_at}
        candidates = []
        for number, each in self.sightings.items():
            needs = self._needs.get(number)
            has_failed = (
                number in refused or needs in refused or (needs is None and number in self.objections)
            )
            candidates.append(Candidate(each.found.version, each.is_unchanged, has_failed, needs))
        live = {each.version for each in self.live.values()}
        loading = self.loading.version if self.loading else None
        return policy.decide(
            self.config.policy, candidates, live, loading, self._labelled, is_scanned=self.is_scanned
        )

    def move_labels(self) -> None:
        before, self.labels = self.labels, dict(self.config.labels)
        for label, number in self.config.labels.items():
            if number not in self.live and before.get(label) in self.live:
                self.labels[label] = before[label]

    def choose_default(self) -> None:
        """The highest live version, unless that is live only for the sake of a label."""
        chosen, labelled = self._chosen(), self._labelled
        if not chosen and self.default in self.live.values():
            return
        numbers = [each for each in self.live if each in chosen or each not in labelled]
        if self.default and not numbers:  # the default was replaced under its own number
            numbers = [each for each in self.live if each == self.default.version.number]
        if numbers and (load := self.live[max(numbers)]) is not self.default:
            self.default = load
            self.history.append((secrets.token_hex(12), load.version.number))

    @property
    def _labelled(self) -> set[int]:
        return {*self.labels.values(), *self.config.labels.values()}

    def _chosen(self) -> list[int]:
        return policy.chosen(self.config.policy, self.sightings, self.live)

    def _is_wanted(self, number: int, chosen: list[int]) -> bool:
        return policy.is_wanted(self.config.policy, number, chosen, self._labelled)

    @property
    def errors(self) -> dict[int, CheckpointError]:
        """Why each version that was tried did not go live."""
        errors = {number: each.error for number, each in (self.objections | self.refusals).items()}
        for number, lower in self._needs.items():
            if refusal := self.refusals.get(lower):
                problem = f"it has to be compared with version {lower}, which failed: {refusal.error}"
                errors.setdefault(number, StorageError(problem))
        return errors

    @property
    def absences(self) -> dict[int, CheckpointError]:
        """The versions that the config names, and that the last scan did not find."""
        named = dict.fromkeys(self.config.labels.values(), "has a label")
        named |= dict.fromkeys(self.config.policy.only or (), "is pinned")
        return {
            number: ModelNotFoundError(f"version {number} {how}, but is not in {self.config.directory}.")
            for number, how in named.items()
            if self.is_scanned and number not in self.sightings
        }

    @property
    def waiting(self) -> list[int]:
        """The versions that are yet to be tried."""
        chosen, live = self._chosen(), {load.version for load in self.live.values()}
        untried = {number for number, each in self.sightings.items() if each.found.version not in live}
        return [number for number in untried - self.errors.keys() if self._is_wanted(number, chosen)]

    @property
    def is_full(self) -> bool:
        """Whether as many versions are live as its policy asks for, and also those that have labels."""
        allowed = list(filter(self.config.policy.allows, self.live))
        return len(allowed) >= self.config.policy.count and self._labelled <= self.live.keys()

    @property
    def is_settled(self) -> bool:
        """Whether nothing more will happen until its files change, or its storage recovers."""
        return self.loading is None and bool(self.scan_error or (self.is_scanned and not self.waiting))

    def statuses(self, in_memory: Iterable[Load]) -> list[Status]:
        """Highest first. Where a version has had several loads, the one that matters most speaks for it."""
        errors, named = self.errors, self._labelled.union(self.config.policy.only or ())
        found = {number: Status(number, State.END) for number in self.unloaded}
        found |= {number: Status(number, State.START) for number in named if not self.is_scanned}
        found |= {number: Status(number, State.END, error=each) for number, each in self.absences.items()}
        found |= {each.version.number: Status(each.version.number, State.UNLOADING) for each in in_memory}
        found |= {number: Status(number, State.START) for number in self.waiting}
        found |= {number: Status(number, State.END, error=error) for number, error in errors.items()}
        in_use = [(self.loading, State.LOADING), *((load, State.AVAILABLE) for load in self.live.values())]
        for load, state in in_use:
            if load:
                number, servable = load.version.number, load.servable
                progress = servable.tensors.progress if load.has_started else None
                error = errors.get(number) or servable.contents.why_nothing_runs()
                found[number] = Status(number, state, progress, error, servable.verified_by)
        return [found[number] for number in sorted(found, reverse=True)]
