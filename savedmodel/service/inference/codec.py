"""The seam between a protocol and the workers. REST and gRPC each bring their own codecs."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeAlias

from savedmodel.service.inference.signatures import Invocation, Outputs, Signatures


class Decoded(NamedTuple):
    invocations: Sequence[Invocation]
    encode: Callable[[Sequence[Outputs]], Iterable[bytes]]
    """Makes the answer, in pieces, from the outputs of each invocation."""


Codec: TypeAlias = Callable[[bytes, Signatures], Decoded]
"""Reads the body of one kind of request. It runs in a worker, so it must be picklable."""
