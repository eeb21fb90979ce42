"""Inputs for the ops on sparse and ragged tensors and on sets."""

import itertools

import numpy as np

from tests.savedmodel.ops.cases import BOTH, I32, I64, STRING, grid
from tests.savedmodel.ops.harness import case, failing, sample

NESTED = (np.int64([0, 2, 2, 5]), np.int64([0, 1, 1, 4, 6, 7]))


def as_sparse(x):
    indices = np.argwhere(x)
    return indices, x[tuple(indices.T)], np.int64(x.shape)


def thinned(*shape, dtype="float32", low=-3):
    return as_sparse(sample(*shape, dtype=dtype, low=low) * (sample(*shape, low=low - 5, high=7) > 0))


def ragged():
    for values in (sample(7, dtype="string"), sample(7, 2)):
        yield case("RaggedTensorToSparse", NESTED, values)
        for indices in (1, [2, 0, 2], [[0, 1], [2, 2], [1, 0]], np.zeros(0, I32)):
            yield case("RaggedGather", NESTED, values, indices, OUTPUT_RAGGED_RANK=1 + np.ndim(indices))
        yield failing("RaggedGather", NESTED, values, [3], OUTPUT_RAGGED_RANK=2)
        rows = np.int64(3), np.int64([0, 0, 2, 2, 2]), np.int64([0, 2, 2, 2, 3, 3, 4])
        kinds = {(b"ROW_SPLITS",) * 2: NESTED, (b"FIRST_DIM_SIZE", b"VALUE_ROWIDS", b"VALUE_ROWIDS"): rows}
        for (types, parts), shape in itertools.product(kinds.items(), ([-1] * 3, [2, 4, 1], [4, -1, 5])):
            shape = [*shape, *values.shape[1:]]
            yield case(
                "RaggedTensorToTensor", shape, values, values[0, ...], parts, row_partition_types=types
            )
    yield failing("RaggedTensorToSparse", NESTED, sample(5))
    for bounds in (([0, 5, 3], [4, 0, 3], [3, -2, 1]), (0, [2, -1, 3], 1), (0.5, [2.0, 0.0], 0.4), (1, 3, 1)):
        yield from (case("RaggedRange", *bounds), case("RaggedRange", *bounds, Tsplits=I32))
    yield failing("RaggedRange", 0, 3, 0)
    yield case("RaggedFillEmptyRows", np.int64([0, 2, 2]), sample(3), np.int64(4), 9.0)


def crosses():
    (indices, _, shape), numbers = thinned(3, 4), thinned(3, 4, dtype=I64)
    words = indices, sample(len(indices), dtype="string"), shape
    columns, dense = (
        tuple(zip(words, numbers, strict=True)),
        (sample(3, 2, dtype="string"), sample(3, 1, dtype=I64)),
    )
    yield case("SparseCrossV2", *columns, dense, "+", N=2)
    for count, strong in itertools.product((0, 97), BOTH):
        taken = dense[:1] if strong else dense  # TensorFlow crashes on a strong hash of dense integers
        yield case("SparseCrossHashed", *columns, taken, np.int64(count), strong, np.int64([7, -8]), N=2)
    for hashed in BOTH:
        yield case(
            "RaggedCross",
            (sample(5, dtype=I64),),
            NESTED[:1],
            *zip(words),
            dense,
            input_order=b"DRSD",
            hashed_output=hashed,
            num_buckets=97 * hashed,
            hash_key=5,
            out_values_type=I64 if hashed else STRING,
            out_row_splits_type=I64,
        )


