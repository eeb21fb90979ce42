"""`savedmodel.torch`."""

import copy
import functools
import pickle
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch
import torch
from torch import nn

import formats
import restore
import savedmodel
from restore.testing import held
from savedmodel.torch import empty_parameters, load, swap
from savedmodel.torch import loading as loading_module
from tests.frameworks.tensors import IDS, Net, assert_same
from tests.savedmodel.service.harness import Server, publish

PATIENCE = 60


def empty_net():
    with empty_parameters():
        return Net().eval()


def is_mapped(tensor, label):
    lines = Path("/proc/self/maps").read_text().splitlines()
    spans = (line.split()[0].split("-") for line in lines if label in line)
    return any(int(low, 16) <= tensor.data_ptr() < int(high, 16) for low, high in spans)


def test_an_empty_model_answers_at_once_and_ends_plain():
    source, model = Net().eval(), empty_net()
    assert all(each.is_meta for each in model.parameters()) and not model.positions.is_meta
    torch.save(source.state_dict(), "model.pt")
    parameters = list(model.parameters())
    loading = load(model, "model.pt")
    assert_same(model(IDS), source(IDS))
    assert loading.result().keys() == source.state_dict().keys()
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert all(type(each) is nn.Parameter and not vars(each) and each.requires_grad for each in parameters)
    assert all(type(each) is torch.Tensor for each in model.buffers())
    assert model.head.weight is model.embed.weight
    assert_same(model.state_dict(), source.state_dict())


ROUTES = {
    "call": lambda layer: layer(torch.eye(3)).T,
    "state_dict": lambda layer: layer.state_dict()["weight"],
    "data": lambda layer: layer.weight.data,
    "list": lambda layer: torch.cat([layer.weight]),
    "namedtuple": lambda layer: torch.cat(namedtuple("Parts", "only")(layer.weight)),
    "keyword": lambda layer: torch.add(torch.zeros(3, 3), other=layer.weight),
    "copy_": lambda layer: torch.zeros(3, 3).copy_(layer.weight),
    "foreach": lambda layer: torch._foreach_mul([layer.weight], 1)[0],
    "tolist": lambda layer: torch.tensor(layer.weight.tolist()),
    "constructor": lambda layer: torch.tensor(layer.weight.requires_grad_(False)),
    "vmap": lambda layer: torch.vmap(torch.clone)(layer.weight),
    "script": lambda layer: torch.jit.script(layer)(torch.eye(3)).T,
    "Parameter": lambda layer: nn.Parameter(layer.weight),
    "deepcopy": lambda layer: copy.deepcopy(layer).weight,
    "pickle": lambda layer: pickle.loads(pickle.dumps(layer)).weight,
    "to": lambda layer: layer.double().weight.float(),
    "compile": lambda layer: torch.compile(layer, backend="eager")(torch.eye(3)).T,
}


def test_every_route_waits():
    weight = torch.randn(3, 3)
    for name, route in ROUTES.items():
        layer = nn.Linear(3, 3, bias=False)
        with ThreadPoolExecutor() as pool, held({"weight": weight}) as source:
            load(layer, source)
            seen = pool.submit(route, layer)
            source.wait_for("weight", PATIENCE)
            assert not seen.done(), name
            source.release()
            assert_same(seen.result(PATIENCE), weight)


def test_a_route_that_cannot_wait_raises():
    layer, other = nn.Linear(3, 3, bias=False), torch.zeros(3, 3)
    with held({"weight": torch.ones(3, 3)}) as source:
        load(layer, source)
        for route in lambda: setattr(other, "data", layer.weight), lambda: torch.jit.trace(layer, other):
            with pytest.raises(RuntimeError):
                route()
    assert layer.weight.sum() == 9
    with held({"weight": torch.ones(3, 3)}) as source:
        load(layer, source).cancel()
        with pytest.raises((RuntimeError, restore.RestoreCancelledError)):  # early releases wait here
            torch.utils.dlpack.to_dlpack(layer.weight)


def test_a_use_waits_for_its_parameter_alone():
    source, model = Net().eval(), empty_net()
    with held(source.state_dict()) as held_source:
        loading = load(model, held_source, dtype=torch.float64)
        assert (model.head.weight.shape, model.head.weight.dtype) == ((16, 8), torch.float64)
        assert sum(each.numel() for each in model.parameters()) == sum(x.numel() for x in source.parameters())
        held_source.release("embed.weight")
        assert_same(model.embed(IDS), source.embed(IDS).double())
        assert not loading.done()


