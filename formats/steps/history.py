"""The saves that a directory's state file lists, in commit order, and where each of them is now.

A run may keep every step. So adding one to a `History` does no work in Python for the others, whose lines of
the state file are already encoded.
"""

import dataclasses
import itertools
import operator
import os
import time
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple, Self

from formats import storage
from formats.codecs.bundle.names import INDEX_SUFFIX
from formats.codecs.delta import manifest
from formats.codecs.delta.manifest import DELTA_SUFFIX
from formats.discovery import state_file
from formats.discovery.state_file import CheckedState, DeltaStep, Milestones, save_exists, step_number
from formats.limits import MAX_DELTA_CHAIN

RECOVERED = 0.0
"""The time of a step that was listed from its files. No manager deletes it, TensorFlow's included."""


class SaveRecord(NamedTuple):
    """One save in the state file."""

    prefix: str  # where it is now
    name: str
    number: int | None  # None if it is no step
    is_here: bool  # whether the prefix is in the directory itself; nothing else is ever deleted
    timestamp: float | None  # None if TensorFlow recorded none
    metrics: tuple[tuple[str, float], ...]
    base: str | None  # the prefix of the save that it is a delta over
    quoted_path: str  # this and the lines are as the state file will have them
    time_line: str
    metrics_line: str
    delta_line: str


def make_record(
    directory: str,
    prefix: str,
    number: int | None,
    timestamp: float | None,
    metrics: dict[str, float] | None,
    *,
    base: str | None = None,
    recorded: bytes | None = None,
) -> SaveRecord:
    """`base` is a name in the directory. `recorded` is its path in the state file, if not its bare name."""
    name, written = storage.split(prefix)[1], time.time() if timestamp is None else timestamp
    return SaveRecord(
        prefix,
        name,
        number,
        is_here=prefix == storage.join(directory, name),
        timestamp=timestamp,
        metrics=tuple((metrics or {}).items()),
        base=base and storage.join(directory, base),
        quoted_path=state_file.quote(recorded or os.fsencode(name)),
        time_line=state_file.time_line(written),
        metrics_line=state_file.metrics_note(name, metrics) if metrics else "",
        delta_line=state_file.note("delta", DeltaStep(name, base, written)) if base else "",
    )


@dataclasses.dataclass
class History:
    preserved: float  # TensorFlow's manager leaves alone the saves from before this time
    milestones: Milestones = dataclasses.field(default_factory=Milestones)
    records: dict[str, SaveRecord] = dataclasses.field(default_factory=dict)  # by prefix, the latest last
    steps: dict[int, SaveRecord] = dataclasses.field(default_factory=dict)  # those that have a number
    _steps_by_index: dict[str, SaveRecord] = dataclasses.field(
        default_factory=dict
    )  # by their index's file name

    def copy(self) -> Self:
        return type(self)(
            self.preserved, self.milestones, dict(self.records), dict(self.steps), dict(self._steps_by_index)
        )

    def add(self, record: SaveRecord) -> None:
        """Make it the latest, in place of any save with its prefix or its number."""
        same_number = None if record.number is None else self.steps.get(record.number)
        self.remove(filter(None, {self.records.get(record.prefix), same_number}))
        self.records[record.prefix] = record
        if record.number is not None:
            self.steps[record.number] = self._steps_by_index[_index_key(record)] = record

    def remove(self, records: Iterable[SaveRecord]) -> None:
        for record in records:
            del self.records[record.prefix]
            if record.number is not None:
                del self.steps[record.number], self._steps_by_index[_index_key(record)]

    def mark_whole(self, delta: SaveRecord) -> None:
        """It keeps its place in the order."""
        assert delta.number is not None
        whole = delta._replace(base=None, delta_line="")
        del self._steps_by_index[_index_key(delta)]
        self.records[whole.prefix] = self.steps[delta.number] = self._steps_by_index[_index_key(whole)] = (
            whole
        )

    def bases_of(self, record: SaveRecord) -> list[SaveRecord]:
        """The saves that it needs, the nearest first."""
        chain = [record]
        while len(chain) <= MAX_DELTA_CHAIN and (base := self.records.get(chain[-1].base or "")):
            chain.append(base)
        return chain[1:]

    def delta_over(self, record: SaveRecord) -> SaveRecord | None:
        return next((each for each in self.steps.values() if each.base == record.prefix), None)

    def vanished_steps(self, file_names: Collection[str]) -> list[SaveRecord]:
        """The steps that someone has deleted, given the names in the directory."""
        unseen = (self._steps_by_index[key] for key in sorted(self._steps_by_index.keys() - file_names))
        return [each for each in unseen if "?" not in each.name and not save_exists(each.prefix)]

    def encode(self, highest: int) -> bytes:
        """The state file's text. There must be a whole save. `highest` is the directory's highest step."""
        records = self.records.values()
        whole = list(itertools.filterfalse(operator.attrgetter("base"), records))
        notes = [
            state_file.note("milestones", self.milestones) if any(self.milestones) else "",
            *map(operator.attrgetter("metrics_line"), records),
            *map(operator.attrgetter("delta_line"), records),
        ]
        paths = list(map(operator.attrgetter("quoted_path"), whole))
        times = "".join(map(operator.attrgetter("time_line"), whole))
        return state_file.encode(paths, times, self.preserved, "".join(notes), highest)


