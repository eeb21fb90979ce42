"""How a variable is named."""

import operator
import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self, TypeAlias

from formats.dtypes import DType, DTypeLike, Shape, as_dtype, dtype_name
from formats.errors import MismatchError

Key: TypeAlias = tuple[str, str]
DEFAULT_CONTAINER = "localhost"


def make_key(container: str, shared_name: str) -> Key:
    return container or DEFAULT_CONTAINER, shared_name


@dataclass(frozen=True, eq=False, init=False, repr=False)
class VarHandle:
    """Handles with equal container and shared name are one variable. An empty container is `localhost`."""

    container: str
    shared_name: str
    dtype: DType
    shape: Shape

    def __init__(self, container: str, shared_name: str, dtype: DTypeLike, shape: Iterable[int]) -> None:
        if not isinstance(container, str) or not isinstance(shared_name, str):
            raise TypeError(f"container and shared_name must be str, not {container!r} and {shared_name!r}")
        sizes = tuple(-1 if size is None else operator.index(size) for size in shape)
        if min(sizes, default=0) < 0:
            raise MismatchError(f"variable {shared_name!r} needs a fully known shape, not {shape}.")
        self.__dict__.update(container=container, shared_name=shared_name, dtype=as_dtype(dtype), shape=sizes)

    @classmethod
    def anonymous(cls, dtype: DTypeLike, shape: Iterable[int]) -> Self:
        """A handle that equals no other."""
        return cls("Anonymous", os.urandom(16).hex(), dtype, shape)

    @property
    def name(self) -> str:
        return f"{self.container}__{self.shared_name}"

    @property
    def key(self) -> Key:
        return make_key(self.container, self.shared_name)

    def __eq__(self, other: object) -> bool:
        return self.key == other.key if isinstance(other, VarHandle) else NotImplemented

    def __hash__(self) -> int:
        return hash(self.key)

    def __repr__(self) -> str:
        return (
            f"VarHandle({self.container!r}, {self.shared_name!r}, {dtype_name(self.dtype)!r}, {self.shape})"
        )
