"""Finds the models below a root and the versions of a model, and digests each version's files. It blocks."""

import hashlib
import random
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from formats import storage
from formats.errors import CheckpointError, LimitError, MismatchError, StorageError
from formats.interface import GRAPH_FILES, STATE_FILE, StepDirectory
from formats.storage import Entry
from restore.errors import detached
from savedmodel.converting.huggingface import is_config_or_tokenizer
from savedmodel.service.settings import MAX_VERSION, ModelConfig
from savedmodel.service.versions.policy import Version

LAYOUT = "MODEL/VERSION/, where VERSION is an integer, or a CheckpointManager's directory as MODEL/"
_VERSION_NAME = re.compile(r"[0-9]+")
_MOST_FILES = 100_000
_MOST_DEPTH = 16
_LOCAL_POLL_SECONDS, _BUCKET_POLL_SECONDS = 1.0, 30.0
_BUCKET_JITTER = 0.25


class Found(NamedTuple):
    version: Version
    path: str
    problem: CheckpointError | None = None  # why its files cannot be listed, or told from others
    has_graph: bool = False
    is_step: bool = False  # of a run. Its path is a prefix, and it was whole when it was committed.
    files: Sequence[Entry] = ()  # named from `directory` down
    check_copy: Callable[[], None] | None = None  # if `path` is the cache's copy; raises if that is damaged

    @property
    def directory(self) -> str:
        """The one that holds its files."""
        return storage.split(self.path)[0] if self.is_step else self.path


class ModelScan(NamedTuple):
    numbers: Collection[int]  # of all its versions
    found: Mapping[int, Found]  # those that were looked into, and hold a file


def default_poll(place: str) -> float:
    return _BUCKET_POLL_SECONDS if storage.is_url(place) else _LOCAL_POLL_SECONDS


def poll_delay(place: str, poll: float) -> float:
    """Never less than a poll. Jitter keeps replicas that started together from listing a bucket together."""
    return poll * (1 + random.uniform(0, _BUCKET_JITTER)) if storage.is_url(place) else poll


def scan_root(root: str) -> list[str]:
    """The names of its models."""
    entries = storage.list_directory(root)
    return [each.name for each in entries if each.is_directory and each.name[:1] not in ("", ".")]


def scan_model(config: ModelConfig, live: Collection[Version]) -> ModelScan:
    """Looks into the live versions, those that could go live, and what those may be compared with.

    So versions below the live ones cost nothing.
    """
    entries = storage.list_directory(config.directory)
    names = defaultdict[int, list[str]](list)
    for entry in entries:
        if entry.is_directory and _VERSION_NAME.fullmatch(entry.name) and int(entry.name) <= MAX_VERSION:
            names[int(entry.name)].append(entry.name)
    paths = {number: storage.join(config.directory, each[0]) for number, each in names.items()}

    def look_in_directory(number: int, path: str) -> Found | None:
        if len(names[number]) == 1:
            return scan_version(number, path)
        problem = f"the directories {' and '.join(names[number])} both have its number. Remove one."
        return Found(Version(number, "ambiguous"), path, MismatchError(problem, path=config.directory))

    look: Callable[[int, str], Found | None] = look_in_directory
    if not paths and any(entry.name == STATE_FILE and not entry.is_directory for entry in entries):
        paths, look = _steps(config), _step_finder(entries)

    def look_into(numbers: Sequence[int]) -> dict[int, Found]:
        results = storage.overlapped(config.directory, lambda number: look(number, paths[number]), numbers)
        return {each.version.number: each for each in results if each}

    live_numbers = {each.number for each in live}
    found = look_into(sorted(live_numbers & paths.keys()))
    others, kept, is_history = [], 0, False
    for number in sorted(paths, reverse=True):
        is_allowed = config.policy.allows(number)
        if number in found:
            kept += is_allowed
            is_history = found[number].version not in live
        elif is_history or (is_allowed and kept < config.policy.count) or number in config.labels.values():
            others.append(number)
            is_history = True
    return ModelScan(paths.keys(), found | look_into(others))


def _steps(config: ModelConfig) -> dict[int, str]:
    """A run's prefixes by step. When a run goes back, it abandons the higher steps that it had saved."""
    asked_for = {*(config.policy.only or ()), *config.labels.values()}
    prefixes, lowest_later = {}, MAX_VERSION
    for number, prefix, *_ in reversed(StepDirectory(config.directory).steps()):
        if number <= lowest_later or number in asked_for:
            prefixes[number] = prefix
        lowest_later = min(lowest_later, number)
    return prefixes


def _step_finder(entries: Sequence[Entry]) -> Callable[[int, str], Found | None]:
    """From one listing of the run. A step that was committed after it is left to the next scan."""
    companions = [entry for entry in entries if is_config_or_tokenizer(entry.name)]
    by_prefix = defaultdict[str, list[Entry]](list)
    for entry in entries:
        by_prefix[entry.name.rpartition(".")[0]].append(entry)

    def find(number: int, prefix: str) -> Found | None:
        files = by_prefix.get(storage.split(prefix)[1])
        return _found(number, prefix, files + companions)._replace(is_step=True) if files else None

    return find


def scan_version(number: int, path: str) -> Found | None:
    """None if it holds no file."""
    try:
        files = list_files(path)
    except CheckpointError as error:
        if isinstance(error, StorageError) and storage.is_url(path):
            raise  # an outage says nothing about this version
        return Found(Version(number, "unreadable"), path, detached(error))
    return _found(number, path, files) if files else None


def _found(number: int, path: str, files: Iterable[Entry]) -> Found:
    files = sorted(files)
    listed = [(entry.name, entry.size, entry.version) for entry in files]
    version = Version(number, hashlib.sha256(ascii((path, listed)).encode()).hexdigest())
    return Found(version, path, has_graph=any(entry.name in GRAPH_FILES for entry in files), files=files)


def list_files(path: str) -> list[Entry]:
    """At every depth, named by relative path. A bucket gives them all in one request."""
    lister = storage.walk_bucket if storage.is_url(path) else storage.list_directory
    files: list[Entry] = []
    directories = [""]
    while directories:
        directory = directories.pop()
        for entry in lister(storage.join(path, directory) if directory else path):
            name = storage.join(directory, entry.name)
            if entry.is_directory:
                directories.append(name)
            else:
                files.append(entry._replace(name=name))
        if directory.count("/") >= _MOST_DEPTH or len(files) + len(directories) > _MOST_FILES:
            raise LimitError(
                f"it has more than {_MOST_FILES:,} files or {_MOST_DEPTH} levels of directories. "
                "A symlink may lead in a circle.",
                path=path,
            )
    return files
