"""What the front and the gateway say to each other.

Over the gateway's own socket go `Listen`, `Listening`, a descriptor for each new line, and `Stop`. A line is
a channel that carries one call at a time. It begins with a `Call`, and then the front gives its orders. The
gateway hangs up if the call's client has gone.
"""

import enum
from collections.abc import Mapping
from typing import NamedTuple

from formats.errors import CheckpointError
from savedmodel.service.settings import Settings

MOST_UNASKED_BYTES = 256 << 10  # a larger request waits for `Fetch`, so that the front can refuse it


class Access(enum.Enum):
    PROBE = enum.auto()  # tells only whether the server is up, and needs no token
    READ = enum.auto()
    CHANGE = enum.auto()  # changes what is served


class Listen(NamedTuple):
    settings: Settings
    port: int | None
    methods: Mapping[str, Access]  # by path, such as /package.Service/Method
    stall_seconds: float
    most_connections: int
    most_calls: int


class Listening(NamedTuple):
    port: int | None
    error: CheckpointError | None = None


class Stop(NamedTuple):
    """Refuse new calls, give those that are running this long, and exit."""

    grace_seconds: float


class End(NamedTuple):
    """End the call with this status. There is no reply."""

    code: str
    details: str = ""


class Call(NamedTuple):
    """Its part is the request, if that is small. The times are by `time.monotonic`."""

    path: str
    peer_host: str
    began: float
    deadline: float
    request_bytes: int
    rejection: End | None  # the client may not make this call
    failure: BaseException | None  # why there is no request


class Fetch(NamedTuple):
    """The reply's part is the request."""


class Write(NamedTuple):
    """The part is an answer. The reply comes once the client has taken it."""

    is_last: bool  # and so the call ends well


def tcp_address(host: str, port: int) -> str:
    """As gRPC spells it. An empty host stands for all."""
    return f"[{host or '::'}]:{port}" if ":" in host or not host else f"{host}:{port}"
