"""Bundles that no current writer makes: big-endian, oddly partitioned, or wrong on purpose."""

from pathlib import Path

import numpy as np

import formats
from formats import dtypes
from formats.checksums import CRC32C, mask
from formats.codecs.bundle.names import piece_key
from formats.codecs.bundle.sorted_table import build_table
from formats.protos.bundle import BundleEntryProto, BundleHeaderProto
from formats.protos.tensors import encode_shape


def entry(dtype, shape, **fields):
    number = dtypes.stored_type_of(np.dtype(dtype)).number
    return BundleEntryProto(dtype=number, shape=encode_shape(shape).SerializeToString(), **fields)


class Bundle:
    def __init__(self, prefix, **header):
        self.prefix, self.data = Path(prefix), bytearray()
        self.entries = {b"": BundleHeaderProto(num_shards=1, **header)}

    def add(self, key, array, data=None):
        data = array.tobytes() if data is None else data
        checksum = mask(CRC32C.update(data, 0))
        self.entries[key] = entry(
            array.dtype, array.shape, offset=len(self.data), size=len(data), crc32c=checksum
        )
        self.data += data
        return self.entries[key]

    def add_pieces(self, name, array, boxes):
        """Each box has a (start, length) for every axis."""
        slices = [{"extent": [{"start": start, "length": length} for start, length in box]} for box in boxes]
        self.entries[name.encode()] = entry(array.dtype, array.shape, slices=slices)
        for box in boxes:
            self.add(
                piece_key(name, box), array[tuple(slice(start, start + length) for start, length in box)]
            )

    def write(self):
        table = build_table((key, value.SerializeToString()) for key, value in self.entries.items())
        Path(f"{self.prefix}.index").write_bytes(table)
        Path(f"{self.prefix}.data-00000-of-00001").write_bytes(self.data)
        return self.prefix


def flip_bit(path, name, position=0):
    """Damage one stored byte of a tensor, and return its piece."""
    with formats.open(path) as checkpoint:
        piece = checkpoint.index.pieces(checkpoint.index.row(name))[0]
    with open(piece.file.path, "r+b") as file:
        file.seek(piece.offset + position % piece.length)
        byte = file.read(1)[0]
        file.seek(-1, 1)
        file.write(bytes([byte ^ 1]))
    return piece
