"""Uses of every Keras layer. A use is swept with each of the two Keras libraries that has its layer."""

import atexit
import functools
import importlib
import itertools
import os
import tempfile
from typing import NamedTuple
from unittest import mock

import numpy as np

from tests.savedmodel.ops.cases import BOTH, grid
from tests.savedmodel.ops.harness import sample, tensor
from tests.savedmodel.sweep.exports import answer, endpoint

KERAS_2, KERAS_3 = LIBRARIES = ("tf_keras", "keras")

VECTORS, STEPS, MAPS, VOLUMES = sample(3, 6), sample(2, 7, 4), sample(2, 7, 6, 4), sample(2, 4, 5, 6, 2)
BY_RANK = {1: STEPS, 2: MAPS, 3: VOLUMES}
PHOTOS = sample(3, 16, 12, 3, low=0, high=255).round()
AUDIO = sample(2, 700, low=-1, high=1)
IDS = np.int64([[3, 1, 4, 0], [2, 9, 0, 0], [5, 5, 7, 1]])
WORDS = tensor([["a", "b", ""], ["ça", "a", "a"], ["z", "b", "мир"]])
TEXTS = tensor([["Привет, мир! The cat."], ["Ça va   bien, the CAT"], [""], ["a dog's 1 day"]])
_BINS = 8  # Equalization unrolls a loop over them, and tracing the usual 256 takes many seconds
ENCODINGS = ("one_hot", "multi_hot", "count")


class Layer(NamedTuple):
    """A layer to be made. An argument may be another, a list of them, or a `Made`."""

    name: str
    args: tuple = ()
    options: dict = {}  # noqa: RUF012 (never changed)

    def __repr__(self):
        return f"{self.name}{self.args or ''}{self.options or ''}"


class Made(NamedTuple):
    """An argument that needs the library: `make(keras, tf)`."""

    make: object


class Use(NamedTuple):
    layer: Layer
    inputs: tuple
    call: object  # takes the layer and the input tensors
    adapt: object
    libraries: tuple
    fixed_batch: bool
    quantize: str | None


def layer(name, *args, **options):
    return Layer(name, args, options)


def use(
    name, *args, on=VECTORS, call=None, adapt=None, only=None, fixed_batch=False, quantize=None, **options
):
    inputs = on if type(on) is tuple else (on,)
    return Use(
        Layer(name, args, options),
        inputs,
        call or plainly,
        adapt,
        (only,) if only else LIBRARIES,
        fixed_batch,
        quantize,
    )


def plainly(layer, *inputs):
    return layer(*inputs)


def listed(layer, *inputs):
    return layer(list(inputs))


def not_training(layer, x):
    return layer(x, training=False)


def masked(layer, x, ids):
    return layer(x, mask=ids > 0)


def ragged(layer, x):
    import tensorflow as tf

    return layer(tf.RaggedTensor.from_tensor(x, lengths=tf.range(tf.shape(x)[0]) + 1))


def sparse(layer, x):
    import tensorflow as tf

    return layer(tf.sparse.from_dense(x))


def named(layer, *inputs):
    return layer(dict(zip("abc", inputs, strict=True)))


