"""A file that a SHA-256 vouches for.

It is hashed once, and that pass also takes the checksums of its blocks, which are recorded under the digest.
From then on, in any process, a read is checked against those. Such a file is in one of three states:

    opening      its index is being read; what cannot be checked yet is noted, and checked after the pass
    unconfirmed  it has no blocks yet; a read waits for the pass, unless it is made `provisionally`
    confirmed    it has blocks, by a pass or from a record
"""

import contextlib
import contextvars
import hashlib
import os
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from formats.checksums import CRC32C, Algorithm
from formats.errors import ChecksumError
from formats.storage import File, cache, hub, records
from formats.storage.downloads import HubFile
from formats.storage.ranges import check_range
from formats.storage.records import FileBlocks
from formats.storage.streams import ReadAhead
from formats.storage.sums import THE_HUB, Digest
from formats.storage.threads import map_concurrently

_STEP_BYTES = 4 << 20
_PASS_BYTES = 32 << 20  # read at once from a disk, since each call may have to wait for the GIL afterwards
_KEPT_SPANS = 4
_EVERY_FILE = object()
_exempt: contextvars.ContextVar[object] = contextvars.ContextVar("exempt", default=None)


@contextlib.contextmanager
def _exempting(subject: object) -> Iterator[None]:
    token = _exempt.set(subject)
    try:
        yield
    finally:
        _exempt.reset(token)


def verifying(verify: bool) -> contextlib.AbstractContextManager[None]:
    """If false, reads in this block pass over digests."""
    return contextlib.nullcontext() if verify else _exempting(_EVERY_FILE)


def confirm(file: File) -> None:
    """Call it before handing out anything that a file's header decided. It may hash the file."""
    if isinstance(file, VouchedFile) and _exempt.get() not in (file, _EVERY_FILE):
        file.confirm()


class _Range(NamedTuple):
    offset: int
    length: int
    checksum: int


class _Progress(NamedTuple):
    """Of a pass. It is replaced whole, so that a failed read, Ctrl-C or a fork leaves it consistent."""

    position: int
    sha256: Any
    unfinished: int  # the checksum of what has been seen of the present block


