"""`savedmodel freeze`."""

from typing import Annotated

import typer

from formats.errors import printable
from savedmodel.cli.options import OverwriteOption, TagsOption, split_tags
from savedmodel.cli.output import JsonOption, counted, print_json


def command(
    source: Annotated[str, typer.Argument(metavar="SRC", help="A SavedModel's directory.")],
    destination: Annotated[str, typer.Argument(metavar="DEST", help="The directory to write.")],
    tags: TagsOption = None,
    overwrite: OverwriteOption = False,
    as_json: JsonOption = False,
) -> None:
    """Write a SavedModel with never-written variables as constants, and unused ones dropped."""
    from savedmodel import freeze, load, save

    with load(source, tags=split_tags(tags)) as model:
        frozen = freeze(model)
    save(frozen, destination, overwrite=overwrite)
    before, kept = len(model.variables), list(frozen.variables)
    if as_json:
        print_json({"path": destination, "signatures": list(frozen.signatures), "variables": kept})
    else:
        signatures = counted(len(frozen.signatures), "signature")
        print(f"{printable(destination)}: {signatures}; {len(kept):,} of {counted(before, 'variable')} left")
