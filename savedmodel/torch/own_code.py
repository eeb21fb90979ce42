"""A module's own loading code: its overrides of the state dict's methods, and its hooks on them.

Such code may rename, reshape, consume or derive anything below its module. So it is run as PyTorch runs it,
through `load_state_dict`, and what it did is judged afterwards.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from formats.errors import CheckpointError, MismatchError
from savedmodel.torch.dtensors import is_fsdp_hook
from savedmodel.torch.names import level_of

_METHODS = ("_load_from_state_dict", "_save_to_state_dict", "state_dict", "set_extra_state")
_HOOKS = (
    "_load_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
    "_state_dict_pre_hooks",
    "_state_dict_hooks",
)
_GENERIC = ("torch.jit.", "torch._dynamo.")
# Their code only translates names: old ones, or a wrapper's.
_TRANSLATING = (
    "torch.nn.modules.batchnorm",
    "torch.nn.modules.instancenorm",
    "torch.nn.utils.parametrizations",
    "torch.nn.utils.spectral_norm",
    "torch.distributed.algorithms._checkpoint.checkpoint_wrapper",
    "transformers.models.",
)


def root_of(model: torch.nn.Module) -> torch.nn.Module:
    """The module whose `load_state_dict` is to run: the one inside those wrappers that have no code."""
    while (level := level_of(model)) and only_translates(code_of(model, is_root=True)):
        model = model._modules[level]
    return model


def overrides_load(model: torch.nn.Module) -> bool:
    return getattr(model.load_state_dict, "__func__", None) is not torch.nn.Module.load_state_dict


def code_of(module: torch.nn.Module, *, is_root: bool) -> list[Any]:
    """Its loading code. PyTorch calls `load_state_dict` only on the root."""
    names, attributes = (*_METHODS, "load_state_dict") if is_root else _METHODS, vars(module)
    code = [attributes[name] for name in names if name in attributes]
    code += [getattr(hook, "hook", hook) for name in _HOOKS for hook in attributes[name].values()]
    for name in names:
        method = getattr(type(module), name)
        if method is not getattr(torch.nn.Module, name) and not _package_of(method).startswith(_GENERIC):
            code.append(method)
    return [each for each in code if not is_fsdp_hook(each)]


def _package_of(code: Any) -> str:
    return getattr(code, "__module__", None) or ""


def only_translates(code: Iterable[Any]) -> bool:
    """Whether it has nothing to do when the checkpoint has no other names than the module's."""
    return all(_package_of(each).startswith(_TRANSLATING) for each in code)


class Outcome(NamedTuple):
    """What became of a state dict. The names are PyTorch's full ones, with the levels of wrappers."""

    given: dict[str, tuple[torch.Tensor, torch.Tensor]]
    """The parameters and buffers that PyTorch filled, each with the values that were left for it."""
    missing: list[str]
    unexpected: list[str]


def run(
    model: torch.nn.Module,
    state: Mapping[str, Any],
    watched: Iterable[torch.nn.Module],
    receive: Callable[[str, torch.Tensor, torch.Tensor], torch.Tensor],
    *,
    strict: bool,
) -> Outcome:
    """Call `load_state_dict`. `strict` is only for an override of that.

    Just before PyTorch fills a tensor of a `watched` module, `receive` gets its name, the tensor and its
    values, and returns the values to use.
    """
    outcome = Outcome({}, [], [])

    def before_filling(module: torch.nn.Module, left: dict[str, Any], prefix: str, *_: Any) -> None:
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            values = left.get(key := prefix + name)
            is_saved = tensor is not None and name not in module._non_persistent_buffers_set
            if is_saved and isinstance(values, torch.Tensor) and values is not tensor:
                outcome.given[key] = tensor, values
                left[key] = receive(key, tensor, values)

    def after_all(_: torch.nn.Module, keys: Any) -> None:
        outcome.missing[:], outcome.unexpected[:] = keys

    with contextlib.ExitStack() as hooks, _as_refusal():
        for module in watched:
            hooks.enter_context(torch.nn.Module.register_load_state_dict_pre_hook(module, before_filling))
        hooks.enter_context(torch.nn.Module.register_load_state_dict_post_hook(model, after_all))
        accepting(model.load_state_dict, strict=strict and overrides_load(model))(state)
    return outcome


def accepting(method: Callable[..., Any], **keywords: Any) -> Callable[..., Any]:
    """The method with these keywords, unless it is an override that does not take them."""
    try:
        inspect.signature(method).bind_partial(**keywords)
    except TypeError:
        return method
    return functools.partial(method, **keywords)


@contextlib.contextmanager
def _as_refusal() -> Iterator[None]:
    try:
        yield
    except CheckpointError:
        raise
    except Exception as error:
        reason = " ".join(str(error).split())
        raise MismatchError(
            f"the model's own loading code failed: {type(error).__name__}: {reason}"
        ) from error
