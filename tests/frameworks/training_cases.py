"""`CheckpointManager` with stateful objects and pytrees."""

import asyncio
import contextlib
import copy
import gc
import itertools
import operator
import random
import subprocess
import sys
import tempfile
import warnings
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
from accelerate import Accelerator
from accelerate.optimizer import AcceleratedOptimizer
from flax import nnx
from flax.training.train_state import TrainState

import formats
import restore
import savedmodel
from benchmarks.harness import MIB, status_bytes
from savedmodel import CheckpointManager
from tests.frameworks.tensors import Net, assert_same
from tests.savedmodel.checkpoints.states import Holder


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


def test_a_resume_keeps_no_copy_of_the_step():
    def build():
        model = torch.nn.Linear(4096, 4096, bias=False)
        return {"model": model, "optimizer": torch.optim.SGD(model.parameters(), momentum=0.9), "log": []}

    (state := build())["model"].weight.sum().backward()
    state["optimizer"].step()
    with CheckpointManager("run") as manager, contextlib.ExitStack() as later:
        manager.save(state, step=1).result()
        later.callback(gc.enable)
        gc.disable()
        before = status_bytes("VmRSS")
        for _ in range(4):
            manager.restore(state)
            manager.load(like={"model": state["model"].state_dict()}, allow_extra=True)
        assert status_bytes("VmRSS") - before < 48 * MIB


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
            (
                {"scheduler": state["scheduler"]} | state | {"optimizer": one_parameter},
                "nothing takes the tensor .optimizer.state",
            ),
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


def layers(order="abc", sizes=(4, 4, 4)):
    torch.manual_seed(0)
    made = {name: torch.nn.Linear(size, 4, bias=False) for name, size in zip("abc", sizes, strict=True)}
    return torch.nn.ModuleDict({name: made[name] for name in order})


def step_once(model, optimizer):
    """Each layer gets moments of its own."""
    optimizer.zero_grad()
    sum(ord(name) * layer.weight.square().sum() for name, layer in model.items()).backward()
    optimizer.step()


def assert_same_moments(resumed, saved):
    """Of `(model, optimizer)` pairs."""
    for name, layer in saved[0].items():
        assert_same(resumed[1].state[resumed[0][name].weight], saved[1].state[layer.weight])


def test_moments_settings_and_schedules_follow_their_parameters():
    def build(order, groups):
        model, rates = layers(order), {"a": 0.1, "b": 0.01, "c": 0.01}
        optimizer = torch.optim.AdamW(
            {"params": [model[name].weight for name in group], "lr": rates[group[0]]} for group in groups
        )
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5**step)
        return {"optimizer": optimizer, "schedule": schedule, "model": model}

    def run(state):
        step_once(state["model"], state["optimizer"])
        state["schedule"].step()

    run(saved := build("abc", ["a", "bc"]))
    with CheckpointManager("run") as manager:
        manager.save(saved, step=1)
        run(saved), run(saved)
        for order, groups in ("cba", ["a", "cb"]), ("abc", ["cb", "a"]), ("bca", ["b", "a", "c"]):
            manager.restore(resumed := build(order, groups))
            run(resumed), run(resumed)
            assert_same(dict(sorted(resumed["model"].state_dict().items())), saved["model"].state_dict())
        manager.save(saved | {"optimizer": saved["optimizer"].state_dict()}, step=2)  # which has no record
        manager.restore(resumed := build("abc", ["bc", "a"]))
        assert_same_moments(*((each["model"], each["optimizer"]) for each in (resumed, saved)))
        manager.save(saved, step=1, overwrite=True)
        with pytest.raises(savedmodel.MismatchError, match="mixes the saved groups"):
            manager.restore(build("abc", ["ab", "c"]))
        with pytest.raises(savedmodel.MismatchError, match="(?s)optimizer.state.<c.weight>.*allow_extra"):
            manager.restore(build("abc", ["a", "b"]))
        assert manager.restore(build("abc", ["a", "b"]), allow_extra=True) == 1


