"""Exports many functions as the signatures of one SavedModel, and compares our answers with TensorFlow's."""

from typing import NamedTuple

import numpy as np

import savedmodel
from formats.errors import CheckpointError
from tests.savedmodel.in_tensorflow import assert_same


class Answer(NamedTuple):
    label: str
    inputs: dict
    outputs: dict


def endpoint(function, inputs, known_axes=slice(1, None)):
    """`function` with flat, named inputs and outputs, and its input signature. Sizes outside `known_axes`
    are left open, as a batch size is. A sparse or ragged result is returned as its parts.
    """
    import tensorflow as tf

    def flat(*tensors):
        results = tf.nest.flatten(function(*tensors), expand_composites=True)
        return {f"y{position}": each for position, each in enumerate(results)}

    signature = []
    for position, x in enumerate(inputs):
        shape = [None] * x.ndim
        shape[known_axes] = x.shape[known_axes]
        signature.append(tf.TensorSpec(shape, tf.as_dtype(x.dtype), f"x{position}"))
    return flat, signature


def answer(label, function, inputs):
    outputs = {name: np.asarray(y.numpy(), y.dtype.as_numpy_dtype) for name, y in function(*inputs).items()}
    return Answer(label, {f"x{position}": x for position, x in enumerate(inputs)}, outputs)


def disagreements(path, answers):
    """A line for each signature of the model that does not give its answer."""
    signatures, found = savedmodel.load(path).signatures, []
    for key, (label, inputs, outputs) in answers.items():
        try:
            scale = max((np.abs(y[np.isfinite(y)]).max(initial=1) for y in _floats(outputs)), default=1)
            assert_same(signatures[key](**inputs), outputs, rtol=1e-4, atol=2e-5 * scale)
        except (AssertionError, CheckpointError) as error:
            found.append(f"{label}: {' '.join(str(error).split())[:300]}")
    return found


def _floats(outputs):
    return [y for y in outputs.values() if y.dtype.kind == "f"]
