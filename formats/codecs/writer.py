"""What a format's writer offers, and what it is given."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol, Self, TypeAlias, TypeVar

from formats.checkpoint import Checkpoint
from formats.dtypes import Array
from formats.errors import MismatchError
from formats.layout.index import TensorInfo
from formats.storage import Stage
from formats.storage.cloud.faults import InterruptedUploadError

_RESTARTS = 3
_Result = TypeVar("_Result")

Reading: TypeAlias = Callable[[Iterable[int]], Iterable[Array]]
"""Gives the arrays of a save's tensors, by their positions among its infos."""


@dataclass(frozen=True)
class Feed:
    """The tensors of a save. All are described beforehand, and their arrays are pulled one at a time."""

    infos: Sequence[TensorInfo]
    read: Reading
    is_repeatable: bool = False  # `read` may be called again, and with rows in any order
    is_in_memory: bool = False  # so a writer may hold many arrays at once

    @classmethod
    def of(cls, infos: Sequence[TensorInfo], arrays: Iterable[Array] | Reading) -> Self:
        if isinstance(arrays, Sequence):
            return cls(infos, lambda rows: (arrays[row] for row in rows if row < len(arrays)), True, True)
        if not isinstance(arrays, Iterable):
            return cls(infos, arrays, True)
        remaining = iter(arrays)
        return cls(infos, lambda rows: remaining)

    @property
    def nbytes(self) -> int:
        return sum(info.nbytes for info in self.infos)

    def arrays(self) -> Iterator[Array]:
        """Each is checked against its description."""
        remaining = iter(self.read(range(len(self.infos))))
        for info in self.infos:
            array = next(remaining, None)
            if array is None or (array.dtype, array.shape) != (info.dtype, info.shape):
                found = "nothing" if array is None else f"{array.dtype} {array.shape}"
                problem = f"declared as {info.dtype} {info.shape}, but {found} was given."
                raise MismatchError(problem, tensor=info.name)
            yield array
            del array  # or it would stay alive while the next one is read

    def with_restarts(self, save: Callable[[], _Result]) -> _Result:
        """Run a save, and again if a passing fault cuts an upload and the arrays are still here."""
        for _ in range(_RESTARTS * self.is_repeatable):
            with contextlib.suppress(InterruptedUploadError):
                return save()
        return save()

    def take(self, rows: Sequence[int]) -> Self:
        infos = [self.infos[row] for row in rows]
        return replace(self, infos=infos, read=lambda inner: self.read(rows[row] for row in inner))

    def divide(
        self, max_bytes: int | None, stored_bytes: Callable[[TensorInfo], int], alignment: int = 1
    ) -> list[Self]:
        """Shards of whole tensors, in order. There is always at least one."""
        if max_bytes is None:
            return [self]
        firsts, size = [0], 0
        for row, info in enumerate(self.infos):
            size += -size % alignment + stored_bytes(info)
            if size > max_bytes and row > firsts[-1]:
                firsts.append(row)
                size = stored_bytes(info)
        return [self.take(range(*ends)) for ends in zip(firsts, [*firsts[1:], len(self.infos)], strict=True)]


class Base(NamedTuple):
    """What a delta is written over."""

    checkpoint: Checkpoint
    path: str  # by which the delta is to find it
    may_be_damaged: bool = False  # then a tensor whose base cannot be read is stored whole


class Attributes(NamedTuple):
    """HDF5's attributes, each a value and its dtype. Every group is listed, even an empty one."""

    groups: dict[str, dict[str, tuple[Any, Any]]]
    tensors: dict[str, dict[str, tuple[Any, Any]]]


@dataclass(frozen=True)
class WriteRequest:
    destination: str
    name: str  # of the destination in the stage, unless the stage is the destination
    feed: Feed
    overwrite: bool = False
    max_shard_bytes: int | None = None
    metadata: Mapping[str, str] = field(default_factory=dict)
    companions: Mapping[str, bytes] = field(default_factory=dict)  # a directory's other files, by name
    base: Base | None = None
    attributes: Attributes | None = None


class Writer(Protocol):
    """A module that writes one format. It never commits."""

    def refusal(self, info: TensorInfo, /) -> str | None:
        """Why the format cannot hold this tensor, or None if it can."""

    def write(self, stage: Stage, request: WriteRequest, /) -> Sequence[str]:
        """Create the save's files, and last the one that commits it.

        Returns the paths of the old files that are to be deleted after the commit.
        """
