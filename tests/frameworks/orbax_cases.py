"""Checkpoints that Orbax writes, against the arrays that it was given."""

import itertools
import json
import os
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import tensorstore

import formats
import restore
import savedmodel.jax
from tests.formats.samples import assert_same, read_all

LAYOUTS = list(itertools.product([False, True], repeat=2))


def sharded(values, *axes):
    return jax.device_put(values, jax.NamedSharding(jax.make_mesh((2, 4), ("a", "b")), jax.P(*axes)))


def tree():
    random = np.random.default_rng(0)
    params = {
        "grid": sharded(random.normal(size=(64, 96)).astype("float32"), "a", "b"),
        "half": sharded(random.normal(size=(8, 5)).astype(jnp.bfloat16), "b"),
        "small": jnp.array([1.5, -2], jnp.float8_e4m3fn),
        "nibbles": jnp.array([-8, -1, 7], jnp.int4),
        "zeros": jnp.zeros((3, 2)),
    }
    optimizer = optax.adam(1e-3).init({"grid": params["grid"]})
    return {
        "params": params,
        "optimizer": optimizer,
        "step": 3,
        "flags": [np.array([True, False])],
        "none": None,
    }


def by_name(state):
    leaves = jax.tree.leaves_with_path(state)
    return {jax.tree_util.keystr(path, simple=True, separator="."): np.asarray(each) for path, each in leaves}


def save(path, state, is_database=True, is_version_3=False, **arguments):
    handler = ocp.PyTreeCheckpointHandler(use_ocdbt=is_database, use_zarr3=is_version_3)
    ocp.Checkpointer(handler).save(Path(path).absolute(), args=ocp.args.PyTreeSave(state, **arguments))
    return Path(path)


def test_every_layout_gives_the_saved_bits():
    state = tree()
    in_chunks = jax.tree.map(lambda _: ocp.SaveArgs(chunk_byte_size=512), state)
    for number, (layout, save_args) in enumerate(itertools.product(LAYOUTS, [None, in_chunks])):
        path = save(f"model{number}", state, *layout, save_args=save_args)
        assert_same(dict(sorted(read_all(path).items())), dict(sorted(by_name(state).items())))
        part = restore.load(path, ["params.grid"], slices={"params.grid": np.s_[30:40, 5:70]}).result()
        np.testing.assert_array_equal(part["params.grid"], by_name(state)["params.grid"][30:40, 5:70])


def test_a_managers_step_fills_another_sharding():
    state = tree()
    with ocp.CheckpointManager(Path("run").absolute()) as manager:
        manager.save(7, args=ocp.args.Composite(state=ocp.args.StandardSave(state), a=ocp.args.JsonSave({})))
    like = {"grid": sharded(jnp.zeros((64, 96)), "b")}
    loaded = savedmodel.jax.load("run/7", like, subtree="params").result()
    assert loaded["grid"].sharding == like["grid"].sharding
    np.testing.assert_array_equal(loaded["grid"], state["params"]["grid"])


def test_a_deep_tree_of_keys():
    state = {f"layer{number}": np.full(400, number) for number in range(60)}
    flat, deep = save("flat", state), Path("deep")
    config = {"max_decoded_node_bytes": 300, "max_inline_value_bytes": 8}
    source = tensorstore.KvStore.open({"driver": "ocdbt", "base": f"file://{flat.absolute()}/"}).result()
    target = tensorstore.KvStore.open(
        {"driver": "ocdbt", "base": f"file://{deep.absolute()}/", "config": config}
    )
    with tensorstore.Transaction(atomic=True) as transaction:
        for key in source.list().result():
            target.result().with_transaction(transaction)[key] = source[key]
    shutil.copy(flat / "_METADATA", deep)
    assert tensorstore.ocdbt.dump(target.result().base).result()["versions"][-1]["root_height"] > 1
    assert_same(dict(sorted(read_all(deep).items())), dict(sorted(state.items())))


def test_a_missing_chunk_fails_its_tensor_alone():
    state = tree()
    for is_database, is_version_3 in LAYOUTS:
        path = save(f"model{is_database}{is_version_3}", state, is_database, is_version_3)
        base = f"file://{path.absolute()}/"
        store = tensorstore.KvStore.open({"driver": "ocdbt", "base": base} if is_database else base).result()
        del store["params.grid/c/1/2" if is_version_3 else "params.grid/1.2"]
        tensors = restore.load(path)
        assert tensors["step"].result() == 3
        with pytest.raises(formats.CorruptCheckpointError, match="params.grid/.*2 is missing"):
            tensors["params.grid"].result()


def test_chunks_of_zeros_that_the_writer_left_out():
    path = save("model", {"w": np.ones(3)}, is_version_3=True)
    del tensorstore.KvStore.open({"driver": "ocdbt", "base": f"file://{path.absolute()}/"}).result()["w/c/0"]
    metadata = json.loads((path / "_METADATA").read_text()) | {"store_array_data_equal_to_fill_value": False}
    (path / "_METADATA").write_text(json.dumps(metadata))
    assert read_all(path)["w"].tolist() == [0, 0, 0]


def test_a_lost_or_cut_file_is_an_error():
    state = tree()
    path, errors = save("model", state), 0
    for file in [each for each in path.rglob("*") if each.is_file()]:
        whole = file.read_bytes()
        for damage in (
            lambda file=file, whole=whole: file.write_bytes(whole[: len(whole) // 2]),
            file.unlink,
        ):
            damage()
            try:  # the file may be one that no reader needs
                assert_same(dict(sorted(read_all(path).items())), dict(sorted(by_name(state).items())))
            except formats.CheckpointError:
                errors += 1
        file.write_bytes(whole)
    assert errors >= 8


def test_a_process_may_fork_after_a_load():
    restore.load(save("model", {"w": np.ones(3)})).result()
    if (child := os.fork()) == 0:
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
