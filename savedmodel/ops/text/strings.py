"""Ops that join, cut, recase and format byte strings."""

import math
import re

import numpy as np

from formats.dtypes import OBJECT, DType, is_floating
from formats.errors import UnsupportedError
from savedmodel.ops.common import FLOAT32, INT32, Value, axis_of, check_indices, choose, for_each, integers
from savedmodel.ops.op import Kernel, Op, plain, row

_COUNTS_CHARACTERS = {b"BYTE": False, b"UTF8_CHAR": True}
_WIDEST = 4096  # of a formatted number
_CHARACTER = re.compile(rb"[^\x80-\xbf][\x80-\xbf]*")


def _join(*, separator: bytes = b"") -> Kernel:
    return for_each(lambda *parts: separator.join(parts))


def _reduce_join(*, keep_dims: bool = False, separator: bytes = b"") -> Kernel:
    def run(x: Value, axes: Value) -> Value:
        axes = [axis_of(axis, x.ndim) for axis in reversed(integers(axes))]  # the first is joined first
        kept = [axis for axis in range(x.ndim) if axis not in axes]
        shape = [1 if axis in axes else x.shape[axis] for axis in (range(x.ndim) if keep_dims else kept)]
        rows = x.transpose(kept + axes).reshape(math.prod(shape), math.prod(x.shape[axis] for axis in axes))
        return np.array([separator.join(parts) for parts in rows.tolist()], OBJECT).reshape(shape)

    return run


def _segment_join(*, separator: bytes = b"") -> Kernel:
    def run(x: Value, ids: Value, count: Value) -> Value:
        if x.shape[: ids.ndim] != ids.shape:
            raise ValueError(f"segment ids of shape {ids.shape} do not fit strings of shape {x.shape}")
        check_indices(ids, int(count), "segment id")
        inner = x.shape[ids.ndim :]
        width = math.prod(inner)
        parts: list[list[bytes]] = [[] for _ in range(int(count) * width)]
        places = (ids.reshape(-1, 1) * width + np.arange(width)).ravel()
        for place, text in zip(places.tolist(), x.ravel().tolist(), strict=True):
            parts[place].append(text)
        return np.array(list(map(separator.join, parts)), OBJECT).reshape(int(count), *inner)

    return run


def _recase(method: str) -> Op:
    def bind(*, encoding: bytes = b"") -> Kernel:
        if not choose("encoding", encoding, {b"": False, b"utf-8": True}):
            return for_each(getattr(bytes, method))
        return for_each(lambda text: getattr(text.decode(errors="replace"), method)().encode())

    return row(bind, ignores="")


def _length(*, unit: bytes = b"BYTE") -> Kernel:
    by_character = choose("unit", unit, _COUNTS_CHARACTERS)
    return for_each((lambda text: len(_CHARACTER.findall(text))) if by_character else len, INT32)


def _substring(*, unit: bytes = b"BYTE") -> Kernel:
    by_character = choose("unit", unit, _COUNTS_CHARACTERS)

    def cut(text: bytes, start: int, length: int) -> Value:
        units: Value = _CHARACTER.findall(text) if by_character else text
        if abs(start) > len(units):
            raise ValueError(f"position {start} is outside a string of length {len(units)}")
        if by_character:
            return b"".join(units[start:][: max(length, 0)])
        return text[start:][: length if length >= 0 else None]

    return for_each(cut)


def _as_string(
    *,
    T: DType,
    precision: int = -1,
    scientific: bool = False,
    shortest: bool = False,
    width: int = -1,
    fill: bytes = b"",
) -> Kernel:
    if T.kind == "c" or fill not in (b"", b" ", b"0", b"+", b"-", b"#") or max(width, precision) > _WIDEST:
        raise UnsupportedError(
            f"cannot format {T} with fill {fill!r}, width {width} and precision {precision}."
        )
    if T.kind == "b":
        return for_each(lambda flag: b"true" if flag else b"false")
    if T == OBJECT:
        return for_each(lambda text: text.rjust(width))
    pattern = (
        b"%" + fill + (b"%d" % width if width > 0 else b"") + (b".%d" % precision if precision >= 0 else b"")
    )
    pattern += (b"g" if shortest else b"e" if scientific else b"f") if is_floating(T) else b"d"
    return for_each(lambda number: pattern % number)


def to_number(*, out_type: DType = FLOAT32) -> Kernel:
    limits = None if is_floating(out_type) else np.iinfo(out_type)

    def parse(text: bytes) -> float:
        try:
            if b"_" not in text:  # which Python allows between digits
                if limits is None:
                    return float.fromhex(text.decode()) if b"x" in text.lower() else float(text)
                if limits.min <= int(text) <= limits.max:
                    return int(text)
        except (ValueError, OverflowError):
            pass
        raise ValueError(f"{text[:100]!r} is not a number of type {out_type}")

    return for_each(parse, out_type)


OPS = {
    "AsString": row(_as_string, ignores=""),
    "ReduceJoin": row(_reduce_join, ignores=""),
    "StringJoin": row(_join, ignores="N"),
    "StringLength": row(_length, ignores=""),
    "StringLower": _recase("lower"),
    "StringStrip": plain(for_each(bytes.strip), ignores=""),
    "StringToNumber": row(to_number, ignores=""),
    "StringUpper": _recase("upper"),
    "Substr": row(_substring),
    "UnsortedSegmentJoin": row(_segment_join, ignores="Tindices Tnumsegments"),
}
