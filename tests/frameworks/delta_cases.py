"""`savedmodel.torch.swap` of a delta."""

from pathlib import Path

import torch

import formats
from savedmodel.torch import swap
from tests.frameworks.tensors import IDS, Net, assert_same

PATIENCE = 60


def test_a_swap_of_a_delta_reads_only_that_and_keeps_unchanged_weights():
    model, new = Net(0).eval(), Net(0).eval()
    formats.write("old.safetensors", model.state_dict())
    with torch.no_grad():
        new.embed.weight[1] += 1
    formats.write("new.delta", new.state_dict(), base="old.safetensors")
    Path("old.safetensors").rename("aside")
    address = model.norm.weight.data_ptr()
    swap(model, "new.delta").result(PATIENCE)
    assert_same(model(IDS), new(IDS))
    assert model.norm.weight.data_ptr() == address
    Path("aside").rename("old.safetensors")
    with torch.no_grad():
        model.norm.weight += 1
    swap(model, "new.delta").result(PATIENCE)
    assert_same(model(IDS), new(IDS))
