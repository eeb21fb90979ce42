"""`CheckpointManager(distributed=True)` on two JAX processes, each with two devices."""

import jax
import numpy as np
import pytest

import formats
from savedmodel import CheckpointManager

TABLE = np.arange(64, dtype=np.float32).reshape(8, 8)


def state(spec, scale=1):
    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2)), ("process", "device"))

    def placed(make, spec):
        return jax.jit(make, out_shardings=jax.NamedSharding(mesh, spec))()

    return {
        "w": placed(lambda: TABLE * scale, spec),
        "half": placed(lambda: (TABLE * scale).astype(jax.numpy.bfloat16), spec),
        "key": placed(lambda: jax.random.key(scale), jax.P()),
        "keys": placed(lambda: jax.random.split(jax.random.key(scale), 4), jax.P(*spec[:1])),
        "local": jax.random.key(scale + jax.process_index()),
        "epoch": scale,
    }


def described(array):
    bits = jax.random.key_data(array) if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key) else array
    return array.dtype, [(each.index, each.data.tolist()) for each in bits.addressable_shards]


def assert_same(found, expected):
    assert found.pop("epoch") == expected.pop("epoch")
    assert jax.tree.map(described, found) == jax.tree.map(described, expected)


def test_arrays_and_keys_resume_in_other_shardings():
    specs = jax.P("process"), jax.P(None, ("device", "process")), jax.P("device", "process"), jax.P()
    manager = CheckpointManager("run", distributed=True)
    for step, (saved, wanted) in enumerate(zip(specs, specs[1:] + specs[:1], strict=True), 1):
        manager.save(state(saved, step), step)
        assert_same(manager.load(like=state(wanted, 0)), state(wanted, step))
    live = state(specs[2], 0)
    assert manager.restore(live, step=1) == 1
    assert_same(live, state(specs[2], 1))
    alone = CheckpointManager("run")
    with pytest.raises(formats.MismatchError, match="'local' differs between the 2 ranks"):
        alone.load()
    np.testing.assert_array_equal(alone.load(step=2, allow_missing=True)["w"], TABLE * 2)


def test_a_message_of_many_chunks_and_a_failure():
    manager = CheckpointManager("run", distributed=True)
    state = {"text": {"k" * (5 << 20) + str(jax.process_index()): None}, "w": TABLE}
    manager.save(state, 1)
    assert manager.load()["text"] == state["text"]
    with pytest.raises(formats.UnsupportedError, match="this object cannot be saved"):
        manager.save({"w": object() if jax.process_index() else 1}, 2).result()


def test_without_distributed_a_sharded_array_is_refused():
    with pytest.raises(formats.UnsupportedError, match="distributed=True"):
        CheckpointManager("run").save(state(jax.P("process")), 1)
    manager = CheckpointManager(f"run{jax.process_index()}")
    manager.save(state(jax.P()), 1)
    assert_same(manager.load(like=state(jax.P(), 0)), state(jax.P()))