def _index_key(record: SaveRecord) -> str:
    return (record.name if record.is_here else record.prefix) + (
        DELTA_SUFFIX if record.base else INDEX_SUFFIX
    )


def make_history(directory: str, state: CheckedState) -> History:
    now, message = time.time(), state.message
    listed = message.all_model_checkpoint_paths
    times = dict(zip(listed, message.all_model_checkpoint_timestamps, strict=False))
    names = set(storage.list_names(directory))
    latest_first: dict[str, SaveRecord] = {}
    numbers = set()
    for recorded in (message.model_checkpoint_path, *reversed(listed)):
        if (prefix := _find(directory, recorded)) in latest_first:
            continue
        name = storage.split(prefix)[1]
        number = None if step_number(name) in numbers else step_number(name)
        numbers.add(number)
        # A bare name lets the directory be moved.
        is_beside = prefix == storage.join(directory, name) and name + INDEX_SUFFIX in names
        timestamp, metrics = times.get(recorded), state.metrics.get(name)
        latest_first[prefix] = make_record(
            directory, prefix, number, timestamp, metrics, recorded=None if is_beside else recorded
        )
    history = History(message.last_preserved_timestamp or now - 1, state.milestones)
    for record in reversed(latest_first.values()):
        history.add(record)
        for name, base, timestamp in state.deltas.get(record.name, ()):
            prefix, metrics = storage.join(directory, name), state.metrics.get(name)
            history.add(make_record(directory, prefix, step_number(name), timestamp, metrics, base=base))
    return history


def recover_history(directory: str, names: Sequence[str], metrics: dict[str, dict[str, float]]) -> History:
    """The history of these steps by their files alone: the whole ones in this order, each with its chain."""
    file_names = set(storage.list_names(directory))
    whole = [name for name in names if name + INDEX_SUFFIX in file_names]
    deltas = [name for name in names if name + INDEX_SUFFIX not in file_names]
    paths = [storage.join(directory, name + DELTA_SUFFIX) for name in deltas]
    by_base = dict(zip(storage.overlapped(directory, manifest.peek_base, paths), deltas, strict=True))
    history = History(time.time() - 1)
    for first in whole:
        base: str | None = None
        name: str | None = first
        while name:
            prefix = storage.join(directory, name)
            history.add(
                make_record(directory, prefix, step_number(name), RECOVERED, metrics.get(name), base=base)
            )
            base, name = name, by_base.pop(name, None)
    return history


def _find(directory: str, recorded: bytes) -> str:
    """Where a recorded prefix is now. One that is nowhere counts as being beside the state file."""
    beside = storage.join(directory, state_file.base_name(recorded))
    places = dict.fromkeys(state_file.places(directory, recorded))
    if list(places) == [beside]:
        return beside
    found = next(filter(save_exists, places), beside)
    return beside if os.path.normpath(found) == os.path.normpath(beside) else found
