"""`CheckpointManager` with stateful objects and pytrees."""

import asyncio
import copy
import random
import subprocess
import sys
from collections import Counter, defaultdict, deque
from pathlib import Path

import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.torch
import torch
from flax import nnx
from flax.training.train_state import TrainState

import formats
import restore
import savedmodel
from savedmodel import CheckpointManager
from tests.frameworks.tensors import Net, assert_same


def new_run(seed):
    model = Net(seed).bfloat16()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 4]),
        "generators": (torch.Generator().manual_seed(seed), np.random.default_rng(seed), random.Random(seed)),
        "average": torch.zeros(()),
        "epoch": 0,
        "losses": [],
    }


def train(state, steps):
    for _ in range(steps):
        by_torch, by_numpy, by_python = state["generators"]
        loss = state["model"](torch.randint(8, (4,), generator=by_torch)).square().mean()
        state["optimizer"].zero_grad()
        (loss * (by_numpy.random() + by_python.random())).backward()
        state["optimizer"].step()
        state["scheduler"].step()
        state["average"] += loss.detach()
        state["epoch"] += 1
        state["losses"].append(loss.item())


def test_a_pytorch_run_resumes_bit_for_bit():
    first, second, third = map(new_run, range(3))
    with CheckpointManager("run") as manager:
        assert manager.restore(first) is None
        train(first, 3)
        manager.save(first, step=3)
        train(first, 3)
        assert manager.restore(second) == asyncio.run(manager.restore_async(third)) == 3
    assert type(second["scheduler"].milestones) is Counter
    for resumed in second, third:
        train(resumed, 3)
        assert_same(resumed["model"].state_dict(), first["model"].state_dict())
        assert_same(resumed["optimizer"].state_dict()["state"], first["optimizer"].state_dict()["state"])
        assert (resumed["average"], resumed["epoch"]) == (first["average"], 6)
        assert resumed["losses"] == first["losses"]


def test_a_growing_dict_keeps_its_type():
    state = {"model": torch.nn.Linear(1, 1), "history": defaultdict(list)}
    with CheckpointManager("run") as manager:
        manager.save(state | {"history": defaultdict(list, loss=[2.0, 1.0])}, step=1)
        manager.restore(state)
    assert state["history"] == {"loss": [2.0, 1.0]} and type(state["history"]) is defaultdict


def test_a_deque_resumes_in_place():
    window = deque([9.0], maxlen=3)
    state = {"model": torch.nn.Linear(1, 1), "log": {"recent": window}}
    with CheckpointManager("run") as manager:
        for step, recent in enumerate([deque(), deque([0.1, 2.5])]):
            manager.save(state | {"log": {"recent": recent}}, step=step)
            manager.restore(state)
            assert state["log"]["recent"] is window and window == recent


def test_a_number_may_have_been_saved_as_none():
    state = {"model": torch.nn.Linear(1, 1), "best": 0.5}
    with CheckpointManager("run") as manager:
        manager.save(state | {"best": None}, step=1)
        manager.restore(state)
    assert state["best"] is None


def test_compiling_changes_no_stored_name():
    def build(seed):
        plain, in_part = Net(seed), Net(seed)
        in_part.norm = torch.compile(in_part.norm, backend="eager")
        return plain, torch.compile(Net(seed), backend="eager"), in_part

    with CheckpointManager("run") as manager:
        for step, saved in enumerate(build(0)):
            manager.save({"model": saved}, step=step).result()
            assert_same(restore.load("run", subtree="model", framework="torch").result(), Net(0).state_dict())
            for model in build(1):
                manager.restore({"model": model})
                assert_same(model.norm.running_mean, saved.norm.running_mean)


def test_a_damaged_step_is_passed_over():
    model = torch.nn.Linear(64, 64)
    with CheckpointManager("run") as manager:
        manager.save(model, step=1)
        expected = copy.deepcopy(model.state_dict())
        torch.nn.init.zeros_(model.weight)
        data = Path(manager.save(model, step=2).result() + ".data-00000-of-00001")
        data.write_bytes(b"\1" * 4096 + data.read_bytes()[4096:])
        with pytest.warns(RuntimeWarning, match="passing over step 2"):
            assert manager.restore(model) == 1
    assert_same(model.state_dict(), expected)


