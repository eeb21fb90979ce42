"""Tensors that are made from stored ones, by stacking, joining, cutting and transposing, or by a function.

Such a tensor becomes one more row of the index, whose pieces are those of its parts. So the engine reads each
part straight into its place, and checks it against its own checksum.
"""

import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import NamedTuple, TypeAlias

import numpy as np

from formats.checkpoint import Checkpoint
from formats.dtypes import Array, DType, Shape, StoredType, stored_type_of
from formats.errors import MismatchError
from formats.layout import boxes
from formats.layout.boxes import Box
from formats.layout.index import NO_CHECKSUM, NO_FILE, Dequantizer, Index, Piece, make_kind
from restore.engine.files import DelayedFile
from restore.matching.catalogue import Catalogue, Stored
from restore.runtime.combinators import when_all


class Stack(NamedTuple):
    """Parts of one shape, along a new axis."""

    parts: Sequence["Expression"]
    axis: int = 0


class Concatenate(NamedTuple):
    parts: Sequence["Expression"]
    axis: int = 0


class Cut(NamedTuple):
    """A slice along one axis. An integer drops that axis."""

    part: "Expression"
    axis: int
    at: slice | int


class Transpose(NamedTuple):
    """All the axes in reverse order."""

    part: "Expression"


class Computed(NamedTuple):
    """What a function makes of whole, verified parts. It runs on a worker."""

    parts: Sequence["Expression"]
    function: Callable[[Sequence[Array]], Array]
    type: StoredType
    shape: Shape


Expression: TypeAlias = str | Stack | Concatenate | Cut | Transpose | Computed
"""A name stands for that tensor of the catalogue."""

_Selection: TypeAlias = list[range | int]  # for each axis of the uncut tensor


def names_in(expression: Expression) -> list[str]:
    if isinstance(expression, str):
        return [expression]
    parts = [expression.part] if isinstance(expression, Cut | Transpose) else expression.parts
    return [name for part in parts for name in names_in(part)]


def describe(expression: Expression, catalogue: Catalogue) -> Stored:
    """Its type and shape, with the key of its first part. Raises `MismatchError` if the parts do not fit."""
    if isinstance(expression, str):
        return catalogue[expression]
    if isinstance(expression, Cut):
        whole = describe(expression.part, catalogue)
        axis = _axis(expression.axis, len(whole.shape))
        return whole._replace(shape=boxes.select(whole.shape, (*[slice(None)] * axis, expression.at))[1])
    if isinstance(expression, Transpose):
        whole = describe(expression.part, catalogue)
        return whole._replace(shape=whole.shape[::-1])
    parts = [describe(part, catalogue) for part in expression.parts]
    is_stack = isinstance(expression, Stack)
    if not parts:
        raise MismatchError("it has no parts.")
    if isinstance(expression, Computed):
        if any(part.is_quantized for part in parts):
            raise MismatchError("its parts are stored quantized.")
        return parts[0]._replace(type=expression.type, shape=expression.shape)
    axis = _axis(expression.axis, len(parts[0].shape) + is_stack)
    shapes = [_inserted(part.shape, axis, 1) if is_stack else part.shape for part in parts]
    for part, shape in zip(parts, shapes, strict=True):
        is_alike = (part.type, part.is_quantized, len(shape)) == (parts[0].type, parts[0][3], len(shapes[0]))
        if not is_alike or _replaced(shape, axis, 0) != _replaced(shapes[0], axis, 0):
            both = (f"{each.key!r} is {each.type.name} of shape {each.shape}" for each in (parts[0], part))
            raise MismatchError(f"its parts do not fit together: {', and '.join(both)}.")
    return parts[0]._replace(shape=_replaced(shapes[0], axis, sum(shape[axis] for shape in shapes)))


def peel_cuts(expression: Expression, catalogue: Catalogue, box: Box | None) -> tuple[Expression, object]:
    """The tensor below any outer cuts, and the NumPy index into it of the expression's `box`."""
    if box is None and not isinstance(expression, Cut):
        return expression, None
    uncut, selection = _peel(expression, catalogue)
    for axis, wanted in zip(_kept_axes(selection), box or (), strict=False):
        selection[axis] = selection[axis][wanted.start : wanted.stop : wanted.step]  # type: ignore[index]
    return uncut, tuple(slice(x.start, x.stop, x.step) if isinstance(x, range) else x for x in selection)


def _peel(expression: Expression, catalogue: Catalogue) -> tuple[Expression, _Selection]:
    if not isinstance(expression, Cut):
        return expression, list(map(range, describe(expression, catalogue).shape))
    uncut, selection = _peel(expression.part, catalogue)
    axis = _kept_axes(selection)[expression.axis]
    selection[axis] = selection[axis][expression.at]  # type: ignore[index]
    return uncut, selection


def _kept_axes(selection: _Selection) -> list[int]:
    return [axis for axis, each in enumerate(selection) if isinstance(each, range)]


