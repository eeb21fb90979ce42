"""Tensors that share memory in a PyTorch model, and tensors that have no values."""

import functools
import types
from collections import deque

import pytest
import safetensors.torch
import torch
from torch import nn

import formats
import restore
from restore.testing import held
from savedmodel.torch import empty_parameters, load, swap
from tests.frameworks.tensors import assert_refused, assert_same, fills

# Where a module keeps a view, and how to get at it.
HIDING_PLACES = {
    "attribute": (lambda view: view, lambda kept: kept),
    "tuple": (lambda view: (1, (view,)), lambda kept: kept[1][0]),
    "dict": (lambda view: {"a": [view]}, lambda kept: kept["a"][0]),
    "deque": (lambda view: deque([view]), lambda kept: kept[0]),
    "object": (lambda view: types.SimpleNamespace(view=view), lambda kept: kept.view),
    "closure": (lambda view: lambda: view, lambda kept: kept()),
    "partial": (lambda view: functools.partial(torch.clone, view), lambda kept: kept()),
    "buffer": (lambda view: nn.Buffer(view.detach(), persistent=False), lambda kept: kept),
}


class Keeping(nn.Module):
    def __init__(self, keep):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, 3))
        self.kept = keep(self.weight.T[1:])


def test_a_view_follows_its_weight_wherever_it_is_kept():
    new = torch.randn(4, 3)
    as_array = (lambda view: view.detach().numpy(), torch.from_numpy)
    for fill in fills({"weight": new}):
        for keep, get in *HIDING_PLACES.values(), as_array:
            fill(model := Keeping(keep))
            assert_same(get(model.kept), new.T[1:])
            model.weight.data.zero_()
            assert not get(model.kept).any()


def test_a_kept_storage_and_memory_that_processes_share_get_the_new_values():
    new = torch.randn(4, 3)
    for fill in fills({"weight": new}):
        fill(model := Keeping(lambda view: view.untyped_storage()))
        assert_same(torch.empty(0).set_(model.kept), new.flatten())
        others = (model := nn.Linear(3, 4, bias=False).share_memory()).weight.data
        fill(model)
        assert_same(others, new)
        assert model.weight.is_shared()


def test_a_view_that_cannot_follow_is_refused():
    formats.write("model", {"weight": torch.zeros(4, 3)})
    fill = functools.partial(load, source="model")
    for keep, _ in HIDING_PLACES.values():
        with empty_parameters():
            empty = Keeping(keep)
        assert_refused(fill, empty, "'weight' and 'kept' share memory")
        assert_refused(fill, Keeping(keep), "'weight' and 'kept' share memory", dtype="bfloat16")


class Fused(nn.Module):
    """Its parameters are made from one tensor: as a whole, in halves and transposed."""

    def __init__(self):
        super().__init__()
        memory = torch.randn(4, 2)
        self.whole, self.turned = nn.Parameter(memory), nn.Parameter(memory.T)
        self.top, self.bottom = map(nn.Parameter, memory.chunk(2))


def test_overlapping_parameters_stay_together():
    state = Fused().state_dict()
    for fill in fills(state):
        fill(model := Fused())
        assert_same(model.state_dict(), state)
        model.whole.data.zero_()
        assert not any(each.any() for each in model.parameters())
    for fill in fills({"top": state["top"]}):
        bottom = (model := Fused()).bottom.clone()
        fill(model, strict=False)
        assert_same(model.turned.T, torch.cat([state["top"], bottom]))
    for fill in fills(state | {"bottom": torch.ones(2, 2)}):
        assert_refused(fill, Fused(), "'bottom'.* share memory, but the checkpoint holds different values")


def test_empty_parameters_remembers_what_was_shared():
    class Aliased(nn.Module):
        def __init__(self):
            super().__init__()
            self.flat = torch.zeros(6)
            self.weight = nn.Parameter(self.flat[:4].view(2, 2))

    for build in Fused, Aliased:
        formats.write(build.__name__, build().state_dict())
        with empty_parameters():
            model = build()
        assert_refused(functools.partial(load, source=build.__name__), model, "would come apart")


def test_flat_weights_stay_flat_unless_they_are_cast():
    def build(flat):
        return nn.ParameterList(map(nn.Parameter, flat.chunk(2)))

    state = build(new := torch.randn(6)).state_dict()
    for fill in fills(state):
        fill(build(flat := torch.zeros(6)))
        assert_same(flat, new)
    formats.write("model", state)
    load(model := build(torch.zeros(6)), "model", dtype="float64").result()
    assert_same(torch.cat(list(model)), new.double())