def test_an_optimizer_made_before_the_arrival_trains():
    source, model = Net(), empty_net().train()
    with held(source.state_dict()) as held_source:
        load(model, held_source)
        optimizers = [torch.optim.AdamW(each.parameters()) for each in (source, model)]
        optimizers[1].zero_grad()
    for each, optimizer in zip((source, model), optimizers, strict=True):
        each(IDS).square().sum().backward()
        optimizer.step()
    assert_same(model.state_dict(), source.state_dict())


class Double(torch.autograd.Function):
    """`apply` records its input's place in the graph before anything waits for that input."""

    forward = staticmethod(lambda context, x: x * 2)
    backward = staticmethod(lambda context, gradient: gradient * 2)


def test_gradients_and_their_hooks_survive_the_arrival():
    layer, seen = nn.Linear(3, 3, bias=False), []
    layer.weight.register_hook(seen.append)
    with ThreadPoolExecutor() as pool, held({"weight": torch.ones(3, 3)}) as source:
        load(layer, source)
        doubled = pool.submit(Double.apply, layer.weight)
        source.wait_for("weight", PATIENCE)
    doubled.result().sum().backward()
    assert len(seen) == 1 and (layer.weight.grad == 2).all()


def test_a_damaged_parameter_raises_until_the_next_load():
    source, model = Net().eval(), Net(1).eval()
    with held(source.state_dict()) as damaged:
        loading = load(model, damaged)
        damaged.corrupt("attention.out_proj.weight")
        damaged.release()
        for use in loading.result, model.attention.out_proj.state_dict, lambda: model(IDS):
            with pytest.raises(restore.CorruptCheckpointError, match="out_proj.weight"):
                use()
    with held(Net(2).state_dict()) as overtaken:
        earlier = load(model, overtaken)
        formats.write("good", source.state_dict())
        load(model, "good").result()
        overtaken.release()
        earlier.result()
    assert_same(model(IDS), source(IDS))


def test_what_cannot_be_filled_is_one_short_error():
    model, state = Net(1), Net().state_dict()
    before = copy.deepcopy(model.state_dict())
    formats.write("nested", {f"model.{name}": each for name, each in state.items()})
    with pytest.raises(restore.MismatchError, match="(?s)no tensor named.*subtree='model'") as caught:
        load(model, "nested")
    assert len(str(caught.value).splitlines()) < 50
    formats.write("reshaped", state | {"norm.bias": torch.zeros(9)})
    with pytest.raises(restore.MismatchError, match=r"'norm.bias' has shape \(8,\), but is stored as \(9,\)"):
        load(model, "reshaped", strict=False)
    assert_same(model.state_dict(), before)
    with torch.device("meta"):
        meta = Net()
    with pytest.raises(restore.MismatchError, match="'positions' is empty.*empty_parameters"):
        load(meta, "nested", subtree="model")
    formats.write("part", {"embed.weight": state["embed.weight"], "other": torch.ones(1)})
    with pytest.raises(restore.MismatchError, match="no tensor named"):
        load(empty_net(), "part", strict=False)
    formats.write("most", {name: each for name, each in state.items() if name != "norm.bias"})
    with pytest.raises(restore.MismatchError, match="only once they have values"):
        load(empty_net(), "most")
    load(model, "part", strict=False).result()
    assert_same(
        model.state_dict(), before | dict.fromkeys(["embed.weight", "head.weight"], state["embed.weight"])
    )
    load(model, "nested", rename=lambda name: name.removeprefix("model.")).result()
    assert_same(model.state_dict(), state)


def test_either_name_fills_a_tie_and_both_must_agree():
    state = {name: each.clone() for name, each in Net().state_dict().items()}
    for left_out in "embed.weight", "head.weight", None:
        safetensors.torch.save_file(
            {k: v for k, v in state.items() if k != left_out}, f"{left_out}.safetensors"
        )
        load(model := empty_net(), f"{left_out}.safetensors").result()
        assert model.head.weight is model.embed.weight
        assert_same(model.state_dict(), state)
    formats.write("untied", state | {"head.weight": torch.zeros(16, 8)})
    with pytest.raises(restore.MismatchError, match="tied in the model"):
        load(empty_net(), "untied").result()


