"""A directory of numbered saves, in the order in which its `checkpoint` state file lists them.

A step is committed when the state file names it.
"""

import contextlib
import operator
import os
import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple, SupportsIndex

from formats import opening, storage
from formats.codecs.bundle.names import INDEX_SUFFIX
from formats.discovery import state_file
from formats.discovery.state_file import STEP_NAME
from formats.dtypes import Array
from formats.errors import (
    CheckpointError,
    CheckpointExistsError,
    CheckpointNotFoundError,
    CorruptCheckpointError,
)
from formats.layout.index import TensorInfo
from formats.protos.bundle import CheckpointState
from formats.steps.journal import Journal
from formats.storage import PathLike, Stage
from formats.writing import write_stream

DAMAGE = (CorruptCheckpointError, CheckpointNotFoundError)
"""What reading an incomplete or damaged step raises. Any other error says nothing about the step."""

_USUAL_STEM = "ckpt"


class Step(NamedTuple):
    number: int
    prefix: str


class _Record(NamedTuple):
    """One line of the state file."""

    recorded: bytes
    timestamp: float
    prefix: str  # where it is now
    number: int | None  # None if it is no step
    is_here: bool  # a bundle in the directory itself; nothing else is ever deleted

    @property
    def name(self) -> str:
        return storage.split(self.prefix)[1]


def check_step(step: SupportsIndex) -> int:
    number = operator.index(step)
    if not 0 <= number < 1 << 63:
        raise ValueError(f"a step must be from 0 to 2**63 - 1, not {number}")
    return number


