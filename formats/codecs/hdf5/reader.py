"""Reads HDF5. Contiguous datasets are plain ranges of bytes, and the library decodes the others."""

import dataclasses
import math
from collections.abc import Iterator
from contextlib import ExitStack

from formats import dtypes
from formats.checksums import CRC32C
from formats.codecs.hdf5 import conventions, library
from formats.dtypes import Array, DType, Shape
from formats.layout import boxes
from formats.layout.decoding import STALE_CHECKSUM_ADVICE
from formats.layout.index import Index, Piece
from formats.layout.reading import checksum_error
from formats.storage import File

_DATASETS = "formats.codecs.hdf5.datasets"


def read_index(file: File, resources: ExitStack, *, checksums: bool = True) -> Index:
    index: Index = library.call(file, f"{_DATASETS}:build_index", checksums)
    return dataclasses.replace(index)  # which makes its columns views of its table again


def decode(path: bytes, shape: Shape, dtype: DType, step: int, piece: Piece, verify: bool) -> Iterator[Array]:
    start = piece.start[0] * math.prod(shape[1:]) if piece.start else 0
    end = start + math.prod(piece.shape)
    verify = verify and piece.checksum is not None
    checksum = 0
    for first in range(start, end, step):
        for block in boxes.flat_blocks(first, min(first + step, end), shape):
            values = library.call(piece.file, f"{_DATASETS}:read_block", path, block, dtype, reads_ahead=True)
            if verify and dtype == dtypes.OBJECT:
                checksum = conventions.checksum_strings(values, checksum)
            elif verify:
                checksum = CRC32C.update(dtypes.byte_view(values).data, checksum)
            yield values
    if verify and checksum != piece.checksum:
        raise checksum_error(piece, checksum, STALE_CHECKSUM_ADVICE)
