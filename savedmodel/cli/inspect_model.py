"""The part of `savedmodel inspect` that describes a SavedModel's graph."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

from formats import storage
from formats.discovery.locate import GRAPH_FILES
from formats.dtypes import dtype_name
from formats.errors import printable
from savedmodel.cli.options import split_tags
from savedmodel.cli.output import print_table

if TYPE_CHECKING:
    from savedmodel import Function, Module, TensorSpec
    from savedmodel.values.nest import IndexPath

MlirOption = Annotated[
    bool, typer.Option("--mlir", help="Print a SavedModel's interface in the tf_saved_model dialect.")
]

_MOST_NAMED = 8


def is_saved_model(path: str) -> bool:
    path = storage.normalize(path)
    candidates = (
        [path]
        if storage.split(path)[1] in GRAPH_FILES
        else [storage.join(path, name) for name in GRAPH_FILES]
    )
    return any(storage.stat(each) for each in candidates)


def open_model(path: str, tags: str | None) -> "Module":
    from savedmodel.loading.load import load_idle

    return load_idle(path, tags=split_tags(tags))


def describe_model(path: str, tags: str | None) -> dict[str, Any]:
    with open_model(path, tags) as model:
        assert model._origin is not None
        meta_graphs = model._origin.parsed.message.meta_graphs
        return {
            "tags": sorted(model.tags),
            "tag_sets": [sorted(each.meta_info_def.tags) for each in meta_graphs],
            "variables": [
                {
                    "name": name,
                    "dtype": dtype_name(variable.dtype),
                    "shape": list(variable.shape),
                    "container": variable.container,
                    "shared_name": variable.shared_name,
                    "index_path": list(variable.index_path),
                    "checkpoint_key": variable.checkpoint_key,
                }
                for name, variable in model.variables.items()
            ],
            "signatures": list(map(_describe_function, model.signatures.values())),
            "functions": list(map(_describe_function, model.functions.values())),
        }


def _describe_function(function: "Function") -> dict[str, Any]:
    return {
        "name": function.name,
        "inputs": _describe_specs(function.inputs),
        "outputs": _describe_specs(function.outputs),
        "traces": len(function.traces),
        "reads": [variable.name for variable in function.reads],
        "writes": [variable.name for variable in function.writes],
        "missing_ops": list(function.missing_ops),
    }


def _describe_specs(specs: "Mapping[IndexPath, TensorSpec]") -> list[dict[str, Any]]:
    return [
        {
            "index_path": list(path),
            "dtype": dtype_name(spec.dtype),
            "shape": None if spec.shape is None else list(spec.shape),
        }
        for path, spec in specs.items()
    ]


def print_model(report: Mapping[str, Any]) -> None:
    others = [each for each in report["tag_sets"] if each != report["tags"]]
    hint = f" (--tags chooses among the others: {others})" if others else ""
    print(f"\ntags: {report['tags']}{hint}")
    if report["variables"]:
        print()
        rows = [
            (
                each["name"],
                each["dtype"],
                str(each["shape"]),
                each["shared_name"],
                each["checkpoint_key"] or "-",
            )
            for each in report["variables"]
        ]
        print_table(("variable", "dtype", "shape", "shared name", "checkpoint key"), rows)
    for noun in ("signature", "function"):
        for function in report[f"{noun}s"]:
            print("", *map(printable, _function_lines(noun, function)), sep="\n")


def _function_lines(noun: str, function: Mapping[str, Any]) -> list[str]:
    lines = [
        f"{noun} {function['name']}"
        + (f" (the first of {function['traces']} traces)" if function["traces"] > 1 else "")
    ]
    for word in ("input", "output"):
        for each in function[f"{word}s"]:
            shape = "of any rank" if each["shape"] is None else str(each["shape"]).replace("None", "?")
            lines.append(f"  {word:7} {each['index_path']}  {each['dtype']} {shape}")
    lines += [f"  {word:7} {_abridged(function[word])}" for word in ("reads", "writes") if function[word]]
    if function["missing_ops"]:
        lines.append(f"  cannot run; missing ops: {', '.join(function['missing_ops'])}")
    return lines


def _abridged(names: Sequence[str]) -> str:
    rest = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {rest:,} more" if rest > 0 else "")
