"""One tensor of a model: its type, its scales, and how its buffer holds the values."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from formats import dtypes
from formats.codecs.tflite.flatbuffer import FlatTable
from formats.dtypes import Array, Shape, StoredType
from formats.errors import located
from formats.layout import dequantizing
from formats.layout.decoding import (
    PACKED_BITS,
    check_expansion,
    corrupt,
    decode_packed,
    foreign_type,
    refusing,
    stored_runs,
    unpack_bits,
)
from formats.layout.index import BlockQuantization, Decoder, Dequantizer, Piece, Quantization, make_kind
from formats.storage import File, read_bytes

_MODEL_BUFFERS = 4
_BUFFER_DATA, _BUFFER_OFFSET, _BUFFER_SIZE = 0, 1, 2
_SHAPE, _TYPE, _BUFFER, _QUANTIZATION, _SPARSITY, _EXTERNAL_BUFFER = 0, 1, 2, 4, 6, 10
_SCALES, _ZERO_POINTS, _DETAILS_TYPE, _DETAILS, _AXIS = 2, 3, 4, 5, 6
_BLOCK_SCALES, _BLOCK_ZERO_POINTS, _BLOCK_SIZE = 0, 1, 2
_BLOCKWISE = 2  # among the types of details
_TRAVERSAL_ORDER, _BLOCK_MAP, _LEVELS = 0, 1, 2
_LEVEL_IS_SPARSE, _LEVEL_SIZE, _LEVEL_SEGMENTS, _LEVEL_INDICES = 0, 1, 2, 4

_TYPES = {
    0: "float32",
    1: "float16",
    2: "int32",
    3: "uint8",
    4: "int64",
    5: "string",
    6: "bool",
    7: "int16",
    8: "complex64",
    9: "int8",
    10: "float64",
    11: "complex128",
    12: "uint64",
    13: "resource",
    14: "variant",
    15: "uint32",
    16: "uint16",
    17: "int4",
    18: "bfloat16",
    19: "int2",
    20: "uint4",
    21: "float8_e4m3fn",
    22: "float8_e5m2",
}
_INDEX_DTYPES = {1: "<i4", 2: "<u2", 3: "u1"}


class Constant(NamedTuple):
    stored: StoredType
    piece: Piece
    quantization: Quantization | None = None
    dequantizer: Dequantizer | None = None


class _Level(NamedTuple):
    """One step of a sparse tensor's traversal. A dense one has every index, and lists none."""

    size: int
    stride: int
    segments: Array | None = None
    indices: Array | None = None


def read_constant(
    file: File, model: FlatTable, tensor: FlatTable, sibling: Callable[[int], FlatTable]
) -> Constant | None:
    """None for a tensor that holds no data. `sibling` gives another tensor of its subgraph, by position."""
    constant, table = _read_values(file, model, tensor), tensor.table(_QUANTIZATION)
    if constant is None or table is None or not dtypes.is_integer(constant.stored.dtype):
        return constant
    stored, piece, *_ = constant
    if not (details_type := table.number(_DETAILS_TYPE, "B")):
        if not (scales := _read_quantization(table, piece.shape)):
            return constant
        return Constant(stored, piece, scales, dequantizing.by_channel(piece, stored.dtype, scales))
    if details_type != _BLOCKWISE or not (details := table.table(_DETAILS)):
        return constant._replace(dequantizer=_unknown_scheme(piece, "custom"))
    positions = (details.number(slot, "i") for slot in (_BLOCK_SCALES, _BLOCK_ZERO_POINTS))
    siblings = (None if each < 0 else _read_values(file, model, sibling(each)) for each in positions)
    return constant._replace(dequantizer=_blockwise(constant, details.number(_BLOCK_SIZE, "i"), *siblings))


