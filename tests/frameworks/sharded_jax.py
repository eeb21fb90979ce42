"""What each of two processes, with two devices each, runs for `test_sharded.py`."""

import itertools
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from jax.experimental.multihost_utils import process_allgather, sync_global_devices

import formats
import savedmodel.jax
from formats.layout.boxes import as_slices
from restore.frameworks import is_sharded, shards_of

WHOLE = np.arange(256 * 192, dtype=np.float32).reshape(256, 192)
SPECS = [
    jax.P(),
    jax.P("a"),
    jax.P("b"),
    jax.P(None, "a"),
    jax.P("b", "a"),
    jax.P(("b", "a")),
    jax.P(None, ("b", "a")),
]


def sharding(spec):
    return jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()).reshape(2, 2), ("a", "b")), spec)


def write(path, tensors):
    if jax.process_index() == 0:
        formats.write(path, tensors)
    sync_global_devices(path)


def assert_loads(source, names):
    for name, spec in itertools.product(names, SPECS):
        like = {name: jax.ShapeDtypeStruct(WHOLE.shape, jnp.float32, sharding=sharding(spec))}
        found = savedmodel.jax.load(source, like).result()[name]
        assert found.sharding == sharding(spec) and is_sharded(found)
        for shard in found.addressable_shards:
            np.testing.assert_array_equal(shard.data, WHOLE[shard.index])
        written = np.zeros_like(WHOLE)
        for box, data, replica, replicas in shards_of(found).shards:
            written[as_slices(box)] += np.asarray(data) * (replica == replicas - 1)
        np.testing.assert_array_equal(process_allgather(written).sum(0), WHOLE)


def test_each_sharding_is_filled():
    write("m.safetensors", {"w": WHOLE})
    assert_loads("m.safetensors", ["w"])


def test_keys_and_weak_scalars_span_processes():
    bits = np.arange(8, dtype=np.uint32).reshape(4, 2)
    write("m", {"key": bits[1], "keys": bits, "rate": np.array(0.5, np.float32)})
    like = {
        "key": jax.ShapeDtypeStruct((), jax.random.key(0).dtype, sharding=sharding(jax.P())),
        "keys": jax.ShapeDtypeStruct((4,), jax.random.key(0).dtype, sharding=sharding(jax.P("a"))),
        "rate": jax.ShapeDtypeStruct((), jnp.float32, sharding=sharding(jax.P()), weak_type=True),
    }
    found = savedmodel.jax.load("m", like).result()
    for name, expected in (("key", bits[1]), ("keys", bits), ("rate", np.array(0.5))):
        assert found[name].dtype == like[name].dtype
        assert found[name].sharding.is_equivalent_to(like[name].sharding, like[name].ndim)
        [shard] = shards_of(found[name]).shards
        np.testing.assert_array_equal(shard.data, expected[as_slices(shard.box)])
    assert found["rate"].weak_type


def test_what_orbax_wrote_from_two_processes():
    specs = {"rows": jax.P("a"), "grid": jax.P("b", "a"), "everywhere": jax.P()}
    tree = {
        x: jax.make_array_from_callback(WHOLE.shape, sharding(y), WHOLE.__getitem__) for x, y in specs.items()
    }
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(Path("orbax").resolve(), tree)
    assert Path("orbax/ocdbt.process_1").exists()
    assert_loads("orbax", specs)
    sync_global_devices("loaded")
    if jax.process_index() == 0:
        shutil.rmtree("orbax/ocdbt.process_1")
    sync_global_devices("removed")
    with pytest.raises(formats.CheckpointError, match="process_1"):
        assert_loads("orbax", specs)
