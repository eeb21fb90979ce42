"""Ops that convert between encoded text and code points."""

import codecs
import functools
import itertools

import numpy as np

from formats.dtypes import OBJECT, DType
from formats.errors import UnsupportedError
from savedmodel.ops.common import INT32, INT64, Value, choose
from savedmodel.ops.op import Kernel, Op, row
from savedmodel.ops.rows import lengths_of, splits_of

_ERRORS = {name.encode(): name for name in ("strict", "replace", "ignore")}
_OUTPUT_CODECS = {b"UTF-8": "utf-8", b"UTF-16-BE": "utf-16-be", b"UTF-32-BE": "utf-32-be"}
# For each input encoding: the bytes in a code unit, and the code points at which one more unit is needed.
_UNITS = {
    "utf-8": (1, [0x80, 0x800, 0x10000]),
    **dict.fromkeys(("utf-16-be", "utf-16-le"), (2, [0x10000])),
    **dict.fromkeys(("utf-32-be", "utf-32-le"), (4, [])),
    **dict.fromkeys(("ascii", "iso8859-1"), (1, [])),
}
_SURROGATES = range(0xD800, 0xE000)
_MARK_MALFORMED = "savedmodel.mark_malformed"


def _mark_malformed(error: Value) -> tuple[str, int]:
    """Decodes a run of malformed bytes as a surrogate, which no valid text has, and which counts them."""
    return chr(_SURROGATES.start + error.end - error.start), error.end


codecs.register_error(_MARK_MALFORMED, _mark_malformed)


def _is_surrogate(points: Value) -> Value:
    return (points >= _SURROGATES.start) & (points < _SURROGATES.stop)


def _input_codec(encoding: bytes) -> str:
    name = encoding.decode("ascii", "replace").lower().replace("-", "").replace("_", "")
    known = {each.replace("-", ""): each for each in _UNITS} | {"latin1": "iso8859-1", "usascii": "ascii"}
    if name not in known:
        raise UnsupportedError(f"the encoding {encoding!r} is not one of {', '.join(_UNITS)}.")
    return known[name]


def _decoder(encoding: bytes, errors: bytes, replacement: int, replace_controls: bool) -> Kernel:
    """A function from strings to their row splits, their code points and each one's offset in its string."""
    codec, policy = _input_codec(encoding), choose("errors", errors, _ERRORS)
    unit, thresholds = _UNITS[codec]

    def decode(x: Value) -> Value:
        texts = [data.decode(codec, _MARK_MALFORMED) for data in x.ravel().tolist()]
        points = np.frombuffer("".join(texts).encode("utf-32-le", "surrogatepass"), INT32)
        splits, bad = splits_of(list(map(len, texts))), _is_surrogate(points)
        widths = unit * (1 + np.searchsorted(thresholds, points, "right"))
        starts = splits_of(np.where(bad, points - _SURROGATES.start, widths))
        offsets = starts[:-1] - np.repeat(starts[splits[:-1]], np.diff(splits))
        if policy == "strict" and bad.any():
            raise ValueError(f"a string is not valid {encoding.decode()} at byte {offsets[bad][0]}")
        if replace_controls:
            bad |= points < 0x20
        if policy == "ignore":
            return splits_of(~bad)[splits], points[~bad], offsets[~bad]
        return splits, np.where(bad, np.int32(replacement), points), offsets

    return decode


@functools.cache
def _ascii_in(codec: str) -> Value:
    return np.array([chr(point).encode(codec) for point in range(128)], OBJECT)


def _encoded(points: Value, splits: Value, codec: str) -> Value:
    text = points.astype("<u4").tobytes().decode("utf-32-le")
    if len(splits) == len(text) + 1 and (splits[1:] > splits[:-1]).all():  # a split into characters
        characters, is_wide = _ascii_in(codec).take(points, mode="clip"), points > 127
        characters[is_wide] = np.array(
            [chr(point).encode(codec) for point in points[is_wide].tolist()], OBJECT
        )
        return characters
    rows = itertools.pairwise(splits.tolist())
    return np.array([text[start:stop].encode(codec) for start, stop in rows], OBJECT)


def _decode(outputs: str) -> Op:
    def bind(
        *,
        input_encoding: bytes,
        errors: bytes = b"replace",
        replacement_char: int = 0xFFFD,
        replace_control_characters: bool = False,
        Tsplits: DType = INT64,
    ) -> Kernel:
        decode = _decoder(input_encoding, errors, replacement_char, replace_control_characters)
        count = len(outputs.split())

        def run(x: Value) -> Value:
            splits, points, offsets = decode(x)
            return (splits.astype(Tsplits, copy=False), points, offsets)[:count]

        return run

    return row(bind, outputs, "")


def _encode(*, output_encoding: bytes, errors: bytes = b"replace", replacement_char: int = 0xFFFD) -> Kernel:
    codec, policy = (
        choose("output_encoding", output_encoding, _OUTPUT_CODECS),
        choose("errors", errors, _ERRORS),
    )

    def run(points: Value, splits: Value) -> Value:
        lengths_of(splits, len(points))
        bad = (points < 0) | (points > 0x10FFFF) | _is_surrogate(points)
        if policy == "strict" and bad.any():
            raise ValueError(f"{points[bad][0]} is not a Unicode code point")
        if policy == "ignore":
            return _encoded(points[~bad], splits_of(~bad)[splits], codec)
        return _encoded(np.where(bad, replacement_char, points), splits, codec)

    return run


def _transcode(
    *,
    input_encoding: bytes,
    output_encoding: bytes,
    errors: bytes = b"replace",
    replacement_char: int = 0xFFFD,
    replace_control_characters: bool = False,
) -> Kernel:
    decode = _decoder(input_encoding, errors, replacement_char, replace_control_characters)
    plain = _decoder(input_encoding, errors, replacement_char, replace_controls=False)
    codec = choose("output_encoding", output_encoding, _OUTPUT_CODECS)

    def run(x: Value) -> Value:
        splits, points, _ = decode(x)
        if replace_control_characters and errors == b"strict" and (plain(x)[1] < 0x20).any():
            raise ValueError("a string has a control character")  # which UnicodeDecode would replace
        return _encoded(points, splits, codec).reshape(x.shape)

    return run


OPS = {
    "UnicodeDecode": _decode("row_splits char_values"),
    "UnicodeDecodeWithOffsets": _decode("row_splits char_values char_to_byte_starts"),
    "UnicodeEncode": row(_encode, ignores="Tsplits"),
    "UnicodeTranscode": row(_transcode, ignores=""),
}
