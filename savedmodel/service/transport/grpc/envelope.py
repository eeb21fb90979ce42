"""Finds which model a call is for. Protobuf's own parser would hold up the front for the whole request."""

import bisect
import contextlib
import itertools

from formats.protos import wire
from formats.protos.schema import Message
from savedmodel.errors import InputError
from savedmodel.protocol.messages import InferenceTask, ModelSpec
from savedmodel.service.processes.channel import Part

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

    def read_at(start: int, length: int) -> bytes:
        end = start + length
        chunks = range(bisect.bisect_right(starts, start) - 1, bisect.bisect_left(starts, end))
        return b"".join(request[at][max(0, start - starts[at]) : end - starts[at]] for at in chunks)

    end = 0
    with contextlib.suppress(wire.MalformedError):
        fields = wire.fields(read_at, wire.Span(0, size))
        for number, value, field_end in itertools.islice(fields, _MOST_SKIPPED_FIELDS):
            if not isinstance(value, wire.Span):  # every field of these requests is delimited
                break
            if number == 1 and value.length <= _MOST_FIELD_BYTES:
                return read_at(*value)
            end = field_end
        if end == size:
            return b""
    raise InputError(
        "the request is not a valid message for this method, with its model_spec near the start."
    )
