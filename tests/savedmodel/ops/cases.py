"""Inputs and attributes for every op, by family."""

import itertools

import numpy as np

from formats.dtypes import as_dtype
from formats.protos.example import Example
from tests.savedmodel.ops.harness import case, failing, sample

FLOATS = ("float32", "float64", "float16", "bfloat16")
NUMBERS = (*FLOATS, "int32", "int64")
ANY = ("float32", "bfloat16", "int64", "bool", "string")
BOTH = (False, True)
F32, F64, I32, I64, STRING = map(as_dtype, ("float32", "float64", "int32", "int64", "string"))
EDGES = np.float32([0, -0.0, 0.5, -0.5, 1, -1, 1.5, 2.5, 1e-6, 30, -30, np.inf, -np.inf, np.nan])


def grid(**options):
    return [dict(zip(options, values, strict=True)) for values in itertools.product(*options.values())]


def unary():
    names = """Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Erfc Exp Expm1 Floor Inv IsFinite IsInf
        IsNan Lgamma Log Log1p Neg Reciprocal Rint Round Rsqrt Sign Sin Sinh Sqrt Square Tan Tanh Elu Relu
        Relu6 Selu Sigmoid Softplus Softsign LeakyRelu Snapshot OnesLike ZerosLike"""
    for op in names.split():
        dtypes = FLOATS[:2] if op in ("Lgamma", "Rint") else FLOATS
        yield from (case(op, sample(3, 8, dtype=dtype, low=-4, high=7)) for dtype in dtypes)
        yield from (case(op, x) for x in (EDGES, 0.75, sample(0, 2)))
    for op, dtype in itertools.product(
        ("Abs", "Neg", "Round", "Sign", "Square", "Invert", "Relu", "Relu6"), (I32, I64)
    ):
        yield case(op, sample(9, dtype=dtype, high=9))
    for op in ("Angle", "ComplexAbs", "Conj", "Imag", "Real", "Exp", "FFT", "IFFT"):
        yield case(op, sample(2, 4, dtype="complex64"))
    yield case("LogicalNot", sample(5, dtype=bool))
    yield from (case("LeakyRelu", EDGES, alpha=alpha) for alpha in (0.01, 2.0, -1.0, 0.0))
    types = (*NUMBERS, "uint8", "bool", "complex64")
    for source, target in itertools.product(types, types):
        yield case("Cast", sample(9, dtype=source, low=0, high=100), DstT=as_dtype(target))
    yield case("Cast", sample(9), DstT=as_dtype("bfloat16"), Truncate=True)
    yield case("Cast", 1.5, DstT=I32)
    yield from (case("Bitcast", sample(3, 2), type=as_dtype(to)) for to in ("int32", "uint8", "int64"))
    yield failing("Bitcast", sample(3), type=I64)


def binary():
    comparisons = ["Equal", "NotEqual", "Greater", "GreaterEqual", "Less", "LessEqual"]
    arithmetic = ["Add", "AddV2", "Sub", "Mul", "Maximum", "Minimum", "SquaredDifference"]
    divisions = ["Div", "FloorDiv", "FloorMod", "TruncateDiv"]
    guarded = ["DivNoNan", "MulNoNan", "Xdivy", "Xlogy", "Xlog1py", "Atan2", "RealDiv"]
    for op, dtype in itertools.product(comparisons + arithmetic + divisions, NUMBERS):
        yield case(op, sample(4, 1, 3, dtype=dtype, low=-9, high=9), np.array([[2], [-3]]).astype(dtype))
    for op, dtype in itertools.product([*guarded, "Pow"], FLOATS):
        yield case(op, sample(4, 3, dtype=dtype), sample(3, dtype=dtype, low=0.5))
    for op in [*comparisons, *arithmetic, *guarded, "Div", "FloorDiv", "Pow"]:
        yield from (case(op, EDGES[:, None], EDGES), case(op, 1.0, 0.1), failing(op, sample(2), sample(3)))
    for op in [*divisions, "Mod", "TruncateMod"]:
        yield from (
            case(op, [7, -7, 7, -7], [2, 2, -2, -2]),
            case(op, 7.5, -2.0),
            failing(op, [1, 2], [1, 0]),
        )
    for op, dtype in itertools.product(
        ("BitwiseAnd", "BitwiseOr", "BitwiseXor", "LeftShift", "RightShift"), "bBiL"
    ):
        yield case(op, sample(20, dtype=dtype, low=-99, high=99), sample(20, dtype=dtype, high=70))
    yield from (
        case(op, sample(4, 1, dtype=bool), sample(5, dtype=bool)) for op in ("LogicalAnd", "LogicalOr")
    )
    for op in ("Add", "Equal", "NotEqual"):
        yield from (case(op, "a", "b"), case(op, ["a", "b"], "b"))
    yield from (case(op, [1, 2], [1, 2, 3], incompatible_shape_error=False) for op in ("Equal", "NotEqual"))
    yield from (case("Pow", [2, -3], [5, 3]), failing("Pow", 2, -1), case("Complex", sample(3), 1.0))
    yield from (case("AddN", (sample(2, 3),) * count) for count in (1, 3))
    yield from (case("ApproximateEqual", [1.0, 2.0], [1.001, 2.0], **a) for a in ({}, {"tolerance": 0.1}))
    yield from (case("ClipByValue", sample(9), *limits) for limits in ((-1.0, 1.0), (1.0, -1.0)))
    for dtype, shape in itertools.product(ANY, ((), (3,), (3, 3))):
        x = sample(3, 3, dtype=dtype)
        yield from (case(op, sample(*shape, dtype=bool), x, x.T) for op in ("Select", "SelectV2"))
    yield from (case("SelectV2", True, "a", "b"), failing("Select", [True], sample(2), sample(2)))