def core():
    activations = """elu exponential gelu hard_sigmoid linear mish relu selu sigmoid softmax softplus softsign
        swish tanh log_softmax relu6 leaky_relu"""
    newer = """celu glu hard_shrink hard_silu hard_tanh log_sigmoid soft_shrink sparse_plus sparse_sigmoid
        sparsemax squareplus tanh_shrink"""
    yield from (use("Activation", name) for name in activations.split())
    yield from (use("Activation", name, only=KERAS_3) for name in newer.split())
    for name in """ActivityRegularization ELU Identity LeakyReLU PReLU ReLU Softmax ThresholdedReLU
        Flatten Masking""".split():  # noqa: SIM905
        yield use(name, on=STEPS)
    yield from (use("ReLU", 2.0, 0.1, 0.5), use("Softmax", [1, 2], on=STEPS))
    yield use("Softmax", on=(sample(3, 4), IDS), call=masked)
    yield from (use("Dense", 3, "relu", on=x) for x in (VECTORS, STEPS))
    yield from (use("Dense", 3, on=VECTORS.clip(0), call=sparse), use("TernaryDense", 3))
    yield use("Dense", 3, on=STEPS, call=ragged, only=KERAS_2)
    yield use("EinsumDense", "abc,cde->abde", (None, 2, 3), bias_axes="de", on=STEPS)
    yield from (use("Embedding", 10, 4, on=IDS), use("Embedding", 10, 4, on=IDS, call=ragged, only=KERAS_2))
    yield use("ReversibleEmbedding", 10, 4, on=IDS, call=lambda layer, x: layer(layer(x), reverse=True))
    yield from (use("Lambda", lambda x: x * x + 1), use("RandomFourierFeatures", 5), use("LinearModel", 2))
    for start in ([0, 2], [0, 5]):
        yield use("Lambda", Made(functools.partial(_cache_update, start)), only=KERAS_3)
    yield use("WideDeepModel", layer("LinearModel", 2), layer("Dense", 2))
    for name in ("Add", "Average", "Concatenate", "Maximum", "Minimum", "Multiply", "Subtract"):
        yield use(name, on=(STEPS, STEPS[::-1]), call=listed)
    yield from (use("Dot", 2, normalize=each, on=(STEPS, STEPS[::-1]), call=listed) for each in BOTH)
    for name in ("AlphaDropout", "Dropout", "GaussianDropout", "GaussianNoise"):
        yield use(name, 0.3)
    yield from (use("Permute", (2, 1), on=STEPS), use("RepeatVector", 3), use("Reshape", (-1, 2)))
    yield from (use("BatchNormalization", on=x) for x in (VECTORS, MAPS, VOLUMES))
    yield from (use("BatchNormalization", 1, on=MAPS), use("SyncBatchNormalization", on=MAPS))
    yield from (use("LayerNormalization", axis, on=MAPS) for axis in (-1, [1, 2]))
    yield from (use("GroupNormalization", 2, on=MAPS), use("UnitNormalization"), use("RMSNormalization"))
    yield from (
        use("SpectralNormalization", layer("Dense", 3)),
        use("TimeDistributed", layer("Dense", 3), on=MAPS),
    )
    for name in ("Attention", "AdditiveAttention"):
        yield use(name, on=(STEPS, STEPS), call=lambda layer, *xs: layer(list(xs), use_causal_mask=True))
    yield use("Attention", True, score_mode="concat", on=(STEPS, STEPS[:, :3]), call=listed)
    for options in (layer("MultiHeadAttention", 2, 3), layer("GroupedQueryAttention", 3, 4, 2)):
        yield use(options.name, *options.args, on=(STEPS, STEPS[:, :3]))
        yield use(
            options.name,
            *options.args,
            on=STEPS,
            call=lambda layer, x: layer(x, x, use_causal_mask=True, return_attention_scores=True),
        )
    yield use("MultiHeadAttention", 2, 3, attention_axes=(1, 2), on=(MAPS, MAPS))


def _cache_update(start, keras, _tf):
    return lambda x: keras.ops.slice_update(x, start, -x[:, :2])


def precisions():
    """Other dtypes, Keras 3's quantization and LoRA."""
    for dtype in ("float64", "mixed_float16", "mixed_bfloat16"):
        exact = {"dtype": dtype, "kernel_initializer": "ones", "use_bias": False, "call": _in_whole_numbers}
        yield from (use("Dense", 3, **exact), use("Conv2D", 3, 2, on=MAPS, **exact))
    for name, args, x in (
        ("Dense", (4,), VECTORS),
        ("EinsumDense", ("abc,cd->abd", (7, 4)), STEPS),
        ("Embedding", (10, 4), IDS),
    ):
        yield use(name, *args, lora_rank=2, on=x, only=KERAS_3)
        for mode in ("int8", "int4", "float8")[: 2 if name == "Embedding" else 3]:
            yield use(name, *args, on=x, quantize=mode, only=KERAS_3)


def _in_whole_numbers(layer, x):
    import tensorflow as tf

    return tf.cast(layer(tf.round(x)), tf.float32)


def wrappers():
    """Layers that hold a model of another kind, or a vocabulary that changes."""
    yield use("TFSMLayer", Made(_exported_model))
    yield use("JaxLayer", Made(lambda *_: _jax_model), params={"w": sample(6, 2)}, fixed_batch=True)
    yield use("FlaxLayer", Made(lambda *_: importlib.import_module("flax.linen").Dense(3)), fixed_batch=True)
    vocabulary = Made(lambda _, tf: tf.constant(list("abcdefghij")))
    yield from (
        use("DynamicLookup", 10, vocabulary, on=WORDS),
        use("DynamicEmbedding", 10, 2, vocabulary, on=WORDS),
    )


