"""NumPy arrays in a pickle, whose values lie in the pickle itself."""

import functools
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from formats import dtypes
from formats.codecs.pytorch.pickles import Global, Object
from formats.codecs.pytorch.tensors import as_shape
from formats.dtypes import Array, DType, Shape
from formats.layout.decoding import add_unreadable, check_expansion, corrupt
from formats.layout.index import IndexBuilder, Piece, make_kind
from formats.storage import File

_MAKERS = ("_reconstruct", "_frombuffer", "_mareconstruct")
_NUMBER_CODE = re.compile(r"[iu][1248]|f[248]|c8|c16|b1")
_NO_WEIGHTS = tuple("OSUMm")  # objects, text and times


class _Array(NamedTuple):
    dtype: Any
    shape: Any
    axes: Any  # from the slowest in memory; or whether it is in Fortran order
    data: Any


def _describe(array: Object) -> _Array | None:
    match array.arguments, array.state:
        case _, (_, shape, dtype, is_fortran, data):
            return _Array(dtype, shape, bool(is_fortran), data)
        case (data, dtype, shape, "C" | "F" as order), None:
            return _Array(dtype, shape, order == "F", data)
        case (data, dtype, shape, "K", tuple() as axes), None:
            return _Array(dtype, shape, axes, data)
    return None


def is_array(value: Any) -> bool:
    """Whether it is an array that may hold weights. One of objects is a container instead."""
    match value:
        case Object(maker=Global(module, name)) if name in _MAKERS and module.startswith("numpy."):
            match _describe(value):
                case _Array(dtype=Object(arguments=(str(code), *_))):
                    return not code.startswith(_NO_WEIGHTS)
            return True
    return False


def _dtype(pickled: Any) -> DType | None:
    match pickled:
        case Object(arguments=(str(code), *_), state=(_, "<" | ">" | "|" as order, *_)) if (
            _NUMBER_CODE.fullmatch(code)
        ):
            dtype: DType = np.dtype(order + code)
            return dtype
        case Object(arguments=(Global("ml_dtypes", name), *_)) if name in dtypes.BY_NAME:
            return dtypes.BY_NAME[name].dtype
    return None


def _bytes(pickled: Any) -> bytes:
    try:
        match pickled:
            case bytes():
                return pickled
            case str():  # Python 2's
                return pickled.encode("utf-8", "surrogateescape")
            case Object(maker=Global(_, "encode"), arguments=(str(text), "latin1")):
                return text.encode("latin1")
            case Object(maker=Global(_, "bytes"), arguments=()):
                return b""
    except UnicodeError:
        pass
    raise corrupt("its pickle has no bytes for it")


def add_array(builder: IndexBuilder, file: File, name: str, array: Object, checksum: int | None) -> None:
    """`checksum` is that of the pickle."""
    found = _describe(array)
    dtype = _dtype(found.dtype) if found else None
    stored = None if dtype is None or dtype.hasobject else dtypes.find_stored_type(dtypes.as_dtype(dtype))
    if found is None or dtype is None or stored is None:
        add_unreadable(
            builder, file, name, "NumPy array", (), "it is a NumPy array of a kind that no tensor is"
        )
        return
    _, in_memory, nbytes = make_kind(stored, as_shape(found.shape))
    rank = len(in_memory)
    if isinstance(found.axes, bool):
        order = -1 if found.axes else 1
        in_memory, axes = in_memory[::order], tuple(range(rank))[::order]
    elif sorted(axes := as_shape(found.axes)) != list(range(rank)):
        raise corrupt("its pickle gives it impossible axes")
    check_expansion(nbytes, file.size)
    shape = tuple(in_memory[axis] for axis in axes)
    decoder = functools.partial(_decode, found.data, dtype, in_memory, axes)
    builder.add(
        name, stored, shape, [Piece(file, 0, min(nbytes, file.size), shape, checksum, decoder=decoder)]
    )


def _decode(
    pickled: Any, dtype: DType, in_memory: Shape, axes: Shape, piece: Piece, verify: bool
) -> Iterator[Array]:
    if len(data := _bytes(pickled)) != math.prod(in_memory) * dtype.itemsize:
        raise corrupt(f"{len(data):,} bytes do not fit {dtype} of shape {piece.shape}")
    values = np.frombuffer(data, dtype).reshape(in_memory).transpose(axes).ravel()
    yield values.astype(dtypes.as_dtype(dtype), copy=False)
