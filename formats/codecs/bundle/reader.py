"""Opens a bundle: reads its index, opens its shards, and checks that the two fit."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress

import numpy as np
from google.protobuf.message import DecodeError

from formats import dtypes, storage
from formats.checksums import unmask
from formats.codecs.bundle import blocks, names, objects
from formats.codecs.bundle.entries import BundleEntries, EncodedKind, read_entries
from formats.codecs.bundle.sorted_table import MAGIC, damaged
from formats.codecs.wrong_files import explain_impostor, read_head
from formats.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    CorruptCheckpointError,
    StorageError,
    bulleted,
    located,
)
from formats.layout import vouching
from formats.layout.decoding import refusing, tensorflow_type
from formats.layout.index import (
    NO_FILE,
    Column,
    Decoder,
    Grid,
    Index,
    Kind,
    Piece,
    PieceTable,
    check_box,
    make_kind,
)
from formats.limits import MAX_INDEX_BYTES
from formats.protos.schema import Message
from formats.protos.tensors import TensorShapeProto
from formats.storage import File
from formats.storage.listed import ListedFile
from formats.storage.ranges import MemoryFile
from formats.storage.seam import Entry

_DECODERS: dict[str, Decoder] = {"string": objects.decode_strings, "variant": objects.decode_variants}
_MOST_OPENED_SHARDS = 256


def read_index(file: File, resources: ExitStack) -> Index:
    with located(file.path):
        index = _read_index(file, resources)
    file.close()
    return index


def load_entries(file: File) -> BundleEntries:
    data = storage.read_whole(file, MAX_INDEX_BYTES)
    if not data.endswith(MAGIC) and (error := explain_impostor(file.path, data[:1024])):
        raise error
    return read_entries(MemoryFile(file, data))


def _read_index(file: File, resources: ExitStack) -> Index:
    prefix = file.path.removesuffix(names.INDEX_SUFFIX)
    entries = load_entries(file)
    table = entries.table
    kinds = [_decode_kind(entries, number, kind) for number, kind in enumerate(entries.kinds)]
    has_data = np.ones(len(table), bool)
    if entries.sliced:
        has_data[:] = [name not in entries.sliced for name in entries.names]
    _check_rows(entries, kinds, has_data)
    shard_ids, file_ids = np.unique(table[has_data, 1], return_inverse=True)
    table[:, 1] = NO_FILE
    table[has_data, 1] = file_ids
    table[:, 4] = unmask(table[:, 4])
    paths = [names.shard_path(prefix, shard, entries.header.num_shards) for shard in shard_ids.tolist()]
    files = _open_shards(file, paths, entries, resources)
    index = Index("bundle", prefix, entries.names, kinds, files, table)
    index.blocks = dict(blocks.decode(entries.header.block_checksums, index))
    return _with_irregular_tensors(index, entries)


def _decode_kind(entries: BundleEntries, number: int, encoded: EncodedKind) -> Kind:
    try:
        shape = TensorShapeProto.FromString(encoded[1])
        if shape.unknown_rank:
            raise damaged("its rank is unknown")
        return make_kind(tensorflow_type(encoded[0]), [dim.size for dim in shape.dim])
    except DecodeError:
        raise damaged("a shape cannot be decoded") from None
    except CheckpointError as error:
        error.tensor = entries.names[int(np.argmax(entries.table[:, 0] == number))]
        raise


def _check_rows(entries: BundleEntries, kinds: list[Kind], has_data: dtypes.Array) -> None:
    kind_ids, shards, offsets, sizes, _ = entries.table.T
    is_object = np.array([kind.stored.is_object for kind in kinds], bool)[kind_ids]
    nbytes = np.array([kind.nbytes for kind in kinds], np.int64)[kind_ids]
    # Each string takes at least a byte, which bounds the array that a shape can ask for.
    misfit = np.where(is_object, sizes < nbytes // dtypes.OBJECT.itemsize, sizes != nbytes)
    misplaced = (shards < 0) | (shards >= entries.header.num_shards) | (offsets < 0) | (offsets + sizes < 0)
    for row in np.flatnonzero((misfit | misplaced) & has_data)[:1]:
        stored, shape, _ = kinds[kind_ids[row]]
        error = damaged(
            f"the index gives it {sizes[row]:,} bytes, which do not fit {stored.name} of shape {shape}"
            if misfit[row]
            else f"the index puts it at offset {offsets[row]:,} of shard {shards[row]}, "
            f"of {entries.header.num_shards} shards"
        )
        error.tensor = entries.names[row]
        raise error


def _list_shards(index_file: File, prefix: str, count: int) -> dict[str, Entry] | None:
    """By name. None if they are to be opened now, which pins them, and puts them under any digest or cache.

    Were each of 1,024 ranks to open each rank's file, a resume would take a million requests.
    """
    if count <= _MOST_OPENED_SHARDS or type(index_file).__name__ not in ("LocalFile", "CloudFile"):
        return None
    with suppress(StorageError):  # reading a bundle needs no right to list its bucket
        return {entry.name: entry for entry in storage.list_directory(*storage.split(prefix))}
    return None


def _open_shards(
    index_file: File, paths: list[str], entries: BundleEntries, resources: ExitStack
) -> list[File]:
    prefix = index_file.path.removesuffix(names.INDEX_SUFFIX)
    listed = _list_shards(index_file, prefix, len(paths)) or {}
    _, file_ids, offsets, sizes, _ = entries.table.T
    ends = offsets + sizes
    needed = np.zeros(len(paths) + 1, np.int64)  # the extra slot takes NO_FILE
    np.maximum.at(needed, file_ids, ends)
    files, problems = [], []

    def open_shard(path: str) -> File | None:
        entry = listed.get(storage.split(path)[1])
        file = (
            ListedFile(path, entry, index_file.read_sizes)
            if entry and entry.size
            else vouching.try_open(path)
        )
        return file and resources.enter_context(closing(file))

    for file_id, file in enumerate(storage.overlapped(prefix, open_shard, paths)):
        path = paths[file_id]
        name = storage.split(path)[1]
        if file is None:
            problems.append(f"shard {name} is missing")
            continue
        files.append(file)
        if file.size < needed[file_id]:
            if file.size and (error := explain_impostor(path, read_head(file))):
                raise error
            cut = entries.names[int(np.argmax((file_ids == file_id) & (ends > file.size)))]
            problems.append(
                f"shard {name} is truncated: it has {file.size:,} bytes and needs {needed[file_id]:,}, "
                f"so tensor {cut!r} is cut short"
            )
    if problems:
        failure = CheckpointNotFoundError if len(files) < len(paths) else CorruptCheckpointError
        raise failure(f"the checkpoint is incomplete. Copy it again.{bulleted(problems)}", path=prefix)
    return files


def _with_irregular_tensors(index: Index, entries: BundleEntries) -> Index:
    """Give pieces to the tensors that are not plain, and hide the entries that are pieces of others."""
    swapped = entries.header.endianness == 1
    is_irregular = np.array([swapped or kind.stored.is_object for kind in index.kinds], bool)
    rows = np.flatnonzero(is_irregular[index.kind_ids] & (index.file_ids != NO_FILE)).tolist()
    for row in rows:
        stored = index.kind(row).stored
        decoder = _DECODERS.get(stored.name)
        if stored.is_object and decoder is None:
            decoder = refusing(f"its type ({stored.name}) cannot be read")
        index.irregular[row] = (index.pieces(row)[0]._replace(swapped=swapped, decoder=decoder),)
    index.file_ids[rows] = NO_FILE
    if not entries.sliced:
        return index
    visible = np.ones(len(index.names), bool)
    partitions: dict[int, _Partition] = {}
    for name, entry in entries.sliced.items():
        with located(index.path, name):
            if id(entry) not in partitions:
                partitions[id(entry)] = _Partition(index.kind(index.rows[name]), entry)
            found, index.irregular[index.rows[name]] = partitions[id(entry)].find(index, entries, name)
        visible[found] = False
    new_rows: Column = np.cumsum(visible) - 1
    irregular = {int(new_rows[row]): pieces for row, pieces in index.irregular.items() if visible[row]}
    shown = list(itertools.compress(index.names, visible))
    return dataclasses.replace(index, names=shown, table=index.table[visible], irregular=irregular)


class _Partition:
    """An entry that lists slices. Many tensors have the same one, which is then decoded and checked once."""

    def __init__(self, kind: Kind, entry: Message) -> None:
        extents = [names.read_extents(each) for each in entry.slices]
        places = [names.extents_box(each, kind.shape) for each in extents]
        for start, shape in places:
            check_box(kind, start, shape)
        self._kind, self._grid = kind, Grid(places, len(kind.shape))
        self._suffixes = [names.decode_name(names.piece_suffix(each)) for each in extents]
        self._checked_kinds = b""

    def find(self, index: Index, entries: BundleEntries, name: str) -> tuple[list[int], Sequence[Piece]]:
        """The rows of a tensor's slices, and those as its pieces."""
        prefix, places = names.decode_name(names.piece_prefix(name)), self._grid.places
        rows = [index.rows.get(prefix + suffix, -1) for suffix in self._suffixes]
        table = index.table[rows]
        is_plain = -1 not in rows and NO_FILE not in table[:, 1].tolist()
        if not is_plain or table[:, 0].tobytes() != self._checked_kinds:
            for row, (start, shape) in zip(rows, places, strict=True):
                if row < 0 or index.names[row] in entries.sliced:
                    raise damaged(f"the index lacks its piece at {start}")
                stored, held, _ = index.kind(row)
                if stored != self._kind.stored or math.prod(held) != math.prod(shape):
                    raise damaged(f"its piece at {start} has another type or shape than the index says")
            self._checked_kinds = table[:, 0].tobytes()
        if is_plain:
            return rows, PieceTable(index.files, table, self._grid)
        pairs = zip(rows, places, strict=True)
        return rows, [
            index.pieces(row)[0]._replace(start=start, shape=shape) for row, (start, shape) in pairs
        ]
