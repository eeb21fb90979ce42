"""Saves to a MinIO on loopback, and restores from it: directly, behind a slow proxy, and from the cache."""

import contextlib
import os
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pytest

import formats
import restore
from benchmarks import workloads
from benchmarks.harness import MIB, Process, Row, race, ratios, warm
from formats import storage
from formats.storage.cloud import clients
from tests.minio import Minio, point_at, running_minio
from tests.proxy import Proxy

_LATENCY_SECONDS = 0.03
_BUCKET, _SINGLE, _BUNDLE = "benchmark", "model.safetensors", "model"
_LABELS = {_SINGLE: "safetensors", _BUNDLE: "bundle"}
_ROUND_TRIPS = {_SINGLE: 4, _BUNDLE: 5}  # they need 2 and 3, and some time between them


def run(directory: Path, repeats: int) -> list[Row]:
    with (
        running_minio(directory) as server,
        Proxy(server.port, _LATENCY_SECONDS) as proxy,
        pytest.MonkeyPatch.context() as environment,
    ):
        point_at(server.endpoint, environment)
        environment.delenv("SAVEDMODEL_CACHE", raising=False)
        server.client().create_bucket(Bucket=_BUCKET)
        saves = _race_saves(server, directory, repeats)
        gibibytes = _upload() / (1 << 30)
        direct = _race_bare_ranges(repeats)
        point_at(proxy.endpoint, environment)
        download = directory / _SINGLE
        contenders = {
            "ours": partial(_restoring, _SINGLE),
            "boto3": partial(_downloading, server, proxy.endpoint, download),
        }
        timings = race(contenders, repeats, lambda name: download.unlink(missing_ok=True))
        ours, theirs = timings["ours"], timings["boto3"]
        rows = [
            Row(
                "1 GiB from MinIO, 30 ms a request: speed over boto3 and then safetensors",
                ratios(theirs.seconds, ours.seconds),
                at_least=1.5,
                note=f"{ours.note}, {theirs.note}",
            ),
            Row("the same: rate", [gibibytes / seconds for seconds in ours.seconds], " GiB/s"),
            Row("the same: memory beyond the result", [each / MIB for each in ours.extra_bytes], " MiB"),
        ]
        with Process() as process:
            for key, most in _ROUND_TRIPS.items():
                waits, requests = zip(
                    *[process(_first_tensor, key) for _ in range(repeats + 1)][1:], strict=True
                )
                rows.append(
                    Row(
                        f"{_LABELS[key]}: its last small tensor, awaited first",
                        [seconds / _LATENCY_SECONDS for seconds in waits],
                        " round trips",
                        at_most=most,
                        note=f"{statistics.median(waits) * 1000:.0f} ms; {requests[0]} requests in all",
                    )
                )
        cached = _race_cache(proxy, directory, repeats)
    return [*direct, *rows, *cached, *saves]


def _race_bare_ranges(repeats: int) -> list[Row]:
    cases = {"": (False, 1.2), ", beside a busy caller": (True, 1.6)}
    contenders = {case: partial(_restoring, _SINGLE, is_busy) for case, (is_busy, _) in cases.items()}
    timings = race(contenders | {"bare": _fetching_ranges}, repeats)
    return [
        Row(
            f"1 GiB from MinIO with no delay{case}: time over bare range requests into one buffer",
            ratios(timings[case].seconds, timings["bare"].seconds),
            at_most=most,
            note=f"{timings[case].note}, {timings['bare'].note}",
        )
        for case, (_, most) in cases.items()
    ]


def _race_cache(proxy: Proxy, directory: Path, repeats: int) -> list[Row]:
    local, cache = directory / "local" / _SINGLE, directory / "cache"
    formats.write(local, workloads.large())
    proxy.requests.clear()
    with contextlib.ExitStack() as stack, ThreadPoolExecutor() as threads:
        processes = [stack.enter_context(Process()) for _ in range(4)]
        list(threads.map(lambda process: process(_load_once, cache), processes))
    with Process() as restarted:
        restarted(_load_once, cache)
    asked = sum(len(each.range) for each in proxy.requests if each.range and each.target.endswith(_SINGLE))
    contenders = {"hit": partial(_through_cache, cache), "local": partial(_loading, local)}
    timings = race(contenders, repeats, lambda name: warm(cache if name == "hit" else local.parent))
    hit, plain = timings["hit"], timings["local"]
    return [
        Row(
            "a hit in the host's cache, less one round trip: time over a local file",
            ratios([seconds - _LATENCY_SECONDS for seconds in hit.seconds], plain.seconds),
            at_most=1.15,
            note=f"{hit.note}, {plain.note}",
        ),
        Row(
            "bytes that leave the bucket for 4 processes and a restart",
            [asked / local.stat().st_size],
            " copies",
            at_most=1.05,
        ),
    ]


