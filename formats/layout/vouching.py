"""Opens a model's files under their digests, and lets the engine read the confirmed ones at full speed."""

import contextlib
import contextvars
import copy
import weakref
from collections.abc import Iterator

import numpy as np

from formats import storage
from formats.errors import CheckpointError, CorruptCheckpointError, LimitError, UnsupportedError
from formats.layout.digests import VouchedFile, damage_advice
from formats.layout.index import NO_CHECKSUM, Column, Index
from formats.storage import File, cache
from formats.storage.cache import CachedFile
from formats.storage.downloads import HubFile
from formats.storage.records import FileBlocks
from formats.storage.sums import Digests


class Opening:
    """The files that are opened while one index is read."""

    def __init__(self, digests: Digests) -> None:
        self._digests = digests
        self.files: list[VouchedFile] = []
        self.cached: dict[File, CachedFile] = {}  # by the file that is read in its place

    def vouch(self, file: File) -> File:
        """The file to read in this one's place."""
        if isinstance(vouched := _under_digests(file, self._digests, is_opening=True), VouchedFile):
            self.files.append(vouched)
        if isinstance(file, CachedFile):
            self.cached[vouched] = file
        return vouched

    def finish(self, first: File, index: Index) -> None:
        """Check the files that only describe tensors. One that holds some is checked when they are read."""
        unrecorded = {read: file for read, file in self.cached.items() if not file.local_copy}
        ranges = _tensor_ranges(index) if self.files or unrecorded else {}
        for read in unrecorded.keys() & ranges.keys():
            unrecorded[read].record_tensors(np.concatenate(ranges[read]), index.algorithm)
        for file in self.files:
            file.end_opening(np.concatenate([_NO_RANGES, *ranges.get(file, ())]), index.algorithm)
        for file in self.files:
            if file not in ranges or (file is first and len(ranges) > 1):
                file.end_checking()
        index.vouched = tuple(self.files)


_NO_RANGES = np.zeros((0, 2), np.int64)
_opening: contextvars.ContextVar[Opening | None] = contextvars.ContextVar("opening", default=None)


@contextlib.contextmanager
def opening(digests: Digests) -> Iterator[Opening]:
    """In this block, `try_open` adds to the opening."""
    token = _opening.set(current := Opening(digests))
    try:
        yield current
    except BaseException as error:
        if isinstance(error, CorruptCheckpointError | LimitError | UnsupportedError):  # perhaps in transit
            for cached in current.cached.values():
                cache.forget(cached)
        for file in current.files:
            file.raw.close()
        damage = next(filter(None, (file.known_damage for file in current.files)), None)
        if damage and isinstance(error, CheckpointError):  # the cause of whatever a parser made of it
            raise damage from None
        raise
    finally:
        _opening.reset(token)


def try_open(path: str) -> File | None:
    """How a format's reader opens a further file. None if there is no such file."""
    file, current = storage.try_open(path), _opening.get()
    return current.vouch(file) if file and current else file


def open_file(path: str, digests: Digests | None = None) -> File:
    """A graph, a config or an asset, whose every read is checked if it has a digest."""
    file = storage.open_file(path)
    file = file.wait() if isinstance(file, HubFile) else file
    return _under_digests(file, digests or Digests(), is_opening=False)


def read_file(path: str, limit: int, digests: Digests | None = None) -> bytes:
    """`storage.read_file`, checked. The files of one model can share their `digests`."""
    with contextlib.closing(open_file(path, digests)) as file:
        data = storage.read_whole(file, limit)
        if isinstance(file, VouchedFile) and not data:
            file.confirm()
        return data


def check_file(path: str, digests: Digests) -> None:
    """Hash all of a file, if it has a digest."""
    with contextlib.closing(open_file(path, digests)) as file:
        if isinstance(file, VouchedFile):
            file.hash_anew()


def _under_digests(file: File, digests: Digests, *, is_opening: bool) -> File:
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(file.close)
        found = digests.find(file.path)
        on_failure.pop_all()
    return VouchedFile(file, found, is_opening=is_opening) if found else file


def _rows_by_file(index: Index) -> Iterator[tuple[File, Column]]:
    """The plain rows of each file."""
    order = np.argsort(index.file_ids, kind="stable")
    bounds = index.file_ids[order].searchsorted(np.arange(len(index.files) + 1)).tolist()
    for file, first, end in zip(index.files, bounds, bounds[1:], strict=False):
        if first < end:
            yield file, order[first:end]