def test_weights_that_pytorch_derives_are_no_aliases():
    def build():
        rnn = nn.utils.parametrizations.weight_norm(nn.GRU(2, 2), "weight_hh_l0")
        rnn.weight_ih_l0 = nn.Parameter(torch.randn(6, 2))
        return nn.Sequential(nn.utils.spectral_norm(nn.Linear(2, 2)), rnn).eval()

    formats.write("model", (source := build()).state_dict())
    with empty_parameters():
        model = build()
    for fill in load, swap:
        fill(model, "model").result()
        assert_same(model(torch.ones(1, 2))[0], source(torch.ones(1, 2))[0])


def test_declared_dtypes_and_memory_formats_are_kept():
    formats.write("model", (source := nn.Conv2d(3, 4, 2)).state_dict())
    with torch.inference_mode():
        model = nn.Conv2d(3, 4, 2, dtype=torch.bfloat16).to(memory_format=torch.channels_last)
        load(model.requires_grad_(False), "model").result()
    assert model.weight.is_contiguous(memory_format=torch.channels_last) and not model.weight.requires_grad
    assert_same(model.state_dict(), source.bfloat16().state_dict())


def test_weights_that_had_arrived_in_inference_mode_train():
    formats.write("model", nn.Linear(2, 2).state_dict())
    model, derive = nn.Linear(2, 2, device="meta"), loading_module.derive

    def after_arrival(future, sources, *args, **kwargs):
        sources[0].result()
        return derive(future, sources, *args, **kwargs)

    with torch.inference_mode(), mock.patch.object(loading_module, "derive", after_arrival):
        load(model, "model").result()
    model(torch.ones(2, requires_grad=True)).sum().backward()
    assert model.weight.grad.all()


def test_scripted_models_and_compiled_parts_are_filled():
    def build(wrap=lambda layer: layer):
        return nn.Sequential(wrap(nn.Linear(2, 2)))

    compile_ = functools.partial(torch.compile, backend="eager")
    formats.write("plain", (source := build()).state_dict())
    formats.write("compiled", {f"0._orig_mod.{name}": each for name, each in source[0].state_dict().items()})
    for fill, path in (load, "plain"), (swap, "compiled"):
        for model in build(), torch.jit.script(build()), build(compile_):
            fill(model, path).result(PATIENCE)
            assert_same(model(torch.ones(2)), source(torch.ones(2)))


def test_a_mapped_model_shares_the_file_until_it_writes():
    formats.write("mapped.safetensors", state := nn.Linear(100, 100).state_dict())
    load(model := nn.Linear(100, 100, device="meta"), "mapped.safetensors", mmap=True).result()
    assert is_mapped(model.weight, "mapped.safetensors")
    model.weight.data.zero_()
    assert_same(restore.load("mapped.safetensors", framework="torch").result(), state)


def test_weights_that_only_the_file_ties_are_apart_when_mapped():
    torch.save(dict.fromkeys(["0.weight", "1.weight"], torch.ones(100, 100)), "tied.pt")
    model = nn.Sequential(*(nn.Linear(100, 100, bias=False) for _ in range(2)))
    load(model, "tied.pt", mmap=True).result()
    assert is_mapped(model[0].weight, "tied.pt")
    model[0].weight.data.zero_()
    assert model[1].weight.all()


def test_a_model_does_not_share_tensors_that_others_may_write():
    formats.write("model", state := nn.Linear(2, 2).state_dict())
    tensors = restore.load("model", framework="torch")
    load(model := nn.Linear(2, 2), tensors).result()
    tensors["weight"].result().zero_()
    assert_same(model.state_dict(), state)


def test_models_share_the_services_memory_until_they_write():
    state, root = nn.Linear(100, 100).state_dict(), Path("root").absolute()
    root.mkdir()
    publish(root, "layer", 1, {name: each.numpy() for name, each in state.items()})
    with Server(root) as server, savedmodel.connect(server.socket, timeout=PATIENCE) as client:
        served = client.tensors("layer")
        first, second, third = (nn.Linear(100, 100, device="meta") for _ in range(3))
        load(first, served).result()
        load(second, served).result()
        load(third, client.tensors("layer", framework="torch"), dtype="bfloat16").result()
        tensors = client.tensors("layer", framework="torch").result()
        for written in first.weight.data, tensors["weight"]:
            assert is_mapped(written, "memfd")
            assert not written.zero_().any()
        assert_same(second.state_dict(), state)
        assert_same(third.weight, state["weight"].bfloat16())
