"""NumPy's files: a `.npy` is a header and one array, and a `.npz` is a zip archive of them."""

import contextlib
import functools
import io
import math
import re
import struct
import tokenize
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np
from numpy.lib import format as npy

from formats import dtypes, storage
from formats.checksums import CRC32
from formats.codecs import zips
from formats.codecs.writer import WriteRequest
from formats.codecs.zips import Member
from formats.dtypes import Array, DType, Shape
from formats.errors import CorruptCheckpointError, UnsupportedError, located
from formats.layout.decoding import add_unreadable, corrupt, is_unicode, read_chunks
from formats.layout.index import Index, IndexBuilder, Piece, TensorInfo, check_written_index
from formats.storage import File, Stage
from formats.storage.streams import FileStream

_SUFFIX = ".npy"
_LONGEST_PREFIX_BYTES = 12  # magic, version, length of the header
_MOST_HEADER_BYTES = 10_000  # NumPy's own limit
_WRITE_BYTES = 1 << 20
_ALIGNMENT = 64  # NumPy pads its headers to a multiple of this too
_LOCAL_HEADER_BYTES = 30 + 20  # with zip64's sizes, and without the name
_PADDING = struct.Struct("<HH")  # the id and the length of an extra field
_PADDING_ID = 0xD935
_MOST_ENTRY_BYTES = 46 + 28  # in the zip directory, with zip64's sizes and without the name


class _Header(NamedTuple):
    raw: bytes
    shape: Shape
    fortran_order: bool
    dtype: DType


def read_index(file: File, resources: ExitStack) -> Index:
    """A bare `.npy`, whose one tensor is named after the file."""
    name = storage.split(file.path)[1]
    builder = IndexBuilder("npz", file.path)
    _add(builder, FileStream(file), Member(name, 0, file.size, file.size, 0, False), checksummed=False)
    return builder.build()


def read_archive(archive: zips.Archive, resources: ExitStack) -> Index:
    builder = IndexBuilder("npz", archive.file.path)
    for member in archive.members(lambda name: True):  # all of them, as a damaged name may hide an array
        if zips.is_npy(member.name) or _begins_as_array(archive.stream, member):
            _add(builder, archive.stream, member, checksummed=True)
    index = builder.build()
    index.algorithm = CRC32
    return index


def _begins_as_array(stream: FileStream, member: Member) -> bool:
    """`numpy.load` tells an array by this, whatever its member's name."""
    if member.problem or member.size < len(npy.MAGIC_PREFIX):
        return False
    stored = iter([stream.read_at(member.offset, min(512, member.length))])
    with contextlib.suppress(CorruptCheckpointError):
        return next(zips.inflate(stream.file, member, stored, verify=False)).startswith(npy.MAGIC_PREFIX)
    return False


def _add(builder: IndexBuilder, stream: FileStream, member: Member, *, checksummed: bool) -> None:
    file, name = stream.file, member.name.removesuffix(_SUFFIX)
    with located(file.path, name):
        try:
            header = _read_header(stream, member)
        except UnsupportedError as error:
            add_unreadable(builder, file, name, "unknown", (), error.message.removesuffix("."))
            return
        dtype, skipped = header.dtype, len(header.raw)
        if dtype.hasobject:
            problem = "it is an array of pickled objects, and loading a pickle would run its code"
            add_unreadable(builder, file, name, "pickle", header.shape, problem)
            return
        nbytes = math.prod(header.shape) * dtype.itemsize
        if skipped + nbytes != member.size:
            raise corrupt(f"{member.size - skipped:,} bytes do not fit {dtype} of shape {header.shape}")
    checksum = member.checksum if checksummed else None
    transposed = header.fortran_order and len(header.shape) > 1
    piece = Piece(file, member.offset, member.length, header.shape, checksum, transposed=transposed)
    stored = dtypes.find_stored_type(dtypes.as_dtype(dtype))
    if stored is None or not dtype.itemsize:
        add_unreadable(builder, file, name, dtype.name, header.shape, f"its dtype {dtype} is no tensor type")
        return
    if member.deflated or stored.dtype == object:
        piece = piece._replace(decoder=functools.partial(_decode, member, header))
    else:
        if checksum is not None:
            # A CRC is linear, so the header's share can be taken out of it.
            checksum ^= CRC32.combine(CRC32.update(header.raw, 0), 0, nbytes)
        piece = piece._replace(
            offset=member.offset + skipped, length=nbytes, checksum=checksum, swapped=not dtype.isnative
        )
    builder.add(name, stored, header.shape, [piece])


