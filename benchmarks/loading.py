"""Whole restores beside the limit and every peer: warm, evicted, cast, and into touched memory."""

import shutil
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import formats
from benchmarks import loaders, portable, workloads
from benchmarks.harness import MIB, Contender, Process, Row, Timings, evict, race, ratios, warm

OURS, LIMIT, RESTORE_V2 = "savedmodel", "bare preadv", "RestoreV2"
_SAFETENSORS = ("safetensors (mmap)", "safetensors (pread)")
_WARM_LEADS = {"h5py": 1.0, RESTORE_V2: 1.5}  # over any other peer it is 2.5


def run(directory: Path, repeats: int) -> list[Row]:
    rows = []
    for name, measure in {"gpt2": _real, "many": _many, "large": _big, "table": _big}.items():
        with Process() as process:
            process(_write, directory / name, getattr(workloads, name))
        print(f"measuring {name}", file=sys.stderr)
        rows += measure(name, directory / name, repeats)
        shutil.rmtree(directory / name)
    return rows


def _write(directory: Path, make: Callable[[], workloads.Arrays]) -> None:
    arrays = make()
    for file in (loaders.BUNDLE, loaders.SAFETENSORS, loaders.HDF5):
        formats.write(directory / file, arrays)
    if make is not workloads.many:
        loaders.write_orbax(directory, arrays)


def _peers(directory: Path) -> dict[str, Contender]:
    return {
        RESTORE_V2: partial(loaders.restore_v2, directory),
        "h5py": partial(loaders.h5py, directory),
        _SAFETENSORS[0]: partial(loaders.safetensors, directory, "mmap"),
        _SAFETENSORS[1]: partial(loaders.safetensors, directory, "pread"),
        "Run:ai Model Streamer": partial(loaders.model_streamer, directory),
        "fastsafetensors": partial(loaders.fastsafetensors, directory),
        "Orbax": partial(loaders.orbax, directory),
    }


def _field(directory: Path) -> dict[str, Contender]:
    return {OURS: partial(loaders.ours, directory), LIMIT: partial(loaders.limit, directory)} | _peers(
        directory
    )


def _format_of(contender: str) -> str:
    """The subdirectory that it reads."""
    if "safetensors" in contender or "Streamer" in contender:
        return "safetensors"
    return {"h5py": "hdf5", "from HDF5": "hdf5", "Orbax": "orbax"}.get(contender, "bundle")


def _race_warm(contenders: dict[str, Contender], directory: Path, repeats: int) -> dict[str, Timings]:
    return race(contenders, repeats, before_each=lambda name: warm(directory / _format_of(name)))


def _over_limit(case: str, times: dict[str, Timings], name: str, at_most: float | None) -> Row:
    samples = ratios(times[name].seconds, times[LIMIT].seconds)
    return Row(
        f"{case}: time over {LIMIT}",
        samples,
        at_most=at_most,
        note=f"{times[name].note}, {times[LIMIT].note}",
    )


def _lead(case: str, times: dict[str, Timings], peer: str, at_least: float | None, name: str = OURS) -> Row:
    note = f"{times[name].note}, {times[peer].note}; its peak {max(times[peer].extra_bytes) / MIB:+z,.0f} MiB"
    return Row(
        f"{case}: speed over {peer}",
        ratios(times[peer].seconds, times[name].seconds),
        at_least=at_least,
        note=note,
    )


def _memory(case: str, timings: list[Timings]) -> Row:
    worst = [max(each) / MIB for each in zip(*(each.extra_bytes for each in timings), strict=True)]
    return Row(f"{case}: peak memory over the result", worst, " MiB", at_most=100)


def _big(name: str, directory: Path, repeats: int) -> list[Row]:
    variants = {
        "from safetensors": partial(loaders.ours, directory, loaders.SAFETENSORS),
        "from HDF5": partial(loaders.ours, directory, loaders.HDF5),
    }
    into = {"into": partial(loaders.ours_into, directory)}
    times = _race_warm(_field(directory) | variants | into, directory, repeats)
    rows = [_over_limit(f"{name}, warm", times, OURS, 1.25)]
    rows += [_over_limit(f"{name}, warm, {variant}", times, variant, 1.25) for variant in variants]
    rows += [_over_limit(f"{name}, warm, into touched memory", times, "into", 1.0)]
    rows += [_lead(f"{name}, warm", times, peer, _WARM_LEADS.get(peer, 2.5)) for peer in _peers(directory)]
    ours = [times[each] for each in (OURS, *variants)]
    for dtype, truncate, lead in (("bfloat16", True, 4), ("bfloat16", False, 2), ("float16", False, 2)):
        contenders = {
            OURS: partial(loaders.ours, directory, dtype=dtype, truncate=truncate),
            f"{RESTORE_V2} and Cast": partial(loaders.restore_v2, directory, dtype, truncate),
        }
        cast = _race_warm(contenders, directory, repeats)
        case = f"{name}, {'truncating' if truncate else 'rounding'} to {dtype}"
        rows.append(_lead(case, cast, f"{RESTORE_V2} and Cast", lead))
        ours.append(cast[OURS])
    cold = race(_field(directory), repeats, before_each=lambda _: evict(directory))
    rows += [_over_limit(f"{name}, evicted", cold, OURS, 1.15)]
    rows += [_lead(f"{name}, evicted", cold, peer, 1.0) for peer in _peers(directory)]
    return [*rows, _memory(f"{name}, worst of these", [*ours, cold[OURS]])]


def _real(name: str, directory: Path, repeats: int) -> list[Row]:
    times = _race_warm(_field(directory), directory, repeats)
    leads = [_lead(f"{name}, warm", times, peer, None) for peer in _peers(directory)]
    return [_over_limit(f"{name}, warm", times, OURS, None), *leads, _memory(name, [times[OURS]])]


def _many(name: str, directory: Path, repeats: int) -> list[Row]:
    peers = {peer: _peers(directory)[peer] for peer in (RESTORE_V2, *_SAFETENSORS)}
    ours = {
        OURS: partial(loaders.ours, directory),
        "from safetensors": partial(loaders.ours, directory, loaders.SAFETENSORS),
        "without kernels": partial(portable.ours_without_kernels, directory),
    }
    times = _race_warm(ours | peers, directory, repeats)
    rows = [_lead(name, times, peer, 1.0) for peer in peers]
    fastest = min(peers, key=lambda peer: sorted(times[peer].seconds)[repeats // 2])
    rows.append(_lead(f"{name}, without kernels", times, fastest, 0.5, "without kernels"))
    rows += [
        _lead(f"{name}, from safetensors", times, peer, None, "from safetensors") for peer in _SAFETENSORS
    ]
    return [*rows, _memory(name, [times[each] for each in ours])]