def _race_saves(server: Minio, directory: Path, repeats: int) -> list[Row]:
    finished, client = directory / "finished.safetensors", server.client()
    formats.write(finished, workloads.large())

    def clear(_: str) -> None:
        for each in client.list_objects_v2(Bucket=_BUCKET).get("Contents", ()):
            client.delete_object(Bucket=_BUCKET, Key=each["Key"])
        warm(directory)

    contenders = {key: partial(_saving, key) for key in _LABELS}
    timings = race(contenders | {"boto3": partial(_uploading, server, finished)}, repeats, clear)
    finished.unlink()
    clear("")
    theirs, rows = timings["boto3"], []
    for key, label in _LABELS.items():
        ours = timings[key]
        rows += [
            Row(
                f"1 GiB saved to MinIO as {label}: time over boto3's upload of the finished file",
                ratios(ours.seconds, theirs.seconds),
                at_most=1,
                note=f"{ours.note}, {theirs.note}",
            ),
            Row(f"the same {label}: extra memory", [each / MIB for each in ours.extra_bytes], " MiB", 192),
        ]
    return rows


def _saving(key: str) -> Callable[[], Any]:
    return partial(formats.write, f"s3://{_BUCKET}/{key}", workloads.large())


def _uploading(server: Minio, path: Path) -> Callable[[], Any]:
    return partial(server.client().upload_file, str(path), _BUCKET, _SINGLE, Config=_transfer_config())


def _transfer_config() -> Any:
    from boto3.s3.transfer import TransferConfig

    # What boto3 picks on all but a few kinds of EC2 machine. Letting it pick may ask a metadata service.
    return TransferConfig(preferred_transfer_client="classic")


def _upload() -> int:
    arrays = workloads.large()
    for key in (_SINGLE, _BUNDLE):
        formats.write(f"s3://{_BUCKET}/{key}", arrays)
    return sum(array.nbytes for array in arrays.values())


def _restoring(key: str, is_busy: bool = False) -> Callable[[], Any]:
    def load() -> Any:
        tensors = restore.load(f"s3://{_BUCKET}/{key}")
        while is_busy and not tensors.done():
            sum(number for number in range(10_000))
        return tensors.result()

    return load


def _loading(path: Path) -> Callable[[], Any]:
    return lambda: restore.load(path).result()


def _through_cache(cache: Path) -> Callable[[], Any]:
    os.environ["SAVEDMODEL_CACHE"] = str(cache)
    return _restoring(_SINGLE)


def _load_once(cache: Path) -> None:
    _through_cache(cache)()


def _fetching_ranges() -> Callable[[], Any]:
    """As many requests at once, of the same size and by the same client. It checks nothing."""
    client, step = clients.connect("s3", _BUCKET), 8 * MIB
    size = client.head(_SINGLE)["size"]

    def fetch() -> Any:
        buffer = np.empty(size, np.uint8)

        def fill(start: int) -> None:
            data = client.get_range(_SINGLE, start=start, end=min(size, start + step))
            buffer[start : start + step] = np.frombuffer(data, np.uint8)

        with ThreadPoolExecutor(16) as threads:
            list(threads.map(fill, range(0, size, step)))
        return buffer

    return fetch


def _downloading(server: Minio, endpoint: str, path: Path) -> Callable[[], Any]:
    from safetensors.numpy import load_file

    client, config = server.client(endpoint), _transfer_config()

    def download_and_load() -> Any:
        client.download_file(_BUCKET, _SINGLE, str(path), Config=config)
        return load_file(path)

    return download_and_load


def _first_tensor(key: str) -> tuple[float, int]:
    """The wait for it, and the requests of the whole restore."""
    before, started = sum(storage.request_counts().values()), time.perf_counter()
    tensors = restore.load(f"s3://{_BUCKET}/{key}")
    tensors[workloads.LAST_TENSOR].result()
    seconds = time.perf_counter() - started
    tensors.result()
    return seconds, sum(storage.request_counts().values()) - before
