"""What every format reduces to: for each tensor a type, a shape, and the byte ranges that hold it."""

import dataclasses
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, TypeAlias, TypeVar

import numpy as np
import numpy.typing as npt

from formats.checksums import CRC32C, Algorithm
from formats.dtypes import Array, DType, Shape, StoredType, stored_type_of
from formats.errors import (
    CorruptCheckpointError,
    LimitError,
    TensorNotFoundError,
    located,
    nearest,
    size_text,
)
from formats.layout.blocks import BlockChecksums
from formats.layout.boxes import Box
from formats.layout.digests import VouchedFile
from formats.limits import MAX_INDEX_BYTES, MAX_RANK, MAX_TENSORS
from formats.storage import File
from formats.storage.ranges import check_range
from formats.storage.records import FileBlocks

Column: TypeAlias = npt.NDArray[np.int64]
NO_CHECKSUM = -1
NO_FILE = -1
OPAQUE_TYPES = ("variant", "resource")
_Value = TypeVar("_Value")


@dataclass(frozen=True, slots=True)
class Quantization:
    """A real value is `(stored - zero_point) * scale`, with one pair per tensor or per index of `axis`."""

    scales: tuple[float, ...]
    zero_points: tuple[int, ...]
    axis: int = 0


@dataclass(frozen=True, slots=True)
class BlockQuantization:
    """Each run of `block_size` real values along the last axis has its own scales, which are in the file."""

    scheme: str
    block_size: int
    shape: Shape  # of the real values


@dataclass(frozen=True, slots=True)
class TensorInfo:
    name: str
    dtype: DType
    shape: Shape
    nbytes: int
    checksummed: bool
    stored_type: str
    quantization: Quantization | BlockQuantization | None = None


Decoder: TypeAlias = Callable[["Piece", bool], Iterator[Array]]
"""Given a piece and whether to verify it, yields all its elements as flat runs, in order.

It reads through `piece.file` where it can, checks its own checksum, and raises only `CheckpointError`.
"""


class Piece(NamedTuple):
    """A byte range that fills one box of a tensor."""

    file: File
    offset: int
    length: int
    shape: Shape
    checksum: int | None = None
    start: Shape | None = None  # where the box begins; None is the origin
    swapped: bool = False  # big-endian
    transposed: bool = False  # Fortran order
    decoder: Decoder | None = None  # None if the bytes are the elements


class Grid:
    """The starts and shapes of a tensor's pieces. Tensors that are cut alike share one."""

    def __init__(self, places: Sequence[tuple[Shape, Shape]], rank: int) -> None:
        self.places = places
        self._starts, shapes = np.array(places, np.int64).reshape(len(places), 2, rank).swapaxes(0, 1)
        self._stops = self._starts + shapes
        self._last: tuple[Box | None, list[int]] = None, []

    def near(self, box: Box) -> list[int]:
        """The numbers of the pieces that reach into a box's bounds."""
        if (last := self._last)[0] != box:
            meets = (self._starts < [x.stop for x in box]) & (self._stops > [x.start for x in box])
            self._last = last = box, np.flatnonzero(meets.all(axis=1)).tolist()
        return last[1]


class PieceTable(Sequence[Piece]):
    """Plain, checksummed pieces as columns. A save of many ranks has millions, and one rank needs few."""

    def __init__(self, files: Sequence[File], table: Column, grid: Grid) -> None:
        self._files, self.table, self.grid = files, table, grid  # the table has an index's columns

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, number: Any) -> Any:
        if isinstance(number, slice):
            return [self[each] for each in range(len(self))[number]]
        (_, file, offset, length, checksum), (start, shape) = (
            self.table[number].tolist(),
            self.grid.places[number],
        )
        return Piece(self._files[file], offset, length, shape, checksum, start)


class Dequantizer(NamedTuple):
    """How to read the real values of a quantized tensor."""

    shape: Shape
    pieces: Callable[[DType], Sequence[Piece]]  # given float32 or float64
    blocks: BlockQuantization | None = None


