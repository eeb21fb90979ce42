"""What the first release stored in tests/data/released. These files must keep opening: never rewrite them.

A release that changes a format adds a directory of its own, and a module like this one that writes it.
"""

import os
from pathlib import Path
from unittest import mock

import ml_dtypes
import numpy as np

import formats
import savedmodel
from savedmodel import TensorSpec, Variable

DIRECTORY = Path(__file__).parent / "data" / "released"
METADATA = {"format": "pt", "note": "é"}
NUMBERS = {
    "w": np.arange(6, dtype=np.float32).reshape(2, 3),
    "w/Adagrad": np.array([0.5, -2], ml_dtypes.bfloat16),
    "a//b": np.array([1.5], ml_dtypes.float8_e4m3fn),
    "step": np.array(7),
    "empty": np.zeros((0, 2), np.int8),
}
WITH_STRINGS = NUMBERS | {"words": np.array([b"a", b""], object), "bytes": np.array([b"a\0b"], object)}
STATE = {
    "layer": {"w": np.ones(2)},
    "epoch": 3,
    "name": "run",
    "history": [0.5, None, (True, b"x")],
    "by_key": {1: 2**100, (2, "b"): {}},
}


class Ranker(savedmodel.Module):
    def __init__(self, scale):
        self.table = Variable(np.arange(6, dtype=np.float32).reshape(3, 2) * scale)
        self.head = {"bias": Variable(np.float32(scale))}

    @savedmodel.export(TensorSpec([None], "int32"))
    def score(self, ids):
        return self.table[ids].sum(axis=1) + self.head["bias"]


def write_all():
    """Into the current directory."""
    formats.write("model.h5", WITH_STRINGS, metadata=METADATA)
    formats.write("model.safetensors", NUMBERS, metadata=METADATA)
    formats.write("model.npz", NUMBERS)
    formats.write("bundle/model", WITH_STRINGS, max_shard_bytes=32)
    savedmodel.save(Ranker(1), "ranker")
    with savedmodel.CheckpointManager("mapping") as manager:
        manager.save(STATE, step=1)
    with savedmodel.CheckpointManager("run") as manager:
        manager.save(Ranker(1), step=1)
        manager.save({"model": Ranker(2), "epoch": 3}, step=2)
        manager.wait()
        # Die just before step 3 is committed, which leaves its files and the journal that names them.
        replace = os.replace

        def die_at_the_state_file(source, target, **options):
            return os._exit(0) if str(target).endswith("/checkpoint") else replace(source, target, **options)

        with mock.patch("os.replace", die_at_the_state_file):
            manager.save(Ranker(3), step=3).result()
