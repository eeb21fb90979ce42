"""The same jobs through every interface, on a small and a large model of odd shapes. Worst first.

These rows have no targets. They show where to look next.
"""

import asyncio
import gc
import os
import shutil
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import formats
import restore
import savedmodel
from benchmarks import loaders, workloads
from benchmarks.harness import Process, Row, ratios, touch_free_memory, trim_allocator, warm
from benchmarks.workloads import Arrays
from tests.savedmodel.service.harness import Server

Jobs = Mapping[str, Callable[[], Any]]
Comparisons = Mapping[str, Jobs]
"""By the name of a peer or a limit: our jobs that compare with it, and under that same name its own."""

_SIZES = {"small": (41, 1 << 15), "large": (613, 1 << 21)}  # tensors, and the most elements in one
_PEER_PROGRAM = "import os, sys, numpy; from safetensors.numpy import load_file, save_file; "


def run(directory: Path, repeats: int) -> list[Row]:
    rows = []
    for size, shape in _SIZES.items():
        with Process() as process:
            rows += process(_sweep, size, directory / size, shape, repeats)
        shutil.rmtree(directory / size)
    return sorted(rows, key=lambda row: -row.median)


def _sweep(size: str, directory: Path, shape: tuple[int, int], repeats: int) -> list[Row]:
    from safetensors.numpy import save_file

    arrays, file, out = workloads.ragged(*shape), directory / loaders.SAFETENSORS, directory / "out"
    formats.write(file, arrays)
    formats.write(directory / loaders.BUNDLE, arrays)
    formats.write(directory / "root/model/1/model.safetensors", arrays)

    def synced_save() -> None:
        save_file(arrays, out / "model.safetensors")
        with (out / "model.safetensors").open("rb") as written:
            os.fsync(written.fileno())

    with Server(directory / "root", "--load-rate", 0, poll=60) as server:
        server.wait_for("model", 1)
        comparisons = {
            "safetensors": {"safetensors": loaders.safetensors(directory, "mmap"), **_reads(file, arrays)},
            **_model_loads(file, arrays),
            "safetensors' synced save": {"safetensors' synced save": synced_save, **_saves(out, arrays)},
            **_commands(file, directory / loaders.BUNDLE, out),
            **_fetches(server, directory),
        }
        gc.freeze()  # or each collection would walk the frameworks' objects
        return [
            row
            for reference, jobs in comparisons.items()
            for row in _compare(size, reference, jobs, directory, repeats)
        ]


def _compare(size: str, reference: str, jobs: Jobs, directory: Path, repeats: int) -> list[Row]:
    seconds: dict[str, list[float]] = {name: [] for name in jobs}
    warm(directory)
    for _ in range(repeats + 1):
        for name, job in jobs.items():
            shutil.rmtree(directory / "out", ignore_errors=True)
            (directory / "out").mkdir()
            if size == "large":
                trim_allocator()
                touch_free_memory()
            started = time.perf_counter()
            result = job()
            seconds[name].append(time.perf_counter() - started)
            del result
    theirs = seconds.pop(reference)[1:]
    return [
        Row(
            f"{size}, {name}: time over {reference}",
            ratios(ours[1:], theirs),
            note=", ".join(f"{statistics.median(each) * 1000:,.4g} ms" for each in (ours[1:], theirs)),
        )
        for name, ours in seconds.items()
    ]


def _reads(file: Path, arrays: Arrays) -> Jobs:
    loop = asyncio.new_event_loop()
    handles = [restore.VarHandle("", name, array.dtype, array.shape) for name, array in arrays.items()]

    async def load() -> Any:
        return await (await restore.load_async(file))

    async def stream() -> Any:
        return {name: array async for name, array in restore.stream(file)}

    async def op() -> Any:
        return await (
            await restore.restore_variables(
                file,
                tensor_names=list(arrays),
                shape_and_slices=[""] * len(arrays),
                var_handles=handles,
                restored_dtypes=[array.dtype for array in arrays.values()],
                truncate_in_cast=[False] * len(arrays),
                registry=restore.Registry(),
            )
        )

    def read_each() -> Any:
        with formats.open(file) as checkpoint:
            return {name: checkpoint.read(name) for name in checkpoint.tensors}

    module = savedmodel.Module()
    for name, array in arrays.items():
        setattr(module, name, savedmodel.Variable(array))
    return {
        "`restore.load`": lambda: restore.load(file).result(),
        "`load_async`": lambda: loop.run_until_complete(load()),
        "`restore.stream`": lambda: dict(restore.stream(file)),
        "`async for` over a stream": lambda: loop.run_until_complete(stream()),
        "the restore op": lambda: loop.run_until_complete(op()),
        "`Checkpoint.read` of each tensor": read_each,
        "`Module.restore`": lambda: module.restore(file).result(),
    }


