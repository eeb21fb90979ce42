"""Zip archives, as `.npz`, `.keras` and PyTorch files are: where the members lie, and their bytes."""

import re
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from formats.checksums import CRC32
from formats.codecs.inflating import inflated_pieces
from formats.errors import LimitError, UnsupportedError, located, size_text
from formats.layout.decoding import check_disjoint, corrupt
from formats.layout.index import Index, Piece, check_count
from formats.layout.reading import checksum_error
from formats.limits import MAX_INDEX_BYTES
from formats.storage import File
from formats.storage.ranges import check_range
from formats.storage.streams import FileStream

SIGNATURES = (b"PK\3\4", b"PK\5\6")  # of a member, and of the end of an empty archive
_LOCAL_HEADER = struct.Struct("<4s22xHH")  # signature, lengths of the name and of the extra field
# An archive of over 65,535 members ends with this, which has their count and the size of their directory.
_ZIP64_END = re.compile(rb"PK\x06\x06.{28}(.{16}).{8}PK\x06\x07.{16}PK\x05\x06.{18}\Z", re.DOTALL)
_ZIP64_END_BYTES = 98
_ENCRYPTED, _UTF8_NAME = 0x1, 0x800
_MOST_DEFLATE_GROWTH = 1032


class Member(NamedTuple):
    name: str
    offset: int
    length: int  # in the archive
    size: int  # once inflated
    checksum: int
    deflated: bool
    problem: str = ""  # why it cannot be read, if it is intact but unsupported


class Archive:
    """An open zip, and its directory."""

    def __init__(self, file: File) -> None:
        self.file, self.stream = file, FileStream(file)
        with located(file.path):
            self._entries = _list_entries(self.stream)
        self.names = [entry.orig_filename for entry in self._entries]

    def members(self, wanted: Callable[[str], bool]) -> list[Member]:
        """Find where the data of these members lies, which takes a read for each."""
        entries = [entry for entry in self._entries if wanted(entry.orig_filename)]
        self.stream.expect_headers([entry.header_offset for entry in entries])
        members = [_find_data(self.stream, entry) for entry in entries]
        check_disjoint((member.offset, member.length, member.name) for member in members)
        return members


def find_member(names: Sequence[str], name: str) -> str | None:
    """`name` at the top of an archive, or else in the one directory that has it."""
    found = [each for each in names if each.rpartition("/")[2] == name]
    return name if name in found else found[0] if len(found) == 1 else None


def is_npy(name: str) -> bool:
    return name.endswith(".npy") and not name.startswith("__MACOSX/")


def _check_limits(stream: FileStream) -> None:
    """Before `zipfile` makes an object of each entry."""
    length = min(stream.file.size, _ZIP64_END_BYTES)
    if end := _ZIP64_END.match(stream.read_at(stream.file.size - length, length)):
        count, size = struct.unpack("<2Q", end[1])
        if count <= size <= stream.file.size:  # or else it is damaged, and `zipfile` will say so
            check_count(count, stream.file.path)
            if size > MAX_INDEX_BYTES:
                raise LimitError(
                    f"its zip directory is {size_text(size)}; the limit is {size_text(MAX_INDEX_BYTES)}.",
                    path=stream.file.path,
                )


def _list_entries(stream: FileStream) -> list[zipfile.ZipInfo]:
    _check_limits(stream)
    try:
        with zipfile.ZipFile(stream) as archive:
            entries = archive.infolist()
    except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError, struct.error) as error:
        raise stream.fault or corrupt(f"its zip directory cannot be read ({error})") from None
    check_count(len(entries), stream.file.path)
    # zipfile does not count the entries, so one with a damaged length would hide those after it.
    if any(b"PK\1\2" in entry.comment or "PK\1\2" in entry.orig_filename for entry in entries[-1:]):
        raise corrupt("an entry of its zip directory runs into the next")
    return entries


def _find_data(stream: FileStream, entry: zipfile.ZipInfo) -> Member:
    name = entry.orig_filename
    signature, name_bytes, extra_bytes = _LOCAL_HEADER.unpack(
        stream.read_at(entry.header_offset, _LOCAL_HEADER.size)
    )
    name_offset = entry.header_offset + _LOCAL_HEADER.size
    expected_name = name.encode("utf-8" if entry.flag_bits & _UTF8_NAME else "cp437")
    if signature != b"PK\3\4" or stream.read_at(name_offset, name_bytes) != expected_name:
        raise corrupt(f"member {name!r} is not where the zip directory says")
    offset, length = name_offset + name_bytes + extra_bytes, entry.compress_size
    check_range(stream.file, offset, length)
    if entry.flag_bits & _ENCRYPTED or entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        problem = f"member {name!r} is encrypted, or compressed by another method than deflate"
        return Member(name, offset, length, entry.file_size, entry.CRC, True, problem)
    deflated = entry.compress_type == zipfile.ZIP_DEFLATED
    if entry.file_size > length * _MOST_DEFLATE_GROWTH if deflated else entry.file_size != length:
        raise corrupt(f"member {name!r} declares a size of {entry.file_size:,} bytes, but stores {length:,}")
    return Member(name, offset, length, entry.file_size, entry.CRC, deflated)


def inflate(file: File, member: Member, chunks: Iterator[bytes], *, verify: bool) -> Iterator[bytes]:
    """A member's bytes in bounded runs, given its stored `chunks`."""
    if member.problem:
        raise UnsupportedError(f"{member.problem}. Zip it again.")
    size = checksum = 0
    for data in _decompress(member, chunks) if member.deflated else chunks:
        size += len(data)
        if size > member.size:
            raise corrupt(f"member {member.name!r} expands past its declared size of {member.size:,} bytes")
        if verify:
            checksum = CRC32.update(data, checksum)
        yield data
    if size < member.size:
        raise corrupt(f"member {member.name!r} ends after {size:,} of its {member.size:,} bytes")
    if verify and checksum != member.checksum:
        piece = Piece(file, member.offset, member.length, (), member.checksum)
        raise checksum_error(piece, checksum, Index.damage_advice)


def _decompress(member: Member, chunks: Iterator[bytes]) -> Iterator[bytes]:
    try:
        yield from inflated_pieces(zlib.decompressobj(-zlib.MAX_WBITS), chunks)
    except zlib.error as error:
        raise corrupt(f"member {member.name!r} cannot be decompressed ({error})") from None
