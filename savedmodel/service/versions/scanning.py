"""Finds the models and versions below a root, and digests each version's files."""

import hashlib
import random
import re
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import aiofiles.os

from formats import storage
from formats.errors import CheckpointError, LimitError
from formats.storage import Entry
from restore.interface import detached
from savedmodel.service.versions.policy import Version

LAYOUT = "MODEL/VERSION/, where VERSION is an integer"
_VERSION_NAME = re.compile(r"[0-9]{1,18}")
_MOST_FILES = 100_000
_MOST_DEPTH = 16
_MOST_CANDIDATES = 4
_BUCKET_JITTER = 0.25


class Found(NamedTuple):
    version: Version
    path: str
    problem: CheckpointError | None = None  # why its files cannot be listed


class Known(NamedTuple):
    """What lets a scan of a model stop early."""

    live: int | None = None
    failed: Collection[Version] = ()
    pin: int | None = None


class ModelScan(NamedTuple):
    numbers: Collection[int]  # of all its version directories
    found: Mapping[int, Found]  # those that might be served, and hold a file


def poll_delay(root: str, poll: float) -> float:
    """Never less than a poll. Jitter keeps replicas that started together from listing a bucket together."""
    return poll * (1 + random.uniform(0, _BUCKET_JITTER)) if storage.is_url(root) else poll


class Scanner:
    def __init__(self, root: str) -> None:
        self._root = root

    async def _list(self, path: str, *, deep: bool = False) -> Sequence[Entry]:
        """With `deep`, a bucket gives the files at every depth, since that takes it only one request."""
        lister = storage.walk_bucket if deep and storage.is_url(path) else storage.list_directory
        entries: Sequence[Entry] = await aiofiles.os.wrap(lister)(path)
        return entries

    async def models(self) -> list[str]:
        return [
            each.name
            for each in await self._list(self._root)
            if each.is_directory and each.name[:1] not in ("", ".")
        ]

    async def model(self, name: str, known: Known) -> ModelScan:
        """Looks into versions from the highest down to the live one, so old ones cost nothing."""
        directory = storage.join(self._root, name)
        paths = {
            int(entry.name): storage.join(directory, entry.name)
            for entry in await self._list(directory)
            if entry.is_directory and _VERSION_NAME.fullmatch(entry.name)
        }
        found: dict[int, Found] = {}
        hopeful = 0
        for number in sorted((each for each in paths if known.pin in (None, each)), reverse=True):
            if version := await self.version(number, paths[number]):
                found[number] = version
                hopeful += version.version not in known.failed
                if number == known.live or hopeful == _MOST_CANDIDATES:
                    break
        return ModelScan(paths.keys(), found)

    async def version(self, number: int, path: str) -> Found | None:
        """None if it holds no file."""
        try:
            files = await self._files(path)
        except CheckpointError as error:
            return Found(Version(number, "unreadable"), path, detached(error))
        digest = hashlib.sha256(ascii(sorted(files)).encode()).hexdigest()
        return Found(Version(number, digest), path) if files else None

    async def _files(self, path: str) -> list[tuple[str, int, str]]:
        files, directories = [], [(path, 0)]
        while directories:
            directory, depth = directories.pop()
            for entry in await self._list(directory, deep=True):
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