def _exported_model(keras, _tf):
    path = tempfile.TemporaryDirectory()
    atexit.register(path.cleanup)
    keras.Sequential([keras.Input((6,)), keras.layers.Dense(2)]).export(path.name, verbose=False)
    return path.name


def _jax_model(params, inputs):
    return importlib.import_module("jax.nn").gelu(inputs @ params["w"])


def spatial():
    for rank, x in BY_RANK.items():
        for name in ("Conv{}D", "Conv{}DTranspose", "SeparableConv{}D"):
            yield use(name.format(rank), 4, 3, 2, "same", on=x)
            if "Transpose" not in name:  # TensorFlow's CPU kernels for those have no dilation
                yield use(name.format(rank), 4, 2, dilation_rate=2, on=x)
        yield use(f"Conv{rank}D", 4, 2, groups=2, on=x)
        yield use(f"DepthwiseConv{rank}D", 3, depth_multiplier=2, on=x)
        yield from (use(f"LocallyConnected{rank}D", 2, 3, implementation=each, on=x) for each in (1, 2, 3))
        for kind in ("Average", "Max"):
            yield from (use(f"{kind}Pooling{rank}D", 3, 2, each, on=x) for each in ("same", "valid"))
            yield from (
                use(f"Global{kind}Pooling{rank}D", on=x),
                use(f"Adaptive{kind}Pooling{rank}D", 3, on=x),
            )
        yield from (use(f"{name}{rank}D", 1, on=x) for name in ("Cropping", "ZeroPadding"))
        yield from (use(f"UpSampling{rank}D", on=x), use(f"SpatialDropout{rank}D", 0.3, on=x))
    for name in ("Conv2D", "SeparableConv2D", "MaxPooling2D", "AveragePooling2D", "UpSampling2D"):
        sizes = (3, 2) if "Conv" in name else (2,)
        yield use(name, *sizes, data_format="channels_first", on=MAPS, only=KERAS_3)
    yield use("Conv1D", 3, 3, padding="causal", dilation_rate=2, on=STEPS)
    yield use("Conv2DTranspose", 3, 2, dilation_rate=2, on=MAPS, only=KERAS_2)
    yield use("Conv2DTranspose", 3, 3, 2, output_padding=1, on=MAPS)
    for method in ("bilinear", "bicubic", "lanczos3", "lanczos5"):
        yield use("UpSampling2D", (2, 3), interpolation=method, on=MAPS)


def recurrent():
    steps = sample(3, 4, 5), IDS
    for name in ("SimpleRNN", "GRU", "LSTM"):
        yield use(name, 3, return_sequences=True, return_state=True, go_backwards=True, on=steps, call=masked)
        yield use("RNN", layer(f"{name}Cell", 3), on=STEPS)
    yield from (use("LSTM", 3, on=STEPS), use("GRU", 3, reset_after=False, unroll=True, on=STEPS[:, :2]))
    yield use("GRU", 3, on=STEPS, call=ragged, only=KERAS_2)
    yield use("SimpleRNN", 3, stateful=True, on=STEPS, fixed_batch=True)
    yield use("RNN", layer("StackedRNNCells", [layer("GRUCell", 3), layer("SimpleRNNCell", 2)]), on=STEPS)
    yield use("Bidirectional", layer("SimpleRNN", 3, return_sequences=True), on=steps, call=masked)
    for rank, x in BY_RANK.items():
        yield use(f"ConvLSTM{rank}D", 2, 2, padding="same", on=np.stack([x, -x], 1))


