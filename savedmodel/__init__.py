"""Load, run, declare and export TensorFlow SavedModels, with no TensorFlow.

Names are imported on first use, so that the command line starts fast.
"""

import importlib
from typing import TYPE_CHECKING, Any

import formats.forking
import formats.moved

if TYPE_CHECKING:
    from formats.errors import CheckpointError as CheckpointError
    from formats.errors import CheckpointExistsError as CheckpointExistsError
    from formats.errors import CheckpointNotFoundError as CheckpointNotFoundError
    from formats.errors import CorruptCheckpointError as CorruptCheckpointError
    from formats.errors import LimitError as LimitError
    from formats.errors import MismatchError as MismatchError
    from formats.errors import StorageError as StorageError
    from formats.errors import TensorNotFoundError as TensorNotFoundError
    from formats.errors import UnsupportedError as UnsupportedError
    from restore import CastError as CastError
    from restore import RestoreCancelledError as RestoreCancelledError
    from restore import VariableExistsError as VariableExistsError
    from restore import VariableNotFoundError as VariableNotFoundError
    from savedmodel.client.client import connect as connect
    from savedmodel.client.client import connect_async as connect_async
    from savedmodel.core.function import Function as Function
    from savedmodel.core.module import Module as Module
    from savedmodel.core.tracer import TracingError as TracingError
    from savedmodel.core.variable import Variable as Variable
    from savedmodel.errors import DeclarationError as DeclarationError
    from savedmodel.errors import ExecutionError as ExecutionError
    from savedmodel.errors import FunctionNotFoundError as FunctionNotFoundError
    from savedmodel.errors import InputError as InputError
    from savedmodel.errors import TagsNotFoundError as TagsNotFoundError
    from savedmodel.errors import UnsupportedOpError as UnsupportedOpError
    from savedmodel.exporting.freezing import freeze as freeze
    from savedmodel.exporting.saving import save as save
    from savedmodel.exporting.saving import save_async as save_async
    from savedmodel.loading.load import load as load
    from savedmodel.loading.load import load_async as load_async
    from savedmodel.protocol.errors import ModelNotFoundError as ModelNotFoundError
    from savedmodel.protocol.errors import ServiceError as ServiceError
    from savedmodel.tracing.control import cond as cond
    from savedmodel.tracing.control import constant as constant
    from savedmodel.tracing.control import while_loop as while_loop
    from savedmodel.tracing.export import export as export
    from savedmodel.training.manager import CheckpointManager as CheckpointManager
    from savedmodel.values.specs import TensorSpec as TensorSpec

_EXPORTS = {
    "formats.errors": (
        "CheckpointError CheckpointExistsError CheckpointNotFoundError CorruptCheckpointError LimitError "
        "MismatchError StorageError TensorNotFoundError UnsupportedError"
    ),
    "restore": "CastError RestoreCancelledError VariableExistsError VariableNotFoundError",
    "savedmodel.training.manager": "CheckpointManager",
    "savedmodel.client.client": "connect connect_async",
    "savedmodel.protocol.errors": "ModelNotFoundError ServiceError",
    "savedmodel.errors": (
        "DeclarationError ExecutionError FunctionNotFoundError InputError TagsNotFoundError "
        "UnsupportedOpError"
    ),
    "savedmodel.exporting.freezing": "freeze",
    "savedmodel.exporting.saving": "save save_async",
    "savedmodel.core.function": "Function",
    "savedmodel.loading.load": "load load_async",
    "savedmodel.core.module": "Module",
    "savedmodel.values.specs": "TensorSpec",
    "savedmodel.tracing.control": "cond constant while_loop",
    "savedmodel.core.tracer": "TracingError",
    "savedmodel.tracing.export": "export",
    "savedmodel.core.variable": "Variable",
}
_HOMES = {name: home for home, names in _EXPORTS.items() for name in names.split()}

__all__ = sorted(_HOMES)

for _moved in ("core.function", "core.module", "core.variable", "values.object_graph", "values.specs"):
    formats.moved.forward(f"savedmodel.{_moved.partition('.')[2]}", f"savedmodel.{_moved}")


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'savedmodel' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