def test_a_misfit_changes_nothing():
    saved, state = new_run(0), new_run(1)
    train(saved, 1)
    before = copy.deepcopy(state["model"].state_dict())
    one_parameter = torch.optim.AdamW([torch.zeros(1)])
    with CheckpointManager("run") as manager:
        manager.save(saved, step=1)
        for misfit, message in (
            ({"scheduler": state["scheduler"]} | state | {"optimizer": one_parameter}, "'optimizer' refuses"),
            (state | {"average": torch.zeros(2)}, r"'average' has shape \(2,\)"),
            (state | {"average": torch.zeros((), dtype=torch.half)}, "narrow=True"),
            (state | {"other": 1}, "allow_missing=True"),
            ({"model": state["model"]}, "allow_extra=True"),
        ):
            with pytest.raises(savedmodel.MismatchError, match=message):
                manager.restore(misfit)
            assert_same(state["model"].state_dict(), before)
            assert state["scheduler"].last_epoch == state["epoch"] == 0
        assert manager.restore({"model": state["model"]}, allow_extra=True) == 1
    assert_same(state["model"].state_dict(), saved["model"].state_dict())


def test_tied_tensors_are_stored_once_and_exported_by_name():
    state = (model := Net().bfloat16()).state_dict()
    with CheckpointManager("run") as manager:
        manager.save({"model": model, "epoch": 1}, step=1)
        assert type(manager.load()["model"]["head.weight"]) is np.ndarray
        loaded = manager.load(like={"model": state, "epoch": 0})["model"]
    assert_same(loaded, state)
    assert loaded["head.weight"].data_ptr() == loaded["embed.weight"].data_ptr()
    with formats.open("run") as step:
        assert sum(each.shape == (16, 8) for each in step.tensors.values()) == 1
    command = "save run out --subtree model --format huggingface"
    subprocess.run([Path(sys.executable).with_name("savedmodel"), *command.split()], check=True)
    assert_same(safetensors.torch.load_file("out/model.safetensors"), state)
    restore.load("run", subtree="model", into=(target := Net(1).bfloat16().state_dict())).result()
    assert_same(target, state)


class KeyedState(TrainState):
    key: jax.Array


LAYER, OPTIMIZER = (
    flax.linen.Dense(256, param_dtype=jnp.bfloat16),
    optax.adamw(optax.linear_schedule(1, 0, 9)),
)


def new_train_state(seed):
    mesh = jax.make_mesh((8,), ("x",), (jax.sharding.AxisType.Auto,))
    params = LAYER.init(key := jax.random.key(seed, impl="rbg"), jnp.ones(256))["params"]
    params["kernel"] = jax.device_put(params["kernel"], jax.NamedSharding(mesh, jax.P(None, "x")))
    return KeyedState.create(apply_fn=LAYER.apply, params=params, tx=OPTIMIZER, key=key)


@jax.jit(donate_argnums=0)
def train_step(state):
    key, noise = jax.random.split(state.key)
    loss = lambda params: LAYER.apply({"params": params}, jax.random.normal(noise, (256,))).var()  # noqa: E731
    return state.apply_gradients(grads=jax.grad(loss)(state.params), key=key)


def assert_same_tree(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for left, right in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        types = [(each.dtype, each.shape, jax.typeof(each).weak_type) for each in (left, right)]
        assert types[0] == types[1] and (left == right).all(), (types, left, right)


def test_a_flax_run_resumes_bit_for_bit():
    state = train_step(new_train_state(0))
    with CheckpointManager("run") as manager:
        assert manager.load(like=state) is None
        manager.save(state, step=1)
        expected = train_step(state)
        for template in new_train_state(1), jax.eval_shape(lambda: new_train_state(1)), expected:
            resumed = manager.load(like=template)
            if sharding := template.params["kernel"].sharding:
                assert resumed.params["kernel"].sharding == sharding
            assert_same_tree(train_step(resumed), expected)
    assert set(restore.load("run", subtree="opt_state.0.mu")) == {"bias", "kernel"}


def test_any_pytree_comes_back_in_its_own_types():
    def trees(seed):
        model = nnx.Sequential(nnx.Linear(2, 2, rngs=nnx.Rngs(seed)), nnx.Dropout(0.5, rngs=nnx.Rngs(seed)))
        tied = jnp.full(3, seed)
        return [
            nnx.state(model),
            flax.core.freeze({"a": {"b": tied, "c": tied}}),
            OPTIMIZER.init([tied * 1.0]),
            (jax.random.split(jax.random.key(seed), 3), None, jnp.asarray(seed + 0.5)),
        ]

    with CheckpointManager("run") as manager:
        for step, (saved, template) in enumerate(zip(trees(1), trees(2), strict=True)):
            manager.save(saved, step=step)
            assert_same_tree(manager.load(like=template), saved)
