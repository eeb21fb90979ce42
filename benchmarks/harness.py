"""Runs contenders in processes of their own, interleaved, and turns their times into rows."""

import contextlib
import ctypes
import gc
import math
import mmap
import multiprocessing
import os
import re
import statistics
import time
import zlib
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

MIB = 1 << 20
_TIMEOUT_SECONDS = 600
_TOUCHED_BYTES = 2 << 30


@dataclass(frozen=True)
class Row:
    """One figure, with a sample from each round, and the bound that its median must keep."""

    case: str
    samples: Sequence[float]
    unit: str = "x"
    at_most: float | None = None
    at_least: float | None = None
    note: str = ""
    peer: str = ""
    """If given, the figure is our speed over this peer's, and `case` is a column of the table of peers."""

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    @property
    def is_met(self) -> bool:
        is_too_high = self.at_most is not None and self.median > self.at_most
        return not is_too_high and not (self.at_least is not None and self.median < self.at_least)

    @property
    def shortfall(self) -> float:
        """For a row that misses its target, by what factor."""
        top, bottom = (self.at_least, self.median) if self.at_least else (self.median, self.at_most)
        return top / bottom if bottom else math.inf


def ratios(numerators: Sequence[float], denominators: Sequence[float]) -> list[float]:
    """Round by round, so that a slow minute of the machine cancels out."""
    return [top / bottom for top, bottom in zip(numerators, denominators, strict=True)]


class Process:
    """A process that stays warm. `process(function, *args)` runs a module-level function in it."""

    def __init__(self) -> None:
        os.environ.update(TF_CPP_MIN_LOG_LEVEL="3", JAX_PLATFORMS="cpu", KERAS_BACKEND="tensorflow")
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self.pid = self(os.getpid)

    def __call__(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return self._pool.submit(function, *args, **kwargs).result(_TIMEOUT_SECONDS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.pid, 9)
        self._pool.shutdown()


Contender = Callable[[], Callable[[], Any]]
"""Picklable. It does its imports and set-up, and returns what is timed.

That returns a mapping of arrays, which must equal the other contenders', or anything else, which is only
kept alive until the clock has stopped.
"""


@dataclass
class Timings:
    seconds: list[float] = field(default_factory=list)
    extra_bytes: list[int] = field(default_factory=list)  # peak memory, less the result's size

    @property
    def note(self) -> str:
        return f"{statistics.median(self.seconds) * 1000:,.4g} ms"


class _Run(NamedTuple):
    seconds: float
    extra_bytes: int
    digest: int | None


def race(
    contenders: Mapping[str, Contender],
    repeats: int,
    before_each: Callable[[str], None] | None = None,
    process_of: Callable[[str], Process] | None = None,
) -> dict[str, Timings]:
    """Time each contender `repeats` times, after a first round that only checks their values.

    `process_of` gives each its process, for a caller that keeps those from one race to the next.
    """
    timings = {name: Timings() for name in contenders}
    with contextlib.ExitStack() as stack:
        processes = {
            name: process_of(name) if process_of else stack.enter_context(Process()) for name in contenders
        }
        for name, contender in contenders.items():
            processes[name](_set_up, contender)
        digests = {}
        for round_number in range(repeats + 1):
            names = list(contenders)
            # Rotated, because a contender inherits the free pages of the one before it.
            for name in names[round_number % len(names) :] + names[: round_number % len(names)]:
                if before_each:
                    before_each(name)
                run = processes[name](_run_once, not round_number)
                if round_number:
                    timings[name].seconds.append(run.seconds)
                    timings[name].extra_bytes.append(run.extra_bytes)
                elif run.digest is not None:
                    digests[name] = run.digest
            if len(set(digests.values())) > 1:
                raise AssertionError(f"the contenders disagree on the values: {digests}")
        for process in processes.values():
            process(_set_up, dict)  # frees what the contender holds
    return timings


_timed: Callable[[], Any]


def _set_up(contender: Contender) -> None:
    global _timed
    _timed = contender()


def _run_once(wants_digest: bool) -> _Run:
    trim_allocator()
    touch_free_memory()
    Path("/proc/self/clear_refs").write_text("5")
    before = status_bytes("VmRSS")
    started = time.perf_counter()
    result = _timed()
    seconds = time.perf_counter() - started
    grown = status_bytes("VmHWM") - before
    if not isinstance(result, Mapping):
        return _Run(seconds, grown - getattr(result, "nbytes", 0), None)
    arrays = {name: np.asarray(value) for name, value in result.items()}
    digest = _digest(arrays) if wants_digest else None
    return _Run(seconds, grown - sum(array.nbytes for array in arrays.values()), digest)


def trim_allocator() -> None:
    """Make the next run take fresh memory, as a process's first load does."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)


def touch_free_memory(nbytes: int = _TOUCHED_BYTES) -> None:
    """A virtual machine's host takes idle pages back, and whoever touches them next would pay for that."""
    np.empty(nbytes, np.uint8)[:: mmap.PAGESIZE] = 1


def _digest(arrays: Mapping[str, np.ndarray]) -> int:
    digest = 0
    for name, array in sorted(arrays.items()):
        digest = zlib.crc32(f"{name} {array.dtype} {array.shape}".encode(), digest)
        digest = zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8), digest)
    return digest


def status_bytes(name: str, pid: int | str = "self", file: str = "status") -> int:
    """A figure such as VmRSS from /proc/PID/status, or Pss from `smaps_rollup`."""
    [kibibytes] = re.findall(rf"^{name}:\s+(\d+) kB", Path(f"/proc/{pid}/{file}").read_text(), re.MULTILINE)
    return int(kibibytes) << 10


def bytes_read() -> int:
    return int(Path("/proc/self/io").read_text().split()[1])


def warm(directory: Path) -> None:
    """Bring every file below a directory into the page cache, which may have dropped some since."""
    buffer = bytearray(MIB)
    for path in filter(Path.is_file, directory.rglob("*")):
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def evict(directory: Path) -> None:
    """Drop every file below a directory from the page cache."""
    for path in filter(Path.is_file, directory.rglob("*")):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
