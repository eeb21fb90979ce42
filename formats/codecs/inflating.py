"""Decompresses a deflate stream a piece at a time, so that its reader can stop at a limit."""

import gzip
import io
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


def gunzip_at_most(data: bytes, most: int) -> bytes:
    """Stops once it has `most` bytes, and may have a few more by then."""
    file, result = gzip.GzipFile(fileobj=io.BytesIO(data)), io.BytesIO()
    while result.tell() < most and (piece := file.read1()):  # `read(most)` would allocate all of `most`
        result.write(piece)
    return result.getvalue()
