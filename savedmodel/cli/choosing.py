"""The options with which commands choose, rename and cast tensors."""

import contextlib
import re
from collections.abc import Sequence
from typing import Annotated, Literal

import numpy as np
import typer

import formats
from formats import storage
from formats.dtypes import BY_NAME, OBJECT, DType, as_dtype, float_limits, is_floating, tensor_type_of
from formats.errors import CheckpointError, MismatchError
from savedmodel.cli import renaming
from savedmodel.cli.output import warn
from savedmodel.converting.choice import Choice, is_castable
from savedmodel.converting.plan import Input, Transfer


def _check_dtype(name: str | None) -> str | None:
    if name is not None and re.fullmatch(r"\W?[a-z]\d+", name):
        raise typer.BadParameter("in this short form NumPy counts bytes, not bits. Give the whole name.")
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
OverflowOption = Annotated[
    Literal["error", "warn", "ignore"] | None,
    typer.Option("--overflow", help="If a cast overflows. Default: error, or with --force, warn."),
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


def warn_of_idle_options(choice: Choice, rules: Sequence[renaming.Rule], entries: Sequence[Transfer]) -> None:
    for rule in renaming.idle_rules(rules, [each.name for each in entries]):
        warn(f"{rule.option} changes no name.")
    if choice.dtype is None:
        return
    target = as_dtype(choice.dtype)
    sources = {each.stored.dtype for each in entries if is_castable(each.stored)}
    if choice.dtype not in BY_NAME:
        warn(f"--dtype {choice.dtype} is NumPy's name for {target.name}.")
    if not sources:
        warn("--dtype changes nothing: it is for floating and quantized tensors, and there are none.")
    elif choice.truncate and not any(_truncates(source, target) for source in sources):
        names = ", ".join(sorted(source.name for source in sources))
        warn(f"--truncate changes nothing in a cast from {names} to {target.name}.")


def _truncates(source: DType, target: DType) -> bool:
    from restore import cast

    source = source if is_floating(source) else as_dtype("float32")  # once it is dequantized
    below_two = np.array(2 - float(float_limits(source).eps), source)
    return bool(cast(below_two, target, truncate=True) != cast(below_two, target))