def with_rows(index: Index, catalogue: Catalogue, expressions: Mapping[str, Expression]) -> Index:
    """The catalogue's index, or one with the same rows, and then a row for each expression."""
    kinds, irregular, dequantizers = list(index.kinds), dict(index.irregular), dict(index.dequantizers)
    table = []
    for row, expression in enumerate(expressions.values(), len(index.names)):
        _, stored, shape, is_quantized = describe(expression, catalogue)
        pieces = functools.partial(_pieces, index, catalogue, expression)
        table.append((len(kinds), NO_FILE, 0, 0, NO_CHECKSUM))
        kinds.append(make_kind(stored, shape))
        irregular[row] = tuple(pieces(np.dtype(np.float32) if is_quantized else None))
        if is_quantized:
            dequantizers[row] = Dequantizer(shape, pieces)
    return dataclasses.replace(
        index,
        names=[*index.names, *expressions],
        kinds=kinds,
        table=np.concatenate([index.table, np.array(table, np.int64)]),
        irregular=irregular,
        dequantizers=dequantizers,
    )


def _pieces(index: Index, catalogue: Catalogue, expression: Expression, real: DType | None) -> list[Piece]:
    """With `real`, those of the dequantized values, in that dtype."""
    if isinstance(expression, str):
        row = catalogue.rows[expression]
        pieces = index.pieces(row) if real is None else index.dequantizers[row].pieces(real)
        return [_movable(piece) for piece in pieces]
    if isinstance(expression, Transpose):
        return [
            each._replace(shape=each.shape[::-1], start=_start(each)[::-1], transposed=not each.transposed)
            for each in _pieces(index, catalogue, expression.part, real)
        ]
    if isinstance(expression, Cut | Computed):
        return _made_pieces(index, catalogue, expression, real)
    is_stack, first, placed = isinstance(expression, Stack), 0, []
    axis = _axis(expression.axis, len(describe(expression.parts[0], catalogue).shape) + is_stack)
    for part in expression.parts:
        for piece in _pieces(index, catalogue, part, real):
            shape, start = piece.shape, _start(piece)
            if is_stack:
                shape, start = _inserted(shape, axis, 1), _inserted(start, axis, 0)
            placed.append(piece._replace(shape=shape, start=_replaced(start, axis, start[axis] + first)))
        first += 1 if is_stack else describe(part, catalogue).shape[axis]
    return placed


def _made_pieces(index: Index, catalogue: Catalogue, made: Cut | Computed, real: DType | None) -> list[Piece]:
    """A computed tensor, or a cut inside another operation, is no range of bytes. So a worker makes it."""
    whole, where = peel_cuts(made, catalogue, None)
    parts = made.parts if isinstance(made, Computed) else [whole]
    pieces = [_pieces(index, catalogue, part, real) for part in parts]
    if not all(pieces):
        return []

    def stored_type(described: Stored) -> StoredType:
        return described.type if real is None else stored_type_of(real)

    def read(part: Expression, its_pieces: list[Piece], verify: bool) -> Array:
        described = describe(part, catalogue)
        alone = dataclasses.replace(
            index,
            names=[described.key],
            kinds=[make_kind(stored_type(described), described.shape)],
            table=np.array([(0, NO_FILE, 0, 0, NO_CHECKSUM)], np.int64),
            irregular={0: tuple(its_pieces)},
            dequantizers={},
            guards=(),  # the restore checks those
        )
        return Checkpoint(alone, ExitStack()).read(described.key, where, verify=verify)

    def decode(_: Piece, verify: bool) -> Iterator[Array]:
        arrays = [read(*each, verify) for each in zip(parts, pieces, strict=True)]
        yield (made.function(arrays) if isinstance(made, Computed) else arrays[0]).reshape(-1)

    first, result = pieces[0][0], describe(made, catalogue)
    file, delayed = first.file, [x.file for each in pieces for x in each if isinstance(x.file, DelayedFile)]
    if len(delayed) > 1:  # its unit must wait for them all, or it would block a worker
        file = copy.copy(file)
        file.available = when_all(each.available for each in delayed)  # type: ignore[attr-defined]
    nbytes = math.prod(result.shape) * stored_type(result).itemsize
    return [Piece(file, first.offset, nbytes, result.shape, decoder=decode)]


def _movable(piece: Piece) -> Piece:
    """A decoder may depend on its piece's shape and start, so it goes on getting the original."""
    if piece.decoder is None:
        return piece
    return piece._replace(decoder=functools.partial(_decode, piece.decoder, piece))


def _decode(
    decoder: Callable[[Piece, bool], Iterator[Array]], original: Piece, _: Piece, verify: bool
) -> Iterator[Array]:
    return decoder(original, verify)


def _start(piece: Piece) -> Shape:
    return piece.start or (0,) * len(piece.shape)


def _axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise MismatchError(f"a part of rank {rank} has no axis {axis}.")
    return axis % rank


def _inserted(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis:])


def _replaced(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])
