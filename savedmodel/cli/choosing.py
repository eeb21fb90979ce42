"""The options with which commands choose, rename and cast tensors."""

import fnmatch
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Annotated

import typer

from formats import TensorInfo
from formats.dtypes import OBJECT, as_dtype, is_floating, stored_type_of
from formats.errors import CheckpointError, TensorNotFoundError, bulleted, nearest
from formats.layout.index import OPAQUE_TYPES
from savedmodel.cli.output import notice


def _check_dtype(name: str | None) -> str | None:
    try:
        if name is not None and stored_type_of(as_dtype(name)).dtype == OBJECT:
            raise typer.BadParameter("numbers cannot be cast to it.")
    except CheckpointError as error:
        raise typer.BadParameter(str(error)) from None
    return name


def _check_renames(rules: list[str] | None) -> list[str] | None:
    for rule in rules or ():
        if not rule.partition("=")[0] or "=" not in rule:
            raise typer.BadParameter(f"{rule!r} is not of the form OLD=NEW.")
    return rules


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
RenameOption = Annotated[
    list[str] | None,
    typer.Option(
        "--rename", metavar="OLD=NEW", callback=_check_renames, help="Replace a substring of names."
    ),
]
NoVerifyOption = Annotated[bool, typer.Option("--no-verify", help="Do not check checksums.")]


@dataclass(frozen=True)
class Choice:
    dtype: str | None = None
    truncate: bool = False
    only: Sequence[str] | None = None
    exclude: Sequence[str] | None = None
    renames: Sequence[str] | None = None

    def __post_init__(self) -> None:
        if self.truncate and self.dtype is None:
            raise typer.BadParameter("--truncate needs --dtype.")

    def select(self, names: Iterable[str]) -> list[str]:
        """An `--only` that matches nothing is an error, since it is most likely a typo."""
        known = list(names)
        matches = {pattern: _matching(pattern, known) for pattern in self.only or ()}
        if unmatched := [f"{each!r}{nearest(each, known)}" for each, found in matches.items() if not found]:
            raise TensorNotFoundError(f"no tensor matches --only:{bulleted(unmatched)}")
        wanted = set().union(*matches.values()) if matches else set(known)
        wanted.difference_update(*(_matching(pattern, known) for pattern in self.exclude or ()))
        return [name for name in known if name in wanted]

    def rename(self, name: str) -> str:
        for rule in self.renames or ():
            old, _, new = rule.partition("=")
            name = name.replace(old, new)
        return name

    def result_info(self, info: TensorInfo, name: str) -> TensorInfo:
        """What a stored tensor becomes, which goes by `name` before it is renamed."""
        is_real = is_floating(info.dtype) or info.quantization is not None
        name, dtype = self.rename(name), as_dtype(self.dtype) if self.dtype and is_real else info.dtype
        if dtype == info.dtype:
            return info if name == info.name else replace(info, name=name)
        nbytes = math.prod(info.shape) * dtype.itemsize
        return TensorInfo(name, dtype, info.shape, nbytes, info.checksummed, stored_type_of(dtype).name)


def _matching(pattern: str, names: Sequence[str]) -> set[str]:
    """A name matches itself too, though it may hold brackets."""
    glob = re.compile(fnmatch.translate(pattern))
    return {name for name in names if name == pattern or glob.match(name)}


def without_opaque(infos: Iterable[TensorInfo]) -> list[TensorInfo]:
    kept = []
    for info in infos:
        if info.stored_type in OPAQUE_TYPES:
            notice(f"note: skipping {info.name!r}, a {info.stored_type} that only TensorFlow can decode.")
        else:
            kept.append(info)
    return kept