def reductions():
    for op, keep in itertools.product(("Sum", "Mean", "Prod", "Max", "Min", "EuclideanNorm"), BOTH):
        yield from (case(op, sample(2, 3, 4, dtype=dtype), 1, keep_dims=keep) for dtype in NUMBERS)
        yield from (case(op, sample(2, 3, 4), axes, keep_dims=keep) for axes in ([], [-1], [0, 2], [2, 0, 1]))
        yield from (case(op, sample(0, 3, dtype=dtype), 0, keep_dims=keep) for dtype in (F32, I32))
        yield from (case(op, -2.0, [], keep_dims=keep), failing(op, sample(2), 1, keep_dims=keep))
    for op, axes, keep in itertools.product(("All", "Any"), (0, [0, 1], []), BOTH):
        yield case(op, sample(2, 5, dtype=bool), axes, keep_dims=keep)
    for op, axis, dtype in itertools.product(("ArgMax", "ArgMin"), (0, -1), NUMBERS):
        yield from (case(op, sample(4, 6, dtype=dtype), axis, **a) for a in ({}, {"output_type": I32}))
    yield from (case("ArgMax", [1, 3, 3], 0), failing("ArgMax", sample(0), 0))
    for attributes, axis in itertools.product(grid(exclusive=BOTH, reverse=BOTH), (0, -1)):
        yield case("CumulativeLogsumexp", sample(3, 4), axis, **attributes)
        for op, dtype in itertools.product(("Cumsum", "Cumprod"), ("float32", "float16", "int32")):
            yield case(op, sample(3, 4, dtype=dtype), axis, **attributes)


def segments():
    for kind, dtype in itertools.product(
        ("Sum", "Prod", "Max", "Min", "Mean"), ("float32", "int32", "bfloat16")
    ):
        data = sample(5, 2, dtype=dtype)
        yield from (case(f"Segment{kind}", data, [1, 1, 3, 3, 3]), case(f"Segment{kind}", data[:0], []))
        yield from (failing(f"Segment{kind}", data, ids) for ids in ([1, 0, 1, 2, 2], [-1, 0, 0, 0, 0], [0]))
        if kind != "Mean":
            yield case(f"UnsortedSegment{kind}", data, [2, -1, 0, 2, 0], 4)
            yield case(f"UnsortedSegment{kind}", data, sample(5, 2, dtype=I64, low=0), 4)
            yield failing(f"UnsortedSegment{kind}", data, [2, 4, 0, 2, 0], 4)
    for kind in ("Sum", "Mean", "SqrtN"):
        yield case(f"SparseSegment{kind}", sample(5, 2), [4, 0, 4], [0, 2, 2])
        yield case(f"SparseSegment{kind}WithNumSegments", sample(5, 2), [4, 0, 4], [0, 2, 2], 5)
        yield failing(f"SparseSegment{kind}", sample(5, 2), [5], [0])
    for weights in (sample(0), sample(2, 3)):
        yield case("Bincount", [[1, 1, 9], [0, 3, 1]], 5, weights)
        yield case("DenseBincount", [[1, 1, 9], [0, 3, 1]], 5, weights)
    yield from (
        case("DenseBincount", [1, 1, 2], 4, sample(0), binary_output=True),
        failing("Bincount", [-1], 2, []),
    )
    indices, shape = np.int64([[0, 1], [2, 0], [2, 2]]), np.int64([4, 3])
    for values, default in ((sample(3), 9.0), (["a", "b", "c"], "")):
        yield from (
            case("SparseFillEmptyRows", each, values, shape, default) for each in (indices, indices[::-1])
        )
        yield case("SparseToDense", indices, shape, values, default)
        yield case("SparseToDense", indices[::-1], shape, values, default, validate_indices=False)
        yield failing("SparseToDense", indices[::-1], shape, values, default)
    yield from (case("SparseToDense", [1, 3], [5], 1, 0), failing("SparseToDense", [5], [5], 1, 0))
    yield from (case("SparseReshape", indices, shape, np.int64(to)) for to in ([2, -1, 2], [12]))
    partitions = {(b"ROW_SPLITS",): ([0, 2, 2, 3],), (b"FIRST_DIM_SIZE", b"VALUE_ROWIDS"): (4, [0, 0, 2])}
    for (types, parts), size in itertools.product(partitions.items(), (-1, [-1, 4], [2, 1], [5, -1])):
        yield case("RaggedTensorToTensor", size, ["a", "b", "c"], "", parts, row_partition_types=types)
    yield case(
        "RaggedTensorToTensor",
        -1,
        sample(3, 2),
        sample(2),
        ([0, 1, 3],),
        row_partition_types=(b"ROW_SPLITS",),
    )
    yield failing("SparseReshape", indices, shape, np.int64([5, -1]))
    for hashed, buckets in ((True, 0), (True, 11), (False, 0)):
        kind, dense = I64 if hashed else "string", sample(shape[0], 2, dtype="string")
        values = ["a", "b", "c"], np.int64([7, -8, 9]) if hashed else ["d", "", "e"]
        columns = (indices,) * 2, values, (shape,) * 2
        options = {"num_buckets": buckets, "hash_key": 0xDECAFCAFFE, "out_type": kind, "internal_type": kind}
        yield case("SparseCross", *columns, (dense,), N=2, hashed_output=hashed, **options)


