"""Rows as a Markdown table, and the figures and chart of docs/performance.md."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from benchmarks.harness import Row

_DOCS = Path(__file__).parents[1] / "docs"
_CHARTED = "large"
_HEADER = ("| Case | Median | Range | Target | Behind it |", "|---|---|---|---|---|")


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _line(row: Row) -> str:
    bounds = (("≤", row.at_most), ("≥", row.at_least))
    target = " ".join(f"{sign} {bound:g}{row.unit}" for sign, bound in bounds if bound is not None)
    spread = f"{_number(min(row.samples))} to {_number(max(row.samples))}" if len(row.samples) > 1 else ""
    case = f"{row.case}: speed over {row.peer}" if row.peer else row.case
    verdict = "" if row.is_met else ", **missed**"
    return f"| {case} | {_number(row.median)}{row.unit} | {spread} | {target}{verdict} | {row.note} |"


def as_table(rows: Sequence[Row]) -> str:
    return "\n".join([*_HEADER, *map(_line, rows)])


def _peers_table(rows: Sequence[Row]) -> str:
    cells = {(row.peer, row.case): row for row in rows}
    cases, peers = (list(dict.fromkeys(each)) for each in zip(*((x.case, x.peer) for x in rows), strict=True))

    def cell(row: Row | None) -> str:
        return "" if row is None else f"{_number(row.median)}x" + ("" if row.is_met else ", **missed**")

    lines = [["Peer", *cases], ["---"] * (len(cases) + 1)]
    lines += [[peer, *(cell(cells.get((peer, case))) for case in cases)] for peer in peers]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _targets_table(sections: Mapping[str, Sequence[Row]]) -> str:
    lines = list(_HEADER)
    for name, rows in sections.items():
        targets = [x for x in rows if not x.peer and (x.at_most, x.at_least) != (None, None)]
        lines += [f"| **{name}** | | | | |", *map(_line, targets)]
    return "\n".join(lines)


def publish(sections: Mapping[str, Sequence[Row]]) -> None:
    """Replace the page's two tables, each of which stands between two comments that name it."""
    page, peers = _DOCS / "performance.md", [row for row in sections["loading"] if row.peer]
    text = page.read_text()
    for name, table in {"peers": _peers_table(peers), "targets": _targets_table(sections)}.items():
        before, _, after = re.split(rf"(?s)(<!-- {name} -->.*<!-- /{name} -->)", text)
        text = f"{before}<!-- {name} -->\n{table}\n<!-- /{name} -->{after}"
    page.write_text(text)
    _draw([row for row in peers if row.case == _CHARTED], _DOCS / "performance.svg")


def _draw(rows: Sequence[Row], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    times = {"savedmodel (checksums on)": 1.0} | {row.peer: row.median for row in rows}
    names = sorted(times, key=times.__getitem__, reverse=True)
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "savedmodel"})
    figure = Figure(figsize=(8, 3.8), layout="constrained")
    axes = figure.subplots()
    colours = ["#1a73e8" if name.startswith("savedmodel") else "#9aa0a6" for name in names]
    axes.bar_label(axes.barh(names, [times[name] for name in names], color=colours), fmt="%.2fx", padding=3)
    axes.set(
        title="Reading 1 GiB from the page cache into memory",
        xlabel="time relative to savedmodel (shorter is better)",
    )
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None})
