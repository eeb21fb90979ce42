"""TensorFlow's V1 checkpoint: tables whose values are messages that list a piece's elements."""

import bisect
import functools
import math
import re
from collections.abc import Iterator
from contextlib import ExitStack

from google.protobuf.message import DecodeError

from formats import storage
from formats.codecs.bundle import names, sorted_table
from formats.codecs.bundle.sorted_table import Handle, damaged
from formats.dtypes import Array, Shape, StoredType
from formats.errors import CheckpointNotFoundError, UnsupportedError, located
from formats.layout import vouching
from formats.layout.decoding import refusing, tensorflow_type
from formats.layout.index import Index, IndexBuilder, Piece
from formats.limits import MAX_GRAPH_BYTES
from formats.protos.schema import Message
from formats.protos.tensors import decode_values
from formats.protos.v1 import SavedTensorSlices
from formats.storage import File

_SHARD = re.compile(r"-(\d{5})-of-(\d{5})$")
_MOST_CACHED_BYTES = 1 << 20
_BLOCK_CHECKSUM = 0  # stands for the checksum in the block's trailer, which the decoder checks


class _Table:
    """One file. Small tensors share a block, so the last blocks' small entries are kept."""

    def __init__(self, file: File) -> None:
        self.file = file
        blocks = sorted_table.list_blocks(file)
        self._last_keys, self._handles = [key for key, _ in blocks], [handle for _, handle in blocks]
        self._recent: tuple[tuple[Handle, bool, dict[bytes, bytes]], ...] = ()

    def find(self, key: bytes) -> Handle:
        position = bisect.bisect_left(self._last_keys, key)
        if position == len(self._handles):
            raise damaged("an entry is missing")
        return self._handles[position]

    def read(self, key: bytes, *, verify: bool) -> Message:
        try:
            return SavedTensorSlices.FromString(self._value(key, verify))
        except DecodeError:
            raise damaged("an entry cannot be decoded") from None

    def _value(self, key: bytes, verify: bool) -> bytes:
        handle = self.find(key)
        for cached, verified, entries in self._recent:
            if cached == handle and verified >= verify and key in entries:
                return entries[key]
        entries = dict(
            sorted_table.block_entries(
                sorted_table.read_block(self.file, handle, MAX_GRAPH_BYTES, verify=verify)
            )
        )
        if key not in entries:
            raise damaged("an entry is missing")
        small = {other: value for other, value in entries.items() if len(value) <= _MOST_CACHED_BYTES}
        self._recent = ((handle, verify, small), *self._recent[:7])
        return entries[key]


def read_index(file: File, resources: ExitStack) -> Index:
    """One shard stands for all, because a tensor's pieces may lie in any of them."""
    path, files = _open_shards(file, resources)
    tensors: dict[str, tuple[StoredType, Shape, list[Piece]]] = {}
    for shard in files:
        with located(shard.path):
            _add_shard(_Table(shard), tensors)
    builder = IndexBuilder("bundle-v1", path)
    for name, (stored, shape, pieces) in tensors.items():
        builder.add(name, stored, shape, pieces)
    return builder.build()


def _open_shards(file: File, resources: ExitStack) -> tuple[str, list[File]]:
    match = _SHARD.search(file.path)
    if not match or not int(match[1]) < int(match[2]) > 1:
        return file.path, [file]
    prefix, files = file.path[: match.start()], []
    pattern = f"{prefix}-?????-of-{match[2]}"
    for number in range(int(match[2])):
        path = f"{prefix}-{number:05d}-of-{match[2]}"
        try:
            files.append(file if path == file.path else vouching.try_open(path) or storage.open_file(path))
        except CheckpointNotFoundError:
            raise CheckpointNotFoundError(
                f"the checkpoint is incomplete: shard {storage.split(path)[1]} is missing. Copy it again.",
                path=pattern,
            ) from None
        resources.callback(files[-1].close)
    return pattern, files


def _add_shard(shard: _Table, tensors: dict[str, tuple[StoredType, Shape, list[Piece]]]) -> None:
    header = shard.read(b"", verify=True)
    if not header.HasField("meta"):
        raise UnsupportedError(
            f"it is a table, but no V1 checkpoint. A bundle's index must be named PREFIX{names.INDEX_SUFFIX}."
        )
    for meta in header.meta.tensor:
        name = names.decode_name(meta.name)
        with located(shard.file.path, name):
            kind = tensorflow_type(meta.type), tuple(dim.size for dim in meta.shape.dim)
            stored, shape, pieces = tensors.setdefault(name, (*kind, []))
            if (stored, shape) != kind:
                raise damaged("the shards disagree about its type or shape")
            pieces += [_piece(shard, name, stored, shape, names.read_extents(each)) for each in meta.slice]


def _piece(shard: _Table, name: str, stored: StoredType, whole: Shape, extents: names.Extents) -> Piece:
    start, shape = names.extents_box(extents, whole)
    key = names.piece_key(name, extents)
    handle = shard.find(key)
    # A value takes at least a byte before compression, which bounds what a shape can ask for.
    if math.prod(shape) > handle.size * sorted_table.MOST_SNAPPY_GROWTH:
        raise damaged(f"a block of {handle.size:,} bytes cannot hold a piece of shape {shape}")
    is_opaque = stored.is_object and stored.name != "string"
    decoder = (
        refusing(f"its type ({stored.name}) cannot be read")
        if is_opaque
        else functools.partial(_decode, shard, key, stored)
    )
    return Piece(shard.file, handle.offset, handle.size, shape, _BLOCK_CHECKSUM, start, decoder=decoder)


def _decode(shard: _Table, key: bytes, stored: StoredType, piece: Piece, verify: bool) -> Iterator[Array]:
    with located(piece.file.path):
        values = decode_values(shard.read(key, verify=verify).data.data, stored)
    yield values
