"""Fused kernels, reused buffers, and values derived from variables."""

import gc
import math
import os
import sys
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import threadpoolctl

import savedmodel
from formats.native import native
from savedmodel.graph.compiling.derived import Memo
from savedmodel.ops import OPS, convolution, fused
from savedmodel.ops.fused import Term
from savedmodel.ops.linear_algebra import matrix_product
from savedmodel.ops.native import kernels
from tests.savedmodel.graphs import FLOAT, Model
from tests.savedmodel.ops.harness import assert_same, run, sample

needs_native = pytest.mark.skipif(native is None, reason="the C extension is not built")


@pytest.fixture(params=["best", "AVX2", "plain C"])
def each_instruction_set(request):
    before = native.kernels_in_use()
    if request.param != "best":
        native.use_kernels(request.param)  # a CPU that lacks them tests its best again
    with threadpoolctl.threadpool_limits(3):
        yield
    native.use_kernels(before)


def natively(terms, *inputs, reusable=()):
    return fused.elementwise(terms, reusable, lambda *_: pytest.fail("NumPy ran it"))(*inputs)


@needs_native
def test_random_expressions_equal_numpys_for_any_broadcast_and_layout(each_instruction_set):
    random = np.random.default_rng(0)
    exact = [
        "AddV2",
        "Sub",
        "Mul",
        "RealDiv",
        "Maximum",
        "Minimum",
        "SquaredDifference",
        "Neg",
        "Relu",
        "Relu6",
    ]

    def operand(shape):
        shape = [size if random.random() < 0.7 else 1 for size in shape][random.integers(len(shape) + 1) :]
        x = random.choice(np.float32([-7, -0.3, 0, 0.7, 2, 9, np.inf, np.nan]), shape)
        return [x, np.asarray(x, order="F"), np.flip(x)][random.integers(3)]

    for _ in range(150):
        shape = [
            *random.choice([1, 2, 3, 5], random.integers(4)),
            random.choice([1, 3, 24, 512, 513, 1100, 9000]),
        ]
        inputs = [operand(shape) for _ in range(random.integers(1, 5))]
        values, terms = list(inputs), []
        for op in random.choice(exact, random.integers(1, fused.MOST_OPS + 1)):
            operands = (len(values) - 1, int(random.integers(len(values))))[
                : 2 if fused.has_kernel(op, 2) else 1
            ]
            terms.append(Term(op, operands))
            values += run(op, *(values[each] for each in operands))
        if np.broadcast_shapes(*(each.shape for each in inputs)) == values[-1].shape:
            np.testing.assert_array_equal(natively(terms, *inputs), values[-1], strict=True)
            np.testing.assert_array_equal(natively(terms, *inputs, reusable=[0]), values[-1], strict=True)


@needs_native
@pytest.mark.parametrize(
    ("op", "exact", "end", "tolerance"),
    [
        ("Sigmoid", lambda x: 0.5 * math.exp(x / 2) / math.cosh(x / 2), 80, 4e-7),
        ("Tanh", math.tanh, 12, 6e-7),
        ("Erf", math.erf, 6, 6e-7),
        ("Erfc", math.erfc, 9, 6e-6),
    ],
)
def test_native_functions_are_accurate(each_instruction_set, op, exact, end, tolerance):
    x = np.concatenate([np.linspace(-end, end, 20_001), np.geomspace(1e-30, 1, 200)]).astype(np.float32)
    np.testing.assert_allclose(natively([Term(op, (0,))], x), list(map(exact, x.tolist())), rtol=tolerance)
    extremes = np.float32([np.nan, np.inf, -np.inf, 3e38, -3e38, 200, -200])
    np.testing.assert_array_equal(natively([Term(op, (0,))], extremes), run(op, extremes)[0])


