"""A variable that a checkpoint or a graph would pass over is an error."""

import collections
import logging
import types

import numpy as np
import pytest

import savedmodel
from savedmodel import TensorSpec, Variable


class Layer(savedmodel.Module):
    def __init__(self, value=2):
        self.w = Variable(np.float32(value))

    @savedmodel.export(TensorSpec([]))
    def scale(self, x):
        return x * self.w


class Model(savedmodel.Module):
    def __init__(self):
        self.head, self.spare = Layer(), Layer()

    @savedmodel.export(TensorSpec([]))
    def run(self, x):
        return x * self.head.w


def test_a_variable_that_a_graph_has_bound_cannot_be_replaced():
    model = Model()
    model.head = Layer(3)
    assert model.run(1.0) == 3 and model.spare.scale(1.0) == 2
    for holder, name, value in ((model, "head", Layer(5)), (model.head, "w", Variable(np.float32(5)))):
        with pytest.raises(savedmodel.DeclarationError, match=f"Model was traced with .* '{name}'"):
            setattr(holder, name, value)
    model.spare = Layer(7)
    model.head.w += 1
    assert model.run(1.0) == model.head.w.numpy() == 4


class Stack(savedmodel.Module):
    def __init__(self):
        self.layers = [Layer(2), Layer(3)]
        self.extra = {"bias": Variable(np.float32(1)), "unused": Variable(np.float32(0))}

    @savedmodel.export(TensorSpec([]))
    def run(self, x):
        return self.layers[0].scale(x) - self.layers[1].scale(x) + self.extra["bias"]


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.extra.update(bias=Variable(np.float32(9))),
        lambda model: model.layers.__setitem__(0, Layer(9)),
        lambda model: model.layers.reverse(),
        lambda model: model.layers.pop(),
    ],
)
def test_a_graph_is_not_run_or_saved_once_a_bound_item_has_changed(change, tmp_path):
    model = Stack()
    assert model.run(5.0) == -4
    model.extra["unused"] = Variable(np.float32(7))
    layers, extra, signature = list(model.layers), dict(model.extra), model.signatures["run"]
    change(model)
    for use in (
        lambda: model.run(5.0),
        lambda: signature(x=5.0),
        lambda: savedmodel.save(model, tmp_path / "m"),
    ):
        with pytest.raises(savedmodel.DeclarationError, match="was traced with the variables of item"):
            use()
    model.layers[:] = layers
    model.extra.update(extra)
    assert model.run(5.0) == -4


@pytest.mark.parametrize(
    "hide",
    [
        lambda x: [types.SimpleNamespace(w=x.w)],
        lambda x: types.SimpleNamespace(a=[x]),
        lambda x: collections.deque([x]),
    ],
)
def test_a_checkpoint_refuses_a_variable_that_it_would_not_have(tmp_path, hide):
    model = Model()
    model.log, model.np, model.extra = logging.getLogger(), np, hide(model.head)
    with savedmodel.CheckpointManager(tmp_path) as manager:
        manager.save(model, step=1).result()
        model.extra = hide(Layer())
        for act in (lambda: manager.save(model, step=2).result(), lambda: manager.restore(model)):
            with pytest.raises(savedmodel.DeclarationError, match="no checkpoint would have"):
                act()
