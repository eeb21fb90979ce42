"""How the ranks of a job talk: through the key-value store that PyTorch or JAX already runs for it.

A store is safe on any thread, whereas a collective in the background would pair with one of the training
loop's. Rank 0 leads. Each message has a key of its own, which its one reader deletes.

A store can outlive its job, as `torchrun`'s does when it restarts the ranks, and then still holds the dead
ranks' messages. So each key starts with a token that rank 0 has drawn for this start.
"""

import contextlib
import io
import pickle
import secrets
import sys
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeVar

from formats import errors
from formats.errors import CheckpointError, CheckpointExistsError, MismatchError, StorageError

_T = TypeVar("_T")
_CHUNK_BYTES = 4 << 20  # PyTorch's store refuses a value of more than 8 MiB
_LEAST_PAUSE, _MOST_PAUSE = 0.0002, 0.1  # between two looks at the store, in seconds
_LATE_SECONDS = 1.0
_PARTING_SECONDS = 10.0


class _Store(Protocol):
    def put(self, key: str, value: bytes) -> None: ...
    def peek(self, key: str) -> bytes | None: ...
    def delete(self, key: str) -> None: ...


class _TorchStore(NamedTuple):
    store: Any

    def put(self, key: str, value: bytes) -> None:
        self.store.set(key, value)

    def peek(self, key: str) -> bytes | None:
        return self.store.get(key) if self.store.check([key]) else None

    def delete(self, key: str) -> None:
        self.store.delete_key(key)


class _JaxStore(NamedTuple):
    client: Any

    def put(self, key: str, value: bytes) -> None:
        self.client.key_value_set_bytes(key, value, allow_overwrite=True)

    def peek(self, key: str) -> bytes | None:
        try:
            return bytes(self.client.key_value_try_get_bytes(key))
        except RuntimeError as error:
            if "NOT_FOUND" not in str(error):
                raise
        return None

    def delete(self, key: str) -> None:
        self.client.key_value_delete(key)


class _Scope(NamedTuple):
    """The keys under one token."""

    store: _Store
    token: bytes

    def put(self, key: str, value: bytes) -> None:
        self.store.put(self._whole(key), value)

    def peek(self, key: str) -> bytes | None:
        return self.store.peek(self._whole(key))

    def delete(self, key: str) -> None:
        self.store.delete(self._whole(key))

    def _whole(self, key: str) -> str:
        return f"savedmodel/{self.token.decode()}/{key}"


@dataclass
class Job:
    """This process's place among the ranks. The default is a process on its own."""

    rank: int = 0
    size: int = 1
    store: _Store | None = None
    calls: Counter[str] = field(default_factory=Counter)  # by subject, so that the ranks' calls pair up
    token: bytes = field(default_factory=lambda: secrets.token_hex(8).encode())
    leaders_token: bytes | None = None  # once the ranks have greeted


_jobs: "weakref.WeakKeyDictionary[Any, Job]" = weakref.WeakKeyDictionary()


def _running_group() -> Any:
    torch, jax = sys.modules.get("torch.distributed"), sys.modules.get("jax._src.distributed")
    if torch and torch.is_available() and torch.is_initialized():
        return torch.group.WORLD
    return jax.global_state if jax and jax.global_state.client else None


def _job_of(group: Any, *, is_shared: bool = False) -> Job:
    """Unless it `is_shared`, PyTorch's store gets a connection that the training loop cannot block."""
    if not hasattr(group, "get_group_store"):
        return Job(group.process_id, group.num_processes, _JaxStore(group.client))
    store = group.get_group_store()
    return Job(group.rank(), group.size(), _TorchStore(store if is_shared else store.clone()))


def find_job(distributed: Any) -> Job:
    group = _running_group() if distributed is True else distributed
    if group is None:
        raise ValueError(
            "distributed=True needs a running job. First call torch.distributed.init_process_group or "
            "jax.distributed.initialize."
        )
    if distributed is not True and not hasattr(group, "get_group_store"):
        raise TypeError(f"distributed must be True, or a process group that has this rank, not {group!r}")
    if group not in _jobs:
        _jobs[group] = _job_of(group)
    return _jobs[group]


