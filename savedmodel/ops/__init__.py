"""TensorFlow's stateless ops on NumPy: one table, with a file for each family."""

from savedmodel.ops import (
    activations,
    checks,
    convolution,
    elementwise,
    images,
    indexing,
    linear_algebra,
    parsing,
    pooling,
    printing,
    reductions,
    sampling,
    segments,
    shapes,
    sorting,
    sparse,
    special,
    strings,
    tensor_lists,
)
from savedmodel.ops.indexing import gather
from savedmodel.ops.op import merge

OPS = merge(
    activations.OPS,
    checks.OPS,
    convolution.OPS,
    elementwise.OPS,
    images.OPS,
    indexing.OPS,
    linear_algebra.OPS,
    parsing.OPS,
    pooling.OPS,
    printing.OPS,
    reductions.OPS,
    sampling.OPS,
    segments.OPS,
    shapes.OPS,
    sorting.OPS,
    sparse.OPS,
    special.OPS,
    strings.OPS,
    tensor_lists.OPS,
)

__all__ = ["OPS", "gather"]
