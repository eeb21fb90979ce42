"""What a save records of a PyTorch optimizer, and loading its state with no cast.

A state dict only numbers the parameters. So the record has the optimizer's class, and for each parameter its
dtype, its shape, and which of the step's tensors it is. Beside DTensors it also has the state's layouts.
"""

import contextlib
import sys
from collections import deque
from collections.abc import Hashable, Mapping
from typing import Any

from formats import dlpack
from formats.dtypes import Shape
from restore.frameworks import is_dtensor
from savedmodel.training import zero
from savedmodel.training.trees import StateNode


def unwrapped(value: Any) -> Any:
    """The optimizer, inside any wrappers such as Accelerate's. None if `value` is no optimizer."""
    if "torch" not in sys.modules or not isinstance(value, sys.modules["torch"].optim.Optimizer):
        return None
    if "_optimizer_load_state_dict_pre_hooks" in vars(value):  # a wrapper skips the constructor
        return value
    return next(filter(None, map(unwrapped, vars(value).values())), None)


def class_name(optimizer: Any) -> str:
    """A subclass of one of PyTorch's optimizers counts as that one."""
    kinds = type(zero.local_optimizer(optimizer) or optimizer).__mro__
    own = [kind for kind in kinds if is_pytorchs(kind) and kind is not sys.modules["torch"].optim.Optimizer]
    return str((own or kinds)[0].__name__)


def is_pytorchs(kind: type) -> bool:
    return kind.__module__.startswith("torch.optim")


def identity_of(tensor: Any) -> Hashable:
    from savedmodel.torch.sharing import tie_identity

    return tie_identity(tensor)


def shape_of(parameter: Any) -> Shape | None:
    """None for a lazy layer's, before its first call."""
    return None if sys.modules["torch"].nn.parameter.is_lazy(parameter) else tuple(parameter.shape)


def record(owner: Any, nodes: Mapping[Hashable, int]) -> dict[str, Any]:
    """What a save notes of a stateful object. `nodes` has the step's tensors, by memory identity."""
    if not (optimizer := unwrapped(owner)):
        return {}
    parameters = [
        (nodes.get(identity_of(each)), str(each.dtype).removeprefix("torch."), shape_of(each))
        for group in optimizer.param_groups
        for each in group["params"]
    ]
    noted: dict[str, Any] = {"optimizer": class_name(optimizer), "parameters": parameters}
    if zero.local_optimizer(optimizer):
        noted["is_divided"] = (
            True  # its entries belong to their parameters, and not to the ranks that had them
        )
    return noted | {"layouts": layouts} if (layouts := _layouts(optimizer)) else noted


def _layouts(optimizer: Any) -> dict[str, str]:
    """By key, the state of DTensors that is "plain", or is "cut" in a shape other than its parameter's."""
    layouts = {}
    for parameter, state in getattr(optimizer, "state", {}).items():
        for key, value in state.items() if is_dtensor(parameter) and isinstance(state, dict) else ():
            if not is_dtensor(value):
                layouts[str(key)] = "plain"
            elif value.shape != parameter.shape and not all(x.is_replicate() for x in value.placements):
                layouts[str(key)] = "cut"
    return layouts


def with_keys(noted: Mapping[str, Any], keys: Mapping[int, str]) -> Mapping[str, Any]:
    """A `record`, with stored keys in place of nodes."""
    if not noted:
        return {}
    parameters = [
        (keys.get(node), dtype, None if shape is None else tuple(shape))
        for node, dtype, shape in noted["parameters"]
    ]
    return {**noted, "parameters": parameters}


def has_usual_layout(state: StateNode) -> bool:
    state_form, groups_form = (
        getattr(state.children.get(key), "form", "") for key in ("state", "param_groups")
    )
    return (state_form, groups_form) == ("dict", "list")


def has_own_loading_code(optimizer: Any) -> bool:
    standard = sys.modules["torch"].optim.Optimizer
    if type(optimizer).load_state_dict is not standard.load_state_dict or not is_pytorchs(type(optimizer)):
        return True
    return bool(
        optimizer._optimizer_load_state_dict_pre_hooks or optimizer._optimizer_load_state_dict_post_hooks
    )


def load_exactly(owner: Any, state: Mapping[str, Any]) -> None:
    """`load_state_dict`, which by itself rounds each tensor to its parameter's dtype, and garbles text."""
    optimizer, given = unwrapped(owner), dict[str, Any]()

    def put_back(_: Any) -> None:
        numbers = (number for group in given["param_groups"] for number in group["params"])
        held = (each for group in optimizer.param_groups for each in group["params"])
        for number, parameter in zip(numbers, held, strict=True):
            if number in given["state"]:
                optimizer.state[parameter] = _uncast(optimizer.state[parameter], given["state"][number])

    if local := zero.local_optimizer(optimizer):
        local.state.clear()  # which its loading only adds to
    with contextlib.ExitStack() as hooks:
        # The first runs after the optimizer's own hooks, and the second before them.
        hooks.enter_context(optimizer.register_load_state_dict_pre_hook(lambda _, final: given.update(final)))
        hooks.enter_context(optimizer.register_load_state_dict_post_hook(put_back, prepend=True))
        owner.load_state_dict(state)


def _uncast(loaded: Any, saved: Any) -> Any:
    """`saved`, on the devices that the optimizer has chosen for `loaded`."""
    if dlpack.is_torch(loaded):
        return saved.to(loaded.device) if dlpack.is_torch(saved) and saved.dtype != loaded.dtype else loaded
    if isinstance(loaded, dict) and isinstance(saved, dict):
        for key in loaded.keys() & saved.keys():
            loaded[key] = _uncast(loaded[key], saved[key])
        return loaded
    if type(saved) in (list, tuple) and type(loaded) is type(saved):
        return type(saved)(map(_uncast, loaded, saved))
    if isinstance(saved, deque):
        return deque(map(_uncast, loaded, saved), saved.maxlen)
    return saved if isinstance(saved, str) else loaded
