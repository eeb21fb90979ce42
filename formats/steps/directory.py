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
from formats.discovery.state_file import STATE_FILE, STEP_NAME
from formats.dtypes import Array
from formats.errors import (
    CheckpointError,
    CheckpointExistsError,
    CheckpointNotFoundError,
    CorruptCheckpointError,
    LimitError,
)
from formats.layout.index import TensorInfo
from formats.limits import MAX_STATE_BYTES
from formats.steps.history import History, Record, make_record, parse_history, save_exists
from formats.steps.journal import Journal
from formats.steps.retention import expired_steps
from formats.storage import PathLike, Stage
from formats.writing import write_stream

DAMAGE = (CorruptCheckpointError, CheckpointNotFoundError)
"""What reading an incomplete or damaged step raises. Any other error says nothing about the step."""

_USUAL_STEM = "ckpt"


class Step(NamedTuple):
    number: int
    prefix: str


def check_step(step: SupportsIndex) -> int:
    number = operator.index(step)
    if not 0 <= number < 1 << 63:
        raise ValueError(f"a step must be from 0 to 2**63 - 1, not {number}")
    return number


class StepDirectory:
    """Lists and saves steps. The files are the only truth, so any number of these may share a directory."""

    def __init__(self, path: PathLike, *, keep: int | None = None) -> None:
        if keep is not None and operator.index(keep) < 1:
            raise ValueError(f"keep must be at least 1, or None to keep every step, not {keep}")
        self.path, self.keep = storage.normalize(path), keep
        self._state_path = storage.join(self.path, STATE_FILE)
        self._journal = Journal(self.path, lambda: self._read_history().records)
        self._last_written: tuple[bytes, History] | None = None  # spares parsing our own state file

    def steps(self) -> list[Step]:
        """In commit order. If the state file is lost, those that the files' names show, by number."""
        history = self._read_history()
        if not history.records:
            return self._unlisted_steps(_USUAL_STEM)
        return [Step(number, each.prefix) for number, each in history.steps.items()]

    def other_saves(self) -> list[str]:
        """What the state file lists that is no step."""
        return [each.prefix for each in self._read_history().records.values() if each.number is None]

    def is_one_checkpoint(self) -> bool:
        """Whether the path is a file or a bundle's prefix, and so cannot hold steps."""
        return save_exists(self.path) and not storage.list_directory(self.path)

    def find(self, step: SupportsIndex) -> Step:
        """This also finds one that TensorFlow's manager set aside, and so no longer lists."""
        number, history = check_step(step), self._read_history()
        if number in history.steps:
            return Step(number, history.steps[number].prefix)
        if found := [each for each in self._unlisted_steps(_stem(history)) if each.number == number]:
            return found[0]
        known = ", ".join(str(each.number) for each in self.steps()[-20:]) or "none"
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
        with storage.stage(self._state_path) as stage:  # its lock covers the whole directory
            stuck = self._journal.clear_up(self._journal.read())
            before = self._read_history()
            new = self._new_record(number, before)
            replaces = self._check_existing(new, before.steps.get(number), overwrite)
            after = before.copy()
            after.add(new)
            expired = expired_steps(after, self.keep, storage.list_names(self.path))
            after.remove(expired)
            # An unlisted bundle under the new name is someone else's, and must outlive a failed save.
            is_foreign = replaces and new.prefix not in before.records
            noted = [
                *stuck,
                *(each.name for each in expired if each.is_here),
                *([] if is_foreign else [new.name]),
            ]
            self._journal.write(noted, is_first=not before.records)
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
            self._write_history(stage, after)
            self._journal.clear_up([name for name in noted if name != new.name], were_staged=False)
        return new.prefix

    def _read_history(self) -> History:
        """The result may be shared, so change only a copy."""
        data = None
        if file := storage.try_open(self._state_path):
            with contextlib.closing(file):
                data = storage.read_whole(file, MAX_STATE_BYTES)
        written = self._last_written
        return written[1] if written and written[0] == data else parse_history(self.path, data)

    def _write_history(self, stage: Stage, history: History) -> None:
        data = history.encode()
        if len(data) > MAX_STATE_BYTES:
            problem = "the state file cannot list more steps. Set keep, or use a new directory."
            raise LimitError(problem, path=self._state_path)
        storage.commit_bytes(stage, STATE_FILE, data)
        self._last_written = data, history

    def _unlisted_steps(self, stem: str) -> list[Step]:
        names = [entry.name for entry in storage.list_directory(self.path, stem) if not entry.is_directory]
        unfinished = self._journal.read()
        matches = (STEP_NAME.fullmatch(name.removesuffix(INDEX_SUFFIX)) for name in names)
        return sorted(
            Step(int(match[2]), storage.join(self.path, match[0]))
            for match, name in zip(matches, names, strict=True)
            if match and name.endswith(INDEX_SUFFIX) and match[1] == stem and match[0] not in unfinished
        )

    def _new_record(self, number: int, history: History) -> Record:
        """A step that is saved again keeps its name, if it is a bundle of this directory."""
        old = history.steps.get(number)
        if old and old.is_here and storage.stat(old.prefix + INDEX_SUFFIX):
            name = old.name
        else:
            name = f"{_stem(history)}-{number}"
        return make_record(self.path, storage.join(self.path, name), number, os.fsencode(name), time.time())

    def _check_existing(self, new: Record, old: Record | None, overwrite: bool) -> bool:
        """Whether there is something at the new prefix to replace. A good step needs `overwrite`."""
        prefix = new.prefix
        if not overwrite and any(
            save_exists(each) and _is_good(each) for each in {prefix, (old or new).prefix}
        ):
            raise CheckpointExistsError(
                f"step {new.number} already exists. Choose another, or pass overwrite=True (--overwrite).",
                path=self.path,
            )
        if storage.is_url(prefix) and save_exists(prefix) and not (overwrite and _is_good(prefix)):
            storage.delete(prefix + INDEX_SUFFIX)  # a bucket cannot replace a bundle, and this one is damaged
        return save_exists(prefix)


def _stem(history: History) -> str:
    """What comes before the number in a new step's name: the same as in the latest step's."""
    latest = next(reversed(history.steps.values()), None)
    match = latest and STEP_NAME.fullmatch(latest.name)
    return match[1] if match else _USUAL_STEM


def _is_good(prefix: str) -> bool:
    try:
        with opening.open(prefix) as checkpoint:
            for name in checkpoint.tensors:
                checkpoint.read_stored(name)
    except DAMAGE:
        return False
    return True
