"""Tells a file's format from its content. A format is one module and one row of `READERS`."""

import importlib
import re
from collections.abc import Callable
from contextlib import ExitStack
from typing import NamedTuple

from formats.codecs.bundle.names import INDEX_SUFFIX
from formats.codecs.bundle.sorted_table import MAGIC
from formats.codecs.wrong_files import explain_impostor, read_head
from formats.errors import CheckpointError, UnsupportedError
from formats.layout.index import Index
from formats.storage import File, read_bytes

KERAS_WEIGHTS = "model.weights.h5"
SHARD_INDEX_SUFFIXES = (".index.json", ".weights.json")
_HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"
_MOST_REMOTE_USER_BLOCK_BYTES = 4096


class Reader(NamedTuple):
    matches: Callable[[File, bytes], object]  # given the file and its first bytes
    module: str  # imported on first use; its `read_index(file, resources)` returns an `Index`


def _starts(pattern: bytes) -> Callable[[File, bytes], object]:
    return lambda file, head: re.match(pattern, head, re.DOTALL)


def _is_table(file: File) -> bool:
    return file.size >= len(MAGIC) and read_bytes(file, file.size - len(MAGIC), len(MAGIC)) == MAGIC


def _is_shard_index(file: File, head: bytes) -> bool:
    # Long metadata may come before the map, and then the name must tell.
    is_object = re.match(rb"(\xef\xbb\xbf)?\s*\{", head) is not None
    return is_object and (b'"weight_map"' in head or file.path.endswith(SHARD_INDEX_SUFFIXES))


def _has_user_block(file: File, head: bytes) -> bool:
    """HDF5 may begin at any power of two from 512 on, after bytes that are not its own."""
    end = file.size - len(_HDF5_MAGIC)
    end = min(end, _MOST_REMOTE_USER_BLOCK_BYTES) if file.pace.remote else end
    offsets = (1 << power for power in range(9, max(0, end).bit_length()))
    return any(read_bytes(file, offset, len(_HDF5_MAGIC)) == _HDF5_MAGIC for offset in offsets)


_BUNDLE = Reader(
    lambda file, head: file.path.endswith(INDEX_SUFFIX) and _is_table(file), "formats.codecs.bundle.reader"
)
ZIP = Reader(_starts(rb"PK(\x03\x04|\x05\x06)"), "formats.codecs.zips")
NPY = Reader(_starts(rb"\x93NUMPY"), "formats.codecs.npz")
SHARD_INDEX = Reader(_is_shard_index, "formats.codecs.shards")
READERS = (
    Reader(_starts(re.escape(_HDF5_MAGIC)), "formats.codecs.hdf5.reader"),
    Reader(_starts(rb".{4}TFL3"), "formats.codecs.tflite.reader"),
    Reader(_starts(rb".{4}\0{4}\s*\{"), "formats.codecs.safetensors"),
    ZIP,
    NPY,
    SHARD_INDEX,
    _BUNDLE,
    Reader(lambda file, head: _is_table(file), "formats.codecs.bundle.v1"),
    Reader(_has_user_block, "formats.codecs.hdf5.reader"),
)
# A file that is none of those, but nearly, gets its diagnosis from that format's reader.
_NEAR_MISSES = (
    Reader(lambda file, head: file.path.endswith(INDEX_SUFFIX), _BUNDLE.module),
    Reader(lambda file, head: file.path.endswith(SHARD_INDEX_SUFFIXES), SHARD_INDEX.module),
    Reader(_starts(rb'.{5,7}[\0\xff].{0,2}(?<=^.{8})\{"'), "formats.codecs.safetensors"),
    Reader(_starts(rb"\0\0[\x80-\xff]{0,4}[\x01-\x7f]\n"), "formats.codecs.bundle.v1"),
)


def reader_for(file: File, readers: tuple[Reader, ...] = READERS) -> Reader | None:
    head = read_head(file)
    return next((reader for reader in readers if reader.matches(file, head)), None)


def explain_unknown(file: File) -> CheckpointError:
    head = read_head(file)
    return explain_impostor(file.path, head) or UnsupportedError(
        f"it starts with {head[:12]!r}, and is no TensorFlow checkpoint and no HDF5, Keras, safetensors, "
        "NumPy or TFLite file. If it should be one, it is truncated or damaged.",
        path=file.path,
    )


def read_index(file: File, resources: ExitStack) -> Index:
    """Whatever else the reader opens goes into `resources`, which closes with the checkpoint."""
    reader = reader_for(file, READERS + _NEAR_MISSES)
    if reader is None:
        raise explain_unknown(file)
    index: Index = importlib.import_module(reader.module).read_index(file, resources)
    return index
