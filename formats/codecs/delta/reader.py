"""Opens a delta as the whole checkpoint that it stands for.

`read_index` reads the delta alone. `resolve` then finds each tensor's bytes, in the chain of bases or in an
array that the caller already has, so that a swap need not touch a base. Either way a tensor is a plain row
with the checksum of its rebuilt bytes.
"""

import dataclasses
import functools
import threading
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np

from formats.checkpoint import Checkpoint
from formats.checksums import CRC32C
from formats.codecs.delta import manifest
from formats.codecs.delta.bases import Chain, find_base
from formats.codecs.delta.contents import ArrayFile, DecodedFile, TensorExtent, decode_objects
from formats.codecs.delta.manifest import DeltaEntry
from formats.codecs.delta.patches import PatchedFile, StoredPatch
from formats.dtypes import BY_NAME, Array, Shape, StoredType
from formats.errors import CheckpointError, CorruptCheckpointError, LimitError, StorageError, located
from formats.layout.digests import VouchedFile
from formats.layout.index import NO_CHECKSUM, NO_FILE, Index, Piece, make_kind
from formats.storage import File

_MOST_NAMED_BASES = 12


class LiveValue(NamedTuple):
    """The bytes of an array that nobody changes, and that may be a tensor of a delta's chain."""

    data: Array
    checksum: int

    def matches(self, nbytes: int, checksum: int | None) -> bool:
        return (len(self.data), self.checksum) == (nbytes, checksum)


class Delta:
    """One link of a chain. Its base is opened on first use, and is closed with it."""

    def __init__(self, file: File, chain: Chain) -> None:
        self.file, self._chain = file, chain.through(file.path)
        self.manifest = manifest.read(file)
        self.entries = {entry.name: entry for entry in self.manifest.tensors}
        self.base_path = find_base(file.path, self.manifest.base, chain.within)
        self._lock = threading.Lock()
        self._base: Checkpoint | None = None
        self._is_closed = False

    def base(self) -> Checkpoint:
        with self._lock:
            if self._is_closed:
                raise StorageError("the checkpoint is closed.", path=self.file.path)
            try:
                self._base = self._base or self._chain.open(self.base_path, self._chain)
            except LimitError:
                raise
            except CheckpointError as error:
                raise type(error)(f"its base cannot be opened: {error}", path=self.file.path) from None
            return self._base

    def bases(self) -> list[Checkpoint]:
        """Opens the chain, from the nearest base to the whole checkpoint that ends it."""
        chain = [self.base()]
        while isinstance(index := chain[-1].index, DeltaIndex):
            chain.append(index.delta.base())
        return chain

    def find(self, entry: DeltaEntry, live: LiveValue | None = None) -> TensorExtent:
        """Where the tensor's rebuilt bytes can be read."""
        patches: list[StoredPatch] = []
        origin = self._find_origin(entry, live, patches)
        return TensorExtent(PatchedFile(*origin, tuple(reversed(patches))), 0) if patches else origin

    def _find_origin(
        self, entry: DeltaEntry, live: LiveValue | None, patches: list[StoredPatch]
    ) -> TensorExtent:
        """Goes down the chain to the tensor's oldest bytes, and adds each patch on the way to `patches`."""
        if not entry.kept:
            return TensorExtent(self.file, entry.offset)
        if entry.bounds or entry.kept < entry.nbytes:
            patches.append(entry.patch(self.file))
        if live and live.matches(entry.base_bytes, entry.base_checksum):
            return TensorExtent(ArrayFile(live.data, self.file.path, self.file.read_sizes), 0)
        base = self._base or self.base()
        index = base.index
        if isinstance(index, DeltaIndex) and (older := index.delta.entries.get(entry.name)):
            if older.checksum != entry.base_checksum or older.nbytes != entry.base_bytes:
                raise self._replaced(entry, "this tensor has another checksum")
            return index.delta._find_origin(older, live, patches)
        if (row := index.rows.get(entry.name)) is None:
            raise self._replaced(entry, "it lacks this tensor")
        stored, shape, nbytes = index.kind(row)
        if stored.name != entry.type or (nbytes != entry.base_bytes and not stored.is_object):
            raise self._replaced(entry, f"this tensor is now {stored.name} of shape {shape}")
        if row in index.irregular:
            return TensorExtent(DecodedFile(base, entry.name, entry.kept, self.file.read_sizes), 0)
        [piece] = index.pieces(row)
        if index.algorithm is CRC32C and piece.checksum not in (None, entry.base_checksum):
            raise self._replaced(entry, "this tensor has another checksum")
        return TensorExtent(piece.file, piece.offset)

    def _replaced(self, entry: DeltaEntry, difference: str) -> CorruptCheckpointError:
        return CorruptCheckpointError(
            f"its base {self.base_path!r} has been replaced since the delta was written: {difference}. "
            "Put the right base back.",
            path=self.file.path,
            tensor=entry.name,
        )

    def damage_advice(self) -> str:
        """A rebuilt tensor's checksum cannot tell which file is at fault, so this names those in use."""
        paths, delta = [self.base_path], self
        while delta._base and isinstance(delta._base.index, DeltaIndex):
            delta = delta._base.index.delta
            paths.append(delta.base_path)
        if len(paths) > _MOST_NAMED_BASES:
            paths[_MOST_NAMED_BASES - 2 : -1] = ["..."]
        return (
            f"Either the delta {self.file.path} is damaged, or a base of it is damaged or has been replaced: "
            f"{', '.join(paths)}. `savedmodel verify` checks each."
        )

    def close(self) -> None:
        self._is_closed = True
        if self._base:
            self._base.close()


