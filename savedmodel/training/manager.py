"""`CheckpointManager`."""

import contextlib
import functools
import operator
import os
from collections.abc import Callable, Container, Mapping
from typing import Any, Self, SupportsFloat, Unpack

from formats import storage
from formats.interface import Step, StepDirectory, check_metrics, check_step
from formats.storage import PathLike
from restore.interface import off_loop
from savedmodel.core.module import Module
from savedmodel.errors import DeclarationError
from savedmodel.training.assembly import Assembly
from savedmodel.training.background import SaveFuture, SaveQueue, StepWrite
from savedmodel.training.choices import Choices, ResumeOptions
from savedmodel.training.joint_save import save_jointly
from savedmodel.training.ranks import Job, Meeting, claim_step, find_job
from savedmodel.training.resumption import Resumption, changes_in_place
from savedmodel.training.search import Search
from savedmodel.training.shares import Share
from savedmodel.training.snapshots import StateSnapshot, take_snapshot
from savedmodel.training.trees import has_only_variables, variables_in, walk


class CheckpointManager:
    """Saves numbered steps in the background, keeps the last `keep`, and resumes from the latest good one.

    It also keeps each multiple of `keep_every`, and the best step by `keep_best`, such as ("loss", "min").
    At most `max_pending` saves are under way, each with its snapshot; one more waits for room.
    With `full_every`, the steps between whole ones are deltas, and a base stays while a kept step needs it.

    `distributed` is True for the running PyTorch or JAX job, or a process group. Every rank then makes the
    same saves and restores, and waits at most `timeout` seconds for another.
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
        distributed: Any = False,
        timeout: float = 600,
    ) -> None:
        self._is_distributed = distributed is not False
        if self._is_distributed and (full_every != 1 or max_shard_bytes is not None):
            raise ValueError(
                "with distributed, each rank writes one whole file: drop full_every and max_shard_bytes"
            )
        if not timeout > 0:
            raise ValueError(f"timeout must be more than 0 seconds, not {timeout}")
        self._job, self._timeout = find_job(distributed) if self._is_distributed else Job(), timeout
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
        nothing is saved. With `distributed` it is saved all the same, since the other ranks count on it.
        """
        meeting = self._meeting(number := check_step(step))

        def prepare(metrics: Mapping[str, float]) -> StepWrite:
            snapshot = take_snapshot(source, is_distributed=self._is_distributed)
            if self._is_distributed:
                return functools.partial(
                    save_jointly, meeting, self._steps, snapshot, number, overwrite, metrics
                )
            claim = claim_step(self.directory, number)
            return functools.partial(
                self._write, snapshot, number, overwrite=overwrite, metrics=metrics, claim=claim
            )

        with meeting.sharing_errors():
            write = functools.partial(prepare, check_metrics(metrics))
            future = self._queue.submit(number, write, despite_failure=self._is_distributed)
        if self._is_distributed:
            self._queue.raise_failure(but=future)
        return future

    def _write(self, snapshot: StateSnapshot, step: int, **options: Any) -> str:
        return self._steps.save(
            step, *snapshot.tensors(step), max_shard_bytes=self._max_shard_bytes, **options
        )

    def _meeting(self, step: int | None = None) -> Meeting:
        return Meeting(self._job, self.directory, self._timeout, step)

    def restore(self, module: Any, step: int | None = None, **options: Unpack[ResumeOptions]) -> int | None:
        """Verify a step and put it in. Returns its number, or None if there is no step yet.

        `module` is a `Module`, a stateful object, or a dict of those and of values to replace.
        With no `step`, damaged ones are passed over with a warning. An error changes nothing.
        """
        with (meeting := self._meeting()).attending():
            target = _Target(module, Choices.of(options), meeting)
            self._queue.drain()
            search = Search(self._steps, step, meeting, target.live)
            while found := search.next_step():
                with search.passing_over_damage(found):
                    search.verify(target.prepare, found)()
                    return found.number
        return None

    async def restore_async(
        self, module: Any, step: int | None = None, **options: Unpack[ResumeOptions]
    ) -> int | None:
        """`restore`, without blocking the loop. If it is cancelled before the swap, nothing changes."""
        with (meeting := self._meeting()).sharing_errors():
            choices = Choices.of(options)
            target = await off_loop(lambda: _Target(module, choices, meeting), may_block=True)
            await self._queue.drain_async()
            search = Search(self._steps, step, meeting, target.live)
            while found := await off_loop(search.next_step, may_block=self._is_distributed):
                with search.passing_over_damage(found):
                    await target.restore_async(search, found)
                    break
        if self._is_distributed:
            await off_loop(meeting.part, may_block=True)
        return found.number if found else None

    def load(self, step: int | None = None, *, like: Any = None, **options: Unpack[ResumeOptions]) -> Any:
        """The step that `restore` would choose, with writable NumPy arrays for its tensors; or None.

        With `like`, a pytree of the same structure, it has that one's types, dtypes, devices and shardings.
        """

        def read(prefix: str, share: Share) -> Any:
            with choices.open(prefix) as catalogue:
                return Assembly(catalogue, template, choices, share).build()

        with (meeting := self._meeting()).attending():
            choices, template = Choices.of(options), None if like is None else walk(like)
            self._queue.drain()
            search = Search(self._steps, step, meeting, template)
            while found := search.next_step():
                with search.passing_over_damage(found):
                    return search.verify(read, found)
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

    def __init__(self, value: Any, choices: Choices, meeting: Meeting) -> None:
        self._choices, self._meeting, self.live = choices, meeting, walk(value)
        variables = value if isinstance(value, Module) else variables_in(self.live)
        self._restorer = choices.restorer(variables) if isinstance(value, Module) or variables else None
        self._has_state = not has_only_variables(self.live)
        if self._has_state and not changes_in_place(self.live):
            raise DeclarationError(f"a {type(value).__name__} cannot be changed. Pass a dict, or use `load`.")

    def prepare(self, prefix: str, share: Share) -> Callable[[], None]:
        """Verify the state's part of a step. The result puts the whole step in."""
        resumption = None
        if self._has_state:
            with self._choices.open(prefix) as catalogue:
                resumption = Resumption(
                    catalogue, self.live, self._choices, share, has_restorer=bool(self._restorer)
                )
        ignored = resumption.keys if resumption and self._restorer else ()
        if self._restorer and share.job.size > 1:  # a swap verifies too, but would not wait for other ranks
            self._restorer.verify(prefix, ignored)
        return functools.partial(self._install, prefix, resumption, ignored)

    def _install(self, prefix: str, resumption: Resumption | None, ignored: Container[str]) -> None:
        with resumption.applying() if resumption else contextlib.nullcontext():
            self._meeting.barrier()  # no object on any rank has refused its state
            if self._restorer:
                with self._restorer.start(prefix, "swap", ignored) as tensors:
                    tensors.result()

    async def restore_async(self, search: Search, step: Step) -> None:
        if self._restorer and not self._has_state and self._meeting.job.size == 1:
            with await self._restorer.start_async(step.prefix, "swap") as tensors:
                await tensors
        else:
            install = await off_loop(lambda: search.verify(self.prepare, step), may_block=True)
            await off_loop(install, may_block=True)
