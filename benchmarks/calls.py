"""Running models beside TensorFlow: from process start to a first prediction, and warm calls."""

import statistics
import sys
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import savedmodel
from benchmarks.harness import Process, Row, race, ratios, touch_free_memory, warm
from benchmarks.latency import time_process
from tests.savedmodel import keras_models

_CALLS = {1: 1000, 32: 30}  # per run, by batch size
_FIRST_PREDICTION = """
import sys
sys.modules["jax"] = None  # TensorFlow would import it, and only Orbax put it here
import numpy as np, {module}
model = {load}(sys.argv[1])
model.signatures["serving_default"](user=np.ones((1, 1), "int32"), history=np.ones((1, 20), "int32"))
"""


def run(directory: Path, repeats: int) -> list[Row]:
    with Process() as process:
        for name in keras_models.BUILDERS:
            process(keras_models.export, "keras", name, directory / name)
        process(keras_models.export, "keras", "recommender", directory / "table", rows=501_000, width=128)
    rows = [_first_prediction(directory / "table", repeats)]
    for name in keras_models.BUILDERS:
        batch = 1 if name in ("mlp", "recommender") else 32
        signature = savedmodel.load(directory / name).signatures["serving_default"]
        inputs = keras_models.sample_inputs(signature, batch)
        expected = signature(**inputs)
        contenders = {
            each: partial(_caller, each, directory / name, inputs, expected, _CALLS[batch])
            for each in ("savedmodel", "tensorflow")
        }
        times = race(contenders, repeats)
        note = ", ".join(
            f"{statistics.median(each.seconds) / _CALLS[batch] * 1e6:,.0f} µs" for each in times.values()
        )
        samples = ratios(times["savedmodel"].seconds, times["tensorflow"].seconds)
        case = f"a warm call, {name} at batch {batch}: time over TensorFlow"
        rows.append(Row(case, samples, at_most=1 if batch == 1 else 3, note=note))
    return rows


def _first_prediction(path: Path, repeats: int) -> Row:
    commands = [
        [sys.executable, "-c", _FIRST_PREDICTION.format(module=module, load=load), str(path)]
        for module, load in (("savedmodel", "savedmodel.load"), ("tensorflow", "tensorflow.saved_model.load"))
    ]

    def time_warm(command: list[str]) -> float:
        warm(path)
        touch_free_memory()
        return time_process(command)

    ours, theirs = zip(*[list(map(time_warm, commands)) for _ in range(repeats + 1)][1:], strict=True)
    note = f"{statistics.median(ours) * 1000:,.0f} ms, {statistics.median(theirs) * 1000:,.0f} ms"
    case = "process start to first prediction, 501000x128 table: speed over TensorFlow"
    return Row(case, ratios(theirs, ours), at_least=10, note=note)


def _caller(library: str, path: Path, inputs: dict[str, Any], expected: dict[str, Any], calls: int) -> Any:
    if library == "tensorflow":
        import tensorflow as tf

        model = tf.saved_model.load(str(path))
        inputs = {name: tf.constant(value) for name, value in inputs.items()}
    else:
        model = savedmodel.load(path)
    for name, value in model.signatures["serving_default"](**inputs).items():
        np.testing.assert_allclose(value, expected[name], rtol=1e-3, atol=1e-4)

    def run() -> None:
        signature = model.signatures["serving_default"]
        for _ in range(calls):
            signature(**inputs)

    return run
