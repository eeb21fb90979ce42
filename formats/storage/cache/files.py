"""An object that is read through its entry in the cache.

A read fetches the blocks that are missing, or waits for whoever is fetching them, and then checks them as it
reads them from disk. After any fault of the cache's, reads go straight to the bucket.

Those reads also take a checksum of each tensor. Once all are recorded, a restore reads the `LocalCopy`.
"""

import functools
import itertools
import logging
import time
from collections import deque

import numpy as np
import numpy.typing as npt

from formats.checksums import Algorithm
from formats.errors import StorageError, printable
from formats.storage import records
from formats.storage.cache.directory import CacheDirectory, entry_name
from formats.storage.cache.entries import BLOCK_BYTES, CacheEntry, count_blocks
from formats.storage.cloud.objects import CloudFile
from formats.storage.local import LOCAL_READ_SIZES, Descriptor, LocalFile, NativeRead
from formats.storage.ranges import check_range
from formats.storage.records import FileBlocks
from formats.storage.threads import map_concurrently

_POLL_SECONDS = 0.01
_PATIENCE_SECONDS = 30  # with a process that has claimed blocks, and may have been stopped
_RECENT_BLOCKS = 4

log = logging.getLogger("restore.cache")


@functools.lru_cache(maxsize=16)
def _warn_once(directory: str, problem: str) -> None:
    log.warning("reading past the cache in %s: %s", printable(directory), problem)


