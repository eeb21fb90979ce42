"""`FullyShardedDataParallel` on two ranks, against PyTorch's own `load_state_dict`."""

import pytest

import formats
import restore
import savedmodel
from tests.frameworks.job import Job

pytestmark = [
    pytest.mark.heavy,
    pytest.mark.parametrize("is_nested", [False, True]),
    pytest.mark.parametrize("use_orig_params", [False, True]),
]


@pytest.fixture(scope="module")
def job():
    with Job(2) as ranks:
        yield ranks


def plain(seed):
    import torch

    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(6, 7), torch.nn.LayerNorm(7), torch.nn.Linear(7, 3))


def build(seed, is_nested, use_orig_params):
    import torch
    from torch.distributed.fsdp import FullyShardedDataParallel, wrap

    policy = wrap.ModuleWrapPolicy([torch.nn.Linear]) if is_nested else None
    model = FullyShardedDataParallel(
        plain(seed), device_id=torch.device("cpu"), auto_wrap_policy=policy, use_orig_params=use_orig_params
    )
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters(), 0.1)}


def train(state):
    """The losses of three steps."""
    import torch

    losses = []
    for step in range(3):
        loss = state["model"](torch.arange(6.0) - step - torch.distributed.get_rank()).square().sum()
        loss.backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        losses.append(loss.item())
    return losses


def resume(directory, *wrapping):
    train(state := build(0, *wrapping))
    with savedmodel.CheckpointManager(directory, distributed=True) as manager:
        manager.save(state, 1).result()
        expected = train(state)
        for each in state, build(1, *wrapping):
            assert manager.restore(each) == 1
            assert train(each) == expected


def fill(directory, *wrapping):
    import torch

    from savedmodel.torch import load, swap

    formats.write(path := directory / f"{torch.distributed.get_rank()}.safetensors", plain(2).state_dict())
    state = build(0, *wrapping)
    with pytest.raises(restore.MismatchError, match="sharded model cannot be swapped"):
        swap(state["model"], path)
    with pytest.raises(restore.MismatchError, match="keep their dtype"):
        load(state["model"], path, dtype=torch.bfloat16)
    load(state["model"], path).result()
    assert train(state) == train(build(2, *wrapping))


def test_a_run_resumes_exactly(job, tmp_path, is_nested, use_orig_params):
    job(resume, tmp_path, is_nested, use_orig_params)


def test_load_fills_it_and_swap_refuses_it(job, tmp_path, is_nested, use_orig_params):
    job(fill, tmp_path, is_nested, use_orig_params)