def sorting():
    for dtype, size, k in itertools.product((*NUMBERS, "uint8"), (7, 600), (0, 1, 5)):
        yield case("TopKV2", sample(2, size, dtype=dtype), k)
    yield from (case("TopKV2", sample(4), 4, index_type=I64), failing("TopKV2", sample(3), 4))
    yield case("InTopKV2", sample(6, 4), [0, 1, 2, 3, 9, -1], 2)
    for op, dtype in itertools.product(("Unique", "UniqueWithCounts"), ("int32", "float32", "string")):
        yield from (case(op, sample(30, dtype=dtype)), case(op, sample(0, dtype=dtype), out_idx=I64))
    yield from (case("ListDiff", [5, 1, 2, 5], [2]), case("ListDiff", ["a", "b"], ["a"], out_idx=I64))
    yield from (case(op, [[1, 2, 2, 5]], [[2, 0, 9]]) for op in ("LowerBound", "UpperBound"))
    yield from (case("Bucketize", x, boundaries=(0.0, 1.0, 2.5)) for x in (EDGES[:-1], [1, 3], 0.5))
    yield from (case("InvertPermutation", [2, 0, 1]), failing("InvertPermutation", [0, 0]))


def shapes():
    for dtype in ANY:
        x, one = sample(2, 1, 6, dtype=dtype), sample(dtype=dtype)
        for each in (x, one):
            yield from (case(op, each) for op in ("Shape", "Size", "Rank", "Squeeze", "ZerosLike"))
            yield from (case("ExpandDims", each, axis) for axis in (0, -1, [0]))
            yield from (case("Pack", (each, each), axis=axis) for axis in (0, -1))
        yield from (
            case("Reshape", x, [-1, 4]),
            case("Reshape", x[:1, :, :1], []),
            failing("Reshape", x, [5]),
        )
        yield from (case("Squeeze", x, squeeze_dims=(-2,)), failing("Squeeze", x, squeeze_dims=(0,)))
        yield from (case("Transpose", x, [2, 0, 1]), case("BroadcastTo", x, [3, 2, 2, 6]))
        yield from (case("Fill", shape, one) for shape in ([2, 3], [], [0]))
        yield from (case("ConcatV2", (x, x[..., :2]), -1), case("Concat", 0, (x, x)))
        yield from (case("Split", -1, x, num_split=3), failing("Split", 2, x, num_split=4))
        yield from (case("SplitV", x, sizes, 2, num_split=3) for sizes in ([1, -1, 2], [0, 6, 0]))
        yield from (
            case("Unpack", x, num=6, axis=-1),
            case("Unpack", x[0, 0], num=6),
            failing("Unpack", x, num=3),
        )
        yield from (case("Tile", x, [2, 3, 1]), failing("Tile", x, [2]), case("Tile", one, []))
        yield from (case("ReverseV2", x, axes) for axes in ([0, -1], []))
        yield from (case("Roll", x, [1, -2], [0, 2]), case("ReverseSequence", x, [3, 6], seq_dim=2))
        widths = [[1, 0], [0, 0], [2, 3]]
        yield from (case("Pad", x, widths), case("PadV2", x, widths, one), failing("Pad", x, [[-1, 0]] * 3))
        for axis in (-1, 0, 1):
            yield case("OneHot", [[0, 2], [-1, 3]], 3, *sample(2, dtype=dtype), axis=axis)
    for mode in (b"REFLECT", b"SYMMETRIC"):
        yield from (
            case("MirrorPad", sample(2, 4), [[1, 0], [2, 3]], mode=mode),
            failing("MirrorPad", [1], [[2, 0]], mode=mode),
        )
    yield from (case(op, sample(2, 3), out_type=I64) for op in ("Shape", "Size"))
    yield from (case("ShapeN", (sample(2), sample(1, 3)), N=2), case("BroadcastArgs", [2, 1], [3]))
    yield from (case("Reshape", sample(0, 6), to) for to in ([0, -1], [-1, 3], [0, 2, -1]))
    yield from (failing("Reshape", sample(6), [-2, 3]), failing("ExpandDims", 1, 2), failing("Fill", [-1], 1))
    yield from (failing("Pack", (sample(2), sample(3))), failing("ConcatV2", (sample(2), sample(2, 2)), 0))
    yield from (
        case("Range", *each)
        for each in ((0, 7, 2), (5, -1, -2), (3, 3, 1), (0.0, 1.0, 0.1), (1.0, -2.0, -0.7))
    )
    yield from (failing("Range", 0, 5, 0), failing("Range", 5, 0, 1), case("LinSpace", 1.0, 4.0, 7))
    yield from (
        case("ConjugateTranspose", sample(2, 3, dtype="complex64"), [1, 0]),
        case("OneHot", 1, 3, 1.0, 0.0),
    )


