"""`empty_parameters`."""

import contextlib
import contextvars
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils.weak import WeakIdKeyDictionary

_is_building = contextvars.ContextVar("is_building", default=False)
replaced = WeakIdKeyDictionary()
"""The parameters that a meta one has taken the place of. Any that a module still holds is never filled."""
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
            meta = torch.empty_like(parameter, device="meta")
            twin = torch.Tensor._make_subclass(type(parameter), meta, parameter.requires_grad)
            vars(twin).update(vars(parameter))
            emptied[parameter], replaced[parameter] = twin, True
        return twin

    token = _is_building.set(True)
    try:
        with register_module_parameter_registration_hook(empty), _SkipInitializers():
            yield
    finally:
        _is_building.reset(token)
