"""`into=` with the tensors of a library that must not be written to."""

import numpy as np
import pytest

import formats
import restore


def refusal_of_a_tensorflow_constant(path):
    import tensorflow as tf

    constant = tf.constant([0.0, 0.0])
    variable = tf.Variable(constant)
    formats.write(path, {"w": constant + 1, "half": tf.constant([1.5], tf.bfloat16)})
    with pytest.raises(restore.MismatchError) as caught:
        restore.load(path, into={"w": constant})
    return str(caught.value), variable.numpy()


def test_a_tensorflow_constant_is_refused(oracle, tmp_path):
    message, values = oracle(refusal_of_a_tensorflow_constant, tmp_path / "model")
    assert "TensorFlow's tensors are immutable" in message and not values.any()
    np.testing.assert_array_equal(restore.load(tmp_path / "model")["half"].result(), [1.5])
