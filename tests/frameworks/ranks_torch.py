"""`CheckpointManager(distributed=...)` on four ranks of gloo. Smaller jobs are groups of the first few."""

import functools
import os
import random
from collections import OrderedDict
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DeviceMesh, DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import formats
import savedmodel
import savedmodel.torch
from formats.writing import parts
from savedmodel import CheckpointManager
from savedmodel.training import ranks
from tests.formats.samples import flip


@functools.cache
def first(count):
    """The mesh of the first ranks, or None on the others. All must call this."""
    mesh = DeviceMesh("cpu", list(range(count)))
    return mesh if dist.get_rank() < count else None


@functools.cache
def square():
    return DeviceMesh("cpu", [[0, 1], [2, 3]], mesh_dim_names=("data", "model"))


def manager_on(mesh=None, directory="run", **options):
    return CheckpointManager(directory, distributed=mesh.get_group() if mesh else True, **options)


def whole(value):
    if isinstance(value, dict):
        return {key: whole(each) for key, each in value.items()}
    return (value.full_tensor() if isinstance(value, DTensor) else value).clone()


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def shared(value):
    """Rank 0's."""
    dist.broadcast_object_list(box := [value])
    return box[0]


def network(seed):
    """Its 7 rows are cut unevenly, and its last layer's single row leaves most ranks empty."""
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 7), nn.Linear(7, 1))


def tensor_parallel(model, mesh):
    return parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})


def columns(parameter):
    return Shard(parameter.ndim - 1 if parameter.shape[-1] % 2 == 0 else 0)


LAYOUTS = {
    "one process": (1, lambda model, mesh: model),
    "rows on 2": (2, lambda model, mesh: fully_shard(model, mesh=mesh)),
    "rows on 3": (3, lambda model, mesh: fully_shard(model, mesh=mesh)),
    "rows on 4": (4, lambda model, mesh: fully_shard(model, mesh=mesh)),
    "columns": (2, lambda model, mesh: fully_shard(model, mesh=mesh, shard_placement_fn=columns)),
    "DDP": (
        3,
        lambda model, mesh: nn.parallel.DistributedDataParallel(model, process_group=mesh.get_group()),
    ),
    "TP": (2, tensor_parallel),
    "HSDP": (4, lambda model, _: fully_shard(model, mesh=square())),
    "FSDP and TP": (
        4,
        lambda model, _: fully_shard(tensor_parallel(model, square()["model"]), mesh=square()["data"]),
    ),
}


def training(layout, seed, optimizer=torch.optim.AdamW):
    """A manager and a state, or None on a rank that takes no part."""
    square()
    count, wrap = LAYOUTS[layout]
    if not (mesh := first(count)):
        return None
    model = wrap(network(seed), mesh)
    optimizer = optimizer(model.parameters(), lr=0.1, foreach=False)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    manager = manager_on(mesh) if count > 1 else CheckpointManager("run")
    return manager, {"model": model, "optimizer": optimizer, "scheduler": scheduler, "epoch": seed}


def train(state):
    state["model"](torch.arange(12.0).view(2, 6) / 9).square().sum().backward()
    state["optimizer"].step()
    state["optimizer"].zero_grad()
    state["scheduler"].step()


def values(state):
    optimizer = state["optimizer"]
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    states = [getattr(optimizer, "optim", optimizer).state.get(each, {}) for each in parameters]
    if isinstance(optimizer, ZeroRedundancyOptimizer):
        dist.all_gather_object(ranks := [None] * optimizer.world_size, states, optimizer.process_group)
        states = [next(filter(None, each), {}) for each in zip(*ranks, strict=True)]
    return [
        [whole({"value": x.detach(), **own}) for x, own in zip(parameters, states, strict=True)],
        [optimizer.param_groups[0]["lr"], state["epoch"]],
    ]