def _model_loads(file: Path, arrays: Arrays) -> Comparisons:
    import jax
    import safetensors.flax
    import safetensors.torch
    import torch

    import savedmodel.jax
    import savedmodel.torch

    model = torch.nn.ParameterDict({name: torch.tensor(array) for name, array in arrays.items()})
    like = {name: jax.ShapeDtypeStruct(array.shape, array.dtype) for name, array in arrays.items()}
    return {
        "safetensors' `load_model`": {
            "safetensors' `load_model`": partial(safetensors.torch.load_model, model, file),
            "`savedmodel.torch.load`": lambda: savedmodel.torch.load(model, file).result(),
            "`savedmodel.torch.swap`": lambda: savedmodel.torch.swap(model, file).result(),
        },
        "safetensors for JAX": {
            "safetensors for JAX": lambda: jax.block_until_ready(safetensors.flax.load_file(file)),
            "`savedmodel.jax.load`": lambda: jax.block_until_ready(savedmodel.jax.load(file, like).result()),
        },
    }


def _saves(out: Path, arrays: Arrays) -> Jobs:
    def save_step() -> None:
        with savedmodel.CheckpointManager(out / "run") as manager:
            manager.save(arrays, step=1).result()

    return {
        "`formats.write`": partial(formats.write, out / "model.safetensors", arrays),
        "`CheckpointManager.save`, to its end": save_step,
    }


def _commands(file: Path, bundle: Path, out: Path) -> Comparisons:
    def ours(*arguments: Any) -> Callable[[], Any]:
        command = [Path(sys.executable).with_name("savedmodel"), *arguments]
        return partial(subprocess.run, command, check=True, capture_output=True)

    def peer(code: str, *arguments: Path) -> Callable[[], Any]:
        return partial(subprocess.run, [sys.executable, "-c", _PEER_PROGRAM + code, *arguments], check=True)

    copy = out / "copy.safetensors"
    return {
        "a script that loads it": {
            "a script that loads it": peer("load_file(sys.argv[1])", file),
            "`savedmodel restore`": ours("restore", file),
            "`savedmodel verify`": ours("verify", file),
        },
        "a script that copies it": {
            "a script that copies it": peer(
                "save_file(load_file(sys.argv[1]), sys.argv[2]); os.fsync(os.open(sys.argv[2], 0))",
                file,
                copy,
            ),
            "`savedmodel save`": ours("save", bundle, copy),
        },
        "a script that compares them": {
            "a script that compares them": peer(
                "a, b = map(load_file, sys.argv[1:]); assert all(numpy.array_equal(a[x], b[x]) for x in a)",
                file,
                file,
            ),
            "`savedmodel diff`": ours("diff", bundle, file),
            "`savedmodel delta`": ours("delta", bundle, file, out / "same.delta"),
        },
    }


def _fetches(server: Server, directory: Path) -> Comparisons:
    file = directory / loaders.SAFETENSORS

    def fetch(address: Any) -> Any:
        with savedmodel.connect(address) as client:
            return client.tensors("model").result()

    def over_loopback() -> Any:
        def send(listener: socket.socket) -> None:
            with listener.accept()[0] as connection, file.open("rb") as source:
                connection.sendfile(source)

        with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as pool:
            pool.submit(send, listener)
            with socket.create_connection(listener.getsockname()) as connection:
                received = np.empty(file.stat().st_size, np.uint8)
                connection.recv_into(received, 0, socket.MSG_WAITALL)
                return received

    return {
        "a bare copy over loopback": {
            "a bare copy over loopback": over_loopback,
            "`client.tensors` over HTTP": partial(fetch, server.url),
            "`client.tensors` over the socket": partial(fetch, server.socket),
        }
    }
