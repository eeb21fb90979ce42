"""The checksums of blocks of a bundle's large entries, which docs/formats.md specifies.

They lie in a field of the index's header that TensorFlow ignores. With them, a rank that wants a part of a
tensor or of another rank's slice reads little more than that part.
"""

import functools
import struct
from collections.abc import Iterable, Sequence

import numpy as np

from formats.checksums import CRC32C
from formats.layout.blocks import BlockChecksums, BlockRange
from formats.layout.index import Column, Index
from formats.storage import File

LEAST_BLOCKED_BYTES = 128 << 10
_VERSION = b"\1"
_MOST_BLOCK_BYTES = 1 << 20
_LEAST_BLOCKS = 8
_PAGE_BYTES = 4096


def block_bytes(nbytes: int) -> int:
    return min(_MOST_BLOCK_BYTES, nbytes // _LEAST_BLOCKS // _PAGE_BYTES * _PAGE_BYTES)


def block_count(nbytes: int) -> int:
    return -(-nbytes // block_bytes(nbytes)) if nbytes >= LEAST_BLOCKED_BYTES else 0


def pack(nbytes: int, checksums: Sequence[int]) -> tuple[int, bytes]:
    """An entry's own checksum, and its part of the field."""
    whole = BlockRange(0, nbytes, block_bytes(nbytes), np.array(checksums)).join(0, len(checksums), CRC32C)
    return whole, struct.pack(f"<{len(checksums)}I", *checksums)


def encode(packed: Iterable[bytes]) -> bytes:
    """The field, from each entry's part in the order of their keys. Empty if none is large."""
    joined = b"".join(packed)
    return joined and _VERSION + joined


def decode(field: bytes, entries: Index) -> dict[File, BlockChecksums]:
    """`entries` has a row for each. A field of a later version, or of other entries, is ignored."""
    if not field.startswith(_VERSION):
        return {}
    is_object = np.array([kind.stored.is_object for kind in entries.kinds])[entries.kind_ids]
    rows = np.flatnonzero((entries.lengths >= LEAST_BLOCKED_BYTES) & (entries.file_ids >= 0) & ~is_object)
    counts = np.array([block_count(kind.nbytes) for kind in entries.kinds])[entries.kind_ids[rows]]
    if len(field) != len(_VERSION) + 4 * counts.sum():
        return {}
    checksums = np.frombuffer(field, "<u4", offset=len(_VERSION))
    table = np.column_stack([entries.table[rows, 1:], np.cumsum(counts) - counts])
    table = table[np.lexsort((table[:, 1], table[:, 0]))]

    def run(own: Column, number: int) -> BlockRange | None:
        _, offset, length, whole, first = own[number].tolist()
        blocks = checksums[first : first + block_count(length)].astype(np.int64)
        found = BlockRange(offset, length, block_bytes(length), blocks)
        # A tool that renames entries, and keeps the header, puts the blocks out of order.
        return found if found.join(0, len(blocks), CRC32C) == whole else None

    by_file = np.split(table, table[:, 0].searchsorted(np.arange(1, len(entries.files))))
    return {
        file: BlockChecksums(own[:, 1], functools.partial(run, own))
        for file, own in zip(entries.files, by_file, strict=False)
    }
