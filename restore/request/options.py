"""The options that every entry point which restores takes."""

from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal, TypeAlias, TypedDict

from formats.dtypes import Array
from formats.errors import nearest
from formats.layout.index import Piece
from restore.runtime.trace import Trace

Overflow: TypeAlias = Literal["warn", "error", "ignore"]


class RestoreOptions(TypedDict, total=False):
    """For `**options: Unpack[RestoreOptions]`."""

    verify: bool
    workers: int | None
    memory_limit: int | None
    max_bytes_per_second: float | None
    overflow: Overflow
    mmap: bool


@dataclass(frozen=True, kw_only=True)
class Options:
    """`RestoreOptions`, and those that only this project's own layers set."""

    verify: bool = True
    workers: int | None = None
    memory_limit: int | None = None
    max_bytes_per_second: float | None = None
    overflow: Overflow = "error"
    mmap: bool = False
    writable: bool = False
    as_bits: bool = False
    """Results of a type that NumPy lacks may be integers of its size, which spares importing `ml_dtypes`."""
    trace: Trace | None = None
    count_non_finite: bool = False
    convert: Callable[[Array], Any] | None = None
    """Makes what a future gives from its verified array, on a worker."""
    on_checksum: Callable[[str, Piece, int], bool] | None = None
    """Gets each stored name, piece and computed checksum, and returns whether it has taken over the check."""

    @classmethod
    def of(cls, given: RestoreOptions, **internal: Any) -> "Options":
        """From a public function's `**options`, which must not reach the other fields."""
        if unknown := sorted(given.keys() - RestoreOptions.__optional_keys__):
            known = RestoreOptions.__annotations__
            raise TypeError(f"got an unexpected keyword argument {unknown[0]!r}{nearest(unknown[0], known)}")
        return cls(**given, **internal)

    def __post_init__(self) -> None:
        for option in ("workers", "memory_limit", "max_bytes_per_second"):
            if not isinstance(value := getattr(self, option), Real | None):
                raise TypeError(f"{option} must be a number, not {value!r}")
        if self.workers is not None and not self.workers >= 1:
            raise ValueError(f"workers must be at least 1, not {self.workers}")
        if self.memory_limit is not None and not self.memory_limit >= 0:
            raise ValueError(f"memory_limit must be a number of bytes, not {self.memory_limit}")
        if self.max_bytes_per_second is not None and not self.max_bytes_per_second > 0:
            raise ValueError(f"max_bytes_per_second must be positive, not {self.max_bytes_per_second}")
        if self.overflow not in ("warn", "error", "ignore"):
            raise ValueError(f"overflow must be 'warn', 'error' or 'ignore', not {self.overflow!r}")
