"""Arguments and options that several commands take. `choosing` has those about tensors."""

import re
from typing import Annotated

import typer

PathArgument = Annotated[
    str, typer.Argument(metavar="PATH", help="A checkpoint: its prefix, one of its files, or its directory.")
]
TagsOption = Annotated[
    str | None, typer.Option("--tags", metavar="A,B", help="Choose a SavedModel's meta graph by its tags.")
]
OverwriteOption = Annotated[bool, typer.Option("--overwrite", help="Replace what is at the destination.")]

_SIZE = re.compile(r"([0-9]{1,19}(?:\.[0-9]+)?) ?(?:([kmgt])(i?))?b?", re.IGNORECASE)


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
    """As Kubernetes reads it: `1G` and `1GB` are powers of 1000, `1Gi` and `1GiB` of 1024."""
    if not (match := _SIZE.fullmatch(str(text).strip())):
        raise typer.BadParameter(f"{text!r} is not a size, such as 500000, 800MB or 4GiB.")
    power = "kmgt".index(match[2].lower()) + 1 if match[2] else 0
    return int(float(match[1]) * (1024 if match[3] else 1000) ** power)
