"""The table of formats. A format is one module and one row, and a file's content tells which it has."""

import contextlib
import importlib
import re
from collections.abc import Callable
from contextlib import ExitStack
from typing import NamedTuple

from formats.codecs import zips
from formats.codecs.bundle.names import INDEX_SUFFIX
from formats.codecs.bundle.sorted_table import MAGIC
from formats.codecs.delta import manifest
from formats.codecs.delta.bases import Chain
from formats.codecs.hdf5 import conventions
from formats.codecs.wrong_files import explain_impostor, read_head
from formats.errors import (
    CheckpointError,
    CorruptCheckpointError,
    LimitError,
    UnsupportedError,
    bulleted,
    located,
)
from formats.layout.index import Index
from formats.storage import File, read_bytes

KERAS_WEIGHTS = conventions.KERAS_WEIGHTS
SHARD_INDEX_SUFFIXES = (".index.json", ".weights.json")
_HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"
_MOST_REMOTE_USER_BLOCK_BYTES = 4096


class FileSample:
    """A file whose format is to be found, with the parts of it that the tests look at."""

    def __init__(self, file: File) -> None:
        self.file, self.head = file, read_head(file)
        self.is_zip = self.head.startswith(zips.SIGNATURES)
        self.archive: zips.Archive | None = None
        if self.is_zip:
            with contextlib.suppress(CorruptCheckpointError, LimitError):  # reading it will tell of that
                self.archive = zips.Archive(file)
        self.members = self.archive.names if self.archive else []

    def starts(self, pattern: bytes) -> bool:
        return re.match(pattern, self.head, re.DOTALL) is not None

    def is_named(self, *suffixes: str) -> bool:
        return self.file.path.endswith(suffixes)


FormatTest = Callable[[FileSample], bool]


def _never(candidate: FileSample) -> bool:
    return False


class Format(NamedTuple):
    """One row. Its modules are imported on first use.

    A reader has `read_index(file, resources)`, or for a zip `read_archive(archive, resources)`. Either
    returns an `Index`, and puts whatever else it opens into `resources`. A writer is a `Writer`.
    """

    name: str
    matches: FormatTest = _never
    reader: str = ""
    suffixes: tuple[str, ...] = ()  # choose the format of a file that is to be written
    writer: str = ""
    instead: str = ""  # what to save, if there is no writer
    nearly: FormatTest = _never  # a file that no row matches gets its diagnosis from this reader


def _starts(pattern: bytes) -> FormatTest:
    return lambda candidate: candidate.starts(pattern)


def _is_sorted_table(candidate: FileSample) -> bool:
    file = candidate.file
    if candidate.head.startswith(_HDF5_MAGIC):  # which saves a bucket a request
        return False
    return file.size >= len(MAGIC) and read_bytes(file, file.size - len(MAGIC), len(MAGIC)) == MAGIC


def _is_shard_index(candidate: FileSample) -> bool:
    # Long metadata may come before the map, and then the name must tell.
    is_object = candidate.starts(rb"(\xef\xbb\xbf)?\s*\{")
    return is_object and (b'"weight_map"' in candidate.head or candidate.is_named(*SHARD_INDEX_SUFFIXES))


def _is_hdf5(candidate: FileSample) -> bool:
    """HDF5 may also begin at any power of two from 512 on, after bytes that are not its own."""
    file = candidate.file
    end = file.size - len(_HDF5_MAGIC)
    end = min(end, _MOST_REMOTE_USER_BLOCK_BYTES) if file.read_sizes.remote else end
    offsets = (1 << power for power in range(9, max(0, end).bit_length()))
    return candidate.head.startswith(_HDF5_MAGIC) or (
        not candidate.is_zip
        and any(read_bytes(file, offset, len(_HDF5_MAGIC)) == _HDF5_MAGIC for offset in offsets)
    )


def _is_keras(candidate: FileSample) -> bool:
    return zips.find_member(candidate.members, KERAS_WEIGHTS) is not None


def _is_npz(candidate: FileSample) -> bool:
    """An empty archive counts, and so does a damaged one, for which any zip's reader has the same error."""
    return candidate.is_zip and (not candidate.members or any(map(zips.is_npy, candidate.members)))


def _is_pytorch(candidate: FileSample) -> bool:
    if candidate.is_named(".distcp"):  # many saves end to end, which only their .metadata explains
        return False
    if candidate.starts(rb"(\./\./@PaxHeader|sys_info\0).{243,248}ustar"):  # the oldest were tar archives
        return b"sys_info\0" in read_bytes(candidate.file, 0, min(candidate.file.size, 1536))
    is_legacy = candidate.starts(rb"\x80.(\x95.{8})?\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19")
    is_legacy = is_legacy or candidate.starts(rb"L119547037146038801333356L")  # the same, in protocol 1
    return is_legacy or zips.find_member(candidate.members, "data.pkl") is not None


def _is_onnx(candidate: FileSample) -> bool:
    """A protocol buffer has no magic. A model starts with its `ir_version`, where a SavedModel has 1."""
    return candidate.starts(rb"\x08[\x03-\x1f][\x12\x1a\x22\x28\x32\x3a\x42]")


