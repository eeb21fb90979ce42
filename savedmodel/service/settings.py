"""What an operator can choose, and the service's fixed limits. `config` reads some of it from files."""

import enum
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

MAX_REQUEST_BYTES = 64 << 20
MAX_VERSION = 2**63 - 1
DEFAULT_HOST = "127.0.0.1"
DEFAULT_PORT = 8501
DEFAULT_TIMEOUT = 30.0
DEFAULT_MAX_REQUESTS = 256
DEFAULT_LOAD_RATE = 256 << 20
DEFAULT_BATCH_WAIT = 0.002


@dataclass(frozen=True)
class VersionPolicy:
    """Which versions of a model are to be live: the `count` highest good ones that it allows."""

    count: float = 1  # infinite for all
    only: frozenset[int] | None = None

    @classmethod
    def specific(cls, numbers: Collection[int]) -> "VersionPolicy":
        return cls(len(set(numbers)), frozenset(numbers))

    def allows(self, number: int) -> bool:
        return self.only is None or number in self.only


@dataclass(frozen=True)
class ModelConfig:
    directory: str  # which holds its versions
    policy: VersionPolicy = VersionPolicy()
    labels: Mapping[str, int] = field(default_factory=dict)


class Requirement(enum.StrEnum):
    """A check that `--require` adds to those that a version must pass."""

    CHECKSUMS = "checksums"
    FINITE = "finite"
    SAME_TENSORS = "same-tensors"
    SAME_SIGNATURES = "same-signatures"


@dataclass(frozen=True, kw_only=True)
class Retries:
    """When a load that failed is tried again, though its files have not changed."""

    count: float = math.inf
    seconds: float = 30.0
    any_failure: bool = False  # otherwise only a storage fault or a lack of memory


@dataclass(frozen=True, kw_only=True)
class Batching:
    size: int  # the most rows in a batch
    wait: float = DEFAULT_BATCH_WAIT
    allowed_sizes: tuple[int, ...] = ()
    max_queued: int | None = None  # in batches
    pads: bool = False  # inputs of different lengths share a batch


@dataclass(frozen=True, kw_only=True)
class TlsFiles:
    """The paths of PEM files."""

    key: str
    certificate: str
    client_authority: str | None = None


@dataclass(frozen=True, kw_only=True)
class Tls:
    """The keys and certificates are PEM."""

    key: bytes = field(repr=False)
    certificate: bytes
    client_authority: bytes | None = None  # if given, clients need a certificate that it signed


@dataclass(frozen=True, kw_only=True)
class Grpc:
    port: int | None = None
    socket: str | None = None
    read_tls: Callable[[], Tls] | None = None  # called at the start, and on each reload
    timeout: float = DEFAULT_TIMEOUT  # of a call, unless its client's deadline is sooner
    channel_arguments: Mapping[str, int | str] = field(default_factory=dict)
    closes_idle_channels: bool = True
    health_service: bool = True
    tensor_content: bool = False  # outputs are packed bytes, and not lists such as `float_val`


@dataclass(frozen=True, kw_only=True)
class Settings:
    # What is served: the directories of `root`, or else `models`.
    root: str | None = None
    pins: Mapping[str, int] = field(default_factory=dict)
    models: Mapping[str, ModelConfig] = field(default_factory=dict)
    config_file: str | None = None  # which `models` came from
    config_poll: float | None = None  # None is the default for its storage, and infinity is never
    poll: float | None = None  # likewise
    allow_unavailable_labels: bool = False  # a request that leaves a label waiting is no error

    # How a version is loaded.
    cache: str | None = None  # the directory of the host's cache
    tags: Collection[str] | None = None
    subtree: str | None = None  # of a version that has no graph
    dtype: str | None = None
    truncate: bool = False
    memory_limit: int | None = None
    load_rate: float | None = DEFAULT_LOAD_RATE
    retries: Retries = Retries()
    allow_nan: bool = False
    required: Collection[Requirement] = ()
    needs_signatures: bool = False  # a version must be a SavedModel that can answer a call
    warmup_iterations: int = 0  # how often each of TensorFlow Serving's warm-up records is run

    # Who is answered, and where. A port of None is closed, and 0 takes a free one.
    host: str = DEFAULT_HOST
    port: int | None = DEFAULT_PORT
    tls: TlsFiles | None = None  # for HTTP
    grpc: Grpc | None = None
    socket: str | None = None
    socket_group: str | None = None
    token: str | None = field(default=None, repr=False)
    allow_token_without_tls: bool = False
    allow_anonymous: bool = False
    shares_weights: bool = True  # over HTTP
    allowed_hosts: Collection[str] = ()
    cors: bool = False
    monitoring_path: str | None = None  # a second route to the metrics
    access_log: bool = False
    listen_when_ready: bool = False  # and end if a first load fails

    # How calls are run.
    timeout: float = DEFAULT_TIMEOUT  # infinity is none
    max_requests: int = DEFAULT_MAX_REQUESTS
    call_workers: int | None = None
    call_memory: int | None = None
    batching: Batching | None = None
    per_model_batching: bool = False
    check_method_names: bool = False
