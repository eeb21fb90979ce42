"""What the service knows about one model and its versions. There is no I/O here."""

import enum
import math
import secrets
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from formats.errors import CheckpointError
from restore.interface import Progress
from savedmodel.protocol.errors import ModelNotFoundError
from savedmodel.service.versions.policy import Candidate, Version
from savedmodel.service.versions.scanning import Found, Known, ModelScan
from savedmodel.service.versions.servable import Servable

_MOST_REMEMBERED = 64


class State(enum.StrEnum):
    """TensorFlow Serving's names."""

    START = "START"  # found, and waiting for its files to hold still or for its turn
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
    found: Found
    since: float
    is_still: bool = False


class Refusal(NamedTuple):
    version: Version
    error: CheckpointError
    retry_at: float = math.inf  # for a cause that may pass while the files stay as they are


class Model:
    def __init__(self, name: str, pin: int | None) -> None:
        self.name, self.pin = name, pin
        self.live: Load | None = None
        self.loading: Load | None = None
        self.sightings: dict[int, Sighting] = {}
        self.refusals: dict[int, Refusal] = {}
        self.history: deque[tuple[str, int]] = deque(maxlen=_MOST_REMEMBERED)
        """The name and version of each load that went live."""
        self.absent_since: float | None = None

    @property
    def known(self) -> Known:
        failed = {refusal.version for refusal in self.refusals.values()}
        return Known(self.live.version.number if self.live else None, failed, self.pin)

    def see(self, scan: ModelScan, started: float, ended: float, patience: float) -> None:
        """A version is still once two scans that are `patience` apart have seen the same files."""
        before, self.sightings = self.sightings, {}
        for number, found in scan.found.items():
            sighting = before.get(number)
            if sighting and sighting.found.version == found.version:
                sighting.is_still |= started - sighting.since >= patience
            else:
                sighting = Sighting(found, ended)
            self.sightings[number] = sighting
        self.refusals = {
            number: refusal
            for number, refusal in self.refusals.items()
            if number in scan.numbers
            and (number not in scan.found or scan.found[number].version == refusal.version)
        }

    def candidates(self, now: float) -> list[Candidate]:
        failed = {refusal.version for refusal in self.refusals.values() if now < refusal.retry_at}
        return [
            Candidate(each.found.version, each.is_still, each.found.version in failed)
            for each in self.sightings.values()
        ]

    def is_waiting(self, number: int) -> bool:
        """Whether this version is yet to be tried."""
        live = self.live.version.number if self.live else -1
        is_wanted = number > live or live not in self.sightings
        return is_wanted and number in self.sightings and number not in self.refusals

    @property
    def is_settled(self) -> bool:
        return self.loading is None and not any(map(self.is_waiting, self.sightings))

    def statuses(self, in_memory: list[Load]) -> list[Status]:
        """Highest first. Where a version has had several loads, the one that matters most speaks for it."""
        found = {number: Status(number, State.END) for _, number in self.history}
        found |= {each.version.number: Status(each.version.number, State.UNLOADING) for each in in_memory}
        found |= {number: Status(number, State.START) for number in filter(self.is_waiting, self.sightings)}
        if self.pin is not None and self.pin not in self.sightings and not self.live:
            error = ModelNotFoundError(f"version {self.pin} is pinned, but is not in the root.")
            found[self.pin] = Status(self.pin, State.END, error=error)
        found |= {
            number: Status(number, State.END, error=each.error) for number, each in self.refusals.items()
        }
        for load, state in ((self.loading, State.LOADING), (self.live, State.AVAILABLE)):
            if load:
                number = load.version.number
                refusal = self.refusals.get(number)
                progress = load.servable.tensors.progress if load.has_started else None
                found[number] = Status(number, state, progress, refusal.error if refusal else None)
        return [found[number] for number in sorted(found, reverse=True)]