class Kind(NamedTuple):
    """A type and a shape. Many tensors share one."""

    stored: StoredType
    shape: Shape
    nbytes: int


def make_kind(stored: StoredType, shape: Sequence[int]) -> Kind:
    if len(shape) > MAX_RANK:
        raise LimitError(f"its rank is {len(shape):,}; the limit is {MAX_RANK}.")
    # NumPy refuses vast dimensions even beside a zero, and a cast may widen an item to 16 bytes.
    if min(shape, default=0) < 0 or math.prod(filter(None, shape)) >= 1 << 59:
        raise CorruptCheckpointError(f"its shape {tuple(shape)} is impossible. The file is damaged.")
    return Kind(stored, tuple(shape), math.prod(shape) * stored.itemsize)


def check_count(count: int, path: str) -> None:
    if count > MAX_TENSORS:
        raise LimitError(f"it has more than {MAX_TENSORS:,} tensors, which is the limit.", path=path)


def check_written_index(nbytes: int) -> None:
    """A save must not commit a file that opening would refuse."""
    if nbytes > MAX_INDEX_BYTES:
        raise LimitError(
            f"its index would take {size_text(nbytes)}; the limit is {size_text(MAX_INDEX_BYTES)}. "
            "Use shorter names, or save fewer tensors in each checkpoint."
        )


