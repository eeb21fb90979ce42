"""Serving functions as people write them with TensorFlow's own API. Import this only in the oracle."""

import os

import numpy as np
import tensorflow as tf

from tests.savedmodel.ops.harness import sample, tensor
from tests.savedmodel.ops.media_cases import animation, encoded, wav
from tests.savedmodel.ops.text_cases import example, sequence_example
from tests.savedmodel.sweep.exports import answer, endpoint

TEXTS = tensor(["Héllo, <b>wörld</b>! 42", "", "日本語 is  a😀 text"])
IMAGES = sample(2, 12, 10, 3, low=0, high=1)
IDS = np.int64([[3, 1, 4, 0], [0, 0, 0, 0], [5, 5, 7, 1]])
BOXES, SCORES = np.sort(sample(2, 20, 2, 2, low=0, high=1), 2).reshape(2, 20, 4), sample(2, 20, low=0, high=1)
SEED = [1, 2]


def ragged(x):
    return tf.ragged.boolean_mask(x, x != 0)


def images():
    def batch(decode):
        def one(file):
            return tf.image.resize(tf.image.convert_image_dtype(decode(file), tf.float32), (8, 8))

        return lambda files: tf.map_fn(one, files, fn_output_signature=tf.float32)

    files = tensor([encoded("JPEG"), encoded("PNG", "RGBA"), encoded("JPEG", "L", (40, 9))])
    yield "jpeg", batch(lambda x: tf.io.decode_jpeg(x, 3)), files
    yield (
        "base64",
        batch(lambda x: tf.io.decode_png(tf.io.decode_base64(x), 3)),
        tf.io.encode_base64(files).numpy(),
    )
    files = tensor([*files, encoded("BMP"), animation("GIF")])
    yield "any_format", batch(lambda x: tf.io.decode_image(x, 3, expand_animations=False)), files
    yield "is_jpeg", lambda x: tf.map_fn(tf.io.is_jpeg, x, fn_output_signature=tf.bool), files
    for method in ("area", "bicubic", "gaussian", "lanczos3", "mitchellcubic", "nearest"):
        yield method, lambda x, method=method: tf.image.resize(x, (5, 17), method, antialias=True), IMAGES
    for name, arguments in {
        "adjust_brightness": (0.1,),
        "adjust_contrast": (2,),
        "adjust_gamma": (0.5,),
        "adjust_hue": (0.2,),
        "adjust_saturation": (0.5,),
        "central_crop": (0.6,),
        "crop_to_bounding_box": (1, 2, 5, 5),
        "flip_left_right": (),
        "image_gradients": (),
        "pad_to_bounding_box": (1, 2, 15, 15),
        "per_image_standardization": (),
        "resize_with_crop_or_pad": (8, 14),
        "resize_with_pad": (8, 14),
        "rgb_to_grayscale": (),
        "rgb_to_yuv": (),
        "rot90": (3,),
        "sobel_edges": (),
        "stateless_random_flip_left_right": (SEED,),
        "stateless_random_crop": ((1, 4, 4, 3), SEED),
        "stateless_random_hue": (0.2, SEED),
        "total_variation": (),
    }.items():
        yield name, lambda x, name=name, arguments=arguments: getattr(tf.image, name)(x, *arguments), IMAGES
    yield "ssim", lambda x: (tf.image.ssim(x, x * x, 1, 3), tf.image.psnr(x, x * x, 1)), IMAGES
    yield "jpeg_quality", lambda x: tf.image.adjust_jpeg_quality(x[0], 50), IMAGES
    yield "round_trip", lambda x: tf.io.decode_png(tf.io.encode_png(tf.cast(x[0] * 255, tf.uint8))), IMAGES

    def detect(x, boxes, scores):
        kept = tf.gather(boxes[0], tf.image.non_max_suppression(boxes[0], scores[0], 4, 0.2))
        return tf.image.crop_and_resize(x, kept, tf.zeros(tf.shape(kept)[:1], tf.int32), (3, 3))

    yield "detect", detect, IMAGES, BOXES, SCORES
    yield (
        "padded",
        lambda *xs: tf.image.non_max_suppression_padded(*xs, 5, 0.2, 0.1, True, tile_size=8),
        BOXES,
        SCORES,
    )
    yield (
        "soft",
        lambda b, s: tf.image.non_max_suppression_with_scores(b[0], s[0], 9, soft_nms_sigma=0.5),
        BOXES,
        SCORES,
    )
    yield (
        "combined",
        lambda b, s: tf.image.combined_non_max_suppression(b[:, :, None], s[..., None], 3, 5),
        BOXES,
        SCORES,
    )


