"""`CheckpointManager`."""

import contextlib
import functools
import operator
import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any, Self, TypeVar, Unpack

import formats
import restore
from formats import Checkpoint, storage
from formats.errors import CheckpointError, CorruptCheckpointError, UnsupportedError, bulleted, located
from formats.steps.directory import DAMAGE, Step, StepDirectory, check_step
from formats.storage import PathLike
from restore.interface import Policy, Rename, RestoreOptions, off_loop
from savedmodel.checkpoints.stored import read_objects
from savedmodel.core.module import Module
from savedmodel.core.restoring import Restorer
from savedmodel.core.variable import Variable
from savedmodel.errors import DeclarationError
from savedmodel.training import mappings
from savedmodel.training.assembly import Assembly, Leeway, Resumption
from savedmodel.training.background import SaveFuture, SaveQueue
from savedmodel.training.snapshots import Snapshot, take_snapshot
from savedmodel.training.stateful import is_live, leaves

_T = TypeVar("_T")


class CheckpointManager:
    """Saves numbered steps in the background, keeps the last `keep`, and resumes from the latest good one.

    At most `max_pending` saves are under way, each with its snapshot; one more waits for room.
    With `full_every`, the steps between whole ones are deltas, and a base stays while a kept step needs it.
    """

    def __init__(
        self,
        directory: PathLike,
        keep: int | None = None,
        *,
        full_every: int = 1,
        max_pending: int = 2,
        max_shard_bytes: int | None = None,
    ) -> None:
        if operator.index(max_pending) < 1 or (max_shard_bytes is not None and max_shard_bytes < 1):
            raise ValueError("max_pending and max_shard_bytes must be at least 1")
        path = storage.normalize(directory)
        # Absolute, so that a change of the working directory cannot misplace a pending save.
        self.directory = (
            path if storage.is_url(path) or os.path.isabs(path) else storage.join(os.getcwd(), path)
        )
        self._steps = StepDirectory(self.directory, keep=keep, full_every=full_every)
        self._queue = SaveQueue(max_pending)
        self._max_shard_bytes = max_shard_bytes

    @property
    def steps(self) -> list[int]:
        """Those committed so far, in commit order, which "latest" and retention follow."""
        return [each.number for each in self._steps.steps()]

    def save(self, source: Any, step: int, *, overwrite: bool = False) -> SaveFuture:
        """Take a snapshot now, and write it in the background.

        `source` is a module, an object with `state_dict()` and `load_state_dict()`, or any pytree of those
        and of arrays. If an earlier save failed and nobody has seen that, its error is raised here and
        nothing is saved.
        """
        number = check_step(step)
        return self._queue.submit(
            number, lambda: functools.partial(self._write, take_snapshot(source), number, overwrite)
        )

    def _write(self, snapshot: Snapshot, step: int, overwrite: bool) -> str:
        infos, arrays = snapshot.tensors(step)
        return self._steps.save(
            step, infos, arrays, overwrite=overwrite, max_shard_bytes=self._max_shard_bytes
        )

    def restore(
        self,
        module: Any,
        step: int | None = None,
        *,
        rename: Rename | None = None,
        allow_missing: bool = False,
        allow_extra: bool = False,
        narrow: bool = False,
        truncate: bool = False,
        **options: Unpack[RestoreOptions],
    ) -> int | None:
        """Verify a step and swap it in. Returns its number, or None if there is no step yet.

        `module` is a `Module`, a stateful object, or a dict of either, whose other entries are replaced.
        With no `step`, damaged ones are passed over with a warning. An error changes nothing.
        """
        # A rename that is for an adopted step finds nothing to do in the steps saved since.
        rules = Policy(allow_missing, allow_extra, narrow, truncate)
        if _is_training_state(module):
            return _apply(self._resume(module, step, rename, rules, options))
        restorer = Restorer(module, rules, options, rename=rename, allow_unused_renames=True)
        self._queue.drain()
        search = _Search(self._steps, step)
        while found := search.next_step():
            with search.passing_over_damage(found), restorer.start(found.prefix, "swap") as tensors:
                tensors.result()
                return found.number
        return None

    async def restore_async(
        self,
        module: Any,
        step: int | None = None,
        *,
        rename: Rename | None = None,
        allow_missing: bool = False,
        allow_extra: bool = False,
        narrow: bool = False,
        truncate: bool = False,
        **options: Unpack[RestoreOptions],
    ) -> int | None:
        """`restore`, without blocking the loop. If it is cancelled before the swap, nothing changes."""
        rules = Policy(allow_missing, allow_extra, narrow, truncate)
        if _is_training_state(module):
            found_step = await off_loop(
                lambda: self._resume(module, step, rename, rules, options), may_block=True
            )
            return await off_loop(lambda: _apply(found_step))
        restorer = Restorer(module, rules, options, rename=rename, allow_unused_renames=True)
        await self._queue.drain_async()
        search = _Search(self._steps, step)
        while found := await off_loop(search.next_step):
            with (
                search.passing_over_damage(found),
                await restorer.start_async(found.prefix, "swap") as tensors,
            ):
                await tensors
                return found.number
        return None

    def _resume(
        self, state: Any, step: int | None, rename: Rename | None, rules: Policy, options: RestoreOptions
    ) -> tuple[int, Resumption] | None:
        if rename is not None:
            raise UnsupportedError("rename= is for savedmodel's own modules. Use savedmodel.torch.load.")
        leeway = Leeway(rules.allow_missing, rules.allow_extra, rules.narrow, rules.truncate)
        return self._read(step, lambda checkpoint: Resumption(checkpoint, state, leeway, options))

    def load(
        self,
        step: int | None = None,
        *,
        like: Any = None,
        allow_missing: bool = False,
        allow_extra: bool = False,
        narrow: bool = False,
        **options: Unpack[RestoreOptions],
    ) -> Any:
        """The step that `restore` would choose, as a nested mapping of writable arrays, or None.

        With `like`, a pytree of the same structure, it has that one's types, dtypes, devices and shardings.
        """

        def read(checkpoint: Checkpoint) -> Any:
            if like is not None:
                return Assembly(checkpoint, like, Leeway(allow_missing, allow_extra, narrow), options).build()
            objects = read_objects(checkpoint, verify=options.get("verify", True))
            with restore.load(checkpoint, writable=True, **options) as tensors, located(checkpoint.path):
                return mappings.rebuild(objects, tensors.result())

        found = self._read(step, read)
        return found[1] if found else None

    def _read(self, step: int | None, read: Callable[[Checkpoint], _T]) -> tuple[int, _T] | None:
        """The number of the step that `read` first finds whole, and what it made of that."""
        self._queue.drain()
        search = _Search(self._steps, step)
        while found := search.next_step():
            with search.passing_over_damage(found, depth=1), formats.open(found.prefix) as checkpoint:
                return found.number, read(checkpoint)
        return None

    def wait(self, timeout: float | None = None) -> None:
        """Block until the pending saves are done, and raise a failure that nobody has seen."""
        self._queue.drain(timeout)
        self._queue.raise_failure()

    def close(self) -> None:
        """`wait`, and accept no more saves."""
        self._queue.close()
        self.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._queue.close()
        await self._queue.drain_async()
        self._queue.raise_failure()

    def __repr__(self) -> str:
        return f"<CheckpointManager of {self.directory!r}, keep={self._steps.keep}>"


