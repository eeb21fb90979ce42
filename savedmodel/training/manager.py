"""`CheckpointManager`."""

import contextlib
import functools
import operator
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self, SupportsFloat, Unpack

from formats import storage
from formats.errors import CheckpointError, CorruptCheckpointError, bulleted
from formats.steps.directory import DAMAGE, Step, StepDirectory, check_metrics, check_step
from formats.storage import PathLike
from restore.interface import off_loop
from savedmodel.core.module import Module
from savedmodel.errors import DeclarationError
from savedmodel.training.assembly import Assembly
from savedmodel.training.background import SaveFuture, SaveQueue
from savedmodel.training.choices import Choices, ResumeOptions
from savedmodel.training.resumption import Resumption, changes_in_place
from savedmodel.training.snapshots import Snapshot, take_snapshot
from savedmodel.training.trees import has_only_variables, variables_in, walk


class CheckpointManager:
    """Saves numbered steps in the background, keeps the last `keep`, and resumes from the latest good one.

    It also keeps each multiple of `keep_every`, and the best step by `keep_best`, such as ("loss", "min").
    At most `max_pending` saves are under way, each with its snapshot; one more waits for room.
    With `full_every`, the steps between whole ones are deltas, and a base stays while a kept step needs it.
    """

    def __init__(
        self,
        directory: PathLike,
        keep: int | None = None,
        *,
        keep_every: int | None = None,
        keep_best: tuple[str, str] | None = None,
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
        self._steps = StepDirectory(
            self.directory, keep=keep, keep_every=keep_every, keep_best=keep_best, full_every=full_every
        )
        self._queue = SaveQueue(max_pending)
        self._max_shard_bytes = max_shard_bytes

    @property
    def steps(self) -> list[int]:
        """Those committed so far, in commit order, which "latest" and retention follow."""
        return [each.number for each in self._steps.steps()]

    @property
    def best(self) -> int | None:
        """The committed step with the best metric by `keep_best`, or None if no step has that metric."""
        return self._steps.best()

    def save(
        self,
        source: Any,
        step: int,
        *,
        overwrite: bool = False,
        metrics: Mapping[str, SupportsFloat] | None = None,
    ) -> SaveFuture:
        """Take a snapshot now, and write it in the background.

        `source` is a module, an object with `state_dict()` and `load_state_dict()`, or any pytree of those
        and of arrays. If an earlier save failed and nobody has seen that, its error is raised here and
        nothing is saved.
        """
        number, metrics = check_step(step), check_metrics(metrics)
        return self._queue.submit(
            number, lambda: functools.partial(self._write, take_snapshot(source), number, overwrite, metrics)
        )

    def _write(
        self, snapshot: Snapshot, step: int, overwrite: bool, metrics: Mapping[str, SupportsFloat]
    ) -> str:
        infos, arrays = snapshot.tensors(step)
        return self._steps.save(
            step, infos, arrays, overwrite=overwrite, max_shard_bytes=self._max_shard_bytes, metrics=metrics
        )

    def restore(self, module: Any, step: int | None = None, **options: Unpack[ResumeOptions]) -> int | None:
        """Verify a step and put it in. Returns its number, or None if there is no step yet.

        `module` is a `Module`, a stateful object, or a dict of those and of values to replace.
        With no `step`, damaged ones are passed over with a warning. An error changes nothing.
        """
        target = _Target(module, Choices.of(options))
        self._queue.drain()
        search = _Search(self._steps, step)
        while found := search.next_step():
            with search.passing_over_damage(found):
                target.prepare(found.prefix)()
                return found.number
        return None

    async def restore_async(
        self, module: Any, step: int | None = None, **options: Unpack[ResumeOptions]
    ) -> int | None:
        """`restore`, without blocking the loop. If it is cancelled before the swap, nothing changes."""
        choices = Choices.of(options)
        target = await off_loop(lambda: _Target(module, choices), may_block=True)
        await self._queue.drain_async()
        search = _Search(self._steps, step)
        while found := await off_loop(search.next_step):
            with search.passing_over_damage(found):
                await target.restore_async(found.prefix)
                return found.number
        return None

    def load(self, step: int | None = None, *, like: Any = None, **options: Unpack[ResumeOptions]) -> Any:
        """The step that `restore` would choose, with writable NumPy arrays for its tensors; or None.

        With `like`, a pytree of the same structure, it has that one's types, dtypes, devices and shardings.
        """
        choices, template = Choices.of(options), None if like is None else walk(like)
        self._queue.drain()
        search = _Search(self._steps, step)
        while found := search.next_step():
            with search.passing_over_damage(found), choices.open(found.prefix) as catalogue:
                return Assembly(catalogue, template, choices).build()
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


class _Target:
    """What `restore` fills: our own variables, which are swapped in, and any other state."""

    def __init__(self, value: Any, choices: Choices) -> None:
        self._choices, self._live = choices, walk(value)
        variables = value if isinstance(value, Module) else variables_in(self._live)
        self._restorer = choices.restorer(variables) if isinstance(value, Module) or variables else None
        self._has_state = not has_only_variables(self._live)
        if self._has_state and not changes_in_place(self._live):
            raise DeclarationError(f"a {type(value).__name__} cannot be changed. Pass a dict, or use `load`.")

    def prepare(self, prefix: str) -> Callable[[], None]:
        """Verify the state's part of a step. The result puts the whole step in."""
        resumption = None
        if self._has_state:
            with self._choices.open(prefix) as catalogue:
                resumption = Resumption(
                    catalogue, self._live, self._choices, has_restorer=bool(self._restorer)
                )
        return functools.partial(self._install, prefix, resumption)

    def _install(self, prefix: str, resumption: Resumption | None) -> None:
        with resumption.applying() if resumption else contextlib.nullcontext():
            if self._restorer:
                ignored = resumption.keys if resumption else ()
                with self._restorer.start(prefix, "swap", ignored) as tensors:
                    tensors.result()

    async def restore_async(self, prefix: str) -> None:
        if self._restorer and not self._has_state:
            with await self._restorer.start_async(prefix, "swap") as tensors:
                await tensors
        else:
            await off_loop(await off_loop(lambda: self.prepare(prefix), may_block=True), may_block=True)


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
        self._directory.check_unused()
        return None

    @contextlib.contextmanager
    def passing_over_damage(self, step: Step) -> Iterator[None]:
        try:
            yield
        except DAMAGE as error:
            if self._wanted is not None:
                raise
            self._damage[step] = error.with_traceback(None)
            message = f"passing over step {step.number}, which is incomplete or damaged: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=4)
