"""Real SavedModels: they load, run as in TensorFlow, and survive being saved again and frozen."""

import shutil
import struct

import numpy as np
import pytest

import formats
import savedmodel
from formats.dtypes import dtype_name
from formats.protos.graph import make_node
from formats.protos.saved_model import SavedModel
from tests import corpus
from tests.savedmodel import graphs, in_tensorflow
from tests.savedmodel.graphs import FLOAT, INT
from tests.savedmodel.in_tensorflow import assert_same, run_here

RUNNABLE = [
    "half-plus-two-tf0-pbtxt",
    "half-plus-three-tf1.0",
    "half-plus-two-tf2.14",
    "counter-tf1.5",
    "rust-regression-tf1.2",
    "hub-module-v1",
    "vespa-blog-pbtxt",
    "mlnet-types",
    "tfjs-two-signatures",
    "basic-pitch",
    "keras-lstm-tf2.12",
    "guesslang",
]


def field(number, payload):
    return bytes([number << 3 | 2, len(payload)]) + payload


def example(**features):
    """A serialized tf.train.Example of single floats."""
    entries = (
        field(1, key.encode()) + field(2, field(2, field(1, struct.pack("<f", x))))
        for key, x in features.items()
    )
    return field(1, b"".join(field(1, entry) for entry in entries))


def seeded_calls(name, model):
    random = np.random.default_rng(0)

    def value(key, label, spec):
        if name == "guesslang":
            return np.array([b"def main():\n    print('hi')", b"#include <stdio.h>\nint x;"], object)
        if name.startswith("half-plus") and label == "inputs" and "x2" not in key:
            return np.array([example(x=1.5, x2=-2), example(x=4, x2=3)], object)
        shape = (
            ()
            if name == "counter-tf1.5"
            else (2, 1)
            if spec.shape is None
            else [size or 2 for size in spec.shape]
        )
        if spec.dtype == object:
            return np.full(shape, b"text", object)
        return np.asarray(
            random.uniform(-1, 1, shape) if spec.dtype.kind == "f" else random.integers(0, 2, shape),
            spec.dtype,
        )

    keys = list(model.signatures) * (2 if name == "counter-tf1.5" else 1)
    return [
        (key, {label: value(key, label, spec) for (label,), spec in model.signatures[key].inputs.items()})
        for key in keys
    ]


@pytest.mark.parametrize("name", corpus.names("savedmodel"))
def test_tags_signatures_and_values_are_as_expected(name):
    expected, model = corpus.answers(name), savedmodel.load(corpus.path(name))
    assert model.tags == set(expected["tags"])
    assert set(model.signatures) == set(expected["signatures"])
    for key, signature in model.signatures.items():
        for side, specs in {"inputs": signature.inputs, "outputs": signature.outputs}.items():
            wanted = expected["signatures"][key][side]
            found = {label: spec for (label,), spec in specs.items()}
            assert {label for label, (dtype, _) in wanted.items() if dtype} <= found.keys() <= wanted.keys()
            for label, spec in found.items():
                dtype, shape = wanted[label]
                assert dtype in (None, dtype_name(spec.dtype))
                if spec.shape is None:
                    assert not shape  # unknown, or never set
                else:
                    assert [-1 if size is None else size for size in spec.shape] == shape
    for variable in model.variables.values():
        if variable.checkpoint_key:
            assert corpus.describe(variable.numpy()) == expected["tensors"][variable.checkpoint_key]
    restored = {variable.checkpoint_key for variable in model.variables.values()}
    assert {key for key in expected["tensors"] if key.endswith("VARIABLE_VALUE")} <= restored


@pytest.mark.parametrize("name", corpus.names("savedmodel"))
def test_saving_again_keeps_every_tensor_asset_and_missing_op(name, tmp_path):
    model = savedmodel.load(corpus.path(name))
    savedmodel.save(model, tmp_path / "again")
    with formats.open(tmp_path / "again") as checkpoint:
        assert {key: corpus.describe(checkpoint.read(key)) for key in checkpoint.tensors} == corpus.answers(
            name
        )["tensors"]
    for asset in corpus.path(name).glob("assets/*"):
        assert (tmp_path / "again" / "assets" / asset.name).read_bytes() == asset.read_bytes()
    again = savedmodel.load(tmp_path / "again")
    assert not (tmp_path / "again" / "fingerprint.pb").exists()
    for key, signature in model.signatures.items():
        assert again.signatures[key].missing_ops == signature.missing_ops


