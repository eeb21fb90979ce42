"""Finds which model a call is for. Protobuf's own parser would hold up the front for the whole request."""

import bisect
import itertools

from formats.codecs.bundle.sorted_table import decode_varint
from formats.errors import CorruptCheckpointError
from formats.protos.schema import Message
from savedmodel.errors import InputError
from savedmodel.protocol.messages import InferenceTask, ModelSpec
from savedmodel.service.processes.channel import Part

_LENGTH_DELIMITED = 2  # the wire type of every field of these requests
_FIRST_FIELD = 1 << 3 | _LENGTH_DELIMITED
_MOST_HEAD_BYTES = 20  # a field's tag and its length
_MOST_SKIPPED_FIELDS = 10_000
_MOST_FIELD_BYTES = 256 << 10


def model_spec_of(method: str, request: Part) -> Message:
    """That of a MultiInference is its first task's. It is empty if the request has none."""
    field = _first_field(request)
    return (
        InferenceTask.FromString(field).model_spec
        if method == "multi_inference"
        else ModelSpec.FromString(field)
    )


def _first_field(request: Part) -> bytes:
    """The contents of field 1, which encoders write first unless a request was joined from parts."""
    *starts, size = itertools.accumulate(map(len, request), initial=0)

    def between(start: int, end: int) -> bytes:
        chunks = range(bisect.bisect_right(starts, start) - 1, bisect.bisect_left(starts, end))
        return b"".join(request[at][max(0, start - starts[at]) : end - starts[at]] for at in chunks)

    position = 0
    for _ in range(_MOST_SKIPPED_FIELDS):
        if position == size:
            return b""
        head = between(position, position + _MOST_HEAD_BYTES)
        try:
            tag, used = decode_varint(head, 0)
            length, used = decode_varint(head, used)
        except CorruptCheckpointError:
            break
        position += used
        if tag & 7 != _LENGTH_DELIMITED or position + length > size:
            break
        if tag == _FIRST_FIELD and length <= _MOST_FIELD_BYTES:
            return between(position, position + length)
        position += length
    raise InputError(
        "the request is not a valid message for this method, with its model_spec near the start."
    )
