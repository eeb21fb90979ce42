"""Modules with loading code of their own, against `load_state_dict`."""

import copy
import random

import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils import parametrizations

import formats
import restore
from restore.testing import held
from savedmodel.torch import empty_parameters, load, swap
from tests.frameworks.tensors import assert_refused, assert_same, fills


class Derived(nn.Linear):
    """A hook renews a table, by calling the layer."""

    def __init__(self):
        super().__init__(2, 2)
        self.renew(self, None)
        self.register_load_state_dict_post_hook(self.renew)

    @staticmethod
    def renew(layer, keys):
        layer.table = layer(torch.ones_like(layer.bias)).detach()


class Stored(nn.Linear):
    """Its weight is stored transposed, under another name."""

    def __init__(self):
        super().__init__(2, 3)

    def _save_to_state_dict(self, state, prefix, keep_vars):
        super()._save_to_state_dict(state, prefix, keep_vars)
        state[f"{prefix}kernel"] = state.pop(f"{prefix}weight").T.contiguous()

    def _load_from_state_dict(self, state, prefix, *rest):
        if f"{prefix}kernel" in state:
            state[f"{prefix}weight"] = state.pop(f"{prefix}kernel").T
        super()._load_from_state_dict(state, prefix, *rest)


class Extra(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        self.table = torch.randn(random.randint(1, 9))

    def get_extra_state(self):
        return self.table

    def set_extra_state(self, state):
        self.table = state


class Growing(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.randn(random.randint(0, 5)))

    def _load_from_state_dict(self, state, prefix, *rest):
        self.seen.resize_(state[f"{prefix}seen"].shape)
        super()._load_from_state_dict(state, prefix, *rest)


class Overriding(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)

    def load_state_dict(self, state):
        return super().load_state_dict({name: each * 2 for name, each in state.items()})


def everything(model):
    tables = {f"{path}.table": each.table for path, each in model.named_modules() if hasattr(each, "table")}
    return dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers()) | tables


def assert_loads_as_pytorch_does(build, state):
    (expected := build()).load_state_dict(state)
    for fill in fills(state):
        fill(model := build())
        assert_same(everything(model), everything(expected))
    return expected


def test_each_kind_of_code_runs():
    def nested():
        return nn.Sequential(nn.BatchNorm1d(2), nn.DataParallel(nn.Sequential(Derived(), Stored())), Extra())

    for build in Derived, Stored, Extra, Growing, Overriding, nested:
        expected = assert_loads_as_pytorch_does(build, state := build().state_dict())
        formats.write(build.__name__, state)
        with empty_parameters():
            model = build()
        load(model, build.__name__)
        assert_same(everything(model), everything(expected))


def test_observers_resize_their_buffers():
    def build():
        model = nn.Sequential(nn.Linear(4, 3))
        model.qconfig = quantization.get_default_qat_qconfig("x86")
        return quantization.prepare_qat(model)

    (trained := build())(torch.randn(2, 4))
    assert_same(assert_loads_as_pytorch_does(build, trained.state_dict()).state_dict(), trained.state_dict())


def test_lazy_modules_and_old_names_load():
    assert_loads_as_pytorch_does(lambda: nn.LazyLinear(3), nn.Linear(2, 3).state_dict())
    formats.write("sized", (sized := nn.Linear(2, 3)).state_dict())
    load(lazy := nn.LazyLinear(3), "sized", dtype="float64")
    assert_same(lazy.state_dict(), sized.double().state_dict())
    (norm := nn.BatchNorm1d(3))(torch.randn(2, 3))
    assert_loads_as_pytorch_does(nn.LazyBatchNorm1d, norm.state_dict())
    old = {"weight_g": torch.randn(2, 1), "weight_v": torch.randn(2, 2), "bias": torch.randn(2)}
    assert_loads_as_pytorch_does(lambda: parametrizations.weight_norm(nn.Linear(2, 2)), old)
    assert_loads_as_pytorch_does(lambda: checkpoint_wrapper(Derived()), Derived().state_dict())


def test_own_code_is_told_the_checkpoints_version():
    class Old(nn.Linear):
        _version = 1

    class New(nn.Linear):
        _version = 2

        def _load_from_state_dict(self, state, prefix, metadata, *rest):
            if metadata.get("version", 1) < 2:
                state[f"{prefix}weight"] = -state[f"{prefix}weight"]
            super()._load_from_state_dict(state, prefix, metadata, *rest)

    for saved, sign in (Old(2, 2), -1), (New(2, 2), 1):
        torch.save(saved.state_dict(), "alone.pt")
        torch.save({"model": nn.DataParallel(nn.Sequential(saved)).state_dict()}, "nested.pt")
        for fill in load, swap:
            fill(alone := New(2, 2), "alone.pt").result()
            fill(nested := nn.Sequential(New(2, 2)), "nested.pt", subtree="model").result()
            for model in alone, nested[0]:
                assert_same(model.weight, sign * saved.weight)
    formats.write("unversioned", saved.state_dict())
    load(model := New(2, 2), "unversioned")
    assert_same(model.weight, saved.weight)


def test_standard_layers_keep_the_fast_path():
    def build():
        norms = nn.BatchNorm1d(2), nn.InstanceNorm1d(2, affine=True), checkpoint_wrapper(nn.LayerNorm(2))
        wrapped = parametrizations.weight_norm(nn.Linear(2, 2)), nn.utils.spectral_norm(nn.Linear(2, 2))
        return nn.Sequential(*norms, *wrapped, nn.LSTM(2, 2))

    model, state = build(), build().state_dict()
    with held(state) as source:
        assert not load(model, source).done()
    assert_same(model.state_dict(), state)