NPY = Format(
    "npy",
    _starts(rb"\x93NUMPY"),
    "formats.codecs.npz",
    (".npy",),
    instead="A .npy file has no names and no checksum: save a .npz.",
)
DELTA = Format(
    "delta",
    _starts(manifest.MAGIC),
    "formats.codecs.delta.reader",
    (manifest.DELTA_SUFFIX,),
    instead="A delta needs a base: pass base=, or use `savedmodel delta`.",
    nearly=lambda candidate: candidate.is_named(manifest.DELTA_SUFFIX),
)
SHARD_INDEX = Format(
    "shards",
    _is_shard_index,
    "formats.codecs.shards",
    SHARD_INDEX_SUFFIXES,
    instead="An index is not written alone: save one .safetensors or .weights.h5, or the format huggingface.",
    nearly=lambda candidate: candidate.is_named(*SHARD_INDEX_SUFFIXES),
)
# The first row that matches wins, so weak tests and those that read more of the file come last.
FORMATS = (
    DELTA,
    Format(
        "tflite",
        _starts(rb".{4}TFL3"),
        "formats.codecs.tflite.reader",
        (".tflite",),
        instead="A TFLite file needs a graph: save the tensors in another format.",
    ),
    Format(
        "safetensors",
        _starts(rb".{4}\0{4}\s*\{"),
        "formats.codecs.safetensors.reader",
        (".safetensors",),
        "formats.codecs.safetensors.writer",
        nearly=_starts(rb'.{5,7}[\0\xff].{0,2}(?<=^.{8})\{"'),
    ),
    Format(
        "keras",
        _is_keras,
        "formats.codecs.hdf5.keras",
        (".keras",),
        instead="A .keras file needs the model's code: save a .weights.h5, which Keras's load_weights takes.",
    ),
    Format("npz", _is_npz, "formats.codecs.npz", (".npz",), "formats.codecs.npz"),
    Format(
        "pytorch",
        _is_pytorch,
        "formats.codecs.pytorch.reader",
        (".pt", ".pth", ".bin"),
        instead="PyTorch reads safetensors: save a .safetensors file.",
    ),
    Format(
        "pytorch-dcp",
        _starts(rb"\x80.{1,16}torch\.distributed\.(_shard\.)?checkpoint\.metadata"),
        "formats.codecs.pytorch.distributed",
        (".distcp",),
        instead="PyTorch reads safetensors: save a .safetensors file.",
    ),
    Format(
        "gguf",
        _starts(rb"GGUF"),
        "formats.codecs.gguf",
        (".gguf",),
        instead="A GGUF file needs a model's settings: save the format huggingface, and convert that.",
    ),
    Format("orbax", _starts(rb'\s*\{\s*"tree_metadata"'), "formats.codecs.orbax.reader"),
    NPY,
    SHARD_INDEX,
    Format(
        "bundle",
        lambda candidate: candidate.is_named(INDEX_SUFFIX) and _is_sorted_table(candidate),
        "formats.codecs.bundle.reader",
        writer="formats.codecs.bundle.writer",
        nearly=lambda candidate: candidate.is_named(INDEX_SUFFIX),
    ),
    Format(
        "bundle-v1",
        _is_sorted_table,
        "formats.codecs.bundle.v1",
        nearly=_starts(rb"\0\0[\x80-\xff]{0,4}[\x01-\x7f]\n"),
    ),
    Format("hdf5", _is_hdf5, "formats.codecs.hdf5.reader", (".h5", ".hdf5"), "formats.codecs.hdf5.writer"),
    Format(
        "onnx",
        _is_onnx,
        "formats.codecs.onnx.reader",
        (".onnx",),
        instead="An ONNX file needs a graph: save the tensors in another format.",
    ),
    Format("huggingface", writer="formats.codecs.huggingface"),
)
WRITERS = {row.name: row for row in FORMATS if row.writer}


def format_of(file: File) -> Format | None:
    return _match(FileSample(file))


def _match(candidate: FileSample) -> Format | None:
    return next((row for row in FORMATS if row.matches(candidate)), None)


def explain_unknown(file: File) -> CheckpointError:
    candidate = FileSample(file)
    if error := explain_impostor(file.path, candidate.head):
        return error
    if zips.find_member(candidate.members, "archive_format"):
        return UnsupportedError(
            "it is a torch.export archive, which is not read. Open it with torch.export.load, and save "
            "its state_dict with torch.save.",
            path=file.path,
        )
    if candidate.members:
        problem = "it is a zip archive, but no .npz, .keras or PyTorch file. Unpack it. It holds:"
        return UnsupportedError(problem + bulleted(candidate.members, most=5), path=file.path)
    return UnsupportedError(
        f"it starts with {candidate.head[:12]!r}, and is no TensorFlow checkpoint and no HDF5, Keras, "
        "safetensors, NumPy, TFLite, PyTorch, GGUF or ONNX file. If it should be one, it is truncated or "
        "damaged.",
        path=file.path,
    )


def read_index(file: File, resources: ExitStack, chain: Chain | None = None) -> Index:
    """Whatever else the reader opens goes into `resources`, which closes with the checkpoint.

    Only a file that has a `chain`, through which to open a base, may be a delta.
    """
    candidate = FileSample(file)
    row = _match(candidate) or next((row for row in FORMATS if row.nearly(candidate)), None)
    if row is None:
        raise explain_unknown(file)
    reader = importlib.import_module(row.reader)
    if hasattr(reader, "read_archive") and candidate.is_zip:
        with located(file.path):
            index: Index = reader.read_archive(candidate.archive or zips.Archive(file), resources)
    elif row is DELTA:
        if chain is None:
            raise UnsupportedError("a delta cannot be a part of another checkpoint.", path=file.path)
        index = reader.read_index(file, resources, chain)
    elif row is SHARD_INDEX:
        index = reader.read_index(file, resources, _read_shard)
    else:
        index = reader.read_index(file, resources)
    return index


def _read_shard(file: File, resources: ExitStack) -> Index:
    if _is_shard_index(FileSample(file)):
        raise CorruptCheckpointError(
            "a shard index names this file, which is an index itself.", path=file.path
        )
    return read_index(file, resources)