def test_neighbours_in_a_file_and_references_to_a_weight_keep_the_fast_path():
    safetensors.torch.save_file(nn.Linear(2, 2).state_dict(), "model.safetensors")
    model, new = nn.Linear(2, 2), nn.Linear(2, 2).state_dict()
    model.load_state_dict(safetensors.torch.load_file("model.safetensors"), assign=True)
    model.same = [model.weight]
    with held(new) as source:
        model.loading = load(model, source)
        assert not model.loading.done()
    assert_same(model.state_dict(), new)
    load(model, "model.safetensors", dtype="bfloat16").result()


def test_a_damaged_view_leaves_the_model_as_it_was():
    model = Keeping(lambda view: view)
    before = model.weight.clone()
    for fill in load, swap:
        with held({"weight": torch.zeros(4, 3)}) as source:
            source.corrupt("weight")
            source.release()
            with pytest.raises(restore.CorruptCheckpointError):
                fill(model, source).result()
    assert_same(model.weight, before)


class Computing(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        self.register_buffer("scale", torch.ones(2), persistent=False)
        self.register_buffer("order", torch.arange(2), persistent=False)


def test_what_to_empty_left_is_refused_until_it_is_written():
    state = Computing().state_dict()
    for fill in fills(state):
        with torch.device("meta"):
            model = Computing()
        model.to_empty(device="cpu").double().float()
        assert_refused(fill, model, "(?s)'scale' is empty.*'order' is empty.*to_empty")
        model.scale.data.zero_()
        model.order.data.zero_()
        fill(model)
        assert_same(model.state_dict(), state)
    for fill in fills({"weight": state["weight"]}):
        model = nn.Linear(2, 2).to_empty(device="cpu")
        assert_refused(fill, model, "(?s)'bias'.*only once they have values", strict=False)


def test_parameters_take_the_memory_of_read_only_tensors():
    formats.write("model.safetensors", state := nn.Linear(64, 64).state_dict())
    for fill in load, swap:
        tensors, first, second = restore.load("model.safetensors"), nn.Linear(64, 64), nn.Linear(64, 64)
        fill(first, tensors).result()
        fill(second, tensors).result()
        assert first.weight.data_ptr() == tensors["weight"].result().ctypes.data
        first.weight.data.zero_()
        assert_same(second.state_dict(), state)


def test_codes_and_wrong_files_are_refused_even_when_lenient():
    codes = torch.ones(2, 2, dtype=torch.int8)
    scaled = {"weight": codes.to(torch.float8_e4m3fn), "weight_scale_inv": torch.tensor(0.5)}
    for state, message in (
        ({"weight": codes}, "stored as int8"),
        (scaled, "scales"),
        ({"x": codes}, "nothing"),
    ):
        for fill in fills(state):
            hooked = nn.Linear(2, 2, bias=False)
            hooked.register_load_state_dict_post_hook(lambda module, keys: None)
            for model in nn.Linear(2, 2, bias=False), hooked:
                assert_refused(fill, model, message, strict=False)


def test_wrappers_are_ignored_on_either_side():
    def build(outer, inner):
        real_child = nn.ModuleDict({"module": nn.Linear(2, 2)})
        return outer(nn.ModuleDict({"module": inner(nn.Linear(2, 2)), "other": real_child}))

    def same(module):
        return module

    compiled = functools.partial(torch.compile, backend="eager")
    wrappings = (same, same), (nn.DataParallel, same), (same, nn.DataParallel), (compiled, nn.DataParallel)
    for number, saved in enumerate(wrappings):
        formats.write(f"v{number}", state := build(*saved).state_dict())
        for wrapping in wrappings:
            for fill in load, swap:
                filled = fill(model := build(*wrapping), f"v{number}").result()
                assert list(filled) == list(getattr(model, "_orig_mod", model).state_dict())
                assert_same(dict(enumerate(model.parameters())), dict(enumerate(state.values())))


def test_a_view_outside_the_loaded_module_follows_its_weight():
    formats.write("new.safetensors", new := nn.Linear(3, 4).state_dict())
    formats.write("old.safetensors", old := nn.Linear(3, 4).state_dict())
    model = nn.Linear(3, 4)
    for _ in range(2):  # in PyTorch's memory, and then in that of a load
        sibling, backup = nn.Parameter(model.weight.data.T), model.state_dict()
        load(model, "new.safetensors").result()
        assert_same(sibling.data, new["weight"].T)
        assert_same(backup, new)  # as after load_state_dict
        swap(model, "old.safetensors").result()
        assert_same(model.state_dict(), old)
        assert_same(backup, new)
    for _ in range(2):  # with no other holder, a load still returns before it has read
        with held(new) as source:
            loading = load(model, source)
            assert not loading.done()
        loading.result()