@needs_native
def test_the_native_depthwise_convolution_equals_numpys(each_instruction_set, monkeypatch):
    random = np.random.default_rng(0)
    for _ in range(60):
        height, width, stride, dilation, pad = map(int, random.integers(1, 4, 5))
        channels = int(random.choice([1, 7, 8, 43, 64]))
        inputs = sample(2, 9, 7, channels), sample(height, width, channels, int(random.integers(1, 3)))
        kernel = OPS["DepthwiseConv2dNative"].bind(
            strides=(1, stride, stride, 1),
            dilations=(1, dilation, 1, 1),
            padding=random.choice([b"SAME", b"VALID", b"EXPLICIT"]),
            explicit_paddings=(0, 0, pad * 3, 0, 1, pad * 3, 0, 0),
        )
        with monkeypatch.context() as patch:
            patch.setattr(convolution, "kernels", None)
            expected = kernel(*inputs)
        assert_same(kernel(*inputs), expected)


def whole_numbers(random, *shape):
    """Their products are exact in any order."""
    return random.integers(-4, 5, shape).astype(FLOAT)


@needs_native
def test_native_products_are_exact_for_any_size_and_layout(each_instruction_set):
    random = np.random.default_rng(0)
    for _ in range(40):
        batch = random.integers(1, 3, random.integers(3))
        rows, depth, columns = (random.choice([1, 7, 32, 65, 130, 300]) for _ in range(3))
        a, b = (
            whole_numbers(random, *batch, rows, 2, depth, 2),
            whole_numbers(random, *batch, depth * 2, columns),
        )
        a, b = ([x, np.asfortranarray(x), np.flip(x)][random.integers(3)] for x in (a, b))
        out = np.full((*batch, rows, 2, columns), np.nan, FLOAT)
        is_done = kernels.multiply_matrices(3, out, a, b)
        assert is_done == native.kernels_in_use().startswith("AVX")
        expected = (a.reshape(*batch, rows * 2, -1) @ b).reshape(out.shape)
        np.testing.assert_array_equal(out, expected if is_done else np.nan)
        assert not kernels.multiply_matrices(3, out, a, b[..., 1:, :])


@pytest.mark.parametrize("rows", [1, 3, 50])
def test_large_products_work_on_many_threads_and_after_a_fork(rows):
    random = np.random.default_rng(0)
    a, b = whole_numbers(random, rows, 1100), whole_numbers(random, 1100, 500)
    expected = np.einsum("ij,jk", a, b)
    with threadpoolctl.threadpool_limits(3), ThreadPoolExecutor(4) as pool:
        assert all((each == expected).all() for each in pool.map(matrix_product, [a] * 20, [b] * 20))
        if not (child := os.fork()):
            os._exit(int((matrix_product(a, b) != expected).any()))
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("padding", [b"VALID", b"SAME"])
@pytest.mark.parametrize("widths", [[[0, 0], [0, 1], [2, 1], [0, 0]], [[1, 0], [0, 1], [0, 0], [0, 0]]])
def test_padding_before_a_depthwise_convolution(tmp_path, padding, widths):
    model, x, filters = Model(), sample(2, 5, 6, 3), sample(3, 3, 3, 2)
    options = {"strides": (1, 2, 2, 1), "padding": padding}
    model.add("padded", "Pad", model.input("x"), model.const("widths", np.int32(widths)), T=FLOAT)
    model.add("y", "DepthwiseConv2dNative", "padded", model.const("filters", filters), T=FLOAT, **options)
    model.signature("f", ["x"], y="y")
    (expected,) = run("DepthwiseConv2dNative", np.pad(x, widths), filters, **options)
    assert_same(model.load(tmp_path).signatures["f"](x=x)["y"], expected)


def normalizer(channels=3):
    """`relu(batch_norm(x @ w))`."""
    model = Model()
    statistics = {"gamma": 2, "beta": 1, "mean": 3, "variance": 16}
    reads = [model.read(model.variable(name, np.full(channels, x, FLOAT))) for name, x in statistics.items()]
    model.variable("w", np.eye(channels, dtype=FLOAT))
    model.add("product", "BatchMatMulV2", model.input("x"), model.read("w"), T=FLOAT)
    model.add("norm", "FusedBatchNormV3", "product", *reads, T=FLOAT, U=FLOAT, is_training=False, epsilon=0.0)
    model.signature("f", ["x"], y=model.add("y", "Relu", "norm", T=FLOAT))
    return model


ROW = np.float32([[[[-9, 3, 7]]]])


