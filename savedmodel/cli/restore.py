"""`savedmodel restore`."""

import contextlib
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import formats
from formats.errors import printable, size_text
from formats.interface import OPAQUE_TYPES
from savedmodel.cli import choosing, output, renaming, save
from savedmodel.cli.options import OverwriteOption
from savedmodel.converting.choice import Choice
from savedmodel.converting.losses import check_cast
from savedmodel.converting.plan import Input, Transfer, make_plan, select

if TYPE_CHECKING:
    from restore.interface import Options

_MOST_ROWS = 20


def command(
    path: Annotated[str | None, typer.Argument(metavar="[PATH]", help="A checkpoint of any format.")] = None,
    sample: Annotated[bool, typer.Option("--sample", help="Make a sample model, and restore that.")] = False,
    out: Annotated[
        str | None, typer.Option("--out", metavar="DEST", help="Save the result there, as a stream.")
    ] = None,
    format: save.FormatOption = None,
    overwrite: OverwriteOption = False,
    metadata: save.MetadataOption = None,
    mmap: Annotated[
        bool, typer.Option("--mmap", help="Map the file, and copy only what must be copied.")
    ] = False,
    trace_file: Annotated[
        Path | None, typer.Option("--trace", metavar="FILE", help="Write a timeline that Perfetto opens.")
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
    force: save.ForceOption = False,
    no_verify: choosing.NoVerifyOption = False,
    as_json: output.JsonOption = False,
) -> None:
    """Restore a checkpoint into memory, and report how it went."""
    from restore.interface import Options, Trace

    if sample == (path is not None):
        raise typer.BadParameter("give either PATH or --sample.")
    if out is None and (format or overwrite or metadata):
        raise typer.BadParameter("--format, --overwrite and --metadata need --out.")
    rules = renaming.make_rules(strip_prefix, rename, rename_regex, prefix)
    choosing.check_truncate(dtype, truncate)
    choice = Choice(dtype, truncate, only, exclude, renaming.as_function(rules), subtree)
    with contextlib.ExitStack() as cleanup:
        path = _make_sample(cleanup) if path is None else path
        trace = Trace() if trace_file else None
        if trace and trace_file:
            # Opened first, to fail early, and written also after a failure, when a timeline helps most.
            file = cleanup.enter_context(trace_file.expanduser().open("w"))
            cleanup.callback(lambda: file.write(trace.to_json()))
        on_overflow = overflow or ("warn" if force else "error")
        options = Options(verify=not no_verify, trace=trace, mmap=mmap, overflow=on_overflow)
        started = time.perf_counter()
        with formats.open(path, verify=options.verify) as whole:
            checkpoint = choice.view(whole, verify=options.verify)
            report: dict[str, Any] = {"path": checkpoint.path, "format": checkpoint.format}
            report["vouched_by"] = checkpoint.vouched_by if options.verify else []
            if out is None:
                entries = _restore(checkpoint, choice, options, force)
            else:
                destination = save.make_destination(out, format, overwrite, metadata)
                report["out"], entries = save.convert(
                    [Input(checkpoint)], destination, choice, options, force=force
                )
        report |= {"seconds": time.perf_counter() - started, **_totals(entries, options.verify)}
    choosing.warn_of_idle_options(choice, rules, entries)
    if as_json:
        output.print_json(report)
    else:
        _print_report(report)
        print("Nothing was checked." if no_verify else output.describe_vouching(report["vouched_by"]))


def _make_sample(cleanup: contextlib.ExitStack) -> str:
    import tempfile

    from savedmodel.cli.sample import write_sample

    output.notice("Making a sample: a 501000x128 embedding and four dense layers.")
    prefix = os.path.join(cleanup.enter_context(tempfile.TemporaryDirectory()), "sample")
    write_sample(prefix)
    return prefix


def _restore(
    checkpoint: formats.Checkpoint, choice: Choice, options: "Options", force: bool
) -> list[Transfer]:
    from restore.interface import Restore

    plan, entries = make_plan([Input(checkpoint)], choice, to_memory=True), []
    if not force:
        check_cast(plan, choice)
    for entry in plan.entries:
        if (kind := entry.stored.stored_type) in OPAQUE_TYPES:
            output.notice(f"note: skipping {entry.name!r}, a {kind} that only TensorFlow can decode.")
        else:
            entries.append(entry)
    selection = select([each.stored for each in entries], choice)
    tensors = Restore(checkpoint, selection.request(checkpoint.index), options).start()
    output.wait_with_progress(tensors, "restoring")
    tensors.result()
    return entries


def _totals(entries: Sequence[Transfer], verify: bool) -> dict[str, Any]:
    return {
        "stored_bytes": sum(each.stored.nbytes for each in entries),
        "memory_bytes": sum(each.result.nbytes for each in entries),
        "verified": sum(each.stored.checksummed for each in entries) if verify else 0,
        "tensors": [save.describe(each) for each in entries],
    }


def _print_report(report: dict[str, Any]) -> None:
    tensors, seconds = report["tensors"], report["seconds"]
    largest = sorted(tensors, key=lambda each: -each["nbytes"])[:_MOST_ROWS]
    rows = [(each["name"], each["dtype"], str(each["shape"]), size_text(each["nbytes"])) for each in largest]
    output.print_table(("tensor", "dtype", "shape", "size"), rows, right=(3,))
    if len(tensors) > len(rows):
        print(f"and {len(tensors) - len(rows):,} more")
    count = output.counted(len(tensors), "tensor")
    place = f"saved to {printable(report['out'])}" if "out" in report else "in memory"
    print(
        f"\nRestored {count} from {printable(report['path'])} in {seconds:.3f} s: "
        f"{size_text(report['stored_bytes'])} read at {size_text(report['stored_bytes'] / seconds)}/s, "
        f"{size_text(report['memory_bytes'])} {place}, {report['verified']:,} verified by checksum."
    )
