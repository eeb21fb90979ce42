"""`savedmodel inspect`."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
import typer

import formats
from formats import Checkpoint, TensorInfo, storage
from formats.dtypes import OBJECT, dtype_name
from formats.errors import CheckpointError, printable, size_text
from formats.interface import DELTA_SUFFIX, NO_FILE, OPAQUE_TYPES, STEP_NAME, Index, subtree_keys
from savedmodel.cli import choosing, delta, inspect_model, output
from savedmodel.cli.folding import folded_name, grouped, without_numbers
from savedmodel.cli.options import PathArgument, TagsOption
from savedmodel.cli.output import counted
from savedmodel.converting.choice import Choice, matching, real_shape

TensorRow = dict[str, Any]

_MOST_UNFOLDED = 20
_MOST_ROWS = 40
_WIDEST_METADATA = 200


def command(
    path: PathArgument,
    subtree: choosing.SubtreeOption = None,
    only: choosing.OnlyOption = None,
    exclude: choosing.ExcludeOption = None,
    dtype: choosing.DTypeOption = None,
    show_all: output.AllOption = False,
    mlir: Annotated[
        bool, typer.Option("--mlir", help="Print a SavedModel's interface in the tf_saved_model dialect.")
    ] = False,
    tags: TagsOption = None,
    as_json: output.JsonOption = False,
) -> None:
    """Show the format, the parameters and their sizes, a SavedModel's signatures, and the tensors.

    No weight is read.
    """
    choice = Choice(dtype, only=only, exclude=exclude, subtree=subtree)
    if mlir:
        if choice != Choice():
            output.warn(
                "--mlir prints the whole interface: --subtree, --only, --exclude and --dtype are ignored."
            )
        with inspect_model.open_model(path, tags) as model:
            text = model.to_mlir()
        return output.print_json({"mlir": text}) if as_json else print(text, end="")
    has_graph = tags is not None or inspect_model.is_saved_model(path)
    interface = inspect_model.describe_model(path, tags) if has_graph else {}
    with formats.open(path) as checkpoint:
        is_dotted = not (as_json or has_graph) and _suits_dotted_names(checkpoint, choice)
        view = dataclasses.replace(choice, subtree="") if is_dotted else choice
        report = _describe_checkpoint(choice.narrow(view.view(checkpoint)), choice)
    if as_json:
        return output.print_json(report | interface)
    _print_summary(report, dtype, is_saved_model=has_graph)
    if interface:
        inspect_model.print_functions(interface, show_all)
    _print_tensors(report["tensors"], show_all)
    if is_dotted:
        print("\nThese are the names that --subtree '' gives. --json lists the stored ones.")
    if interface and choice == Choice(dtype) and (show_all or len(interface["variables"]) <= _MOST_UNFOLDED):
        inspect_model.print_variables(interface)


def _suits_dotted_names(checkpoint: Checkpoint, choice: Choice) -> bool:
    """Whether it is a step whose object graph names its tensors, and no pattern is for the stored names."""
    name = storage.split(checkpoint.path)[1].removesuffix(DELTA_SUFFIX)
    if choice.subtree is not None or not STEP_NAME.fullmatch(name):
        return False
    try:
        names = subtree_keys(checkpoint, "")
    except CheckpointError:  # a damaged graph, or names that clash: the stored ones still show
        return False
    patterns = [*(choice.only or ()), *(choice.exclude or ())]
    return bool(names) and all(matching(each, names or ()) for each in patterns)


def _describe_checkpoint(checkpoint: Checkpoint, choice: Choice) -> dict[str, Any]:
    infos = list(checkpoint.tensors.values())
    tensors = list(map(_describe_tensor, infos))
    return {
        "path": checkpoint.path,
        "format": checkpoint.format,
        "parameters": _total(tensors, "parameters"),
        "tied_parameters": sum(tensors[row]["parameters"] for row in _tied_rows(checkpoint.index)),
        "stored_bytes": _total(tensors, "nbytes"),
        "memory_bytes": sum(
            choice.result_info(info, info.name).nbytes
            for info in infos
            if info.stored_type not in OPAQUE_TYPES
        ),
        "vouched_by": checkpoint.vouched_by,
        "metadata": checkpoint.index.metadata,
        **({"delta": found} if (found := delta.describe(checkpoint)) else {}),
        "tensors": tensors,
    }


def _tied_rows(index: Index) -> list[int]:
    """Those that are a further name for an earlier row's bytes."""
    plain = np.flatnonzero(index.file_ids != NO_FILE)
    _, first = np.unique(index.table[plain], axis=0, return_index=True)
    return [int(row) for row in np.delete(plain, first)]