@dataclass(eq=False, repr=False)
class Index:
    """Columns with a row per tensor.

    A plain tensor, which is one range of little-endian bytes in C order, is described by its row alone.
    Any other has `NO_FILE` there, and an entry in `irregular`.
    """

    format: str
    path: str
    names: list[str]
    kinds: list[Kind]
    files: list[File]
    table: Column  # kind, file, offset, length, checksum
    irregular: dict[int, Sequence[Piece]] = field(default_factory=dict)
    quantization: dict[int, Quantization] = field(default_factory=dict)
    algorithm: Algorithm = CRC32C
    guards: tuple[Piece, ...] = ()  # checksummed ranges that vouch for all the tensors at once
    # They vouch for pieces with no decoder.
    blocks: dict[File, BlockChecksums | FileBlocks] = field(default_factory=dict)
    vouched: tuple[VouchedFile, ...] = ()  # those of its files that have a SHA-256, whatever they hold
    damage_advice: str = "Copy the file again, or restore another save."
    metadata: dict[str, str] = field(default_factory=dict)  # what a conversion should carry along
    dequantizers: dict[int, Dequantizer] = field(default_factory=dict)
    must_verify: ClassVar[bool] = False  # whether checksums are checked even with verify=False

    def __post_init__(self) -> None:
        check_count(len(self.names), self.path)
        self.kind_ids, self.file_ids, self.offsets, self.lengths, self.checksums = self.table.T
        self.rows = dict(zip(self.names, range(len(self.names)), strict=True))
        if len(self.rows) < len(self.names):
            twice = next(name for row, name in enumerate(self.names) if self.rows[name] != row)
            raise CorruptCheckpointError("it is stored twice.", path=self.path, tensor=twice)

    def row(self, name: str) -> int:
        if name not in self.rows:
            raise TensorNotFoundError(f"not found{nearest(name, self.names)}.", path=self.path, tensor=name)
        return self.rows[name]

    def kind(self, row: int) -> Kind:
        return self.kinds[int(self.kind_ids[row])]

    def pieces(self, row: int) -> Sequence[Piece]:
        if row in self.irregular:
            return self.irregular[row]
        kind, file, offset, length, checksum = self.table[row].tolist()
        checksum = None if checksum == NO_CHECKSUM else checksum
        return (Piece(self.files[file], offset, length, self.kinds[kind].shape, checksum),)

    def checked_range(self, piece: Piece, first: int, end: int) -> Piece | None:
        """The shortest checksummed range around some bytes of a piece with no decoder, if there is one.

        `first` and `end` count from the piece's start. Blocks may reach beyond the piece.
        """
        own = None if piece.checksum is None else piece
        if (own and end - first == piece.length) or first == end or piece.file not in self.blocks:
            return own
        found = self.blocks[piece.file].around(piece.offset + first, piece.offset + end, self.algorithm)
        return Piece(piece.file, *found[:2], (found[1],), found[2]) if found else own

    def _is_checksummed(self, piece: Piece) -> bool:
        if piece.checksum is not None or isinstance(piece.file, VouchedFile):
            return True
        blocks = None if piece.decoder else self.blocks.get(piece.file)
        return blocks is not None and blocks.covers(piece.offset, piece.offset + piece.length)

    def info(self, row: int) -> TensorInfo:
        stored, shape, nbytes = self.kind(row)
        if row in self.irregular:
            pieces = self.irregular[row]
            checksummed = bool(pieces) and (
                isinstance(pieces, PieceTable) or all(map(self._is_checksummed, pieces))
            )
            nbytes = sum(piece.length for piece in pieces) if stored.is_object else nbytes
        else:
            checksummed = self.checksums.item(row) != NO_CHECKSUM or (
                bool(self.blocks or self.vouched) and self._is_checksummed(self.pieces(row)[0])
            )
        checksummed |= bool(self.guards)
        blocks = self.dequantizers[row].blocks if row in self.dequantizers else None
        quantization = self.quantization.get(row) or blocks
        return TensorInfo(
            self.names[row], stored.dtype, shape, nbytes, checksummed, stored.name, quantization
        )

    @property
    def quantized_rows(self) -> Collection[int]:
        return self.dequantizers.keys()

    def is_quantized(self, row: int) -> bool:
        return row in self.dequantizers

    def dequantized(self, row: int, dtype: DType) -> "Index":
        """A one-row index of a quantized tensor's real values, as float32 or float64. It reads nothing."""
        name, (shape, real_pieces, _) = self.names[row], self.dequantizers[row]
        builder = IndexBuilder(self.format, self.path)
        with located(self.path, name):
            builder.add(name, stored_type_of(dtype), shape, real_pieces(dtype))
        index = builder.build()
        index.algorithm, index.guards, index.damage_advice = self.algorithm, self.guards, self.damage_advice
        return index

    def take(self, rows: Sequence[int], names: Sequence[str] | None = None) -> "Index":
        """An index of these rows, under new `names` if they are given."""

        def moved(by_row: dict[int, _Value]) -> dict[int, _Value]:
            return {new: by_row[row] for new, row in enumerate(rows) if row in by_row} if by_row else {}

        return dataclasses.replace(
            self,
            names=[self.names[row] for row in rows] if names is None else list(names),
            table=self.table[np.asarray(rows, np.int64)],
            irregular=moved(self.irregular),
            quantization=moved(self.quantization),
            dequantizers=moved(self.dequantizers),
        )


def concatenate(path: str, shards: Sequence[Index]) -> Index:
    """One index of all the rows of several, which have one format. Earlier shards' metadata wins."""
    names: list[str] = []
    kinds: list[Kind] = []
    files: list[File] = []
    tables = []
    first_rows = []
    for shard in shards:
        table = shard.table.copy()
        table[:, 0] += len(kinds)
        table[table[:, 1] != NO_FILE, 1] += len(files)
        tables.append(table)
        first_rows.append(len(names))
        names += shard.names
        kinds += shard.kinds
        files += shard.files
    index = Index(shards[0].format, path, names, kinds, files, np.concatenate(tables))
    index.algorithm, index.damage_advice = shards[0].algorithm, shards[0].damage_advice
    for first, shard in zip(first_rows, shards, strict=True):
        index.irregular |= {first + row: each for row, each in shard.irregular.items()}
        index.quantization |= {first + row: each for row, each in shard.quantization.items()}
        index.dequantizers |= {first + row: each for row, each in shard.dequantizers.items()}
        index.guards += shard.guards
        index.blocks |= shard.blocks
        index.metadata = shard.metadata | index.metadata
    return index


