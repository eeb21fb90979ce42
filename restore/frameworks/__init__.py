"""Results as PyTorch and JAX tensors. Each library is imported only when it is first asked for."""

from restore.frameworks.exiting import framework_call
from restore.frameworks.jax_arrays import JaxForm, JaxSpec, copy_from_jax, is_jax
from restore.frameworks.overwriting import overwrite
from restore.frameworks.placement import Framework, converter
from restore.frameworks.pytorch import TorchDevices, find_device, memory_identity, to_torch
from restore.frameworks.shards import is_dtensor, is_sharded, local_boxes, shards_of
from restore.frameworks.staging import Staged

__all__ = [
    "Framework",
    "JaxForm",
    "JaxSpec",
    "Staged",
    "TorchDevices",
    "converter",
    "copy_from_jax",
    "find_device",
    "framework_call",
    "is_dtensor",
    "is_jax",
    "is_sharded",
    "local_boxes",
    "memory_identity",
    "overwrite",
    "shards_of",
    "to_torch",
]
