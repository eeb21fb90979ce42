"""Writes one safetensors file, with checksums."""

import functools
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from formats.codecs.output import Output
from formats.codecs.safetensors.header import (
    CHECKSUMS_KEY,
    CHECKSUMS_VERSION,
    METADATA,
    PACKED,
    PREFIX_BYTES,
    TYPES,
)
from formats.dtypes import Array
from formats.errors import LimitError, size_text
from formats.layout.decoding import is_unicode
from formats.layout.index import TensorInfo

_MOST_WRITTEN_HEADER_BYTES = 100_000_000  # the safetensors library reads no more
_DEFAULT_METADATA = {"format": "pt"}  # accelerate refuses a file that has metadata and no format
_WRITTEN_CODES = {stored.name: code for code, stored in TYPES.items()}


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


def write_file(
    path: str, infos: Sequence[TensorInfo], arrays: Iterable[Array], metadata: Mapping[str, str]
) -> None:
    bounds = _lay_out(infos)
    header = _encode_header(infos, bounds, metadata)
    checksums: list[int] = []
    remaining = iter(arrays)
    with Output(path, keep_arrays=isinstance(arrays, Sequence)) as output:
        output.write(header)
        for start, _ in bounds:
            output.seek(len(header) + start)
            output.queue_array(_packed(next(remaining)), checksums.append)
        output.flush()
        # The checksums come first in the header, so no user's text can match before them.
        blank = header.index(b'\\"crc32c\\":\\"') + len(b'\\"crc32c\\":\\"')
        output.overwrite(blank, np.array(checksums, ">u4").tobytes().hex().encode())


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


def _encode_header(
    infos: Sequence[TensorInfo], bounds: Sequence[tuple[int, int]], metadata: Mapping[str, str]
) -> bytes:
    """The header and its length, with zeros where the checksums will go."""
    dumps = functools.partial(json.dumps, separators=(",", ":"))
    names = [info.name for info in infos]
    record = dumps({"version": CHECKSUMS_VERSION, "crc32c": "0" * 8 * len(infos), "names": names})
    kept = {key: value for key, value in metadata.items() if key != CHECKSUMS_KEY}
    header: dict[str, Any] = {METADATA: {CHECKSUMS_KEY: record, **_DEFAULT_METADATA, **kept}}
    for info, pair in zip(infos, bounds, strict=True):
        code = _WRITTEN_CODES[info.dtype.name]
        header[info.name] = {"dtype": code, "shape": info.shape, "data_offsets": pair}
    text = dumps(header).encode()
    text += b" " * (-(PREFIX_BYTES + len(text)) % 64)
    if len(text) > _MOST_WRITTEN_HEADER_BYTES:
        raise LimitError(
            f"the header would be {size_text(len(text))}, and the safetensors library reads at most 100 MB. "
            "Save a bundle."
        )
    return len(text).to_bytes(PREFIX_BYTES, "little") + text
