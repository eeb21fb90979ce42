"""From the bytes of a request to its JSON, within the limits."""

import json
import re
import zlib
from typing import Any

import numpy as np

from formats.errors import LimitError, size_text
from formats.interface import gunzip_at_most
from formats.limits import MAX_NESTING
from savedmodel.errors import InputError
from savedmodel.service.settings import MAX_REQUEST_BYTES

# The closing quote is optional, so that a string that never ends is still passed over only once.
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_STRING_OR_INF = re.compile(rf"{_STRING.pattern.decode()}|Inf\b", re.DOTALL)
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_DEPTH_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_SCAN_BYTES = 1 << 20


class TooLargeError(LimitError):
    """A request is over the limit on its size."""


def too_large(what: str = "the request", limit: int = MAX_REQUEST_BYTES) -> TooLargeError:
    return TooLargeError(f"{what} is larger than the limit of {size_text(limit)}.")


def gunzip(body: bytes) -> bytes:
    try:
        body = gunzip_at_most(body, MAX_REQUEST_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"the body is not valid gzip: {error}.") from None
    if len(body) > MAX_REQUEST_BYTES:
        raise too_large("the request, once decompressed,")
    return body


def parse(body: bytes) -> dict[str, Any]:
    _check_nesting(body)
    try:
        parsed = _load(body.decode("utf-8-sig"))
    except ValueError as error:
        raise InputError(f"the body is not valid JSON: {error}.") from None
    if not isinstance(parsed, dict):
        raise InputError("the body must be a JSON object.")
    return parsed


def _load(text: str) -> Any:
    """TensorFlow Serving also reads `Inf`, which Python's parser knows only as `Infinity`."""
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        if not text.startswith(("Inf", "-Inf"), error.pos):
            raise
    return json.loads(_STRING_OR_INF.sub(lambda found: "Infinity" if found[0] == "Inf" else found[0], text))


def _check_nesting(body: bytes) -> None:
    if body.count(b"[") + body.count(b"{") <= MAX_NESTING:
        return
    steps = np.frombuffer(_STRING.sub(b"", body).translate(_DEPTH_STEPS, _NOT_BRACKETS), np.int8)
    depth = 0
    for start in range(0, len(steps), _SCAN_BYTES):
        depths = depth + steps[start : start + _SCAN_BYTES].cumsum()
        if depths.max() > MAX_NESTING:
            raise InputError(f"the body is nested too deeply: the limit is {MAX_NESTING} levels.")
        depth = depths[-1]