def test_an_optimizer_without_a_record_or_a_model_resumes_by_name_or_position():
    def build(order, is_named, sizes=(4, 4, 4)):
        model = layers(order, sizes)
        return model, torch.optim.Adam(model.named_parameters() if is_named else model.parameters())

    def resume(saved, resumed, *, has_record, has_model):
        step_once(*saved)
        with CheckpointManager(f"run{next(numbers)}") as manager:
            optimizer = saved[1] if has_record else saved[1].state_dict()
            manager.save({"model": saved[0], "optimizer": optimizer}, step=1)
            model = {"model": resumed[0]} if has_model else {}
            manager.restore(model | {"optimizer": resumed[1]}, allow_extra=not has_model)
        assert_same_moments(resumed, saved)

    numbers = itertools.count()
    resume(build("abc", False), build("abc", False), has_record=False, has_model=True)
    resume(build("abc", False), build("abc", False), has_record=True, has_model=False)
    resume(build("abc", True), build("bca", True), has_record=False, has_model=False)
    resume(build("abc", True), build("bca", False), has_record=False, has_model=True)
    resume(build("abc", False), build("bca", True), has_record=True, has_model=False)
    resume(build("abc", False, (2, 3, 4)), build("bca", False, (2, 3, 4)), has_record=False, has_model=True)
    with pytest.raises(savedmodel.MismatchError, match="another order"):
        resume(build("abc", False), build("bca", False), has_record=False, has_model=True)
    for has_record in True, False:
        with pytest.raises(savedmodel.MismatchError, match=r"shape \(4, 5\).*saved for \(4, 4\)"):
            resume(
                build("abc", False), build("abc", False, (4, 4, 5)), has_record=has_record, has_model=False
            )


def test_a_wrapped_optimizer_resumes_beside_a_copy_of_its_model():
    def build():
        return (model := layers()), AcceleratedOptimizer(torch.optim.Adam(model.parameters()))

    Accelerator(cpu=True)
    saved, resumed = build(), build()
    step_once(*saved)
    with CheckpointManager("run") as manager:
        manager.save({"model": copy.deepcopy(saved[0].state_dict()), "optimizer": saved[1]}, step=1)
        manager.restore({"model": resumed[0], "optimizer": resumed[1]})
    assert_same_moments(resumed, saved)


def test_each_optimizer_takes_its_own_state_and_no_others():
    names = [
        "Adam",
        "AdamW",
        "SGD",
        "RMSprop",
        "Adagrad",
        "Adadelta",
        "Adamax",
        "NAdam",
        "RAdam",
        "ASGD",
        "Rprop",
        "Adafactor",
        *({"Muon"} & vars(torch.optim).keys()),  # which came in release 2.9
    ]
    with CheckpointManager("run", keep=1) as manager:
        for step, (name, has_record) in enumerate(itertools.product(names, (True, False))):
            step_once(model := layers(), saved := getattr(torch.optim, name)(model.parameters()))
            manager.save({"optimizer": saved if has_record else saved.state_dict()}, step=step)
            for other in names:
                resumed = getattr(torch.optim, other)(model.parameters())
                if other == name:
                    manager.restore({"optimizer": resumed})
                    assert_same_moments((model, resumed), (model, saved))
                    continue
                with pytest.raises(savedmodel.MismatchError, match=f"is {other}, but the saved state is"):
                    manager.restore({"optimizer": resumed})


def test_optimizer_state_keeps_its_dtypes_unless_its_parameters_have_changed():
    def build(dtype):
        model = layers("a").to(dtype)
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}

    saved, own = build(torch.bfloat16), {"master": torch.tensor([1.001]), "codes": torch.tensor([300])}
    step_once(*saved.values())
    saved["optimizer"].state[saved["model"].a.weight] |= own | {"rule": "sign"}
    with CheckpointManager("run") as manager:
        manager.save(saved, step=1)
        for dtype in torch.bfloat16, torch.float32:
            manager.restore(resumed := build(dtype))
            step_once(*resumed.values())
            state = resumed["optimizer"].state[resumed["model"].a.weight]
            assert_same({name: state[name] for name in own}, own)
            assert (state["exp_avg"].dtype, state["rule"]) == (dtype, "sign")
        with pytest.raises(savedmodel.MismatchError, match="exp_avg.*narrow=True"):
            manager.restore({"optimizer": build(torch.float16)["optimizer"]}, allow_extra=True)


