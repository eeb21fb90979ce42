"""`savedmodel save`."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any

import typer

from formats import storage
from formats.codecs import huggingface
from formats.codecs.bundle.names import INDEX_SUFFIX
from formats.codecs.safetensors.checksums import KEY as CHECKSUMS_KEY
from formats.codecs.table import WRITERS
from formats.dtypes import Array, dtype_name
from formats.errors import printable, size_text
from formats.writing import SHARDED_FORMATS, choose_format, write_stream
from savedmodel.cli import cautions, choosing, output, renaming, streaming
from savedmodel.cli.choosing import Choice
from savedmodel.cli.options import OverwriteOption, parse_assignments, parse_size
from savedmodel.cli.streaming import Entry, Input

if TYPE_CHECKING:
    from restore.interface import Options

_FORMATS_WITH_METADATA = ("safetensors", "huggingface", "hdf5")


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
    bool, typer.Option("--force", help="Write even if most values, or their scales, are lost.")
]


@dataclass(frozen=True)
class Destination:
    path: str
    format: str | None = None
    overwrite: bool = False
    metadata: dict[str, str] = field(default_factory=dict)
    max_shard_bytes: int | None = None
    step: int | None = None
    keep: int | None = None

    def __post_init__(self) -> None:
        if self.keep is not None and self.step is None:
            raise typer.BadParameter("--keep needs --step.")
        if self.step is not None and self.step >= 1 << 63:
            raise typer.BadParameter("--step must fit in a signed 64-bit integer.")
        if self.max_shard_bytes == 0:
            raise typer.BadParameter("--max-shard-bytes must be positive.")
        if CHECKSUMS_KEY in self.metadata:
            raise typer.BadParameter(f"the metadata entry {CHECKSUMS_KEY} is reserved.")
        for option, is_given, formats in (
            ("--step", self.step is not None, ("bundle",)),
            ("--max-shard-bytes", self.max_shard_bytes is not None, SHARDED_FORMATS),
            ("--metadata", bool(self.metadata), _FORMATS_WITH_METADATA),
        ):
            if is_given and self.chosen_format not in formats:
                raise typer.BadParameter(
                    f"{option} is for {' or '.join(formats)}, not for {self.chosen_format}."
                )

    @property
    def chosen_format(self) -> str:
        return choose_format(storage.normalize(self.path), self.format)

    def write(self, entries: Sequence[Entry], arrays: Iterator[Array], inputs: Sequence[Input]) -> str:
        """Returns the path that opens what was written."""
        from formats.steps.directory import StepDirectory

        infos = [each.result for each in entries]
        options: dict[str, Any] = {"overwrite": self.overwrite, "max_shard_bytes": self.max_shard_bytes}
        if self.step is not None:
            return StepDirectory(self.path, keep=self.keep).save(self.step, infos, arrays, **options)
        metadata = {key: value for each in inputs for key, value in each.checkpoint.index.metadata.items()}
        if self.format == "huggingface":
            metadata.pop("format", None)  # the source's may be one that accelerate refuses
            options["companions"] = _read_companions(inputs)
            cautions.warn_of_model_directory(infos, options["companions"], self.metadata)
        write_stream(
            self.path, infos, arrays, format=self.format, metadata=metadata | self.metadata, **options
        )
        return self.path.removesuffix(INDEX_SUFFIX) if self.chosen_format == "bundle" else self.path


def _read_companions(inputs: Sequence[Input]) -> dict[str, bytes]:
    """From the first source that has any."""
    directories = (storage.split(each.checkpoint.path)[0] for each in inputs if not each.name)
    return next(filter(None, map(huggingface.read_companions, directories)), {})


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
    force: ForceOption = False,
    no_verify: choosing.NoVerifyOption = False,
    as_json: output.JsonOption = False,
) -> None:
    """Write a checkpoint from others: convert, merge, filter, rename or cast. It is whole or absent."""
    from restore.interface import Options

    rules = renaming.make_rules(strip_prefix, rename, rename_regex, prefix)
    choice = Choice(dtype, truncate, only, exclude, rules, subtree)
    new_metadata = parse_assignments(metadata, "--metadata")
    destination = Destination(path, format, overwrite, new_metadata, max_shard_bytes, step, keep)
    started = time.perf_counter()
    with contextlib.ExitStack() as cleanup:
        cleanup.enter_context(output.warnings_as_notices())
        inputs = [streaming.open_input(each, choice, not no_verify, cleanup) for each in sources]
        written, entries = convert(inputs, destination, choice, Options(verify=not no_verify), force=force)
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
    inputs: Sequence[Input], destination: Destination, choice: Choice, options: "Options", *, force: bool
) -> tuple[str, list[Entry]]:
    """Stream the chosen tensors to the destination. Returns where they are now, and which they were."""
    format = destination.chosen_format
    entries, _, drops_graph = streaming.make_plan(inputs, choice, to_bundle=format == "bundle")
    cautions.warn_of_idle_options(choice, entries)
    cautions.check_quantized(entries, force=force)
    cautions.check_cast(choice, entries, force=force)
    if format == "huggingface":
        cautions.check_model_sources(entries, force=force)
    cautions.warn_of_destination(destination.path, format, [each.result for each in entries])
    if drops_graph:
        output.notice("note: dropping the object graph, which only a whole copy of a bundle can keep.")
    with (
        contextlib.closing(streaming.stream(entries, choice, options)) as arrays,
        output.progress_bar("saving", sum(each.result.nbytes for each in entries)) as show,
    ):
        return destination.write(entries, with_progress(entries, arrays, show), inputs), entries


def with_progress(
    entries: Sequence[Entry], arrays: Iterator[Array], show: Callable[[int], None]
) -> Iterator[Array]:
    done = 0
    for entry in entries:
        done += entry.result.nbytes
        show(done)
        yield next(arrays)
