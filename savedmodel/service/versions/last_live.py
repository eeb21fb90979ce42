"""Keeps the files of what is live from a bucket on disk, for a start at which the bucket is down.

MODEL/VERSION/ in the live folder holds a version's objects and its bases', each under its bucket and key.
Its record is written last.
"""

import contextlib
import functools
import json
import os
import shutil
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from formats import storage
from formats.checksums import CRC32C
from formats.errors import StorageError
from formats.interface import (
    DELTA_SUFFIX,
    INDEX_SUFFIX,
    Digests,
    bases_of,
    open_alone,
    whole_copy,
    writer_lock,
)
from formats.storage import File
from savedmodel.service.cache_folder import live_folder, name_for
from savedmodel.service.versions.delta_bases import DeltaBases
from savedmodel.service.versions.policy import Version
from savedmodel.service.versions.scanning import Found, list_files

_RECORD = "record.json"
_CHUNK_BYTES = 32 << 20


class ModelDirectory(NamedTuple):
    model: str
    directory: str


class _Record(NamedTuple):
    source: ModelDirectory
    version: Version
    url: str
    has_graph: bool
    is_step: bool
    objects: Mapping[str, tuple[str, int]]  # the version and the CRC-32C, by URL


class LastLive:
    """It blocks. Servers on one host may share it."""

    def __init__(self, cache: str) -> None:
        self._folder = live_folder(cache)

    def _model_folder(self, source: ModelDirectory) -> Path:
        return self._folder / name_for(*source)

    def sources(self) -> set[ModelDirectory]:
        return {record.source for each in self._folder.iterdir() for record in _records(each).values()}

    def versions(self, source: ModelDirectory) -> list[Found]:
        return [
            Found(
                each.version,
                str(_local(folder, each.url)),
                has_graph=each.has_graph,
                is_step=each.is_step,
                check_copy=functools.partial(_check, folder, each),
            )
            for folder, each in _records(self._model_folder(source)).items()
        ]

    def keep(self, source: ModelDirectory, live: Collection[Found]) -> None:
        """Make these the versions that it holds."""
        model_folder, wanted = self._model_folder(source), {each.version.files[:32]: each for each in live}
        highest = max((each.version.number for each in live), default=-1)
        for folder in (self._folder, model_folder):
            folder.mkdir(0o700, parents=True, exist_ok=True)
        with writer_lock(f"{model_folder}.lock"):
            # An older version stays until its successor is whole. One that was withdrawn must not come back.
            records = _records(model_folder)
            for folder in list(model_folder.iterdir()):
                record = records.get(folder)
                if not record or (folder.name not in wanted and record.version.number >= highest):
                    _remove(folder)
            for name, found in wanted.items():
                if model_folder / name not in records and not found.check_copy:
                    _copy_version(source, found, model_folder / name)
            for folder in list(model_folder.iterdir()):
                if folder.name not in wanted:
                    _remove(folder)


def _records(model_folder: Path) -> dict[Path, _Record]:
    """By each whole version's folder."""
    records = {}
    for path in model_folder.glob(f"*/{_RECORD}"):
        with contextlib.suppress(OSError, ValueError, TypeError):  # then it is copied again
            read = _Record(**json.loads(path.read_bytes()))
            records[path.parent] = read._replace(
                source=ModelDirectory(*read.source), version=Version(*read.version)
            )
    return records


def _remove(folder: Path) -> None:
    (folder / _RECORD).unlink(missing_ok=True)
    shutil.rmtree(folder)


def _local(folder: Path, url: str) -> Path:
    if not storage.is_inside(key := url.partition("://")[2]):
        raise StorageError("its key cannot be a file's name.", path=url)
    return folder / key


def _copy_version(source: ModelDirectory, found: Found, folder: Path) -> None:
    """An object that another kept version has is linked, so a delta costs only its own size."""
    known = {
        (url, version): (_local(other, url), checksum)
        for other, record in _records(folder.parent).items()
        for url, (version, checksum) in record.objects.items()
    }
    objects = {}
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(shutil.rmtree, folder, ignore_errors=True)
        for url, version in _objects(found).items():
            (path := _local(folder, url)).parent.mkdir(parents=True, exist_ok=True)
            if (url, version) in known and _link(known[url, version][0], path):
                objects[url] = version, known[url, version][1]
            else:
                objects[url] = version, _copy_object(url, version, path)
        record = _Record(source, found.version, found.path, found.has_graph, found.is_step, objects)
        with storage.stage(str(folder / _RECORD)) as stage:
            storage.commit_bytes(stage, _RECORD, json.dumps(record._asdict()).encode())
        on_failure.pop_all()


def _objects(found: Found) -> dict[str, str]:
    """The version of each object that loading it needs, by URL."""
    model_directory = storage.split(found.path)[0]
    own = {storage.join(found.directory, each.name): each.version for each in found.files}
    bases = set()  # each a directory or a step of the model
    for url in filter(lambda url: url.endswith(DELTA_SUFFIX), own):
        with open_alone(url, DeltaBases(model_directory).chain) as delta:
            for base in bases_of(delta):
                name = base.path.removeprefix(f"{model_directory}/").partition("/")[0]
                bases.add(name.removesuffix(DELTA_SUFFIX).removesuffix(INDEX_SUFFIX))
    objects = {
        storage.join(model_directory, each.name): each.version
        for each in (list_files(model_directory) if bases else ())
        if each.name.partition("/")[0] in bases or each.name.rpartition(".")[0] in bases
    }
    digests = Digests(found.directory)
    for sums in {each.source for url in own for each in digests.find(url)} - own.keys():
        if entry := storage.stat(sums):
            objects[sums] = entry.version
    return objects | own


def _link(path: Path, new_path: Path) -> bool:
    with contextlib.suppress(OSError):  # not every volume has hard links
        os.link(path, new_path)
        return True
    return False


def _copy_object(url: str, version: str, path: Path) -> int:
    """Returns its CRC-32C. What the host's cache has is linked, and so takes no more room."""
    checksum = 0
    with contextlib.closing(storage.open_file(url)) as file:
        if file.version != version:
            raise StorageError("it has been replaced since it was loaded.", path=url)
        is_linked = (cached := whole_copy(file)) and _link(Path(cached), path)
        with path.open("rb" if is_linked else "xb") as copy:
            for chunk in _chunks(file):
                checksum = CRC32C.update(chunk, checksum)
                if not is_linked:
                    copy.write(chunk)
            copy.flush()
            os.fsync(copy.fileno())
    return checksum


def _chunks(file: File) -> Iterator[memoryview]:
    """Each is valid until the next."""
    buffer = memoryview(bytearray(min(file.size, _CHUNK_BYTES)))
    for offset in range(0, file.size, _CHUNK_BYTES):
        file.read_into(chunk := buffer[: file.size - offset], offset)
        yield chunk


def _check(folder: Path, record: _Record) -> None:
    """Damage is a `StorageError`, since it says nothing about the version in the bucket."""
    for url, (_, expected) in record.objects.items():
        checksum = None
        if file := storage.try_open(str(_local(folder, url))):
            with contextlib.closing(file):
                checksum = functools.reduce(lambda crc, chunk: CRC32C.update(chunk, crc), _chunks(file), 0)
        if checksum != expected:
            with contextlib.suppress(OSError):
                (folder / _RECORD).unlink()
            raise StorageError("the cache's copy of it is damaged.", path=url)