def _tensor_ranges(index: Index) -> dict[File, list[Column]]:
    ranges = {
        file: [np.stack([index.offsets[rows], index.offsets[rows] + index.lengths[rows]], axis=1)]
        for file, rows in _rows_by_file(index)
    }
    for pieces in index.irregular.values():
        for piece in pieces:
            ranges.setdefault(piece.file, []).append(np.array([[piece.offset, piece.offset + piece.length]]))
    return ranges


# A stream plans many restores of one index.
_bound: weakref.WeakKeyDictionary[Index, tuple[list[VouchedFile], bool, Index]] = weakref.WeakKeyDictionary()


def with_recorded_checksums(index: Index, *, verify: bool) -> Index:
    """The same index, in which the plain tensors of confirmed files lie in the raw files, with checksums.

    So they are grouped, mapped and read natively, as those of any checksummed file are. The other tensors
    are still read through their `VouchedFile`.
    """
    confirmed = [x for x in index.files if isinstance(x, VouchedFile) and (x.blocks or not verify)]
    if not confirmed:
        return index
    if (known := _bound.get(index)) and known[:2] == (confirmed, verify):
        return known[2]
    bound = _editable(index)
    for file, rows in _rows_by_file(index):
        if isinstance(file, VouchedFile) and not file.is_downloading and (file.blocks or not verify):
            if verify and (index.checksums[rows] == NO_CHECKSUM).all():
                bound.damage_advice = damage_advice(file.digests)
            raw = file.raw.wait() if isinstance(file.raw, HubFile) else file.raw
            _bind(bound, rows, raw, file.blocks if verify else None)
    _bound[index] = confirmed, verify, bound
    return bound


_copied: weakref.WeakKeyDictionary[Index, Index] = weakref.WeakKeyDictionary()


def with_local_copies(index: Index) -> Index:
    """The same index, in which the plain tensors of cached objects lie in their copies, with checksums."""
    copies = {x: local for x in index.files if isinstance(x, CachedFile) and (local := x.local_copy)}
    if not copies:
        return index
    if index not in _copied:
        bound = _editable(index)
        for file, rows in _rows_by_file(index):
            if isinstance(file, CachedFile) and (local := copies.get(file)):
                # The record says only what was fetched, so it cannot stand in for the file's own blocks.
                rows = rows[index.checksums[rows] != NO_CHECKSUM] if file in index.blocks else rows
                _bind(bound, rows, local, local.record)
        _copied[index] = bound
    return _copied[index]


def _editable(index: Index) -> Index:
    bound = copy.copy(index)
    bound.table, bound.files, bound.blocks = index.table.copy(), list(index.files), dict(index.blocks)
    bound.kind_ids, bound.file_ids, bound.offsets, bound.lengths, bound.checksums = bound.table.T
    return bound


def _bind(index: Index, rows: Column, file: File, blocks: FileBlocks | None) -> None:
    """Move rows to `file`. With `blocks`, only those that get a checksum from them."""
    if blocks:
        if blocks.algorithm is not index.algorithm:
            return
        checksums, own = (
            _checksums_of(blocks, index.offsets[rows], index.lengths[rows]),
            index.checksums[rows],
        )
        # Where a tensor's own checksum disagrees with the record, both have to be checked.
        is_known = (checksums != NO_CHECKSUM) & ((own == NO_CHECKSUM) | (own == checksums))
        rows, index.blocks[file] = rows[is_known], blocks
        index.checksums[rows] = checksums[is_known]
    index.file_ids[rows] = len(index.files)
    index.files.append(file)


def _checksums_of(blocks: FileBlocks, offsets: Column, lengths: Column) -> Column:
    """NO_CHECKSUM for a range that does not begin and end where blocks do."""
    firsts, stops = blocks.cuts.searchsorted(offsets), blocks.cuts.searchsorted(offsets + lengths)
    is_aligned = (blocks.cuts[firsts] == offsets) & (blocks.cuts[stops] == offsets + lengths)
    checksums = np.where(is_aligned, 0, NO_CHECKSUM)
    is_single = is_aligned & (stops - firsts == 1)
    checksums[is_single] = blocks.checksums[firsts[is_single]]
    for row in np.flatnonzero(is_aligned & (stops - firsts > 1)).tolist():
        checksums[row] = blocks.join(firsts.item(row), stops.item(row))
    return checksums
