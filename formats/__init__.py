"""Weight files to and from NumPy arrays, with no TensorFlow."""

import formats.forking  # noqa: F401 (first, since a fork may fall in the middle of any later import)
from formats.checkpoint import Checkpoint
from formats.errors import (
    CheckpointError,
    CheckpointExistsError,
    CheckpointNotFoundError,
    CorruptCheckpointError,
    LimitError,
    MismatchError,
    StorageError,
    TensorNotFoundError,
    UnsupportedError,
)
from formats.layout.index import BlockQuantization, Quantization, TensorInfo
from formats.opening import open
from formats.writing import write

__all__ = [
    "BlockQuantization",
    "Checkpoint",
    "CheckpointError",
    "CheckpointExistsError",
    "CheckpointNotFoundError",
    "CorruptCheckpointError",
    "LimitError",
    "MismatchError",
    "Quantization",
    "StorageError",
    "TensorInfo",
    "TensorNotFoundError",
    "UnsupportedError",
    "open",
    "write",
]