def sets():
    for operation, shape in itertools.product((b"a-b", b"b-a", b"intersection", b"union"), ((4,), (2, 3))):
        a, b = sample(*shape, 5, dtype=I32), sample(*shape, 3, dtype=I32)
        yield case("DenseToDenseSetOperation", a, b, set_operation=operation)
        yield case("DenseToDenseSetOperation", a.astype(str), b.astype(str), set_operation=operation)
        yield case("DenseToDenseSetOperation", a, b[..., :0], set_operation=operation)
        yield case("DenseToSparseSetOperation", a, *as_sparse(b), set_operation=operation)
        yield case("SparseToSparseSetOperation", *as_sparse(a), *as_sparse(b), set_operation=operation)
        yield from (
            case("SetSize", *as_sparse(a)),
            failing("DenseToDenseSetOperation", a, b[:1], set_operation=operation),
        )
    indices, values, shape = thinned(3, 4, dtype=I32)
    yield failing("SetSize", indices[::-1], values, shape)


def sparse():
    a, b, dense = thinned(3, 4, 5), thinned(3, 4, 5, low=-2), sample(3, 4, 5)
    backwards = a[0][::-1], a[1][::-1], a[2]
    yield from (case("SparseReorder", *backwards), case("SparseSoftmax", *a))
    for axis in (0, -1):
        yield case("SparseConcat", *zip(a, b, strict=True), concat_dim=axis, N=2)
        yield case("SparseSplit", np.int64(axis), *a, num_split=2)
    yield failing("SparseConcat", *zip(a, thinned(3, 2, 5), strict=True), concat_dim=0, N=2)
    yield from (case("SparseSlice", *a, np.int64(at), np.int64([2, 9, 2])) for at in ([1, 1, 0], [5, 0, 4]))
    yield from (case("SparseAdd", *a, *b, least) for least in (0.0, 1.5))
    yield from (case(f"SparseSparse{kind}imum", *a, *b) for kind in ("Max", "Min"))
    yield from (failing("SparseAdd", *a, *thinned(3, 4, 6), 0.0), case("SparseTensorDenseAdd", *a, dense))
    yield from (
        case(f"SparseDenseCwise{kind}", *a, x)
        for kind in ("Add", "Div", "Mul")
        for x in (dense, dense[0, :, :1])
    )
    for kind, axes, keep in itertools.product(
        ("Sum", "Max", "SumSparse", "MaxSparse"), (1, [0, -1], [0, 1, 2]), BOTH
    ):
        yield case(f"SparseReduce{kind}", *a, axes, keep_dims=keep)
    for options in grid(adjoint_a=BOTH, adjoint_b=BOTH):
        yield from (
            case("SparseTensorDenseMatMul", *x, sample(4, 4), **options)
            for x in (thinned(4, 4), as_sparse(np.zeros((4, 4), "f")))
        )
    yield case(
        "SparseMatMul", sample(3, 2, dtype="bfloat16"), sample(3, 4), transpose_a=True, b_is_sparse=True
    )
    yield failing("SparseTensorDenseMatMul", *thinned(4, 3), sample(4, 4))


def counts():
    matrix = sample(3, 4, dtype=I64, low=0, high=6)
    forms = {
        "Sparse": as_sparse(matrix),
        "Ragged": (np.int64([0, 5, 5, 12]), matrix.ravel()),
        "Dense": (matrix,),
    }
    for (kind, inputs), (binary, weighted) in itertools.product(forms.items(), ((0, 0), (1, 0), (0, 1))):
        weights = sample(*inputs[kind != "Dense"].shape) if weighted else sample(0)
        yield case(f"{kind}Bincount", *inputs, np.int64(5), weights, binary_output=bool(binary))
        for limits in ({}, {"minlength": 9}, {"maxlength": 4}):
            yield case(f"{kind}CountSparseOutput", *inputs, weights, binary_output=bool(binary), **limits)
    yield case("SparseBincount", *as_sparse(matrix[0]), np.int64(5), sample(0))
    yield from (
        make("DenseCountSparseOutput", x, sample(0), binary_output=False)
        for make, x in ((case, [1, 1, 3]), (failing, [-1]))
    )
    yield from (
        case("HistogramFixedWidth", x, np.array([-2, 2], x.dtype), 5)
        for x in (sample(9, 9), sample(50, dtype=I32))
    )
    yield failing("HistogramFixedWidth", sample(3), [1.0, 1.0], 5)


FAMILIES = (ragged, crosses, sets, sparse, counts)
