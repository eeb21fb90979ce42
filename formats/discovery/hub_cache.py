"""A model's directory in Hugging Face's cache, which holds a snapshot for each revision that was fetched."""

import contextlib
import os
from collections.abc import Sequence

from formats import storage
from formats.errors import CheckpointNotFoundError, bulleted
from formats.storage import Entry

_SNAPSHOTS, _MAIN_REF = "snapshots", "refs/main"


def is_model_cache(directory: str, entries: Sequence[Entry]) -> bool:
    folders = {entry.name for entry in entries if entry.is_directory}
    has_cache_name = storage.split(directory)[1].startswith("models--")
    return _SNAPSHOTS in folders and (has_cache_name or not folders.isdisjoint({"refs", "blobs"}))


def find_snapshot(directory: str) -> str:
    """The main branch's snapshot, or else the only one: a download by tag or by commit notes no main."""
    snapshots = storage.join(directory, _SNAPSHOTS)
    commits = [entry.name for entry in storage.list_directory(snapshots) if entry.is_directory]
    if file := storage.try_open(storage.join(directory, _MAIN_REF)):
        with contextlib.closing(file):
            main = os.fsdecode(storage.read_whole(file, 1024)).strip()
        commits = [main] if main in commits else commits
    if len(commits) == 1:
        return storage.join(snapshots, commits[0])
    if not commits:
        raise CheckpointNotFoundError(
            "the cache holds no snapshot. Download the model again.", path=directory
        )
    choices = bulleted([f"{_SNAPSHOTS}/{commit}" for commit in commits])
    raise CheckpointNotFoundError(
        f"the cache holds several snapshots, and {_MAIN_REF} names none. Give one of them:{choices}",
        path=directory,
    )
