"""What `savedmodel.torch` assumes of PyTorch beyond its documentation. Each fails when a release changes it.

The private calls into Transformers, Diffusers and Accelerate are checked in `library_cases`.
"""

import copy
import sys
import threading

import pytest
import torch
import torch.utils.checkpoint
from torch import nn
from torch.nn.utils import prune

from savedmodel.torch import calls, own_code, sharing, stale


def test_contents_swap_though_others_refer_to_the_tensor():
    first, second = torch.zeros(2), torch.ones(3, device="meta")
    view = first.view(2)
    assert (first._use_count(), second._use_count()) == (2, 1)
    torch._C._swap_tensor_impl(first, second)
    assert first.is_meta and second.data_ptr() == view.data_ptr()


def test_a_stand_in_names_its_device_and_gives_out_no_memory():
    class StandIn(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
            assert function is torch.ops.prim.device.default
            return torch.device("cpu")

    stand_in = torch.Tensor._make_subclass(StandIn, torch.empty(2, device="meta"), True, dispatch_device=True)
    assert stand_in.device.type == "cpu" and stand_in.requires_grad
    torch._C._set_throw_on_mutable_data_ptr(tensor := torch.ones(2))
    with pytest.raises(RuntimeError):
        tensor.data_ptr()


def test_torch_functions_can_be_disabled():
    class Refusing(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *args, **kwargs):
            raise LookupError

    tensor = torch.ones(1).as_subclass(Refusing)
    with pytest.raises(LookupError):
        tensor.numel()
    for disabled in torch._C.DisableTorchFunction, torch._C.DisableTorchFunctionSubclass:
        with disabled():
            assert tensor.numel() == 1


def test_meta_storages_have_an_identity():
    first, second = (torch.empty(2, device="meta") for _ in range(2))
    assert (
        first.untyped_storage()._cdata
        == first[1:].untyped_storage()._cdata
        != second.untyped_storage()._cdata
    )


def test_a_module_keeps_its_tensors_and_hooks_where_we_look():
    module = nn.Sequential(nn.GRU(1, 1))
    module.register_buffer("unsaved", torch.ones(1), persistent=False)
    assert module._non_persistent_buffers_set == module._buffers.keys() == {"unsaved"}
    assert module._modules["0"]._flat_weights[0] is module[0]._parameters["weight_ih_l0"]
    assert module.state_dict()._metadata["0"] == {"version": 1}
    for kind in "load_state_dict_pre", "load_state_dict_post", "state_dict_pre", "state_dict_post":
        with getattr(module, f"register_{kind}_hook")(hook := lambda *_: None):
            assert own_code.code_of(module, is_root=True) == [hook]


def test_hooks_name_the_attributes_that_they_derive_at_each_call():
    for derive in nn.utils.spectral_norm, prune.identity:
        derive(layer := nn.Linear(2, 2), "weight")
        assert sharing._renewed_attributes(layer) == {"weight"} and "weight" in vars(layer)


def test_a_call_passes_through_the_gates_attribute_and_a_copy_drops_it():
    module, compiled = nn.Identity(), torch.compile(nn.Identity(), backend="eager")
    assert type(compiled) is sys.modules["torch._dynamo.eval_frame"].OptimizedModule
    assert isinstance(compiled._modules["_orig_mod"], nn.Identity) and module._call_impl(1) == 1
    assert hasattr(torch.compile(module.forward, backend="eager"), calls._COMPILED_MARK)
    assert callable(sys.modules["torch._dynamo.eval_frame"].skip_code)
    for each in module, compiled:
        vars(each)[calls._CALL_ATTRIBUTE] = lambda: sys._getframe(1)
        assert (frame := each()).f_code.co_name in calls._CALL_FRAMES and frame.f_locals["self"] is each
    assert calls._CALL_ATTRIBUTE not in vars(copy.copy(module))


def test_any_thread_clears_autocasts_cache():
    layer = nn.Linear(1, 1, bias=False)
    with torch.no_grad(), torch.autocast("cpu"):
        layer(torch.ones(1))
        layer.weight.data = torch.full((1, 1), 3.0)
        (thread := threading.Thread(target=torch.clear_autocast_cache)).start()
        thread.join()
        assert layer(torch.ones(1)) == 3


def test_open_activation_checkpoints_are_found_with_their_functions():
    before, x = stale.open_checkpoints(), torch.ones(1, requires_grad=True)
    for use_reentrant, attribute in (True, "run_function"), (False, "recompute_fn"):
        result = torch.utils.checkpoint.checkpoint(torch.sin, x, use_reentrant=use_reentrant)
        [found] = [each for each in stale.open_checkpoints() if each not in before]
        assert callable(getattr(found, attribute)) and result.requires_grad
        before.append(found)
