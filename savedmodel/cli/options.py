"""Arguments and options that several commands take. `choosing` has those about tensors."""

from typing import Annotated

import typer

from formats.errors import size_of_text

PathArgument = Annotated[
    str, typer.Argument(metavar="PATH", help="A checkpoint: its prefix, one of its files, or its directory.")
]
TagsOption = Annotated[
    str | None, typer.Option("--tags", metavar="A,B", help="Choose a SavedModel's meta graph by its tags.")
]
OverwriteOption = Annotated[bool, typer.Option("--overwrite", help="Replace what is at the destination.")]


def split_tags(text: str | None) -> list[str] | None:
    return None if text is None else text.replace(",", " ").split()


def parse_assignments(assignments: list[str] | None, option: str) -> dict[str, str]:
    """The values of a repeatable option of the form NAME=VALUE."""
    values: dict[str, str] = {}
    for assignment in assignments or ():
        name, equals, value = assignment.partition("=")
        if not (name and equals):
            raise typer.BadParameter(
                f"{assignment!r} is not of the form NAME=VALUE.", param_hint=repr(option)
            )
        if name in values:
            raise typer.BadParameter(f"{name!r} is given twice.", param_hint=repr(option))
        values[name] = value
    return values


def parse_size(text: str) -> int:
    if (size := size_of_text(str(text))) is None:
        raise typer.BadParameter(f"{text!r} is not a size, such as 500000, 800MB or 4GiB.")
    return size
