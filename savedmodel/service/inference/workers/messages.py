"""What the front and a worker say to each other. Each request gets one reply, and then the next is sent."""

import enum
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from formats.dtypes import Array
from formats.errors import CheckpointError
from savedmodel.graph.resources import Resource
from savedmodel.service.inference.codec import Codec
from savedmodel.service.inference.image import SharedTensor
from savedmodel.service.settings import Batching


class Started(NamedTuple):
    """A worker's first message, which answers nothing."""

    pid: int


class Blueprint(NamedTuple):
    """A version, as a worker gets it."""

    path: str
    files: Mapping[str, bytes]
    tags: frozenset[str]
    tensors: Mapping[str, SharedTensor | Array]
    batching: Batching | None
    call_memory: int
    check_method_names: bool


class Attach(NamedTuple):
    """Map and compile a version. The parts are a pickled `Blueprint` and its buffers. Regions come too."""

    key: int


class Attached(NamedTuple):
    missing_ops: Mapping[str, tuple[str, ...]]
    error: CheckpointError | None = None


class Detach(NamedTuple):
    """Unmap versions. The reply is the same message."""

    keys: Sequence[int]


class Run(NamedTuple):
    """Answer calls to one version. The parts are a body for each codec, then a value for each of `state`."""

    key: int
    codecs: Sequence[Codec]
    deadline: float | None  # by `time.monotonic`, which is one clock for all processes
    state: Sequence[Resource]  # what other workers have written since this one last ran the version
    may_write: bool
    discard_writes: bool


class Deferral(enum.Enum):
    """Why a worker gave a call back unrun. Only a call's body shows these, and the front reads none."""

    CANNOT_BE_BATCHED = enum.auto()
    WRITES = enum.auto()


class Ran(NamedTuple):
    """The parts are an answer for each outcome, which is None for a success, then the `written` values."""

    outcomes: Sequence[Exception | Deferral | None]
    written: Sequence[Resource]
    batch_rows: Sequence[int]
    seconds: float
