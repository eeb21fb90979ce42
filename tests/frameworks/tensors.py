"""What the PyTorch cases share."""

import contextlib
import functools
import tempfile
from pathlib import Path

import pytest
import torch
from torch import nn

import formats
import restore
import savedmodel.torch
from restore.testing import held


def bits(tensor):
    return tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8)


def assert_same(actual, expected):
    """Tensors or mappings of them, bit for bit."""
    if isinstance(expected, torch.Tensor):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        assert torch.equal(bits(actual), bits(expected))
        return
    assert actual.keys() == expected.keys()
    for name in expected:
        assert_same(actual[name], expected[name])


def every_dtype():
    names = "float64 float32 float16 bfloat16 float8_e4m3fn float8_e5m2 int64 int8 uint16 bool complex64"
    tensors = {name: torch.arange(6.0).reshape(2, 3).to(getattr(torch, name)) for name in names.split()}
    return tensors | {
        "scalar": torch.tensor(1.5, dtype=torch.bfloat16),
        "empty": torch.zeros(0, 3, dtype=torch.bfloat16),
        "large": torch.randn(3001, 1000),
    }


class Net(nn.Module):
    """Has a tie, a parent that takes its child's weight, an RNN, and both kinds of buffer."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(16, 8)
        self.attention = nn.MultiheadAttention(8, 2)
        self.rnn = nn.GRU(8, 8)
        self.norm = nn.BatchNorm1d(8)
        self.head = nn.Linear(8, 16, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("positions", torch.arange(4), persistent=False)
        nn.init.normal_(self.norm.running_mean)

    def forward(self, ids):
        x = self.embed(ids + self.positions)
        return self.head(self.norm(self.rnn(self.attention(x, x, x)[0])[0]))


IDS = torch.tensor([1, 5, 2, 7])


def fills(state):
    """`load` and `swap`, each with each kind of source that holds these tensors, and waiting for the end."""
    folder = Path(tempfile.mkdtemp(dir="."))
    formats.write(folder / "model.safetensors", state)
    torch.save(state, folder / "model.pt")
    savedmodel.CheckpointManager(folder / "run").save({"model": dict(state)}, step=1).result()

    @contextlib.contextmanager
    def released():
        with held(state) as source:
            source.release()
            yield source

    def fill(way, source, given, model, **options):
        with source() as opened:
            return way(model, opened, **given, **options).result(60)

    for way in savedmodel.torch.load, savedmodel.torch.swap:
        for source, given in (
            (lambda: contextlib.nullcontext(folder / "model.safetensors"), {}),
            (lambda: contextlib.nullcontext(folder / "model.pt"), {"mmap": True}),
            (lambda: contextlib.nullcontext(folder / "run"), {"subtree": "model"}),
            (lambda: restore.load(folder / "model.safetensors"), {}),
            (lambda: restore.load(folder / "model.pt", framework="torch"), {}),
            (released, {}),
        ):
            yield functools.partial(fill, way, source, given)


def assert_refused(fill, model, message, **options):
    """And that the model is as it was."""
    before = {name: each.clone() for name, each in model.state_dict().items() if not each.is_meta}
    with pytest.raises(restore.MismatchError, match=message):
        fill(model, **options)
    assert_same({name: each for name, each in model.state_dict().items() if not each.is_meta}, before)
