"""The saves that a directory's state file lists, in commit order, and where each of them is now.

A run may keep every step. So adding one to a `History` does no work in Python for the others, whose lines of
the state file are already encoded.
"""

import dataclasses
import itertools
import operator
import os
import time
from collections.abc import Collection, Iterable
from typing import NamedTuple, Self

from google.protobuf.text_encoding import CEscape

from formats import storage
from formats.codecs.bundle.names import INDEX_SUFFIX
from formats.codecs.delta.manifest import SUFFIX as DELTA_SUFFIX
from formats.discovery import state_file
from formats.discovery.state_file import STATE_FILE, STEP_NAME, DeltaStep
from formats.errors import CorruptCheckpointError
from formats.limits import MAX_DELTA_CHAIN
from formats.protos.schema import Message


class Record(NamedTuple):
    """One save in the state file."""

    prefix: str  # where it is now
    name: str
    number: int | None  # None if it is no step
    is_here: bool  # whether the prefix is in the directory itself; nothing else is ever deleted
    quoted_path: str  # as the state file will have it
    time_line: str
    base: str | None = None  # the prefix of the save that it is a delta over
    delta_line: str = ""  # which then stands for it in the state file


def make_record(
    directory: str,
    prefix: str,
    number: int | None,
    recorded: bytes,
    timestamp: float,
    base: str | None = None,
) -> Record:
    """`base` is a name in the directory."""
    name = storage.split(prefix)[1]
    return Record(
        prefix,
        name,
        number,
        is_here=prefix == storage.join(directory, name),
        quoted_path=f'"{CEscape(recorded, as_utf8=False)}"',
        time_line=f"all_model_checkpoint_timestamps: {timestamp!r}\n",
        base=base and storage.join(directory, base),
        delta_line=DeltaStep(name, base, timestamp).encode() if base else "",
    )


@dataclasses.dataclass
class History:
    preserved: float  # TensorFlow's manager leaves alone the saves from before this time
    records: dict[str, Record] = dataclasses.field(default_factory=dict)  # by prefix, the latest last
    steps: dict[int, Record] = dataclasses.field(default_factory=dict)  # those that have a number
    _steps_by_index: dict[str, Record] = dataclasses.field(default_factory=dict)  # by their index's file name

    def copy(self) -> Self:
        return type(self)(self.preserved, dict(self.records), dict(self.steps), dict(self._steps_by_index))

    def add(self, record: Record) -> None:
        """Make it the latest, in place of any save with its prefix or its number."""
        same_number = None if record.number is None else self.steps.get(record.number)
        self.remove(filter(None, {self.records.get(record.prefix), same_number}))
        self.records[record.prefix] = record
        if record.number is not None:
            self.steps[record.number] = self._steps_by_index[_index_key(record)] = record

    def remove(self, records: Iterable[Record]) -> None:
        for record in records:
            del self.records[record.prefix]
            if record.number is not None:
                del self.steps[record.number], self._steps_by_index[_index_key(record)]

    def mark_whole(self, delta: Record) -> None:
        """It keeps its place in the order."""
        assert delta.number is not None
        whole = delta._replace(base=None, delta_line="")
        del self._steps_by_index[_index_key(delta)]
        self.records[whole.prefix] = self.steps[delta.number] = self._steps_by_index[_index_key(whole)] = (
            whole
        )

    def bases_of(self, record: Record) -> list[Record]:
        """The saves that it needs, the nearest first."""
        chain = [record]
        while len(chain) <= MAX_DELTA_CHAIN and (base := self.records.get(chain[-1].base or "")):
            chain.append(base)
        return chain[1:]

    def delta_over(self, record: Record) -> Record | None:
        return next((each for each in self.steps.values() if each.base == record.prefix), None)

    def vanished_steps(self, file_names: Collection[str]) -> list[Record]:
        """The steps that someone has deleted, given the names in the directory."""
        unseen = (self._steps_by_index[key] for key in sorted(self._steps_by_index.keys() - file_names))
        return [each for each in unseen if "?" not in each.name and not save_exists(each.prefix)]

    def encode(self) -> bytes:
        """The state file's text. There must be a whole save."""
        whole = list(itertools.filterfalse(operator.attrgetter("base"), self.records.values()))
        paths = list(map(operator.attrgetter("quoted_path"), whole))
        times = "".join(map(operator.attrgetter("time_line"), whole))
        deltas = "".join(map(operator.attrgetter("delta_line"), self.records.values()))
        listed = "\nall_model_checkpoint_paths: ".join([f"model_checkpoint_path: {paths[-1]}", *paths])
        return f"{listed}\n{times}last_preserved_timestamp: {self.preserved!r}\n{deltas}".encode()


