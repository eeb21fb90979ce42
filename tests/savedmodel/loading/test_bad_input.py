import contextlib
import random
import shutil

import numpy as np
import pytest
from google.protobuf import text_format

import formats
import savedmodel
from formats.protos.graph import make_node
from formats.protos.saved_model import SavedModel
from savedmodel.loading import files
from savedmodel.loading.parse import parse
from tests import corpus
from tests.savedmodel import graphs
from tests.savedmodel.graphs import FLOAT, Model, function_named


def test_a_model_without_its_variables_directory(tmp_path):
    shutil.rmtree(graphs.scorer().write(tmp_path) / "variables")
    with pytest.raises(savedmodel.CheckpointNotFoundError, match="variables/ is missing"):
        savedmodel.load(tmp_path)


@pytest.mark.parametrize("name", ["variables.index", "variables.data-00000-of-00001"])
def test_a_model_without_one_of_its_checkpoints_files(tmp_path, name):
    (graphs.scorer().write(tmp_path) / "variables" / name).unlink()
    with pytest.raises(savedmodel.CheckpointNotFoundError, match=name):
        savedmodel.load(tmp_path)


def test_a_shard_that_is_cut_short_fails_at_load(tmp_path):
    shard = graphs.scorer().write(tmp_path) / "variables" / "variables.data-00000-of-00001"
    shard.write_bytes(shard.read_bytes()[:-4])
    with pytest.raises(savedmodel.CorruptCheckpointError, match="data-00000-of-00001"):
        savedmodel.load(tmp_path)


def test_every_variable_that_the_checkpoint_lacks_or_misfits_is_named(tmp_path):
    model = graphs.scorer()
    del model.tensors["bias/Adam"], model.tensors["calls"]
    model.tensors["bias"] = np.float32([1, 2, 3])
    with pytest.raises(savedmodel.TensorNotFoundError) as raised:
        model.load(tmp_path)
    assert all(text in str(raised.value) for text in ("'bias/Adam'", "'calls'", "(3,)"))


def test_a_missing_asset(tmp_path):
    (graphs.vocabulary().write(tmp_path) / "assets" / "words.txt").unlink()
    with pytest.raises(savedmodel.CheckpointNotFoundError, match="assets/words.txt is missing"):
        savedmodel.load(tmp_path)


@pytest.mark.parametrize("name", ["../saved_model.pb", "/words.txt", "..\\words.txt"])
def test_an_asset_outside_the_model(tmp_path, name):
    model = graphs.vocabulary()
    model.meta.asset_file_def[0].filename = name
    with pytest.raises(savedmodel.UnsupportedError, match="outside the model"):
        model.load(tmp_path)


@pytest.mark.parametrize(
    ("name", "contents", "error", "message"),
    [
        ("saved_model.pb", b"", savedmodel.CorruptCheckpointError, "holds no graph"),
        ("saved_model.pb", b"\x08\x01\x12\xff\x01abc", savedmodel.CorruptCheckpointError, "cut short"),
        ("saved_model.pbtxt", b"meta_graphs { graph_def {", savedmodel.CorruptCheckpointError, "pbtxt"),
        ("saved_model.pbtxt", b"\xff\xfe", savedmodel.CorruptCheckpointError, "pbtxt"),
        ("saved_model.cpb", b"chunks", savedmodel.UnsupportedError, "saved_model.cpb is a chunked graph"),
        ("weights.h5", b"", savedmodel.CheckpointNotFoundError, "not a SavedModel"),
    ],
)
def test_a_directory_without_a_usable_graph(tmp_path, name, contents, error, message):
    (tmp_path / name).write_bytes(contents)
    with pytest.raises(error, match=message) as raised:
        savedmodel.load(tmp_path)
    assert raised.value.path == str(tmp_path)


def test_an_absent_directory_and_one_of_versions(tmp_path):
    with pytest.raises(FileNotFoundError, match="no such directory"):
        savedmodel.load(tmp_path / "absent")
    for version in ("9", "10"):
        graphs.vocabulary().write(tmp_path / version)
    with pytest.raises(FileNotFoundError, match="Try .*10'"):
        savedmodel.load(tmp_path)


@pytest.mark.parametrize("name", ["model", "model.safetensors"])
def test_weights_alone_are_not_called_absent(tmp_path, name):
    formats.write(tmp_path / name, {"w": [1.0]})
    with pytest.raises(FileNotFoundError, match="not a SavedModel. For weights alone"):
        savedmodel.load(tmp_path / name)


def test_a_graph_past_the_limit_is_refused_unread(tmp_path):
    with open(tmp_path / "saved_model.pb", "wb") as file:
        file.truncate(3 << 30)
    with pytest.raises(savedmodel.LimitError, match="3.0 GiB"):
        savedmodel.load(tmp_path)


