"""Ops that split strings into tokens, and join tokens into n-grams."""

import functools
import itertools
import operator
import re

import numpy as np

from formats.dtypes import OBJECT
from formats.errors import UnsupportedError
from savedmodel.ops.common import Value
from savedmodel.ops.op import Kernel, row
from savedmodel.ops.rows import from_rows, lengths_of, splits_of

_WIDEST = 4096  # tokens in an n-gram


def _characters(text: bytes) -> list[bytes]:
    return [text[index : index + 1] for index in range(len(text))]


def _split_each(texts: Value, split: Kernel) -> Value:
    if texts.ndim != 1:
        raise ValueError(f"expected a vector of strings, found shape {texts.shape}")
    return from_rows(list(map(split, texts.tolist())), OBJECT)


def _split(*, skip_empty: bool = True) -> Kernel:
    def run(texts: Value, delimiters: Value) -> Value:
        if not delimiters.item():
            return _split_each(texts, _characters)
        split = re.compile(b"[%s]" % re.escape(delimiters.item())).split
        return _split_each(
            texts, lambda text: [part for part in split(text) if part or (text and not skip_empty)]
        )

    return run


def _split_v2(*, maxsplit: int = -1) -> Kernel:
    def split(text: bytes, separator: bytes) -> list[bytes]:
        parts = text.split(separator or None, maxsplit) if maxsplit else [text]
        # After its last split on white space, TensorFlow keeps the remainder even if it is empty.
        return [*parts, b""] if not separator and len(parts) == maxsplit else parts

    def run(texts: Value, separator: Value) -> Value:
        if maxsplit < 0:
            return _split_each(texts, operator.methodcaller("split", separator.item() or None))
        return _split_each(texts, functools.partial(split, separator=separator.item()))

    return run


def _ngrams(
    *,
    separator: bytes,
    ngram_widths: tuple[int, ...],
    left_pad: bytes,
    right_pad: bytes,
    pad_width: int,
    preserve_short_sequences: bool,
) -> Kernel:
    if not all(0 < width <= _WIDEST for width in ngram_widths):
        raise UnsupportedError(f"n-grams must be from 1 to {_WIDEST} wide, not {ngram_widths}.")

    def grams(tokens: list[bytes], width: int) -> list[bytes]:
        padding = width - 1 if pad_width < 0 else min(pad_width, width - 1)
        padded = [left_pad] * padding + tokens + [right_pad] * padding
        count = len(padded) - width + 1
        if width == 1 or count < 1:
            return padded if width == 1 else []
        return list(map(separator.join, zip(*[padded[at : at + count] for at in range(width)], strict=True)))

    def all_grams(tokens: list[bytes]) -> list[bytes]:
        found: list[bytes] = []
        for width in ngram_widths:
            found += grams(tokens, width)
        if tokens and not found and preserve_short_sequences:
            return grams(tokens, len(tokens) + 2 * min(max(pad_width, 0), _WIDEST))
        return found

    def run(data: Value, splits: Value) -> Value:
        if data.ndim != 1:
            raise ValueError(f"expected a vector of tokens, found shape {data.shape}")
        lengths_of(splits, len(data))
        if not len(data):  # TensorFlow pads an empty row only if another has tokens
            return data, splits
        rows = [all_grams(data[start:stop].tolist()) for start, stop in itertools.pairwise(splits.tolist())]
        found = np.fromiter(itertools.chain.from_iterable(rows), OBJECT)
        return found, splits_of(list(map(len, rows)), splits.dtype)

    return run


OPS = {
    "StringNGrams": row(_ngrams, "ngrams ngrams_splits", "Tsplits"),
    "StringSplit": row(_split, "indices values shape", ""),
    "StringSplitV2": row(_split_v2, "indices values shape", ""),
}