def _blocks_around(offset: int, length: int) -> range:
    return range(offset // BLOCK_BYTES, count_blocks(offset + length))


class CachedFile:
    def __init__(self, origin: CloudFile, directory: CacheDirectory) -> None:
        self.path, self.size, self.version = origin.path, origin.size, origin.version
        self._origin, self._directory = origin, directory
        self._entry = directory.find(origin)  # it is made by the first read
        self._is_storing = True
        self._recent: deque[tuple[int, memoryview]] = deque(maxlen=_RECENT_BLOCKS)  # small reads come in runs
        self._recording: tuple[FileBlocks, npt.NDArray[np.bool_]] | None = None  # and the blocks still unread
        self.local_copy: LocalCopy | None = None
        if self._entry and (
            record := records.load_record(self._entry.record_path, entry_name(self._origin), self.size)
        ):
            self.local_copy = LocalCopy(self, self._entry.data, record)
        self.read_sizes = LOCAL_READ_SIZES if self.local_copy else origin.read_sizes

    def read_into(self, buffer: memoryview, offset: int) -> None:
        self._origin.check_open()
        check_range(self, offset, len(buffer))
        step = self._origin.read_sizes.chunk_bytes

        def read_part(start: int) -> None:
            if not self.read_cached(part := buffer[start : start + step], offset + start):
                self._origin.read_into(part, offset + start)

        map_concurrently(read_part, range(0, len(buffer), step))

    def read_cached(self, buffer: memoryview, offset: int) -> bool:
        """False if the cache cannot hold these bytes."""
        try:
            if self._entry is None and self._is_storing:
                self._entry = self._directory.add(self._origin)
            if (entry := self._entry) is None:
                return False
            if self._read_stored(entry, buffer, offset):
                return True
            for _ in range(2):  # a stored block may prove damaged once the missing ones have come
                if self._is_storing:
                    self._fetch_missing(entry, _blocks_around(offset, len(buffer)))
                    if self._read_stored(entry, buffer, offset):
                        return True
        except OSError as error:
            self._is_storing = False
            _warn_once(self._directory.path, error.strerror or type(error).__name__)
        return False

    def _read_stored(self, entry: CacheEntry, buffer: memoryview, offset: int) -> bool:
        while buffer:
            number, skipped = divmod(offset, BLOCK_BYTES)
            if count := 0 if skipped else len(buffer) - len(buffer) % BLOCK_BYTES:
                if not self._read_blocks(entry, buffer[:count], number):
                    return False
            elif block := self._block(entry, number):
                count = len(part := block[skipped : skipped + len(buffer)])
                buffer[:count] = part
            else:
                return False
            buffer, offset = buffer[count:], offset + count
        return True

    def _block(self, entry: CacheEntry, number: int) -> memoryview | None:
        for known, block in self._recent.copy():
            if known == number:
                return block
        block = np.empty(min(BLOCK_BYTES, self.size - number * BLOCK_BYTES), np.uint8).data
        if not self._read_blocks(entry, block, number):
            return None
        self._recent.append((number, block))
        return block

    def _read_blocks(self, entry: CacheEntry, buffer: memoryview, first: int) -> bool:
        if not entry.read(buffer, first):
            return False
        if recording := self._recording:
            record, unread = recording
            record.take(buffer, first * BLOCK_BYTES, 0)
            unread[first : first + count_blocks(len(buffer))] = False
            if not unread.any():
                self._recording = None
                records.save_record(entry.record_path, entry_name(self._origin), record)
        return True

    def _fetch_missing(self, entry: CacheEntry, blocks: range) -> None:
        # The first and the last block are claimed on their own, because neighbouring reads share them.
        cuts = sorted({blocks.start, blocks.start + 1, blocks.stop - 1, blocks.stop})
        parts = list(itertools.starmap(range, itertools.pairwise(cuts)))
        deadline = time.monotonic() + _PATIENCE_SECONDS
        with entry.claiming() as claims:
            while parts:
                is_mine = claims.take(blocks) or time.monotonic() > deadline
                mine = [part for part in parts if is_mine or claims.take(part)]
                wanted = entry.missing(blocks) & [any(x in part for part in mine) for x in blocks]
                runs = np.flatnonzero(np.diff(wanted, prepend=False, append=False)) + blocks.start
                for first, stop in runs.reshape(-1, 2).tolist():
                    data = np.empty(min(stop * BLOCK_BYTES, self.size) - first * BLOCK_BYTES, np.uint8).data
                    self._origin.fetch(data, first * BLOCK_BYTES)
                    entry.store(data, first)
                claims.release()
                parts = [part for part in parts if part not in mine and entry.missing(part).any()]
                if parts:
                    time.sleep(_POLL_SECONDS)

    def record_tensors(self, ranges: npt.NDArray[np.int64], algorithm: Algorithm) -> None:
        """`ranges` has each tensor's start and end. The record is saved once they have all been read."""
        ranges = ranges[ranges[:, 0] < ranges[:, 1]]
        count = count_blocks(self.size)
        begun = np.bincount(ranges[:, 0] // BLOCK_BYTES, minlength=count + 1)
        ended = np.bincount(-(-ranges[:, 1] // BLOCK_BYTES), minlength=count + 1)
        record = records.blank_blocks(self.size, (ranges, np.arange(count) * BLOCK_BYTES), algorithm)
        self._recording = record, np.cumsum(begun - ended)[:count] > 0
        self._recent.clear()

    def forget(self, offset: int, length: int) -> None:
        self._recent.clear()
        self._recording = None
        if entry := self._entry:
            try:
                entry.forget(_blocks_around(offset, length))
            except OSError:
                self._entry, self._is_storing = None, False

    def whole_copy(self) -> str | None:
        step = self._origin.read_sizes.chunk_bytes

        def read_part(offset: int) -> bool:
            return self.read_cached(np.empty(min(step, self.size - offset), np.uint8).data, offset)

        self._recent.clear()
        is_whole = all(map_concurrently(read_part, range(0, self.size, step)))
        return self._entry.data_path if is_whole and self._entry else None

    def close(self) -> None:
        self._origin.close()
        self._entry, self._is_storing, self._recording = None, False, None
        self._recent.clear()
        if copy := self.local_copy:
            copy.close()
        self.local_copy = None


class LocalCopy(LocalFile):
    """An entry's data, for native workers and mappings. Whoever reads it so must check it with `record`."""

    def __init__(self, cached: CachedFile, data: Descriptor, record: FileBlocks) -> None:
        self.path, self.size, self.version = cached.path, cached.size, cached.version
        self.cached, self.record = cached, record
        self._descriptor, self._is_mapped = data, False

    def natively(self) -> NativeRead | None:
        return NativeRead([descriptor]) if (descriptor := self._descriptor) else None

    def descriptor(self) -> Descriptor:
        self._is_mapped = True
        return super().descriptor()

    def read_into(self, buffer: memoryview, offset: int) -> None:
        if not self._is_mapped:
            self.cached.read_into(buffer, offset)
        elif not self.cached.read_cached(buffer, offset):  # the bucket's bytes would not mend the mapping
            raise StorageError(
                "its copy in the cache is damaged, and cannot be written. Restore without mmap.",
                path=self.path,
            )
