"""Decodes a tensor or an attribute whose values are a list of numbers or strings, and not raw bytes."""

import math
from collections.abc import Iterator

import numpy as np
from google.protobuf.message import DecodeError

from formats.dtypes import Array, StoredType
from formats.errors import located
from formats.layout.decoding import PACKED_BITS, corrupt, unpack_bits
from formats.layout.index import Piece
from formats.protos.schema import define
from formats.storage import read_bytes

_LISTS = [
    ("floats", 4, "fixed32[]"),  # as bits, which keeps every NaN as it is
    ("small", 5, "int32[]"),
    ("strings", 6, "bytes[]"),
    ("signed", 7, "int64[]"),
    ("doubles", 10, "fixed64[]"),
    ("unsigned", 11, "uint64[]"),
]
_Tensor = define("onnx", {"Tensor": _LISTS}, package="onnx")["Tensor"]
_PLAIN_VALUES = [
    ("float", 2, "fixed32[]"),
    ("int", 3, "int64[]"),
    ("string", 4, "bytes[]"),
    ("floats", 7, "fixed32[]"),
    ("ints", 8, "int64[]"),
    ("strings", 9, "bytes[]"),
]
_Attribute = define("onnx_attribute", {"Attribute": _PLAIN_VALUES}, package="onnx")["Attribute"]
# By type: the list that holds it, and how wide an item of that is. Any other type has its bits in "small".
_HOLDERS = {
    "float32": ("floats", "u4"),
    "complex64": ("floats", "u4"),
    "float64": ("doubles", "u8"),
    "complex128": ("doubles", "u8"),
    "int64": ("signed", "i8"),
    "uint32": ("unsigned", "u4"),
    "uint64": ("unsigned", "u8"),
}


def attribute_values(message: bytes, number: int) -> Array:
    """The scalar or the list in one field of an attribute."""
    name, kind = next((name, kind) for name, field, kind in _PLAIN_VALUES if field == number)
    try:
        items = list(getattr(_Attribute.FromString(message), name))
    except DecodeError:
        raise corrupt("an attribute's values cannot be parsed") from None
    values = np.array(items, {"fixed32[]": "u4", "int64[]": "i8", "bytes[]": "O"}[kind])
    values = values.view("f4") if kind == "fixed32[]" else values
    return values.reshape(()) if len(values) == 1 and not name.endswith("s") else values


def decode(stored: StoredType, piece: Piece, verify: bool) -> Iterator[Array]:
    """The piece is the whole message of the tensor."""
    with located(piece.file.path):
        try:
            tensor = _Tensor.FromString(read_bytes(piece.file, piece.offset, piece.length))
        except DecodeError:
            raise corrupt("its list of values cannot be parsed") from None
        count = math.prod(piece.shape)
        if stored.is_object:
            values = np.array(list(tensor.strings), object)
        else:
            name, width = _HOLDERS.get(stored.name, ("small", f"u{stored.itemsize}"))
            items = np.fromiter(getattr(tensor, name), "u8" if width == "u8" else "i8").astype(width)
            if bits := PACKED_BITS.get(stored.name):
                fits = len(items) == (count * bits + 7) // 8
                values = unpack_bits(items.tobytes(), stored.dtype, bits)[: count if fits else None]
            else:
                values = np.frombuffer(items, stored.dtype, items.nbytes // stored.itemsize)
        if len(values) != count:
            raise corrupt(f"{len(values):,} values are stored for shape {piece.shape}")
    yield values
