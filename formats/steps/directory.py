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
from formats.codecs.delta.manifest import SUFFIX as DELTA_SUFFIX
from formats.codecs.writer import Base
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
from formats.limits import MAX_DELTA_CHAIN, MAX_STATE_BYTES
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

    def __init__(self, path: PathLike, *, keep: int | None = None, full_every: int = 1) -> None:
        """Every `full_every`th step is whole, and each of the others is a delta over the one before."""
        if not 1 <= operator.index(full_every) <= MAX_DELTA_CHAIN + 1:
            raise ValueError(f"full_every must be from 1 to {MAX_DELTA_CHAIN + 1}, not {full_every}")
        if keep is not None and operator.index(keep) < 1:
            raise ValueError(f"keep must be at least 1, or None to keep every step, not {keep}")
        self.path, self.keep, self.full_every = storage.normalize(path), keep, full_every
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
        # The stage's lock covers the whole directory.
        with storage.stage(self._state_path) as stage, contextlib.ExitStack() as files:
            stuck = self._journal.clear_up(self._journal.read())
            before = self._read_history()
            old, name = before.steps.get(number), self._new_name(number, before)
            prefix = storage.join(self.path, name)
            replaces = self._check_existing(number, prefix, old, overwrite)
            base = None if replaces or old else self._open_base(before, files)
            after = before.copy()
            dependents = self._detach_deltas(after, old, stuck) if old else []
            base_name = base and storage.split(base.path)[1]
            after.add(make_record(self.path, prefix, number, os.fsencode(name), time.time(), base_name))
            expired = expired_steps(after, self.keep, storage.list_names(self.path))
            after.remove(expired)
            # An unlisted save under the new name is someone else's, and must outlive a failed save.
            is_foreign = replaces and prefix not in before.records
            # A delta goes before its base, so that a reader can tell a pruned step from a broken one.
            others = [*stuck, *dependents, *(each.name for each in reversed(expired) if each.is_here)]
            noted = others if is_foreign else [*others, name]
            with self._journal.noting(noted, is_first=not before.records):
                if base:
                    write_stream(prefix + DELTA_SUFFIX, infos, arrays, base=base)
                else:
                    write_stream(
                        prefix,
                        infos,
                        arrays,
                        format="bundle",
                        overwrite=replaces,
                        max_shard_bytes=max_shard_bytes,
                    )
            self._write_history(stage, after)
            self._journal.clear_up(noted if old and old.base else others, were_staged=False)
        return prefix

    def _open_base(self, history: History, files: contextlib.ExitStack) -> Base | None:
        """The latest step, if the next is to be a delta over it."""
        latest = next(reversed(history.records.values()), None)
        if latest is None or latest.number is None or not latest.is_here:
            return None
        if len(history.bases_of(latest)) + 1 >= self.full_every:
            return None
        try:
            return Base(files.enter_context(opening.open(latest.prefix)), latest.prefix, may_be_damaged=True)
        except CheckpointError:  # whatever is wrong with an old step must not cost the new one
            return None

    def _detach_deltas(self, history: History, step: Record, stuck: Sequence[str]) -> list[str]:
        """Before a step is replaced, rewrite the delta over it as a whole step.

        One that is too damaged for that is dropped, and the next takes its turn. Returns all their names.
        """
        names: list[str] = []
        while delta := history.delta_over(step):
            names.append(delta.name)
            with self._journal.noting([*stuck, *names]), contextlib.suppress(*DAMAGE):
                _make_whole(delta.prefix)
                history.mark_whole(delta)
                break
            history.remove([step := delta])
        return names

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
        prefixes = {
            os.path.splitext(name)[0] for name in names if name.endswith((INDEX_SUFFIX, DELTA_SUFFIX))
        }
        return sorted(
            Step(int(match[2]), storage.join(self.path, match[0]))
            for match in map(STEP_NAME.fullmatch, prefixes)
            if match and match[1] == stem and match[0] not in unfinished
        )

    def _new_name(self, number: int, history: History) -> str:
        """A step that is saved again keeps its name, if it is a bundle or a delta of this directory."""
        old = history.steps.get(number)
        if old and old.is_here and (old.base or storage.stat(old.prefix + INDEX_SUFFIX)):
            return old.name
        return f"{_stem(history)}-{number}"

    def _check_existing(self, number: int, prefix: str, old: Record | None, overwrite: bool) -> bool:
        """Whether there is something at the new prefix to replace. A good step needs `overwrite`."""
        if not overwrite and any(
            save_exists(each) and _is_good(each) for each in {prefix, old.prefix if old else prefix}
        ):
            raise CheckpointExistsError(
                f"step {number} already exists. Choose another, or pass overwrite=True.",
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


def _make_whole(prefix: str) -> None:
    """A bundle hides a delta of the same prefix, so its commit is the switch."""
    with opening.open(prefix) as checkpoint:
        if checkpoint.format == "delta":
            arrays = map(checkpoint.read_stored, checkpoint.tensors)
            write_stream(prefix, list(checkpoint.tensors.values()), arrays, format="bundle")


def _is_good(prefix: str) -> bool:
    try:
        with opening.open(prefix) as checkpoint:
            for name in checkpoint.tensors:
                checkpoint.read_stored(name)
    except DAMAGE:
        return False
    return True
