"""What each of four ranks runs, for `test_sharded.py`. The oracle is the whole model, on every rank."""

import copy
import itertools
import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

import formats
import savedmodel.torch
from formats.errors import ChecksumError, MismatchError
from formats.layout.boxes import tiles
from formats.storage.local import LocalFile
from restore.frameworks import shards_of
from tests.formats.handmade import flip_bit

LINE, GRID = init_device_mesh("cpu", (4,)), init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
INPUT = torch.linspace(-1, 1, 21).reshape(3, 7)


def network(seed=0):
    """Of four ranks, two hold none of the last layer's two rows."""
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(7, 12), nn.Linear(12, 7), nn.BatchNorm1d(7), nn.Linear(7, 2)).eval()


def shard(model, layout="fsdp"):
    mesh = LINE if layout == "fsdp" else GRID
    if layout in ("tp", "both"):
        parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
    if layout != "tp":
        for module in (model[0], model):
            fully_shard(module, mesh=mesh["dp"] if layout == "both" else mesh)
    return model


def by_rank_0(action, *args):
    dist.barrier()
    if dist.get_rank() == 0:
        action(*args)
    dist.barrier()


def assert_holds(model, expected):
    found = {name: x.full_tensor() if isinstance(x, DTensor) else x for name, x in model.state_dict().items()}
    torch.testing.assert_close(found, dict(expected.state_dict()), rtol=0, atol=0)


def holder(**tensors):
    return nn.ParameterDict({name: nn.Parameter(each) for name, each in tensors.items()})


def test_each_layout_is_filled_from_each_format_however_it_was_built():
    whole = network(1)
    by_rank_0(formats.write, "m.safetensors", whole.state_dict())
    by_rank_0(torch.save, whole.state_dict(), "m.pt")
    dcp.save(shard(network(1), "both").state_dict(), checkpoint_id="dcp")
    sources = itertools.cycle(["m.safetensors", "m.pt", "dcp", "m.pt"])
    for layout, built in itertools.product(["fsdp", "hybrid", "tp", "both"], ["used", "meta", "to_empty"]):
        model = shard(network() if built == "used" else network().to("meta"), layout)
        if built == "used":
            model(INPUT)  # which leaves the root's parameters gathered
        elif built == "to_empty":
            model.to_empty(device="cpu")
        savedmodel.torch.load(model, next(sources)).result()
        torch.testing.assert_close(output := model(INPUT), whole(INPUT))
        output.sum().backward()
        assert all(each.grad is not None for each in model.parameters())
        assert_holds(model, whole)


def test_every_pair_of_placements_gets_its_boxes():
    whole = torch.arange(55.0).reshape(11, 5)
    pairs = itertools.product([Shard(0), Shard(1), Replicate(), _StridedShard(0, split_factor=2)], repeat=2)
    meshes = [*((GRID, each) for each in pairs), (DeviceMesh("cpu", [1, 2]), [Shard(0)])]
    expected = {f"w{n}": distribute_tensor(whole, *each, src_data_rank=None) for n, each in enumerate(meshes)}
    by_rank_0(formats.write, "m", {name: whole.bfloat16() for name in expected})
    model = holder(
        **{f"w{n}": distribute_tensor(whole * 0, *x, src_data_rank=None) for n, x in enumerate(meshes)}
    )
    savedmodel.torch.load(model, "m")
    for name, each in expected.items():
        assert torch.equal(model[name].to_local(), each.to_local())
        firsts = [None] * 4
        dist.all_gather_object(firsts, [x.box for x in shards_of(each).shards if x.replica == 0])
        assert tiles(itertools.chain(*firsts), (11, 5))


def test_a_rank_reads_and_checks_only_its_rows():
    whole, sizes, read = torch.ones(1024, 512), [], LocalFile.read_into
    by_rank_0(formats.write, "m", {"w": whole})
    by_rank_0(flip_bit, Path("m"), "w", -1)
    model = holder(w=distribute_tensor(whole * 0, LINE, [Shard(0)]))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LocalFile, "read_into", lambda *args: sizes.append(len(args[1])) or read(*args))
        if dist.get_rank() == 3:
            with pytest.raises(ChecksumError):
                savedmodel.torch.load(model, "m")
        else:
            savedmodel.torch.load(model, "m")
    assert whole.nbytes / 4 <= sum(sizes) < whole.nbytes / 3.9
    assert bool(model["w"].to_local().any()) == (dist.get_rank() != 3)


def test_an_empty_model_takes_a_dtype_and_own_code_runs():
    def double(module, state, prefix, *_):
        state[f"{prefix}weight"] = state[f"{prefix}weight"] * 2

    whole = network(1)
    by_rank_0(formats.write, "m", whole.state_dict())
    whole[1].weight.data *= 2
    for model, dtype in ((network().to("meta"), torch.bfloat16), (network(), None)):
        model[1].register_load_state_dict_pre_hook(double)
        savedmodel.torch.load(shard(model), "m", dtype).result()
        expected = copy.deepcopy(whole).to(dtype)
        assert torch.equal(model(INPUT.to(dtype)), expected(INPUT.to(dtype)))
        assert_holds(model, expected)


def test_what_cannot_be_filled_is_refused():
    by_rank_0(formats.write, "m", dict(list(network(1).state_dict().items())[1:]) | {"w": torch.ones(2)})
    model, partial = shard(network()), DTensor.from_local(torch.ones(2), LINE, [Partial()])
    for call, words in (
        (lambda: savedmodel.torch.load(model, "m", "bfloat16", strict=False), "keeps its dtype"),
        (lambda: savedmodel.torch.swap(model, "m", strict=False), "cannot be swapped"),
        (lambda: savedmodel.torch.load(holder(w=partial), "m", strict=False), "Redistribute"),
    ):
        with pytest.raises(MismatchError, match=words):
            call()
    assert_holds(model, network())
    with pytest.raises(MismatchError, match=r"0\.weight"):
        savedmodel.torch.load(shard(network().to("meta")).to_empty(device="cpu"), "m", strict=False)


