"""Loads of another tool's sharded safetensors under a SHA256SUMS: the first, and each later one."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import formats
import restore
from benchmarks import workloads
from benchmarks.harness import Process, Row, race, ratios, warm
from restore.runtime.pool import LOCAL_POOL

_SHARDS = 4


def run(directory: Path, repeats: int) -> list[Row]:
    rows = []
    for name in ("large", "many"):
        theirs, ours, cache = (directory / name / each for each in ("theirs", "ours", "cache"))
        with Process() as process:
            process(_write, theirs, ours, getattr(workloads, name))
        times = race(
            {
                "hashing": partial(_hasher, theirs),
                "first": partial(_loader, theirs, cache / "first"),
                "later": partial(_loader, theirs, cache / "later"),
                "own": partial(_loader, ours, cache / "own"),
            },
            repeats,
            before_each=partial(_prepare, directory / name),
        )
        for case, other, words, at_most in (
            ("first", "hashing", "hashing on as many threads", 1.25 if name == "large" else None),
            ("later", "own", "our checksummed safetensors", 1.15),
        ):
            samples = ratios(times[case].seconds, times[other].seconds)
            label = f"{name}, {case} load with a SHA256SUMS: time over {words}"
            rows.append(Row(label, samples, at_most=at_most, note=f"{times[case].note}, {times[other].note}"))
        shutil.rmtree(directory / name)
    return rows


def _prepare(directory: Path, contender: str) -> None:
    shutil.rmtree(directory / "cache" / "first", ignore_errors=True)
    warm(directory / ("ours" if contender == "own" else "theirs"))


def _write(theirs: Path, ours: Path, make: Callable[[], workloads.Arrays]) -> None:
    from safetensors.numpy import save_file

    arrays = make()
    shard_bytes = sum(array.nbytes for array in arrays.values()) * 102 // 100 // _SHARDS
    formats.write(ours, arrays, format="huggingface", max_shard_bytes=shard_bytes)
    theirs.mkdir()
    places = json.loads(Path(shutil.copy(ours / "model.safetensors.index.json", theirs)).read_text())
    for shard in set(places["weight_map"].values()):
        save_file(
            {key: arrays[key] for key, at in places["weight_map"].items() if at == shard}, theirs / shard
        )
    (theirs / "SHA256SUMS").write_text("".join([f"{_hash(x)}  {x.name}\n" for x in theirs.iterdir()]))


def _hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _hasher(directory: Path) -> Callable[[], object]:
    pool, files = ThreadPoolExecutor(LOCAL_POOL.default_size), sorted(directory.glob("model*"))
    return lambda: list(pool.map(_hash, files))


def _loader(directory: Path, cache: Path) -> Callable[[], object]:
    os.environ["XDG_CACHE_HOME"] = str(cache)
    return lambda: restore.load(directory).result()