@pytest.mark.parametrize("dtype", [None, "float16"])
def test_derived_values_follow_their_variables_and_are_counted(tmp_path, dtype):
    model = normalizer().load(tmp_path, dtype=dtype)
    function, gamma = model.signatures["f"], model.variables["gamma"]
    program = function.traces[0].program
    assert program.derived_bytes == 0
    for value in (2, 4, 8):
        gamma.assign(np.full(3, value, gamma.dtype))
        for _ in range(2):
            assert function(x=ROW)["y"].ravel().tolist() == [0, 1, 1 + value]
            assert program.derived_bytes == 2 * 3 * 4  # one scale and one shift
    held = weakref.ref(gamma.numpy())
    model.close()
    del model, function, gamma
    gc.collect()
    assert held() is None
    assert program.derived_bytes == 0


def test_ctrl_c_as_a_version_is_freed_leaves_no_value_for_the_next_one_at_its_address():
    def interrupt(frame, event, _):
        if event == "call":
            raise KeyboardInterrupt

    memo, version = Memo(np.negative), np.ones(3)
    memo.run(version)
    sys.setprofile(interrupt)
    del version
    sys.setprofile(None)
    assert memo.nbytes == 0
    assert memo.run(np.full(3, 2.0)).tolist() == [-2, -2, -2]


def test_a_derived_matrix_is_not_kept(tmp_path):
    model = Model()
    model.add("twice", "AddV2", *[model.read(model.variable("w", np.ones((20, 20), FLOAT)))] * 2, T=FLOAT)
    model.signature("f", [model.input("x")], y=model.add("y", "MatMul", "x", "twice", T=FLOAT))
    function = model.load(tmp_path).signatures["f"]
    assert (function(x=np.ones((1, 20)))["y"] == 40).all()
    assert function.traces[0].program.derived_bytes == 0


def test_calls_on_many_threads_each_see_one_version(tmp_path):
    model = normalizer().load(tmp_path)

    def work(number):
        if number % 5 == 0:
            model.variables["gamma"].assign(np.full(3, number, FLOAT))
        return model.signatures["f"](x=np.tile(ROW, (1, 1, 6000, 1)))["y"]

    with ThreadPoolExecutor(4) as pool:
        for y in pool.map(work, range(100)):
            assert (y[..., 1] == 1).all()  # the shift cancels the scale only if both are of one version


@needs_native
def test_a_product_and_what_follows_it_take_one_buffer(tmp_path):
    function, x = normalizer(16).load(tmp_path).signatures["f"], np.ones((1, 1, 1 << 14, 16), FLOAT)
    function(x=x)
    tracemalloc.start()
    function(x=x)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1.2 * x.nbytes


@pytest.mark.parametrize("source", ["x", "product", "view"])
@pytest.mark.parametrize("kept", ["x", "product", "view", "other_view"])
def test_an_array_that_something_else_can_see_is_not_overwritten(tmp_path, source, kept):
    model = Model()
    model.add("product", "MatMul", model.input("x"), model.const("eye", np.eye(2, dtype=FLOAT)), T=FLOAT)
    for name in ("view", "other_view"):
        model.add(name, "Reshape", "product", model.const(f"{name}/shape", np.int32([2, 2])), T=FLOAT)
    model.signature("f", ["x"], a=kept, b=model.add("negated", "Neg", source, T=FLOAT))
    x = np.float32([[1, 2], [3, 4]])
    results = model.load(tmp_path).signatures["f"](x=x)
    assert x.tolist() == results["a"].tolist() == (-results["b"]).tolist() == [[1, 2], [3, 4]]


def test_an_error_in_a_fused_kernel_names_its_own_node(tmp_path):
    model = Model()
    model.add("shifted", "BiasAdd", model.input("x"), model.const("bias", np.float32([1, 2])), T=FLOAT)
    model.signature("f", ["x"], y=model.add("y", "Relu", "shifted", T=FLOAT))
    function = model.load(tmp_path).signatures["f"]
    assert function(x=np.zeros((0, 2)))["y"].shape == (0, 2)
    for shape in ((2, 1), (2, 3)):
        with pytest.raises(savedmodel.ExecutionError, match="'shifted' .* one value for each channel"):
            function(x=np.zeros(shape))
