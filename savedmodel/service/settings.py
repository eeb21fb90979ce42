"""What an operator can choose, and the service's fixed limits."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from formats import storage

MAX_REQUEST_BYTES = 64 << 20
DEFAULT_HOST = "127.0.0.1"
DEFAULT_PORT = 8501
DEFAULT_TIMEOUT = 30.0
DEFAULT_MAX_REQUESTS = 256
DEFAULT_LOAD_RATE = 256 << 20
_LOCAL_POLL, _BUCKET_POLL = 1.0, 30.0


@dataclass(frozen=True, kw_only=True)
class Settings:
    root: str
    host: str = DEFAULT_HOST
    port: int = DEFAULT_PORT
    token: str | None = field(default=None, repr=False)
    allowed_hosts: Sequence[str] = ()
    socket: str | None = None
    socket_group: str | None = None
    poll: float | None = None
    pins: Mapping[str, int] = field(default_factory=dict)
    dtype: str | None = None
    truncate: bool = False
    memory_limit: int | None = None
    load_rate: float | None = DEFAULT_LOAD_RATE
    timeout: float = DEFAULT_TIMEOUT
    max_requests: int = DEFAULT_MAX_REQUESTS

    @property
    def poll_seconds(self) -> float:
        return self.poll or (_BUCKET_POLL if storage.is_url(self.root) else _LOCAL_POLL)
