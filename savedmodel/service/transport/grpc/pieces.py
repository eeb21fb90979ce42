"""Cuts a request into the pieces that the front fetches, and decompresses it on the way.

The library would decompress every request at once and whole, before any could be refused.
"""

import threading
import zlib
from collections.abc import Iterator

from formats.errors import CheckpointError
from formats.interface import inflated_pieces
from savedmodel.errors import InputError
from savedmodel.service.inference.bodies import too_large
from savedmodel.service.transport.grpc.handover import RequestProgress

_MOST_UNASKED_BYTES = 256 << 10
_SLICE_BYTES = 256 << 10  # zlib copies what it has not used of its input, for every piece
# The library does not pass on the encoding. No request has a field that begins as gzip or deflate does.
_COMPRESSED_STARTS = (b"\x1f\x8b", *(bytes([window << 4 | zlib.DEFLATED]) for window in range(8)))
_GZIP_OR_DEFLATE = 32 + zlib.MAX_WBITS
_inflating = threading.Lock()  # many requests together take only one core from the front and the workers


def pieces_of(request: bytes | BaseException, most_bytes: int) -> Iterator[tuple[RequestProgress, bytes]]:
    """A large request begins with an empty piece, so that the front can refuse it before it is copied."""
    if isinstance(request, BaseException):
        yield RequestProgress(0, True, request), b""
        return
    if len(request) > _MOST_UNASKED_BYTES:
        yield RequestProgress(len(request), False), b""
    if not request.startswith(_COMPRESSED_STARTS):
        yield RequestProgress(len(request), True), request
        return
    try:
        yield from _decompress(memoryview(request), most_bytes)
    except CheckpointError as error:
        yield from pieces_of(error.with_traceback(None), most_bytes)


def _decompress(request: memoryview, most_bytes: int) -> Iterator[tuple[RequestProgress, bytes]]:
    inflater, size = zlib.decompressobj(_GZIP_OR_DEFLATE), 0
    slices = (request[start : start + _SLICE_BYTES] for start in range(0, len(request), _SLICE_BYTES))
    pieces, last = inflated_pieces(inflater, slices), b""
    try:
        while piece := _next_in_turn(pieces):
            size += len(piece)
            if size > most_bytes:
                raise too_large("the request, once decompressed,", most_bytes)
            if inflater.eof:
                last = piece
            else:
                yield RequestProgress(max(size, len(request)), False), piece
    except zlib.error as error:
        raise InputError(f"the request cannot be decompressed: {error}.") from None
    if not inflater.eof or inflater.unused_data or any(slices):
        raise InputError("the request cannot be decompressed: it is cut short, or has bytes after its end.")
    yield RequestProgress(size, True), last


def _next_in_turn(pieces: Iterator[bytes]) -> bytes:
    with _inflating:
        return next(pieces, b"")
