"""Saves beside SaveV2 and safetensors, with equal syncing, and what a background save costs."""

import mmap
import os
import shutil
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import formats
import savedmodel
from benchmarks import workloads
from benchmarks.harness import Process, Row, Timings, race, ratios
from formats.storage.threads import map_concurrently

_CHUNK_BYTES = 8 << 20


def run(directory: Path, repeats: int) -> list[Row]:
    out = directory / "out"

    def clear(_: str) -> None:
        shutil.rmtree(out, ignore_errors=True)
        out.mkdir()
        os.sync()

    contenders = {
        "bundle": partial(_ours, out / "model"),
        "safetensors file": partial(_ours, out / "model.safetensors"),
        "buffered": partial(_bare, out / "bare", 0, 1),
        "direct": partial(_bare, out / "bare", os.O_DIRECT, 4),
        "SaveV2": partial(_save_v2, out),
        "safetensors": partial(_safetensors, out),
    }
    times = race(contenders, repeats, before_each=clear)
    rows = [
        Row(
            f"saving large as a {ours}: time over {peer}",
            ratios(times[ours].seconds, times[peer].seconds),
            at_most=bound,
            note=f"{times[ours].note}, {times[peer].note}",
        )
        for ours, peer, bound in (
            ("bundle", "SaveV2", 1.0),
            ("bundle", "safetensors", 1.25),
            ("safetensors file", "safetensors", 1.25),
        )
    ]
    bare = list(map(min, times["buffered"].seconds, times["direct"].seconds))
    rows.append(
        Row(
            "a synced save of large, over the faster of a bare buffered and a bare direct write",
            ratios(times["bundle"].seconds, bare),
            at_most=1.2,
            note=", ".join(times[name].note for name in ("bundle", "buffered", "direct")),
        )
    )
    with Process() as process:
        pauses = process(_pauses, directory / "steps", repeats)
        idle, busy = process(_background_saves, directory / "background", repeats)
    return [
        *rows,
        Row(
            "a background save of large while the caller runs Python, over an idle one",
            ratios(busy.seconds, idle.seconds),
            at_most=1.6,
            note=f"{busy.note}, {idle.note}",
        ),
        Row("`CheckpointManager.save` of large: its pause in the write's time", pauses, "%", at_most=1),
    ]


def _sync(directory: Path) -> None:
    for path in [*directory.iterdir(), directory]:
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


def _ours(path: Path) -> Any:
    return partial(formats.write, path, workloads.large())


def _bare(path: Path, flags: int, threads: int) -> Any:
    """As many bytes as large has, from aligned memory, with no checksum."""
    data = mmap.mmap(
        -1, sum(each.nbytes for each in workloads.large().values()) & -_CHUNK_BYTES, mmap.MAP_PRIVATE
    )
    data.madvise(mmap.MADV_HUGEPAGE)
    np.frombuffer(data, np.uint8)[:] = 1

    def run() -> None:
        descriptor, view = os.open(path, os.O_WRONLY | os.O_CREAT | flags), memoryview(data)
        os.posix_fallocate(descriptor, 0, len(view))
        offsets = range(0, len(view), _CHUNK_BYTES)
        map_concurrently(lambda at: os.pwrite(descriptor, view[at : at + _CHUNK_BYTES], at), offsets, threads)
        os.close(descriptor)
        _sync(path.parent)

    return run


def _save_v2(directory: Path) -> Any:
    import tensorflow as tf

    tensors = {name: tf.constant(array) for name, array in workloads.large().items()}

    def run() -> None:
        tf.raw_ops.SaveV2(
            prefix=str(directory / "model"),
            tensor_names=list(tensors),
            shape_and_slices=[""] * len(tensors),
            tensors=list(tensors.values()),
        )
        _sync(directory)

    return run


def _safetensors(directory: Path) -> Any:
    from safetensors.numpy import save_file

    arrays = workloads.large()

    def run() -> None:
        save_file(arrays, directory / "model.safetensors")
        _sync(directory)

    return run


def _large_module() -> savedmodel.Module:
    module = savedmodel.Module()
    module.weights = {name: savedmodel.Variable(array) for name, array in workloads.large().items()}
    return module


def _background_saves(directory: Path, repeats: int) -> tuple[Timings, Timings]:
    """With a caller that waits, and with one that runs Python without pause."""
    module, idle, busy = _large_module(), Timings(), Timings()
    with savedmodel.CheckpointManager(directory, keep=1) as manager:
        manager.save(module, step=0).result()
        for step, timings in enumerate([idle, busy] * repeats, start=1):
            started = time.perf_counter()
            saving = manager.save(module, step=step)
            while timings is busy and not saving.done():
                pass
            saving.result()
            timings.seconds.append(time.perf_counter() - started)
    return idle, busy


def _pauses(directory: Path, repeats: int) -> list[float]:
    module, shares = _large_module(), []
    with savedmodel.CheckpointManager(directory, keep=1) as manager:
        for step in range(repeats + 1):
            started = time.perf_counter()
            saving = manager.save(module, step=step)
            pause = time.perf_counter() - started
            saving.result()
            shares.append(100 * pause / (time.perf_counter() - started))
    return shares[1:]
