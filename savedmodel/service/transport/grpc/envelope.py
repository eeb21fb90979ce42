"""Finds which model a call is for. Protobuf's own parser would hold up the front for the whole request."""

import bisect
import contextlib
import itertools
from collections.abc import Iterator

from formats.protos import wire
from formats.protos.schema import Message
from savedmodel.errors import InputError
from savedmodel.protocol.messages import InferenceTask, ModelSpec
from savedmodel.service.processes.channel import MessagePart

_MOST_FIELDS = 10_000
_MOST_SPEC_BYTES = 256 << 10


def model_spec_of(method: str, request: MessagePart) -> Message:
    """That of a MultiInference is its first task's. It is empty if the request has none."""
    values = _values_of_first_field(request)
    if method == "multi_inference":
        return InferenceTask.FromString(next(values, b"")).model_spec
    # A request that was joined from parts may have several, and protobuf merges those.
    spec = ModelSpec()
    for value in values:
        spec.MergeFromString(value)
    return spec


def _values_of_first_field(request: MessagePart) -> Iterator[bytes]:
    *starts, size = itertools.accumulate(map(len, request), initial=0)

    def read_at(start: int, length: int) -> bytes:
        end = start + length
        chunks = range(bisect.bisect_right(starts, start) - 1, bisect.bisect_left(starts, end))
        return b"".join(request[at][max(0, start - starts[at]) : end - starts[at]] for at in chunks)

    end = nbytes = 0
    with contextlib.suppress(wire.MalformedError):
        for number, value, field_end in itertools.islice(
            wire.fields(read_at, wire.Span(0, size)), _MOST_FIELDS
        ):
            if number == 1 and isinstance(value, wire.Span):
                if (nbytes := nbytes + value.length) > _MOST_SPEC_BYTES:
                    break
                yield read_at(*value)
            end = field_end
    if end != size:
        raise InputError(
            f"the request is not a valid message for this method, of at most {_MOST_FIELDS:,} fields "
            "and with a short model_spec."
        )
