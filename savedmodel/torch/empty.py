"""`empty_parameters`."""

import contextlib
import contextvars
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils.weak import WeakIdKeyDictionary

from formats.devices.pytorch import is_dense

_META = torch.device("meta")
_is_building = contextvars.ContextVar("is_building", default=False)
_meta_storages = weakref.WeakKeyDictionary[Any, Any]()
"""By the storage that a parameter was made in, the one that took its place. So what was shared still is."""
_INITIALIZERS = frozenset(
    "normal_ uniform_ trunc_normal_ kaiming_uniform_ constant_ fill_ zero_ erfinv_ clamp_ mul_ add_".split()  # noqa: SIM905
)


class _SkipInitializers(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """On a meta tensor they change nothing, yet they would take most of the time of building a model."""

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if getattr(function, "__name__", None) in _INITIALIZERS:
            tensor = args[0] if args else kwargs.get("tensor")
            if isinstance(tensor, torch.Tensor) and tensor.is_meta:
                return tensor
        return function(*args, **kwargs)


def _on_meta(tensor: torch.Tensor) -> torch.Tensor:
    if not is_dense(tensor):
        return torch.empty_like(tensor, device="meta")
    storage = tensor.untyped_storage()
    if (meta := _meta_storages.get(storage)) is None:
        meta = _meta_storages[storage] = torch.UntypedStorage(storage.nbytes(), device=_META)
    view = torch.empty(0, dtype=tensor.dtype, device=_META)
    return view.set_(meta, tensor.storage_offset(), tensor.shape, tensor.stride())


def as_emptied(tensor: torch.Tensor) -> torch.Tensor | None:
    """Its place on the meta device, if `empty_parameters` has replaced a parameter in the same storage."""
    return _on_meta(tensor) if tensor.untyped_storage() in _meta_storages else None


@contextlib.contextmanager
def empty_parameters() -> Iterator[None]:
    """Modules built in this block, on this thread, get parameters on the meta device, which take no memory.

    Buffers are built as usual, because no checkpoint holds those that are not persistent.
    """
    emptied = WeakIdKeyDictionary()  # so that a parameter which is registered twice stays tied

    def empty(module: torch.nn.Module, name: str, parameter: Any) -> Any:
        if not _is_building.get() or torch.nn.parameter.is_lazy(parameter):
            return None
        with torch._C.DisableTorchFunction():  # or each step below would pass through `_SkipInitializers`
            return parameter if parameter.is_meta else empty_twin(parameter)

    def empty_twin(parameter: Any) -> Any:
        if (twin := emptied.get(parameter)) is None:
            twin = torch.Tensor._make_subclass(type(parameter), _on_meta(parameter), parameter.requires_grad)
            vars(twin).update(vars(parameter))
            emptied[parameter] = twin
        return twin

    token = _is_building.set(True)
    try:
        with register_module_parameter_registration_hook(empty), _SkipInitializers():
            yield
    finally:
        _is_building.reset(token)