def _read_header(stream: FileStream, member: Member) -> _Header:
    end = member.offset + member.length
    chunks = (stream.read_at(offset, min(512, end - offset)) for offset in range(member.offset, end, 512))
    head = b""
    for data in zips.inflate(stream.file, member, chunks, verify=False):
        head += data
        if len(head) < _LONGEST_PREFIX_BYTES:
            continue
        if not head.startswith(npy.MAGIC_PREFIX):
            break
        prefix = 10 if head[6] == 1 else _LONGEST_PREFIX_BYTES
        length = int.from_bytes(head[8:prefix], "little")
        if length > _MOST_HEADER_BYTES:
            raise corrupt(f"its .npy header claims {length:,} bytes")
        if len(head) >= prefix + length:
            return _parse_header(head[: prefix + length])
    raise corrupt("it has no whole .npy header")


@functools.lru_cache(256)
def _parse_header(raw: bytes) -> _Header:
    if raw[6] not in (1, 2, 3):
        raise UnsupportedError(f"version {raw[6]} of the .npy format is unknown to this release.")
    read = npy.read_array_header_1_0 if raw[6] == 1 else npy.read_array_header_2_0
    if re.search(rb"'descr': '[a-z]{3}", raw):  # a type by name, as `_append` writes those that NumPy lacks
        dtypes.register_extra_dtypes()
    try:
        shape, fortran_order, dtype = read(io.BytesIO(raw[8:]))
    except (
        ValueError,
        TypeError,
        LookupError,
        SyntaxError,
        RecursionError,
        MemoryError,
        tokenize.TokenError,
    ) as error:
        if str(error).startswith("descr is not a valid dtype"):  # as `numpy.save` records a float8_e5m2
            raise UnsupportedError(f"NumPy does not know its dtype ({str(error)[:100]}).") from None
        raise corrupt(f"its .npy header cannot be parsed ({str(error)[:200]})") from None
    # This is all that `numpy.save` records of a bfloat16 array.
    is_bfloat16 = dtype == np.dtype("V2")
    return _Header(
        raw, tuple(map(int, shape)), fortran_order, dtypes.as_dtype("bfloat16") if is_bfloat16 else dtype
    )


def _decode(member: Member, header: _Header, piece: Piece, verify: bool) -> Iterator[Array]:
    chunks = read_chunks(piece.file, member.offset, member.length)
    skip, itemsize, pending = len(header.raw), header.dtype.itemsize, bytearray()
    with located(piece.file.path):
        for data in zips.inflate(piece.file, member, chunks, verify=verify and piece.checksum is not None):
            pending += data[skip:]
            skip = max(0, skip - len(data))
            if whole := len(pending) - len(pending) % itemsize:
                done, pending = pending, pending[whole:]
                yield _as_tensor(np.frombuffer(done, header.dtype, whole // itemsize))


def _as_tensor(values: Array) -> Array:
    if values.dtype.kind != "U":
        return dtypes.as_tensor(values)
    try:
        if values.view(f"{values.dtype.byteorder}u4").max() <= 0x10FFFF:
            return dtypes.as_tensor(values)
    except UnicodeError:
        pass
    raise corrupt("a string is not valid Unicode")


def refusal(info: TensorInfo) -> str | None:
    if info.dtype == object:
        return f"npz cannot hold a {info.stored_type} tensor exactly, except as a pickle (a bundle can)"
    if "\0" in info.name or not is_unicode(info.name) or len(info.name.encode()) + len(_SUFFIX) >= 1 << 16:
        return "npz needs names that are valid UTF-8, have no NUL, and are under 64 KiB"
    return None


def write(stage: Stage, request: WriteRequest) -> Sequence[str]:
    infos, arrays = request.feed.infos, request.feed.arrays()
    check_written_index(sum(_MOST_ENTRY_BYTES + len((info.name + _SUFFIX).encode()) for info in infos))
    with (
        stage.create(request.name, size=request.feed.nbytes, in_order=True) as sink,
        zipfile.ZipFile(sink, "w") as archive,
    ):
        for info in infos:
            _append(archive, info.name, next(arrays))
    return ()


def _append(archive: zipfile.ZipFile, name: str, array: Array) -> None:
    # NumPy's code for one of ml_dtypes' types says only "raw bytes", but it takes the name too.
    is_numpys = array.dtype.type.__module__ == "numpy"
    descr = array.dtype.str if is_numpys else array.dtype.name
    entry = zipfile.ZipInfo(name + _SUFFIX)
    entry.external_attr = 0o644 << 16
    # Padding in the member's own header aligns the values, so that a reader can map them.
    padding = (
        -(archive.start_dir + _LOCAL_HEADER_BYTES + len(entry.filename.encode()) + _PADDING.size) % _ALIGNMENT
    )
    entry.extra = _PADDING.pack(_PADDING_ID, padding) + bytes(padding)
    data = dtypes.byte_view(np.ascontiguousarray(array)).data
    with archive.open(entry, "w", force_zip64=True) as member:
        npy.write_array_header_1_0(member, {"descr": descr, "fortran_order": False, "shape": array.shape})
        for start in range(0, len(data), _WRITE_BYTES):
            member.write(data[start : start + _WRITE_BYTES])
    entry.extra = b""  # the directory needs none
