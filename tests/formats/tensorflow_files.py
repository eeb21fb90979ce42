"""Checkpoints that TensorFlow wrote, and what they hold. `scripts/make-fixtures` writes them again."""

from pathlib import Path

import numpy as np

from tests.arrays import NUMERIC, random_array

DIRECTORY = Path(__file__).parents[1] / "data" / "bundles"
QUANTIZED = {"qint8": "int8", "quint8": "uint8", "qint16": "int16", "quint16": "uint16", "qint32": "int32"}
SUFFIX = "/.ATTRIBUTES/VARIABLE_VALUE"


def every_dtype():
    arrays = {
        name: random_array(QUANTIZED.get(name, name), (2, 3)) for name in [*NUMERIC, "string", *QUANTIZED]
    }
    return arrays | {
        "scalar": np.array(2.5, np.float32),
        "scalar string": np.array(b"a\0", object),
        "empty": np.zeros((3, 0), np.int64),
        "empty string": np.zeros(0, object),
        "权重/é": np.arange(3),
    }


def many_blocks():
    """Long keys with no common prefix fill several index blocks with few tensors."""
    return {f"{number:03d}" + "x" * 2000: np.array(number, np.int32) for number in range(150)}


def matrix():
    return np.arange(600, dtype=np.float32).reshape(20, 30)


def save(prefix, arrays, slices=None, quantized=()):
    """`arrays` is a mapping, or pairs when a name has several pieces. `quantized` ones are named by dtype."""
    import tensorflow as tf

    pairs = list(arrays.items() if isinstance(arrays, dict) else arrays)
    tensors = [
        tf.bitcast(each, tf.as_dtype(name)) if name in quantized else tf.constant(each)
        for name, each in pairs
    ]
    prefix.parent.mkdir(parents=True, exist_ok=True)
    tf.raw_ops.SaveV2(
        prefix=str(prefix),
        tensor_names=[name for name, _ in pairs],
        shape_and_slices=slices or [""] * len(pairs),
        tensors=tensors,
    )


def write_all(directory):
    import tensorflow as tf

    save(directory / "dtypes" / "model", every_dtype(), quantized=QUANTIZED)
    save(directory / "blocks" / "model", many_blocks())
    whole = matrix()
    pieces = {"0,7:-": whole[:7], "7,13:0,10": whole[7:, :10], "7,13:10,20": whole[7:, 10:]}
    save(
        directory / "partitioned" / "model",
        [("w", each) for each in pieces.values()],
        [f"20 30 {each}" for each in pieces],
    )
    policy = tf.train.experimental.MaxShardSizePolicy(1000)
    options = tf.train.CheckpointOptions(experimental_sharding_callback=policy)
    tf.train.Checkpoint(w=tf.Variable(whole)).write(str(directory / "no-grid" / "model"), options)
    iterator = iter(tf.data.Dataset.range(3))
    tf.train.Checkpoint(w=tf.Variable(whole), iterator=iterator).write(str(directory / "variant" / "model"))
