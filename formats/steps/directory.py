"""A directory of numbered saves, in the order in which its `checkpoint` state file lists them.

A step is committed when the state file names it.
"""

import contextlib
import operator
import time
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, SupportsFloat, SupportsIndex

from formats import opening, storage
from formats.codecs.bundle.names import INDEX_SUFFIX
from formats.codecs.delta.manifest import DELTA_SUFFIX
from formats.codecs.writer import Base
from formats.discovery import dependents, state_file
from formats.discovery.other_runs import find_saves
from formats.discovery.state_file import STATE_FILE, STEP_NAME, CheckedState, save_exists
from formats.dtypes import Array
from formats.errors import (
    CheckpointError,
    CheckpointExistsError,
    CheckpointNotFoundError,
    CorruptCheckpointError,
    LimitError,
    UnsupportedError,
    bulleted,
)
from formats.layout.index import TensorInfo
from formats.limits import MAX_DELTA_CHAIN, MAX_STATE_BYTES
from formats.steps import retention
from formats.steps.history import History, SaveRecord, make_history, make_record, recover_history
from formats.steps.journal import Journal
from formats.storage import PathLike, Stage, sums
from formats.writing import parts, write_stream

DAMAGE = (CorruptCheckpointError, CheckpointNotFoundError)
"""What reading an incomplete or damaged step raises. Any other error says nothing about the step."""

_UNREADABLE = (CorruptCheckpointError, UnsupportedError)  # what parsing a damaged state file raises
_USUAL_STEM = "ckpt"


class Step(NamedTuple):
    number: int
    prefix: str


def check_step(step: SupportsIndex) -> int:
    number = operator.index(step)
    if not 0 <= number < 1 << 63:
        raise ValueError(f"a step must be from 0 to 2**63 - 1, not {number}")
    return number


def check_metrics(metrics: Mapping[str, SupportsFloat] | None) -> dict[str, float]:
    """A copy in plain floats, from any framework's scalars."""
    for name, value in (metrics or {}).items():
        if not isinstance(name, str) or not isinstance(value, SupportsFloat):
            raise TypeError(f"metrics must map names to numbers, not {name!r} to {value!r}")
    return {name: float(value) for name, value in (metrics or {}).items()}


