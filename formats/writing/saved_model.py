"""Writes a SavedModel's directory: its companions, which are the graph and the assets, and its variables.

With a base, a delta stands where the variables' bundle would.
"""

from collections.abc import Sequence
from dataclasses import replace

from formats import storage
from formats.codecs.bundle import writer as bundle
from formats.codecs.delta import bases
from formats.codecs.delta import writer as delta
from formats.codecs.delta.manifest import DELTA_SUFFIX
from formats.codecs.delta.reader import bases_of
from formats.codecs.writer import Base, WriteRequest
from formats.discovery.dependents import protect_bases
from formats.discovery.locate import GRAPH_FILES, VARIABLES_PREFIX
from formats.errors import CheckpointExistsError, already_exists, cannot_replace
from formats.storage import Stage

refusal = bundle.refusal


def write(stage: Stage, request: WriteRequest) -> Sequence[str]:
    _check_replaceable(request.destination, request.overwrite)
    if request.base:
        _check_holds_no_base(request.destination, request.base)
    protect_bases([request.destination] if request.overwrite else [])
    if request.base:
        name = VARIABLES_PREFIX + DELTA_SUFFIX
        delta.write(stage, replace(request, destination=storage.join(request.destination, name), name=name))
    elif request.feed.infos:
        bundle.write_shards(stage, VARIABLES_PREFIX, [request.feed])
    for name in sorted(request.companions, key=GRAPH_FILES.__contains__):
        storage.create_file(stage, name, request.companions[name])
    return ()


def _check_replaceable(destination: str, overwrite: bool) -> None:
    found, names = storage.stat(destination), set(storage.list_names(destination))
    if not names and (found is None or found.is_directory):
        return
    # What is left of a save that never got its graph may be replaced too.
    if not names or (names.isdisjoint(GRAPH_FILES) and not names <= {"variables", "assets", "assets.extra"}):
        raise CheckpointExistsError(
            "it exists and is not a SavedModel, so it is never replaced. Choose another name."
        )
    if storage.is_url(destination):  # where a dead writer's files lie in place, and need no permission
        if not names.isdisjoint(GRAPH_FILES):
            raise cannot_replace(destination)
    elif not overwrite:
        raise already_exists(destination)


def _check_holds_no_base(destination: str, base: Base) -> None:
    inside, chain = bases.identity(destination) + "/", (base.checkpoint, *bases_of(base.checkpoint))
    if any(bases.identity(each.path).startswith(inside) for each in chain):
        raise CheckpointExistsError("it holds a base that the delta needs. Choose another name.")
