"""Running models beside TensorFlow: from process start to a first prediction, and warm calls."""

import os
import statistics
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import savedmodel
from benchmarks import call_models, ops
from benchmarks.harness import Process, Row, ratios, touch_free_memory, warm
from benchmarks.latency import time_process
from tests.savedmodel import keras_models

THREADS = len(os.sched_getaffinity(0))
_MOST_LONG_ROUNDS = 3  # of those that take seconds
_SETTLING_SECONDS = 0.05  # both libraries' idle threads spin for a while, and would slow the other's turn
_UNUSED = ("jax", "matplotlib", "pandas", "scipy", "sklearn", "torch")
_FIRST_PREDICTION = """
import sys
sys.modules["jax"] = None  # TensorFlow would import it, and only Orbax put it here
import numpy as np, {module}
model = {load}(sys.argv[1])
model.signatures["serving_default"](user=np.ones((1, 1), "int32"), history=np.ones((1, 20), "int32"))
"""


class Case(NamedTuple):
    model: str
    batch: int
    calls: int  # in each round
    at_most: float | None
    label: str = ""


CASES = [
    Case("mlp", 1, 200, 1),
    *(Case("recommender", batch, 200, 1) for batch in (1, 64)),
    *(Case(model, 32, 5, 3) for model in ("resnet", "mobilenet", "transformer")),
    *(
        Case(model, batch, 20 if batch < 256 else 3, 1.25)
        for model in ("lstm", "gru")
        for batch in (1, 32, 256)
    ),
    *(Case("MobileNetV2", batch, max(4 // batch, 1), 1.25) for batch in (1, 8)),
    *(Case(model, batch, 1, 1.25) for model in ("ResNet50", "BERT-base") for batch in (1, 8)),
    Case("scatter", 100, 200, 3, "100 rows scattered into a 501000x128 variable"),
]


def run(directory: Path, repeats: int) -> list[Row]:
    with Process() as ours, Process() as theirs:
        ours(_limit_our_threads)
        theirs(_start_tensorflow)
        for name in dict.fromkeys([*(case.model for case in CASES), "table"]):
            theirs(call_models.export, name, directory / name)
        rows = [_warm_calls(case, directory / case.model, ours, theirs, repeats) for case in CASES]
        rows += ops.compare(directory / "ops", ours, theirs, repeats)
    return [_first_prediction(directory / "table", repeats), *rows]


def _first_prediction(path: Path, repeats: int) -> Row:
    commands = [
        [sys.executable, "-c", _FIRST_PREDICTION.format(module=module, load=load), str(path)]
        for module, load in (("savedmodel", "savedmodel.load"), ("tensorflow", "tensorflow.saved_model.load"))
    ]

    def time_warm(command: list[str]) -> float:
        warm(path)
        touch_free_memory()
        return time_process(command)

    time_warm(commands[0])  # TensorFlow's own files are warm from the other rows
    rounds = [list(map(time_warm, commands)) for _ in range(min(repeats, _MOST_LONG_ROUNDS))]
    ours, theirs = zip(*rounds, strict=True)
    note = f"{statistics.median(ours) * 1000:,.0f} ms, {statistics.median(theirs) * 1000:,.0f} ms"
    case = "process start to first prediction, 501000x128 table: speed over TensorFlow"
    return Row(case, ratios(theirs, ours), at_least=10, note=note)


def _warm_calls(case: Case, path: Path, ours: Process, theirs: Process, repeats: int) -> Row:
    inputs = ours(_sample_inputs, path, case.batch)
    found, expected = ours(_prepare, "savedmodel", path, inputs), theirs(_prepare, "tensorflow", path, inputs)
    for name, value in expected.items():
        np.testing.assert_allclose(found[name], value, rtol=1e-3, atol=1e-4)
    rounds = [[process(_time_calls, case.calls) for process in (ours, theirs)] for _ in range(repeats)]
    times = list(zip(*rounds, strict=True))
    note = ", ".join(f"{statistics.median(each) * 1000:,.4g} ms" for each in times)
    label = case.label or f"a warm call, {case.model} at batch {case.batch}"
    return Row(f"{label}: time over TensorFlow", ratios(*times), at_most=case.at_most, note=note)


# What follows runs in the two processes, each of which holds one model at a time.
_held: dict[str, Any] = {}


def _limit_our_threads() -> None:
    import threadpoolctl

    threadpoolctl.threadpool_limits(THREADS)


def _start_tensorflow() -> None:
    # TensorFlow and Keras would spend seconds on importing these, and no model here uses them.
    sys.modules.update(dict.fromkeys(_UNUSED))  # type: ignore[arg-type]
    import tensorflow as tf

    tf.config.threading.set_intra_op_parallelism_threads(THREADS)
    tf.config.threading.set_inter_op_parallelism_threads(THREADS)


def _sample_inputs(path: Path, batch: int) -> dict[str, Any]:
    with savedmodel.load(path) as model:
        return keras_models.sample_inputs(model.signatures["serving_default"], batch)


def _prepare(library: str, path: Path, inputs: dict[str, Any]) -> dict[str, Any]:
    """Load the model unless it is held already, and return the results of a first call."""
    load: Any = savedmodel.load
    if library == "tensorflow":
        import tensorflow as tf

        load, inputs = tf.saved_model.load, {name: tf.constant(value) for name, value in inputs.items()}
    if _held.get("path") != path:
        _held.clear()
        _held.update(path=path, model=load(str(path)))
    _held["inputs"] = inputs
    return {
        name: np.asarray(each)
        for name, each in _held["model"].signatures["serving_default"](**inputs).items()
    }


def _time_calls(count: int) -> float:
    signature, inputs = _held["model"].signatures["serving_default"], _held["inputs"]
    time.sleep(_SETTLING_SECONDS)
    started = time.perf_counter()
    for _ in range(count):
        signature(**inputs)
    return (time.perf_counter() - started) / count
