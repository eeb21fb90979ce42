"""`savedmodel inspect`."""

import dataclasses
from typing import Any

import formats
from formats.dtypes import dtype_name
from formats.errors import printable, size_text
from formats.layout.index import OPAQUE_TYPES
from savedmodel.cli import inspect_model
from savedmodel.cli.choosing import Choice, DTypeOption
from savedmodel.cli.inspect_model import MlirOption
from savedmodel.cli.options import PathArgument, TagsOption
from savedmodel.cli.output import JsonOption, counted, print_json, print_table


def command(
    path: PathArgument,
    dtype: DTypeOption = None,
    mlir: MlirOption = False,
    tags: TagsOption = None,
    as_json: JsonOption = False,
) -> None:
    """List the tensors, their sizes and the memory that they need, and a SavedModel's interface.

    No tensor is read.
    """
    if mlir:
        with inspect_model.open_model(path, tags) as model:
            text = model.to_mlir()
        return print_json({"mlir": text}) if as_json else print(text, end="")
    has_graph = tags is not None or inspect_model.is_saved_model(path)
    interface = inspect_model.describe_model(path, tags) if has_graph else {}
    report = _describe_checkpoint(path, Choice(dtype)) | interface
    if as_json:
        return print_json(report)
    _print_checkpoint(report, dtype)
    if interface:
        inspect_model.print_model(interface)


def _describe_checkpoint(path: str, choice: Choice) -> dict[str, Any]:
    with formats.open(path) as checkpoint:
        infos = list(checkpoint.tensors.values())
    return {
        "path": checkpoint.path,
        "format": checkpoint.format,
        "stored_bytes": sum(info.nbytes for info in infos),
        "memory_bytes": sum(
            choice.result_info(info, info.name).nbytes
            for info in infos
            if info.stored_type not in OPAQUE_TYPES
        ),
        "tensors": [
            {
                "name": info.name,
                "dtype": dtype_name(info.dtype),
                "stored_type": info.stored_type,
                "shape": list(info.shape),
                "nbytes": info.nbytes,
                "checksummed": info.checksummed,
                "quantization": info.quantization and dataclasses.asdict(info.quantization),
            }
            for info in infos
        ],
    }


def _print_checkpoint(report: dict[str, Any], dtype: str | None) -> None:
    tensors = report["tensors"]
    rows = [
        (
            each["name"],
            each["stored_type"] + (" (quantized)" if each["quantization"] else ""),
            str(each["shape"]),
            size_text(each["nbytes"]),
        )
        for each in tensors
    ]
    print(f"{printable(report['path'])} ({report['format']})\n")
    print_table(("tensor", "dtype", "shape", "size"), rows, right=(3,))
    memory = size_text(report["memory_bytes"]) + (f" as {dtype}" if dtype else "")
    print(
        f"\n{counted(len(tensors), 'tensor')}: {size_text(report['stored_bytes'])} stored, {memory} in memory"
    )
    if unchecked := sum(not each["checksummed"] for each in tensors):
        print(f"{counted(unchecked, 'tensor')} with no checksum")
