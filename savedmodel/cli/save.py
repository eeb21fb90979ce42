"""`savedmodel save`."""

import contextlib
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

from formats.dtypes import dtype_name
from formats.errors import printable, size_text
from formats.interface import WRITERS
from savedmodel.cli import choosing, output, renaming
from savedmodel.cli.options import OverwriteOption, parse_assignments, parse_size
from savedmodel.converting.choice import Choice
from savedmodel.converting.conversion import Conversion
from savedmodel.converting.destination import SaveTarget
from savedmodel.converting.huggingface import check_not_pipeline
from savedmodel.converting.plan import Input, Transfer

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
MetadataOption = Annotated[
    list[str] | None,
    typer.Option("--metadata", metavar="KEY=VALUE", help="Set an entry of the file's metadata. Repeatable."),
]
ForceOption = Annotated[
    bool,
    typer.Option("--force", help="Go on even if values or scales are lost, or the result would not load."),
]


def make_destination(
    path: str, format: str | None, overwrite: bool, metadata: list[str] | None, **more: int | None
) -> SaveTarget:
    try:
        return SaveTarget(path, format, overwrite, parse_assignments(metadata, "--metadata"), **more)
    except ValueError as error:
        raise typer.BadParameter(output.with_flags(str(error))) from None


def command(
    sources: Annotated[
        list[str], typer.Argument(metavar="SRC...", help="Checkpoints of any format, or NAME=file.npy.")
    ],
    path: Annotated[
        str,
        typer.Argument(
            metavar="DEST", help="A file, a bundle's prefix, or a directory of steps or of a model."
        ),
    ],
    format: FormatOption = None,
    overwrite: OverwriteOption = False,
    metadata: MetadataOption = None,
    step: Annotated[
        int | None, typer.Option(metavar="N", min=0, help="Save as step N of the directory.")
    ] = None,
    keep: Annotated[int | None, typer.Option(metavar="K", min=1, help="Keep the last K steps.")] = None,
    max_shard_bytes: Annotated[
        int | None,
        typer.Option(
            metavar="SIZE",
            parser=parse_size,
            help="Spread a bundle or a huggingface model over files of this size.",
        ),
    ] = None,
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
    force: ForceOption = False,
    no_verify: choosing.NoVerifyOption = False,
    as_json: output.JsonOption = False,
) -> None:
    """Write a checkpoint from others: convert, merge, filter, rename or cast. It is whole or absent."""
    from restore.interface import Options

    rules = renaming.make_rules(strip_prefix, rename, rename_regex, prefix)
    choosing.check_truncate(dtype, truncate)
    choice = Choice(dtype, truncate, only, exclude, renaming.as_function(rules), subtree)
    destination = make_destination(
        path, format, overwrite, metadata, max_shard_bytes=max_shard_bytes, step=step, keep=keep
    )
    options = Options(verify=not no_verify, overflow=overflow or ("warn" if force else "error"))
    started = time.perf_counter()
    with contextlib.ExitStack() as cleanup:
        if format == "huggingface":
            for source in sources:
                check_not_pipeline(source)
        inputs = [choosing.open_input(each, choice, not no_verify, cleanup) for each in sources]
        written, entries = convert(inputs, destination, choice, options, force=force)
    choosing.warn_of_idle_options(choice, rules, entries)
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


def describe(entry: Transfer) -> dict[str, Any]:
    info = entry.result
    return {
        "name": info.name,
        "dtype": dtype_name(info.dtype),
        "shape": list(info.shape),
        "nbytes": info.nbytes,
    }


def convert(
    inputs: Sequence[Input], destination: SaveTarget, choice: Choice, options: "Options", *, force: bool
) -> tuple[str, list[Transfer]]:
    """Returns where the tensors are now, and which they were."""
    conversion = Conversion(inputs, destination, choice, force=force, verify=options.verify)
    with output.progress_bar("saving", sum(each.result.nbytes for each in conversion.entries)) as show:
        return conversion.run(options, show), conversion.entries
