"""Both libraries describe the same messages to protobuf, and both link HDF5 and register NumPy types."""

import subprocess
import sys

import pytest

IMPORT_THEIRS = "import tensorflow as tf"
USE_OURS = """
import numpy as np
import formats, restore, savedmodel

class Scale(savedmodel.Module):
    def __init__(self):
        self.factor = savedmodel.Variable(np.float32(3))

    @savedmodel.export(savedmodel.TensorSpec([None], "float32"))
    def apply(self, x):
        return x * self.factor

savedmodel.save(Scale(), "ours")
formats.write("weights.h5", {"w": np.float32([1.5])})
narrow = restore.load("weights.h5", dtype="bfloat16").result()["w"]
"""
USE_BOTH = """
model = tf.saved_model.load("ours")
model.factor.assign(5)
tf.saved_model.save(model, "theirs")
print(savedmodel.load("theirs").functions["apply"](np.float32([2])), tf.constant(narrow).dtype.name)
"""


@pytest.mark.parametrize(
    "steps", [(IMPORT_THEIRS, USE_OURS), (USE_OURS, IMPORT_THEIRS)], ids=["theirs first", "ours first"]
)
def test_one_process_holds_both_in_either_order(oracle, tmp_path, steps):
    command = [sys.executable, "-c", "\n".join([*steps, USE_BOTH])]
    # The oracle's child has its limits, and has imported nothing yet.
    done = oracle(subprocess.run, command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "[10.] bfloat16\n"), done.stderr