class IndexBuilder:
    """Makes an index one tensor at a time, and checks each against its file."""

    def __init__(self, format: str, path: str) -> None:
        self._format, self._path = format, path
        self._names: list[str] = []
        self._kinds: dict[tuple[str, Shape], tuple[int, Kind]] = {}
        self._files: dict[File, int] = {}
        self._table: list[tuple[int, int, int, int, int]] = []
        self._irregular: dict[int, Sequence[Piece]] = {}
        self._quantization: dict[int, Quantization] = {}
        self._dequantizers: dict[int, Dequantizer] = {}

    def add(
        self,
        name: str,
        stored: StoredType,
        shape: Shape,
        pieces: Sequence[Piece],
        quantization: Quantization | None = None,
        dequantizer: Dequantizer | None = None,
    ) -> None:
        row = len(self._names)
        check_count(row + 1, self._path)
        if (stored.name, shape) not in self._kinds:
            with located(self._path, name):
                self._kinds[stored.name, shape] = len(self._kinds), make_kind(stored, shape)
        kind_id, kind = self._kinds[stored.name, shape]
        for piece in pieces:
            check_piece(name, kind, piece)
            self._files.setdefault(piece.file, len(self._files))
        self._names.append(name)
        if quantization:
            self._quantization[row] = quantization
        if dequantizer:
            self._dequantizers[row] = dequantizer
        if len(pieces) == 1 and _is_plain(only := pieces[0], shape):
            checksum = NO_CHECKSUM if only.checksum is None else only.checksum
            self._table.append((kind_id, self._files[only.file], only.offset, only.length, checksum))
        else:
            self._table.append((kind_id, NO_FILE, 0, 0, NO_CHECKSUM))
            self._irregular[row] = tuple(pieces)

    def build(self) -> Index:
        kinds = [kind for _, kind in self._kinds.values()]
        table = np.array(self._table, np.int64).reshape(-1, 5)
        files = list(self._files)
        index = Index(self._format, self._path, self._names, kinds, files, table, self._irregular)
        index.quantization, index.dequantizers = self._quantization, self._dequantizers
        return index


def _is_plain(piece: Piece, shape: Shape) -> bool:
    return piece.shape == shape and not (piece.decoder or piece.swapped or piece.transposed)


def check_box(kind: Kind, start: Shape, shape: Shape) -> None:
    if not len(start) == len(shape) == len(kind.shape) or any(
        first < 0 or size < 0 or first + size > whole
        for first, size, whole in zip(start, shape, kind.shape, strict=True)
    ):
        raise CorruptCheckpointError(
            f"a piece of shape {shape} at {start} lies outside its shape {kind.shape}. The file is damaged."
        )


def check_piece(name: str, kind: Kind, piece: Piece) -> None:
    """Refuse a piece that lies outside its file or its tensor, or whose size does not fit its shape."""
    check_range(piece.file, piece.offset, piece.length, name)
    with located(piece.file.path, name):
        check_box(kind, piece.start or (0,) * len(kind.shape), piece.shape)
    if piece.decoder is None and piece.length != math.prod(piece.shape) * kind.stored.itemsize:
        problem = (
            f"{piece.length:,} bytes are stored, which do not fit {kind.stored.name} of shape {piece.shape}"
        )
    elif kind.stored.is_object and piece.decoder is None:
        problem = "its type cannot be stored as plain bytes"
    else:
        return
    raise CorruptCheckpointError(f"{problem}. The file is damaged.", path=piece.file.path, tensor=name)


class TensorInfos(Mapping[str, TensorInfo]):
    """A view of an index that makes each `TensorInfo` on access."""

    def __init__(self, index: Index) -> None:
        self._index = index

    def __getitem__(self, name: str) -> TensorInfo:
        return self._index.info(self._index.row(name))

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401 (a miss would search for a hint)

    def __contains__(self, name: object) -> bool:
        return name in self._index.rows

    def __iter__(self) -> Iterator[str]:
        return iter(self._index.names)

    def __len__(self) -> int:
        return len(self._index.names)

    def __repr__(self) -> str:
        return f"<{len(self):,} tensors of {self._index.path!r}>"
