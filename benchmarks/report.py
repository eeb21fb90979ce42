"""Rows as a Markdown table, and the figures and chart of docs/performance.md."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from benchmarks.harness import Row
from benchmarks.headlines import HEADLINES

_DOCS = Path(__file__).parents[1] / "docs"
_CHARTED = "large"
_HEADER = ("| Case | Median | Range | Target | Behind it |", "|---|---|---|---|---|")


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _case(row: Row) -> str:
    return f"{row.case}: speed over {row.peer}" if row.peer else row.case


def _median(row: Row) -> str:
    return f"{_number(row.median)}{row.unit}"


def _target(row: Row) -> str:
    bounds = (("≤", row.at_most), ("≥", row.at_least))
    return " ".join(f"{sign} {bound:g}{row.unit}" for sign, bound in bounds if bound is not None)


def _line(row: Row) -> str:
    spread = f"{_number(min(row.samples))} to {_number(max(row.samples))}" if len(row.samples) > 1 else ""
    verdict = "" if row.is_met else ", **missed**"
    return f"| {_case(row)} | {_median(row)} | {spread} | {_target(row)}{verdict} | {row.note} |"


def as_table(rows: Sequence[Row]) -> str:
    return "\n".join([*_HEADER, *map(_line, rows)])


def _peers_table(rows: Sequence[Row]) -> str:
    cells = {(row.peer, row.case): row for row in rows}
    cases, peers = (list(dict.fromkeys(each)) for each in zip(*((x.case, x.peer) for x in rows), strict=True))

    def cell(row: Row | None) -> str:
        return "" if row is None else _median(row) + ("" if row.is_met else ", **missed**")

    lines = [["Peer", *cases], ["---"] * (len(cases) + 1)]
    lines += [[peer, *(cell(cells.get((peer, case))) for case in cases)] for peer in peers]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _headlines_table(rows: Sequence[Row]) -> str:
    lines = list(_HEADER)
    for heading, starts in HEADLINES.items():
        lines.append(f"| **{heading}** | | | | |")
        for label, start in starts.items():
            [row] = (each for each in rows if each.case.startswith(start))
            lines.append(_line(dataclasses.replace(row, case=label)))
    return "\n".join(lines)


def _misses_table(sections: Mapping[str, Sequence[Row]]) -> str:
    """Each section that misses a target, with the row that is furthest from its own."""
    lines = ["| Section | Missed | Furthest | Median | Target |", "|---|---|---|---|---|"]
    for name, rows in sections.items():
        targets = [row for row in rows if _target(row)]
        if missed := [row for row in targets if not row.is_met]:
            worst = max(missed, key=lambda row: row.shortfall)
            cells = name, f"{len(missed)} of {len(targets)}", _case(worst), _median(worst), _target(worst)
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def publish(sections: Mapping[str, Sequence[Row]]) -> None:
    """Replace the page's tables, each of which stands between two comments that name it."""
    page, peers = _DOCS / "performance.md", [row for row in sections["loading"] if row.peer]
    tables = {
        "peers": _peers_table(peers),
        "headlines": _headlines_table([row for rows in sections.values() for row in rows]),
        "misses": _misses_table(sections),
    }
    text = page.read_text()
    for name, table in tables.items():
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
