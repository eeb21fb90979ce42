"""The frames that client and server exchange, over the Unix socket and over HTTP alike. No I/O here.

A frame is a prefix, a JSON header and a payload of bytes, each of the two with its CRC-32C. A connection
carries one request frame, whose `op` says what follows:

    hello    one empty frame
    overview one frame with all that `savedmodel status` shows
    status   one frame with a model's versions
    next     one frame with the load that is live `now`, or that went live `after` a given one; else empty
    files    a frame that names a version's config and tokenizer files, then a frame for each
    attach   a frame whose payload lists a version's tensors, then a frame for each file of its graph.
             Shared memory comes with the first byte. The server keeps the version while the connection lasts.
    fetch    frames that settle the tensors asked for, as they arrive. Of a tensor that was partly `received`
             before a connection was cut, the payload is the rest, and the checksum is the whole's.

A load is one attempt to serve a version, and has a random name. A header with `error` ends any answer.
"""

import itertools
import json
import struct
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from formats.checksums import CRC32C
from formats.dtypes import OBJECT, Array, DType, Shape, byte_view
from formats.interface import boxes
from savedmodel.protocol.errors import ServiceError

Header: TypeAlias = dict[str, Any]

VERSION = 2
HTTP_ROUTE = "/v1/client"
_MAGIC = b"SMDL"
_PREFIX = struct.Struct("<4sIIIQI")
PREFIX_BYTES = _PREFIX.size + 4
_CHUNK_BYTES = 256 << 10


class Prefix(NamedTuple):
    header_bytes: int
    header_checksum: int
    payload_bytes: int
    payload_checksum: int


def checksum(data: bytes | memoryview) -> int:
    return CRC32C.update(data, 0)


def encode_head(header: Mapping[str, Any], payload_bytes: int = 0, payload_checksum: int = 0) -> bytes:
    """All of a frame but its payload."""
    text = json.dumps(header, separators=(",", ":")).encode()
    prefix = _PREFIX.pack(_MAGIC, VERSION, len(text), checksum(text), payload_bytes, payload_checksum)
    return prefix + checksum(prefix).to_bytes(4, "little") + text


def decode_prefix(data: bytes) -> Prefix | None:
    """None if it is damaged. The magic and the version keep their places in every later protocol."""
    if len(data) < PREFIX_BYTES or not data.startswith(_MAGIC):
        raise ServiceError("the other side does not speak the protocol of `savedmodel serve`.")
    _, version, *sizes = _PREFIX.unpack_from(data)
    if version != VERSION:
        raise ServiceError(
            f"protocol versions {version} and {VERSION} do not match. "
            "Run the same release of savedmodel in the client and the server: upgrade the older one."
        )
    is_intact = checksum(data[: _PREFIX.size]).to_bytes(4, "little") == data[_PREFIX.size : PREFIX_BYTES]
    return Prefix(*sizes) if is_intact else None


class Payload:
    """An array's elements in C order. Strings are all their lengths, as uint64, and then all their bytes."""

    def __init__(self, array: Array) -> None:
        """This reads the whole array once."""
        if array.dtype == OBJECT:
            items = array.ravel().tolist()
            lengths = np.fromiter(map(len, items), "<u8", len(items))
            array = np.frombuffer(b"".join([lengths.tobytes(), *items]), np.uint8)
        self._array = array
        self.nbytes = array.nbytes
        self.checksum = 0
        for chunk in self.chunks():
            self.checksum = CRC32C.update(chunk, self.checksum)

    @classmethod
    def of_bytes(cls, data: bytes) -> "Payload":
        return cls(np.frombuffer(data, np.uint8))

    def chunks(self, start: int = 0) -> Iterator[memoryview]:
        """Its bytes from `start` on, in short runs, so that a strided slice needs no full-size copy."""
        array, step = self._array, _CHUNK_BYTES // self._array.itemsize
        if array.flags.c_contiguous:
            data = byte_view(array).data
            yield from (data[first : first + _CHUNK_BYTES] for first in range(start, len(data), _CHUNK_BYTES))
            return
        first_element, skipped = divmod(start, array.itemsize)
        for first in range(first_element, array.size, step):
            for block in boxes.flat_blocks(first, min(first + step, array.size), array.shape):
                yield byte_view(np.ascontiguousarray(array[boxes.as_slices(block)])).data[skipped:]
                skipped = 0


def decode_array(payload: Array, dtype: DType, shape: Shape) -> Array:
    """A read-only array from a payload's bytes."""
    if dtype == OBJECT:
        array = np.empty(shape, OBJECT)
        data, start = payload.tobytes(), 8 * array.size
        ends = itertools.accumulate(np.frombuffer(data, "<u8", array.size).tolist(), initial=start)
        array.reshape(-1)[:] = [data[first:end] for first, end in itertools.pairwise(ends)]
    else:
        array = payload.view(dtype).reshape(shape)
    array.setflags(write=False)
    return array
