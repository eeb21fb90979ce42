"""Whole restores beside the limit and every peer: warm, evicted, cast, mapped, and beside a busy caller."""

import contextlib
import functools
import shutil
import statistics
import sys
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import formats
from benchmarks import loaders, portable, workloads
from benchmarks.harness import MIB, Contender, Process, Row, Timings, evict, race, ratios, warm

OURS, LIMIT, RESTORE_V2 = "savedmodel", "bare preadv", "RestoreV2"
_SAFETENSORS = ("safetensors (mmap)", "safetensors (pread)")
_MAPPING_PEERS = {"safetensors for PyTorch": loaders.safetensors_torch, "ztensor": loaders.ztensor}
_WARM_LEADS = {"h5py": 1.0, RESTORE_V2: 1.5}  # over any other peer it is 2.5

Times = Mapping[str, Timings]


def run(directory: Path, repeats: int) -> list[Row]:
    rows = []
    with contextlib.ExitStack() as stack:
        process_of = functools.cache(lambda name: stack.enter_context(Process()))
        for name, measure in {"large": _big, "table": _big, "gpt2": _real, "many": _many}.items():
            print(f"measuring {name}", file=sys.stderr)
            process_of("Orbax")(_write, directory / name, getattr(workloads, name))
            rows += measure(_Workload(name, directory / name, repeats, process_of))
            shutil.rmtree(directory / name)
    return rows


def _write(directory: Path, make: Callable[[], workloads.Arrays]) -> None:
    arrays = make()
    for file in (loaders.BUNDLE, loaders.SAFETENSORS, loaders.HDF5):
        formats.write(directory / file, arrays)
    if make is not workloads.many:
        loaders.write_orbax(directory, arrays)


class _Workload:
    def __init__(
        self, name: str, directory: Path, repeats: int, process_of: Callable[[str], Process]
    ) -> None:
        self.name, self.directory = name, directory
        self._race = partial(race, repeats=repeats, process_of=process_of)
        self.peers = {
            RESTORE_V2: self.loader(loaders.restore_v2),
            "h5py": self.loader(loaders.h5py),
            _SAFETENSORS[0]: self.loader(loaders.safetensors, "mmap"),
            _SAFETENSORS[1]: self.loader(loaders.safetensors, "pread"),
            "Run:ai Model Streamer": self.loader(loaders.model_streamer),
            "fastsafetensors": self.loader(loaders.fastsafetensors),
            "Orbax": self.loader(loaders.orbax),
        }
        self.pair = {OURS: self.loader(loaders.ours), LIMIT: self.loader(loaders.limit)}

    def loader(self, make: Callable[..., object], *args: object, **options: object) -> Contender:
        return partial(make, self.directory, *args, **options)

    def warm(self, contenders: Mapping[str, Contender]) -> Times:
        return self._race(contenders, before_each=lambda name: warm(self.directory / _format_of(name)))

    def evicted(self, contenders: Mapping[str, Contender]) -> Times:
        return self._race(contenders, before_each=lambda _: evict(self.directory))


def _format_of(contender: str) -> str:
    """The subdirectory that it reads."""
    if any(word in contender for word in ("safetensors", "Streamer", "ztensor", "mmap")):
        return "safetensors"
    return {"h5py": "hdf5", "Orbax": "orbax"}.get(contender, "bundle")


def _time_over(case: str, times: Times, name: str, at_most: float, other: str = LIMIT) -> Row:
    samples, note = (
        ratios(times[name].seconds, times[other].seconds),
        f"{times[name].note}, {times[other].note}",
    )
    return Row(f"{case}: time over {other}", samples, at_most=at_most, note=note)


def _lead(case: str, times: Times, peer: str, at_least: float | None) -> Row:
    samples, note = (
        ratios(times[peer].seconds, times[OURS].seconds),
        f"{times[OURS].note}, {times[peer].note}",
    )
    return Row(case, samples, at_least=at_least, note=note, peer=peer)


def _fastest(times: Times, names: Mapping[str, object]) -> str:
    return min(names, key=lambda name: statistics.median(times[name].seconds))


def _memory(case: str, timings: list[Timings]) -> Row:
    worst = [max(each) / MIB for each in zip(*(each.extra_bytes for each in timings), strict=True)]
    return Row(f"{case}: peak memory over the result", worst, " MiB", at_most=32)


def _big(workload: _Workload) -> list[Row]:
    name, loader = workload.name, workload.loader
    variants = {
        "a busy caller": (loader(loaders.ours_while_busy), 1.8),
        "`into=` touched memory": (loader(loaders.ours_into), 1.0),
        "`mmap=True`": (loader(loaders.ours_mapped, True), 0.55),
    }
    mapping = {peer: loader(make) for peer, make in _MAPPING_PEERS.items()}
    others = {case: contender for case, (contender, _) in variants.items()} | mapping
    times = workload.warm(
        workload.pair | workload.peers | others | {"mmap": loader(loaders.ours_mapped, False)}
    )
    rows = [_time_over(name, times, OURS, 1.12)]
    rows += [_time_over(f"{name}, {case}", times, case, target) for case, (_, target) in variants.items()]
    rows += [_time_over(f"{name}, `mmap=True, verify=False`", times, "mmap", 1.5, _fastest(times, mapping))]
    rows += [_lead(name, times, peer, _WARM_LEADS.get(peer, 2.5)) for peer in workload.peers]
    cast_rows, cast_timings = _casts(workload)
    cold = workload.evicted(workload.pair | workload.peers)
    rows += [*cast_rows, _time_over(f"{name}, evicted", cold, OURS, 1.1)]
    rows += [_lead(f"{name}, evicted", cold, peer, 1.0) for peer in workload.peers]
    return [*rows, _memory(f"{name}, worst of these", [times[OURS], *cast_timings, cold[OURS]])]


def _casts(workload: _Workload) -> tuple[list[Row], list[Timings]]:
    name, loader, options = workload.name, workload.loader, {"dtype": "bfloat16", "truncate": True}
    times = workload.warm(
        {
            OURS: loader(loaders.ours, **options),
            "a busy caller": loader(loaders.ours_while_busy, **options),
            RESTORE_V2: loader(loaders.restore_v2, **options),
            LIMIT: workload.pair[LIMIT],
        }
    )
    lead = _lead("", times, RESTORE_V2, 4.5)
    case = f"{name}, truncating to bfloat16"
    return [
        Row(f"{case}: speed over RestoreV2 and Cast", lead.samples, at_least=lead.at_least, note=lead.note),
        _time_over(f"{case}, a busy caller", times, "a busy caller", 1.8),
    ], [times[OURS]]


def _real(workload: _Workload) -> list[Row]:
    times = workload.warm({OURS: workload.pair[OURS]} | workload.peers)
    return [_lead(workload.name, times, peer, None) for peer in workload.peers]


def _many(workload: _Workload) -> list[Row]:
    name, peers = workload.name, {peer: workload.peers[peer] for peer in (RESTORE_V2, *_SAFETENSORS)}
    without = {"without a compiler": workload.loader(portable.ours_without_kernels)}
    times = workload.warm(workload.pair | peers | without)
    return [
        _time_over(name, times, OURS, 3),
        *(_lead(name, times, peer, 1.0) for peer in peers),
        _time_over(f"{name}, without a compiler", times, "without a compiler", 2, _fastest(times, peers)),
        _memory(name, [times[OURS]]),
    ]
