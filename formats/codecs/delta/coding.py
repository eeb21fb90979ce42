"""Codes a segment's changed elements as gaps and steps. docs/deltas.md gives the bits.

A step is the new element less the old, as integers, so a float that moves a little has a short one. Elements
are grouped by the length of their step. That costs about what an entropy coder would spend on the lengths,
and leaves each group with fields of one width, which decode on vectors.
"""

import numpy as np

from formats.dtypes import Array
from formats.native import native

CODED_SIZES = (1, 2, 4)
OVERREAD_BYTES = 64  # fields are loaded as vectors, so this many bytes of any value must follow a code
_HEADER_BYTES, _COUNT_BITS, _MOST_LOW_BITS = 4, 20, 18


def code_changes(marks: Array, new: Array, old: Array, size: int, per_segment: int) -> list[bytes]:
    """Each segment's code. `marks` has a bit for each element of `size` bytes, set if it differs."""
    if native:
        return list(native.code_changes(marks.data, new.data, old.data, size, per_segment))
    steps = new.view(f"<i{size}") - old.view(f"<i{size}")
    return [_code_segment(steps[at : at + per_segment]) for at in range(0, len(steps), per_segment)]


def _code_segment(steps: Array) -> bytes:
    positions = np.flatnonzero(steps != 0)
    steps = steps[positions].astype(np.int64)
    lengths = np.frexp(steps)[1]
    return b"".join(
        _code_group(positions[lengths == bits], steps[lengths == bits], bits)
        for bits in np.flatnonzero(np.bincount(lengths)).tolist()
    )


def _code_group(positions: Array, steps: Array, step_bits: int) -> bytes:
    gaps = np.diff(positions, prepend=-1) - 1
    low_bits = (int(gaps.sum()) // len(gaps) >> 1).bit_length()
    header = len(gaps) | (low_bits | step_bits << 6) << _COUNT_BITS
    fields = (gaps << step_bits | (steps - (steps < 0)) & _ones(step_bits)).astype("<u8")
    bits = np.unpackbits(fields.view(np.uint8).reshape(-1, 8), 1, low_bits + step_bits, "little")
    ends = np.cumsum((gaps >> low_bits) + 1)
    unary = np.zeros(ends[-1], bool)
    unary[ends - 1] = True
    packed = [np.packbits(each, bitorder="little").tobytes() for each in (bits, unary)]
    return b"".join([header.to_bytes(_HEADER_BYTES, "little"), *packed])


def add_steps(elements: Array, origin: int, data: Array, start: int, end: int) -> None:
    """Applies the code `data[start:end]`, of a segment that starts at `elements[origin]` or before them all.

    What falls outside `elements` is left out. Raises ValueError if the code is malformed.
    """
    words = np.ndarray((end,), "<i8", data, strides=(1,))
    while start < end:
        header = int(words[start])
        count, low_bits = header & _ones(_COUNT_BITS), header >> _COUNT_BITS & 63
        step_bits = header >> _COUNT_BITS + 6 & 63
        if not (count and low_bits <= _MOST_LOW_BITS and 0 < step_bits <= 8 * elements.itemsize):
            raise ValueError("a group's header is impossible")
        first, width = start + _HEADER_BYTES, low_bits + step_bits
        unary = first + -(-count * width // 8)
        ends = np.flatnonzero(np.unpackbits(data[unary:end], bitorder="little").view(bool))[:count]
        if len(ends) < count:
            raise ValueError("a group is cut short")
        at = np.arange(0, count * width, width)
        fields = words[first + (at >> 3)] >> (at & 7)
        steps, lows = fields & _ones(step_bits), fields >> step_bits & _ones(low_bits)
        steps -= (steps >> step_bits - 1 == 0) * _ones(step_bits)
        positions = origin - 1 + (ends - np.arange(count) << low_bits) + np.cumsum(lows + 1)
        inside = slice(*np.searchsorted(positions, (0, len(elements))))
        elements[positions[inside]] += steps[inside].astype(elements.dtype)
        start = unary + int(ends[-1]) // 8 + 1


def _ones(bits: int) -> int:
    return (1 << bits) - 1
