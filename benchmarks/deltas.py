"""Deltas of `large`: their size, writing one, restoring a chain, and a swap from a bucket."""

import os
import shutil
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from obstore.store import S3Store

import formats
import restore
from benchmarks import workloads
from benchmarks.harness import MIB, Process, Row, race, ratios, status_bytes, warm
from benchmarks.workloads import Arrays
from tests.minio import point_at, running_minio
from tests.proxy import Proxy
from tests.savedmodel.service.harness import Server, until

_CHAIN = 10
_STEP = 1.75e-4  # of a tensor's deviation
_MOST_SLOW_ROUNDS = 3
_LATENCY_SECONDS = 0.03
_BUCKET = "benchmark"
_TABLE_ROWS = 501_000
_BASE = "0.safetensors"


def run(directory: Path, repeats: int) -> list[Row]:
    rows = _writing_and_restoring(directory / "rows", repeats)
    shutil.rmtree(directory / "rows")
    with Process() as process:
        _, size = process(_write_chain, directory / "elements", "bfloat16", _step_elements)
    name = "a delta of large in bfloat16, 1% to 2% moved by a small step: bytes for each changed element"
    rows.append(Row(name, [size], " B", at_most=1.6))
    rows.append(_chain(directory / "elements", repeats, "bfloat16 deltas by elements"))
    shutil.rmtree(directory / "elements")
    return rows + _swaps(directory, min(repeats, _MOST_SLOW_ROUNDS))


def _change_rows(arrays: Arrays, seed: int) -> int:
    """Flip the lowest bit in 1% of each tensor's rows. Returns how many elements have changed."""
    random, count = np.random.default_rng(seed), 0
    for array in arrays.values():
        rows = random.choice(len(array), round(len(array) / 100), replace=False, shuffle=False)
        array.view(f"u{array.itemsize}")[rows] ^= 1
        count += array[rows].size
    return count


def _step_elements(arrays: Arrays, seed: int) -> int:
    """Add a step to every weight, so small that rounding undoes it in all but 1% to 2%. Returns how many."""
    largest, count = max(each.size for each in arrays.values()), 0
    steps = np.random.default_rng(seed).standard_normal(largest, np.float32) * _STEP
    for name, old in arrays.items():
        exact = restore.cast(old, "float32")
        scale = exact.reshape(-1)[:4096].std()
        arrays[name] = restore.cast(exact + scale * steps[: old.size].reshape(old.shape), "bfloat16")
        count += np.count_nonzero(arrays[name].view("u2") != old.view("u2"))
    assert 0.01 < count / sum(each.size for each in arrays.values()) < 0.02
    return count


def _write_chain(directory: Path, dtype: str, change: Callable[[Arrays, int], int]) -> tuple[float, float]:
    """Returns the first delta's size, as a percentage of the whole and in bytes for each changed element."""
    arrays, counts = {name: restore.cast(array, dtype) for name, array in workloads.large().items()}, []
    formats.write(base := directory / _BASE, arrays)
    for number in range(1, _CHAIN + 1):
        counts.append(change(arrays, number))
        formats.write(path := directory / f"{number}.delta", arrays, base=base)
        base = path
    formats.write(directory / "whole.safetensors", arrays)
    size = (directory / "1.delta").stat().st_size
    return 100 * size / (directory / _BASE).stat().st_size, size / counts[0]


def _restoring(path: Path) -> Callable[[], Any]:
    return lambda: restore.load(path).result()


def _chain(directory: Path, repeats: int, deltas: str) -> Row:
    contenders = {
        "chain": partial(_restoring, directory / f"{_CHAIN}.delta"),
        "whole": partial(_restoring, directory / "whole.safetensors"),
    }
    warm(directory)
    chain, whole = race(contenders, repeats).values()
    return Row(
        f"restoring a chain of {_CHAIN} {deltas}, over the whole",
        ratios(chain.seconds, whole.seconds),
        at_most=1.5,
        note=f"{chain.note}, {whole.note}",
    )


def _saving(path: Path, base: Path | None) -> Callable[[], Any]:
    arrays = workloads.large()
    _change_rows(arrays, 1)
    return lambda: formats.write(path, arrays, base=base)


