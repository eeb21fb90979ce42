"""`tf.print`, and the text that it makes of a tensor."""

import itertools
import math
import re
import sys

import numpy as np

from formats.dtypes import OBJECT, is_floating
from formats.errors import printable
from savedmodel.ops.common import Value, choose
from savedmodel.ops.op import Kernel, row

_STREAMS = dict.fromkeys((b"stderr", b"stdout", b"log(info)", b"log(warning)", b"log(error)"))
_SPECIAL = re.compile(rb"""[\x00-\x1f\x7f"'\\]""")
_ESCAPES = {b"\n": rb"\n", b"\r": rb"\r", b"\t": rb"\t", b'"': rb"\"", b"'": rb"\'", b"\\": rb"\\"}


def summary(value: Value, most: int) -> str:
    """The first `most` elements, or all if that is negative, as text that is safe in a terminal."""
    items = np.ravel(value)[: most if most >= 0 and value.ndim else None].tolist()
    words = [item.decode(errors="replace") if isinstance(item, bytes) else str(item) for item in items]
    text = printable(" ".join(words + ["..."] * (len(items) < value.size)))
    return f"[{text}]" if value.ndim else text


def _element(x: Value) -> bytes:
    if x.dtype == OBJECT:
        return b'"%s"' % _SPECIAL.sub(lambda found: _ESCAPES.get(found[0], b"\\%03o" % found[0][0]), x.item())
    if not is_floating(x.dtype):
        return str(x).encode() if x.dtype.kind == "c" else b"%d" % int(x)
    number = float(x)
    if math.isnan(number):
        return b"-nan" if math.copysign(1, number) < 0 else b"nan"
    kind, short, exact = (np.float64, 15, 17) if x.itemsize == 8 else (np.float32, 6, 9)
    text = b"%.*g" % (short, number)
    return text if kind(float(text)) == number else b"%.*g" % (exact, number)


def _nested(x: Value, ends: int, depth: int = 1) -> bytes:
    """In brackets, with `ends` entries from either end of each axis."""
    if x.ndim == 0:
        return _element(x)
    first, last = range(min(ends, len(x))), range(max(ends, len(x) - ends), len(x))
    head, tail = ([_nested(x[at, ...], ends, depth + 1) for at in part] for part in (first, last))
    gap = b" " if x.ndim == 1 else b"\n" * (x.ndim - 1) + b" " * depth
    rest = [b"..."] * (len(x) > 2 * ends) + tail
    return b"[%s]" % gap.join([gap.join(head), *rest])


def _formatted(x: Value, summarize: int) -> bytes:
    ends = x.size if summarize < 0 else min(summarize, x.size)
    return _nested(x, ends) if x.ndim or ends else b"..."


def _string_format(*, template: bytes = b"%s", placeholder: bytes = b"%s", summarize: int = 3) -> Kernel:
    start, *rest = template.split(placeholder)

    def run(*inputs: Value) -> Value:
        if len(inputs) != len(rest):
            raise ValueError(f"the template has {len(rest)} placeholders for {len(inputs)} tensors")
        parts = (_formatted(x, summarize) + after for x, after in zip(inputs, rest, strict=True))
        return np.array(start + b"".join(parts), OBJECT)

    return run


def _show(text: str) -> None:
    """Always on standard error: standard output is for the program's own results."""
    print(re.sub(r"[^\n\t]+", lambda found: printable(found[0]), text), end="", file=sys.stderr)


def _print_v2(*, output_stream: bytes = b"stderr", end: bytes = b"\n") -> Kernel:
    choose("output_stream", output_stream, _STREAMS)  # a model may not write to a file

    def run(text: Value) -> tuple[()]:
        if text.ndim:
            raise ValueError(f"expected one string, found shape {text.shape}")
        _show((text.item() + end).decode(errors="replace"))
        return ()

    return run


def _print(*, message: bytes = b"", first_n: int = -1, summarize: int = 3) -> Kernel:
    calls, label = itertools.count(), message.decode(errors="replace")

    def run(x: Value, *data: Value) -> Value:
        if first_n < 0 or next(calls) < first_n:
            _show(label + " ".join(summary(each, summarize) for each in data) + "\n")
        return x

    return run


OPS = {
    "Print": row(_print, ignores="T U", foldable=False),
    "PrintV2": row(_print_v2, "", "", foldable=False),
    "StringFormat": row(_string_format),
}