def test_a_refusal_by_own_code_is_undone():
    def build():
        return nn.Sequential(nn.Linear(2, 2), Derived(), Growing(), nn.LazyLinear(2), Stored())

    def veto(module, keys):
        raise ValueError("not these")

    (source := build())[3](torch.ones(2))
    state = source.state_dict()
    for changed, hook, message in (
        (state, veto, "own loading code failed: ValueError: not these"),
        (state | {"4.kernel": torch.ones(5, 5)}, None, "size mismatch for 4.weight"),
        (state | {"4.kernel": torch.ones(2, 3, dtype=torch.int8)}, None, "stored as int8"),
        (state | {"4.other": torch.ones(1)}, None, "nothing takes the tensor '4.other'"),
        ({name: each for name, each in state.items() if name != "4.kernel"}, None, "'4.weight'"),
    ):
        for fill in fills(changed):
            model = build()
            if hook:
                model[4].register_load_state_dict_post_hook(hook)
            lazy, others = model[3], nn.Sequential(*model[:3], model[4])
            before = copy.deepcopy(everything(others))
            with pytest.raises(restore.MismatchError, match=message):
                fill(model)
            assert_same(everything(others), before)
            assert lazy.has_uninitialized_params() and len(model[4]._load_state_dict_pre_hooks) == 0


def test_own_code_keeps_the_rules_of_every_load():
    def build():
        model = nn.Sequential(nn.Linear(2, 2, bias=False), Derived()).half()
        model[1].weight = model[0].weight
        return model

    state = {"0.weight": torch.randn(2, 2), "1.bias": torch.randn(2)}
    for fill in fills(state):
        fill(model := build())
        assert model[1].weight is model[0].weight
        assert_same(model[1].weight, state["0.weight"].half())
    for fill in fills(state | {"1.weight": torch.zeros(2, 2)}):
        assert_refused(fill, build(), "different values")
    for fill in fills(state | {"1.bias": torch.full([2], 1e6)}):
        with pytest.raises(restore.CastError):
            fill(build(), overflow="error")


def test_state_that_no_file_holds_is_refused():
    class Configured(Extra):
        def get_extra_state(self):
            return {"mode": "a"}

    torch.save(Configured().state_dict(), "model.pt")
    for fill in load, swap:
        with pytest.raises(restore.MismatchError, match="'_extra_state' is no tensor"):
            fill(Configured(), "model.pt", strict=False)


def test_a_damaged_neighbour_of_own_code_changes_nothing():
    model = nn.Sequential(nn.Linear(2, 2), Derived())
    before = copy.deepcopy(everything(model))
    with held(nn.Sequential(nn.Linear(2, 2), Derived()).state_dict()) as source:
        source.corrupt("0.bias")
        source.release()
        with pytest.raises(restore.CorruptCheckpointError):
            load(model, source)
    assert_same(everything(model), before)


def random_model(seed):
    """The seed decides its structure, and not its values."""
    choose = random.Random(seed)
    layers = (
        *[lambda: nn.Linear(2, 2)] * 4,
        lambda: nn.BatchNorm1d(2),
        lambda: nn.GRU(2, 2),
        lambda: nn.Conv2d(2, 2, 2).to(memory_format=torch.channels_last),
        lambda: parametrizations.weight_norm(nn.Linear(2, 2)),
        lambda: parametrizations.spectral_norm(nn.Linear(2, 2)),
        *(Derived, Stored, Extra, Growing),
    )

    def tree(depth):
        if depth == 0 or choose.random() < 0.2:
            return choose.choice(layers)().to(choose.choice([torch.float32, torch.bfloat16, torch.float64]))
        names = choose.sample(["a", "b", "c", "module"], choose.randint(1, 3))
        return nn.ModuleDict({name: tree(depth - 1) for name in names})

    model = nn.ModuleDict({"body": tree(3)})
    owners = [each for each in model.modules() if type(each) in (nn.Linear, Derived)]
    for number in range(choose.randint(0, 3) if owners else 0):
        owner, other = choose.choice(owners), choose.choice(owners)
        view = choose.choice([torch.detach, torch.t, lambda x: x[1], lambda x: x[:, :1]])(other.weight.data)
        match choose.randrange(5):
            case 0 if owner.weight.dtype == other.weight.dtype:
                owner.weight = other.weight
            case 1:
                owner.register_parameter(f"part{number}", nn.Parameter(view))
            case 2:
                owner.register_buffer(f"part{number}", view, persistent=choose.random() < 0.5)
            case 3:
                model.register_buffer(f"count{number}", torch.randint(9, (3,)))
            case _:
                model[f"again{number}"] = owner
    return model


def test_random_models_load_as_with_load_state_dict():
    for seed in range(100):
        torch.manual_seed(seed)
        random.seed(seed)
        path, state = f"{seed}.{'pt' if seed % 3 else 'safetensors'}", random_model(seed).state_dict()
        if seed % 4 == 0:
            state = {name: each.float() if each.is_floating_point() else each for name, each in state.items()}
        torch.save(state, path) if seed % 3 else formats.write(path, state)
        for fill in load, swap:
            models = []
            for _ in range(2):
                torch.manual_seed(-seed - 1)
                models.append(random_model(seed))
            expected, model = models
            expected.load_state_dict(copy.deepcopy(state))
            fill(model, path if seed % 2 else restore.load(path)).result(60)
            assert_same(everything(model), everything(expected))
            # Writes show that the same tensors share memory.
            for each in expected, model:
                for tensor in each.parameters():
                    tensor.data += 1
            assert_same(everything(model), everything(expected))
