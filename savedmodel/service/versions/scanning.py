"""Finds the models and versions below a root, and digests each version's files."""

import hashlib
import random
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import aiofiles.os

from formats import storage
from formats.errors import CheckpointError, LimitError
from formats.storage import Entry
from restore.interface import detached
from savedmodel.service.settings import MAX_VERSION, VersionPolicy
from savedmodel.service.versions.policy import Version

LAYOUT = "MODEL/VERSION/, where VERSION is an integer"
_VERSION_NAME = re.compile(r"[0-9]+")
_MOST_FILES = 100_000
_MOST_DEPTH = 16
_SPARE_CANDIDATES = 3  # beyond those that the policy asks for, in case they fail
_LOCAL_POLL_SECONDS, _BUCKET_POLL_SECONDS = 1.0, 30.0
_BUCKET_JITTER = 0.25


class Found(NamedTuple):
    version: Version
    path: str
    problem: CheckpointError | None = None  # why its files cannot be listed


class Known(NamedTuple):
    """What lets a scan of a model stop early."""

    policy: VersionPolicy = VersionPolicy()
    live: Collection[int] = ()
    failed: Collection[Version] = ()


class ModelScan(NamedTuple):
    numbers: Collection[int]  # of all its version directories
    found: Mapping[int, Found]  # those that might be served, and hold a file


def default_poll(places: Iterable[str]) -> float:
    return _BUCKET_POLL_SECONDS if any(map(storage.is_url, places)) else _LOCAL_POLL_SECONDS


def poll_delay(places: Iterable[str], poll: float) -> float:
    """Never less than a poll. Jitter keeps replicas that started together from listing a bucket together."""
    return poll * (1 + random.uniform(0, _BUCKET_JITTER)) if any(map(storage.is_url, places)) else poll


async def scan_root(root: str) -> list[str]:
    """The names of its models."""
    return [each.name for each in await _list(root) if each.is_directory and each.name[:1] not in ("", ".")]


async def scan_model(directory: str, known: Known) -> ModelScan:
    """Looks only into the live versions and those that could join or replace them: old ones cost nothing."""
    paths = {
        int(entry.name): storage.join(directory, entry.name)
        for entry in await _list(directory)
        if entry.is_directory and _VERSION_NAME.fullmatch(entry.name) and int(entry.name) <= MAX_VERSION
    }
    found: dict[int, Found] = {}
    live = hopeful = 0
    for number in sorted(filter(known.policy.allows, paths), reverse=True):
        has_enough = live >= known.policy.count or hopeful >= known.policy.count + _SPARE_CANDIDATES
        if (number in known.live or not has_enough) and (
            version := await scan_version(number, paths[number])
        ):
            found[number] = version
            live += number in known.live
            hopeful += version.version not in known.failed
    return ModelScan(paths.keys(), found)


async def scan_version(number: int, path: str) -> Found | None:
    """None if it holds no file."""
    try:
        files = await _files(path)
    except CheckpointError as error:
        return Found(Version(number, "unreadable"), path, detached(error))
    digest = hashlib.sha256(ascii(sorted(files)).encode()).hexdigest()
    return Found(Version(number, digest), path) if files else None


async def _files(path: str) -> list[tuple[str, int, str]]:
    files, directories = [], [(path, 0)]
    while directories:
        directory, depth = directories.pop()
        for entry in await _list(directory, deep=True):
            if entry.is_directory:
                directories.append((storage.join(directory, entry.name), depth + 1))
            else:
                files.append((storage.join(directory, entry.name), entry.size, entry.version))
        if depth > _MOST_DEPTH or len(files) + len(directories) > _MOST_FILES:
            raise LimitError(
                f"it has more than {_MOST_FILES:,} files or {_MOST_DEPTH} levels of directories. "
                "A symlink may lead in a circle.",
                path=path,
            )
    return files


async def _list(path: str, *, deep: bool = False) -> Sequence[Entry]:
    """With `deep`, a bucket gives the files at every depth, since that takes it only one request."""
    lister = storage.walk_bucket if deep and storage.is_url(path) else storage.list_directory
    entries: Sequence[Entry] = await aiofiles.os.wrap(lister)(path)
    return entries