def _random_slices():
    random, x = np.random.default_rng(0), sample(3, 4, 5)
    for _ in range(200):
        count = random.integers(1, 4)
        masks = {name: int(random.integers(1 << count)) for name in ("begin_mask", "end_mask")}
        masks |= {
            name: int(random.integers(1 << count, size=2).min())
            for name in ("new_axis_mask", "shrink_axis_mask")
        }
        masks["ellipsis_mask"] = int(1 << random.integers(count)) * (random.random() < 0.4)
        strides = [
            1 if masks["shrink_axis_mask"] >> i & 1 else random.choice([1, 2, -1, -2]) for i in range(count)
        ]
        vectors = random.integers(-3, 3, count), random.integers(-7, 7, count), np.int64(strides)
        yield case("StridedSlice", x, *vectors, **masks)


def indexing():
    yield from _random_slices()
    for dtype in ANY:
        x = sample(3, 4, 2, dtype=dtype)
        yield from (case("Slice", x, [1, 0, 1], [2, -1, 0]), failing("Slice", x, [2, 0, 0], [2, 1, 1]))
        yield case("StridedSlice", x, [0, 1, -1], [1, 2, 0], [1, 1, 1], shrink_axis_mask=7)
        yield from (
            failing("StridedSlice", x, [3], [4], [1], shrink_axis_mask=1),
            failing("StridedSlice", x, [0], [1], [0]),
        )
        yield case("TensorStridedSliceUpdate", x, [0], [3], [2], x[1:])
        for indices in (1, [[2, 0], [1, 1]], []):
            yield from (case("GatherV2", x, indices, axis) for axis in (0, -2))
            yield case("Gather", x[:, 0, 0], indices)
        yield from (failing("GatherV2", x, bad, 0) for bad in (-1, [3], [0] * 40 + [-1]))
        for indices in (
            [[2, 1], [0, 3]],
            [1, 1, 1],
            [[[0]], [[2]]],
            np.zeros((2, 0), I32),
            np.zeros((0, 2), I32),
        ):
            yield case("GatherNd", x, indices)
        yield from (failing("GatherNd", x, [[0, -1]]), case("TensorScatterUpdate", x, [[2], [0]], x[:2]))
        yield case("DynamicPartition", x, [1, 0, 1], num_partitions=3)
        yield from (case(op, ([2, 0], 1), (x[:2], x[2])) for op in ("DynamicStitch", "ParallelDynamicStitch"))
    x = sample(2, 3, 4, 5)
    for shape, axis, batch in (((2, 6), 1, 1), ((2,), 2, 1), ((2, 3, 2, 2), 3, 2), ((2, 3, 4), 2, -1)):
        yield case("GatherV2", x, sample(*shape, dtype=I64, low=0, high=2), axis, batch_dims=batch)
    yield case("GatherNd", x, [[0, 9], [1, 1]], bad_indices_policy=b"IGNORE")
    yield from (
        case("ScatterNd", [[1], [3], [1]], sample(3, 2), [4, 2]),
        failing("ScatterNd", [[4]], [1], [4]),
    )
    yield from (
        case("ScatterNd", [[4], [0]], [1, 2], [4], bad_indices_policy=b"IGNORE"),
        failing("ScatterNd", [1, 3], [1, 2], [4]),
    )
    for kind in ("Add", "Sub", "Max", "Min"):
        yield case(f"TensorScatter{kind}", sample(3, 4), [[0, 1], [2, 2], [0, 1]], sample(3))
    yield from (case("Where", x) for x in (sample(3, 4, dtype=bool), sample(5, dtype=I32)))