def test_a_custom_op_is_listed_before_anything_runs_and_the_variables_still_work():
    model = savedmodel.load(corpus.path("decision-forest"))
    with pytest.raises(savedmodel.UnsupportedOpError, match="SimpleMLInferenceOpWithHandle") as raised:
        model.signatures["serving_default"]()
    assert raised.value.ops == ("SimpleMLCreateModelResource", "SimpleMLInferenceOpWithHandle")
    assert model.variables["_is_trained"].numpy().item() is True


@pytest.mark.parametrize(
    ("name", "key", "inputs", "expected"),
    [
        ("half-plus-two-tf0-pbtxt", "tensorflow/serving/regress", [example(x=3)], [[3.5]]),
        ("half-plus-three-tf1.0", "tensorflow/serving/regress", [example(x=3)], [[4.5]]),
        ("half-plus-three-tf1.0", "serving_default", [[2], [4]], [[4], [5]]),
        ("half-plus-two-tf2.14", "serving_default", [3], [3.5]),
    ],
)
def test_half_plus_models_do_their_arithmetic(name, key, inputs, expected):
    (result,) = savedmodel.load(corpus.path(name)).signatures[key](inputs).values()
    assert result.tolist() == expected


TAXI_TRIPS = [
    {"fare": 12.5, "trip_miles": 2.5, "pickup_latitude": 41.9, "dropoff_longitude": -87.6},
    {"fare": 40.0, "trip_miles": 17.0, "pickup_latitude": 41.7, "pickup_longitude": -87.9},
    {},
]


def with_core_bucketize(source, path):
    """A copy for today's TensorFlow, which has dropped both bucketizers. Each becomes a search of one row."""
    shutil.copytree(source, path, copy_function=shutil.copyfile)
    message = SavedModel.FromString((source / "saved_model.pb").read_bytes())
    nodes = message.meta_graphs[0].graph_def.node
    searches = {"BucketizeWithInputBoundaries": "UpperBound", "BoostedTreesBucketize": "LowerBound"}
    for node in [each for each in nodes if each.op in searches]:
        (values, boundaries), name, row = node.input, node.name, f"{node.name}/row"
        beyond = np.int32(node.op == "BoostedTreesBucketize")  # it has no bucket past the last boundary
        nodes.extend(
            [
                graphs.const(row, np.int32([1, -1])),
                graphs.const(f"{name}/beyond", beyond),
                make_node(f"{name}/shape", "Shape", [values], T=FLOAT),
                make_node(f"{name}/count", "Size", [boundaries], T=FLOAT),
                make_node(f"{name}/last", "Sub", [f"{name}/count", f"{name}/beyond"], T=INT),
                make_node(f"{name}/values", "Reshape", [values, row], T=FLOAT),
                make_node(f"{name}/edges", "Reshape", [boundaries, row], T=FLOAT),
                make_node(f"{name}/found", searches[node.op], [f"{name}/edges", f"{name}/values"], T=FLOAT),
                make_node(f"{name}/bounded", "Minimum", [f"{name}/found", f"{name}/last"], T=INT),
            ]
        )
        node.CopyFrom(make_node(name, "Reshape", [f"{name}/bounded", f"{name}/shape"], T=INT))
    (path / "saved_model.pb").write_bytes(message.SerializeToString())
    return path


def test_the_served_taxi_model_agrees_with_tensorflow(tmp_path, oracle):
    source, trips = (
        corpus.path("taxi-two-shards-tf1.12"),
        np.array([example(**each) for each in TAXI_TRIPS], object),
    )
    calls = [
        ("predict", {"examples": trips}),
        ("classification", {"inputs": trips}),
        ("regression", {"inputs": trips}),
    ]
    expected = oracle(in_tensorflow.run_session, with_core_bucketize(source, tmp_path / "model"), calls)
    assert_same(run_here(savedmodel.load(source), calls), expected, rtol=1e-4)


