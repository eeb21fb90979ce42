"""TensorFlow's stateless ops on NumPy: one table, with a file or a folder for each family."""

from savedmodel.ops import (
    activations,
    audio,
    checks,
    convolution,
    counting,
    elementwise,
    indexing,
    linear_algebra,
    optionals,
    pooling,
    quantization,
    reductions,
    sampling,
    seeded_sampling,
    segments,
    shapes,
    sorting,
    special,
    tensor_lists,
)
from savedmodel.ops.images import blocks, codecs, colours, resizing, suppression, warping
from savedmodel.ops.indexing import gather
from savedmodel.ops.op import merge
from savedmodel.ops.parsing import binary, delimited, examples, sequences
from savedmodel.ops.sparse import arithmetic, crosses, ragged, sets, tensors
from savedmodel.ops.text import hashing, patterns, printing, scripts, splitting, strings, unicode

OPS = merge(
    activations.OPS,
    arithmetic.OPS,
    audio.OPS,
    binary.OPS,
    blocks.OPS,
    checks.OPS,
    codecs.OPS,
    colours.OPS,
    convolution.OPS,
    counting.OPS,
    crosses.OPS,
    delimited.OPS,
    elementwise.OPS,
    examples.OPS,
    hashing.OPS,
    indexing.OPS,
    linear_algebra.OPS,
    optionals.OPS,
    patterns.OPS,
    pooling.OPS,
    printing.OPS,
    quantization.OPS,
    ragged.OPS,
    reductions.OPS,
    resizing.OPS,
    sampling.OPS,
    scripts.OPS,
    seeded_sampling.OPS,
    segments.OPS,
    sequences.OPS,
    sets.OPS,
    shapes.OPS,
    sorting.OPS,
    special.OPS,
    splitting.OPS,
    strings.OPS,
    suppression.OPS,
    tensor_lists.OPS,
    tensors.OPS,
    unicode.OPS,
    warping.OPS,
)

__all__ = ["OPS", "gather"]
