"""Runs the chosen sections. Exits with 1 if a target is missed."""

import argparse
import importlib
import sys
import tempfile
from pathlib import Path

from benchmarks import report

SECTIONS = (
    "loading",
    "latency",
    "interfaces",
    "files",
    "slices",
    "digests",
    "frameworks",
    "pretrained",
    "saving",
    "deltas",
    "ranks",
    "calls",
    "service",
    "cloud",
    "scale",
)


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument(
        "sections", nargs="*", metavar="SECTION", help=f"any of {', '.join(SECTIONS)}; by default all"
    )
    parser.add_argument("--repeats", type=int, default=5, help="timed rounds, after one that is discarded")
    parser.add_argument(
        "--directory", type=Path, default=Path(".cache"), help="on the disk to measure; needs 6 GiB"
    )
    parser.add_argument(
        "--publish", action="store_true", help="rewrite the figures and chart of docs/performance.md"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(SECTIONS):
        parser.error(f"unknown sections: {', '.join(sorted(unknown))}")
    if arguments.publish and arguments.sections:
        parser.error("the page holds the figures of one run, so --publish takes no sections")
    arguments.directory.mkdir(parents=True, exist_ok=True)
    sections = {}
    for name in arguments.sections or SECTIONS:
        print(f"\n## {name}\n", flush=True)
        with tempfile.TemporaryDirectory(dir=arguments.directory) as directory:
            rows = importlib.import_module(f"benchmarks.{name}").run(
                Path(directory).resolve(), arguments.repeats
            )
        print(report.as_table(rows), flush=True)
        sections[name] = rows
    if arguments.publish:
        report.publish(sections)
    return 0 if all(row.is_met for rows in sections.values() for row in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
