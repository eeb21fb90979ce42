"""Finds the deltas near a checkpoint that need it as their base, so that no writer destroys it."""

import contextlib
import os
import posixpath
import re
from collections.abc import Iterable, Iterator, Sequence

from formats import storage
from formats.checksums import CRC32C
from formats.codecs import table
from formats.codecs.bundle.names import INDEX_SUFFIX
from formats.codecs.delta import bases, manifest
from formats.codecs.delta.contents import bytes_of
from formats.codecs.delta.manifest import DELTA_SUFFIX
from formats.codecs.writer import Feed, Reading
from formats.discovery.locate import VARIABLES_PREFIX
from formats.discovery.nearby import list_children
from formats.discovery.state_file import STATE_FILE, save_exists
from formats.discovery.survey import shards_of
from formats.dtypes import Array
from formats.errors import CheckpointError, CheckpointExistsError, StorageError, bulleted
from formats.layout.index import TensorInfo
from formats.storage.seam import AccessDeniedError

_MOST_NEIGHBOURS = 10_000  # names in another directory, and objects in one listing of a bucket
_VARIABLES = posixpath.dirname(VARIABLES_PREFIX)
_STEP_DELTA = re.compile(rf"-[0-9]+{re.escape(DELTA_SUFFIX)}$")


def protect_bases(
    paths: Sequence[str],
    infos: Sequence[TensorInfo] = (),
    arrays: Iterable[Array] | Reading = (),
    *,
    ignoring: Iterable[str] = (),
) -> Iterable[Array] | Reading:
    """Raise if a delta needs one of these files, prefixes or directories, which are about to be replaced.

    A delta may be made whole in place, since its tensors stay the same. For that, pass the new tensors, and
    write the arrays that this returns: they raise at the first that differs.
    """
    found = find_dependents(paths, ignoring=ignoring)
    if not found:
        return arrays
    path = next(iter(found.values()))
    refusal = CheckpointExistsError(
        "it is the base of these deltas, which would be lost. Choose another name; or first make each whole "
        f"with `savedmodel save`, and delete it.{bulleted(sorted(found), most=20)}",
        path=path,
    )
    entries = {entry.name: entry for entry in _delta_entries(path)}
    old = {name: (entry.type, entry.shape) for name, entry in entries.items()}
    if not old or old != {info.name: (info.stored_type, info.shape) for info in infos}:
        raise refusal

    feed = Feed.of(infos, arrays)

    def unchanged(rows: Iterable[int]) -> Iterator[Array]:
        rows = list(rows)
        for row, array in zip(rows, feed.read(rows), strict=False):
            if CRC32C.update(bytes_of(array).data, 0) != entries[infos[row].name].checksum:
                raise refusal
            yield array

    return unchanged if feed.is_repeatable else unchanged(range(len(infos)))


def _delta_entries(path: str) -> list[manifest.DeltaEntry]:
    """The tensors of the delta that a path or a prefix opens. Empty if it opens anything else."""
    with _unless_unreadable():
        if file := storage.open_first([path + INDEX_SUFFIX, path, path + DELTA_SUFFIX]):
            with contextlib.closing(file):
                return manifest.read(file).tensors
    return []


def find_dependents(paths: Sequence[str], *, ignoring: Iterable[str] = ()) -> dict[str, str]:
    """Each delta whose base is, or lies in, one of these paths of one directory; with that path.

    It searches their directory, the one above, and the directories in either, but not the deltas that
    `ignoring` names.
    """
    targets = {_resolve(path): path for path in paths if save_exists(path) or storage.stat(path)}
    if not targets:
        return {}
    directory = storage.split(next(iter(targets)))[0]
    deltas = sorted(set(map(_resolve, _deltas_near(directory))).difference(map(_resolve, ignoring)))
    found = {}
    for delta, needed in zip(deltas, storage.overlapped(directory, _needed_paths, deltas), strict=True):
        for target, path in targets.items():
            is_replaced_too = f"{delta}/".startswith(f"{target}/") or delta == target + DELTA_SUFFIX
            if not is_replaced_too and any(f"{each}/".startswith(f"{target}/") for each in needed):
                found[delta] = path
    return found


def _resolve(path: str) -> str:
    """Without links among its directories. A save replaces a link itself, and leaves its target."""
    directory, name = storage.split(path)
    return storage.join(bases.identity(directory or "."), name)


def _needed_paths(delta: str) -> list[str]:
    """Every spelling of the files that hold a delta's base."""
    with _unless_unreadable():
        if (name := manifest.peek_base(delta)) is None:
            return []
        base = bases.find_base(delta, name)
        paths = [base, base + DELTA_SUFFIX, base.removesuffix(INDEX_SUFFIX)]
        if base.endswith(table.SHARD_INDEX_SUFFIXES):
            directory, index = storage.split(base)
            paths += [storage.join(directory, shard) for shard in shards_of(directory, index)]
        return [*map(_resolve, paths), *map(bases.identity, paths)]
    return []


@contextlib.contextmanager
def _unless_unreadable() -> Iterator[None]:
    """Someone else's file, damaged or not ours to read, must not stop a save. A fault of the storage must."""
    try:
        yield
    except CheckpointError as error:
        is_denied = isinstance(error, AccessDeniedError) or isinstance(error.__context__, PermissionError)
        if isinstance(error, StorageError) and not is_denied:
            raise


def _deltas_near(directory: str) -> list[str]:
    """Not those that a bundle hides, nor another run's steps, whose bases lie beside them."""
    home = storage.split(directory)[0] if storage.split(directory)[1] == _VARIABLES else directory
    deltas = []
    for place, names in _files_near(home).items():
        is_other_run = place != directory and STATE_FILE in names
        deltas += [
            storage.join(place, name)
            for name in names
            if name.endswith(DELTA_SUFFIX)
            and not (is_other_run and _STEP_DELTA.search(name))
            and name.removesuffix(DELTA_SUFFIX) + INDEX_SUFFIX not in names
        ]
    return deltas


def _files_near(home: str) -> dict[str, set[str]]:
    """The files' names, by directory. A SavedModel's `variables` count as a part of its directory."""
    parent = storage.split(home)[0]
    if storage.is_url(home) and (files := _walk(parent)) is not None:
        return files
    listings = {each: list_children(each) for each in {home, parent}}
    others = {storage.join(place, name) for place in listings for name in listings[place].directories}
    while places := list(others - listings.keys()):
        found = storage.overlapped(home, lambda place: list_children(place, _MOST_NEIGHBOURS), places)
        listings |= zip(places, found, strict=True)
        others = {
            storage.join(place, _VARIABLES)
            for place in places
            if _VARIABLES in listings[place].directories and os.path.basename(place) != _VARIABLES
        }
    return {place: set(listing.files) for place, listing in listings.items()}


def _walk(url: str) -> dict[str, set[str]] | None:
    """The same from one listing of a bucket, which spares a request for each directory. None if too long."""
    try:
        entries = storage.walk_bucket(url, most=_MOST_NEIGHBOURS)
    except StorageError:  # such as a right to list only our own prefix
        return None
    files: dict[str, set[str]] = {}
    for entry in entries:
        place, name = storage.split(storage.join(url, entry.name))
        files.setdefault(place, set()).add(name)
    # The markers of folders count towards the limit, but are not among the entries.
    return files if len(entries) < _MOST_NEIGHBOURS // 2 else None
