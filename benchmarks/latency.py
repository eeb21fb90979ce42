"""What a reader, an event loop and a shell feel, and how time grows with the job."""

import asyncio
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import formats
import restore
from benchmarks import loaders, workloads
from benchmarks.harness import Process, Row, race, ratios, touch_free_memory, warm

_TICK_SECONDS = 0.001


def run(directory: Path, repeats: int) -> list[Row]:
    path = directory / "large" / loaders.BUNDLE
    formats.write(path, workloads.large())
    with Process() as process:
        waits, delays = (
            [process(_when_warm, measure, path) for _ in range(repeats + 1)][1:]
            for measure in (_first_and_all, _loop_delay)
        )
    commands = (
        [str(Path(sys.executable).with_name("savedmodel")), "inspect", str(path)],
        [sys.executable, "-c", "import numpy"],
    )
    inspect, baseline = zip(*[list(map(time_process, commands)) for _ in range(repeats + 1)][1:], strict=True)
    note = f"{statistics.median(inspect) * 1000:.0f} ms, {statistics.median(baseline) * 1000:.0f} ms"
    return [
        _first_tensor_share(*zip(*waits, strict=True)),
        Row("large: p99 delay of an event loop meanwhile", delays, " ms", at_most=5),
        Row(
            "large: `savedmodel inspect` over importing NumPy",
            ratios(inspect, baseline),
            at_most=3,
            note=note,
        ),
        _growth("ten times the bytes", directory / "bytes", workloads.table, 200_000, repeats),
        _growth("ten times the tensors", directory / "tensors", workloads.many, 20_000, repeats),
    ]


def time_process(command: list[str]) -> float:
    started = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True)
    return time.perf_counter() - started


def _when_warm(measure: Callable[[Path], object], path: Path) -> object:
    warm(path.parent)
    touch_free_memory()
    return measure(path)


def _first_tensor_share(first: Sequence[float], whole: Sequence[float]) -> Row:
    return Row(
        "large: its last small tensor, awaited first, in the whole restore's time",
        [100 * share for share in ratios(first, whole)],
        "%",
        at_most=2,
        note=f"{statistics.median(first) * 1000:.1f} ms, {statistics.median(whole) * 1000:.0f} ms",
    )


def _first_and_all(path: Path) -> tuple[float, float]:
    async def measure() -> tuple[float, float]:
        started = time.perf_counter()
        tensors = await restore.load_async(path)
        await tensors[workloads.LAST_TENSOR]
        first = time.perf_counter() - started
        await tensors
        return first, time.perf_counter() - started

    return asyncio.run(measure())


def _loop_delay(path: Path) -> float:
    """The p99 lateness, in milliseconds, of a task that asks to be woken every millisecond."""

    async def measure() -> float:
        async def read() -> restore.Tensors:
            tensors = await restore.load_async(path)
            await tensors
            return tensors

        reading, delays = asyncio.create_task(read()), []
        while not reading.done():
            due = time.perf_counter() + _TICK_SECONDS
            await asyncio.sleep(_TICK_SECONDS)
            delays.append(time.perf_counter() - due)
        return 1000 * statistics.quantiles(delays, n=100, method="inclusive")[-1]

    return asyncio.run(measure())


def _growth(
    case: str, directory: Path, make: Callable[[int], workloads.Arrays], size: int, repeats: int
) -> Row:
    contenders = {}
    for factor in (1, 10):
        formats.write(directory / str(factor) / loaders.BUNDLE, make(size * factor))
        contenders[str(factor)] = partial(_restore_uncompared, directory / str(factor))
    times = race(contenders, repeats, before_each=lambda name: warm(directory / name))
    note = f"{times['10'].note}, {times['1'].note}"
    return Row(f"{case}: time", ratios(times["10"].seconds, times["1"].seconds), at_most=12, note=note)


def _restore_uncompared(directory: Path) -> Callable[[], object]:
    # In a list, because the harness expects mappings to be equal.
    return lambda: [restore.load(directory / loaders.BUNDLE).result()]