def test_the_evaluated_taxi_model_needs_only_its_examples_and_agrees_with_tensorflow(tmp_path, oracle):
    path = corpus.path("taxi-eval-sparse")
    trips = [example(tips=tips, fare=fare, trip_miles=fare / 3) for tips, fare in ((0, 9), (5, 12), (1, 30))]
    calls = [("eval", {"inputs/examples": np.array(trips, object)})] * 2
    copy = with_core_bucketize(path, tmp_path / "model")
    results = run_here(savedmodel.load(path), calls), oracle(in_tensorflow.run_session, copy, calls, ["eval"])
    # In TensorFlow, a metric's value and its update race with each other.
    ours, theirs = (
        [{key: call[key] for key in call if "metrics" not in key} for call in each] for each in results
    )
    assert_same(ours, theirs, rtol=1e-4)
    assert results[0][1]["metrics/label/mean/update_op"] == pytest.approx(1 / 3)


def test_the_counter_counts():
    signatures = savedmodel.load(corpus.path("counter-tf1.5")).signatures
    calls = [
        ("incr_counter", {}),
        ("incr_counter_by", {"delta": 3}),
        ("get_counter", {}),
        ("reset_counter", {}),
    ]
    assert [signatures[key](**inputs)["output"] for key, inputs in calls] == [1, 4, 4, 0]


def variants(name, tmp_path):
    model = savedmodel.load(corpus.path(name))
    savedmodel.save(model, tmp_path / "again")
    savedmodel.save(savedmodel.freeze(model), tmp_path / "frozen")
    return model, seeded_calls(name, model), [tmp_path / "again", tmp_path / "frozen"]


@pytest.mark.parametrize("name", RUNNABLE)
def test_saved_again_and_frozen_it_answers_the_same(name, tmp_path):
    model, calls, paths = variants(name, tmp_path)
    expected = run_here(model, calls)
    for path in paths:
        assert_same(run_here(savedmodel.load(path), calls), expected, atol=1e-5)
    assert list(savedmodel.load(paths[1]).variables) == (["counter"] if name == "counter-tf1.5" else [])


@pytest.mark.parametrize("name", RUNNABLE)
def test_tensorflow_agrees_on_the_original_the_copy_and_the_frozen_model(name, tmp_path, oracle):
    model, calls, paths = variants(name, tmp_path)
    ours, tags = run_here(model, calls), sorted(model.tags)
    for path in (corpus.path(name), *paths):
        assert_same(ours, oracle(in_tensorflow.run_session, path, calls, tags), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["half-plus-two-tf2.14", "tfjs-two-signatures", "keras-lstm-tf2.12"])
def test_tensorflows_python_loader_takes_the_copy_and_the_frozen_model(name, tmp_path, oracle):
    model, calls, paths = variants(name, tmp_path)
    for path in paths:
        assert_same(run_here(model, calls), oracle(in_tensorflow.run_signatures, path, calls), atol=1e-5)


@pytest.mark.parametrize("name", corpus.names("savedmodel"))
def test_tensorflows_verifier_accepts_the_mlir(name, oracle):
    model = savedmodel.load(corpus.path(name))
    variables, functions = oracle(in_tensorflow.verified_interface, model.to_mlir())
    assert len(variables - {()}) == sum(bool(each.exported_names) for each in model.variables.values())
    assert set(model.signatures) <= {
        name.removeprefix("signatures.") for names in functions for name in names
    }


@pytest.mark.parametrize("name", ["half-plus-two-tf2.14", "tfjs-two-signatures"])
def test_signatures_have_the_importers_index_paths(name, oracle):
    _, ours = in_tensorflow.interface(savedmodel.load(corpus.path(name)).to_mlir())
    _, theirs = oracle(in_tensorflow.imported_signatures, corpus.path(name))
    for key in corpus.answers(name)["signatures"]:
        assert [set(side) for side in ours.get((f"signatures.{key}",), ours[key,])] == [
            set(side) for side in theirs[key,]
        ]


@pytest.mark.parametrize("name", ["half-plus-two-tf2.14", "tfjs-two-signatures"])
def test_objects_have_the_importers_names_paths_and_types(name, oracle):
    variables, functions = oracle(in_tensorflow.imported_interface, corpus.path(name))
    ours = oracle(in_tensorflow.verified_interface, savedmodel.load(corpus.path(name)).to_mlir())
    assert (ours[0], {names: ours[1][names] for names in functions}) == (variables, functions)
