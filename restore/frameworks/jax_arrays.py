"""JAX's arrays.

On the CPU, JAX uses aligned host memory as it is, so the bytes that a worker writes are the shard's own.
"""

import functools
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from formats.dtypes import OBJECT, Array, DType, Shape, as_dtype
from formats.errors import MismatchError, UnsupportedError
from formats.extras import require
from formats.layout import boxes
from formats.layout.boxes import Box
from restore.frameworks.exiting import framework_call

Blocks = Mapping[Box, Array]
"""The parts of a tensor that this process's devices hold."""


@functools.cache
def _jax() -> Any:
    return require("jax", "jax", "framework='jax'")


def find_sharding(device: Any) -> Any:
    """The sharding for a device, a sharding, or a name such as "cuda:1". None is JAX's default device."""
    jax = _jax()
    if device is None or isinstance(device, jax.sharding.Sharding):
        return device
    if not isinstance(device, jax.Device):
        platform, _, number = str(device).partition(":")
        try:
            device = jax.local_devices(backend=platform)[int(number or 0)]
        except (IndexError, RuntimeError, ValueError) as error:
            raise UnsupportedError(f"JAX cannot use the device {device!r}: {error}") from None
    return jax.sharding.SingleDeviceSharding(device)


def to_jax(values: Array | Blocks, sharding: Any = None, shape: Shape | None = None) -> Any:
    """An array in exactly this dtype, even one of 64 bits. Blocks need the `shape`. Strings stay in NumPy."""
    jax = _jax()
    if isinstance(values, np.ndarray):
        if values.dtype == OBJECT:
            return values
        shape = values.shape

    def block(index: tuple[slice, ...]) -> Array:
        assert shape is not None
        box = boxes.select(shape, index)[0]
        return values[boxes.as_slices(box)] if isinstance(values, np.ndarray) else values[box]

    with framework_call(), jax.enable_x64(True):
        if sharding is None:
            return jax.device_put(values).block_until_ready()
        return jax.make_array_from_callback(shape, sharding, block).block_until_ready()


def is_jax(value: Any) -> bool:
    """Whether it is an array or a `ShapeDtypeStruct`."""
    jax = sys.modules.get("jax")
    return jax is not None and isinstance(value, (jax.Array, jax.ShapeDtypeStruct))


def copy_from_jax(array: Any) -> Array:
    """Its values, in memory that a later donation cannot change. A PRNG key gives its bits."""
    values = np.asarray(_jax().random.key_data(array) if _is_key(array) else array)
    return values if values.flags.owndata else values.copy()


def _is_key(array: Any) -> bool:
    return bool(_jax().dtypes.issubdtype(array.dtype, _jax().dtypes.prng_key))


class JaxForm(NamedTuple):
    """What a JAX array is, besides its stored values."""

    key_impl: str | None = None  # the generator's name, for a typed PRNG key
    is_weak: bool = False  # whether it promotes like a Python number

    @classmethod
    def of(cls, like: Any) -> "JaxForm":
        if not _is_key(like):
            return cls(is_weak=bool(getattr(like, "weak_type", False)))
        names = []  # `key_impl` takes a tracer, but no ShapeDtypeStruct
        _jax().eval_shape(lambda key: names.append(str(_jax().random.key_impl(key))), like)
        return cls(key_impl=names[0])


class JaxSpec(NamedTuple):
    """An array to make. Its dtype and shape are those of the stored values, which for a key are its bits."""

    dtype: DType
    shape: Shape
    form: JaxForm
    sharding: Any = None

    @classmethod
    def of(cls, like: Any) -> "JaxSpec":
        """For an array, a `ShapeDtypeStruct` or a Python number."""
        jax = _jax()
        if isinstance(like, int | float | complex):
            like = jax.typeof(like)
        if not (hasattr(like, "shape") and hasattr(like, "dtype")):
            raise MismatchError(f"a {type(like).__name__} is neither an array nor a ShapeDtypeStruct.")
        if sharding := _sharding_of(like):
            try:
                sharding.shard_shape(like.shape)
            except (AssertionError, IndexError, ValueError) as error:
                raise MismatchError(f"the shape {like.shape} does not fit its sharding: {error}") from None
        stored = jax.eval_shape(jax.random.key_data, like) if _is_key(like) else like
        return cls(as_dtype(stored.dtype), tuple(stored.shape), JaxForm.of(like), sharding)

    @property
    def stored_sharding(self) -> Any:
        """A key's bits have one more axis. A `NamedSharding` leaves that whole, and no other knows it."""
        fits = not self.form.key_impl or isinstance(self.sharding, _jax().NamedSharding)
        return self.sharding if fits else None

    @property
    def boxes(self) -> list[Box] | None:
        """The parts that this process's devices hold, each once however it is replicated."""
        if self.stored_sharding is None:
            return None
        indices = self.sharding.addressable_devices_indices_map(self.shape).values()
        return list(dict.fromkeys(boxes.select(self.shape, each)[0] for each in indices))

    def make(self, values: Array | Blocks) -> Any:
        """From the whole tensor, or from what a leaf with these `boxes` gets."""
        if isinstance(values, np.ndarray) and values.shape != self.shape:
            values = dict.fromkeys(self.boxes or (), values)
        jax, array = _jax(), to_jax(values, self.stored_sharding, self.shape)
        with framework_call(), jax.enable_x64(True):
            if self.form.key_impl:
                keys = jax.random.wrap_key_data(array, impl=self.form.key_impl)
                return keys if self.stored_sharding else jax.device_put(keys, self.sharding)
            if self.form.is_weak:  # no public function gives a weak type, but its primitive does
                convert = jax.lax.convert_element_type_p
                return convert.bind(array, new_dtype=self.dtype, weak_type=True, sharding=None)
        return array


def _sharding_of(like: Any) -> Any:
    """None for an array that no device was chosen for, which must stay free to join any computation."""
    shardings = _jax().sharding
    sharding = getattr(like, "sharding", None) if getattr(like, "committed", True) else None
    if isinstance(getattr(sharding, "mesh", None), shardings.AbstractMesh):  # as from `jax.eval_shape`
        mesh = shardings.get_mesh()
        return None if mesh.empty or sharding is None else sharding.update(mesh=mesh)
    return sharding
