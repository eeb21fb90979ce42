"""`empty_parameters`."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils.weak import WeakIdKeyDictionary

_is_building = contextvars.ContextVar("is_building", default=False)


@contextlib.contextmanager
def empty_parameters() -> Iterator[None]:
    """Modules built in this block, on this thread, get parameters on the meta device, which take no memory.

    Buffers are built as usual, because no checkpoint holds those that are not persistent.
    """
    emptied = WeakIdKeyDictionary()  # so that a parameter which is registered twice stays tied

    def empty(module: torch.nn.Module, name: str, parameter: Any) -> Any:
        if not _is_building.get() or parameter.is_meta or torch.nn.parameter.is_lazy(parameter):
            return None
        if parameter not in emptied:
            meta = torch.empty_like(parameter, device="meta")
            emptied[parameter] = torch.Tensor._make_subclass(type(parameter), meta, parameter.requires_grad)
            vars(emptied[parameter]).update(vars(parameter))
        return emptied[parameter]

    token = _is_building.set(True)
    try:
        with register_module_parameter_registration_hook(empty):
            yield
    finally:
        _is_building.reset(token)
