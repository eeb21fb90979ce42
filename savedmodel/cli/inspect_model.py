"""The part of `savedmodel inspect` that describes a SavedModel's graph."""

import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from formats import storage
from formats.dtypes import dtype_name
from formats.errors import printable
from formats.interface import GRAPH_FILES
from savedmodel.cli.options import split_tags
from savedmodel.cli.output import counted, print_table

if TYPE_CHECKING:
    from savedmodel import Function, Module, TensorSpec
    from savedmodel.values.nest import IndexPath

# What Keras and TensorFlow export for their own use: private members, and each layer's functions.
_INNER_FUNCTION = re.compile(
    r"(^|\.)(_(?!_call__$)|layer(_with_weights)?-\d|keras_api\.|regularization_losses\.|call_and_return_)"
)
_MOST_NAMED = 4
_MOST_FUNCTIONS = 10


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
            "signatures": [_describe_function(each, is_inner=False) for each in model.signatures.values()],
            "functions": [
                _describe_function(each, is_inner=bool(_INNER_FUNCTION.search(each.name)))
                for each in model.functions.values()
            ],
        }


def _describe_function(function: "Function", *, is_inner: bool) -> dict[str, Any]:
    return {
        "name": function.name,
        "inputs": _describe_specs(function.inputs),
        "outputs": _describe_specs(function.outputs),
        "traces": len(function.traces),
        "reads": [variable.name for variable in function.reads],
        "writes": [variable.name for variable in function.writes],
        "inner": is_inner,
        "missing_ops": [] if is_inner else list(function.missing_ops),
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


def print_functions(report: Mapping[str, Any], show_all: bool) -> None:
    others = [each for each in report["tag_sets"] if each != report["tags"]]
    hint = f" (--tags chooses among the others: {others})" if others else ""
    print(f"\ntags: {report['tags']}{hint}")
    functions = report["functions"]
    if not show_all:
        functions = [each for each in functions if not each["inner"]][:_MOST_FUNCTIONS]
    for noun, shown in (("signature", report["signatures"]), ("function", functions)):
        for function in shown:
            print("", *map(printable, _function_lines(noun, function)), sep="\n")
    if hidden := len(report["functions"]) - len(functions):
        print(f"\n--all lists {counted(hidden, 'other function')}.")


def print_variables(report: Mapping[str, Any]) -> None:
    rows = [
        (each["name"], each["dtype"], str(each["shape"]), each["shared_name"], each["checkpoint_key"] or "-")
        for each in report["variables"]
    ]
    if rows:
        print()
        print_table(("variable", "dtype", "shape", "shared name", "checkpoint key"), rows)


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