class _UnresolvedFile:
    """A tensor that draws on the base, before `resolve`. Reading it opens the base after all."""

    def __init__(self, delta: Delta, entry: DeltaEntry) -> None:
        self.delta, self.entry = delta, entry
        self.path, self.read_sizes, self.version = delta.file.path, delta.file.read_sizes, delta.file.version
        self.size = entry.nbytes
        self._span: TensorExtent | None = None

    def read_into(self, buffer: memoryview, offset: int) -> None:
        span = self._span = self._span or self.delta.find(self.entry)
        span.file.read_into(buffer, span.offset + offset)

    def close(self) -> None:
        pass


@dataclasses.dataclass(eq=False, repr=False)
class DeltaIndex(Index):
    delta: Delta = dataclasses.field(kw_only=True)
    must_verify = True  # or a wrong base would give a mixture of two versions


def bases_of(checkpoint: Checkpoint) -> list[Checkpoint]:
    """Its chain, from the nearest base on. They close with it.

    A delta among them lists no tensors, since that would slow every opening. `as_version` gives it those.
    """
    return checkpoint.index.delta.bases() if isinstance(checkpoint.index, DeltaIndex) else []


def as_version(base: Checkpoint) -> Checkpoint:
    """One of `bases_of`, to be read in its own right."""
    if not isinstance(base.index, DeltaIndex):
        return base
    return Checkpoint(_unresolved_index(base.index.delta), ExitStack())


def read_index(file: File, resources: ExitStack, chain: Chain) -> DeltaIndex:
    with located(file.path):
        delta = Delta(file, chain)
    resources.callback(delta.close)
    return _make_index(delta, []) if chain.deltas else _unresolved_index(delta)


def _unresolved_index(delta: Delta) -> DeltaIndex:
    tensors = []
    for entry in delta.manifest.tensors:
        span = TensorExtent(_UnresolvedFile(delta, entry), 0) if entry.kept else delta.find(entry)
        piece = Piece(*span, entry.nbytes, entry.shape, entry.checksum)
        tensors.append((entry.name, BY_NAME[entry.type], piece))
    return _make_index(delta, tensors)


def resolve(index: DeltaIndex, rows: Mapping[int, LiveValue | None]) -> DeltaIndex:
    """The same index, with the bytes of these rows found. It opens only the bases that they need."""
    tensors = []
    for row, name in enumerate(index.names):
        [piece] = index.pieces(row)
        if row in rows and isinstance(piece.file, _UnresolvedFile):
            file, offset = index.delta.find(piece.file.entry, rows[row])
            piece = piece._replace(file=file, offset=offset)
        tensors.append((name, index.kind(row).stored, piece))
    return _make_index(index.delta, tensors)


def resolve_all(index: DeltaIndex) -> DeltaIndex:
    """The whole chain must open, also if no tensor needs it."""
    index.delta.bases()
    return resolve(index, dict.fromkeys(range(len(index.names))))


def _make_index(delta: Delta, tensors: Sequence[tuple[str, StoredType, Piece]]) -> DeltaIndex:
    """Without an `IndexBuilder`, whose checks the manifest has passed."""
    advice = delta.damage_advice()
    kind_ids: dict[tuple[str, Shape], int] = {}
    file_ids: dict[File, int] = {}
    irregular: dict[int, Sequence[Piece]] = {}
    table = []
    for row, (_, stored, piece) in enumerate(tensors):
        kind_id = kind_ids.setdefault((stored.name, piece.shape), len(kind_ids))
        file_id = file_ids.setdefault(piece.file, len(file_ids))
        if stored.is_object:
            irregular[row] = (piece._replace(decoder=functools.partial(decode_objects, advice)),)
            table.append((kind_id, NO_FILE, 0, 0, NO_CHECKSUM))
        else:
            table.append((kind_id, file_id, piece.offset, piece.length, piece.checksum or 0))
    return DeltaIndex(
        "delta",
        delta.file.path,
        [name for name, _, _ in tensors],
        [make_kind(BY_NAME[name], shape) for name, shape in kind_ids],
        list(file_ids),
        np.array(table, np.int64).reshape(-1, 5),
        irregular,
        damage_advice=advice,
        metadata=delta.manifest.metadata,
        vouched=(delta.file,) if isinstance(delta.file, VouchedFile) else (),
        delta=delta,
    )