def text():
    strings = tf.strings
    yield "clean", lambda x: strings.regex_replace(strings.lower(x, "utf-8"), r"<[^>]+>|\p{P}", " "), TEXTS
    yield "match", lambda x: strings.regex_full_match(x, r".*\d{2}"), TEXTS
    yield "characters", lambda x: strings.unicode_split_with_offsets(x, "UTF-8"), TEXTS
    yield "scripts", lambda x: strings.unicode_script(strings.unicode_decode(x, "UTF-8")), TEXTS
    yield (
        "reversed",
        lambda x: strings.unicode_encode(strings.unicode_decode(x, "UTF-8")[:, ::-1], "UTF-8"),
        TEXTS,
    )
    yield "bytes", lambda x: strings.bytes_split(strings.split(x)).to_tensor(), TEXTS
    yield "ngrams", lambda x: strings.ngrams(strings.split(x), (1, 2), pad_values="#").to_sparse(), TEXTS
    yield "join", lambda x: strings.reduce_join(strings.split(x)[:, :2], -1, separator="_"), TEXTS
    yield "strong", lambda x: strings.to_hash_bucket_strong(strings.split(x), 99, [1, 2]), TEXTS
    yield "hashes", lambda x: (strings.to_hash_bucket(x, 99), tf.fingerprint(x)), TEXTS
    yield (
        "map_to_ragged",
        lambda x: tf.map_fn(strings.split, x, fn_output_signature=tf.RaggedTensorSpec([None], tf.string, 0)),
        TEXTS,
    )


def ragged_tensors():
    for name, function in {
        "concat": lambda r: tf.concat([r, r], 1),
        "stack": lambda r: tf.ragged.stack([r, r + 1], 1),
        "reductions": lambda r: (tf.reduce_sum(r, 0), tf.reduce_max(r, 1), tf.reduce_mean(r, 1)),
        "slices": lambda r: (r[1:, -2:], r[2], r[::2]),
        "gathers": lambda r: (tf.gather(r, [[2, 0], [1, 1]]), tf.gather_nd(r, [[0, 1], [2, 3]])),
        "embedding": lambda r: tf.reduce_sum(tf.nn.embedding_lookup(sample(9, 2), r), 1),
        "lookup_sparse": lambda r: tf.nn.safe_embedding_lookup_sparse(sample(9, 2), r),
        "where": lambda r: tf.where(r > 3, r, -r),
        "broadcast": lambda r: r + tf.range(r.nrows())[:, None],
        "tile": lambda r: tf.reverse(tf.tile(r, [2, 2]), [1]),
        "range": lambda r: tf.ragged.range(r.row_lengths()),
        "one_hot": lambda r: tf.one_hot(r, 8).to_tensor(),
        "softmax": lambda r: tf.nn.softmax(tf.cast(r, tf.float32)),
        "cumsum": lambda r: tf.math.cumsum(r, 1),
        "bincount": lambda r: (tf.math.bincount(r, axis=-1), tf.sparse.bincount(r, axis=-1)),
        "cross": lambda r: (tf.ragged.cross([r, r]), tf.ragged.cross_hashed([r, r], 9)),
        "partitions": lambda r: tf.ragged.stack_dynamic_partitions(r.values, r.values % 3, 3),
        "map": lambda r: tf.map_fn(lambda row: tf.unique(row).y, r),
        "map_nested": lambda r: tf.map_fn(lambda rows: rows[:, :1], tf.ragged.stack([r, r + 1])),
        "map_to_dense": lambda r: tf.map_fn(tf.size, r, fn_output_signature=tf.int32),
        "variant": lambda r: type(r)._from_variant(r._to_variant(True), r.dtype, 1),
    }.items():
        yield name, lambda x, function=function: function(ragged(x)), IDS
    yield "map_of_nothing", lambda x: tf.map_fn(lambda row: row + 1, ragged(x)), IDS[:0]


