"""`savedmodel verify`."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

import typer

import formats
from formats import Checkpoint, storage
from formats.cgroups import usable_cores
from formats.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    ChecksumError,
    UnsupportedError,
    bulleted,
    printable,
    size_text,
)
from formats.interface import Digests, as_version, bases_of, huggingface, map_concurrently, vouching
from savedmodel.cli.choosing import ExcludeOption, OnlyOption, SubtreeOption
from savedmodel.cli.inspect_model import is_saved_model
from savedmodel.cli.options import PathArgument
from savedmodel.cli.output import (
    JsonOption,
    counted,
    describe_vouching,
    print_json,
    wait_with_progress,
    with_flags,
)
from savedmodel.converting.choice import Choice
from savedmodel.converting.huggingface import side_files


def command(
    path: PathArgument,
    subtree: SubtreeOption = None,
    only: OnlyOption = None,
    exclude: ExcludeOption = None,
    finite: Annotated[bool, typer.Option("--finite", help="Also count NaN and infinity as damage.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Check every byte, in constant memory, and list all the damage."""
    report = _verify(path, Choice(only=only, exclude=exclude, subtree=subtree), finite)
    if as_json:
        print_json(report)
    else:
        _print_chain(report)
    if not report["ok"]:
        raise typer.Exit(1)


def _verify(path: str, choice: Choice, finite: bool) -> dict[str, Any]:
    with formats.open(path) as whole:
        report = _check(choice.narrow(choice.view(whole)), finite)
        if choice == Choice():
            _check_whole_files(path, whole, report)
        # A base is checked as a version in its own right, which also shows where a chain's damage lies.
        bases = [_check(as_version(base), finite=False) for base in bases_of(whole) if choice == Choice()]
    if bases:
        report["bases"] = bases
        report["ok"] &= all(len(each["damage"]) == each["unreadable"] for each in bases)
    return report


def _check_whole_files(path: str, checkpoint: Checkpoint, report: dict[str, Any]) -> None:
    """A digest also covers what lies between tensors, a SavedModel's graph and assets, and side files."""
    damaged = {each["file"] for each in report["damage"]}
    checks = [file.hash_anew for file in checkpoint.index.vouched if file.path not in damaged]
    if is_saved_model(path):
        from savedmodel.loading.files import list_model

        directory, entries = list_model(path)
        digests = Digests(directory)
        checks += [partial(vouching.check_file, storage.join(directory, name), digests) for name in entries]
    elif checkpoint.path.startswith(storage.join(root := storage.pin(storage.normalize(path)), "")):
        directory, digests = storage.split(checkpoint.path)[0], Digests(root)
        _report_missing(directory, digests, report)
        own = {file.path for file in checkpoint.index.vouched}
        others = (storage.join(directory, name) for name in side_files(directory))
        checks += [
            partial(vouching.check_file, x, digests) for x in others if x not in own and digests.find(x)
        ]

    def run(check: Callable[[], None]) -> None:
        try:
            check()
        except (ChecksumError, CheckpointNotFoundError) as error:
            _report_damaged_file(error, report)

    map_concurrently(run, checks, usable_cores())


def _report_missing(directory: str, digests: Digests, report: dict[str, Any]) -> None:
    """Only a file that the model needs counts as damage, since people download a part of what is listed."""
    missing = digests.missing(directory, present := storage.list_names(directory))
    report["missing_files"] = [storage.join(directory, name) for name in missing]
    for name in huggingface.needed_files(missing, present):
        _report_damaged_file(huggingface.missing_file(storage.join(directory, name), missing[name]), report)


def _report_damaged_file(error: CheckpointError, report: dict[str, Any]) -> None:
    report["damaged_files"].append({"file": error.path, "problem": error.message})
    report["ok"] = False


def _check(checkpoint: Checkpoint, finite: bool) -> dict[str, Any]:
    from restore.errors import mixed_saves_hint
    from restore.interface import verify

    verifying = verify(checkpoint, finite=finite)
    checks = verifying.tensors
    wait_with_progress(checks, "verifying")
    errors, damage = [], []
    for name, check in checks.items():
        if error := check.exception():
            errors.append(error)
            damage.append({"tensor": name, "file": error.path, "problem": with_flags(error.message)})
        elif count := sum(verifying.non_finite.get(name, ())):
            problem = f"{counted(count, 'value')} NaN or infinite, and so not finite."
            damage.append({"tensor": name, "file": checkpoint.path, "problem": problem})
    return {
        "path": checkpoint.path,
        "ok": not damage,
        "tensors": len(checks),
        "bytes": checks.progress.bytes_total,
        "without_checksum": sum(not info.checksummed for info in checkpoint.tensors.values()),
        "unreadable": sum(isinstance(error, UnsupportedError) for error in errors),
        "vouched_by": checkpoint.vouched_by,
        "damage": damage,
        "damaged_files": [],
        "missing_files": [],
        "hint": mixed_saves_hint(errors, len(checks)).strip() or None,
    }


def _print_chain(report: dict[str, Any]) -> None:
    """The oldest base comes first, so the first damage shown is the cause of what follows."""
    for base in reversed(report.get("bases", ())):
        print(f"base {printable(base['path'])}:")
        _print_report(base)
    if "bases" in report:
        print(f"{printable(report['path'])}, rebuilt:")
    _print_report(report)
    if not (report["ok"] or report["damage"] or report["damaged_files"]):
        print("DAMAGED: a base has damage, though none that this version draws on.")


def _print_report(report: dict[str, Any]) -> None:
    for each in report["damage"]:
        print(printable(f"{each['file']}: tensor {each['tensor']!r}: {each['problem']}"))
    for each in report["damaged_files"]:
        print(printable(f"{each['file']}: {each['problem']}"))
    total, unchecked = counted(report["tensors"], "tensor"), report["without_checksum"]
    if report["damaged_files"] and len(report["damage"]) == report["unreadable"]:
        print(f"DAMAGED: {counted(len(report['damaged_files']), 'file')}, though no tensor's own bytes.")
    elif len(report["damage"]) == report["unreadable"] > 0:
        print(f"INCOMPLETE: {report['unreadable']:,} of {total} cannot be read. The rest show no damage.")
    elif report["damage"]:
        print(f"DAMAGED: {len(report['damage']):,} of {total}. {report['hint'] or ''}".rstrip())
    else:
        print(
            f"OK: {total}, {size_text(report['bytes'])} read{'' if unchecked else ', all checksums match'}."
        )
    if report["missing_files"]:
        print(f"Listed in a SHA256SUMS, but not there:{bulleted(report['missing_files'], most=5)}")
    if report["vouched_by"]:
        print(describe_vouching(report["vouched_by"]))
    if unchecked == report["tensors"] > 0:
        print(
            "This file has no checksums, and nothing else vouches for it: "
            "its structure was checked, but changed values cannot be detected."
        )
    elif unchecked:
        print(
            f"There are no checksums for {unchecked:,} of them, so changed values there cannot be detected."
        )
