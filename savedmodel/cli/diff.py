"""`savedmodel diff`."""

import contextlib
import math
from collections.abc import Iterator, Sequence, Set
from typing import TYPE_CHECKING, Annotated, Any

import typer

import formats
from formats import Checkpoint, TensorInfo
from formats.dtypes import BY_NAME, OBJECT, dtype_name
from formats.errors import TensorNotFoundError
from formats.interface import OBJECT_GRAPH_KEY
from savedmodel.cli import choosing, diff_text, output, renaming
from savedmodel.cli.comparing import Tolerance, compare
from savedmodel.cli.diff_text import Difference
from savedmodel.converting.choice import Choice, real_shape
from savedmodel.converting.plan import ConversionPlan, Transfer, make_plan, read_arrays

if TYPE_CHECKING:
    from restore.interface import Options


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
    subtree: choosing.SubtreeOption = None,
    only: choosing.OnlyOption = None,
    exclude: choosing.ExcludeOption = None,
    strip_prefix: renaming.StripPrefixOption = None,
    rename: renaming.RenameOption = None,
    rename_regex: renaming.RenameRegexOption = None,
    prefix: renaming.PrefixOption = None,
    dtype: choosing.DTypeOption = None,
    truncate: choosing.TruncateOption = False,
    overflow: choosing.OverflowOption = None,
    no_verify: choosing.NoVerifyOption = False,
    show_all: output.AllOption = False,
    as_json: output.JsonOption = False,
) -> None:
    """Compare names, dtypes, shapes and values. The exit status is 1 if anything differs."""
    from restore.interface import Options

    options = Options(verify=not no_verify, overflow=overflow or "error")
    rules = renaming.make_rules(strip_prefix, rename, rename_regex, prefix)
    choosing.check_truncate(dtype, truncate)
    choice = Choice(dtype, truncate, only, exclude, renaming.as_function(rules), subtree)
    with contextlib.ExitStack() as cleanup:
        left, right = (
            choosing.open_input(a, choice, not no_verify, cleanup),
            cleanup.enter_context(formats.open(b)),
        )
        plan = make_plan([left], choice, to_bundle=OBJECT_GRAPH_KEY in right.tensors)
        choosing.warn_of_idle_options(choice, rules, plan.entries)
        found = _diff(plan, right, choice, Tolerance(atol, rtol), options)
    report = {"a": left.checkpoint.path} | found
    if as_json:
        output.print_json(report)
    else:
        diff_text.print_report(report, show_all)
    if not report["equal"]:
        raise typer.Exit(1)


def _diff(
    plan: ConversionPlan, b: Checkpoint, choice: Choice, tolerance: Tolerance, options: "Options"
) -> dict[str, Any]:
    entries = {each.result.name: each for each in plan.entries if each.value is None}
    b = _counterpart(b, choice, entries.keys(), options.verify)
    ignored = plan.left_out | {OBJECT_GRAPH_KEY}
    extra = [name for name in b.tensors if name not in entries and name not in ignored]
    differences = [_difference(name, "only_in_b", None, _summary(b.tensors[name])) for name in extra]
    pairs = []
    for name, entry in entries.items():
        other = b.tensors.get(name)
        if found := list(_differing_kinds(entry.result, other)):
            differences += found
        elif other and other.stored_type != "resource":  # a handle has no value to compare
            pairs.append((entry, Transfer(b, name, other, other)))
    differences += _differing_values(pairs, choice, tolerance, options)
    return {
        "b": b.path,
        "equal": not differences,
        "tensors": len(entries) + len(extra),
        "differences": sorted(differences, key=lambda each: each["name"]),
        "hints": [*_name_hints(plan, b), *_dtype_hints(differences)],
    }


def _counterpart(b: Checkpoint, choice: Choice, names: Set[str], verify: bool) -> Checkpoint:
    """B may be what `save --subtree` made of A, or a checkpoint like A. The better match of names tells."""
    if choice.subtree is None:
        return b
    try:
        view = choice.view(b, verify=verify)
    except TensorNotFoundError:
        return b
    return max(b, view, key=lambda each: len(names & each.tensors.keys()))


def _name_hints(plan: ConversionPlan, b: Checkpoint) -> Iterator[str]:
    wanted = set(b.tensors)
    matched = len(wanted.intersection(each.result.name for each in plan.entries))
    unmatched = min(len(plan.entries), len(wanted)) - matched
    if unmatched and plan.drops_object_graph:
        yield "A is object-based. For plain dotted names, pass --subtree with a path, or --subtree ''"
    if unmatched:
        names = [each.name for each in plan.entries]
        rules = renaming.find_rules(names, wanted)
        count = len(wanted.intersection(renaming.rename(rules, name) for name in names))
        if 2 * (count - matched) >= unmatched:
            options = " ".join(rule.option for rule in rules) or "no renaming"
            yield f"The names differ by a prefix, a separator or a suffix. {count:,} match with {options}"


def _dtype_hints(differences: Sequence[Difference]) -> Iterator[str]:
    targets = {each["b"] for each in differences if each["kind"] == "dtype" and "float" in each["a"]}
    if len(targets) == 1 and "float" in (target := targets.pop()):
        yield f"To compare values across precisions, pass --dtype {target}"


def _difference(name: str, kind: str, a: Any, b: Any) -> Difference:
    return {"name": name, "kind": kind, "a": a, "b": b}


def _type_name(info: TensorInfo) -> str:
    # qint8 and its kin count as their integers, since only a bundle can tell them apart.
    return (
        info.stored_type
        if info.dtype == OBJECT or info.stored_type not in BY_NAME
        else dtype_name(info.dtype)
    )


def _summary(info: TensorInfo) -> str:
    return f"{_type_name(info)} {list(real_shape(info))}"


def _differing_kinds(a: TensorInfo, b: TensorInfo | None) -> Iterator[Difference]:
    if b is None:
        yield _difference(a.name, "only_in_a", _summary(a), None)
        return
    if _type_name(a) != _type_name(b):
        yield _difference(a.name, "dtype", _type_name(a), _type_name(b))
    if real_shape(a) != real_shape(b):
        yield _difference(a.name, "shape", list(real_shape(a)), list(real_shape(b)))
    if a.quantization and b.quantization and a.quantization != b.quantization:
        yield _difference(a.name, "quantization", None, None)


def _differing_values(
    pairs: Sequence[tuple[Transfer, Transfer]], choice: Choice, tolerance: Tolerance, options: "Options"
) -> Iterator[Difference]:
    done = 0
    with (
        contextlib.closing(read_arrays([a for a, _ in pairs], choice, options)) as left,
        contextlib.closing(read_arrays([b for _, b in pairs], Choice(), options)) as right,
        output.progress_bar("comparing", sum(b.stored.nbytes for _, b in pairs)) as show,
    ):
        for info in (b.stored for _, b in pairs):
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