def categorical():
    for mode, as_sparse in [("int", False), *itertools.product(ENCODINGS, BOTH)]:
        options, column = {"output_mode": mode, "sparse": as_sparse}, slice(1 if mode == "one_hot" else None)
        words, ids = WORDS[:, column], IDS[:, column]
        if as_sparse and mode == "one_hot":  # Keras 3 can trace this only for a fixed batch size
            options["fixed_batch"] = True
        yield use("StringLookup", vocabulary=["a", "b"], num_oov_indices=2, on=words, **options)
        yield use("IntegerLookup", adapt=IDS[:2], on=ids, **options)
        yield use("Hashing", 7, on=words, **options)
        yield use("Discretization", [-1.0, 0.0, 1.5], on=VECTORS[:, column], **options)
        if mode != "int":
            only = KERAS_2 if as_sparse and mode != "one_hot" else None  # Keras 3 itself fails on those
            yield use("CategoryEncoding", 10, on=ids, only=only, **options)
        if mode in ("int", "one_hot"):
            pair = WORDS[:, :1], IDS[:, :1]
            yield use("HashedCrossing", 11, on=pair, call=lambda layer, *xs: layer(xs), **options)
    for name, x in (("StringLookup", WORDS), ("IntegerLookup", IDS)):
        weights = {
            "vocabulary": np.unique(x[0]).tolist()[1:],
            "idf_weights": [0.3, 2.0, 1.1][: x.shape[1] - 1],
        }
        yield use(name, output_mode="tf_idf", on=x, **weights)
        yield use(name, output_mode="tf_idf", sparse=True, on=x, only=KERAS_2, **weights)
        yield use(name, 12, adapt=x[:2], output_mode="multi_hot", pad_to_max_tokens=True, on=x)
        yield use(name, adapt=x, num_oov_indices=0, on=x)
        yield use(name, adapt=x[:2], mask_token=x.item(2), num_oov_indices=3, on=x)
        yield use(name, adapt=x[:2], invert=True, on=IDS)
        yield from (
            use(name, adapt=x[:2], on=x, call=ragged),
            use(name, adapt=x[:2], on=x, call=sparse, only=KERAS_2),
        )
        yield from (use("Hashing", 99, salt=salt, on=x) for salt in (7, [133, 137]))
        yield use("Hashing", 99, mask_value=x.item(2), on=x)
        yield from (use("Hashing", 99, salt=1, on=x, call=call) for call in (ragged, sparse))
    yield use("StringLookup", adapt=WORDS[:1], num_oov_indices=9, salt=[1, 2], on=WORDS, only=KERAS_3)
    yield use("IntegerLookup", adapt=IDS[:1], num_oov_indices=9, oov_method="farmhash", on=IDS, only=KERAS_3)
    for call in (ragged, sparse):
        yield use("CategoryEncoding", 10, "count", on=IDS, call=call, only=KERAS_2)
        yield use("Discretization", [0.0], on=VECTORS, call=call, only=KERAS_2)
    weighted = (IDS, sample(*IDS.shape))
    yield use(
        "CategoryEncoding", 10, "count", on=weighted, call=lambda layer, x, w: layer(x, count_weights=w)
    )
    yield use("Discretization", num_bins=4, adapt=VECTORS)
    yield from (use("Normalization", adapt=VECTORS, **each) for each in grid(axis=(-1, None), invert=BOTH))
    row = (WORDS[:, :1], IDS[:, :1], VECTORS[:, :1])
    for kinds, mode in (
        (("string_categorical", "integer_hashed", "float_normalized"), "concat"),
        (("string_hashed", "integer_categorical", "float_discretized"), "dict"),
        (("string_hashed", "integer_hashed", "float_rescaled"), "concat"),
    ):
        features, data = dict(zip("abc", kinds, strict=True)), dict(zip("abc", row, strict=True))
        yield use("FeatureSpace", features, mode, [("a", "b")], on=row, call=named, adapt=data)
    yield use("DenseFeatures", Made(_feature_columns), on=(WORDS, IDS, VECTORS[:, :1]), call=named)
    yield use("SequenceFeatures", Made(_sequence_columns), on=WORDS, call=_as_sequence)


def _feature_columns(_keras, tf):
    columns = tf.feature_column
    words, number = (
        columns.categorical_column_with_vocabulary_list("a", ["a", "b"]),
        columns.numeric_column("c"),
    )
    buckets = columns.bucketized_column(number, [-1.0, 1.0])
    return [
        number,
        buckets,
        columns.indicator_column(words),
        columns.indicator_column(columns.crossed_column([words, buckets], 9)),
        columns.embedding_column(columns.categorical_column_with_identity("b", 10), 3, "sqrtn"),
        columns.embedding_column(columns.categorical_column_with_hash_bucket("a", 5), 3, max_norm=0.5),
    ]


def _sequence_columns(_keras, tf):
    words = tf.feature_column.sequence_categorical_column_with_hash_bucket("a", 9)
    return [tf.feature_column.embedding_column(words, 3), tf.feature_column.indicator_column(words)]