def linear_algebra():
    for dtype, (first, second) in itertools.product((*NUMBERS, "complex64"), itertools.product(BOTH, BOTH)):
        a, b = sample(2, 1, 3, 4, dtype=dtype), sample(5, 4, 2, dtype=dtype)
        a, b = a.mT if first else a, b.mT if second else b
        yield case("MatMul", a[0, 0], b[0], transpose_a=first, transpose_b=second)
        yield from (case("BatchMatMulV2", a, each, adj_x=first, adj_y=second) for each in (b, b[0]))
        yield case("BatchMatMul", a[:, 0], b[:2], adj_x=first, adj_y=second)
    yield case("BatchMatMulV3", *[sample(2, 3, 3, dtype="int8", high=99)] * 2, Tout=I32)
    yield from (failing("MatMul", sample(2, 3), sample(2, 3)), failing("MatMul", sample(3), sample(3)))
    yield case("MatMul", sample(2, 0), sample(0, 3))
    sizes = {"a": 2, "b": 3, "c": 4, "d": 5, "e": 6}
    equations = """ab,bc->ac abc,cde->abde aecd,abcd->acbe acbe,aecd->abcd abcd,cde->abe ab,ab-> a,b->ba
        ab,ab->ab abc,cd->d
        aab,bc->ac ab->ba aa->a abc->b ...b,bc->...c ...ab,...bc->...ac a...,a...->... ,a->a"""
    for equation, dtype in itertools.product(equations.split(), ("float32", "bfloat16", "int32")):
        terms = equation.split("->")[0].replace("...", "de").split(",")
        operands = tuple(sample(*map(sizes.get, term), dtype=dtype) for term in terms)
        yield case("Einsum", operands, equation=equation.encode())
    yield case("Einsum", (sample(5, 1, 2, 3), sample(4, 3, 2)), equation=b"...ab,...bc->...ac")
    yield failing("Einsum", (sample(2, 3), sample(4, 2)), equation=b"ab,bc->ac")
    yield from (case("MatrixBandPart", sample(2, 3, 4), *band) for band in ((-1, 0), (0, -1), (1, 2), (0, 0)))
    for k in (0, 1, -2):
        yield from (
            case("MatrixDiagV3", sample(2, 3), k, -1, -1, 9.0),
            case("MatrixDiagPartV3", sample(2, 3, 4), k, 0.0),
        )
    yield case("MatrixDiagV3", sample(2), 0, 2, 5, 0.0)
    yield from (
        case("MatrixSetDiagV3", sample(2, 3, 4), sample(2, n), k) for k, n in ((0, 3), (2, 2), (-2, 1))
    )
    yield failing("MatrixSetDiagV3", sample(3, 4), sample(4), 0)
    yield from (
        case("Diag", sample(2, 3)),
        case("DiagPart", sample(2, 3, 2, 3)),
        failing("DiagPart", sample(2, 3)),
    )
    yield from (case("Cross", sample(2, 3), sample(2, 3, low=0)), failing("Cross", sample(2), sample(2)))
    for dtype in ("float32", "float64", "complex64"):
        square, rhs = sample(2, 3, 3, dtype=dtype) + 9 * np.eye(3, dtype=dtype), sample(2, 3, 2, dtype=dtype)
        definite = square @ square.mT.conj()
        yield from (case(op, definite) for op in ("Cholesky", "MatrixDeterminant", "LogMatrixDeterminant"))
        for options in grid(adjoint=BOTH):
            yield from (case("MatrixInverse", square, **options), case("MatrixSolve", square, rhs, **options))
            yield from (case("MatrixTriangularSolve", square, rhs, lower=each, **options) for each in BOTH)
        diagonal = np.diag([2, 5, 3]).astype(dtype)  # whose vectors have no doubtful signs
        yield from (case("Svd", diagonal), case("SelfAdjointEigV2", diagonal))
    yield from (case("Qr", sample(2, 4, 3), full_matrices=each) for each in BOTH)
    yield from (failing("MatrixInverse", np.zeros((2, 2))), case("Cholesky", [[[-1.0]], [[4.0]]]))
    for rank, sizes in (("2D", [4, 6]), ("3D", [2, 3, 4])):
        spectrum = np.fft.rfftn(sample(2, *sizes), axes=range(-len(sizes), 0))
        yield from (case(op + rank, sample(2, 3, 4, 5, dtype="complex64")) for op in ("FFT", "IFFT"))
        yield from (case(f"RFFT{rank}", sample(2, 3, 4, 6), sizes), case(f"IRFFT{rank}", spectrum, sizes))
    yield from (case("RFFT", sample(2, 8), [n]) for n in (4, 8))
    yield case("IRFFT", np.fft.rfft(sample(2, 8)), [8])


def networks():
    for dtype in FLOATS:
        yield from (case(op, sample(2, 3, 5, dtype=dtype)) for op in ("Softmax", "LogSoftmax", "L2Loss"))
        logits = sample(2, 3, dtype=dtype)
        yield case("SoftmaxCrossEntropyWithLogits", logits, sample(2, 3, dtype=dtype, low=0, high=1))
        yield case("SparseSoftmaxCrossEntropyWithLogits", logits, [2, 0])
        yield failing("SparseSoftmaxCrossEntropyWithLogits", logits, [3, 0])
        yield case("BiasAddV1", sample(2, 3, dtype=dtype), sample(3, dtype=dtype))
        for layout in (b"NHWC", b"NCHW"):
            yield case("BiasAdd", sample(2, 3, 4, 3, dtype=dtype), sample(3, dtype=dtype), data_format=layout)
    yield from (
        case("Softmax", [[1000.0, 0.0, -np.inf]]),
        case("Softmax", sample(0, 3)),
        failing("Softmax", 1.0),
    )
    yield failing("BiasAdd", sample(2, 3), sample(1))
    statistics = sample(3), sample(3, low=0), sample(3, high=1), sample(3, low=0.1)
    for attributes in grid(
        is_training=BOTH, data_format=(b"NHWC", b"NCHW"), exponential_avg_factor=(1.0, 0.25)
    ):
        for op in ("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"):
            yield case(op, sample(2, 3, 4, 3), *statistics, epsilon=0.01, **attributes)
        yield case("FusedBatchNormV3", sample(2, 3, 4, 3, dtype="float16"), *statistics, **attributes)
    yield case(
        "FusedBatchNormV3", sample(2, 2, 2, 2, 3), *statistics, is_training=False, data_format=b"NDHWC"
    )
    yield from (
        case("LRN", sample(1, 2, 2, 7), **a) for a in ({}, {"depth_radius": 2, "alpha": 0.1, "beta": 0.75})
    )


