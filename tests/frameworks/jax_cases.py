"""`savedmodel.jax`, on eight CPU devices."""

import asyncio

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import P

import formats
import restore
from benchmarks.harness import MIB, status_bytes
from restore.testing import held
from savedmodel.jax import load

MESH = jax.make_mesh((4, 2), ("x", "y"), (jax.sharding.AxisType.Auto,) * 2)
SPECS = [P(), P("x"), P(None, "y"), P("y", "x"), P(None, None, ("x", "y")), P(("y", "x"))]


def like(shape, spec, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(MESH, spec))


def test_every_sharding_and_dtype():
    for path, shape in ("small.npz", (8, 4, 8)), ("odd", (8, 1004, 8 * 33)):
        values = np.random.default_rng(0).normal(size=shape).astype(np.float32)
        formats.write(path, {f"layers.{number}.w": values for number in range(len(SPECS))})
        for dtype in jnp.float32, jnp.bfloat16:
            wanted = {"layers": [{"w": like(shape, spec, dtype)} for spec in SPECS]}
            loaded = load(path, wanted).result()
            assert jax.tree.structure(loaded) == jax.tree.structure(wanted)
            for array, asked in zip(jax.tree.leaves(loaded), jax.tree.leaves(wanted), strict=True):
                assert (array.dtype, array.sharding) == (asked.dtype, asked.sharding)
                for shard in array.addressable_shards:
                    assert np.asarray(shard.data).tobytes() == values[shard.index].astype(dtype).tobytes()


def bytes_read():
    with open("/proc/self/io") as counters:
        return int(counters.readline().split()[1])


def test_each_byte_is_read_once_and_held_once():
    formats.write("model", {"w": np.ones((4096, 8192), np.float32)})
    for spec in SPECS[:4]:
        with open("/proc/self/clear_refs", "w") as peak:
            peak.write("5")
        memory, read = status_bytes("VmRSS"), bytes_read()
        loaded = load("model", {"w": like((4096, 8192), spec)}).result()
        assert 128 * MIB <= bytes_read() - read < 130 * MIB, spec
        assert status_bytes("VmHWM") - memory < 170 * MIB, spec
        assert loaded["w"][-1, -1] == 1
        del loaded


def test_it_returns_at_once_and_a_damaged_tensor_fails_it():
    async def main():
        with held({"a": np.ones((512, 64), np.float32), "b": np.ones(2, np.float32)}) as source:
            loading = load(source, {"a": like((512, 64), P(None, "x")), "b": jnp.zeros(2)})
            assert not loading.done()
            source.corrupt("a")
            source.release()
            await loading

    with pytest.raises(restore.CorruptCheckpointError, match="'a'"):
        asyncio.run(main())


def test_misfits_are_one_error():
    formats.write("model", {"kernel": np.ones((8, 2)), "bias": np.ones(2)})
    with pytest.raises(restore.TensorNotFoundError, match=r"(?s)'kernal'.*nearest.*'bias' has shape \(3,\)"):
        load("model", {"kernal": jnp.zeros((8, 2)), "bias": jnp.zeros(3)})
    with pytest.raises(restore.MismatchError, match="'bias'.*does not fit its sharding"):
        load("model", {"bias": like((2,), P("x"))})
    with pytest.raises(restore.LimitError):
        load("model", {"kernel": like((8, 2), P("x"))}, memory_limit=10)


def test_results_can_be_donated_and_mixed():
    formats.write("model", {"p.w": np.ones((64, 512), np.float32), "p.scale": np.float32(2)})
    wanted = {"w": like((64, 512), P(None, "x")), "scale": jnp.zeros(())}
    update = jax.jit(lambda tree: tree | {"w": tree["w"] * tree["scale"]}, donate_argnums=0)
    for source in "model", restore.load("model"):
        assert update(load(source, wanted, "p").result())["w"].sum() == 2 * 64 * 512


def test_an_abstract_nnx_model():
    formats.write(
        "model.safetensors", {"kernel": np.ones((3, 2), np.float32), "bias": np.ones(2, np.float32)}
    )
    model = load("model.safetensors", nnx.eval_shape(lambda: nnx.Linear(3, 2, rngs=nnx.Rngs(0)))).result()
    assert model(jnp.ones(3)).tolist() == [4, 4]