def test_a_tied_transformers_model():
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=33, tie_word_embeddings=True, **sizes)
    torch.manual_seed(0)
    whole, ids = transformers.LlamaForCausalLM(config).eval(), torch.arange(5)[None]
    by_rank_0(formats.write, "m.safetensors", {x: y.detach() for x, y in whole.named_parameters()})
    with savedmodel.torch.empty_parameters():
        model = transformers.LlamaForCausalLM(config).eval()
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=LINE)
    savedmodel.torch.load(model, "m.safetensors").result()
    assert torch.equal(model(ids).logits, whole(ids).logits)


def trained(seed, layout):
    model = shard(network(seed), layout)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01 * (1 + seed), foreach=False)
    model(INPUT).sum().backward()
    optimizer.step()
    weights, moments = get_state_dict(model, optimizer)
    return model, optimizer, {"model": weights, "optimizer": moments, "step": seed}


def test_the_verified_reader_resumes_as_dcp_does():
    dcp.save(trained(1, "fsdp")[2], checkpoint_id="dcp")
    (model, optimizer, ours), theirs = trained(0, "both"), trained(0, "both")[2]
    dcp.load(ours, storage_reader=savedmodel.torch.VerifiedReader("dcp"))
    dcp.load(theirs, checkpoint_id="dcp")
    set_state_dict(model, optimizer, model_state_dict=ours["model"], optim_state_dict=ours["optimizer"])
    assert (ours["step"], optimizer.param_groups[0]["lr"]) == (1, 0.02)
    ours, theirs = (torch.utils._pytree.tree_leaves(each) for each in (ours, theirs))
    for pair in zip(ours, theirs, strict=True):
        first, second = (x.to_local() if isinstance(x, DTensor) else x for x in pair)
        assert torch.equal(first, second) if isinstance(first, torch.Tensor) else first == second


class Touch:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_the_verified_reader_finds_damage_and_runs_no_code():
    def load(state):
        dcp.load(state, storage_reader=savedmodel.torch.VerifiedReader("dcp"))

    def change_the_note():
        for path in Path("dcp").glob("*.distcp"):
            path.write_bytes(path.read_bytes().replace(b"a short note", b"a shirt note"))

    dcp.save(
        {
            "w": torch.ones(50),
            "note": (torch.tensor(list(b"a short note"), dtype=torch.uint8),),
            "code": Touch(),
        },
        checkpoint_id="dcp",
    )
    by_rank_0(flip_bit, Path("dcp"), "w")
    with pytest.raises(dcp.CheckpointException, match="checksum"):
        load({"w": (old := torch.zeros(50))})
    with pytest.raises(dcp.CheckpointException, match="run code"):
        load({"code": 0})
    by_rank_0(change_the_note)
    with pytest.raises(dcp.CheckpointException, match="damaged"):
        load({"note": ()})
    assert not old.any()
    assert not Path("ran").exists()


def test_each_rank_gets_its_own_value_of_a_save_without_collectives():
    dcp.save(
        {"position": dist.get_rank() + 10, "w": torch.ones(2)}, checkpoint_id="dcp", use_collectives=False
    )
    dist.barrier()
    dcp.load(state := {"position": 0}, storage_reader=savedmodel.torch.VerifiedReader("dcp"))
    assert state == {"position": dist.get_rank() + 10}


def test_a_dcp_that_lacks_its_last_rank_is_refused():
    def remove(pattern):
        for path in Path().glob(pattern):
            path.unlink()

    for name, collectives in (("together", True), ("apart", False)):
        dcp.save(trained(1, "fsdp")[2], checkpoint_id=name, use_collectives=collectives)
        by_rank_0(remove, f"{name}/__{dist.get_world_size() - 1}*")
        with pytest.raises((dcp.CheckpointException, formats.CheckpointError), match="missing|no such file"):
            savedmodel.torch.VerifiedReader(name).read_metadata()
    dcp.save({"position": dist.get_rank()}, checkpoint_id="own", use_collectives=False)
    by_rank_0(remove, "own/__[1-9]*")
    with pytest.raises(dcp.CheckpointException, match="rank 3 are missing"):
        dcp.load({"position": -1}, storage_reader=savedmodel.torch.VerifiedReader("own"))


def test_an_empty_model_resumes_by_the_advice_of_its_refusal():
    def state_of(model):
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters(), 0.1)}

    def step(state):
        (loss := state["model"](INPUT).square().sum()).backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        return loss.item()

    def build():
        return nn.Sequential(nn.Linear(7, 12), nn.Linear(12, 2))

    torch.manual_seed(0)
    step(saved := state_of(fully_shard(build(), mesh=LINE)))
    with torch.device("meta"):
        plain, sharded = build(), build()
    empty = state_of(fully_shard(sharded, mesh=LINE))
    with savedmodel.CheckpointManager("run", distributed=True) as manager:
        manager.save(saved, 1).result()
        for state, advice in (state_of(plain), "Build the model with memory"), (empty, "to_empty"):
            with pytest.raises(MismatchError, match=advice):
                manager.restore(state)
        sharded.to_empty(device="cpu")
        manager.restore(empty)
    assert [step(empty) for _ in range(3)] == [step(saved) for _ in range(3)]