def _index_key(record: Record) -> str:
    return (record.name if record.is_here else record.prefix) + (
        DELTA_SUFFIX if record.base else INDEX_SUFFIX
    )


def step_number(name: str) -> int | None:
    return int(match[2]) if (match := STEP_NAME.fullmatch(name)) else None


def save_exists(prefix: str) -> bool:
    found = storage.stat(prefix + INDEX_SUFFIX) or storage.stat(prefix + DELTA_SUFFIX) or storage.stat(prefix)
    return found is not None and not found.is_directory


def parse_history(directory: str, data: bytes | None) -> History:
    """From the state file's bytes, which are None if there is no such file."""
    now = time.time()
    if data is None:
        return History(now - 1)
    state = state_file.parse_state(storage.join(directory, STATE_FILE), data)
    times = dict(zip(state.all_model_checkpoint_paths, state.all_model_checkpoint_timestamps, strict=False))
    names = set(storage.list_names(directory))
    latest_first: dict[str, Record] = {}
    numbers = set()
    for recorded in reversed(_commit_order(directory, state)):
        prefix = _find(directory, recorded)
        name = storage.split(prefix)[1]
        number = None if step_number(name) in numbers else step_number(name)
        numbers.add(number)
        # A bare name lets the directory be moved.
        is_beside = prefix == storage.join(directory, name) and name + INDEX_SUFFIX in names
        path = os.fsencode(name) if is_beside else recorded
        latest_first.setdefault(
            prefix, make_record(directory, prefix, number, path, times.get(recorded, now))
        )
    history = History(state.last_preserved_timestamp or now - 1)
    deltas = state_file.parse_deltas(storage.join(directory, STATE_FILE), data)
    for record in reversed(latest_first.values()):
        history.add(record)
        for name, base, timestamp in state_file.take_chain(deltas, record.name):
            prefix, number = storage.join(directory, name), step_number(name)
            history.add(make_record(directory, prefix, number, os.fsencode(name), timestamp, base))
    return history


def _commit_order(directory: str, state: Message) -> list[bytes]:
    """The recorded paths, the latest last.

    The first line repeats the end of the list. If they differ, one of them is damaged or was edited. The list
    is then right, unless the first line names a save that exists and that the list has lost.
    """
    listed, named = list(state.all_model_checkpoint_paths), state.model_checkpoint_path
    if not state_file.contradicts_itself(state):
        return [*listed, named]
    prefix = _find(directory, named)
    is_lost = prefix not in {_find(directory, each) for each in listed} and save_exists(prefix)
    order = [*listed, named] if is_lost else listed
    state_file.warn_of_contradiction(storage.join(directory, STATE_FILE), state, order[-1])
    return order


def _find(directory: str, recorded: bytes) -> str:
    """Where a recorded prefix is now. One that is nowhere counts as being beside the state file."""
    if b"\0" in recorded:
        raise CorruptCheckpointError(
            "the state file lists an invalid path.", path=storage.join(directory, STATE_FILE)
        )
    beside = storage.join(directory, state_file.base_name(recorded))
    places = dict.fromkeys(state_file.places(directory, recorded))
    if list(places) == [beside]:
        return beside
    found = next(filter(save_exists, places), beside)
    return beside if os.path.normpath(found) == os.path.normpath(beside) else found