def sparse_tensors():
    sparse, sets = tf.sparse, tf.sets
    for name, function in {
        "concat": lambda s: sparse.concat(1, [s, s]),
        "transpose": sparse.transpose,
        "slice": lambda s: sparse.slice(s, [1, 1], [2, 2]),
        "split": lambda s: sparse.split(s, num_split=2, axis=1),
        "arithmetic": lambda s: (sparse.add(s, s), s * 2, sparse.reduce_sum(s, 1), sparse.reduce_max(s, 0)),
        "matmul": lambda s: sparse.sparse_dense_matmul(tf.cast(s, tf.float32), sample(4, 2)),
        "indicator": lambda s: sparse.to_indicator(s, 9),
        "retain": lambda s: sparse.fill_empty_rows(sparse.retain(s, s.values > 3), 0),
        "embedding": lambda s: tf.nn.safe_embedding_lookup_sparse(sample(9, 2), s, tf.cast(s, tf.float32)),
        "cross": lambda s: (sparse.cross([s, s]), sparse.cross_hashed([s, s], 9)),
        "sets": lambda s: (sets.size(s), sets.union(s, s * 2), sets.difference(sparse.to_dense(s * 2), s)),
        "to_ragged": tf.RaggedTensor.from_sparse,
    }.items():
        yield name, lambda x, function=function: function(sparse.from_dense(x)), IDS[::2]


def records():
    io = tf.io
    context = {"n": io.FixedLenFeature((), tf.int64, -1), "s": io.RaggedFeature(tf.string)}
    lists = {
        "x": io.FixedLenSequenceFeature([2], tf.float32, allow_missing=True),
        "w": io.VarLenFeature(tf.string),
        "r": io.RaggedFeature(tf.string),
    }
    sequences = tensor(
        [
            sequence_example(
                example(n=[1], s=[b"a", b"b"]),
                x=[[1.0, 2.0], [3.0, 4.0]],
                w=[[b"c"], []],
                r=[[], [b"d", b"e"]],
            ),
            sequence_example(example(), w=[[b"f"]], r=[[b"g"]]),
        ]
    )
    yield "sequences", lambda x: io.parse_sequence_example(x, context, lists), sequences
    yield "one_sequence", lambda x: io.parse_single_sequence_example(x[0], context, lists), sequences
    features = {
        "sparse": io.SparseFeature("i", "v", tf.float32, 9),
        "nested": io.RaggedFeature(tf.int64, "ids", [io.RaggedFeature.RowLengths("lengths")]),
    }
    examples = tensor(
        [
            example(i=[4, 2], v=[1.0, 2.0], ids=[7, 8], lengths=[0, 2]),
            example(i=[1], v=[3.0], ids=[9], lengths=[1]),
        ]
    )
    yield "examples", lambda x: io.parse_example(x, features), examples
    yield "csv", lambda x: io.decode_csv(x, [0.0, "?", [7]]), tensor(['1.5,"a,b",', "2,,3"])
    yield "tensor", lambda x: io.parse_tensor(io.serialize_tensor(x), x.dtype), IDS

    def speech(files):
        audio, rate = tf.audio.decode_wav(files[0], 1, 800)
        powers = tf.raw_ops.AudioSpectrogram(input=audio, window_size=256, stride=128, magnitude_squared=True)
        return tf.raw_ops.Mfcc(spectrogram=powers, sample_rate=rate), tf.abs(
            tf.signal.stft(audio[:, 0], 64, 32)
        )

    yield "speech", speech, tensor([wav(sample(700, 2) * 9000)])


def control():
    def collect(x):
        rows = tf.TensorArray(x.dtype, 2, infer_shape=False).split(x, [1, tf.shape(x)[0] - 1])
        return rows.read(1), rows.concat()

    def branch(x):
        with tf.GradientTape() as tape:  # makes the branches return their intermediate values as optionals
            tape.watch(x)
            y = tf.cond(x[0, 0] > 0, lambda: tf.sin(x) * x, lambda: tf.exp(x) * x)
        return tape.gradient(y, x)

    yield "tensor_array", collect, IDS
    yield "optionals", branch, SCORES
    yield "has_value", lambda x: tf.experimental.Optional.from_value(x).has_value(), IDS
    yield "sorting", lambda x: (tf.sort(x), tf.argsort(x, stable=True), tf.repeat(x[0], x[2])), IDS
    yield "sampling", lambda x: tf.random.stateless_categorical(x, 3, SEED), SCORES
    yield "ctc", lambda x: tf.nn.ctc_greedy_decoder(x[0], [12] * 10)[0], IMAGES


GROUPS = (images, text, ragged_tensors, sparse_tensors, records, control)


def export(path):
    """Write every function as a signature of one model. Returns TensorFlow's answers."""
    module, answers, signatures = tf.Module(), {}, {}
    for group in GROUPS:
        for name, function, *inputs in group():
            key, (flat, signature) = f"{group.__name__}_{name}", endpoint(function, inputs)
            signatures[key] = tf.function(flat, input_signature=signature, autograph=False)
            answers[key] = answer(key, signatures[key], inputs)
    tf.saved_model.save(module, os.fspath(path), signatures)
    return answers