class VouchedFile:
    """Stands in for `raw`, and checks what is read."""

    def __init__(self, raw: File, digests: Sequence[Digest], *, is_opening: bool = False) -> None:
        self.path, self.size, self.version, self.read_sizes = raw.path, raw.size, raw.version, raw.read_sizes
        self.raw, self.digests, self._sha256 = raw, digests, digests[0].sha256
        self._is_opening, self._is_closed = is_opening, False
        self._record_path = records.record_path(self._sha256)
        is_agreed = len({each.sha256 for each in digests}) == 1
        self._recorded = records.load_record(self._record_path, self._sha256, raw.size) if is_agreed else None
        self._confirmed = self._recorded
        is_at_hand = isinstance(raw, HubFile) or not raw.read_sizes.remote
        if is_at_hand and not self._recorded and _exempt.get() is not _EVERY_FILE:
            self.read_sizes = raw.read_sizes._replace(split_bytes=_PASS_BYTES)
        self._blocks: FileBlocks | None = None  # those that the pass fills in
        self._progress = _Progress(0, hashlib.sha256(), 0)
        self._notes: list[_Range] = []  # reads that were not hashed, and have yet to be checked
        self._damaged: list[tuple[int, int]] = []  # the blocks that failed while it was opening
        self._failure: str | None = None
        self._spans: deque[tuple[int, memoryview]] = deque(maxlen=_KEPT_SPANS)
        self._passes: dict[int, tuple[threading.RLock, File]] = {}  # by process: the lock, and the reader

    # ---- Opening

    def end_opening(self, tensors: npt.NDArray[np.int64], algorithm: Algorithm) -> None:
        """`tensors` has the start and the end of each range that may later be read on its own."""
        self._is_opening = False
        for start, end in self._damaged:  # a look at the first bytes may have strayed into a tensor
            if not ((tensors[:, 0] <= start) & (end <= tensors[:, 1])).any():
                raise self._mismatch_in(start, end - start)
        if self._confirmed is None:
            notes = [(offset, offset + length) for offset, length, _ in self._notes]
            self._blocks = records.blank_blocks(self.size, (tensors, notes), algorithm)
            if isinstance(self.raw, HubFile):
                self.raw.observe(self._take_downloaded)

    def end_checking(self) -> None:
        """For a file that no tensor's read is sure to confirm: do that now, if it has decided anything."""
        if (self._notes or isinstance(self.raw, HubFile)) and _exempt.get() is not _EVERY_FILE:
            self.confirm()
        if self._is_closed:
            self.raw.close()

    @property
    def known_damage(self) -> ChecksumError | None:
        return next((self._mismatch_in(start, end - start) for start, end in self._damaged), None)

    def close(self) -> None:
        self._is_closed = True
        if not self._is_opening:
            self._passes.clear()
            self.raw.close()

    # ---- Reading

    @property
    def blocks(self) -> FileBlocks | None:
        """None until they, and all that has been read, are confirmed."""
        return None if self._notes or self.is_downloading else self._confirmed

    @property
    def is_downloading(self) -> bool:
        """Whether it is on the Hub, and has yet to arrive."""
        return isinstance(self.raw, HubFile) and self.raw.local is None

    def provisionally(self) -> contextlib.AbstractContextManager[None]:
        """Reads in this block feed the pass, if they come in order. Hand out nothing before `confirm`."""
        return _exempting(self)

    def read_into(self, buffer: memoryview, offset: int) -> None:
        check_range(self, offset, len(buffer))
        exempt = _exempt.get()
        if exempt is _EVERY_FILE or not len(buffer):
            self.raw.read_into(buffer, offset)
        elif self._confirmed is None and exempt is self:
            self._read_provisionally(buffer, offset)
        elif self._confirmed is None and (self._is_opening or len(buffer) == self.size):
            self._read_unhashed(buffer, offset)
        else:
            confirm(self)
            self._read_checked(buffer, offset)

    def _read_unhashed(self, buffer: memoryview, offset: int) -> None:
        self.raw.read_into(buffer, offset)
        if len(buffer) == self.size and self._matches(hashlib.sha256(buffer).hexdigest()):
            self._notes = [x for x in self._notes if CRC32C.update(buffer[x[0] :][: x[1]], 0) != x.checksum]
        else:
            self._notes.append(_Range(offset, len(buffer), CRC32C.update(buffer, 0)))
        if self._notes and not self._is_opening:
            self.confirm()

    def _read_checked(self, buffer: memoryview, offset: int) -> None:
        for start, data in self._spans.copy():
            if start <= offset and offset + len(buffer) <= start + len(data):
                buffer[:] = data[offset - start :][: len(buffer)]
                return
        blocks = self._confirmed
        assert blocks
        start, length, expected = blocks.around(offset, offset + len(buffer), blocks.algorithm)
        data = buffer if length == len(buffer) else np.empty(length, np.uint8).data
        self.raw.read_into(data, start)
        if blocks.algorithm.update(data, 0) != expected:
            found = blocks._replace(checksums=blocks.checksums.copy())
            found.take(data, start, 0)
            bad = np.flatnonzero(found.checksums != blocks.checksums).tolist()
            damaged = [(blocks.cuts.item(each), blocks.cuts.item(each + 1)) for each in bad]
            cache.forget(self.raw, start, length)
            if not self._is_opening:
                raise self._mismatch_in(damaged[0][0], damaged[-1][1] - damaged[0][0])
            self._damaged += damaged
        elif data is not buffer and length <= 2 * records.BLOCK_BYTES:
            self._spans.append((start, data))  # small reads come in runs
        if data is not buffer:
            buffer[:] = data[offset - start :][: len(buffer)]

    # ---- The pass

    @property
    def hashed_bytes(self) -> int:
        return self.size if self._confirmed else self._progress.position

    def _pass(self) -> tuple["threading.RLock", File]:
        if (process := os.getpid()) not in self._passes:
            is_far = self.read_sizes.remote and not isinstance(self.raw, HubFile)
            self._passes.setdefault(process, (threading.RLock(), ReadAhead(self.raw) if is_far else self.raw))
        return self._passes[process]

    def _hash_next(self, buffer: memoryview) -> None:
        """Under the pass's lock."""
        position, sha256, unfinished = self._progress
        self._blocks = self._blocks or records.blank_blocks(self.size)
        self._pass()[1].read_into(buffer, position)
        unfinished = self._blocks.take(buffer, position, unfinished)
        sha256 = sha256.copy()
        sha256.update(buffer)
        self._progress = _Progress(position + len(buffer), sha256, unfinished)

    def _take_downloaded(self, data: memoryview, offset: int) -> None:
        """A download hashes the file itself, and shows it here in order, from the start for each attempt."""
        assert self._blocks
        unfinished = self._blocks.take(data, offset, self._progress.unfinished if offset else 0)
        self._progress = _Progress(offset + len(data), None, unfinished)

    def hash_towards(self, end: int, most_bytes: int = _STEP_BYTES) -> int:
        """Go on with the pass, and keep nothing. Returns the bytes read, which are 0 once it is at `end`."""
        if isinstance(self.raw, HubFile):
            self.raw.wait()
        with self._pass()[0]:
            count = max(0, min(end - self.hashed_bytes, most_bytes))
            if count:  # not in the thread's scratch buffer, which the caller may be filling
                self._hash_next(np.empty(count, np.uint8).data)
            return count

    def _read_provisionally(self, buffer: memoryview, offset: int) -> None:
        while self.hash_towards(offset):
            pass
        if self.hashed_bytes == self.size:  # by its download, or by another restore
            self.confirm()
            self._read_checked(buffer, offset)
            return
        with self._pass()[0]:
            behind = min(self.hashed_bytes - offset, len(buffer))
            if behind:
                self.raw.read_into(buffer[:behind], offset)
                self._notes.append(_Range(offset, behind, CRC32C.update(buffer[:behind], 0)))
            if behind < len(buffer):
                self._hash_next(buffer[behind:])

    def confirm(self) -> None:
        """Finish the pass, unless a record stands for it, and check the reads that were noted."""
        if self.blocks or (self._confirmed and self._is_opening):
            return
        while self.hash_towards(self.size):
            pass
        with self._pass()[0]:
            if self._confirmed is None:
                self._judge()
            notes = self._notes.copy()
            map_concurrently(self._check_note, notes, 16 if self.read_sizes.remote else 1)
            del self._notes[: len(notes)]

    def _judge(self) -> None:
        sha256 = self._progress.sha256
        found = sha256.hexdigest() if sha256 else self._sha256  # a download has passed the Hub's digest
        if not self._matches(found):
            if self._failure is None:
                cache.forget(self.raw)
                self._failure = self._explain(found, is_evicted=hub.evict(self.path, unless=found))
            raise ChecksumError(self._failure, path=self.path)
        blocks = self._blocks or records.blank_blocks(self.size)
        records.save_record(self._record_path, self._sha256, blocks)
        self._confirmed, self.read_sizes = blocks, self.raw.read_sizes

    def _check_note(self, note: _Range) -> None:
        checksum, end = 0, note.offset + note.length
        for offset in range(note.offset, end, _STEP_BYTES):
            data = np.empty(min(_STEP_BYTES, end - offset), np.uint8).data
            self._read_checked(data, offset)
            checksum = CRC32C.update(data, checksum)
        if checksum != note.checksum:
            raise self._mismatch_in(note.offset, note.length)

    def hash_anew(self) -> None:
        """Check every byte against the digest itself, and so rely on no record."""
        if self._is_closed:  # its reader took all of it with the index
            return
        if self._recorded is None:
            self.confirm()
            return
        sha256, data = hashlib.sha256(), np.empty(_STEP_BYTES, np.uint8).data
        if isinstance(self.raw, HubFile):
            self.raw.wait()
        for offset in range(0, self.size, _STEP_BYTES):
            self._pass()[1].read_into(part := data[: self.size - offset], offset)
            sha256.update(part)
        if not self._matches(found := sha256.hexdigest()):
            cache.forget(self.raw)
            raise ChecksumError(self._explain(found), path=self.path)

    # ---- Errors

    def _matches(self, sha256: str) -> bool:
        return all(each.sha256 == sha256 for each in self.digests)

    def _explain(self, found: str, *, is_evicted: bool = False) -> str:
        sha256, source = digest = next(each for each in self.digests if each.sha256 != found)
        evicted = "The damaged copy has left the Hub's cache. Restore again, to download it anew."
        return (
            f"checksum mismatch: its SHA-256 is {found}, but {'the Hub' if source == THE_HUB else source} "
            f"has {sha256}. {evicted if is_evicted else damage_advice([digest])}"
        )

    def _mismatch_in(self, offset: int, length: int) -> ChecksumError:
        return ChecksumError(
            f"checksum mismatch in the {length:,} bytes at offset {offset:,}. {damage_advice(self.digests)}",
            path=self.path,
        )


def damage_advice(digests: Iterable[Digest]) -> str:
    source = next(iter(digests)).source
    if source == THE_HUB:
        return (
            f"The copy in the Hub's cache no longer has {THE_HUB}. "
            "Fetch it again, with `hf download --force-download`."
        )
    return (
        f"It is not the file that {source} vouches for. Copy it again, or, if it was changed on purpose, "
        "bring its line there up to date."
    )