PADDINGS = [{"padding": b"SAME"}, {"padding": b"VALID"}]
EXPLICIT = {"padding": b"EXPLICIT", "explicit_paddings": (0, 0, 1, 2, 0, 1, 0, 0)}
UNIT = (1, 1, 1, 1)


def convolutions():
    x = sample(2, 9, 8, 4)
    for padding, strides in itertools.product([*PADDINGS, EXPLICIT], (UNIT, (1, 2, 2, 1), (1, 3, 1, 1))):
        for dilations, filters in itertools.product((UNIT, (1, 2, 3, 1)), ((3, 2, 4, 5), (1, 1, 4, 3))):
            yield case("Conv2D", x, sample(*filters), strides=strides, dilations=dilations, **padding)
        yield from (case("Conv2D", x, sample(2, 3, n, 8), strides=strides, **padding) for n in (1, 2))
        if strides[1] == strides[2]:
            yield from (
                case("DepthwiseConv2dNative", x, sample(3, 2, 4, n), strides=strides, **padding)
                for n in (1, 2)
            )
        yield case("MaxPool", x, ksize=(1, 3, 2, 1), strides=strides, **padding)
        if padding is not EXPLICIT:
            yield from (case("AvgPool", x, ksize=k, strides=strides, **padding) for k in ((1, 3, 2, 1), UNIT))
            yield case("MaxPoolV2", x, [1, 2, 4, 1], list(strides), **padding)
    for padding in PADDINGS:
        volume, options = sample(2, 4, 5, 6, 2), {"strides": (1, 1, 2, 2, 1), **padding}
        yield case("Conv3D", volume, sample(2, 3, 2, 2, 3), **options)
        yield from (case(op, volume, ksize=(1, 2, 3, 2, 1), **options) for op in ("MaxPool3D", "AvgPool3D"))
        size = 7 if padding["padding"] == b"SAME" else 9
        for sizes in ([2, size, size, 3], [size, size]):
            yield case(
                "Conv2DBackpropInput",
                sizes,
                sample(3, 3, 3, 5),
                sample(2, 4, 4, 5),
                strides=(1, 2, 2, 1),
                **padding,
            )
        options = {"strides": (1, 2, 2, 1), **padding}
        yield case(
            "DepthwiseConv2dNativeBackpropInput",
            [2, size, size, 3],
            sample(3, 3, 3, 2),
            sample(2, 4, 4, 6),
            **options,
        )
        yield case(
            "Conv3DBackpropInputV2",
            [1, size, size, size, 2],
            sample(3, 3, 3, 2, 4),
            sample(1, 4, 4, 4, 4),
            strides=(1, 2, 2, 2, 1),
            **padding,
        )
        yield case("Conv", sample(2, 2, 5, 6, 4), sample(2, 3, 4, 6), batch_dims=2, **options)
        yield case("Dilation2D", x, sample(3, 2, 4), rates=(1, 2, 1, 1), **options)
        yield case("ExtractImagePatches", x, ksizes=(1, 3, 2, 1), rates=(1, 1, 2, 1), **options)
        yield case("ExtractVolumePatches", volume, ksizes=(1, 2, 3, 2, 1), strides=(1, 1, 2, 2, 1), **padding)
        for flag in BOTH:
            yield case(
                "MaxPoolWithArgmax", x.round(), ksize=(1, 3, 2, 1), include_batch_in_index=flag, **options
            )
    yield case(
        "DepthwiseConv2dNative", sample(2, 7, 6, 43), sample(3, 5, 43, 1), strides=UNIT, padding=b"SAME"
    )
    same = {"strides": UNIT, "padding": b"SAME"}
    for dtype in map(as_dtype, FLOATS[1:]):
        yield from (
            case(op, x.astype(dtype), sample(2, 2, 4, 2, dtype=dtype), **same)
            for op in ("Conv2D", "DepthwiseConv2dNative")
        )
        yield from (case(op, x.astype(dtype), ksize=(1, 2, 2, 1), **same) for op in ("MaxPool", "AvgPool"))
    yield case("MaxPool", x.astype(I32), ksize=(1, 2, 2, 1), **same)
    for shape in ((0, 5, 5, 16), (70, 6, 6, 16), (2, 70, 50, 16), (3, 1, 40, 16)):
        yield from (
            case(op, sample(*shape), sample(3, 3, 16, 1), **same)
            for op in ("Conv2D", "DepthwiseConv2dNative")
        )
    yield from (failing(op, x, sample(2, 2, 3, 2), **same) for op in ("Conv2D", "DepthwiseConv2dNative"))
    yield failing("Conv2D", x, sample(12, 2, 4, 2), strides=UNIT, padding=b"VALID")