def _as_sequence(layer, x):
    return sparse(lambda values: layer({"a": values}), x)


def text():
    options = {"on": TEXTS, "adapt": TEXTS[:2]}
    for mode in ("multi_hot", "count", "tf_idf"):
        yield use("TextVectorization", output_mode=mode, **options)
        only = KERAS_2 if mode == "tf_idf" else None  # Keras 3 itself fails on that
        yield use("TextVectorization", output_mode=mode, sparse=True, only=only, **options)
    for standardize in (None, "lower", "strip_punctuation", Made(lambda _, tf: _without_markup)):
        yield use("TextVectorization", standardize=standardize, **options)
    for split in (None, "character", Made(lambda _, tf: lambda x: tf.strings.split(x, ","))):
        yield use("TextVectorization", split=split, **options)
    yield from (use("TextVectorization", ngrams=each, **options) for each in (2, (1, 3)))
    yield from (use("TextVectorization", output_sequence_length=each, **options) for each in (None, 2, 9))
    yield use("TextVectorization", ragged=True, **options)
    yield use("TextVectorization", 40, split="character", ngrams=2, output_mode="count", **options)
    yield use("TextVectorization", 20, output_mode="multi_hot", pad_to_max_tokens=True, **options)


def _without_markup(x):
    import tensorflow as tf

    return tf.strings.regex_replace(tf.strings.lower(x, "utf-8"), r"<[^>]*>|(\pL)\pP+", r"\1")


def images():
    yield from (use("CenterCrop", *size, on=PHOTOS) for size in ((8, 5), (20, 20)))
    yield from (use("Rescaling", 1 / 255, -1, on=x) for x in (PHOTOS, PHOTOS.astype("uint8")))
    for method in ("bilinear", "nearest", "bicubic", "lanczos3", "lanczos5"):
        yield use("Resizing", 7, 20, method, on=PHOTOS)
        yield use("Resizing", 7, 20, method, antialias=True, on=PHOTOS, only=KERAS_3)
    for method in ("area", "gaussian", "mitchellcubic"):
        yield use("Resizing", 7, 20, method, on=PHOTOS, only=KERAS_2)
    yield use("Resizing", 7, 20, crop_to_aspect_ratio=True, on=PHOTOS)
    yield use("Resizing", 7, 20, pad_to_aspect_ratio=True, on=PHOTOS, only=KERAS_3)
    yield use("Resizing", 7, 20, on=PHOTOS, call=ragged, only=KERAS_2)
    yield from (use("AutoContrast", on=PHOTOS), use("Equalization", bins=_BINS, on=PHOTOS))
    yield use("ContrastLimitedAdaptiveHistogramEqualization", tile_grid_size=(2, 2), on=PHOTOS)
    yield use("Pipeline", [layer("Rescaling", 0.5), layer("CenterCrop", 4, 4)], on=PHOTOS)
    yield use(
        "MaxNumBoundingBoxes",
        3,
        bounding_box_format="xyxy",
        on=(PHOTOS, sample(3, 4, 4), IDS),
        call=_with_boxes,
    )
    for decibels in BOTH:
        yield use("MelSpectrogram", 256, 64, num_mel_bins=12, power_to_db=decibels, on=AUDIO)
    for mode in ("log", "magnitude", "psd", "real", "imag", "angle", "stft"):
        yield use("STFTSpectrogram", mode, 32, 16, on=AUDIO[..., None])


def _with_boxes(layer, photos, boxes, labels):
    return layer({"images": photos, "bounding_boxes": {"boxes": boxes, "labels": labels}})


def augmentation():
    """Keras 3's `export` leaves most of these layers on, drawing from a seed that is saved with the model."""
    factors = """RandomBrightness RandomColorDegeneration RandomContrast RandomHeight RandomHue RandomRotation
        RandomSaturation RandomSharpness RandomShear RandomWidth RandomZoom RandomGrayscale RandomInvert
        Solarization"""
    defaults = """CutMix MixUp Mosaic RandomElasticTransform RandomErasing RandomFlip RandomGaussianBlur
        RandomPerspective"""
    layers = [
        *(layer(name, 0.4) for name in factors.split()),
        *map(layer, defaults.split()),
        layer("AugMix", num_chains=1, chain_depth=1),
        layer("RandAugment", num_ops=1),
        layer("RandomColorJitter", (0, 255), 0.2, 0.2, 0.2, 0.2),
        layer("RandomCrop", 8, 5),
        layer("RandomPosterization", 4),
        layer("RandomTranslation", 0.2, 0.3),
    ]
    for name, args, options in layers:
        yield use(name, *args, on=PHOTOS, call=not_training, **options)
        yield use(name, *args, on=PHOTOS, only=KERAS_3, **options)
    yield from (use("RandomFlip", mode, on=PHOTOS, only=KERAS_3) for mode in ("horizontal", "vertical"))
    for options in grid(
        fill_mode=("constant", "nearest", "reflect", "wrap"), interpolation=("bilinear", "nearest")
    ):
        yield use("RandomTranslation", 0.2, 0.3, on=PHOTOS, only=KERAS_3, **options)


