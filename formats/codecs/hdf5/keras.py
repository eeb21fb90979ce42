"""The weights inside a `.keras` archive."""

import tempfile
from contextlib import ExitStack

from formats.checksums import CRC32
from formats.codecs import zips
from formats.codecs.hdf5 import reader
from formats.codecs.hdf5.conventions import KERAS_WEIGHTS
from formats.layout.decoding import read_chunks
from formats.layout.index import Index, Piece
from formats.storage import File
from formats.storage.local import LocalFile, storage_error
from formats.storage.streams import Window


def read_archive(archive: zips.Archive, resources: ExitStack) -> Index:
    """The weights are one member with one checksum, which therefore guards all the tensors."""
    file, name = archive.file, zips.find_member(archive.names, KERAS_WEIGHTS)
    member = archive.members(lambda each: each == name)[-1]
    weights = _unpack(file, member) if member.deflated else Window(file, member.offset, member.size)
    resources.callback(weights.close)
    index = reader.read_index(weights, resources, checksums=False)
    index.format, index.algorithm, index.damage_advice = "keras", CRC32, Index.damage_advice
    index.guards = (Piece(weights, 0, member.size, (member.size,), member.checksum),)
    return index


def _unpack(file: File, member: zips.Member) -> File:
    """HDF5 is read at random, which a deflate stream cannot be."""
    chunks = read_chunks(file, member.offset, member.length)
    try:
        with tempfile.NamedTemporaryFile(prefix="savedmodel-") as spill:
            spill.writelines(zips.inflate(file, member, chunks, verify=False))
            spill.flush()
            unpacked = LocalFile(spill.name, keep_open=True)
    except OSError as error:
        raise storage_error(f"unpack it into {tempfile.gettempdir()} (TMPDIR)", file.path, error) from error
    unpacked.path = file.path
    return unpacked
