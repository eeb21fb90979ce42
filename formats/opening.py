"""`formats.open`: finds a path's checkpoint and reads its index, again if a save gets in between."""

import abc
import os
from collections.abc import Callable
from contextlib import ExitStack
from typing import TypeVar

from formats import storage
from formats.checkpoint import Checkpoint
from formats.codecs import table
from formats.codecs.delta.bases import Chain
from formats.codecs.delta.reader import DeltaIndex, resolve_all
from formats.discovery.locate import is_unzipped_keras, locate
from formats.discovery.state_file import STATE_FILE
from formats.errors import CheckpointError, CheckpointNotFoundError, StorageError, located
from formats.layout import digests, vouching
from formats.layout.index import IndexBuilder
from formats.storage import File, PathLike, sums

_ATTEMPTS = 8
_T = TypeVar("_T")


class SelfOpening(os.PathLike[str]):
    """A path that opens its own checkpoint, and so can stand between a reader and the files."""

    @abc.abstractmethod
    def open_checkpoint(self) -> Checkpoint: ...


def open(path: PathLike, *, verify: bool = True) -> Checkpoint:
    """Read a checkpoint's metadata. `path` is a prefix, any of its files, or a directory that holds it.

    Without `verify`, the metadata is not checked against a SHA256SUMS or the Hub's SHA-256.
    """
    with digests.verifying(verify):
        checkpoint = _open(path, Chain(open_alone), with_bases=True)
    if not isinstance(checkpoint.index, DeltaIndex):
        return checkpoint
    with ExitStack() as resources:
        resources.enter_context(checkpoint)
        return Checkpoint(resolve_all(checkpoint.index), resources.pop_all())


def open_alone(path: PathLike, chain: Chain | None = None) -> Checkpoint:
    """Like `open`, but a delta's base is opened only when a tensor needs it."""
    return _open(path, chain or Chain(open_alone), with_bases=False)


def _open(path: PathLike, chain: Chain, *, with_bases: bool) -> Checkpoint:
    if isinstance(path, SelfOpening):
        return path.open_checkpoint()
    normalized = storage.pin(storage.normalize(path))

    def attempt() -> Checkpoint | None:
        checkpoint = _try_open(normalized, chain, prefer_directory=os.fsdecode(path).endswith("/"))
        return checkpoint if checkpoint and not _lost_its_chain(checkpoint, normalized, with_bases) else None

    with located(normalized):
        return retry_if_replaced(normalized, attempt)


def retry_if_replaced(path: PathLike, attempt: Callable[[], _T | None]) -> _T:
    """`attempt` gives None if a save replaced `path` meanwhile, so that it may have seen two saves."""
    for _ in range(_ATTEMPTS):
        if (result := attempt()) is not None:
            return result
    raise StorageError("it is being overwritten faster than it can be opened.", path=storage.normalize(path))


def _try_open(path: str, chain: Chain, *, prefer_directory: bool) -> Checkpoint | None:
    """None if a save replaced or pruned the checkpoint meanwhile, so that its files may be of two saves."""
    version, file = storage.local_version(path), None
    try:
        with sums.finding_bare(path) as bare:
            file = locate(path, prefer_directory=prefer_directory)
        if file is None:
            return Checkpoint(IndexBuilder("bundle", path).build(), ExitStack())
        root = path if file.path.startswith(f"{path}/") else ""
        checkpoint = _read(file, path, chain, sums.Digests(root, bare))
    except CheckpointError as error:
        was_pruned = file and isinstance(error, CheckpointNotFoundError) and not storage.stat(file.path)
        if was_pruned or (file and _was_replaced(file)) or storage.local_version(path) != version:
            return None
        raise
    if checkpoint.index.files != [file] and _was_replaced(file):
        checkpoint.close()
        return None
    return checkpoint


def _lost_its_chain(checkpoint: Checkpoint, path: str, with_bases: bool) -> bool:
    """Whether it is a delta that has been pruned with its bases since it was opened. Then this closes it."""
    if not isinstance(checkpoint.index, DeltaIndex):
        return False
    delta = checkpoint.index.delta
    # A run's latest step may be pruned before its bases are needed. On disk, open files outlive that.
    is_latest_step = not storage.is_url(path) and os.path.exists(storage.join(path, STATE_FILE))
    if with_bases or is_latest_step:
        try:
            delta.bases()
        except CheckpointError:  # if the delta is still there, whoever needs the base meets this again
            if not storage.stat(delta.file.path):
                checkpoint.close()
                return True
    return False


def _was_replaced(file: File) -> bool:
    return storage.local_version(file.path) not in (None, file.version)


def _read(file: File, path: str, chain: Chain, listed: sums.Digests) -> Checkpoint:
    with ExitStack() as resources:
        resources.callback(file.close)
        with vouching.opening(listed) as opening:
            file = opening.vouch(file)
            index = table.read_index(file, resources, chain)
            opening.finish(file, index)
        if index.format == "hdf5" and is_unzipped_keras(path, file):
            index.format = "keras"
        return Checkpoint(index, resources.pop_all())
