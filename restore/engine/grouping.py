"""Puts a request in file order, and finds the small neighbours that can share a read."""

import numpy as np

from formats.dtypes import Array
from formats.layout.buffers import ALIGNMENT
from formats.layout.index import NO_FILE, Column, Index
from formats.storage import ReadSizes

_WINDOW_BYTES = 1 << 20  # a group ends within one small tensor of this, so its slab stays under 2 MiB
_SMALL_BYTES = 256 << 10
_REMOTE_SMALL_BYTES = 768 << 10


def locate(index: Index, rows: Column) -> tuple[Array, Array, Array]:
    """Each tensor's file, offset and length. One in several pieces lies at its first, and has no length."""
    files, offsets, lengths = index.file_ids[rows], index.offsets[rows], index.lengths[rows]
    if index.irregular:
        file_ids = {file: number for number, file in enumerate(index.files)}
        for slot in np.flatnonzero(files == NO_FILE).tolist():
            for piece in index.pieces(rows.item(slot))[:1]:
                files[slot], offsets[slot] = file_ids.setdefault(piece.file, len(file_ids)), piece.offset
    return files, offsets, lengths


def group_slots(
    index: Index, rows: Column, result_bytes: Column, classes: Column, read_sizes: ReadSizes, most_bytes: int
) -> tuple[Column, Array]:
    """The positions in `rows` in file order, and whether each of those opens a group.

    Only tensors of one class share a group, and those of a negative class never do.
    """
    files, offsets, lengths = locate(index, rows)
    small_bytes = min(_REMOTE_SMALL_BYTES if read_sizes.remote else _SMALL_BYTES, most_bytes)
    is_small = (classes >= 0) & (np.maximum(lengths, result_bytes) <= small_bytes)
    order = np.arange(len(rows))
    if (files[1:] != files[:-1]).any() or (offsets[1:] <= offsets[:-1]).any():  # most files are in order
        order = np.lexsort((lengths, offsets, files))
        files, offsets, lengths = files[order], offsets[order], lengths[order]
        is_small, classes, result_bytes = is_small[order], classes[order], result_bytes[order]
    gaps = offsets[1:] - (offsets + lengths)[:-1]
    joins = is_small[1:] & is_small[:-1] & (files[1:] == files[:-1]) & (classes[1:] == classes[:-1])
    joins &= (gaps >= 0) & (gaps < min(read_sizes.gap_bytes, _SMALL_BYTES))
    costs = np.where(joins, np.maximum(lengths[1:] + gaps, result_bytes[1:]) + ALIGNMENT, 0)
    windows = np.cumsum(costs) // min(_WINDOW_BYTES, most_bytes)
    opens = np.ones(len(rows), bool)
    opens[1:] = ~joins
    opens[2:] |= windows[1:] != windows[:-1]
    return order, opens
