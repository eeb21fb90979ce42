"""Whole restores of PyTorch, GGUF and ONNX files, beside `torch.load` and our own time for safetensors."""

import os
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import formats
from benchmarks import loaders, workloads
from benchmarks.harness import Contender, Process, Row, race, ratios, warm
from benchmarks.workloads import Arrays

SAFETENSORS, PYTORCH, TORCH_LOAD = "safetensors", "PyTorch", "torch.load"
_FILES = {
    SAFETENSORS: loaders.SAFETENSORS,
    PYTORCH: "pytorch/model.pt",
    "PyTorch distributed": "distributed/.metadata",
    "GGUF": "gguf/model.gguf",
    "ONNX": "onnx/model.onnx",
}


def run(directory: Path, repeats: int) -> list[Row]:
    with Process() as process:
        process(_write, directory)
    contenders: dict[str, Contender] = {
        name: partial(loaders.ours, directory, file) for name, file in _FILES.items()
    }
    contenders[TORCH_LOAD] = partial(_torch_load, directory / _FILES[PYTORCH])
    files = _FILES | {TORCH_LOAD: _FILES[PYTORCH]}
    times = race(contenders, repeats, before_each=lambda name: warm((directory / files[name]).parent))

    def row(case: str, top: str, bottom: str, **bound: Any) -> Row:
        samples = ratios(times[top].seconds, times[bottom].seconds)
        return Row(case, samples, note=f"{times[top].note}, {times[bottom].note}", **bound)

    return [
        row("1 GiB .pt, verified: lead over torch.load", TORCH_LOAD, PYTORCH, at_least=2.0),
        *(
            row(f"1 GiB from {name}: time over our safetensors", name, SAFETENSORS, at_most=1.3)
            for name in _FILES
            if name != SAFETENSORS
        ),
    ]


def _torch_load(path: Path) -> Any:
    import torch

    return lambda: torch.load(path, weights_only=True)


def _write(directory: Path) -> None:
    import torch
    import torch.distributed.checkpoint as dcp

    paths = {name: directory / file for name, file in _FILES.items()}
    for path in paths.values():
        path.parent.mkdir()
    arrays = workloads.large()
    formats.write(paths[SAFETENSORS], arrays)
    state = {name: torch.from_numpy(array) for name, array in arrays.items()}
    torch.save(state, paths[PYTORCH])
    with warnings.catch_warnings(action="ignore"):  # that there is only one rank
        dcp.save(state, checkpoint_id=paths["PyTorch distributed"].parent, no_dist=True)
    _write_gguf(paths["GGUF"], arrays)
    _write_onnx(paths["ONNX"], arrays)
    os.sync()  # or writing back would compete with the timed reads


def _write_gguf(path: Path, arrays: Arrays) -> None:
    import gguf

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_token_list([f"token{number}" for number in range(32_000)])  # opening has to pass over these
    for name, array in arrays.items():
        writer.add_tensor(name, array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _write_onnx(path: Path, arrays: Arrays) -> None:
    """Inline. Messages that follow one another merge, which spares building the whole model in memory."""
    import onnx

    nodes = [
        onnx.helper.make_node("Identity", [name], [f"{name}.{use}"]) for name in arrays for use in range(8)
    ]
    with path.open("wb") as file:
        file.write(onnx.helper.make_model(onnx.helper.make_graph(nodes, "model", [], [])).SerializeToString())
        for name, array in arrays.items():
            graph = onnx.GraphProto(initializer=[onnx.numpy_helper.from_array(array, name)])
            file.write(onnx.ModelProto(graph=graph).SerializeToString())
