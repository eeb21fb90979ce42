"""Each loader on its own format, ending with every tensor in memory that it owns, or mapped and touched."""

import mmap
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import formats
import restore
from benchmarks.workloads import Arrays
from formats.layout.buffers import aligned_empty
from restore.runtime.pool import LOCAL_POOL

_HUGE_PAGE = 2 << 20
THREADS = LOCAL_POOL.default_size
BUNDLE, SAFETENSORS, HDF5, ORBAX = (
    "bundle/model",
    "safetensors/model.safetensors",
    "hdf5/model.h5",
    "orbax/model",
)


def write_orbax(directory: Path, arrays: Arrays) -> None:
    import orbax.checkpoint as ocp

    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_compression=False)).save(directory / ORBAX, arrays)


def limit(directory: Path) -> Any:
    """Bare `preadv` of the bundle's data into fresh memory, a contiguous share for each thread."""
    [path] = (directory / BUNDLE).parent.glob("*.data-*")
    pool = ThreadPoolExecutor(THREADS)

    def read_share(descriptor: int, memory: memoryview, start: int, end: int) -> None:
        while start < end:
            start += os.preadv(descriptor, [memory[start:end]], start)

    def run() -> np.ndarray:
        size = path.stat().st_size
        # Aligned like the file's pages. At NumPy's own offset of 16 bytes, the kernel copies half as fast.
        out = aligned_empty(size, _HUGE_PAGE)
        bounds = [size * share // THREADS for share in range(THREADS + 1)]
        with path.open("rb") as file:
            list(pool.map(read_share, [file.fileno()] * THREADS, [out.data] * THREADS, bounds, bounds[1:]))
        return out

    return run


def ours(directory: Path, file: str = BUNDLE, **options: Any) -> Any:
    return lambda: restore.load(directory / file, **options).result()


def ours_into(directory: Path) -> Any:
    with formats.open(directory / BUNDLE) as checkpoint:
        targets = {name: np.ones(info.shape, info.dtype) for name, info in checkpoint.tensors.items()}
    return ours(directory, into=targets)


def restore_v2(directory: Path, dtype: str | None = None, truncate: bool = False) -> Any:
    """One op for all the tensors. It is given their names and types, which the others must look up."""
    import tensorflow as tf

    prefix = str(directory / BUNDLE)
    types = dict(sorted(tf.train.load_checkpoint(prefix).get_variable_to_dtype_map().items()))
    names, slices, dtypes = tf.constant(list(types)), tf.constant([""] * len(types)), list(types.values())

    def run() -> dict[str, Any]:
        tensors = tf.raw_ops.RestoreV2(
            prefix=prefix, tensor_names=names, shape_and_slices=slices, dtypes=dtypes
        )
        if dtype:
            tensors = [tf.raw_ops.Cast(x=each, DstT=dtype, Truncate=truncate) for each in tensors]
        return dict(zip(types, tensors, strict=True))

    return run


def h5py(directory: Path) -> Any:
    import h5py

    def run() -> Arrays:
        with h5py.File(directory / HDF5) as file:
            return {name: dataset[()] for name, dataset in file.items()}

    return run


def safetensors(directory: Path, backend: str) -> Any:
    from safetensors.numpy import load_file

    return lambda: load_file(directory / SAFETENSORS, backend=backend)


def model_streamer(directory: Path) -> Any:
    from runai_model_streamer import SafetensorsStreamer

    def run() -> dict[str, Any]:
        with SafetensorsStreamer() as streamer:
            streamer.stream_file(str(directory / SAFETENSORS))
            # It reuses its buffers, so each tensor is copied out, by NumPy, which asks for huge pages.
            return {name: tensor.numpy().copy() for name, tensor in streamer.get_tensors()}

    return run


def fastsafetensors(directory: Path) -> Any:
    from fastsafetensors import fastsafe_open

    def run() -> dict[str, Any]:
        with fastsafe_open([str(directory / SAFETENSORS)], nogds=True, device="cpu") as file:
            names = file.keys()
            # Its tensors are valid only while the file is open.
            return {name: file.get_tensor(name).numpy().copy() for name in names}

    return run


def orbax(directory: Path) -> Any:
    import orbax.checkpoint as ocp

    checkpointer = ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_compression=False))
    return lambda: checkpointer.restore(directory / ORBAX)


def ours_while_busy(directory: Path, **options: Any) -> Any:
    """The caller runs Python without pause until the restore is done."""

    def run() -> Arrays:
        tensors = restore.load(directory / BUNDLE, **options)
        while not tensors.done():
            sum(number for number in range(10_000))
        return tensors.result()

    return run


def _touched(arrays: Arrays) -> Arrays:
    """A mapping has read nothing until each of its pages has been touched."""
    for array in arrays.values():
        array.reshape(-1).view(np.uint8)[:: mmap.PAGESIZE].sum()
    return arrays


def ours_mapped(directory: Path, verify: bool) -> Any:
    return lambda: _touched(restore.load(directory / SAFETENSORS, mmap=True, verify=verify).result())


def safetensors_torch(directory: Path) -> Any:
    from safetensors.torch import load_file

    return lambda: _touched({name: each.numpy() for name, each in load_file(directory / SAFETENSORS).items()})


def ztensor(directory: Path) -> Any:
    import ztensor

    def run() -> Arrays:
        source = ztensor.open(str(directory / SAFETENSORS))
        return _touched({name: np.from_dlpack(source[name]) for name in source})

    return run