def images():
    yield case("SpaceToBatchND", sample(2, 5, 4, 3), [2, 3], [[1, 0], [0, 2]])
    yield from (
        case("SpaceToBatchND", sample(2, 4, 3), [2], [[0, 0]]),
        failing("SpaceToBatchND", sample(2, 5), [2], [[0, 0]]),
    )
    yield case("BatchToSpaceND", sample(12, 3, 2, 3), [2, 3], [[1, 0], [0, 2]])
    yield from (case(op, sample(2, 4, 6, 8), block_size=2) for op in ("SpaceToDepth", "DepthToSpace"))
    for op, size, dtype in itertools.product(
        ("ResizeBilinear", "ResizeNearestNeighbor"), ([9, 4], [1, 14]), (F32, "uint8")
    ):
        for attributes in ({}, {"align_corners": True}, {"half_pixel_centers": True}):
            yield case(op, sample(2, 5, 7, 3, dtype=dtype, high=200), size, **attributes)


def strings():
    texts = [" Héllo  wörld\t", "", "a,b,,C", ",x"]
    yield from (
        case(op, x)
        for op in ("StringLower", "StringUpper", "StringStrip", "StringLength")
        for x in (texts, "A")
    )
    yield from (case(op, texts, encoding=b"utf-8") for op in ("StringLower", "StringUpper"))
    yield from (
        case("StringLength", texts, unit=b"UTF8_CHAR"),
        case("StringJoin", (texts, "!"), separator=b"-"),
    )
    for axes, keep in itertools.product((0, [-1], [0, 1], [1, 0], []), BOTH):
        yield case("ReduceJoin", sample(2, 3, dtype="string"), axes, keep_dims=keep, separator=b"+")
    for unit, (start, length) in itertools.product(
        (b"BYTE", b"UTF8_CHAR"), ((1, 2), (-3, 2), (2, -1), (5, 9))
    ):
        yield case("Substr", ["héllo", "abcdef"], start, length, unit=unit)
    noise = np.random.default_rng(0).bytes(300)
    yield case("StringToHashBucketFast", [noise[:size] for size in range(300)], num_buckets=2**62 - 57)
    pads = {"separator": b" ", "left_pad": b"<", "right_pad": b">"}
    for options in grid(ngram_widths=((2,), (1, 3), (5,)), pad_width=(0, 1), preserve_short_sequences=BOTH):
        yield case("StringNGrams", list("abcde"), np.int64([0, 4, 4, 5]), **pads, **options)
    options = {"ngram_widths": (3,), "pad_width": -1, "preserve_short_sequences": False}
    yield case("StringNGrams", list("abc"), np.int64([0, 1, 3]), **pads, **options)
    yield case("StringNGrams", list("ab"), np.int64([0, 0, 2]), **pads, **options)
    yield case("StringNGrams", sample(0, dtype="string"), np.int64([0, 0, 0]), **pads, **options)
    messy = [*texts, "a-b.[c]\\ 'd'_12 \v\n{é}~", "<br />&&"]
    punctuation = rb"""[!"#$%&()\*\+,-\./:;<=>?@\[\\\]^_`{|}~\']"""
    for pattern in (
        punctuation,
        rb"\s+",
        rb"[^a-z\s]",
        b"<br />",
        rb"\d",
        rb"[\w&&]+",
        b"l.",
        "é".encode(),
        rb"\.",
    ):
        for everywhere in BOTH:
            yield case("StaticRegexReplace", messy, pattern=pattern, rewrite=b"-", replace_global=everywhere)
    yield failing("Substr", "ab", 3, 1)
    for separator in ("", ",", ", ", "o "):
        yield from (case("StringSplit", texts, separator, skip_empty=skip) for skip in BOTH)
        yield from (case("StringSplitV2", texts, separator, maxsplit=most) for most in (-1, 0, 1, 2))
    yield from (case("AsString", x) for x in (EDGES, [1, -20], [True, False], np.float64(1e-3)))
    for attributes in (
        {"precision": 2},
        {"scientific": True},
        {"shortest": True},
        {"width": 12, "fill": b"0"},
    ):
        yield case("AsString", [1.5, -1234.5678], **attributes)
    yield case("AsString", [1, -20], width=4)
    yield from (
        case("StringToNumber", [" 1", "-20 ", "+3"], out_type=dtype) for dtype in (F32, F64, I32, I64)
    )
    yield case("StringToNumber", ["1e3", "-inf", "nan", ".5", "0x10", "1e99"])
    yield from (failing("StringToNumber", bad, out_type=I32) for bad in ("", "1.5", "1_0", "3000000000"))
    yield from (
        case("DecodeRaw", ["abcdefgh", "12345678"], out_type=I32, little_endian=little) for little in BOTH
    )
    yield from (failing("DecodeRaw", bad, out_type=I32) for bad in (["abc"], ["abcd", "abcdefgh"]))
    yield from (case("EncodeBase64", [b"\xff\xfe", b""], pad=pad) for pad in BOTH)
    yield from (case("DecodeBase64", ["__4", "__4=", ""]), failing("DecodeBase64", "a!"))


