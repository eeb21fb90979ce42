"""`savedmodel save`."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

import typer

from formats import storage
from formats.codecs.bundle.names import INDEX_SUFFIX
from formats.dtypes import Array, dtype_name
from formats.errors import printable, size_text
from formats.writing import WRITERS, choose_format, write_stream
from savedmodel.cli import choosing, output, streaming
from savedmodel.cli.choosing import Choice
from savedmodel.cli.options import OverwriteOption, parse_size
from savedmodel.cli.streaming import Entry, Input

if TYPE_CHECKING:
    from restore.interface import Options


def _check_format(name: str | None) -> str | None:
    if name is not None and name not in WRITERS:
        raise typer.BadParameter(f"{name!r} cannot be written. Use one of: {', '.join(WRITERS)}.")
    return name


FormatOption = Annotated[
    str | None,
    typer.Option(
        "--format", metavar="F", callback=_check_format, help=f"{', '.join(WRITERS)}. Default: by suffix."
    ),
]


@dataclass(frozen=True)
class Destination:
    path: str
    format: str | None = None
    overwrite: bool = False
    max_shard_bytes: int | None = None
    step: int | None = None
    keep: int | None = None

    def __post_init__(self) -> None:
        if self.keep is not None and self.step is None:
            raise typer.BadParameter("--keep needs --step.")
        if self.max_shard_bytes == 0:
            raise typer.BadParameter("--max-shard-bytes must be positive.")
        for option, value in (("--step", self.step), ("--max-shard-bytes", self.max_shard_bytes)):
            if value is not None and self.chosen_format != "bundle":
                raise typer.BadParameter(f"{option} is for bundles, not for {self.chosen_format}.")

    @property
    def chosen_format(self) -> str:
        return choose_format(storage.normalize(self.path), self.format)

    def write(self, entries: Sequence[Entry], arrays: Iterator[Array], metadata: dict[str, str]) -> str:
        """Returns the path that opens what was written."""
        from formats.steps.directory import StepDirectory

        infos = [each.result for each in entries]
        options: dict[str, Any] = {"overwrite": self.overwrite, "max_shard_bytes": self.max_shard_bytes}
        if self.step is not None:
            return StepDirectory(self.path, keep=self.keep).save(self.step, infos, arrays, **options)
        write_stream(self.path, infos, arrays, format=self.format, metadata=metadata, **options)
        return self.path.removesuffix(INDEX_SUFFIX) if self.chosen_format == "bundle" else self.path


def command(
    sources: Annotated[
        list[str], typer.Argument(metavar="SRC...", help="Checkpoints of any format, or NAME=file.npy.")
    ],
    path: Annotated[
        str, typer.Argument(metavar="DEST", help="A file, a bundle's prefix, or with --step a directory.")
    ],
    format: FormatOption = None,
    overwrite: OverwriteOption = False,
    step: Annotated[
        int | None, typer.Option(metavar="N", min=0, max=2**63 - 1, help="Save as step N of the directory.")
    ] = None,
    keep: Annotated[int | None, typer.Option(metavar="K", min=1, help="Keep the last K steps.")] = None,
    max_shard_bytes: Annotated[
        int | None,
        typer.Option(metavar="SIZE", parser=parse_size, help="Spread a bundle over files of this size."),
    ] = None,
    dtype: choosing.DTypeOption = None,
    truncate: choosing.TruncateOption = False,
    only: choosing.OnlyOption = None,
    exclude: choosing.ExcludeOption = None,
    rename: choosing.RenameOption = None,
    no_verify: choosing.NoVerifyOption = False,
    as_json: output.JsonOption = False,
) -> None:
    """Write a checkpoint from others: convert, merge, filter, rename or cast. It is whole or absent."""
    from restore.interface import Options

    choice = Choice(dtype, truncate, only, exclude, rename)
    destination = Destination(path, format, overwrite, max_shard_bytes, step, keep)
    started = time.perf_counter()
    with contextlib.ExitStack() as cleanup:
        cleanup.enter_context(output.warnings_as_notices())
        inputs = [streaming.open_input(each, cleanup) for each in sources]
        written, entries = convert(inputs, destination, choice, Options(verify=not no_verify))
    seconds, nbytes = time.perf_counter() - started, sum(each.result.nbytes for each in entries)
    if as_json:
        tensors = [describe(each) for each in entries]
        report = {"path": written, "format": destination.chosen_format, "step": step, "seconds": seconds}
        output.print_json(report | {"bytes": nbytes, "tensors": tensors})
    else:
        print(
            f"Saved {output.counted(len(entries), 'tensor')}, {size_text(nbytes)}, to {printable(written)} "
            f"({destination.chosen_format}) in {seconds:.3f} s."
        )


def describe(entry: Entry) -> dict[str, Any]:
    info = entry.result
    return {
        "name": info.name,
        "dtype": dtype_name(info.dtype),
        "shape": list(info.shape),
        "nbytes": info.nbytes,
    }


def convert(
    inputs: Sequence[Input], destination: Destination, choice: Choice, options: "Options"
) -> tuple[str, list[Entry]]:
    """Stream the chosen tensors to the destination. Returns where they are now, and which they were."""
    entries, _, drops_graph = streaming.make_plan(
        inputs, choice, to_bundle=destination.chosen_format == "bundle"
    )
    if drops_graph:
        output.notice("note: dropping the object graph, which only a whole copy of a bundle can keep.")
    if quantized := sum(each.result.quantization is not None for each in entries):
        output.notice(
            f"note: saving {output.counted(quantized, 'quantized tensor')} without the scales. "
            "For real values, pass --dtype float32."
        )
    metadata = {key: value for each in inputs for key, value in each.checkpoint.index.metadata.items()}
    with (
        contextlib.closing(streaming.stream(entries, choice, options)) as arrays,
        output.progress_bar("saving", sum(each.result.nbytes for each in entries)) as show,
    ):
        return destination.write(entries, _with_progress(entries, arrays, show), metadata), entries


def _with_progress(
    entries: Sequence[Entry], arrays: Iterator[Array], show: Callable[[int], None]
) -> Iterator[Array]:
    done = 0
    for entry in entries:
        done += entry.result.nbytes
        show(done)
        yield next(arrays)