def claim_step(directory: str, step: int) -> Callable[[bool], None] | None:
    """For a save without `distributed`: refuses a step that another rank of the running job has saved.

    Call the result under the directory's lock, with whether the step exists.
    """
    if (group := _running_group()) is None or (job := _job_of(group, is_shared=True)).size == 1:
        return None

    def claim(exists: bool) -> None:
        assert job.store
        key, own = f"savedmodel/alone/{directory!a}/{step}", b"%d" % job.rank
        with contextlib.suppress(RuntimeError):  # one rank may still save when the job has broken up
            if exists and (other := job.store.peek(key)) not in (None, own):
                raise CheckpointExistsError(
                    f"rank {int(other or 0)} has saved step {step} too. Pass distributed=True to each rank's "
                    "CheckpointManager, or save on one rank only.",
                    path=directory,
                )
            job.store.put(key, own)

    return claim


class Fault(NamedTuple):
    """An error on its way to other ranks."""

    rank: int
    kind: str
    message: str
    path: str | None = None
    tensor: str | None = None

    @classmethod
    def of(cls, rank: int, error: BaseException) -> "Fault":
        if not isinstance(error, CheckpointError):
            return cls(rank, StorageError.__name__, repr(error))
        kind = next(each for each in type(error).__mro__ if each.__module__ == errors.__name__)
        return cls(rank, kind.__name__, error.message, error.path, error.tensor)

    def error(self) -> CheckpointError:
        kind: type[CheckpointError] = getattr(errors, self.kind)
        return kind(f"on rank {self.rank}: {self.message}", path=self.path, tensor=self.tensor)


class _Unpickler(pickle.Unpickler):
    """Anyone who can reach a store can write to it, so a message may hold only plain data."""

    def find_class(self, module: str, name: str) -> Any:
        kind = vars(sys.modules[module]).get(name)
        is_record = isinstance(kind, type) and issubclass(kind, tuple) and hasattr(kind, "_fields")
        if kind is range or (is_record and module.startswith(("formats.", "savedmodel."))):
            return kind
        raise StorageError(f"another rank has sent a {module}.{name}, which is no plain data.")


