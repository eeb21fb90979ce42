"""Restore tensors in parallel, with a future for each."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from formats.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    CorruptCheckpointError,
    LimitError,
    MismatchError,
    StorageError,
    TensorNotFoundError,
    UnsupportedError,
)
from restore.api import load, load_async, stream
from restore.engine.casts import cast
from restore.errors import CastError, RestoreCancelledError, VariableExistsError, VariableNotFoundError
from restore.op import restore_variables, start_restore
from restore.runtime.future import TensorFuture
from restore.runtime.tensors import Tensors
from restore.variables.handles import VarHandle
from restore.variables.registry import Registry

if TYPE_CHECKING:
    from restore import cluster as cluster
    from restore import testing as testing

__all__ = [
    "CastError",
    "CheckpointError",
    "CheckpointNotFoundError",
    "CorruptCheckpointError",
    "LimitError",
    "MismatchError",
    "Registry",
    "RestoreCancelledError",
    "StorageError",
    "TensorFuture",
    "TensorNotFoundError",
    "Tensors",
    "UnsupportedError",
    "VarHandle",
    "VariableExistsError",
    "VariableNotFoundError",
    "cast",
    "load",
    "load_async",
    "restore_variables",
    "start_restore",
    "stream",
]


def __getattr__(name: str) -> ModuleType:
    if name in ("cluster", "testing"):
        return importlib.import_module(f"restore.{name}")
    raise AttributeError(f"module 'restore' has no attribute {name!r}")
