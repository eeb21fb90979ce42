"""What the service knows about one model and its versions. There is no I/O here."""

import enum
import math
import secrets
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from formats.errors import CheckpointError
from restore.interface import Progress
from savedmodel.protocol.errors import ModelNotFoundError
from savedmodel.service.settings import ModelConfig
from savedmodel.service.versions import policy
from savedmodel.service.versions.policy import Candidate, Version
from savedmodel.service.versions.scanning import Found, Known, ModelScan
from savedmodel.service.versions.servable import Servable

_MOST_REMEMBERED = 64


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


@dataclass(eq=False)
class Load:
    """One attempt to serve a version. Its memory is freed when its last holder lets go."""

    model: str
    version: Version
    servable: Servable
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
    """Why a version did not go live. It stands until the version's files change, or until `retry_at`."""

    version: Version
    error: CheckpointError
    retry_at: float = math.inf
    attempts: int = 1


class Model:
    def __init__(self, name: str, config: ModelConfig) -> None:
        self.name, self.config = name, config
        self.live: dict[int, Load] = {}
        self.default: Load | None = None
        """The live version that answers a request which names none."""
        self.loading: Load | None = None
        self.sightings: dict[int, Sighting] = {}
        self.refusals: dict[int, Refusal] = {}
        self.history: deque[tuple[str, int]] = deque(maxlen=_MOST_REMEMBERED)
        """Each change of the default: a unique name, which watchers go on from, and the version."""
        self.unloaded: deque[int] = deque(maxlen=_MOST_REMEMBERED)
        self.is_scanned = False
        """Whether a scan has looked for the versions of its present directory and policy."""
        self.absent_since: float | None = None

    @property
    def known(self) -> Known:
        failed = {refusal.version for refusal in self.refusals.values()}
        return Known(self.config.policy, set(self.live), failed)

    def configure(self, config: ModelConfig) -> None:
        if config.directory != self.config.directory:
            self.sightings, self.refusals = {}, {}
        self.is_scanned &= config.has_same_versions(self.config)
        self.config = config

    def see(self, scan: ModelScan, started: float, ended: float, interval: float) -> None:
        """A version is unchanged once two scans that are `interval` apart have seen the same files."""
        before, self.sightings, self.is_scanned = self.sightings, {}, True
        for number, found in scan.found.items():
            sighting = before.get(number)
            if sighting and sighting.found.version == found.version:
                sighting.is_unchanged |= started - sighting.since >= interval
            else:
                sighting = Sighting(found, ended)
            self.sightings[number] = sighting
        self.refusals = {
            number: refusal
            for number, refusal in self.refusals.items()
            if number in scan.numbers
            and (number not in scan.found or scan.found[number].version == refusal.version)
        }

    def next_action(self, now: float) -> policy.Action | None:
        failed = {refusal.version for refusal in self.refusals.values() if now < refusal.retry_at}
        candidates = [
            Candidate(each.found.version, each.is_unchanged, each.found.version in failed)
            for each in self.sightings.values()
        ]
        live = {each.version for each in self.live.values()}
        loading = self.loading.version if self.loading else None
        labelled = self.config.labels.values()
        return policy.decide(
            self.config.policy, candidates, live, loading, labelled, is_scanned=self.is_scanned
        )

    def choose_default(self) -> None:
        """The highest live version, unless that is live only for the sake of a label."""
        chosen, labelled = self._chosen(), self.config.labels.values()
        if not chosen and self.default in self.live.values():
            return
        numbers = [each for each in self.live if not chosen or each in chosen or each not in labelled]
        if numbers and (load := self.live[max(numbers)]) is not self.default:
            self.default = load
            self.history.append((secrets.token_hex(12), load.version.number))

    def _chosen(self) -> list[int]:
        return policy.chosen(self.config.policy, self.sightings, self.live)

    @property
    def waiting(self) -> list[int]:
        """The versions that are yet to be tried."""
        chosen, untried = self._chosen(), self.sightings.keys() - self.refusals.keys() - self.live.keys()
        return [number for number in untried if policy.is_wanted(self.config.policy, number, chosen)]

    @property
    def is_full(self) -> bool:
        """Whether as many versions are live as its policy asks for."""
        return len(self.live) >= self.config.policy.count

    @property
    def is_settled(self) -> bool:
        return self.loading is None and not self.waiting

    def statuses(self, in_memory: Iterable[Load]) -> list[Status]:
        """Highest first. Where a version has had several loads, the one that matters most speaks for it."""
        found = {number: Status(number, State.END) for number in self.unloaded}
        for number in (self.config.policy.only or frozenset()).difference(self.sightings):
            error = ModelNotFoundError(f"version {number} is pinned, but is not in {self.config.directory}.")
            found[number] = (
                Status(number, State.END, error=error) if self.is_scanned else Status(number, State.START)
            )
        found |= {each.version.number: Status(each.version.number, State.UNLOADING) for each in in_memory}
        found |= {number: Status(number, State.START) for number in self.waiting}
        found |= {
            number: Status(number, State.END, error=each.error) for number, each in self.refusals.items()
        }
        if self.loading:
            found[self.loading.version.number] = self._status(self.loading, State.LOADING)
        found |= {number: self._status(load, State.AVAILABLE) for number, load in self.live.items()}
        return [found[number] for number in sorted(found, reverse=True)]

    def _status(self, load: Load, state: State) -> Status:
        refusal = self.refusals.get(load.version.number)
        progress = load.servable.tensors.progress if load.has_started else None
        error = refusal.error if refusal else load.servable.contents.why_nothing_runs()
        return Status(load.version.number, state, progress, error)
