"""`savedmodel diff`."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

import typer

import formats
from formats import Checkpoint, TensorInfo
from formats.codecs.bundle.names import OBJECT_GRAPH_KEY
from formats.dtypes import dtype_name
from formats.layout.index import OPAQUE_TYPES
from savedmodel.cli import choosing, output, streaming
from savedmodel.cli.choosing import Choice
from savedmodel.cli.comparing import Tolerance, compare
from savedmodel.cli.streaming import Entry, Input

Difference = dict[str, Any]


def _check_tolerance(value: float) -> float:
    if not 0 <= value < math.inf:
        raise typer.BadParameter("it must be a finite number, and not negative.")
    return value


def command(
    a: Annotated[str, typer.Argument(metavar="A", help="A checkpoint, to which the options apply.")],
    b: Annotated[str, typer.Argument(metavar="B", help="A checkpoint of any format.")],
    atol: Annotated[
        float, typer.Option(metavar="X", callback=_check_tolerance, help="Allow values to differ by X.")
    ] = 0.0,
    rtol: Annotated[
        float, typer.Option(metavar="X", callback=_check_tolerance, help="And by X times B's value.")
    ] = 0.0,
    dtype: choosing.DTypeOption = None,
    truncate: choosing.TruncateOption = False,
    only: choosing.OnlyOption = None,
    exclude: choosing.ExcludeOption = None,
    rename: choosing.RenameOption = None,
    no_verify: choosing.NoVerifyOption = False,
    as_json: output.JsonOption = False,
) -> None:
    """Compare names, dtypes, shapes and values. The exit status is 1 if anything differs."""
    choice = Choice(dtype, truncate, only, exclude, rename)
    with contextlib.ExitStack() as cleanup:
        cleanup.enter_context(output.warnings_as_notices())
        left, right = streaming.open_input(a, cleanup), cleanup.enter_context(formats.open(b))
        report = _diff(left, right, choice, Tolerance(atol, rtol), not no_verify)
    if as_json:
        output.print_json(report)
    else:
        _print_report(report)
    if not report["equal"]:
        raise typer.Exit(1)


def _diff(a: Input, b: Checkpoint, choice: Choice, tolerance: Tolerance, verify: bool) -> dict[str, Any]:
    plan = streaming.make_plan([a], choice, to_bundle=OBJECT_GRAPH_KEY in b.tensors)
    entries = {each.result.name: each for each in plan.entries}
    ignored = plan.left_out | {OBJECT_GRAPH_KEY}
    extra = [name for name in b.tensors if name not in entries and name not in ignored]
    differences = [_difference(name, "only_in_b", None, _summary(b.tensors[name])) for name in extra]
    pairs = []
    for name, entry in entries.items():
        other = b.tensors.get(name)
        if found := list(_differing_kinds(entry.result, other)):
            differences += found
        elif other and other.stored_type != "resource":  # a handle has no value to compare
            pairs.append((entry, Entry(b, other, other)))
    differences += _differing_values(pairs, choice, tolerance, verify)
    return {
        "a": a.checkpoint.path,
        "b": b.path,
        "equal": not differences,
        "tensors": len(entries) + len(extra),
        "differences": sorted(differences, key=lambda each: each["name"]),
    }


def _difference(name: str, kind: str, a: Any, b: Any) -> Difference:
    return {"name": name, "kind": kind, "a": a, "b": b}


def _type_name(info: TensorInfo) -> str:
    # A quantized type is its integer, since only a bundle can tell them apart.
    return info.stored_type if info.stored_type in OPAQUE_TYPES else dtype_name(info.dtype)


def _summary(info: TensorInfo) -> str:
    return f"{_type_name(info)} {list(info.shape)}"


def _differing_kinds(a: TensorInfo, b: TensorInfo | None) -> Iterator[Difference]:
    if b is None:
        yield _difference(a.name, "only_in_a", _summary(a), None)
        return
    if _type_name(a) != _type_name(b):
        yield _difference(a.name, "dtype", _type_name(a), _type_name(b))
    if a.shape != b.shape:
        yield _difference(a.name, "shape", list(a.shape), list(b.shape))
    if a.quantization and b.quantization and a.quantization != b.quantization:
        yield _difference(a.name, "quantization", None, None)


def _differing_values(
    pairs: Sequence[tuple[Entry, Entry]], choice: Choice, tolerance: Tolerance, verify: bool
) -> Iterator[Difference]:
    from restore.interface import Options

    options, done = Options(verify=verify), 0
    with (
        contextlib.closing(streaming.stream([a for a, _ in pairs], choice, options)) as left,
        contextlib.closing(streaming.stream([b for _, b in pairs], Choice(), options)) as right,
        output.progress_bar("comparing", sum(b.stored.nbytes for _, b in pairs)) as show,
    ):
        for _, (_, info, _) in pairs:
            if unequal := compare(next(left), next(right), tolerance):
                yield {
                    "name": info.name,
                    "kind": "values",
                    "count": unequal.count_differing,
                    "size": math.prod(info.shape),
                    "first_index": list(unequal.first),
                    "max_difference": unequal.largest,
                }
            done += info.nbytes
            show(done)


def _detail(difference: Difference) -> str:
    if difference["kind"] != "values":
        return " vs ".join(str(difference[side]) for side in "ab" if difference[side] is not None)
    largest = difference["max_difference"]
    amount = "" if largest is None else f", by up to {largest:{'.6g' if isinstance(largest, float) else ','}}"
    return f"{difference['count']:,} of {difference['size']:,}{amount}, first at {difference['first_index']}"


def _print_report(report: dict[str, Any]) -> None:
    differences, total = report["differences"], output.counted(report["tensors"], "tensor")
    if not differences:
        print(f"No differences in {total}.")
        return
    labels = {"only_in_a": "only in A", "only_in_b": "only in B"}
    rows = [(each["name"], labels.get(each["kind"], each["kind"]), _detail(each)) for each in differences]
    output.print_table(("tensor", "difference", "detail"), rows)
    print(f"\nDIFFERENT: {len({each['name'] for each in differences}):,} of {total}.")
