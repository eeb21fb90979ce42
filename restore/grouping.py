"""Puts a request in file order, and finds the small neighbours that can share a read."""

import numpy as np

from formats.dtypes import Array
from formats.layout.buffers import ALIGNMENT
from formats.layout.index import NO_FILE, Column, Index
from formats.storage import Pace

_WINDOW_BYTES = 1 << 20  # a group ends within one small tensor of this, so its slab stays under 2 MiB
_SMALL_BYTES = 256 << 10
_REMOTE_SMALL_BYTES = 768 << 10


def group_slots(
    index: Index, rows: Column, result_bytes: Column, may_share: Array, pace: Pace, split_bytes: int
) -> list[Column]:
    """Positions in `rows`, in groups that each take one promise."""
    if not len(rows):
        return []
    _, files, offsets, lengths, _ = index.table[rows].T
    small_bytes = min(_REMOTE_SMALL_BYTES if pace.remote else _SMALL_BYTES, split_bytes)
    is_plain = files != NO_FILE
    is_small = may_share & is_plain & (np.maximum(lengths, result_bytes) <= small_bytes)
    file_ids = {file.path: number for number, file in enumerate(index.files)}
    for slot in np.flatnonzero(~is_plain).tolist():
        for piece in index.pieces(int(rows[slot]))[:1]:
            files[slot], offsets[slot] = file_ids.setdefault(piece.file.path, len(index.files)), piece.offset
    order = np.lexsort((lengths, offsets, files))
    files, offsets, lengths, is_small = files[order], offsets[order], lengths[order], is_small[order]
    gaps = offsets[1:] - (offsets + lengths)[:-1]
    near = (gaps >= 0) & (gaps < min(pace.gap_bytes, _SMALL_BYTES))
    joins = is_small[1:] & is_small[:-1] & (files[1:] == files[:-1]) & near
    costs = np.where(joins, np.maximum(lengths[1:] + gaps, result_bytes[order][1:]) + ALIGNMENT, 0)
    windows = np.cumsum(costs) // min(_WINDOW_BYTES, split_bytes)
    joins &= np.diff(windows, prepend=0) == 0
    return np.split(order, np.flatnonzero(~joins) + 1)