def _describe_tensor(info: TensorInfo) -> TensorRow:
    return {
        "name": info.name,
        "dtype": dtype_name(info.dtype),
        "stored_type": info.stored_type,
        "shape": list(info.shape),
        "parameters": 0 if info.dtype == OBJECT else math.prod(real_shape(info)),
        "nbytes": info.nbytes,
        "checksummed": info.checksummed,
        "quantization": info.quantization and dataclasses.asdict(info.quantization),
    }


def _total(tensors: Sequence[TensorRow], field: str) -> int:
    return sum(each[field] for each in tensors)


def _type_text(tensor: TensorRow) -> str:
    return f"{tensor['stored_type']}{' (quantized)' if tensor['quantization'] else ''}"


def _shape_text(tensor: TensorRow) -> str:
    """Quantized blocks show the shape of their real values."""
    quantization: dict[str, Any] = tensor["quantization"] or {}
    return str(list((tensor | quantization)["shape"]))


def _print_summary(report: dict[str, Any], dtype: str | None, *, is_saved_model: bool) -> None:
    tensors = report["tensors"]
    print(f"{printable(report['path'])} ({'SavedModel, ' * is_saved_model}{report['format']})")
    print(
        f"{counted(report['parameters'], 'parameter')} in {counted(len(tensors), 'tensor')}: "
        f"{size_text(report['stored_bytes'])} stored, {size_text(report['memory_bytes'])} in memory"
        + (f" as {dtype}" if dtype else "")
    )
    if "delta" in report:
        delta.print_description(report["delta"])
    if tied := report["tied_parameters"]:
        print(f"{counted(report['parameters'] - tied, 'parameter')} if tied tensors count once")
    if unchecked := len(tensors) - _total(tensors, "checksummed"):
        print(f"{counted(unchecked, 'tensor')} with no checksum")
    print(output.describe_vouching(report["vouched_by"], "Reads are checked against"))
    if metadata := ", ".join(f"{key}={value}" for key, value in report["metadata"].items()):
        print(
            f"metadata: {printable(metadata[:_WIDEST_METADATA])}{'...' * (len(metadata) > _WIDEST_METADATA)}"
        )
    rows = [
        (
            _type_text(each[0]),
            f"{len(each):,}",
            f"{_total(each, 'parameters'):,}",
            size_text(_total(each, "nbytes")),
        )
        for each in sorted(grouped(tensors, _type_text), key=lambda each: -_total(each, "nbytes"))
    ]
    if rows:
        print()
        output.print_table(("dtype", "tensors", "parameters", "size"), rows, right=(1, 2, 3))


def _print_tensors(tensors: Sequence[TensorRow], show_all: bool) -> None:
    if not tensors:
        return
    print()
    if show_all or len(tensors) <= _MOST_UNFOLDED:
        rows = [
            (each["name"], _type_text(each), _shape_text(each), size_text(each["nbytes"])) for each in tensors
        ]
        return output.print_table(("tensor", "dtype", "shape", "size"), rows, right=(3,))
    groups = _fold(tensors)
    largest = sorted(range(len(groups)), key=lambda place: -_total(groups[place], "nbytes"))[:_MOST_ROWS]
    shown = [groups[place] for place in sorted(largest)]
    output.print_table(
        ("tensor", "count", "dtype", "shape", "size"), list(map(_folded_row, shown)), right=(1, 4)
    )
    if hidden := len(tensors) - sum(map(len, shown)):
        print(f"and {counted(hidden, 'smaller tensor')}")
    if len(shown) < len(tensors):
        print("\n--all lists every tensor, and --only GLOB chooses some.")


def _fold(tensors: Sequence[TensorRow]) -> list[list[TensorRow]]:
    """Layers of different shapes share a row only if there would be too many rows otherwise."""
    by_name = grouped(tensors, lambda each: (without_numbers(each["name"]), _type_text(each)))
    by_shape = [group for alike in by_name for group in grouped(alike, _shape_text)]
    return by_shape if len(by_shape) <= _MOST_ROWS else by_name


def _folded_row(group: Sequence[TensorRow]) -> tuple[str, ...]:
    shapes = set(map(_shape_text, group))
    return (
        folded_name([each["name"] for each in group]),
        f"{len(group):,}",
        _type_text(group[0]),
        shapes.pop() if len(shapes) == 1 else f"{len(shapes):,} shapes",
        size_text(_total(group, "nbytes")),
    )