def test_tags_choose_a_meta_graph_and_unknown_ones_list_the_known(tmp_path):
    model = Model(tags=["train"])
    model.message.meta_graphs.add(meta_info_def={"tags": ["serve", "gpu"]})
    assert model.load(tmp_path, tags=["gpu", "serve"]).tags == {"serve", "gpu"}
    for tags in (None, "eval"):
        with pytest.raises(savedmodel.TagsNotFoundError, match=r"\['train'\], \['gpu', 'serve'\]"):
            savedmodel.load(tmp_path, tags=tags)


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([make_node("y", "Neg", ["z"]), make_node("z", "Neg", ["y"])], "part of a cycle"),
        ([make_node("y", "Neg", ["x", "^y"])], "part of a cycle"),
        ([make_node("y", "Neg", ["ghost"])], "'ghost', which is no node"),
        ([make_node("y", "Neg", ["x"]), make_node("y", "Abs", ["x"])], "name of another node"),
        (
            [make_node("y", "PartitionedCall", ["x"], f=function_named("ghost"))],
            "'ghost', which it does not define",
        ),
        ([make_node("y", "PartitionedCall", ["x"])], "lacks its attribute 'f'"),
        ([make_node("z", "Neg", ["x"]), make_node("y", "Neg", ["z:3"])], "has no output 3"),
    ],
)
def test_a_damaged_graph(tmp_path, nodes, message):
    model = Model()
    model.signature("f", [model.input("x")], y="y")
    model.meta.graph_def.node.extend(nodes)
    with pytest.raises(savedmodel.CorruptCheckpointError, match=message):
        model.load(tmp_path).signatures["f"](x=1)


def chain(depth, *, calls=1, last=None):
    """Function `f0` calls `f1`, and so on."""
    model = Model()
    for level in range(depth):
        callee = f"f{level + 1}" if level + 1 < depth else last
        op, attrs = ("PartitionedCall", {"f": function_named(callee)}) if callee else ("Neg", {})
        nodes = [
            make_node(f"n{at}", op, [f"n{at - 1}:output:0" if at else "x"], **attrs) for at in range(calls)
        ]
        model.function(f"f{level}", {"x": FLOAT}, nodes, [(f"n{calls - 1}:output:0", FLOAT)])
    model.signature("f", [model.input("x")], y=model.add("y", "PartitionedCall", "x", f=function_named("f0")))
    return model


def test_calls_nest_up_to_the_limit(tmp_path):
    assert chain(200).load(tmp_path).signatures["f"](x=1) == {"y": -1}


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (chain(2, last="f0"), "'f0' calls itself"),
        (chain(201), "limit of 200"),
        (chain(60, calls=2), "expand to more"),
    ],
)
def test_recursion_and_calls_without_bound(tmp_path, model, message):
    with pytest.raises(savedmodel.LimitError, match=message):
        model.load(tmp_path)


def test_an_unknown_name_lists_the_known(tmp_path):
    model = graphs.scorer().load(tmp_path)
    with pytest.raises(savedmodel.FunctionNotFoundError, match="'count', 'lookup', 'shift'"):
        model.signatures["serving_default"]
    with pytest.raises(savedmodel.VariableNotFoundError, match="'table'"):
        model.variables["tabel"]
    assert model.variables.get(3) is None


@pytest.mark.parametrize("name", ["half-plus-two-tf2.14", "counter-tf1.5", "tfjs-two-signatures"])
def test_a_flipped_bit_in_a_graph_never_escapes_as_another_kind_of_error(name, tmp_path):
    shutil.copytree(corpus.path(name), tmp_path / "model", copy_function=shutil.copyfile)
    original, chooser, refused = files.read_files(files.list_model(tmp_path / "model")), random.Random(0), 0
    assert parse(original).signatures
    for _ in range(120):
        damaged = bytearray(original["saved_model.pb"])
        damaged[chooser.randrange(len(damaged))] ^= 1 << chooser.randrange(7)
        (tmp_path / "model" / "saved_model.pb").write_bytes(damaged)
        try:
            model = savedmodel.load(tmp_path / "model")
        except savedmodel.CheckpointError:
            refused += 1
            continue
        for signature in model.signatures.values():
            with contextlib.suppress(savedmodel.CheckpointError):
                signature(**{path[0]: np.ones(1, spec.dtype) for path, spec in signature.inputs.items()})
    assert refused


@pytest.mark.parametrize("name", ["saved_model.pb", "saved_model.pbtxt"])
def test_a_pointer_in_the_graphs_place(tmp_path, name):
    (tmp_path / name).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")
    with pytest.raises(savedmodel.CorruptCheckpointError, match=f"{name}: it is a Git LFS pointer"):
        savedmodel.load(tmp_path)


def test_a_text_graph_as_windows_saves_it(tmp_path):
    binary = graphs.scorer().write(tmp_path) / "saved_model.pb"
    text = text_format.MessageToString(SavedModel.FromString(binary.read_bytes()))
    binary.unlink()
    (tmp_path / "saved_model.pbtxt").write_text(text, "utf-8-sig", newline="\r\n")
    with savedmodel.load(tmp_path) as model:
        assert model.signatures["shift"](x=[1, 1])["y"].tolist() == [2, 3]


@pytest.mark.parametrize(
    ("name", "step"), [("m.keras", "load_model"), ("m.h5", "load_model"), ("m.weights.h5", "load_weights")]
)
def test_a_keras_file_is_told_how_to_export_itself(tmp_path, name, step):
    (tmp_path / name).write_bytes(b"\x89HDF\r\n\x1a\n")
    with pytest.raises(savedmodel.CheckpointNotFoundError, match=rf"{step}\(.*{name}.*model\.export\("):
        savedmodel.load(tmp_path / name)