class StepDirectory:
    """Keeps no state of its own, so any number of these, in any processes, may share a directory."""

    def __init__(self, path: PathLike, *, keep: int | None = None) -> None:
        if keep is not None and operator.index(keep) < 1:
            raise ValueError(f"keep must be at least 1, or None to keep every step, not {keep}")
        self.path, self.keep = storage.normalize(path), keep
        self._state_path = storage.join(self.path, state_file.STATE_FILE)
        self._journal = Journal(self.path, lambda: {each.prefix for each in self._read_state()[0]})

    def steps(self) -> list[Step]:
        """In commit order. If the state file is lost, those that the files' names show, by number."""
        records, _ = self._read_state()
        if not records:
            return self._unlisted_steps()
        return [Step(each.number, each.prefix) for each in records if each.number is not None]

    def other_saves(self) -> list[str]:
        """What the state file lists that is no step."""
        return [each.prefix for each in self._read_state()[0] if each.number is None]

    def is_one_checkpoint(self) -> bool:
        """Whether the path is a file or a bundle's prefix, and so cannot hold steps."""
        return _exists(self.path) and not storage.list_directory(self.path)

    def find(self, step: SupportsIndex) -> Step:
        """This also finds one that TensorFlow's manager set aside, and so no longer lists."""
        number, steps = check_step(step), self.steps()
        found = [each for each in steps if each.number == number]
        if found := found or [each for each in self._unlisted_steps(steps) if each.number == number]:
            return found[0]
        known = ", ".join(str(each.number) for each in steps[-20:]) or "none"
        raise CheckpointNotFoundError(f"there is no step {number}. Its steps: {known}.", path=self.path)

    def save(
        self,
        step: SupportsIndex,
        infos: Sequence[TensorInfo],
        arrays: Iterable[Array],
        *,
        overwrite: bool = False,
        max_shard_bytes: int | None = None,
    ) -> str:
        """Make this the latest step, and only then remove the oldest. Returns its prefix."""
        number = check_step(step)
        with storage.stage(self._state_path) as stage:  # whose lock is the whole directory's
            stuck = self._journal.clear_up(self._journal.read())
            records, preserved = self._read_state()
            new = self._new_record(number, records)
            replaces = self._check_existing(number, new.prefix, records, overwrite)
            kept, removed = self._retain(records, new)
            is_foreign = replaces and all(each.prefix != new.prefix for each in records)
            noted = [*stuck, *removed, *([] if is_foreign else [new.name])]
            self._journal.write(noted, is_first=not records)
            try:
                write_stream(
                    new.prefix,
                    infos,
                    arrays,
                    format="bundle",
                    overwrite=replaces,
                    max_shard_bytes=max_shard_bytes,
                )
            except Exception:
                with contextlib.suppress(CheckpointError):
                    self._journal.clear_up(noted)
                raise
            _write_state(stage, kept, preserved)
            self._journal.clear_up([name for name in noted if name != new.name], were_staged=False)
        return new.prefix

    def _read_state(self) -> tuple[list[_Record], float]:
        """The records, and the time before which TensorFlow's manager leaves saves alone."""
        now = time.time()
        if storage.stat(self._state_path) is None:
            return [], now - 1
        message = state_file.read_state(self._state_path)
        times = dict(
            zip(message.all_model_checkpoint_paths, message.all_model_checkpoint_timestamps, strict=False)
        )
        names = {entry.name for entry in storage.list_directory(self.path) if not entry.is_directory}
        records: dict[str, _Record] = {}
        numbers = set()
        for recorded in reversed([*message.all_model_checkpoint_paths, message.model_checkpoint_path]):
            prefix = self._locate(recorded)
            name = storage.split(prefix)[1]
            match = STEP_NAME.fullmatch(name)
            number = int(match[2]) if match and int(match[2]) not in numbers else None
            numbers.add(number)
            is_here = prefix == storage.join(self.path, name) and name + INDEX_SUFFIX in names
            records.setdefault(prefix, _Record(recorded, times.get(recorded, now), prefix, number, is_here))
        return list(reversed(records.values())), message.last_preserved_timestamp or now - 1

    def _locate(self, recorded: bytes) -> str:
        if b"\0" in recorded:
            raise CorruptCheckpointError("the state file lists an invalid path.", path=self._state_path)
        beside = storage.join(self.path, os.fsdecode(recorded).replace("\\", "/").rpartition("/")[2])
        places = dict.fromkeys(state_file.places(self.path, recorded))
        if list(places) == [beside]:
            return beside
        found = next(filter(_exists, places), beside)
        return beside if os.path.normpath(found) == os.path.normpath(beside) else found

    def _unlisted_steps(self, listed: Sequence[Step] = ()) -> list[Step]:
        stem = _stem([each.prefix for each in listed])
        names = [entry.name for entry in storage.list_directory(self.path) if not entry.is_directory]
        unfinished = self._journal.read()
        matches = (STEP_NAME.fullmatch(name.removesuffix(INDEX_SUFFIX)) for name in names)
        return sorted(
            Step(int(match[2]), storage.join(self.path, match[0]))
            for match, name in zip(matches, names, strict=True)
            if match and name.endswith(INDEX_SUFFIX) and match[1] == stem and match[0] not in unfinished
        )

    def _new_record(self, number: int, records: Sequence[_Record]) -> _Record:
        same = [each.name for each in records if each.number == number and each.is_here]
        stem = _stem([each.prefix for each in records if each.number is not None])
        name = same[0] if same else f"{stem}-{number}"
        return _Record(os.fsencode(name), time.time(), storage.join(self.path, name), number, True)

    def _check_existing(self, number: int, prefix: str, records: Sequence[_Record], overwrite: bool) -> bool:
        """Whether there is something at `prefix` to replace. A good step needs `overwrite`."""
        others = [each.prefix for each in records if each.number == number]
        if not overwrite and any(
            _exists(each) and _is_good(each) for each in dict.fromkeys([prefix, *others])
        ):
            raise CheckpointExistsError(
                f"step {number} already exists. Choose another, or pass overwrite=True (--overwrite).",
                path=self.path,
            )
        if storage.is_url(prefix) and _exists(prefix) and not (overwrite and _is_good(prefix)):
            storage.delete(prefix + INDEX_SUFFIX)  # a bucket cannot replace a bundle, and this one is damaged
        return _exists(prefix)

    def _retain(self, records: Sequence[_Record], new: _Record) -> tuple[list[_Record], list[str]]:
        """What the state file will list, and the names to delete. A step that is gone takes no place."""
        others = [each for each in records if each.number != new.number and each.prefix != new.prefix]
        steps = [each for each in others if each.number is not None]
        present = [each for each in steps if each.is_here or "?" in each.name or _exists(each.prefix)]
        staying = set(present if self.keep is None else [*present, new][-self.keep :])
        kept = [each for each in others if each.number is None or each in staying]
        removed = [
            each.name
            for each in steps
            if each not in staying and each.prefix == storage.join(self.path, each.name)
        ]
        return [*kept, new], removed


def _stem(prefixes: Sequence[str]) -> str:
    """New steps are named like the latest."""
    match = STEP_NAME.fullmatch(storage.split(prefixes[-1])[1]) if prefixes else None
    return match[1] if match else _USUAL_STEM


def _exists(prefix: str) -> bool:
    found = storage.stat(prefix + INDEX_SUFFIX) or storage.stat(prefix)
    return found is not None and not found.is_directory


def _is_good(prefix: str) -> bool:
    try:
        with opening.open(prefix) as checkpoint:
            for name in checkpoint.tensors:
                checkpoint.read_stored(name)
    except DAMAGE:
        return False
    return True


def _write_state(stage: Stage, records: Sequence[_Record], preserved: float) -> None:
    # Bare names, so that the directory can be moved.
    paths = [os.fsencode(each.name) if each.is_here else each.recorded for each in records]
    message = CheckpointState(
        model_checkpoint_path=paths[-1],
        all_model_checkpoint_paths=paths,
        all_model_checkpoint_timestamps=[each.timestamp for each in records],
        last_preserved_timestamp=preserved,
    )
    storage.commit_bytes(stage, state_file.STATE_FILE, state_file.encode_state(message))
