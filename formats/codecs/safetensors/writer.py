"""Writes one safetensors file, with checksums."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, BinaryIO

import numpy as np

from formats.codecs.output import Output
from formats.codecs.safetensors import checksums
from formats.codecs.safetensors.header import METADATA, PACKED, PREFIX_BYTES, SAFETENSORS_TYPES
from formats.codecs.writer import Feed, WriteRequest
from formats.dtypes import Array
from formats.errors import LimitError, StorageError, size_text
from formats.layout.decoding import is_unicode
from formats.layout.index import Kind, TensorInfo
from formats.storage import Stage

_MOST_WRITTEN_HEADER_BYTES = 100_000_000  # the safetensors library reads no more
_DEFAULT_METADATA = {"format": "pt"}  # accelerate refuses a file that has metadata and no format
_OPENING = f'{{"{METADATA}":{{'
_WRITTEN_CODES = {stored.name: code for code, stored in SAFETENSORS_TYPES.items()}


def refusal(info: TensorInfo) -> str | None:
    if info.dtype.name not in _WRITTEN_CODES:
        return f"safetensors cannot hold {info.stored_type}"
    if info.dtype.name == PACKED and math.prod(info.shape) % 2:
        return f"safetensors cannot hold an odd number of {PACKED} values"
    if info.name == METADATA:
        return "safetensors reserves this name"
    if not is_unicode(info.name):
        return "safetensors needs names that are valid UTF-8"
    return None


def stored_bytes(info: TensorInfo) -> int:
    count = math.prod(info.shape)
    return count // 2 if info.stored_type == PACKED else count * info.dtype.itemsize


def write(stage: Stage, request: WriteRequest) -> Sequence[str]:
    write_file(stage, request.name, request.feed, request.metadata)
    return ()


def write_file(stage: Stage, name: str, feed: Feed, metadata: Mapping[str, str]) -> None:
    """The header comes first and holds the checksums. So a bucket gets the arrays on a second pass."""
    header = PendingHeader(feed.infos, metadata)
    with stage.create(name, size=feed.nbytes, in_order=feed.is_repeatable) as sink:
        starts = [header.size + start for start, _ in header.bounds]
        found = _write_tensors(sink if sink.seekable() else None, feed, starts)
        if sink.seekable():
            sink.seek(0)
        sink.write(header.encode(found))
        if not sink.seekable():
            order = sorted(range(len(starts)), key=starts.__getitem__)
            if sorted(_write_tensors(sink, feed.take(order), sorted(starts))) != sorted(found):
                raise StorageError("the tensors changed while they were being saved, so nothing is saved.")


def _write_tensors(sink: BinaryIO | None, feed: Feed, starts: Sequence[int]) -> list[int]:
    """Returns the checksums of all their blocks."""
    found: list[int] = []
    arrays = feed.arrays()
    with Output(sink, keep_arrays=feed.is_in_memory) as output:
        for info, start in zip(feed.infos, starts, strict=True):
            output.position = start
            output.queue_array(_packed(next(arrays)), found.append, checksums.block_bytes(stored_bytes(info)))
    return found


def _packed(array: Array) -> Array:
    if array.dtype.type.__name__ != PACKED:
        return array
    halves = array.ravel().view(np.uint8)
    return halves[::2] & 0xF | halves[1::2] << 4


def _lay_out(infos: Sequence[TensorInfo]) -> list[tuple[int, int]]:
    """Wide types go first. That aligns every tensor without gaps, which readers that map the file need."""
    bounds = [(0, 0)] * len(infos)
    end = 0
    for row in sorted(range(len(infos)), key=lambda row: -infos[row].dtype.itemsize):
        start, end = end, end + stored_bytes(infos[row])
        bounds[row] = start, end
    return bounds


class PendingHeader:
    """All that precedes the tensors' bytes. Its size is known before their checksums are."""

    def __init__(self, infos: Sequence[TensorInfo], metadata: Mapping[str, str]) -> None:
        self.bounds = _lay_out(infos)  # by tensor, counted from the header's end
        kept = {key: value for key, value in metadata.items() if key != checksums.CHECKSUMS_KEY}
        entries: dict[str, Any] = {METADATA: _DEFAULT_METADATA | kept}
        kinds = []
        for info, (start, end) in zip(infos, self.bounds, strict=True):
            code = _WRITTEN_CODES[info.dtype.name]
            entries[info.name] = {"dtype": code, "shape": info.shape, "data_offsets": (start, end)}
            kinds.append(Kind(SAFETENSORS_TYPES[code], info.shape, end - start))
        self._rest = json.dumps(entries, separators=(",", ":")).removeprefix(_OPENING)
        self._record = checksums.ChecksumRecord([info.name for info in infos], kinds)
        self.size = len(self.encode())
        if self.size - PREFIX_BYTES > _MOST_WRITTEN_HEADER_BYTES:
            raise LimitError(
                f"the header would be {size_text(self.size)}, and the safetensors library reads at most "
                "100 MB. Save a bundle."
            )

    def encode(self, found: Sequence[int] | None = None) -> bytes:
        """`found` has the CRC-32C of each block of each tensor, in the order of the infos."""
        record = json.dumps(self._record.encode(found))
        text = checksums.seal(f'{_OPENING}"{checksums.CHECKSUMS_KEY}":{record},{self._rest}'.encode())
        return len(text).to_bytes(PREFIX_BYTES, "little") + text
