"""The report of `savedmodel diff`, for people."""

from collections.abc import Sequence
from typing import Any

from formats.errors import printable
from savedmodel.cli import output
from savedmodel.cli.folding import folded_name, grouped, without_numbers
from savedmodel.cli.output import counted

Difference = dict[str, Any]

_KINDS = ("only_in_a", "only_in_b", "shape", "dtype", "quantization", "values")
_LABELS = {"only_in_a": "only in A", "only_in_b": "only in B"}
_MOST_ROWS_IN_GROUP = 8


def print_report(report: dict[str, Any], show_all: bool) -> None:
    differences, total = report["differences"], counted(report["tensors"], "tensor")
    if not differences:
        print(f"No differences in {total}.")
        return
    if show_all:
        rows = [(each["name"], _label(each), _detail([each])) for each in differences]
        output.print_table(("tensor", "difference", "detail"), rows)
        print()
    else:
        for group in sorted(grouped(differences, _heading), key=lambda each: _KINDS.index(each[0]["kind"])):
            _print_group(group)
    for hint in report["hints"]:
        print(printable(hint))
    print(f"DIFFERENT: {len({each['name'] for each in differences}):,} of {total}.")


def _label(difference: Difference) -> str:
    kind: str = difference["kind"]
    return _LABELS.get(kind, kind)


def _heading(difference: Difference) -> str:
    return f"dtype {_detail([difference])}" if difference["kind"] == "dtype" else _label(difference)


def _print_group(group: Sequence[Difference]) -> None:
    """Differences of one kind. If they are many, repeated layers share a row."""
    kind = group[0]["kind"]
    has_detail = kind not in ("dtype", "quantization")
    if len(group) > _MOST_ROWS_IN_GROUP:
        folded = grouped(group, lambda each: without_numbers(each["name"]))
    else:
        folded = [[each] for each in group]
    if kind == "values":
        folded.sort(key=lambda alike: -(_largest(alike) or 0))
    shown = folded[:_MOST_ROWS_IN_GROUP]
    rows = [
        (
            "",
            folded_name([each["name"] for each in alike]) + f" ({len(alike):,})" * (len(alike) > 1),
            _detail(alike) if has_detail else "",
        )
        for alike in shown
    ]
    print(printable(f"{_heading(group[0])}: {counted(len(group), 'tensor')}"))
    output.print_table(rows[0], rows[1:])
    if hidden := len(group) - sum(map(len, shown)):
        print(f"  and {hidden:,} more, which --all lists")
    print()


def _largest(differences: Sequence[Difference]) -> float | None:
    return max((gap for each in differences if (gap := each["max_difference"]) is not None), default=None)


def _detail(alike: Sequence[Difference]) -> str:
    if alike[0]["kind"] != "values":
        texts = {" vs ".join(str(each[side]) for side in "ab" if each[side] is not None) for each in alike}
        return texts.pop() if len(texts) == 1 else "various shapes"
    count, size = (sum(each[field] for each in alike) for field in ("count", "size"))
    largest = _largest(alike)
    amount = "" if largest is None else f", by up to {largest:{'.6g' if isinstance(largest, float) else ','}}"
    place = f", first at {alike[0]['first_index']}" if len(alike) == 1 else ""
    return f"{count:,} of {size:,}{amount}{place}"
