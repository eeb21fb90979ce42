"""Versions whose bytes are intact, but which are not fit to go live."""

import ml_dtypes
import numpy as np
import pytest

import savedmodel
from formats import CheckpointError
from savedmodel.service.settings import Requirement, Settings
from savedmodel.service.versions.checks import VersionOutline, check_alone, check_succession
from tests import corpus
from tests.savedmodel.service.harness import Line, Server, publish


def test_new_nan_is_refused_by_default(server, name):
    server.serve(name, 1, Line(1))
    publish(server.root, name, 2, Line(np.nan))
    assert all(words in server.failure(name, 2) for words in ("'slope': 4 NaN", "--allow-nan"))
    assert server.answer(name) == 1


@pytest.mark.parametrize("dtype", ["float16", ml_dtypes.bfloat16, "float64", "complex64"])
def test_nan_passes_only_in_a_tensor_that_had_some(server, name, dtype):
    def weights(mask, last):
        return {"mask": np.array([mask], dtype), "w": np.append(np.ones(300_000), last).astype(dtype)}

    server.serve(name, 1, weights(np.nan, 1))
    server.serve(name, 2, weights(np.nan, np.inf))
    publish(server.root, name, 3, weights(np.nan, np.nan))
    assert "'w': 1 NaN" in server.failure(name, 3) and "mask" not in server.failure(name, 3)


def test_allow_nan_does_not_lift_finite():
    with_nan = VersionOutline(non_finite={"w": (1, 0)})
    check_succession(with_nan, VersionOutline(), Settings(allow_nan=True))
    with pytest.raises(CheckpointError, match="1 NaN"):
        check_alone(with_nan, Settings(allow_nan=True, required=[Requirement.FINITE]), is_step=False)


class Wider(Line):
    @savedmodel.export(savedmodel.TensorSpec([None], "int64"))
    def serving_default(self, ids):
        return {"y": self.slope[ids] * 1000 + self.offset[ids]}


@pytest.mark.heavy
def test_requirements(tmp_path):
    with Server(tmp_path, "--require", "finite,same-tensors", "--require", "same-signatures") as server:
        publish(tmp_path, "w", 1, {"a": np.array([np.inf]), "b": np.ones(2)})
        assert "'a': 0 NaN, 1 infinite" in server.failure("w", 1)
        server.serve("w", 2, {"a": np.ones(1), "b": np.ones(2)})
        server.serve("m", 1, Line(1))
        for model, number, content, cause in [
            ("w", 3, {"a": np.ones(1)}, "tensor 'b' is missing"),
            ("w", 4, {"a": np.ones(1), "b": np.ones(2), "c": np.ones(2)}, "tensor 'c' is new"),
            ("w", 5, {"a": np.ones(1), "b": np.ones(3, "f4")}, "'b' is float32 [3], and was float64 [2]"),
            ("m", 2, Wider(2), "input 'ids' of 'serving_default' is int64 [None], and was int32 [None]"),
        ]:
            publish(tmp_path, model, number, content)
            assert cause in server.failure(model, number)
        server.serve("m", 3, Line(3))


def test_a_model_that_cannot_run_says_so_in_its_status(server, name):
    server.serve(name, 1, corpus.path("decision-forest"))
    [entry] = server.json(f"/v1/models/{name}")["model_version_status"]
    assert entry["status"]["error_code"] == "UNIMPLEMENTED"
    assert "none of its signatures can run" in entry["status"]["error_message"]