class StepDirectory:
    """Lists and saves steps. The files are the only truth, so any number of these may share a directory."""

    def __init__(
        self,
        path: PathLike,
        *,
        keep: int | None = None,
        keep_every: int | None = None,
        keep_best: tuple[str, str] | None = None,
        full_every: int = 1,
    ) -> None:
        """Every `full_every`th step is whole, and each of the others is a delta over the one before."""
        if not 1 <= operator.index(full_every) <= MAX_DELTA_CHAIN + 1:
            raise ValueError(f"full_every must be from 1 to {MAX_DELTA_CHAIN + 1}, not {full_every}")
        if keep is not None and operator.index(keep) < 1:
            raise ValueError(f"keep must be at least 1, or None to keep every step, not {keep}")
        self.path, self.keep, self.full_every = storage.normalize(path), keep, full_every
        self._milestones = retention.check_milestones(keep_every, keep_best)
        self._state_path = storage.join(self.path, STATE_FILE)
        self._journal = Journal(self.path, self._listed_prefixes)
        self._last_written: tuple[CheckedState, History] | None = None  # spares parsing our own state file
        self._chosen: str | None = None  # the name of a step that was found despite a damaged state file

    def history(self) -> History:
        """What the state file lists, if it agrees with itself and with the directory.

        Without a state file, the steps that the files' names show, by number.
        """
        if (data := self._read_state()) is None:
            return self._recover(_USUAL_STEM, b"")
        state, history = self._parse_state(data)
        state_file.check_directory(state, storage.list_names(self.path))
        return history

    def steps(self) -> list[Step]:
        """In commit order."""
        if storage.stat(self._state_path) is None:  # then also those whose chain is broken
            return self._unlisted_steps(_USUAL_STEM)
        return [Step(number, each.prefix) for number, each in self.history().steps.items()]

    def best(self) -> int | None:
        """The step with the best metric, by `keep_best` or else by the one that the run last had."""
        history = self.history()
        vanished = set(history.vanished_steps(storage.list_names(self.path)))
        present = [each for each in history.steps.values() if each not in vanished]
        found = retention.best_step(present, retention.overlay(history.milestones, self._milestones))
        return found.number if found else None

    def check_unused(self) -> None:
        """For a directory without steps: raise if it has other saves, whose run must not start afresh."""
        if save_exists(self.path) and not storage.list_directory(self.path):
            problem = "it is a file or one checkpoint. Give the directory of steps, or use Module.restore."
        elif others := [each.prefix for each in self.history().records.values() if each.number is None]:
            problem = f"its saves have no step numbers. Restore one by its path:{bulleted(others)}"
        elif others := find_saves(self.path, but_steps=_USUAL_STEM):
            problem = (
                "it has no step of a CheckpointManager, but it holds other saves. To go on from one, load it "
                "by its path, as with savedmodel.torch.load or restore.load. To start afresh, give the "
                f"manager a directory of its own. The saves:{bulleted(others, most=20)}"
            )
        else:
            return
        raise UnsupportedError(problem, path=self.path)

    def find(self, step: SupportsIndex) -> Step:
        """This also finds one that the state file does not list, and works when that is damaged."""
        number, data = check_step(step), self._read_state()
        try:
            history = self._parse(data)
        except _UNREADABLE:
            found = [each for each in self._unlisted_steps(None) if each.number == number]
            if len(found) != 1:
                raise
            self._chosen = storage.split(found[0].prefix)[1]
            return found[0]
        if number in history.steps:
            return Step(number, history.steps[number].prefix)
        unlisted = self._unlisted_steps(_stem(history))
        if found := [each for each in unlisted if each.number == number]:
            return found[0]
        known = ", ".join(map(str, [*(history.steps or (each.number for each in unlisted))][-20:])) or "none"
        raise CheckpointNotFoundError(f"there is no step {number}. Its steps: {known}.", path=self.path)

    def save(
        self,
        step: SupportsIndex,
        infos: Sequence[TensorInfo],
        arrays: Iterable[Array],
        *,
        overwrite: bool = False,
        max_shard_bytes: int | None = None,
        metrics: Mapping[str, SupportsFloat] | None = None,
        claim: Callable[[bool], None] | None = None,
    ) -> str:
        """Make this the latest step, and only then remove the oldest. Returns its prefix.

        `claim` is told under the directory's lock whether the step exists, and may refuse the save.
        """

        def write(prefix: str, base: Base | None, replaces: bool) -> None:
            if base:
                return write_stream(prefix + DELTA_SUFFIX, infos, arrays, base=base)
            write_stream(
                prefix,
                infos,
                arrays,
                format="bundle",
                overwrite=replaces,
                checks_deltas=False,
                max_shard_bytes=max_shard_bytes,
            )

        return self._save(step, write, overwrite, metrics, claim, may_be_delta=True)

    def save_parts(
        self,
        step: SupportsIndex,
        ranks: int,
        gather: parts.Gather,
        *,
        overwrite: bool = False,
        metrics: Mapping[str, SupportsFloat] | None = None,
    ) -> str:
        """Like `save`, for a step that many processes write. It is never a delta."""

        def write(prefix: str, base: Base | None, replaces: bool) -> None:
            parts.save(prefix, ranks, gather, overwrite=replaces)

        return self._save(step, write, overwrite, metrics, may_be_delta=False)

    def _save(
        self,
        step: SupportsIndex,
        write: Callable[[str, Base | None, bool], None],
        overwrite: bool,
        metrics: Mapping[str, SupportsFloat] | None,
        claim: Callable[[bool], None] | None = None,
        *,
        may_be_delta: bool,
    ) -> str:
        number, metrics = check_step(step), check_metrics(metrics)
        # The stage's lock covers the whole directory.
        with storage.stage(self._state_path) as stage, contextlib.ExitStack() as files:
            data = self._read_state()
            before, stuck = self._prepare(data)
            old, name = before.steps.get(number), self._new_name(number, before)
            prefix = storage.join(self.path, name)
            if claim:
                claim(old is not None)
            replaces = self._check_existing(number, prefix, old, overwrite, before)
            base = None if replaces or old or not may_be_delta else self._open_base(before, files)
            after = before.copy()
            after.milestones = retention.overlay(before.milestones, self._milestones)
            detached = self._detach_deltas(after, old, stuck) if old else []
            base_name = base and storage.split(base.path)[1]
            after.add(make_record(self.path, prefix, number, time.time(), metrics, base=base_name))
            file_names = storage.list_names(self.path)
            expired = retention.expired_steps(after, self.keep, file_names, _delta_files(before))
            after.remove(expired)
            # An unlisted save under the new name is someone else's, and must outlive a failed save.
            is_foreign = replaces and prefix not in before.records
            # A delta goes before its base, so that a reader can tell a pruned step from a broken one.
            others = [*stuck, *detached, *(each.name for each in reversed(expired) if each.is_here)]
            noted = others if is_foreign else [*others, name]
            with self._journal.noting(noted, is_first=not before.records):
                write(prefix, base, replaces)
            numbers = map(operator.itemgetter(1), state_file.step_files(_stem(after), file_names))
            self._write_history(stage, after, highest=max([number, *map(int, numbers)]))
            self._journal.clear_up(noted if old and old.base else others, were_staged=False)
        return prefix

    def _prepare(self, data: bytes | None) -> tuple[History, list[str]]:
        """The history to add to, and what is left of a dead writer's steps after clearing them."""
        try:
            history = self._parse(data)
        except _UNREADABLE as error:
            if self._chosen is None:
                error.message += "\nTo save without a restore, move the state file away. No step is lost."
                raise
            return self._recover(_stem_of(self._chosen), data or b""), []
        stuck = self._journal.clear_up(self._journal.read())
        return (self._recover(_USUAL_STEM, b"") if data is None else history), stuck

    def _recover(self, stem: str, damaged: bytes) -> History:
        names = [storage.split(each.prefix)[1] for each in self._unlisted_steps(stem)]
        return recover_history(self.path, names, state_file.intact_metrics(damaged))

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

    def _detach_deltas(self, history: History, step: SaveRecord, stuck: Sequence[str]) -> list[str]:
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

    def _read_state(self) -> bytes | None:
        if (file := storage.try_open(self._state_path)) is None:
            return None
        with contextlib.closing(file):
            return storage.read_whole(file, MAX_STATE_BYTES)

    def _parse(self, data: bytes | None) -> History:
        """The result may be shared, so change only a copy."""
        return History(time.time() - 1) if data is None else self._parse_state(data)[1]

    def _parse_state(self, data: bytes) -> tuple[CheckedState, History]:
        if (written := self._last_written) and written[0].data == data:
            return written
        state = state_file.parse(self._state_path, data)
        return state, make_history(self.path, state)

    def _listed_prefixes(self) -> Container[str]:
        data = self._read_state()
        return (self._recover(_USUAL_STEM, b"") if data is None else self._parse(data)).records

    def _write_history(self, stage: Stage, history: History, highest: int) -> None:
        data = history.encode(highest)
        if len(data) > MAX_STATE_BYTES:
            problem = "the state file cannot list more steps. Set keep, or use a new directory."
            raise LimitError(problem, path=self._state_path)
        with sums.withdrawn([self._state_path]):
            storage.commit_bytes(stage, STATE_FILE, data)
        latest = next(reversed(history.records.values())).name
        self._last_written = state_file.just_written(self._state_path, data, latest, highest), history
        self._chosen = None

    def _unlisted_steps(self, stem: str | None) -> list[Step]:
        """The steps that the files' names show, by number: those with this stem, or with any."""
        saves = state_file.saves_among(storage.list_names(self.path))
        unfinished = self._journal.read() if saves else []
        return [
            Step(int(match[2]), storage.join(self.path, match[0]))
            for match in map(STEP_NAME.fullmatch, saves)
            if match and stem in (None, match[1]) and match[0] not in unfinished
        ]

    def _new_name(self, number: int, history: History) -> str:
        """A step that is saved again keeps its name, if it is a bundle or a delta of this directory."""
        old = history.steps.get(number)
        if old and old.is_here and (old.base or storage.stat(old.prefix + INDEX_SUFFIX)):
            return old.name
        return f"{_stem(history)}-{number}"

    def _check_existing(
        self, number: int, prefix: str, old: SaveRecord | None, overwrite: bool, history: History
    ) -> bool:
        """Whether there is something at the new prefix to replace. A good step needs `overwrite`."""
        if not overwrite and any(
            save_exists(each) and _is_good(each) for each in {prefix, old.prefix if old else prefix}
        ):
            raise CheckpointExistsError(
                f"step {number} already exists. Choose another, or pass overwrite=True.",
                path=self.path,
            )
        if not save_exists(prefix):
            return False
        if overwrite and _is_good(prefix):
            dependents.protect_bases([prefix, prefix + DELTA_SUFFIX], ignoring=_delta_files(history))
        elif storage.is_url(prefix):
            storage.delete(prefix + INDEX_SUFFIX)  # a bucket cannot replace a bundle, and this one is damaged
        return True


def _stem(history: History) -> str:
    """What comes before the number in a new step's name: the same as in the latest step's."""
    latest = next(reversed(history.steps.values()), None)
    return _stem_of(latest.name) if latest else _USUAL_STEM


def _stem_of(name: str) -> str:
    return match[1] if (match := STEP_NAME.fullmatch(name)) else _USUAL_STEM


def _delta_files(history: History) -> Iterator[str]:
    """The listed deltas, whose bases the history itself looks after."""
    return (each.prefix + DELTA_SUFFIX for each in history.steps.values() if each.base)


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