class Meeting:
    """One save or restore, in which every rank makes the same calls in the same order.

    Make it when the user calls, and talk inside `attending`. A rank that leaves with an error gives all the
    others that error. No wait is longer than `timeout`.
    """

    def __init__(self, job: Job, directory: str, timeout: float, step: int | None = None) -> None:
        """`step` is that of a save."""
        self.job, self._directory, self._timeout, self._step = job, directory, timeout, step
        self._subject = "restore" if step is None else f"save-{step}"
        if job.size > 1:
            job.calls[self._subject] += 1
        self._name = f"{self._subject}/{job.calls[self._subject]}"
        self._token: bytes | None = None  # rank 0's, or after a failed greeting the last that was seen
        self._round, self.has_failed = 0, False

    @property
    def is_leader(self) -> bool:
        return self.job.rank == 0

    @contextlib.contextmanager
    def attending(self) -> Iterator[None]:
        with self.sharing_errors():
            yield
        self.part()

    def part(self) -> None:
        """Rank 0 may host the store, so it stays until the others have had its last message."""
        self._timeout = min(self._timeout, _PARTING_SECONDS)
        with contextlib.suppress(CheckpointError):
            self.gather(None)

    @contextlib.contextmanager
    def sharing_errors(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if self.job.size > 1 and not self.has_failed:
                self.has_failed, self._timeout = True, min(self._timeout, _PARTING_SECONDS)
                with contextlib.suppress(CheckpointError), self._store():
                    pass  # the greeting, whose failure must not hold the error back
                with contextlib.suppress(CheckpointError):
                    self._send("fault", Fault.of(self.job.rank, error))
            raise

    def gather(self, value: _T) -> list[_T]:
        """Each rank's value on rank 0, and none elsewhere."""
        self._round += 1
        if self.is_leader:
            return [value, *(self._receive(rank, rank) for rank in range(1, self.job.size))]
        self._send(f"{self._round}/{self.job.rank}", value)
        return []

    def scatter(self, values: Sequence[_T] = ()) -> _T:
        """This rank's item of rank 0's values."""
        self._round += 1
        if not self.is_leader:
            value: _T = self._receive(0, self.job.rank)
            return value
        for rank in range(1, self.job.size):
            self._send(f"{self._round}/{rank}", values[rank])
        return values[0]

    def broadcast(self, value: _T) -> _T:
        return self.scatter([value] * self.job.size)

    def barrier(self) -> None:
        self.gather(None)
        self.broadcast(None)

    @contextlib.contextmanager
    def _store(self) -> Iterator[_Store]:
        assert self.job.store
        try:
            if self._token is None:
                self._token = self.job.leaders_token or b""
                if not self._token:
                    self._token = self.job.leaders_token = self._greet(self.job.store)
            yield _Scope(self.job.store, self._token)
        except RuntimeError as error:
            reason = str(error).partition("\n")[0]
            problem = f"the job's store cannot be reached, so its host has probably ended: {reason}"
            raise StorageError(problem, path=self._directory) from error

    def _greet(self, store: _Store) -> bytes:
        """Rank 0's token. The posted one may be stale, so a rank trusts only an answer to its own."""
        job, board = self.job, _Scope(store, b"all")
        if self.is_leader:
            self._token = job.token
            board.put("leader", job.token)
            for rank in range(1, job.size):
                guests = (_Scope(store, job.token).peek(f"hello/{rank}") for _ in self._looks(rank))
                _Scope(store, next(filter(None, guests))).put("welcome", job.token)
            return job.token
        looks = self._looks(0)
        while not (answer := _Scope(store, job.token).peek("welcome")):
            next(looks)
            if (posted := board.peek("leader")) and posted != self._token:
                self._token = posted
                _Scope(store, posted).put(f"hello/{job.rank}", job.token)
        return answer

    def _looks(self, sender: int) -> Iterator[float]:
        """Paces a wait for a rank, and gives the seconds that have passed."""
        started, waited = time.monotonic(), 0.0
        while waited <= self._timeout:
            time.sleep(min(max(waited / 16, _LEAST_PAUSE), _MOST_PAUSE))
            yield (waited := time.monotonic() - started)
        who = f"rank {sender}" if sender or self.job.size == 2 else "rank 0, or a rank that it waits for,"
        raise StorageError(
            f"{who} did not answer within {self._timeout:g} s. It has died, has not made this call, or needs "
            "a longer timeout=.",
            path=self._directory,
        )

    def _send(self, label: str, value: object) -> None:
        """The first chunk goes last, and says how many there are."""
        data, key = pickle.dumps(value), f"{self._name}/{label}"
        first, *rest = (data[at : at + _CHUNK_BYTES] for at in range(0, len(data), _CHUNK_BYTES))
        with self._store() as store:
            for number, chunk in enumerate(rest):
                store.put(f"{key}+{number}", chunk)
            store.put(key, len(rest).to_bytes(4) + first)

    def _receive(self, sender: int, follower: int) -> Any:
        key = f"{self._name}/{self._round}/{follower}"
        with self._store() as store:
            head = store.peek(key) or self._wait(store, key, sender)
            keys = [f"{key}+{number}" for number in range(int.from_bytes(head[:4]))]
            data = b"".join([head[4:], *(store.peek(each) or b"" for each in keys)])
            for each in (key, *keys):
                store.delete(each)
        return _Unpickler(io.BytesIO(data)).load()

    def _wait(self, store: _Store, key: str, sender: int) -> bytes:
        """A rank that waits long in a save says for which step, which shows up a rank that has skipped it."""
        looks, saving, is_late = self._looks(sender), f"saving/{self._directory!a}/", False
        try:
            while True:
                waited = next(looks)
                if self._step is not None and waited > _LATE_SECONDS and not is_late:
                    is_late = True
                    store.put(f"{saving}{self.job.rank}", b"%d" % self._step)
                # These are read first, since the message may come just before them.
                other_step = int(store.peek(f"{saving}{sender}") or -1) if is_late else -1
                fault = store.peek(f"{self._name}/fault")
                if head := store.peek(key):
                    return head
                if fault:
                    self.has_failed = True
                    raise _Unpickler(io.BytesIO(fault[4:])).load().error()
                if self._step is not None and other_step > self._step:
                    problem = f"rank {sender} has gone on to step {other_step} without step {self._step}."
                    raise MismatchError(f"{problem} Save each step on every rank.", path=self._directory)
        finally:
            if is_late:
                store.put(f"{saving}{self.job.rank}", b"-1")