def test_a_refusal_by_any_object_undoes_the_others():
    class Refuser(Holder):
        def load_state_dict(self, state):
            if state != self.state:
                raise ValueError("no")

    def build(number):
        model = torch.nn.Sequential(layers("a"), WithExtraState(number))
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters()), "last": Refuser(number)}

    saved, state = build(1), build(2)
    step_once(saved["model"][0], saved["optimizer"])
    with CheckpointManager("run") as manager:
        manager.save(saved, step=1)
        with pytest.raises(savedmodel.MismatchError, match="'last' refuses its saved state: no"):
            manager.restore(state)
    assert not state["optimizer"].state and state["model"][1].extra["seen"] == {2}
    assert_same(state["model"][0].state_dict(), layers("a").state_dict())


def test_a_renamed_layer_keeps_its_moments():
    saved, resumed = layers("ab"), layers("cb")
    step_once(saved, optimizer := torch.optim.Adam(saved.named_parameters()))
    state = {
        "net": torch.nn.DataParallel(resumed),
        "adam": torch.optim.Adam(list(resumed.parameters())[::-1]),
    }
    with CheckpointManager("run") as manager:
        manager.save({"model": saved, "optimizer": optimizer}, step=1)
        manager.restore(state, rename={"model": "net", "model.a": "net.c", "optimizer": "adam"})
    assert_same_moments(({"a": resumed.c, "b": resumed.b}, state["adam"]), (saved, optimizer))
    assert_same(resumed.c.weight, saved.a.weight)


def test_wrappers_change_no_stored_name():
    plain, wrapped = layers(), torch.nn.DataParallel(layers())
    torch.nn.init.ones_(wrapped.module.a.weight)
    with CheckpointManager("run") as manager:
        for step, saved in enumerate([wrapped.state_dict(), wrapped]):
            manager.save({"model": saved}, step=step)
            for resumed in (plain := layers()), torch.nn.DataParallel(layers()):
                manager.restore({"model": resumed})
                assert next(resumed.parameters()).min() == 1
        assert list(manager.load()["model"]) == list(plain.state_dict())


def test_tensors_that_differ_never_fill_shared_memory():
    def build(kind):
        first, second = layers("ab"), layers("a")
        if kind == "tie":
            first.b.weight = first.a.weight
        elif kind == "transpose":
            first.b.weight = torch.nn.Parameter(first.a.weight.T)
        elif kind == "across":
            second.a.weight = first.b.weight
        return {"first": first, "second": second}

    with CheckpointManager("run") as manager:
        manager.save(build("apart"), step=0)
        for step, kind in enumerate(["tie", "transpose", "across"], 1):
            with pytest.raises(savedmodel.MismatchError, match="different values"):
                manager.restore(state := build(kind), step=0)
            assert_same(state["first"].state_dict(), build(kind)["first"].state_dict())
            torch.nn.init.normal_(state["first"].b.weight)
            manager.save(state, step=step)
            manager.restore(resumed := build(kind))
            assert all(are_same_modules(resumed[name], state[name]) for name in state)


def are_same_modules(first, second):
    return all(map(torch.equal, first.state_dict().values(), second.state_dict().values()))


class WithExtraState(torch.nn.Module):
    def __init__(self, number):
        super().__init__()
        self.extra = {"seen": {number}, "dtype": torch.half}
        self.register_buffer("edges", torch.eye(3).to_sparse() * number)

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


def test_a_modules_own_loading_code_runs():
    def build(number):
        model = torch.nn.Sequential(torch.nn.Linear(4, 3))
        model.qconfig = torch.ao.quantization.get_default_qat_qconfig("x86")
        lazy = torch.nn.LazyLinear(2)
        return {
            "observed": torch.ao.quantization.prepare_qat(model),
            "extra": WithExtraState(number),
            "lazy": lazy,
            "optimizer": torch.optim.Adam(lazy.parameters()),
        }

    with warnings.catch_warnings(action="ignore"):
        saved, resumed = build(1), build(2)
        saved["lazy"](saved["observed"](torch.randn(2, 4))).sum().backward()
    saved["optimizer"].step()
    with CheckpointManager("run") as manager:
        manager.save(saved, step=1)
        manager.restore(resumed)
    assert all(are_same_modules(resumed[name], saved[name]) for name in ("observed", "lazy"))
    assert resumed["extra"].extra == saved["extra"].extra
    assert torch.equal(resumed["extra"].edges.to_dense(), torch.eye(3))
    assert_same(
        resumed["optimizer"].state[resumed["lazy"].bias], saved["optimizer"].state[saved["lazy"].bias]
    )


