"""Results on standard output, and notices and progress on standard error. Names stay text in all."""

import contextlib
import json
import logging
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

from formats.errors import CheckpointError, printable
from formats.interface import downloads

if TYPE_CHECKING:
    from restore import Tensors

JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
AllOption = Annotated[bool, typer.Option("--all", help="List everything, and fold nothing.")]

_WIDEST_PADDED = 100
_REFRESH_SECONDS = 0.05
_KEYWORD = re.compile(
    r"(?<!\S)(?P<keyword>dtype|exclude|force|format|keep|max_shard_bytes|metadata|only|overflow|overwrite"
    r"|rename|step|subtree)=(?:True\b|(?=(?P<quote>['\"]))|(?=[\s.,:;]|$))"
)
_OTHER_WORDING = {
    "with verify=False": "with --no-verify",
    "with names=": "with --only",
    "Leave it out.": "Leave it out with --exclude.",
}


def print_json(result: Any) -> None:
    print(json.dumps(result, indent=2))


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]], *, right: Sequence[int] = ()) -> None:
    """Plain columns, which suit `grep` and a million rows. `right` lists those that hold numbers."""
    table = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [min(_WIDEST_PADDED, max(map(len, column))) for column in zip(*table, strict=True)]
    line = "  ".join(f"{{:{'>' if place in right else '<'}{width}}}" for place, width in enumerate(widths))
    print("\n".join(line.format(*row).rstrip() for row in table))


def notice(text: str) -> None:
    print("\n".join(map(printable, text.split("\n"))), file=sys.stderr)


def warn(problem: object) -> None:
    notice(f"warning: {problem}")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def with_flags(message: str) -> str:
    """The library's advice names keyword arguments, such as `force=True`. A command has flags for them."""

    def as_flag(found: re.Match[str]) -> str:
        return f"--{found['keyword'].replace('_', '-')}{' ' * bool(found['quote'])}"

    for advice, reworded in _OTHER_WORDING.items():
        message = message.replace(advice, reworded)
    return _KEYWORD.sub(as_flag, message)


def describe_vouching(vouched_by: Sequence[str], verb: str = "Checked against") -> str:
    if not vouched_by:
        return "Nothing vouches for these bytes: the files have no checksums, and no SHA256SUMS lists them."
    return printable(f"{verb} {' and '.join(vouched_by)}.")


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        notice(record.getMessage())


@contextlib.contextmanager
def _showing_downloads() -> Iterator[None]:
    """As lines, which suit a log as well as a terminal."""
    handler, level = _Notices(), downloads.log.level
    downloads.log.addHandler(handler)
    downloads.log.setLevel(logging.INFO)
    try:
        yield
    finally:
        downloads.log.removeHandler(handler)
        downloads.log.setLevel(level)


@contextlib.contextmanager
def in_command_terms() -> Iterator[None]:
    """Print the library's warnings as notices, and have those and its errors name flags."""
    with warnings.catch_warnings(), _showing_downloads():
        warnings.simplefilter("always", UserWarning)
        warnings.showwarning = lambda message, *where, **more: warn(with_flags(str(message)))
        try:
            yield
        except CheckpointError as error:
            error.message = with_flags(error.message)
            raise


@contextlib.contextmanager
def progress_bar(label: str, total_bytes: int) -> Iterator[Callable[[int], None]]:
    """Yields a function that takes the bytes done so far. Only a terminal shows the bar."""
    if not sys.stderr.isatty():
        yield lambda done: None
        return
    from rich import console, progress

    columns = (
        progress.TextColumn(label, markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(binary_units=True),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
    )
    with progress.Progress(*columns, console=console.Console(stderr=True)) as bar:
        task = bar.add_task(label, total=total_bytes)
        yield lambda done: bar.update(task, completed=done)


def wait_with_progress(tensors: "Tensors", label: str) -> None:
    """Return when every tensor has arrived or failed."""
    with tensors, progress_bar(label, tensors.progress.bytes_total) as show:
        # Each look at the progress visits every tensor.
        interval = max(_REFRESH_SECONDS, len(tensors) * 1e-5)
        while True:
            try:
                tensors.exception(interval)
                return
            except TimeoutError:
                pass
            finally:
                show(tensors.progress.bytes_done)
