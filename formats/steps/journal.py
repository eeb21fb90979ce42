"""Lets a save in a directory of steps clear what a dead writer left.

Before a save writes or deletes a step, it notes the name here. So the next save can tell such a leftover
from a step that someone else put there, which it never touches.
"""

import contextlib
import json
import warnings
import zlib
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any

from formats import storage
from formats.codecs.bundle import writer
from formats.codecs.bundle.names import INDEX_SUFFIX
from formats.codecs.delta.manifest import DELTA_SUFFIX
from formats.discovery.state_file import JOURNAL_FILE, STATE_FILE, STEP_NAME
from formats.errors import CheckpointError, CheckpointNotFoundError, UnsupportedError
from formats.limits import MAX_STATE_BYTES
from formats.storage import sums

_VERSION = 2


class Journal:
    """`listed` gives the prefixes that the state file lists now. Change it only under that file's lock."""

    def __init__(self, directory: str, listed: Callable[[], Container[str]]) -> None:
        self._directory, self._listed = directory, listed
        self._path = storage.join(directory, JOURNAL_FILE)

    def read(self) -> list[str]:
        try:
            journal = _decode(storage.read_file(self._path, MAX_STATE_BYTES))
            if journal["version"] > _VERSION:
                raise UnsupportedError("a later release wrote this. Save with that.", path=self._path)
            if not journal["is_first"] and storage.stat(storage.join(self._directory, STATE_FILE)) is None:
                return []  # the state file is lost, and with it which of these were committed
            return [name for name in journal["names"] if STEP_NAME.fullmatch(name)]
        except (CheckpointNotFoundError, ValueError, KeyError, TypeError, RecursionError):
            return []  # which at worst leaves files behind

    @contextlib.contextmanager
    def noting(self, names: Sequence[str], *, is_first: bool = False) -> Iterator[None]:
        """Note these steps before a block that changes them, and clear up at once if it fails."""
        self._write(names, is_first)
        try:
            yield
        except Exception:
            with contextlib.suppress(CheckpointError):
                self.clear_up(names)
            raise

    def _write(self, names: Sequence[str], is_first: bool) -> None:
        with storage.stage(self._path) as stage:
            storage.commit_bytes(
                stage, JOURNAL_FILE, _encode({"version": _VERSION, "names": names, "is_first": is_first})
            )

    def clear_up(self, names: Sequence[str], *, were_staged: bool = True) -> list[str]:
        """Delete those of these steps that are not listed. Returns those to try again later."""
        listed = self._listed() if names else ()
        stuck = []
        for name in dict.fromkeys(names):
            prefix = storage.join(self._directory, name)
            try:
                # Staging clears what a dead writer left. An ExitStack would keep the locks after Ctrl-C.
                stage: Any = storage.stage if were_staged else contextlib.nullcontext
                with stage(prefix), stage(prefix + DELTA_SUFFIX):
                    if prefix in listed:
                        _delete_strays(prefix)
                        continue
                    with sums.withdrawn([prefix], are_prefixes=True):
                        _delete_step(prefix)
            except CheckpointError as error:
                warnings.warn(f"an old step could not be removed: {error}", RuntimeWarning, stacklevel=1)
                stuck.append(name)
        if not stuck:
            if names and were_staged:
                # This syncs the directory. After a power cut, a step that outlived its journal would look
                # like one that the state file has lost.
                self._write([], is_first=False)
            storage.delete(self._path)
        return stuck


def _encode(journal: Any) -> bytes:
    """Two copies of a line of JSON, each after its CRC-32, so that damage to one loses nothing."""
    text = json.dumps(journal).encode()
    return b"%08x %b\n" % (zlib.crc32(text), text) * 2


def _decode(data: bytes) -> Any:
    for copy in (data[: len(data) // 2], data[len(data) // 2 :]):
        if copy[:8] == b"%08x" % zlib.crc32(copy[9:-1]):
            return json.loads(copy[9:-1])
    return json.loads(data)  # version 1 is the JSON alone


def _delete_strays(prefix: str) -> None:
    """A bundle may have taken the place of a delta, or have been on the way to it."""
    if storage.stat(prefix + INDEX_SUFFIX):
        writer.delete_stray_shards(prefix)
        with sums.withdrawn([prefix + DELTA_SUFFIX]):
            storage.delete(prefix + DELTA_SUFFIX)
    elif storage.stat(prefix + DELTA_SUFFIX):
        writer.delete_shards(prefix)


def _delete_step(prefix: str) -> None:
    storage.delete(prefix + DELTA_SUFFIX)
    if storage.stat(prefix + INDEX_SUFFIX):
        storage.delete(prefix + ".meta")  # the graph that a TF1 Saver puts with each step
        storage.delete(prefix + INDEX_SUFFIX)
    writer.delete_shards(prefix)