def test_a_lenient_resume_must_fill_something_of_each_module():
    with CheckpointManager("run") as manager:
        manager.save({"model": layers("a"), "epoch": 1}, step=1)
        with pytest.raises(savedmodel.MismatchError, match="'model' would get none"):
            manager.restore({"model": layers("b"), "epoch": 0}, allow_missing=True, allow_extra=True)
        assert manager.restore({"model": layers("ab"), "epoch": 0}, allow_missing=True) == 1


def test_pytorchs_values_come_back_in_their_types():
    def sparse(dense):
        repeated = torch.sparse_coo_tensor([[0, 0], [1, 1]], dense[0, :2], (4, 4), check_invariants=True)
        with warnings.catch_warnings(action="ignore"):
            return [repeated, dense.to_sparse(), dense.to_sparse_csr(), dense.to_sparse_bsc((2, 2))]

    values = [torch.bfloat16, torch.device("cuda:1"), torch.Size([2, 3]), torch.channels_last, jnp.bfloat16]
    saved = {"values": values, "sparse": sparse(torch.eye(4).flip(0) + 1)}
    with CheckpointManager("run") as manager:
        manager.save(saved | {"object": Holder(saved)}, step=1)
        state = {"values": None, "sparse": (own := sparse(torch.eye(4))).copy(), "object": Holder()}
        manager.restore(state)
        for resumed in state, state["object"].state, manager.load():
            assert repr(resumed["values"]) == repr(values) and repr(resumed["sparse"]) == repr(
                saved["sparse"]
            )
        assert all(map(operator.is_, state["sparse"], own))
        with warnings.catch_warnings(action="ignore"):
            quantized = torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8)
        for refused in quantized, torch.empty(2, device="meta"), torch.relu:
            with pytest.raises(savedmodel.UnsupportedError, match="'odd'"):
                manager.save({"odd": refused}, step=2)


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


def large_tensors(seed):
    """In each form that a copy of bytes would get wrong, and in some where it is right."""
    torch.manual_seed(seed)
    flat, waves = torch.randn(1_500_001), torch.randn(2, 400, 400, dtype=torch.complex64)
    with torch.inference_mode():
        inferred = torch.randn(300_000)
    return {
        "flat": flat,
        "window": flat[3:-5],
        "weight": torch.nn.Parameter(torch.randn(700_001).bfloat16()),
        "transposed": torch.randn(600, 600).T,
        "conjugate": waves[0].conj(),
        "negative": torch._neg_view(torch.randn(300_000)),
        "inferred": inferred,
        "float8": torch.randn(1 << 20).to(torch.float8_e4m3fn),
        "linear": torch.nn.Linear(600, 600),
    }


def test_large_tensors_are_resumed_in_their_own_memory():
    saved, live = large_tensors(0), large_tensors(1)
    (manager := CheckpointManager("run")).save(saved, 1).result()
    outside, weight = live["flat"].numpy(), live["linear"].weight
    address, clone, before = weight.data_ptr(), live["weight"]._lazy_clone(), live["weight"].clone()
    loss = live["weight"].square().sum()
    assert manager.restore(live) == 1
    for name in saved.keys() - {"linear"}:
        assert torch.equal(live[name].to(torch.complex64), saved[name].to(torch.complex64)), name
    assert torch.equal(weight, saved["linear"].weight)
    assert np.array_equal(outside, saved["flat"].numpy())
    assert torch.equal(clone, before)
    assert weight.data_ptr() == address
    assert weight.untyped_storage().resizable()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def resumed(saved, live, **options):
    with CheckpointManager(tempfile.mkdtemp(dir=".")) as manager:
        manager.save(saved, step=1)
        manager.restore(live, **options)
    return live


