"""Finds which model a call is for. Protobuf's own parser would hold up the front for the whole request."""

from formats.codecs.bundle.sorted_table import decode_varint
from formats.errors import CorruptCheckpointError
from formats.protos.schema import Message
from savedmodel.errors import InputError
from savedmodel.protocol.messages import InferenceTask, ModelSpec

_LENGTH_DELIMITED = 2  # the wire type of every field of these requests
_FIRST_FIELD = 1 << 3 | _LENGTH_DELIMITED
_MOST_SKIPPED_FIELDS = 10_000
_MOST_FIELD_BYTES = 256 << 10


def model_spec_of(method: str, request: bytes) -> Message:
    """That of a MultiInference is its first task's. It is empty if the request has none."""
    field = _first_field(request)
    return (
        InferenceTask.FromString(field).model_spec
        if method == "multi_inference"
        else ModelSpec.FromString(field)
    )


def _first_field(request: bytes) -> bytes:
    """The contents of field 1, which encoders write first unless a request was joined from parts."""
    position = 0
    for _ in range(_MOST_SKIPPED_FIELDS):
        if position == len(request):
            return b""
        try:
            tag, position = decode_varint(request, position)
            length, position = decode_varint(request, position)
        except CorruptCheckpointError:
            break
        if tag & 7 != _LENGTH_DELIMITED or position + length > len(request):
            break
        if tag == _FIRST_FIELD and length <= _MOST_FIELD_BYTES:
            return request[position : position + length]
        position += length
    raise InputError(
        "the request is not a valid message for this method, with its model_spec near the start."
    )
