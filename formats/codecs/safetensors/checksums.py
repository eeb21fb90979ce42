"""Our entry in a header's metadata, which docs/formats.md specifies.

It has two parts. The seal is a checksum of the header's own bytes, and holds until another tool writes the
header anew. The tensors' checksums are stored by name, and so outlive that.
"""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from formats.checksums import CRC32C
from formats.codecs.safetensors.header import METADATA, PREFIX_BYTES
from formats.errors import CorruptCheckpointError
from formats.layout.blocks import BlockChecksums, BlockRange
from formats.layout.decoding import corrupt
from formats.layout.index import NO_CHECKSUM, Column, Index, Kind

CHECKSUMS_KEY = "savedmodel.checksums"
_VERSION = 2
_DIGITS = 8  # of one hexadecimal number

# The seal has a fixed place, so it is found even if the key or the version before it is damaged.
_SEAL_START = len(rf'{{"{METADATA}":{{"{CHECKSUMS_KEY}":"{{\"version\":{_VERSION},\"header\":\"')
_SEAL_SUM = slice(_SEAL_START + _DIGITS, _SEAL_START + 2 * _DIGITS)
_PADDING = b" " * 8  # more than the safetensors library leaves, so its rewrite never looks sealed
_ALIGNMENT = 64

_LEAST_BLOCKED_BYTES, _MOST_BLOCK_BYTES = 1 << 20, 1 << 20
_LEAST_BLOCKS = 32  # the two blocks at the ends of a quarter then add at most a quarter to it
_PAGE_BYTES = 4096


def block_bytes(nbytes: int) -> int:
    """The size of a tensor's blocks. A small tensor is one block."""
    if nbytes < _LEAST_BLOCKED_BYTES:
        return max(1, nbytes)
    return min(_MOST_BLOCK_BYTES, nbytes // _LEAST_BLOCKS // _PAGE_BYTES * _PAGE_BYTES)


def block_count(nbytes: int) -> int:
    return -(-nbytes // block_bytes(nbytes)) or 1


def _kind_checksums(kinds: Sequence[Kind]) -> Column:
    """What is XORed into a tensor's checksums, so that they fail under another dtype or shape."""
    texts = (f"{kind.stored.name}[{','.join(map(str, kind.shape))}]" for kind in kinds)
    return np.array([CRC32C.update(text.encode("ascii", "replace"), 0) for text in texts], np.int64)


def _to_hex(checksums: Column) -> str:
    return checksums.astype(">u4").tobytes().hex()


def _from_hex(text: str) -> Column:
    return np.frombuffer(bytes.fromhex(text), ">u4").astype(np.int64)


class ChecksumRecord:
    """The entry of a file that is being written. Its length does not depend on the checksums."""

    def __init__(self, names: list[str], kinds: Sequence[Kind]) -> None:
        """A kind's `nbytes` counts its bytes in the file."""
        numbers: dict[Kind, int] = {}
        kind_ids = [numbers.setdefault(kind, len(numbers)) for kind in kinds]
        self._names, self._kinds = names, kinds
        self._masks = _kind_checksums(list(numbers))[kind_ids]
        counts = np.array([block_count(kind.nbytes) for kind in numbers], np.int64)[kind_ids]
        self._firsts = np.append(0, np.cumsum(counts))

    def encode(self, checksums: Sequence[int] | None = None) -> str:
        """`checksums` are those of every tensor's blocks, in order. Without them it is a placeholder."""
        firsts = self._firsts
        found = np.zeros(firsts[-1], np.int64) if checksums is None else np.array(checksums, np.int64)
        wholes, blocks = found[firsts[:-1]], {}
        for row in np.flatnonzero(np.diff(firsts) > 1).tolist():
            own, nbytes = found[firsts[row] : firsts[row + 1]], self._kinds[row].nbytes
            blocks[self._names[row]] = _to_hex(own ^ self._masks[row])
            wholes[row] = BlockRange(0, nbytes, block_bytes(nbytes), own).join(0, len(own), CRC32C)
        record = {
            "version": _VERSION,
            "header": "0" * 2 * _DIGITS,
            "crc32c": _to_hex(wholes ^ self._masks),
            "names": self._names,
            "blocks": blocks,
        }
        return json.dumps(record, separators=(",", ":"))


def seal(text: bytes) -> bytes:
    """Pad a compact header that begins with our entry, and fill in its length and its checksum."""
    header = bytearray(text + _PADDING)
    header += b" " * (-(PREFIX_BYTES + len(header)) % _ALIGNMENT)
    header[_SEAL_START : _SEAL_SUM.start] = b"%08x" % len(header)
    header[_SEAL_SUM] = _header_checksum(memoryview(header))
    return bytes(header)


def check_seal(header: bytes) -> None:
    is_sealed = header[_SEAL_START : _SEAL_SUM.start] == b"%08x" % len(header) and header.endswith(_PADDING)
    if is_sealed and header[_SEAL_SUM] != _header_checksum(memoryview(header)):
        raise CorruptCheckpointError(
            "checksum mismatch in its header, which has the tensors' names, dtypes and shapes. "
            f"{Index.damage_advice}"
        )


def _header_checksum(header: memoryview) -> bytes:
    return b"%08x" % CRC32C.update(header[_SEAL_SUM.stop :], CRC32C.update(header[: _SEAL_SUM.start], 0))


def attach(text: str, index: Index) -> None:
    """Give an index the checksums of an entry. One of a later version is ignored."""
    try:
        record = json.loads(text)
        if record["version"] in (1, _VERSION):
            _attach(record, index)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise corrupt(f"its metadata entry {CHECKSUMS_KEY!r} cannot be parsed") from None


def _attach(record: Any, index: Index) -> None:
    checksums = _from_hex(record["crc32c"])
    if record["names"] != index.names or len(checksums) != len(index.names):
        by_name = dict(zip(record["names"], checksums.tolist(), strict=True))
        checksums = np.array([by_name.get(name, NO_CHECKSUM) for name in index.names], np.int64)
    if record["version"] == 1:
        index.checksums[:] = checksums
        return
    masks = _kind_checksums(index.kinds)[index.kind_ids]
    index.checksums[:] = np.where(checksums == NO_CHECKSUM, NO_CHECKSUM, checksums ^ masks)
    runs = []
    for name, digits in record["blocks"].items():
        row = index.rows.get(name)
        if row is not None and len(digits) == _DIGITS * block_count(nbytes := index.lengths.item(row)):
            blocks = _from_hex(digits) ^ masks[row]
            runs.append(BlockRange(index.offsets.item(row), nbytes, block_bytes(nbytes), blocks))
    runs = sorted((run for run in runs if run.length), key=lambda run: run.offset)
    offsets = np.array([run.offset for run in runs], np.int64)
    index.blocks = {index.files[0]: BlockChecksums(offsets, runs.__getitem__)}
