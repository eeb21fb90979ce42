"""Parses lines of comma-separated values, by TensorFlow's rules, which are stricter than Python's `csv`."""

import re
from collections.abc import Sequence

import numpy as np

from formats.dtypes import OBJECT
from formats.errors import UnsupportedError
from savedmodel.ops.common import Value
from savedmodel.ops.op import Kernel, row
from savedmodel.ops.text.strings import to_number


def _splitter(delimiter: bytes, quotes: bool) -> Kernel:
    if len(delimiter) != 1:
        raise UnsupportedError(f"the delimiter {delimiter!r} is not one byte.")
    end = re.escape(delimiter)
    value = rb'"(?:[^"]|"")*+"|[^"\r\n%s]*+' % end if quotes else rb"[^\r\n%s]*+" % end
    field = re.compile(rb"(%s)(%s|\Z)" % (value, end))

    def split(line: bytes) -> list[bytes]:
        fields: list[bytes] = []
        start, more = 0, bool(line)
        while more:
            if not (found := field.match(line, start)):
                raise ValueError(f"field {len(fields)} of {line[:100]!r} has a stray quote or line break")
            text = found[1]
            fields.append(text[1:-1].replace(b'""', b'"') if quotes and text.startswith(b'"') else text)
            start, more = found.end(), bool(found[2])
        return fields

    return split


def _decode_csv(
    *,
    field_delim: bytes = b",",
    use_quote_delim: bool = True,
    na_value: bytes = b"",
    select_cols: Sequence[int] = (),
) -> Kernel:
    split = _splitter(field_delim, use_quote_delim)

    def column(texts: Value, default: Value, number: int) -> Value:
        missing = np.array([text in (b"", na_value) for text in texts.tolist()], bool)
        result = np.empty(len(texts), default.dtype)
        result[~missing] = (
            texts[~missing] if default.dtype == OBJECT else to_number(out_type=default.dtype)(texts[~missing])
        )
        if missing.any():
            if not default.size:
                raise ValueError(f"record {missing.argmax()} lacks the required field {number}")
            result[missing] = default.reshape(())
        return result

    def run(records: Value, *defaults: Value) -> Value:
        table = np.empty((records.size, len(defaults)), OBJECT)
        for position, line in enumerate(records.ravel().tolist()):
            fields = split(line)
            fields = [fields[at] for at in select_cols if at < len(fields)] if select_cols else fields
            if len(fields) != len(defaults):
                raise ValueError(f"record {position} has {len(fields)} fields, but must have {len(defaults)}")
            table[position] = fields
        return [column(table[:, at], each, at).reshape(records.shape) for at, each in enumerate(defaults)]

    return run


OPS = {"DecodeCSV": row(_decode_csv, lambda given: {"output": len(given["OUT_TYPE"])}, "OUT_TYPE")}
