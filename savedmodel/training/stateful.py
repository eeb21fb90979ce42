"""Objects that give their state as plain data and take it back: models, optimizers, random generators."""

import copy
import random
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from formats import dlpack
from formats.limits import MAX_NESTING
from savedmodel.training.containers import as_container


class State(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], object]


def state_of(value: Any) -> State | None:
    """None for a value that is no such object."""
    if type(value) in (np.ndarray, dict, list, tuple, int, float, str):  # the usual case
        return None
    if callable(getattr(value, "state_dict", None)) and callable(getattr(value, "load_state_dict", None)):
        if _is_module(value) and any("_orig_mod" in each._modules for each in value.modules()):
            return _compiled_state(value)
        return State(value.state_dict, value.load_state_dict)
    if isinstance(value, random.Random):
        return State(value.getstate, value.setstate)
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        return State(lambda: bits.state, lambda state: setattr(bits, "state", state))
    if isinstance(value, np.random.RandomState):
        return State(lambda: value.get_state(legacy=False), value.set_state)
    if "torch" in sys.modules and isinstance(value, sys.modules["torch"].Generator):
        return State(value.get_state, value.set_state)
    return None


def _is_module(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].nn.Module)


def _compiled_state(module: Any) -> State:
    """Under the names that it has when nothing is compiled."""
    from savedmodel.torch.matching import uncompiled_name

    module = getattr(module, "_orig_mod", module)

    def renamed(state: Any, rename: Callable[[str], str]) -> Any:
        return in_types_of(state, {rename(name): each for name, each in state.items()})

    def load(state: Any) -> None:
        own_names = {uncompiled_name(name): name for name in module.state_dict()}
        module.load_state_dict(renamed(state, own_names.__getitem__))

    return State(lambda: renamed(module.state_dict(), uncompiled_name), load)


def is_live(value: Any) -> bool:
    """Whether a restore changes it in place."""
    return state_of(value) is not None or dlpack.is_torch(value)


def leaves(value: Any, depth: int = 0) -> Iterator[Any]:
    """Those of a pytree, where a stateful object is one."""
    if container := None if state_of(value) or depth > MAX_NESTING else as_container(value):
        for child in container.children.values():
            yield from leaves(child, depth + 1)
    else:
        yield value


def module_tensors(value: Any) -> Mapping[str, Any] | None:
    """The state dict of a PyTorch module, with the parameters themselves. None for any other object."""
    if not _is_module(value):
        return None
    from savedmodel.torch.matching import uncompiled_name

    return {uncompiled_name(name): each for name, each in value.state_dict(keep_vars=True).items()}


def in_types_of(current: Any, state: Any) -> Any:
    """`state`, with each dict as the kind that `current` has there, such as a scheduler's `Counter`."""
    if isinstance(current, list) and isinstance(state, list) and len(current) == len(state):
        return list(map(in_types_of, current, state))
    if not (isinstance(current, dict) and isinstance(state, dict)):
        return state
    result = copy.copy(current)  # with its attributes, where a module keeps its layers' versions
    result.clear()
    for key, item in state.items():
        result[key] = in_types_of(current.get(key), item)
    return result