def save_trained(layout, step, **options):
    """The values at the save, and after one more step."""
    found = None
    if run := training(layout, step, **options):
        manager, state = run
        train(state)
        saved, saving = values(state), manager.save(state, step)
        train(state)
        found = saved, values(state)
        assert saving.result().endswith(f"ckpt-{step}")
    return shared(found)


def check_resume(layout, step, saved, later=None, **options):
    if run := training(layout, 99, **options):
        manager, state = run
        assert manager.restore(state) == step
        assert_same(values(state), saved)
        train(state)
        if later:
            assert_same(values(state), later)
    dist.barrier()


def test_two_ranks_resume_in_every_layout():
    saved, later = save_trained("rows on 2", 1)
    for layout in LAYOUTS:
        check_resume(layout, 1, saved, later if layout == "rows on 2" else None)
    savedmodel.torch.load(model := network(9), "run", subtree="model").result()
    assert_same([each.detach() for each in model.parameters()], [each["value"] for each in saved[0]])


def test_every_layout_resumes_as_itself_and_on_three_ranks():
    for step, layout in enumerate(["one process", "columns", "DDP", "TP", "HSDP", "FSDP and TP"], 1):
        saved, later = save_trained(layout, step)
        check_resume(layout, step, saved, later)
        check_resume("rows on 3", step, saved)


def zero(parameters, order=list, **options):
    return ZeroRedundancyOptimizer(order([*parameters]), torch.optim.AdamW, first(3).get_group(), **options)


def test_a_zero_redundancy_optimizer_resumes_as_itself_and_as_a_plain_one():
    saved, later = save_trained("DDP", 1, optimizer=zero)
    assert all("exp_avg" in each for each in saved[0])
    check_resume("DDP", 1, saved, later, optimizer=zero)
    for layout in "one process", "DDP", "rows on 2":
        check_resume(layout, 1, saved)
    backwards = functools.partial(zero, order=lambda each: each[::-1])
    check_resume("DDP", 1, [saved[0][::-1], saved[1]], optimizer=backwards)
    saved, _ = save_trained("rows on 4", 2)
    check_resume("DDP", 2, saved, optimizer=zero)


def test_a_zero_redundancy_optimizer_is_never_saved_in_part():
    if run := training("DDP", 1, zero):
        manager, state = run
        fresh = values(state)
        manager.save(state, 1)
        train(state)
        with pytest.raises(RuntimeError, match="not been consolidated"):
            CheckpointManager("alone").save(state, 1)
        manager.restore(state)
        assert_same(values(state), fresh)


class Factored(torch.optim.SGD):
    """Keeps a sum for each column, as Adafactor does, which PyTorch cannot run on DTensors."""

    def step(self):
        for each in self.param_groups[0]["params"]:
            sums = each.grad.sum(0, keepdim=True).redistribute(placements=[Replicate()])
            self.state[each]["columns"] = self.state[each].get("columns", 0) + sums


def test_an_optimizer_whose_state_has_other_shapes():
    saved, later = save_trained("rows on 2", 1, optimizer=Factored)
    check_resume("rows on 2", 1, saved, later, optimizer=Factored)


class OnLocalTensors(torch.optim.SGD):
    """Works on each rank's own memory, as fused kernels do: a plain momentum, and a DTensor of row sums."""

    @torch.no_grad()
    def step(self):
        for each in self.param_groups[0]["params"]:
            state, grad = self.state[each], each.grad.to_local()
            momentum = state.setdefault("momentum", torch.zeros_like(grad)).add_(grad)
            if each.ndim == 2:
                sums = state.setdefault("rows", torch.zeros_like(each[:, :1])).to_local()
                momentum = momentum / (1 + sums.add_(grad.square().sum(1, keepdim=True)))
            each.to_local().sub_(momentum / 64)


def test_an_optimizer_that_works_on_local_tensors():
    manager, state = training("rows on 4", 1, OnLocalTensors)
    train(state)
    manager.save(state, 1)
    _, resumed = training("rows on 4", 99, OnLocalTensors)
    manager.restore(resumed)
    train(state)
    train(resumed)
    assert_same(values(resumed), values(state))