GROUPS = {
    each.__name__: each
    for each in (core, precisions, wrappers, spatial, recurrent, categorical, text, images, augmentation)
}


def layer_classes(library):
    """The library's public layer classes, each under its own name and not under an alias."""
    keras = importlib.import_module(library)
    modules = [keras.layers, keras.utils]
    if library == KERAS_2:
        modules += [keras.experimental, keras.layers.experimental, keras.layers.experimental.preprocessing]
    members = (getattr(module, name) for module in modules for name in dir(module))
    return {
        each.__name__: each
        for each in members
        if isinstance(each, type) and issubclass(each, keras.layers.Layer)
    }


def names_in(value):
    if isinstance(value, Layer):
        return {value.name, *names_in(list(value.args))}
    return set().union(*map(names_in, value)) if isinstance(value, list) else set()


def unswept(library):
    uses = (each for group in GROUPS.values() for each in group() if library in each.libraries)
    return layer_classes(library).keys() - names_in([each.layer for each in uses])


def _make(value, keras, classes):
    import tensorflow as tf

    if isinstance(value, Layer):
        options = {name: _make(each, keras, classes) for name, each in value.options.items()}
        return classes[value.name](*_make(list(value.args), keras, classes), **options)
    if isinstance(value, Made):
        return value.make(keras, tf)
    return [_make(each, keras, classes) for each in value] if isinstance(value, list) else value


def _built(use, keras, classes):
    import tensorflow as tf

    made = _make(use.layer, keras, classes)
    if hasattr(made, "equalization"):
        made.equalization.bins = _BINS
    if use.adapt is not None:
        made.adapt(tf.data.Dataset.from_tensors(use.adapt))
    use.call(made, *map(tf.constant, use.inputs))
    # Fresh biases and statistics are all zeros or ones, which would hide a mix-up between them.
    for weight in made.weights if use.adapt is None and "dtype" not in use.layer.options else ():
        if getattr(weight, "dtype", None) == "float32":
            weight.assign(weight.numpy() + sample(*weight.numpy().shape, low=-0.2, high=0.2))
    if use.quantize:
        made.quantize(use.quantize)
    return made


def _parts(made, library):
    """What the exporter must track. Keras 2's FeatureSpace does not set itself up as a layer."""
    if library == KERAS_2 and type(made).__name__ == "FeatureSpace":
        return made.preprocessors.values()
    return [made]


def export(library, group, path):
    """Write the group's uses as one model, through Keras's own exporter. Returns TensorFlow's answers."""
    import tensorflow as tf

    keras, classes = importlib.import_module(library), layer_classes(library)
    keras.utils.set_random_seed(0)
    keras.utils.disable_interactive_logging()
    uses = [each for each in GROUPS[group]() if library in each.libraries and each.layer.name in classes]
    archive, pending = keras.export.ExportArchive(), {}
    with mock.patch.object(
        tf.compat.v2, "keras", keras
    ):  # as TF_USE_LEGACY_KERAS would, which Keras 2 counts on
        for position, each in enumerate(uses):
            made = _built(each, keras, classes)
            for part in _parts(made, library):
                archive.track(part)
            key, known_axes = f"use{position}", slice(0 if each.fixed_batch else 1, None)
            flat, signature = endpoint(functools.partial(each.call, made), each.inputs, known_axes)
            function = archive.add_endpoint(key, flat, signature) or getattr(archive, key)
            pending[key] = f"{each.layer} {each.call.__name__}", function, each.inputs
        archive.write_out(os.fspath(path))
    # After the export, since a call moves the seeds and states that the model must start from.
    return {key: answer(*each) for key, each in pending.items()}
