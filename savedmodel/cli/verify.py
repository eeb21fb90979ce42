"""`savedmodel verify`."""

from typing import Annotated, Any

import typer

import formats
from formats import Checkpoint
from formats.codecs.delta.reader import as_version, bases_of
from formats.errors import UnsupportedError, printable, size_text
from savedmodel.cli.choosing import ExcludeOption, OnlyOption, SubtreeOption
from savedmodel.cli.options import PathArgument
from savedmodel.cli.output import JsonOption, counted, print_json, wait_with_progress, with_flags
from savedmodel.converting.choice import Choice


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
        # A base is checked as a version in its own right, which also shows where a chain's damage lies.
        bases = [_check(as_version(base), finite=False) for base in bases_of(whole) if choice == Choice()]
    if bases:
        report["bases"] = bases
        report["ok"] &= all(len(each["damage"]) == each["unreadable"] for each in bases)
    return report


def _check(checkpoint: Checkpoint, finite: bool) -> dict[str, Any]:
    from restore.interface import mixed_saves_hint, verify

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
        "damage": damage,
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
    if not report["ok"] and not report["damage"]:
        print("DAMAGED: a base has damage, though none that this version draws on.")


def _print_report(report: dict[str, Any]) -> None:
    for each in report["damage"]:
        print(printable(f"{each['file']}: tensor {each['tensor']!r}: {each['problem']}"))
    total, unchecked = counted(report["tensors"], "tensor"), report["without_checksum"]
    if len(report["damage"]) == report["unreadable"] > 0:
        print(f"INCOMPLETE: {report['unreadable']:,} of {total} cannot be read. The rest show no damage.")
    elif report["damage"]:
        print(f"DAMAGED: {len(report['damage']):,} of {total}. {report['hint'] or ''}".rstrip())
    else:
        print(
            f"OK: {total}, {size_text(report['bytes'])} read{'' if unchecked else ', all checksums match'}."
        )
    if unchecked == report["tensors"] > 0:
        print("This file has no checksums: its structure was checked, but changed values cannot be detected.")
    elif unchecked:
        print(
            f"There are no checksums for {unchecked:,} of them, so changed values there cannot be detected."
        )
