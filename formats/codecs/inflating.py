"""Decompresses a deflate stream a piece at a time, so that its reader can stop at a limit."""

import zlib
from collections.abc import Iterable, Iterator

_PIECE_BYTES = 512 << 10


def inflated_pieces(inflater: "zlib._Decompress", chunks: Iterable[bytes | memoryview]) -> Iterator[bytes]:
    """No chunk is taken after the stream's end. `inflater.eof` tells whether that was reached."""
    for chunk in chunks:
        while not inflater.eof and (piece := inflater.decompress(chunk, _PIECE_BYTES)):
            yield piece
            chunk = inflater.unconsumed_tail
        if inflater.eof:
            return
