"""The models that `calls` times. Exporting one imports TensorFlow."""

from pathlib import Path
from typing import Any

from tests.savedmodel import keras_models


def export(name: str, path: Path) -> None:
    import keras
    import tensorflow as tf

    if name in keras_models.BUILDERS:
        keras_models.export("keras", name, path)
    elif name == "table":
        keras_models.export("keras", "recommender", path, rows=501_000, width=128)
    elif name == "scatter":
        module = tf.Module()
        tf.saved_model.save(module, str(path), _scatter(tf, module))
    elif name == "gru":
        tokens = keras.Input((100,), dtype="int32", name="tokens")
        states = keras.layers.GRU(128)(keras.layers.Embedding(1000, 64)(tokens))
        keras.Model(tokens, keras.layers.Dense(2)(states)).export(str(path), verbose=False)
    else:
        model = _encoder(keras) if name == "BERT-base" else getattr(keras.applications, name)(weights=None)
        model.export(str(path), verbose=False)


def _encoder(keras: Any) -> Any:
    """BERT-base's sizes, over 128 tokens."""
    layers = keras.layers
    tokens = keras.Input((128,), dtype="int32", name="tokens")
    x = layers.LayerNormalization()(layers.Embedding(30522, 768)(tokens))
    for _ in range(12):
        x = layers.LayerNormalization()(layers.Add()([x, layers.MultiHeadAttention(12, 64)(x, x)]))
        wide = layers.Dense(3072, activation="gelu")(x)
        x = layers.LayerNormalization()(layers.Add()([x, layers.Dense(768)(wide)]))
    return keras.Model(tokens, layers.Dense(2)(layers.GlobalAveragePooling1D()(x)))


def _scatter(tf: Any, module: Any) -> Any:
    module.table = tf.Variable(tf.zeros([501_000, 128]))

    def scatter(ids: Any, rows: Any) -> Any:
        module.table.scatter_add(tf.IndexedSlices(rows, ids * 500))
        return {"first": tf.gather(module.table, ids[0] * 500)}

    specs = [tf.TensorSpec([None], tf.int32, "ids"), tf.TensorSpec([None, 128], name="rows")]
    return tf.function(scatter, input_signature=specs, autograph=False)
