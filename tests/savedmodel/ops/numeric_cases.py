"""Inputs for the seeded random ops, quantization and the rarer numeric ops."""

import itertools

import numpy as np

from formats.dtypes import as_dtype
from tests.savedmodel.ops.cases import BOTH, F32, F64, FLOATS, I32, I64, grid
from tests.savedmodel.ops.harness import case, failing, run, sample


def seeded():
    seed, keyed = [7, -3], (np.uint64([2**63 + 5]), np.uint64([2**64 - 2, 9]), 1)
    yield from (
        case(op, x)
        for op in ("StatelessRandomGetKeyCounter", "StatelessRandomGetKeyCounterAlg")
        for x in (seed, np.int64([2**40, 1]))
    )
    yield from (case("StatelessRandomGetAlg"), failing("StatelessRandomUniform", [2], [1, 2, 3]))
    for (version, seeds), shape in itertools.product({"": (seed,), "V2": keyed}.items(), ([], [0], [3, 7])):
        for kind, dtype in itertools.product(("Uniform", "Normal"), FLOATS):
            yield case(f"StatelessRandom{kind}{version}", shape, *seeds, dtype=as_dtype(dtype))
        for dtype in (I32, I64):
            yield case(
                f"StatelessRandomUniformInt{version}",
                shape,
                *seeds,
                *np.array([-5, 2**31 - 1], dtype),
                dtype=dtype,
            )
            yield case(f"StatelessRandomUniformFullInt{version}", shape, *seeds, dtype=dtype)
    alphas = [0.2, 1.0, 3.5]
    yield from (
        case("StatelessRandomGammaV2", [20, 3], seed, alphas, dtype=F32),
        case("StatelessRandomGammaV3", [20, 3], *keyed, alphas, dtype=F32),
    )
    yield from (case("StatelessShuffle", x, *keyed) for x in (sample(9, 2), sample(5, dtype="string"), 1))
    yield from (case("StatelessMultinomial", x, 5, seed) for x in (sample(3, 6), [[0.0, -np.inf, 1.0]]))


def rarer():
    x = sample(6, 5, low=-8, high=8)
    for options in grid(num_bits=(8, 3), narrow_range=BOTH):
        yield case("FakeQuantWithMinMaxArgs", x, **options)
        yield from (
            case("FakeQuantWithMinMaxVars", x, *limits, **options)
            for limits in ((-1.3, 4.0), (0.5, 2.0), (0.0, 0.0))
        )
        yield case("FakeQuantWithMinMaxVarsPerChannel", x, sample(5, high=-1), sample(5, low=1), **options)
    for dtype in (F32, F64):
        shares = np.array([0, 1e-4, 0.3, 0.5, 0.9, 1], dtype)
        yield from (case("Ndtri", shares), case("Erfinv", 2 * shares - 1))
        yield from (
            case(op, x.astype(dtype) * scale) for op in ("Digamma", "BesselI0e") for scale in (1, 200)
        )
    for op, axis in itertools.product(("UniqueV2", "UniqueWithCountsV2"), (0, -1)):
        yield from (
            case(op, sample(9, 2, dtype=I32, low=0, high=1), [axis]),
            case(op, ["a", "b", "a"], [axis]),
        )
    for shapes in (([2, 1], [3]), ([1, 2], [1, 2]), ([1, 4, 1], [1, 1, 3]), ([], [1])):
        yield case("BroadcastGradientArgs", *shapes)
    yield case("BesselI0", x)
    yield from (case("NthElement", x, 1, reverse=each) for each in BOTH)
    yield from (failing("NthElement", x, 5), case("InTopK", x, [0, 1, 2, 3, 4, 0], k=2))
    yield from (case(f"Inplace{kind}", x, [4, 0], x[:2]) for kind in ("Add", "Sub", "Update"))
    yield from (case("UnravelIndex", each, [3, 4]) for each in (7, [0, 11]))
    yield from (
        failing("UnravelIndex", 12, [3, 4]),
        case("Reverse", x, [True, False]),
        case("Empty", [2, 3], dtype=F32, init=True),
    )
    yield from (case("ToBool", each) for each in (0.0, 2, "", "a", [0], sample(0)))
    yield from (case("PopulationCount", sample(9, dtype=I32, low=-99)), case("NextAfter", x, 0.0))
    yield from (case("DeepCopy", x), case("GuaranteeConst", x))
    yield from (case("CheckNumericsV2", x, message=b"m"), failing("CheckNumericsV2", np.nan, message=b"m"))


def gradients():
    for dtype in ("float32", "float64", "float16"):
        dy, x = sample(9, dtype=dtype), np.array([-7, -1, -0.5, 0, 0.25, 1, 3, 6, 7], dtype)
        for name in ("Elu", "Relu", "Relu6", "Selu", "Softplus", "Softsign", "LeakyRelu"):
            yield case(f"{name}Grad", dy, x)
        for name in ("Reciprocal", "Rsqrt", "Sigmoid", "Sqrt", "Tanh"):
            yield case(f"{name}Grad", sample(9, dtype=dtype, low=0.1, high=0.9), dy)
    x = sample(2, 7, 6, 3).round()  # with ties
    for padding, (size, stride) in itertools.product((b"SAME", b"VALID"), ((2, 2), (3, 2), (3, 1), (1, 3))):
        window, options = (1, size, 2, 1), {"strides": (1, stride, stride, 1), "padding": padding}
        (pooled,) = run("MaxPool", x, ksize=window, **options)
        yield case("MaxPoolGrad", x, pooled, sample(*pooled.shape), ksize=window, **options)
        yield case("AvgPoolGrad", list(x.shape), sample(*pooled.shape), ksize=window, **options)
        for op, depth in (("Conv2D", 4), ("DepthwiseConv2dNative", 2)):
            (y,) = run(op, x, sample(size, 2, 3, depth), **options)
            yield case(f"{op}BackpropFilter", x, [size, 2, 3, depth], sample(*y.shape), **options)
    for layout, channels in ((b"NHWC", 3), (b"NCHW", 7)):
        yield case("BiasAddGrad", x, data_format=layout)
        inputs = sample(*x.shape, low=0), x, *(sample(channels, low=low) for low in (-3, -1, 1)), sample(0)
        for is_training in BOTH if layout == b"NHWC" else [True]:
            yield case("FusedBatchNormGradV3", *inputs, data_format=layout, is_training=is_training)
    yield case("ConcatOffset", -1, ([2, 3], [2, 1], [2, 4]))
    yield case("StridedSliceGrad", [4, 5], [1, 4], [2, 0], [1, -2], sample(2), shrink_axis_mask=1)


FAMILIES = (gradients, seeded, rarer)
