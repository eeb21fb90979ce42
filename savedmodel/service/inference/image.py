"""What a worker process needs in order to run one version of a model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from formats.dtypes import Array, DType, Shape
from savedmodel.loading.parsed import ParsedModel
from savedmodel.service.settings import Batching


class SharedTensor(NamedTuple):
    """Where a tensor lies in shared memory."""

    region: int
    offset: int
    dtype: DType
    shape: Shape


@dataclass(eq=False, frozen=True, kw_only=True)
class ModelImage:
    model: str
    parsed: ParsedModel
    descriptors: Sequence[int]
    """Of its shared regions, by number. There may be up to 253, which is as many as one message carries."""

    tensors: Mapping[str, SharedTensor | Array]
    """An array is copied to each worker. That is for strings, and for systems with no memory to share."""

    batching: Batching | None = None
