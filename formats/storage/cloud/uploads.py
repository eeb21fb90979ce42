"""Saves to a bucket: stage on the local disk, upload, and put the file that commits the save last.

A bucket has no rename and no lock, so a destination has one writer at a time.
"""

import contextlib
import posixpath
import shutil
import tempfile
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import BinaryIO

from formats.errors import (
    CheckpointError,
    CheckpointExistsError,
    UnsupportedError,
    already_exists,
    cannot_replace,
)
from formats.storage.cloud import clients, urls
from formats.storage.cloud.buckets import CloudStorage, ask
from formats.storage.local import storage_error
from formats.storage.ranges import read_bytes
from formats.storage.threads import map_concurrently

PART_BYTES = 16 << 20
_MOST_PARTS = 10_000
_FILES_AT_ONCE, _PARTS_AT_ONCE = 4, 4


class CloudStage:
    def __init__(self, destination: str, directory: str, as_directory: bool) -> None:
        self._storage, self._destination, self._directory = CloudStorage(), destination, directory
        self._parent = destination if as_directory else posixpath.dirname(destination)
        self._names: list[str] = []

    def create(self, name: str) -> BinaryIO:
        Path(self._directory, name).parent.mkdir(parents=True, exist_ok=True)
        self._names.append(name)
        return Path(self._directory, name).open("w+b")

    def commit(self, *, overwrite: bool) -> None:
        names = self._names
        exists = self._storage.stat_file(f"{self._parent}/{names[-1]}") is not None
        if exists and len(names) > 1:
            raise cannot_replace(self._destination)
        if exists and not overwrite:
            raise already_exists(self._destination)
        self._publish(self._parent, names, replace=overwrite and len(names) == 1)

    def _publish(self, parent: str, names: Sequence[str], *, replace: bool) -> None:
        *others, last = names
        uploaded = []

        def upload(name: str) -> None:
            _put(f"{parent}/{name}", Path(self._directory, name), replace=True)
            uploaded.append(f"{parent}/{name}")

        try:
            map_concurrently(upload, others, _FILES_AT_ONCE)
        except CheckpointError:
            with contextlib.suppress(CheckpointError):
                map_concurrently(self._storage.delete, uploaded)
            raise
        # If this fails the others stay, because it may have arrived all the same.
        url, staged = f"{parent}/{last}", Path(self._directory, last)
        try:
            _put(url, staged, replace=replace)
        except CheckpointExistsError:
            if not self._holds(url, staged):  # a retry meets its own first attempt
                raise already_exists(self._destination) from None

    def _holds(self, url: str, staged: Path) -> bool:
        with contextlib.closing(self._storage.open(url)) as file:
            return (
                file.size == staged.stat().st_size and read_bytes(file, 0, file.size) == staged.read_bytes()
            )


def _put(url: str, staged: Path, *, replace: bool) -> None:
    """A file of several parts cannot be create-only. obstore aborts its upload if it fails."""
    size = staged.stat().st_size
    part_bytes = max(PART_BYTES, -(-size // _MOST_PARTS))
    create_only = not replace and size <= part_bytes and clients.can_create_only(urls.parse(url).scheme)
    ask(
        "put",
        url,
        "upload it",
        lambda client, key: client.put(
            key,
            staged,
            mode="create" if create_only else "overwrite",
            chunk_size=part_bytes,
            max_concurrency=_PARTS_AT_ONCE,
        ),
    )


def cloud_stage(destination: str, as_directory: bool) -> Generator[CloudStage, None, None]:
    if not urls.parse(destination).key:
        example = f"{destination}/model"
        raise UnsupportedError(
            f"it is a bucket. Give a name inside it, such as {example!r}.", path=destination
        )
    try:
        # Not a `TemporaryDirectory`, which a forked child would delete as it exits.
        directory = tempfile.mkdtemp(prefix="savedmodel-")
        try:
            yield CloudStage(destination, directory, as_directory)
        finally:
            shutil.rmtree(directory, ignore_errors=True)
    except OSError as error:
        if isinstance(error, CheckpointError):
            raise
        raise storage_error(
            "stage the save in the temporary directory (TMPDIR)", destination, error
        ) from error
