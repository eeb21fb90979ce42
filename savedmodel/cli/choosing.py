"""The options with which commands choose, rename and cast tensors."""

import contextlib
from typing import Annotated

import typer

import formats
from formats import storage
from formats.dtypes import OBJECT, as_dtype, tensor_type_of
from formats.errors import CheckpointError, MismatchError
from savedmodel.converting.choice import Choice
from savedmodel.converting.plan import Input


def _check_dtype(name: str | None) -> str | None:
    try:
        if name is not None and tensor_type_of(as_dtype(name)).dtype == OBJECT:
            raise typer.BadParameter("numbers cannot be cast to it.")
    except CheckpointError as error:
        raise typer.BadParameter(str(error)) from None
    return name


SubtreeOption = Annotated[
    str | None,
    typer.Option(
        "--subtree", metavar="PATH", help="Take the tensors below this dotted path, named from there."
    ),
]
DTypeOption = Annotated[
    str | None,
    typer.Option(
        "--dtype", metavar="D", callback=_check_dtype, help="Cast floating and quantized tensors to D."
    ),
]
TruncateOption = Annotated[
    bool, typer.Option("--truncate", help="Drop low bits in a cast, and do not round.")
]
OnlyOption = Annotated[
    list[str] | None, typer.Option("--only", metavar="GLOB", help="Take only these stored names. Repeatable.")
]
ExcludeOption = Annotated[
    list[str] | None,
    typer.Option("--exclude", metavar="GLOB", help="Leave these stored names out. Repeatable."),
]
NoVerifyOption = Annotated[bool, typer.Option("--no-verify", help="Do not check checksums.")]


def check_truncate(dtype: str | None, truncate: bool) -> None:
    if truncate and dtype is None:
        raise typer.BadParameter("--truncate needs --dtype.")


def open_input(argument: str, choice: Choice, verify: bool, cleanup: contextlib.ExitStack) -> Input:
    """A checkpoint, or `NAME=file.npy`. A path that exists is a path, though it has an equals sign."""
    name, equals, path = argument.partition("=")
    if not (name and equals and path.lower().endswith(".npy")) or storage.stat(storage.normalize(argument)):
        return Input(choice.view(cleanup.enter_context(formats.open(argument)), verify=verify))
    return open_array(name, path, cleanup)


def open_array(name: str, path: str, cleanup: contextlib.ExitStack) -> Input:
    checkpoint = cleanup.enter_context(formats.open(path))
    if len(checkpoint.tensors) != 1:
        raise MismatchError(f"it must hold one array to be given the name {name!r}.", path=path)
    return Input(checkpoint, name)