def test_load_gives_the_layout_of_its_template():
    table = torch.arange(35.0).view(7, 5).bfloat16()
    sharded = distribute_tensor(table, first(4), [Shard(0)])
    outside = DTensor.from_local(table, DeviceMesh("cpu", [1]), [Replicate()])
    empty = distribute_tensor(table[:0], first(4), [Shard(0)])
    manager = manager_on()
    manager.save({"w": sharded, "tied": sharded, "outside": outside, "empty": empty}, 1)
    like = distribute_tensor(torch.zeros(7, 5), square(), [Shard(1), Shard(0)])
    found = manager.load(like={"w": like, "tied": table, "outside": like, "empty": empty})
    assert found["w"].placements == like.placements
    assert_same(
        whole(found), {"w": table.float(), "tied": table, "outside": table.float(), "empty": table[:0]}
    )
    with formats.open("run") as step:
        assert not any(name.startswith("tied") for name in step.tensors)


def test_equal_values_are_stored_once_and_the_ranks_share_that_work():
    state = {f"w{at}": np.full(1 << 14, at, np.float32) for at in range(8)}
    manager_on().save(state, 1).result()
    assert [path.stat().st_size >> 16 for path in Path("run").glob("*.data-*")] == [2] * 4


def own_values(seed):
    return {
        "torch": torch.Generator().manual_seed(seed),
        "python": random.Random(seed),
        "numpy": np.random.default_rng(seed),
        "loader": {"epoch": 3 + seed // 10, "position": seed},
        "losses": [0.5] * seed,
        "large": np.arange(5000) // (4999 - seed),
        "maybe": seed % 2 or None,
    }


def draws(state):
    drawn = torch.rand(1, generator=state["torch"]).item(), state["python"].random(), state["numpy"].random()
    return drawn, state["loader"]["position"], state["losses"], state["large"].sum(), state["maybe"]


def test_values_that_differ_are_stored_for_each_rank():
    rank, manager = dist.get_rank(), manager_on()
    manager.save(state := own_values(rank), 1)
    resumed = own_values(20)
    assert manager.restore(resumed) == 1
    assert draws(resumed) == draws(state)
    assert manager.load()["loader"] == {"epoch": 3, "position": rank}
    if mesh := first(3):
        with pytest.raises(formats.MismatchError, match="'loader.position' differs between the 4") as error:
            manager_on(mesh).restore(resumed := own_values(20))
        assert all(f"'{name}' differs" in str(error.value) for name in state.keys() - {"loader"})
        assert resumed["loader"]["epoch"] == 5
        manager_on(mesh).restore(resumed, allow_missing=True)
        assert (draws(resumed), resumed["loader"]["epoch"]) == (draws(own_values(20)), 3)
    assert CheckpointManager("run").load(allow_missing=True) == {"loader": {"epoch": 3}}


class Holder:
    def __init__(self, **state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def queues(names):
    return OrderedDict((name, {"left": torch.arange(ord(name) % 8)}) for name in names)


def own_queues():
    """tests/data/released-orders holds them too, in an object named loader. Never rewrite that."""
    return queues(["abc", "cb", "", "bca"][dist.get_rank()])


def test_an_object_gets_just_its_ranks_entries_in_their_order():
    manager_on().save({"old": Holder(queues=(own := own_queues()))}, 1).result()
    released = manager_on(directory=Path(__file__).parents[1] / "data" / "released-orders")
    for manager, options in (released, {}), (manager_on(), {"rename": {"old": "loader"}}):
        manager.restore({"loader": (loader := Holder(queues=queues("abc")))}, **options)
        assert list(loader.state["queues"]) == list(own)
        assert_same(loader.state["queues"], own)


def test_the_entries_of_ranks_are_not_united_for_another_number():
    for step, wrap in enumerate([Holder, dict]):
        manager_on().save({"loader": wrap(queues=queues("abcd"[dist.get_rank()]))}, step).result()
        if mesh := first(3):
            with pytest.raises(formats.MismatchError, match="'loader.queues' differs between the 4 ranks"):
                manager_on(mesh).restore({"loader": wrap(queues={})})
        CheckpointManager("run").restore(state := {"loader": wrap(queues=queues("abcd"))})
        assert_same(getattr(state["loader"], "state", state["loader"])["queues"], queues("abcd"))


def layers(names, scale=1.0):
    return {name: torch.full([2], ord(name) * scale) for name in names}


def test_weights_inside_an_object_go_to_the_ranks_that_have_them():
    rank = dist.get_rank()
    manager_on().save({"model": Holder(**layers("abcd"[rank]))}, 1).result()
    for mesh, names in (first(4), "abdc"[rank]), (first(4), "abcd"), (first(3), ["a", "bc", "d", ""][rank]):
        if mesh:
            manager_on(mesh).restore({"model": (model := Holder(**layers(names, 0.0)))})
            assert_same(model.state, layers(names))
    with pytest.raises(formats.MismatchError, match="'model.d' differs between the 4 ranks"):
        CheckpointManager("run").restore({"model": Holder(**layers("abc"))}, allow_missing=True)


def test_another_ranks_floats_never_join_a_ranks_own():
    own = layers("a" if dist.get_rank() > 1 else "ab", 1.0 + dist.get_rank())
    manager_on().save({"replay": Holder(**own)}, 1).result()
    with pytest.raises(formats.MismatchError, match="only other ranks saved 'replay.b'"):
        manager_on().restore({"replay": Holder(**layers("ab"))})
    manager_on().restore({"replay": (replay := Holder(**layers("b" if dist.get_rank() == 1 else "")))})
    assert_same(replay.state, own)


def test_going_back_gives_an_expert_no_other_ranks_moments():
    rank, model = dist.get_rank(), network(dist.get_rank())
    state = {"model": model, "optimizer": (optimizer := torch.optim.AdamW(model.parameters()))}
    for step, used in enumerate([model[: 1 if rank else None], model]):
        used(torch.ones(6)).sum().backward()
        optimizer.step()
        manager_on().save(state, step).result()
    manager_on().restore(state, step=0)
    assert len(optimizer.state_dict()["state"]) == (2 if rank else 6)


def test_an_object_that_hides_a_new_sharded_optimizer_is_refused():
    def hidden(state):
        return {"trainer": Holder(**{name: state[name].state_dict() for name in ("model", "optimizer")})}

    manager, state = training("rows on 4", 1)
    train(state)
    manager.save(hidden(state), 1)
    assert manager.restore(hidden(state)) == 1
    with pytest.raises(formats.MismatchError, match="exp_avg' was sharded.*into the state themselves"):
        manager.restore(hidden(training("rows on 4", 99)[1]))
    assert manager.restore({"trainer": Holder(model=state["model"].state_dict())}, allow_extra=True) == 1


def test_batch_statistics_are_each_ranks_own_or_else_the_firsts():
    def build():
        return nn.Sequential(nn.BatchNorm1d(2))

    model = fully_shard(build(), mesh=first(4))
    model(torch.full([4, 2], 1.0 + dist.get_rank())).sum().backward()
    manager_on().save({"model": model}, 1).result()
    manager_on().restore({"model": (same := fully_shard(build(), mesh=first(4)))})
    assert_same(same[0].running_mean, model[0].running_mean)
    CheckpointManager("run").restore({"model": (resumed := build())})
    savedmodel.torch.load(loaded := build(), "run", subtree="model").result()
    assert_same([resumed[0].running_mean, loaded[0].running_mean], [shared(model[0].running_mean)] * 2)


def released_state():
    """What tests/data/released-ranks holds, with version 4 of the note. Never rewrite that."""
    rank = dist.get_rank()
    table = distribute_tensor(torch.arange(12.0).view(4, 3), first(4), [Shard(0)])
    return {"table": table, "epoch": 3, "position": rank % 3, f"stage{rank // 2}": np.arange(rank // 2 + 1)}


def test_a_released_step_resumes():
    like = released_state() | {"table": released_state()["table"] * 0, "position": -1}
    found = manager_on(directory=Path(__file__).parents[1] / "data" / "released-ranks").load(like=like)
    assert_same(whole(found.pop("table")), torch.arange(12.0).view(4, 3))
    assert repr(found) == repr({key: x for key, x in released_state().items() if key != "table"})


def test_replicas_that_have_drifted_each_come_back():
    local = torch.full([2], float(dist.get_rank() % 3))
    state = {"w": DTensor.from_local(local.clone(), square(), [Replicate(), Shard(0)])}
    manager_on().save(state, 1).result()
    state["w"].zero_()
    manager_on().restore(state)
    assert_same(state["w"].to_local(), local)


def test_the_buffers_of_ddp_are_those_of_rank_0():
    model = nn.parallel.DistributedDataParallel(nn.BatchNorm1d(2))
    model(torch.full([4, 2], 1.0 + dist.get_rank()))
    manager_on().save({"model": model}, 1).result()
    CheckpointManager("run").restore({"model": (alone := nn.BatchNorm1d(2))})
    assert_same(alone.running_mean, shared(model.module.running_mean))


def stage(names, seed, mesh=None):
    torch.manual_seed(seed)
    model = nn.Sequential(OrderedDict((name, nn.Linear(2, 3)) for name in names))
    optimizer = torch.optim.Adam((fully_shard(model, mesh=mesh) if mesh else model).parameters())
    for parameter in model.parameters() if seed < 99 else ():
        parameter.grad = parameter.detach() * 2
    optimizer.step()
    return {"model": model, "optimizer": optimizer, "epoch": seed // 99}


def by_name(state):
    held = state["model"].named_parameters()
    return {name: whole({"value": x.detach(), **state["optimizer"].state[x]}) for name, x in held}


def test_pipeline_stages_hold_different_keys():
    rank, mesh, manager = dist.get_rank(), square()["model"], manager_on()
    names = ["a", "bc"][rank // 2]
    manager.save(state := stage(names, rank // 2, mesh), 1)
    dist.all_gather_object(stages := [None] * 4, by_name(state))
    saved = stages[0] | stages[2]
    for layout, own_mesh in (names, mesh), (["ab", "c"][rank // 2], mesh), (["a", "b", "c", "a"][rank], None):
        resumed = stage(layout, 99, own_mesh)
        assert manager.restore(resumed) == 1
        assert_same(by_name(resumed), {name: x for name, x in saved.items() if name[0] in layout})
    CheckpointManager("run").restore(resumed := stage("cab", 99))
    assert_same(by_name(resumed), saved)
    with pytest.raises(formats.MismatchError, match="model.c.weight"):
        manager.restore(stage("ab"[rank // 2], 99))


def test_stages_may_use_the_same_names():
    number, mesh = dist.get_rank() // 2, square()["model"]
    manager_on().save(state := stage("a", number, mesh), 1).result()
    manager_on().restore(resumed := stage("a", 99, mesh))
    assert_same(by_name(resumed), by_name(state))


def test_a_state_that_is_gathered_on_rank_0():
    weights = network(0).state_dict()
    manager_on().save({"model": {} if dist.get_rank() else weights}, 1).result()
    CheckpointManager("run").restore({"model": (model := network(1))})
    assert_same(model.state_dict(), weights)
    with pytest.raises(formats.MismatchError, match="no value to save, on any rank"):
        manager_on().save({"model": {}}, 2).result()


def test_our_own_modules():
    def module(value):
        made = savedmodel.Module()
        made.w = savedmodel.Variable(np.float32(value))
        return made

    rank, manager = dist.get_rank(), manager_on()
    manager.save({"rank": rank, "model": module(5), "last": rank % 2}, 1)
    manager.save(module(6), 2)
    manager.restore(state := {"rank": 9, "model": module(0), "last": 9}, step=1)
    assert (state["rank"], state["model"].w.numpy(), state["last"]) == (rank, 5, rank % 2)
    assert (manager.restore(state["model"]), state["model"].w.numpy()) == (2, 6)
    with pytest.raises(formats.UnsupportedError, match="differ in a savedmodel.Module"):
        manager.save(module(rank), 3).result()


def rows(value):
    """Each rank's part is its own number plus `value`."""
    return {"w": DTensor.from_local(torch.full([1, 4096], value + dist.get_rank()), first(4), [Shard(0)])}


def test_all_pass_over_damage_that_one_finds():
    with manager_on() as manager:
        manager.save(rows(10.0), 1)
        manager.save(rows(20.0), 2)
    if dist.get_rank() == 0:
        flip(Path("run/ckpt-2.data-00002-of-00004"), np.full(4096, 22, np.float32).tobytes())
    dist.barrier()
    state = rows(0.0)
    with pytest.raises(formats.CorruptCheckpointError):
        manager.restore(state, step=2)
    assert_same(whole(state), whole(rows(0.0)))
    with pytest.warns(RuntimeWarning, match="passing over step 2"):
        assert manager.restore(state) == 1
    assert_same(whole(state), whole(rows(10.0)))


class Picky:
    value = 0

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        if state["value"] and dist.get_rank() == 3:
            raise ValueError("not here")
        self.value = state["value"]


def test_nothing_changes_if_one_rank_refuses():
    manager_on().save(rows(10.0) | {"picky": {"value": 1}}, 1).result()
    with pytest.raises(formats.MismatchError, match="not here"):
        manager_on().restore(state := rows(0.0) | {"picky": Picky()})
    assert state.pop("picky").value == 0
    assert_same(whole(state), whole(rows(0.0)))
    with pytest.raises(formats.MismatchError, match="rank 0 restores"):
        manager_on().restore(state, step=dist.get_rank())


def test_a_failure_on_one_rank_reaches_all_and_the_last_step_stays():
    rank, manager = dist.get_rank(), manager_on(keep=1)
    manager.save(rows(10.0), 1).result()
    with pytest.raises(formats.UnsupportedError, match="this object cannot be saved"):
        manager.save(rows(20.0) | {"bad": object() if rank == 2 else 0}, 2).result()
    write = mock.Mock(side_effect=OSError("disk full")) if rank == 1 else parts.write_part
    with mock.patch.object(parts, "write_part", write), pytest.raises(Exception, match="disk full"):
        manager.save(rows(20.0), 2).result()
    with pytest.raises(formats.CheckpointExistsError, match="overwrite=True"):
        manager.save(rows(20.0), 1).result()
    with pytest.raises(formats.MismatchError, match="all must save to one directory"):
        manager_on(directory=f"run{rank}").save(rows(20.0), 2).result()
    with pytest.raises(formats.UnsupportedError, match="Redistribute"):
        manager.save({"w": DTensor.from_local(torch.ones(1), first(4), [Partial()])}, 2)
    state = rows(0.0)
    assert manager.restore(state) == 1
    assert_same(whole(state), whole(rows(10.0)))
    manager.save(rows(30.0), 1, overwrite=True).result()
    manager.save(rows(20.0), 2).result()
    assert len(os.listdir("run")) == 6


def test_a_rank_that_never_calls_or_skips_a_step():
    rank = dist.get_rank()
    if rank != 3:
        with pytest.raises(formats.StorageError, match="did not answer within 0.2 s"):
            manager_on(timeout=0.2).save(rows(10.0), 101).result()
    dist.barrier()
    manager = manager_on()
    skipped = None if rank == 3 else manager.save(rows(10.0), 102)
    manager.save(rows(20.0), 103).result()
    assert not skipped or "rank 3 has gone on to step 103" in str(skipped.exception())
    assert manager.steps == [103]


def restart():
    """As under `torchrun --max-restarts`: the ranks know nothing, and the store has all that they left."""
    dist.barrier()
    ranks._jobs.clear()


def test_a_restarted_job_ignores_the_messages_of_the_last():
    rank = dist.get_rank()
    restart()
    manager_on().save(rows(10.0), 1).result()
    if rank:
        assert manager_on(timeout=0.05).save({"w": torch.zeros(1), "position": 0}, 2).exception()
    restart()
    manager, state = manager_on(timeout=60), {"w": torch.full([1], float(rank)), "position": rank}
    saving = manager.save(state, 2) if rank else None  # these find the last rank 0's token
    dist.barrier()
    (saving or manager.save(state, 2)).result()
    assert_same(manager.load(like=state), state)


def test_an_error_in_the_first_call_of_a_job_reaches_all():
    for culprit in 0, 2:
        restart()
        with pytest.raises(formats.UnsupportedError, match="this object cannot be saved"):
            manager_on(timeout=60).save({"bad": object() if dist.get_rank() == culprit else 0}, 1).result()


def test_one_failure_costs_one_step_and_is_raised_once_on_each_rank():
    manager, errors = manager_on(max_pending=1), []
    for step in range(1, 5):
        try:
            manager.save({"w": object() if (step, dist.get_rank()) == (1, 2) else 0}, step)
        except formats.UnsupportedError as error:
            errors.append(error)
    manager.close()
    assert (manager.steps, len(errors)) == ([2, 3, 4], 1)


def test_saves_leave_the_training_group_alone_and_keep_milestones():
    with manager_on(keep=1, keep_every=4, keep_best=("loss", "min")) as manager:
        for step in range(1, 7):
            loss = abs(step - 2) + (dist.get_rank() == 0) * (step == 2) * 3  # only the mean is least at 2
            saving = manager.save(rows(float(step)), step, metrics={"loss": loss})
            dist.all_reduce(total := torch.tensor([step]))
            assert total == 4 * step
    assert (saving.done(), manager.steps, manager.best) == (True, [2, 4, 6], 2)


def test_restore_async():
    import asyncio

    state = rows(0.0)
    assert asyncio.run(manager_on().restore_async(state)) is None
    manager_on().save(rows(10.0), 1).result()
    assert asyncio.run(manager_on().restore_async(state)) == 1
    assert_same(whole(state), whole(rows(10.0)))


def test_without_distributed_the_errors_say_what_to_pass():
    manager, advice = CheckpointManager("run"), "distributed=True"
    with pytest.raises(formats.UnsupportedError, match=advice):
        manager.save(rows(1.0), 1)
    with pytest.raises(savedmodel.DeclarationError, match=advice):
        manager.save({"model": {}}, 1)
    failure = manager.save({"w": torch.ones(4, 4096)}, 1, overwrite=True).exception()
    dist.all_gather_object(refusals := [None] * 4, advice in str(failure))
    assert sum(refusals) == 3
    for call in manager.restore, lambda state: manager.load(like=state):
        with pytest.raises(formats.UnsupportedError, match=advice):
            call(rows(0.0))


def save_columns(directory, dtypes):
    column = torch.full([2, 1], dist.get_rank())
    state = {x: DTensor.from_local(column.to(getattr(torch, x)), first(4), [Shard(1)]) for x in dtypes}
    manager_on(directory=directory).save(state | {"position": dist.get_rank()}, 1).result()


def begin_the_manuals_run(directory):
    model = fully_shard(nn.Linear(64, 64), mesh=first(4))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(64)).sum().backward()
    optimizer.step()
    manager_on(directory=directory).save({"model": model, "optimizer": optimizer}, 1).result()


def resume_from_a_bucket(url, environment):
    with mock.patch.dict(os.environ, environment), manager_on(directory=url, keep=1) as manager:
        manager.save(rows(10.0), 1)
        manager.save(rows(20.0) | {"position": dist.get_rank()}, 2)
        state = rows(0.0) | {"position": -1}
        assert manager.restore(state) == 2
    assert state.pop("position") == dist.get_rank()
    assert_same(whole(state), whole(rows(20.0)))
