"""`savedmodel steps`."""

import datetime
import math
import re
from collections import Counter
from typing import Annotated, Any

import typer

from formats import storage
from formats.errors import CheckpointNotFoundError, size_text
from savedmodel.cli import output

_STEP_FILE = re.compile(r"(.*)\.(index|delta|meta|data-\d+-of-\d+)")


def command(
    path: Annotated[str, typer.Argument(metavar="RUN", help="A directory of steps.")],
    as_json: output.JsonOption = False,
) -> None:
    """List a run's steps, the latest last, with their times, sizes, metrics and bases."""
    report = _describe_run(storage.normalize(path))
    if as_json:
        return output.print_json(report)
    steps = report["steps"]
    if not steps:
        return print("There is no step yet.")
    metrics = list(dict.fromkeys(name for step in steps for name in step["metrics"]))
    rows = [
        (
            str(step["step"]),
            (step["time"] or "").replace("T", " "),
            size_text(step["bytes"]) if step["bytes"] else "missing",
            "" if step["base"] is None else str(step["base"]),
            *(_metric_text(step["metrics"], name) for name in metrics),
            ", ".join(mark for mark in ("best", "latest") if report[mark] == step["step"]),
        )
        for step in steps
    ]
    header = ("step", "saved", "size", "base", *metrics, "")
    output.print_table(header, rows, right=(0, *range(2, len(header) - 1)))


def _metric_text(metrics: dict[str, Any], name: str) -> str:
    return f"{float(metrics[name]):.6g}" if name in metrics else ""


def _describe_run(path: str) -> dict[str, Any]:
    from formats.interface import StepDirectory, step_number

    directory = StepDirectory(path)
    records = directory.history().steps.values()
    if not records:
        directory.check_unused()
        if not storage.stat(path):
            raise CheckpointNotFoundError("no such directory.", path=path)
    sizes = Counter[str]()
    for place in {storage.split(record.prefix)[0] for record in records}:
        for entry in storage.list_directory(place):
            match = _STEP_FILE.fullmatch(entry.name)
            sizes[storage.join(place, match[1] if match else entry.name)] += entry.size
    steps = [
        {
            "step": record.number,
            "path": record.prefix,
            "time": _time_text(record.timestamp),
            "bytes": sizes[record.prefix],
            "base": record.base and step_number(storage.split(record.base)[1]),
            # JSON has no NaN and no infinity.
            "metrics": {
                name: value if math.isfinite(value) else str(value) for name, value in record.metrics
            },
        }
        for record in records
    ]
    latest = steps[-1]["step"] if steps else None
    return {"path": path, "latest": latest, "best": directory.best(), "steps": steps}


def _time_text(timestamp: float | None) -> str | None:
    """In local time, with its offset. None if the state file has no time for the step."""
    if not timestamp or not 0 < timestamp < 1e11:
        return None
    return datetime.datetime.fromtimestamp(timestamp).astimezone().isoformat(timespec="seconds")