def _writing_and_restoring(directory: Path, repeats: int) -> list[Row]:
    with Process() as process:
        size, _ = process(_write_chain, directory, "float32", _change_rows)
    chain = _chain(directory, repeats, "such deltas")
    (directory / "whole.safetensors").unlink()
    out = directory / "out"

    def clear(_: str) -> None:
        shutil.rmtree(out, ignore_errors=True)
        os.sync()
        warm(directory)

    contenders = {
        "delta": partial(_saving, out / "model.delta", directory / _BASE),
        "whole": partial(_saving, out / "model.safetensors", None),
    }
    delta, whole = race(contenders, min(repeats, _MOST_SLOW_ROUNDS), clear).values()
    return [
        Row("a delta of large with 1% of the rows changed: size", [size], "%", at_most=1.2),
        Row(
            "writing it, base in the page cache, over a whole synced save",
            ratios(delta.seconds, whole.seconds),
            at_most=0.75,
            note=f"{delta.note}, {whole.note}",
        ),
        chain,
    ]


def _write_versions(count: int) -> int:
    """Version 1 is `large` and a table, and each of the next is a delta. Returns the table's bytes."""
    table = workloads.table(_TABLE_ROWS)
    arrays = workloads.large() | table
    formats.write(base := "versions/1/model.safetensors", arrays)
    for number in range(2, count + 2):
        _change_rows(table, number)
        formats.write(path := f"versions/{number}/model.delta", arrays, base=base)
        base = path
    return table["table"].nbytes


def _swaps(directory: Path, repeats: int) -> list[Row]:
    with (
        running_minio(directory) as minio,
        Proxy(minio.port, _LATENCY_SECONDS) as proxy,
        pytest.MonkeyPatch.context() as environment,
    ):
        with Process() as process:
            process(os.chdir, directory)
            table_bytes = process(_write_versions, repeats)
        whole, client = directory / "versions/1/model.safetensors", minio.client()
        client.create_bucket(Bucket=_BUCKET)
        point_at(minio.endpoint, environment)
        store = S3Store(_BUCKET, client_options={"allow_http": True})

        def swap(number: int, source: Path) -> tuple[float, int]:
            """The seconds from the start of its load until it is live, and the bytes fetched."""
            proxy.requests.clear()
            key = f"m/{number}/{source.name}"
            if source == whole and number > 1:
                client.copy_object(Bucket=_BUCKET, Key=key, CopySource=f"{_BUCKET}/m/1/{source.name}")
            else:
                with source.open("rb") as file:
                    store.put(key, file)
            until(lambda: server.logged("live", version=number))
            seconds = float(server.logged("live", version=number)[0]["message"].split()[-2])
            found = [each for each in proxy.requests if each.target.endswith((".delta", ".safetensors"))]
            return seconds, sum(len(each.range or ()) for each in found)

        point_at(proxy.endpoint, environment)
        # The cap on the rate would only slow the whole swap.
        with Server(f"s3://{_BUCKET}", "--load-rate", 0, poll=0.2) as server:
            swap(1, whole)
            seconds, fetched = [], []
            before = status_bytes("VmRSS", server.process.pid)
            for number in range(2, repeats + 2):
                delta = directory / f"versions/{number}/model.delta"
                took, nbytes = swap(number, delta)
                seconds.append(took)
                fetched.append(nbytes / delta.stat().st_size)
                until(partial(server.logged, "freed", version=number - 1))
            grown = [(status_bytes("VmHWM", server.process.pid) - before - table_bytes) / MIB]
            whole_seconds, _ = swap(repeats + 2, whole)
    return [
        Row(
            "a swap from MinIO, 30 ms a request, of large and a table with 1% of its rows changed: "
            "bytes fetched, over the delta",
            fetched,
            at_most=1.5,
        ),
        Row(
            "the same: speed over a whole swap",
            [whole_seconds / each for each in seconds],
            at_least=5,
            note=f"{statistics.median(seconds) * 1000:,.0f} ms, {whole_seconds * 1000:,.0f} ms",
        ),
        Row("the same: peak memory beyond one version and a second table", grown, " MiB", at_most=256),
    ]
