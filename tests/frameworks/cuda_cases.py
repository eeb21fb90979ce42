"""The staged path on a real GPU."""

from unittest import mock

import pytest
import torch

import formats
import restore
import savedmodel
import savedmodel.torch
from tests.frameworks.tensors import IDS, Net, assert_same, every_dtype


def test_tensors_round_trip():
    tensors = every_dtype() | {"longer than the ring": torch.randn(20_000_000)}
    formats.write("model", {name: each.cuda() for name, each in tensors.items()})
    loaded = restore.load("model", framework="torch", device="cuda").result()
    assert all(each.is_cuda for each in loaded.values())
    assert_same(loaded, tensors)
    cast = restore.load("model", ["large"], torch.bfloat16, framework="torch", device="cuda:0")
    assert_same(cast["large"].result(), tensors["large"].bfloat16())


def test_a_target_is_filled_after_the_callers_queued_work():
    formats.write("model", {"w": (expected := torch.randn(4096, 4096))})
    with torch.cuda.stream(torch.cuda.Stream()):
        target = torch.zeros(4096, 4096, device="cuda")
        for _ in range(50):
            target.copy_(target @ target)
        restore.load("model", into={"w": target}).result()
    torch.cuda.synchronize()
    assert_same(target, expected)


def test_free_memory_is_checked_first():
    formats.write("model", every_dtype())
    torch.cuda.empty_cache()
    full = mock.patch.object(torch.cuda, "mem_get_info", return_value=(-torch.cuda.memory_reserved(), 0))
    with full, pytest.raises(restore.LimitError, match="cuda:0 has"):
        restore.load("model", framework="torch", device="cuda:0")


def test_a_model_loads_saves_and_swaps():
    first, second = Net(0).eval(), Net(1).eval()
    formats.write("first", first.state_dict())
    with savedmodel.torch.empty_parameters():
        model = Net().eval()
    savedmodel.torch.load(model, "first", device="cuda")
    torch.testing.assert_close(model(IDS.cuda()).cpu(), first(IDS), atol=1e-2, rtol=1e-2)
    with savedmodel.CheckpointManager("run") as manager:
        manager.save(second.cuda(), step=1)
    savedmodel.torch.swap(model, "run").result()
    assert_same(model.state_dict(), second.state_dict())