def _is_training_state(target: Any) -> bool:
    """Whether it holds PyTorch tensors or stateful objects to restore into, and none of our variables."""
    held = list(leaves(target))
    if any(isinstance(each, Module | Variable) for each in held) or not any(map(is_live, held)):
        return False
    if not (isinstance(target, dict | list) or all(map(is_live, held))):
        raise DeclarationError(f"a {type(target).__name__} cannot be changed. Pass a dict, or use `load`.")
    return True


def _apply(found: tuple[int, Resumption] | None) -> int | None:
    if found is None:
        return None
    found[1].apply()
    return found[0]


class _Search:
    """Offers the step that was asked for, or else each step from the latest back."""

    def __init__(self, directory: StepDirectory, wanted: int | None) -> None:
        self._directory, self._wanted = directory, wanted
        self._damage: dict[Step, CheckpointError] = {}

    def next_step(self) -> Step | None:
        if self._wanted is not None:
            return self._directory.find(self._wanted)
        # Listed anew each time, because another process may be saving and pruning.
        untried = [each for each in self._directory.steps() if each not in self._damage]
        if untried:
            return untried[-1]
        if self._damage:
            reasons = bulleted([f"step {each.number}: {error}" for each, error in self._damage.items()])
            raise CorruptCheckpointError(f"no step is whole:{reasons}", path=self._directory.path)
        if others := self._directory.other_saves():
            raise UnsupportedError(
                f"its saves have no step numbers. Restore one by its path:{bulleted(others)}",
                path=self._directory.path,
            )
        if self._directory.is_one_checkpoint():  # None would start the run afresh
            raise UnsupportedError(
                "it is a file or one checkpoint. Give the directory of steps, or use Module.restore.",
                path=self._directory.path,
            )
        return None

    @contextlib.contextmanager
    def passing_over_damage(self, step: Step, depth: int = 0) -> Iterator[None]:
        """`depth` counts the calls between the public method and this."""
        try:
            yield
        except DAMAGE as error:
            if self._wanted is not None:
                raise
            self._damage[step] = error.with_traceback(None)
            message = f"passing over step {step.number}, which is incomplete or damaged: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=4 + depth)
