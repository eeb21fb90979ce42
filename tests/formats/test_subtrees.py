import numpy as np
import pytest

import formats
import savedmodel
from formats.codecs.bundle.names import OBJECT_GRAPH_KEY
from formats.protos.saved_model import TrackableObjectGraph
from formats.subtrees import select_subtree

STATE = {"wte.weight": np.arange(6.0).reshape(2, 3), "h.0.attn.bias": np.ones(2), "h.1/odd": np.zeros(1)}
VALUE = "/.ATTRIBUTES/VARIABLE_VALUE"


def values(path, subtree):
    with formats.open(path) as checkpoint:
        view = select_subtree(checkpoint, subtree)
        return {name: view.read(name).tolist() for name in view.tensors}


def write_graph(path, nodes):
    """A node is a dict of edges, or a variable's key. Its value is its number."""
    graph, tensors = TrackableObjectGraph(), {}
    for number, node in enumerate(nodes):
        if isinstance(node, dict):
            graph.nodes.add(children=[{"local_name": name, "node_id": to} for name, to in node.items()])
        else:
            graph.nodes.add(attributes=[{"name": "VARIABLE_VALUE", "checkpoint_key": node + VALUE}])
            tensors[node + VALUE] = np.array(number)
    formats.write(path, {**tensors, OBJECT_GRAPH_KEY: graph.SerializeToString()})
    return path


@pytest.fixture
def step(tmp_path):
    with savedmodel.CheckpointManager(tmp_path) as manager:
        manager.save({"model": STATE, "optimizer": {"state": {0: {"step": 7}}}}, step=1)
    return tmp_path


@pytest.mark.parametrize("name", ["m", "m.safetensors", "m.npz", "m.h5"])
def test_a_subtree_is_named_by_the_rest_of_each_path(tmp_path, name):
    formats.write(tmp_path / name, {"net.a.w": 1, "net.b": 2, "network.c": 3, "ema/a/w": 4})
    assert values(tmp_path / name, "net") == values(tmp_path / name, "net.") == {"a.w": 1, "b": 2}
    assert values(tmp_path / name, "ema.a") == values(tmp_path / name, "ema/a") == {"w": 4}
    assert len(values(tmp_path / name, "")) == 4


def test_a_step_gives_the_state_dicts_own_keys(step):
    assert values(step, "model") == {name: array.tolist() for name, array in STATE.items()}
    assert values(step, "model.h.0") == {"attn.bias": [1, 1]}
    assert set(values(step, "")) == {*(f"model.{name}" for name in STATE), "optimizer.state.0.step"}


def test_tied_weights_keep_each_name_and_a_cycle_does_not_leave_the_subtree(tmp_path):
    nodes = [{"model": 1, "epoch": 3}, {"wte.weight": 2, "head.weight": 2, "owner": 0}, "model/w", "epoch"]
    assert values(write_graph(tmp_path / "m", nodes), "model") == {"wte.weight": 2, "head.weight": 2}


def test_keras_lists_name_only_what_has_no_other_name(tmp_path):
    lists = {"variables": 1, "trainable_variables": 2}
    nodes = [lists | {"dense": 3, "layer-0": 3}, {"0": 4, "1": 5}, {"0": 4, "1": 5}, {"kernel": 4}, "k", "v"]
    assert values(write_graph(tmp_path / "m", nodes), "") == {"dense.kernel": 4, "variables.1": 5}


def test_closing_the_view_leaves_the_files_open(step):
    with formats.open(step) as checkpoint:
        select_subtree(checkpoint, "model").close()
        assert select_subtree(checkpoint, "optimizer").read("state.0.step") == 7


@pytest.mark.parametrize(
    ("subtree", "message"),
    [
        ("modle", r"no subtree 'modle'. It has:\n  - model \(3 tensors\)\n  - optimizer \(1 tensor\)"),
        ("model.x.y", r"It has:\n  - model.wte \(1 tensor\)\n  - model.h \(2 tensors\)"),
        ("model.wte.weight", "is a tensor, not a subtree"),
    ],
)
def test_an_unknown_subtree_names_what_there_is(step, subtree, message):
    with pytest.raises(formats.TensorNotFoundError, match=message):
        values(step, subtree)


def test_two_tensors_never_share_a_name(tmp_path):
    formats.write(tmp_path / "m", {"a.w": 1, "a/w": 2})
    with pytest.raises(formats.MismatchError, match="'w', from 'a/w'"):
        values(tmp_path / "m", "a")


def test_an_edge_to_nowhere_is_damage(tmp_path):
    with pytest.raises(formats.CorruptCheckpointError, match="object graph is damaged"):
        values(write_graph(tmp_path / "m", [{"model": 9}]), "model")
