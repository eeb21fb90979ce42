"""What `framework=`, `device=` and CUDA targets ask of a restore."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

from formats.dtypes import Array
from restore.engine.destinations import Destination
from restore.frameworks import jax_arrays, pytorch
from restore.frameworks.staging import Staged
from restore.request.targets import is_on_device

Framework: TypeAlias = Literal["numpy", "torch", "jax"]
Convert: TypeAlias = Callable[[Array], Any]


class Placement(NamedTuple):
    convert: Convert | None
    destination: Destination | None  # None is the engine's own choice


def converter(framework: Framework | None, device: Any = None) -> Convert | None:
    """What makes the framework's tensors from writable arrays. It imports the framework, on this thread."""
    match framework:
        case "torch":
            found = pytorch.find_device("cpu" if device is None else device)
            return functools.partial(pytorch.to_torch, device=found)
        case "jax":
            return functools.partial(jax_arrays.to_jax, sharding=jax_arrays.find_sharding(device))
        case None | "numpy":
            if device is not None and str(device) != "cpu":
                raise ValueError(f"NumPy has no device {device!r}. Pass framework='torch' or 'jax' too.")
            return None
    raise ValueError(f"framework must be 'numpy', 'torch' or 'jax', not {framework!r}")


def place(framework: Framework | None, device: Any, into: Mapping[str, Any]) -> Placement:
    convert = converter(framework, device)
    if framework == "jax" and into:
        raise ValueError("into= cannot go with framework='jax': a JAX array must not share changing memory.")
    if framework != "torch" and not any(map(is_on_device, into.values())):
        return Placement(convert, None)
    devices = pytorch.TorchDevices()
    default = devices.staged(pytorch.find_device("cpu" if device is None else device))
    of_targets = {name: devices.staged(each.device) for name, each in into.items() if is_on_device(each)}
    if default is None and not of_targets:
        return Placement(convert, None)
    return Placement(convert, Staged(lambda name: of_targets.get(name, default)))