def example(**features):
    kinds = {float: "float_list", int: "int64_list", bytes: "bytes_list"}
    message = Example()
    for name, values in features.items():
        feature = message.features.feature[name]
        if values:
            getattr(feature, kinds[type(values[0])]).value.extend(values)
    return message.SerializeToString()


def parsing():
    records = [
        example(x=[1.0, 2.0], n=[7], s=[b"a", b"b"]),
        example(x=[3.0, 4.0], n=[], s=[b"c"]),
        example(x=[5.0, 6.0]),
    ]
    none = np.array([], object)
    dense = {
        "Tdense": (F32, I64, STRING),
        "dense_shapes": ((2, 1), (), (None,)),
        "sparse_types": (STRING, I64),
    }
    ragged = {"num_sparse": 2, "ragged_value_types": (STRING,), "ragged_split_types": (I32,)}
    defaults = (sample(0), np.int64(-1), "pad")
    bad = [[example(n=[1])], [example(x=[1.0])], [example(x=[1, 2])], [b"\n\x7f"]]
    for make, batch in [(case, records), (case, none), *((failing, each) for each in bad)]:
        yield make("ParseExample", batch, none, ("u", "v"), ("x", "n", "s"), defaults, **dense)
        yield make(
            "ParseExampleV2", batch, none, ["u", "v"], ["x", "n", "s"], ["w"], defaults, **dense, **ragged
        )
    dense = {"Tdense": (F32,), "dense_shapes": ((2,),), "sparse_types": (STRING, I64)}
    yield case("ParseExample", records, none, ("s", "n"), ("x",), (sample(0),), **dense)
    for batch in (records, records[0]):
        yield case("ParseExampleV2", batch, none, ["s", "n"], ["x"], ["w"], (sample(0),), **dense, **ragged)
        yield case("ParseExampleV2", batch, none, ["u", "n"], ["x"], ["s"], (sample(0),), **dense, **ragged)


def large():
    """Past the sizes at which kernels change their method."""
    for dtype in ("float32", "bfloat16", "float16", "int32"):
        x, vector = sample(8, 12, 20, 16, dtype=dtype), sample(16, dtype=dtype)
        for op in ("AddV2", "Sub", "Mul", "Maximum", "Minimum"):
            yield from (case(op, x, y) for y in (vector, vector[None, None], vector[1], x[..., :1]))
        yield from (
            case("BiasAdd", x, vector),
            case("Relu", x),
            case("AddV2", x, vector.reshape(1, 1, 1, 1, 16)),
        )
    yield from (case("MatMul", sample(rows, 64), sample(64, 100)) for rows in (160, 203))
    yield case("MatMul", sample(64, 203), sample(100, 64), transpose_a=True, transpose_b=True)
    x = sample(8, 12, 20, 16)
    for op, axes, keep in itertools.product(("Sum", "Mean"), (-1, [2, 1], 0, [0, 2], [2, 3]), BOTH):
        yield case(op, x, axes, keep_dims=keep)
    yield from (case(op, x * scale) for op in ("Softmax", "LogSoftmax") for scale in (1, 13, 100))
    yield from (case(op, np.tile(EDGES, 400), y) for op in ("Maximum", "Minimum") for y in (0.5, np.nan))
    yield from (case("Relu", np.tile(EDGES, 400)), case("Erfc", sample(70_000)))


def checks():
    yield from (case("Assert", True, (1, "a")), failing("Assert", False, (sample(9), "a"), summarize=2))
    yield from (case("CheckNumerics", sample(3), message=b"m"), failing("CheckNumerics", EDGES, message=b"m"))
    yield from (case("EnsureShape", sample(2, 3), shape=shape) for shape in (None, (None, 3)))
    yield from (failing("EnsureShape", sample(2, 3), shape=shape) for shape in ((2,), (None, 2)))


def printing():
    values = [
        *(sample(2, 3, dtype=dtype) for dtype in ("float16", "bfloat16", "float64", "int8")),
        *(sample(*shape) for shape in ((), (6,), (7,), (0,), (2, 0), (0, 2), (3, 7, 2))),
        np.float32([0.1, 1e-7, 1e5, 1e6, 123456789, 3.4e38, -0.0, -np.inf, np.nan, -np.nan]),
        np.float64([0.1, 1e15, 2]),
        np.uint64([2**63]),
        b"a\"'\n\r\t\\\x01\x7f\xff\xc3\xa9",
        ["a", ""],
    ]
    yield from (case("StringFormat", (x,), summarize=most) for x in values for most in (3, 1, 0, -1))
    yield case("StringFormat", ([True, False], 2.5), template=b"%s {} and {}!", placeholder=b"{}")
    yield from (case("StringFormat", (), template=b"plain"), failing("StringFormat", (1, 2)))
    yield from (case("PrintV2", "a"), failing("PrintV2", ["a", "b"]), case("Print", [1, 2], (3, "a")))


FAMILIES = {
    family.__name__: family
    for family in (
        unary,
        binary,
        reductions,
        segments,
        sorting,
        shapes,
        indexing,
        linear_algebra,
        networks,
        convolutions,
        images,
        strings,
        parsing,
        checks,
        printing,
        large,
    )
}
