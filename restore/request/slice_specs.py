"""TensorFlow's `shape_and_slice` strings."""

import re

from formats.dtypes import Shape
from formats.errors import MismatchError
from formats.layout.boxes import Box

_NUMBER = r"\+?[0-9]{1,19}"
_EXTENT = re.compile(rf",*({_NUMBER}),+({_NUMBER}),*")


def parse_shape_and_slice(text: str, shape: Shape) -> Box:
    """TensorFlow's form: the full dimensions, then `-` or `start,length` for each, joined by colons."""
    *dims, last = text.split(" ")
    extents = [extent for extent in last.split(":") if extent]
    matches = [_EXTENT.fullmatch(extent) for extent in extents]
    is_valid = all(match or extent.strip(",") == "-" for extent, match in zip(extents, matches, strict=True))
    if not (dims and is_valid and all(re.fullmatch(_NUMBER, dim) for dim in dims)):
        raise MismatchError(f"cannot parse the slice {text!r}. Write it like '200 2 69,2:-'.")
    if tuple(map(int, dims)) != shape:
        raise MismatchError(f"the slice {text!r} is of shape {tuple(map(int, dims))}, but {shape} is stored.")
    if len(extents) != len(shape):
        raise MismatchError(f"the slice {text!r} needs an extent for each of its {len(shape)} dimensions.")
    box = []
    for match, size in zip(matches, shape, strict=True):
        start, length = (int(match[1]), int(match[2])) if match else (0, size)
        if start + length > size or (match and not length):
            raise MismatchError(f"the slice {text!r} is empty or out of bounds. An extent is 'start,length'.")
        box.append(range(start, start + length))
    return tuple(box)
