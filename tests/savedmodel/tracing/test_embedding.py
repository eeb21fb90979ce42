"""A traced method that calls loaded models."""

import numpy as np
import pytest

import savedmodel
from savedmodel import TensorSpec, TracingError, Variable
from tests import corpus
from tests.savedmodel import declared_models
from tests.savedmodel.ops.harness import assert_same, sample
from tests.savedmodel.tracing.expressions import module_of
from tests.savedmodel.tracing.test_modules import call_in_tensorflow


class Ensemble(savedmodel.Module):
    def __init__(self, first, second):
        self.members = [first, second]
        self.share = Variable(np.float32(0.25))

    @savedmodel.export(TensorSpec([None], "int64"))
    def run(self, ids):
        first = self.members[0].functions["score"]({"ids": ids})["scores"]
        second = self.members[1].signatures["serving_default"](ids=ids[::-1])["scores"]
        return self.share * first + second, self.members[0].variables["calls"] + 0


def _ensemble(directory):
    for seed in (1, 2):
        savedmodel.save(declared_models.Ranker(sample(5, seed), np.float32(seed)), directory / str(seed))
    scores = [np.tanh(sample(5, seed).sum(1) + seed) for seed in (1, 2)]
    expected = 0.25 * scores[0][[0, 4]] + scores[1][[4, 0]]
    return Ensemble(savedmodel.load(directory / "1"), savedmodel.load(directory / "2")), expected


def test_loaded_functions_join_the_graph_and_keep_their_variables(tmp_path):
    ensemble, expected = _ensemble(tmp_path)
    for count in (1, 2):
        scores, calls = ensemble.run([0, -1])
        assert_same(scores, expected)
        assert calls == count == ensemble.members[1].variables["calls"].numpy()


def test_a_declared_signature_can_be_called():
    ranker, _, _ = declared_models.ranker()
    module = module_of(lambda ids: ranker.signatures["score"](ids), TensorSpec([None], "int32"))
    assert_same(module.run([[1]])["scores"], ranker.score({"ids": [1]})["scores"])
    with pytest.raises(TracingError, match="missing 'ids'; unexpected 'id'"):
        module_of(lambda ids: ranker.signatures["score"](id=ids), TensorSpec([None], "int32")).run([[1]])


class Wrapper(savedmodel.Module):
    def __init__(self, model):
        self.model = model

    @staticmethod
    def around(name):
        """The module, inputs for it, and what the corpus model itself gives for them."""
        model = savedmodel.load(corpus.path(name))
        signature = model.signatures["serving_default"]
        specs = {key: spec for (key,), spec in signature.inputs.items()}
        inputs = {
            key: sample(*(n or 2 for n in spec.shape or ()), dtype=spec.dtype) for key, spec in specs.items()
        }

        class Wrapped(Wrapper):
            @savedmodel.export(specs)
            def run(self, inputs):
                return signature(**inputs)

        return Wrapped(model), inputs, [result for _, result in sorted(signature(**inputs).items())]


MODELS = ["half-plus-two-tf2.14", "keras-lstm-tf2.12", "vespa-blog-pbtxt", "half-plus-three-tf1.0"]


@pytest.mark.parametrize("name", MODELS)
def test_a_real_model_can_be_called(name):
    module, inputs, expected = Wrapper.around(name)
    for pair in zip(module.run(inputs).values(), expected, strict=True):
        assert_same(*pair)


@pytest.mark.parametrize("name", MODELS)
def test_tensorflow_runs_a_module_around_a_real_model(oracle, tmp_path, name):
    module, inputs, expected = Wrapper.around(name)
    savedmodel.save(module, tmp_path / "model")
    for pair in zip(
        oracle(call_in_tensorflow, str(tmp_path / "model"), "run", [(inputs,)]), expected, strict=True
    ):
        assert_same(*pair)


def test_tensorflow_runs_the_writes_of_a_loaded_function(oracle, tmp_path):
    ensemble, expected = _ensemble(tmp_path)
    savedmodel.save(ensemble, tmp_path / "model")
    results = oracle(call_in_tensorflow, str(tmp_path / "model"), "run", [(np.int64([0, -1]),)] * 2)
    assert_same(results[2], expected)
    assert results[1::2] == [1, 2]


def test_a_tf1_assignment_is_refused():
    counter = savedmodel.load(corpus.path("counter-tf1.5"))
    with pytest.raises(TracingError, match="Call it outside the method"):
        module_of(lambda: counter.signatures["incr_counter"]()).run([])
