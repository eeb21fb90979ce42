"""What the front and the gateway say to each other.

Over the gateway's own socket go `Listen`, `Listening`, a descriptor for each new line, a `Tls` on each
reload, and `Stop`. A line is a channel that carries one call at a time. It begins with a `GatewayCall`,
and then the front gives its orders. The gateway hangs up if the call's client has gone.
"""

import enum
from collections.abc import Mapping
from typing import NamedTuple

from formats.errors import CheckpointError
from savedmodel.service.settings import Settings, Tls


class GatewayAccess(enum.Enum):
    PROBE = enum.auto()  # tells only whether the server is up, and needs no token
    READ = enum.auto()
    CHANGE = enum.auto()  # changes what is served


class Listen(NamedTuple):
    settings: Settings
    port: int | None
    tls: Tls | None
    methods: Mapping[str, GatewayAccess]  # by path, such as /package.Service/Method
    stall_seconds: float
    most_connections: int
    most_calls: int
    most_request_bytes: int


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


class RequestProgress(NamedTuple):
    """Its part is the next piece of a request, which may be empty."""

    request_bytes: int  # once decompressed, as far as that is known
    is_whole: bool
    failure: BaseException | None = None  # why there is no request


class GatewayCall(NamedTuple):
    """Its part is that of its progress. The times are by `time.monotonic`."""

    path: str
    peer_host: str
    began: float
    deadline: float
    rejection: End | None  # the client may not make this call
    progress: RequestProgress


class Fetch(NamedTuple):
    """The reply is a `RequestProgress`."""


class WriteAnswer(NamedTuple):
    """The part is an answer. The reply comes once the client has taken it."""

    is_last: bool  # and so the call ends well


def tcp_address(host: str, port: int) -> str:
    """As gRPC spells it. An empty host stands for all."""
    return f"[{host or '::'}]:{port}" if ":" in host or not host else f"{host}:{port}"
