"""Tensors to and from JSON values, as TensorFlow Serving writes them."""

import base64
import itertools
import json
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from formats import dtypes
from formats.dtypes import OBJECT, Array, DType
from formats.limits import MAX_RANK
from savedmodel.errors import InputError

_JSON_NAMES = {
    type(None): "null",
    bool: "a boolean",
    int: "an integer",
    float: "a float",
    str: "a string",
    list: "a list",
    dict: "an object",
}
_RAGGED = "its lists must all have the same length and depth"
_POWERS_OF_TEN = np.array([float(10**power) for power in range(23)])  # those that a float64 holds exactly
_LEAST_VECTORIZED = 32  # values
PIECE_VALUES = 1 << 15  # as Python objects, values take ten times the memory of their array


def is_binary(value: Any) -> bool:
    return isinstance(value, dict) and value.keys() == {"b64"}


def to_bytes(value: Any) -> bytes:
    """Raises ValueError unless it is a string, or base64 in a `{"b64": ...}`."""
    if isinstance(value, str):
        return value.encode()
    if not (is_binary(value) and isinstance(value["b64"], str)):
        raise ValueError(f'expected a string or {{"b64": "..."}}, got {_JSON_NAMES[type(value)]}')
    text = "".join(value["b64"].split()).rstrip("=")
    try:
        return base64.b64decode(text + "=" * (-len(text) % 4), altchars=b"-_", validate=True)
    except ValueError as error:
        raise ValueError(f"'b64' is not valid base64: {error}") from None


def to_array(name: str, value: Any, dtype: DType) -> Array:
    try:
        shape, leaves = _flatten(value)
        return _convert(leaves, dtype).reshape(shape)
    except OverflowError:
        raise InputError(f"input {name!r}: a value is outside the range of {dtype}.") from None
    except ValueError as error:
        raise InputError(f"input {name!r}: {error}.") from None


def _flatten(value: Any) -> tuple[list[int], list[Any]]:
    shape: list[int] = []
    level = [value]
    while level and type(level[0]) is list:
        if set(map(type, level)) != {list} or len(set(map(len, level))) > 1:
            raise ValueError(_RAGGED)
        if len(shape) == MAX_RANK:
            raise ValueError(f"it is nested too deeply: the limit of a tensor's rank is {MAX_RANK}")
        shape.append(len(level[0]))
        level = list(itertools.chain.from_iterable(level))
    return shape, level


def _convert(leaves: list[Any], dtype: DType) -> Array:
    found = set(map(type, leaves))
    if list in found:
        raise ValueError(_RAGGED)
    if dtype == OBJECT:
        return np.fromiter(map(to_bytes, leaves), OBJECT, len(leaves))
    is_integer = dtypes.is_integer(dtype)
    allowed = {bool} if dtype == np.bool_ else {int} if is_integer else {int, float}
    if wrong := sorted(_JSON_NAMES[kind] for kind in found - allowed):
        raise ValueError(f"expected {dtype}, got {wrong[0]}")
    if is_integer:
        array = np.array(leaves, dtype)
        if dtype.kind == "V" and array.tolist() != leaves:  # int4 and its like wrap silently
            raise OverflowError
        return array
    with np.errstate(over="ignore"):
        return np.array(leaves, np.float64).astype(dtype)


def write(name: str, array: Array) -> Iterator[bytes]:
    """The JSON text of `to_json`, in pieces."""
    if array.size <= PIECE_VALUES:
        yield json.dumps(to_json(name, array)).encode()
    elif step := PIECE_VALUES * len(array) // array.size:
        parts = (array[start : start + step] for start in range(0, len(array), step))
        yield from write_list(to_json(name, part) for part in parts)
    else:
        for position, row in enumerate(array):
            yield b", " if position else b"["
            yield from write(name, row)
        yield b"]"


def write_list(parts: Iterable[list[Any]]) -> Iterator[bytes]:
    """The JSON text of one list with the items of all these, none of which is empty."""
    yield b"["
    for position, part in enumerate(parts):
        yield (", " * bool(position) + json.dumps(part)[1:-1]).encode()
    yield b"]"


def to_json(name: str, array: Array) -> Any:
    """Strings are base64 if the name ends in `_bytes`, and also where they are not text."""
    if array.dtype == np.float32:
        array = _shortened(array)
    if array.dtype == OBJECT:
        convert = _binary if name.endswith("_bytes") else to_text
        return np.fromiter(map(convert, array.ravel()), OBJECT, array.size).reshape(array.shape).tolist()
    if array.dtype.kind == "c":
        raise InputError(f"output {name!r} is complex, which the REST API cannot carry.")
    return array.tolist()


def _shortened(array: Array) -> Array:
    """The float64s that print with 6 digits where those give the float32 back, and otherwise with 9."""
    exact = array.ravel()
    rounded = _rounded(exact, 6)
    inexact = rounded.astype(np.float32) != exact
    rounded[inexact] = _rounded(exact[inexact], 9)
    return rounded.reshape(array.shape)


def _rounded(values: Array, digits: int) -> Array:
    """As float64s, to that many significant digits."""

    def through_text(some: Array) -> Array:
        return np.array([float(f"{value:.{digits}g}") for value in some.tolist()])

    if values.size < _LEAST_VECTORIZED:
        return through_text(values)
    with np.errstate(all="ignore"):
        wide = values.astype(np.float64)
        places = digits - 1 - np.floor(np.log10(np.where(wide == 0, 1, np.abs(wide))))
        # One division of two exact numbers gives the float64 that is nearest to the decimal.
        is_usual = (places >= 0) & (places < len(_POWERS_OF_TEN))
        scales = _POWERS_OF_TEN[np.where(is_usual, places, 0).astype(np.intp)]
        rounded: Array = np.rint(wide * scales) / scales
    rounded[~is_usual] = through_text(values[~is_usual])
    return rounded


def to_text(value: bytes) -> str | dict[str, str]:
    try:
        return value.decode()
    except UnicodeDecodeError:
        return _binary(value)


def _binary(value: bytes) -> dict[str, str]:
    return {"b64": base64.b64encode(value).decode()}
