"""TensorFlow Serving's own stubs and plain REST get TensorFlow's values from the corpus's models."""

import base64
import contextlib
import itertools
import shutil

import numpy as np
import pytest

import savedmodel
from tests import corpus
from tests.savedmodel import in_tensorflow
from tests.savedmodel.service.drop_in import stubs
from tests.savedmodel.service.drop_in.harness import (
    ModelServer,
    entry,
    grpc_address,
    steady_load,
    write_config,
)
from tests.savedmodel.service.harness import publish
from tests.savedmodel.test_corpus_models import RUNNABLE, example, seeded_calls

HALF_PLUS_TWO, HALF_PLUS_THREE = "half-plus-two-tf2.14", "half-plus-three-tf1.0"
TAXI = "taxi-two-shards-tf1.12"  # TensorFlow 2 lacks one of its ops
MODELS = sorted({*RUNNABLE, "mly-string-tables"})


@pytest.fixture(scope="module")
def server_for(tmp_path_factory):
    """The server of a model, which it shares with the others that have its tags."""
    servers = {}

    def find(name):
        tags = ",".join(corpus.answers(name)["tags"])
        if tags not in servers:
            root = tmp_path_factory.mktemp("root")
            names = [each for each in {*MODELS, TAXI} if ",".join(corpus.answers(each)["tags"]) == tags]
            for each in names:
                publish(root, each, 1, corpus.path(each))
            config = write_config(root, *(entry(root, each) for each in names))
            flags = [f"--model_config_file={config}", f"--saved_model_tags={tags}"]
            servers[tags] = cleanup.enter_context(ModelServer(root, *flags))
        return servers[tags]

    with contextlib.ExitStack() as cleanup:
        yield find


def as_json(array):
    if array.dtype == object:
        array = np.vectorize(lambda each: {"b64": base64.b64encode(each).decode()}, [object])(array)
    return array.tolist()


def from_json(value, like):
    if like.dtype != object:
        return np.array(value, like.dtype)
    return np.vectorize(str.encode, [object])(np.array(value, object))


@pytest.mark.parametrize("name", MODELS)
def test_both_protocols_give_tensorflows_values(name, server_for, oracle):
    path, server = corpus.path(name), server_for(name)
    calls = seeded_calls(name, savedmodel.load(path))
    expected = oracle(in_tensorflow.run_session, path, calls, corpus.answers(name)["tags"])
    over_grpc, over_rest = oracle(stubs.predict, grpc_address(server), name, calls), []
    for (key, inputs), like in zip(calls, over_grpc, strict=True):
        body = {"signature_name": key, "inputs": {label: as_json(each) for label, each in inputs.items()}}
        outputs = server.json(f"/v1/models/{name}:predict", body)["outputs"]
        named = outputs if len(like) != 1 else dict.fromkeys(like, outputs)
        over_rest.append({label: from_json(named[label], like[label]) for label in named})
    for results in (over_grpc, over_rest):
        in_tensorflow.assert_same(results, expected, rtol=1e-4, atol=1e-4)
    assert oracle(stubs.has_its_signatures, grpc_address(server), name, path)


def test_classify_regress_and_multi_inference(server_for, oracle):
    path, examples = corpus.path(HALF_PLUS_TWO), [example(x=1.5), example(x=-4)]
    keys = ["classify_x_to_y", "regress_x_to_y2"]
    classified, regressed = oracle(
        in_tensorflow.run_session, path, [(key, {"inputs": examples}) for key in keys]
    )
    found = oracle(stubs.infer, grpc_address(server_for(HALF_PLUS_TWO)), HALF_PLUS_TWO, examples, *keys)
    assert found == ([[b""], [b""]], classified["scores"].tolist(), regressed["outputs"].ravel().tolist())


def test_an_estimators_classes_keep_their_labels(server_for, oracle):
    trips, keys = [example(fare=12.5, trip_miles=3), example(fare=40)], ["classification", "regression"]
    classified, regressed = (savedmodel.load(corpus.path(TAXI)).signatures[key](inputs=trips) for key in keys)
    labels, scores, values = oracle(stubs.infer, grpc_address(server_for(TAXI)), TAXI, trips, *keys)
    assert labels == [[b"0", b"1"]] * 2
    np.testing.assert_allclose(scores, classified["scores"], rtol=1e-5)
    np.testing.assert_allclose(values, regressed["outputs"].ravel(), rtol=1e-5)


def test_a_warmed_up_version_is_promoted_under_load(tmp_path, oracle):
    inputs = {"x": np.float32([2])}
    publish(tmp_path, "half", 1, corpus.path(HALF_PLUS_THREE))
    for number, feed in ((2, inputs), (3, {"z": inputs["x"]})):
        directory = tmp_path / "half" / str(number)
        shutil.copytree(corpus.path(HALF_PLUS_TWO), directory)
        directory.chmod(0o755)
        (directory / "assets.extra").mkdir()
        oracle(stubs.write_warmup, directory / "assets.extra/tf_serving_warmup_requests", "half", feed)
    config = write_config(tmp_path, entry(tmp_path, "half", [1], stable=1))
    with ModelServer(
        tmp_path, f"--model_config_file={config}", "--model_config_file_poll_wait_seconds=1"
    ) as server:

        def over_rest():
            return server.json("/v1/models/half/labels/stable:predict", {"instances": [2]})["predictions"][0]

        with steady_load(over_rest) as [answers]:
            for seen in oracle(stubs.promote_under_load, grpc_address(server), tmp_path, "half", inputs):
                assert [pair for pair, _ in itertools.groupby(seen)] == [(1, 4), (2, 3)]
            write_config(tmp_path, entry(tmp_path, "half", [2, 3], stable=2))
            assert "warm-up" in server.failure("half", 3)
        assert [answer for answer, _ in itertools.groupby(answers)] == [4, 3]