def test_a_state_dict_and_a_pytree_fill_each_other():
    def build():
        return torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))

    def tree(model):
        return {at: dict(layer.state_dict()) for at, layer in model.named_children()}

    saved = build()
    for state in tree(saved), {"module": tree(saved)}:
        assert_same(resumed(state, build()).state_dict(), saved.state_dict())
    assert_same(resumed(saved, tree(build())), tree(saved))
    assert_same(resumed(tree(saved), build()[:1], allow_extra=True).state_dict(), saved[:1].state_dict())
    with pytest.raises(restore.MismatchError, match="nothing takes the tensor '1"):
        resumed(tree(saved), build()[:1])


def test_an_objects_state_may_hold_tensors_that_deepcopy_refuses():
    for make in torch.Tensor.to_sparse_csr, lambda each: each.requires_grad_() * 1:
        live = resumed(*({"o": Holder(make(torch.eye(2) * scale))} for scale in (3, 1)))
        assert_same(next(iter(vars(live["o"]).values())).to_dense(), torch.eye(2) * 3)


def test_an_expanded_tensor_is_refused_before_anything_changes():
    def build(value):
        (module := torch.nn.Module()).register_buffer("first", torch.full([1], value))
        module.register_buffer("wide", torch.full([1], value).expand(3))
        return module

    for as_state in lambda module: module, lambda module: dict(module.named_buffers()):
        with pytest.raises(restore.MismatchError, match="'wide' is expanded"):
            resumed(as_state(build(1)), as_state(live := build(0)))
        assert live.first == 0


def test_numpy_arrays_that_share_memory_still_do():
    def build(array):
        return {"whole": array, "tied": array, "view": array.T[::-1, 1:]}

    live = resumed(build(saved := np.arange(6.0).reshape(2, 3)), build(np.zeros((2, 3))))
    live["whole"] += 1
    np.testing.assert_equal(live, build(saved + 1))
    apart = {"a": np.ones(2), "b": np.zeros(2)}
    with pytest.raises(savedmodel.MismatchError, match="share memory"):
        resumed(apart, dict.fromkeys("ab", np.zeros(2)))


def test_optax_moments_that_grew_wider_are_not_rounded():
    def arranged(state):  # as Optax makes it, on the host, and as NNX keeps it
        return {"adam": state, "host": jax.device_get(state), "opt_state": state[0]._asdict()}

    adam, params = optax.adam(0.1), jnp.ones(2, jnp.bfloat16)
    grown = arranged(adam.update(jnp.full(2, 1.001), adam.init(params))[1])
    like = {"params": params, **arranged(adam.init(params))}
    with CheckpointManager("run") as manager:
        manager.save({"params": params, **grown}, step=1)
        manager.restore(resumed := jax.tree.map(lambda each: each.copy(), like))
        results = [resumed, manager.load(like=like)]
        manager.save({"params": jnp.ones(2), **grown}, step=2)
        with pytest.raises(savedmodel.MismatchError, match=r"'params' is bfloat16.*narrow=True"):
            manager.load(like=like)
        results.append(manager.load(like=like, narrow=True))
    for result in results:
        assert result.pop("params").dtype == jnp.bfloat16
        for own, saved in zip(jax.tree.leaves(result), jax.tree.leaves(grown), strict=True):
            np.testing.assert_array_equal(own, saved, strict=True)


def test_a_rename_onto_a_saved_name_is_refused():
    model, own = torch.nn.ModuleDict({"a": torch.nn.Module()}), savedmodel.Module()
    model.a.register_buffer("w", torch.zeros(1, dtype=torch.float64))
    own.a = {"w": savedmodel.Variable(np.zeros(1))}
    first, second = np.ones(1), np.full(1, 2.0)
    with CheckpointManager("run") as manager:
        for step, saved in enumerate(
            [{"a.w": first, "b.w": second}, {"a": {"w": first}, "b": {"w": second}}]
        ):
            manager.save(saved, step=step)
            for state in model, own, {"a": {"w": np.zeros(1)}}:
                with pytest.raises(savedmodel.MismatchError, match=r"one name 'a\.w'"):
                    manager.restore(state, rename={"b.w": "a.w"}, allow_extra=True)