def _blockwise(constant: Constant, size: int, scales: Constant | None, zeros: Constant | None) -> Dequantizer:
    """The scales and zero points are tensors themselves, with a value for each block."""
    stored, piece, *_ = constant
    if not scales or not piece.shape or size < 1 or piece.shape[-1] % size:
        return _unknown_scheme(piece, "blockwise")
    per_block = (*piece.shape[:-1], piece.shape[-1] // size)
    if {scales.piece.shape, (zeros or scales).piece.shape} - {per_block, (math.prod(per_block),)}:
        return _unknown_scheme(piece, "blockwise")

    def read(numbers: Constant) -> Array:
        runs = stored_runs(numbers.piece, numbers.stored.dtype, False)
        return np.concatenate([values.astype(np.float64) for values in runs])

    def read_groups() -> dequantizing.Groups:
        values = read(scales)
        return dequantizing.Groups(size, values, read(zeros) if zeros else np.zeros_like(values))

    blocks = BlockQuantization("blockwise", size, piece.shape)
    return dequantizing.by_group(piece, stored.dtype, read_groups)._replace(blocks=blocks)


def _unknown_scheme(piece: Piece, scheme: str) -> Dequantizer:
    refusal = piece._replace(decoder=refusing(f"its {scheme} quantization is unknown to this release"))
    return Dequantizer(piece.shape, lambda real: [refusal], BlockQuantization(scheme, 0, piece.shape))


def _read_values(file: File, model: FlatTable, tensor: FlatTable) -> Constant | None:
    offset, length = _find_data(model, tensor)
    is_external = tensor.number(_EXTERNAL_BUFFER, "I")
    if not length and not is_external:
        return None
    number = tensor.number(_TYPE, "b")
    stored = dtypes.BY_NAME.get(_TYPES.get(number, "")) or foreign_type(f"TFLite type {number}")
    _, shape, nbytes = make_kind(stored, tensor.array(_SHAPE, "<i4").tolist())
    count = math.prod(shape)
    decoder: Decoder | None = None
    if is_external:
        decoder = refusing("its data is in another file, and nothing outside the model is read")
    elif stored.name == "string":
        if 4 * (count + 2) > length:
            raise corrupt(f"{length:,} bytes cannot hold {count:,} strings")
        decoder = _decode_strings
    elif stored.dtype == object:
        check_expansion(nbytes, min(length, file.size))
        decoder = refusing(f"its type ({stored.name}) cannot be read")
    elif sparsity := tensor.table(_SPARSITY):
        check_expansion(nbytes, min(length, file.size))
        decoder = functools.partial(_decode_sparse, stored, _read_levels(sparsity, shape))
    elif bits := PACKED_BITS.get(stored.name):
        if length != (count * bits + 7) // 8:
            raise corrupt(f"{length:,} bytes do not fit {stored.name} of shape {shape}")
        decoder = functools.partial(decode_packed, stored.dtype, bits)
    return Constant(stored, Piece(file, offset, length, shape, decoder=decoder))


def _find_data(model: FlatTable, tensor: FlatTable) -> tuple[int, int]:
    if not (number := tensor.number(_BUFFER, "I")):
        return 0, 0
    buffer = model.item(_MODEL_BUFFERS, number)
    # A large model's data lies after the tables. An offset of 1 is a placeholder.
    if (offset := buffer.number(_BUFFER_OFFSET, "Q")) > 1:
        return offset, buffer.number(_BUFFER_SIZE, "Q")
    return buffer.vector(_BUFFER_DATA)


def _read_quantization(table: FlatTable, shape: Shape) -> Quantization | None:
    scales, zero_points = table.array(_SCALES, "<f4").tolist(), table.array(_ZERO_POINTS, "<i8").tolist()
    if not scales:
        return None
    if len(zero_points) <= 1:
        zero_points = (zero_points or [0]) * len(scales)
    # Old converters gave a bias the axis of its kernel.
    axis = table.number(_AXIS, "i") if len(scales) > 1 and len(shape) > 1 else 0
    fits = len(scales) == 1 or (0 <= axis < len(shape) and shape[axis] == len(scales))
    if not fits or len(zero_points) != len(scales):
        raise corrupt(
            f"its {len(scales):,} scales and {len(zero_points):,} zero points do not fit its axis {axis}"
        )
    return Quantization(tuple(scales), tuple(zero_points), axis)


def _decode_strings(piece: Piece, verify: bool) -> Iterator[Array]:
    """A count, an offset for each string and one for the end, and then the bytes."""
    data, count = read_bytes(piece.file, piece.offset, piece.length), math.prod(piece.shape)
    stored_count, *bounds = np.frombuffer(data, "<u4", count + 2).tolist()
    if stored_count != count or bounds != sorted(bounds) or bounds[-1] > len(data):
        with located(piece.file.path):
            raise corrupt("the offsets of its strings do not fit its buffer")
    yield np.array([data[start:end] for start, end in itertools.pairwise(bounds)], dtype=object)


def _read_levels(sparsity: FlatTable, shape: Shape) -> list[_Level]:
    """Axes beyond the tensor's rank run within blocks, and `blocked` says which axis each of them divides."""
    order, blocked = (sparsity.array(slot, "<i4").tolist() for slot in (_TRAVERSAL_ORDER, _BLOCK_MAP))
    tables = list(itertools.islice(sparsity.items(_LEVELS), len(order) + 1))
    rank = len(shape)
    are_axes = len(set(blocked) & set(range(rank))) == len(blocked)
    if not are_axes or len(tables) != len(order) or sorted(order) != list(range(rank + len(blocked))):
        raise corrupt("its sparse layout does not fit its rank")
    sizes, strides = list(shape), [math.prod(shape[axis + 1 :]) for axis in range(rank)]
    for number, axis in enumerate(blocked):
        block = tables[order.index(rank + number)].number(_LEVEL_SIZE, "i")
        if block < 1 or shape[axis] % block:
            raise corrupt(f"its sparse blocks of {block:,} do not divide its shape {shape}")
        sizes.append(block)
        strides.append(strides[axis])
        sizes[axis], strides[axis] = sizes[axis] // block, strides[axis] * block
    return [
        _Level(sizes[axis], strides[axis], _indices(table, _LEVEL_SEGMENTS), _indices(table, _LEVEL_INDICES))
        if table.number(_LEVEL_IS_SPARSE, "b")
        else _Level(sizes[axis], strides[axis])
        for axis, table in zip(order, tables, strict=True)
    ]


def _indices(level: FlatTable, slot: int) -> Array:
    dtype, vector = _INDEX_DTYPES.get(level.number(slot, "B")), level.table(slot + 1)
    if dtype is None or vector is None:
        raise corrupt("its sparse layout lacks its indices")
    return vector.array(0, dtype)


def _decode_sparse(stored: StoredType, levels: list[_Level], piece: Piece, verify: bool) -> Iterator[Array]:
    with located(piece.file.path):
        bits = PACKED_BITS.get(stored.name, 8 * stored.dtype.itemsize)
        positions = _sparse_positions(levels, math.prod(piece.shape))
        if piece.length != (len(positions) * bits + 7) // 8:
            raise corrupt(f"{piece.length:,} bytes do not fit its {len(positions):,} sparse values")
    data = read_bytes(piece.file, piece.offset, piece.length)
    values = unpack_bits(data, stored.dtype, bits) if bits < 8 else np.frombuffer(data, stored.dtype)
    dense = np.zeros(math.prod(piece.shape), stored.dtype)
    dense[positions] = values[: len(positions)]
    yield dense


def _sparse_positions(levels: list[_Level], total: int) -> Array:
    positions = np.zeros(min(1, total), np.int64)
    for size, stride, segments, indices in levels:
        if segments is None or indices is None:
            positions = np.add.outer(positions, np.arange(size if total else 0) * stride).reshape(-1)
            continue
        counts: Array = np.diff(segments.astype(np.int64))
        if (
            len(counts) != len(positions)
            or counts.sum() != len(indices)
            or ((counts < 0) | (counts > size)).any()
            or ((indices < 0) | (indices.astype(np.int64) >= size)).any()
        ):
            raise corrupt("its sparse indices do not fit its shape")
        positions = np.repeat(positions, counts) + indices.astype(np.int64) * stride
    return positions
