"""The rows of `calls` for the ops around a model: lookup tables, image files, boxes and text."""

import functools
import io
import itertools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import Process, Row, ratios

_TABLE_KEYS, _VOCABULARY = 500_000, 10_000
# Each signature's description, the calls in one round, and the most that it may take of TensorFlow's time.
_CASES = {
    "insert": ("insert one key into a table of 500,000", 100, 3),
    "photo": ("decode a 1024x768 JPEG and resize it", 5, 1.25),
    "photos": ("decode 16 500x375 JPEGs in a loop and resize them", 3, 1.25),
    "boxes": ("non-max suppression, 1,917 boxes of 90 classes", 1, None),
    "vectorize": ("TextVectorization of 64 sentences", 30, 1.25),
    "look_up": ("split 64 sentences, and look up or hash each word", 30, 1.25),
    "text": ("clean with RE2, split and hash 64 sentences", 10, 1.25),
}


def _export(path: Path) -> None:
    import keras
    import tensorflow as tf

    module, vocabulary = tf.Module(), [f"word{number}" for number in range(_VOCABULARY)]
    vectorizer = keras.layers.TextVectorization(vocabulary=vocabulary, output_sequence_length=50)
    entries = tf.lookup.KeyValueTensorInitializer(vocabulary, np.arange(_VOCABULARY))
    module.vectorizer, module.vocabulary = vectorizer, tf.lookup.StaticVocabularyTable(entries, 100)
    module.table = tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, -1)
    module.table.insert([f"word{number}" for number in range(_TABLE_KEYS)], np.arange(_TABLE_KEYS))

    def insert(x: Any) -> Any:
        module.table.insert(x, tf.ones(tf.shape(x), tf.int64))
        return module.table.size()

    def photo(x: Any) -> Any:
        return tf.image.resize(tf.io.decode_jpeg(x[0], 3), (224, 224))

    def photos(x: Any) -> Any:
        return tf.map_fn(photo, x[:, None], fn_output_signature=tf.float32)

    def vectorize(x: Any) -> Any:
        return vectorizer(x)

    def look_up(x: Any) -> Any:
        return module.vocabulary.lookup(tf.strings.split(x)).to_tensor()

    def boxes(x: Any) -> Any:
        return tf.image.combined_non_max_suppression(x[:, :, None, :4], x[..., 4:], 100, 100, 0.6, 0.05)[0]

    def text(x: Any) -> Any:
        words = tf.strings.split(tf.strings.regex_replace(tf.strings.lower(x), r"<[^>]*>|\pP", ""))
        return tf.strings.to_hash_bucket_fast(words, 1 << 20).to_tensor()

    strings, floats = tf.TensorSpec([None], tf.string, "x"), tf.TensorSpec([1, None, 94], tf.float32, "x")
    signatures = {
        each.__name__: tf.function(each, [floats if each is boxes else strings], autograph=False)
        for each in (insert, photo, photos, boxes, vectorize, look_up, text)
    }
    tf.saved_model.save(module, str(path), signatures)


def _inputs() -> dict[str, Callable[[], Any]]:
    from PIL import Image

    def jpeg(size: tuple[int, int]) -> bytes:
        file = io.BytesIO()
        Image.fromarray(random.integers(256, size=(96, 128, 3), dtype=np.uint8)).resize(size).save(
            file, "JPEG"
        )
        return file.getvalue()

    random, numbers = np.random.default_rng(0), itertools.count()
    photo, photos = (
        np.array([jpeg((1024, 768))], object),
        np.array([jpeg((500, 375)) for _ in range(16)], object),
    )
    corners = random.random((1, 1917, 2))
    scored = np.concatenate([corners, corners + 0.2, random.random((1, 1917, 90)) ** 50], 2, dtype=np.float32)
    words = random.choice(
        ["The", "plot,", "was<br />", "thin.", "Très", "bien!", "a", "masterpiece"], (64, 30)
    )
    sentences = np.array([" ".join(each).encode() for each in words], object)
    ranks = random.zipf(1.2, (64, 30))  # the rare ones are not in the vocabulary
    prose = np.array([" ".join(map("word{}".format, each)).encode() + b"." for each in ranks], object)
    return {
        "insert": lambda: np.array([b"new%d" % next(numbers)], object),
        "photo": lambda: photo,
        "photos": lambda: photos,
        "boxes": lambda: scored,
        "vectorize": lambda: prose,
        "look_up": lambda: prose,
        "text": lambda: sentences,
    }


@functools.cache
def _caller(path: Path, is_ours: bool) -> Callable[[str], Any]:
    inputs = _inputs()
    if is_ours:
        import savedmodel

        model, convert = savedmodel.load(path), np.asarray
    else:
        import tensorflow as tf

        model, convert = tf.saved_model.load(str(path)), tf.constant
    return lambda key: np.asarray(model.signatures[key](x=convert(inputs[key]()))["output_0"])


def _time(path: Path, is_ours: bool, key: str, count: int) -> tuple[float, Any]:
    """The seconds for one call, and the last result."""
    call = _caller(path, is_ours)
    started = time.perf_counter()
    results = [call(key) for _ in range(count)]
    return (time.perf_counter() - started) / count, results[-1]


def compare(path: Path, ours: Process, theirs: Process, repeats: int) -> list[Row]:
    rows = []
    theirs(_export, path)
    for key, (case, count, most) in _CASES.items():
        rounds = [
            (ours(_time, path, True, key, count), theirs(_time, path, False, key, count))
            for _ in range(repeats + 1)
        ]
        for (_, found), (_, expected) in rounds:
            np.testing.assert_allclose(found, expected, atol=1e-3, err_msg=case)
        our_times, their_times = ([each[side][0] for each in rounds[1:]] for side in (0, 1))
        note = f"{np.median(our_times) * 1000:.3g} ms against {np.median(their_times) * 1000:.3g} ms"
        rows.append(Row(f"{case}, over TensorFlow", ratios(our_times, their_times), at_most=most, note=note))
    return rows
