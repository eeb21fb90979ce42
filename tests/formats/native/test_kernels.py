"""Every set of kernels that this CPU runs or can emulate, against independent references."""

import functools

import numpy as np
import pytest

from formats.dtypes import as_dtype
from restore.engine.casts import native_cast
from tests.formats.native import builds, references

RANDOM = np.random.default_rng(0)
DATA = np.frombuffer(RANDOM.bytes(1 << 20), np.uint8)
# Short sizes reach every tail of the widest kernel. The rest are typical chunks, and awkward ones.
SIZES = [*range(1200), 4096, 65_535, 256 << 10, len(DATA) - 77]
EMULATED = {"ARMv8": builds.armv8_under_qemu, "AVX-512": builds.avx512_under_simde}

each_checksum = pytest.mark.parametrize("algorithm", references.CHECKSUMS)
each_half = pytest.mark.parametrize("half", ["bfloat16", "float16"])
each_rounding = pytest.mark.parametrize("truncate", [False, True])


@pytest.fixture(
    scope="module",
    params=[
        *builds.RUNNABLE,
        *(pytest.param(f"emulated {name}", marks=pytest.mark.heavy) for name in EMULATED),
    ],
)
def kernels(request, tmp_path_factory):
    name = request.param.removeprefix("emulated ")
    if name == request.param:
        with builds.in_the_extension(name) as extension:
            yield extension
    else:
        with EMULATED[name](tmp_path_factory.mktemp("driver")) as driver:
            assert driver.name == name, "its self-check failed"
            yield driver


def skewed(array, skew):
    """A copy's bytes, at an odd address. They end with their allocation, so a sanitizer sees an overrun."""
    room = np.empty(skew + array.nbytes, np.uint8)
    room[skew:] = array.view(np.uint8)
    return room[skew:]


def filled(size, skew, fill):
    """The `size` bytes that `fill` writes, and its result. It must leave their surroundings alone."""
    room = np.full(skew + size + 64, 0xA5, np.uint8)
    result = fill(room[skew : skew + size])
    assert room[:skew].tobytes() + room[skew + size :].tobytes() == b"\xa5" * (skew + 64)
    return room[skew : skew + size].tobytes(), result


@each_checksum
def test_checksums(kernels, algorithm):
    assert kernels.checksum_update(algorithm, b"123456789", 0) == {1: 0xE3069283, 2: 0xCBF43926}[algorithm]
    for size in SIZES:
        data, previous = skewed(DATA[:size], size % 61), size * 2654435761 % 2**32
        expected = references.CHECKSUMS[algorithm](data, previous)
        assert kernels.checksum_update(algorithm, data, previous) == expected, size


@pytest.mark.parametrize("algorithm", [0, *references.CHECKSUMS])
def test_copies(kernels, algorithm):
    for size in SIZES:
        data, previous = skewed(DATA[:size], size % 61), size * 2654435761 % 2**32
        expected = references.CHECKSUMS[algorithm](data, previous) if algorithm else previous
        copy = functools.partial(_copy, kernels, algorithm, data, previous)
        assert filled(size, size % 67, copy) == (data.tobytes(), expected), size


def _copy(kernels, algorithm, data, previous, out):
    return kernels.checksum_copy(algorithm, out, data, previous)


def check_cast(kernels, number, values, expected, overflows):
    data = skewed(values, len(values) % 7)
    for skew in (0, 1, 4):  # only an output of aligned elements is streamed
        found, counted = filled(expected.nbytes, skew, lambda out: kernels.cast_elements(number, out, data))
        assert np.array_equal(np.frombuffer(found, expected.dtype), expected), (len(values), skew)
        assert counted == overflows


@functools.cache
def narrowing_cases(half, truncate):
    tops = np.arange(1 << 16, dtype=np.uint32) << 16
    ties = [0, 1, 0x0FFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xEFFF, 0xF000, 0xFFFF]
    every_tie = np.concatenate([tops | low for low in ties])
    # Vector code takes only groups without an overflow or a NaN, so each of those also stands alone in one.
    unusual = [0x477FEFFF, 0x477FF000, 0x47800000, 0x7F7F7FFF, 0x7F7F8000, 0x7F800000, 0x7F800001, 0x7FFFFFFF]
    alone = RANDOM.standard_normal((2 * len(unusual), 128, 128), np.float32).view(np.uint32)
    for group, bits in zip(alone, [*unusual, *(bits | 1 << 31 for bits in unusual)], strict=True):
        np.fill_diagonal(group, bits)
    overflows_only = np.full(70_000, 0x7F7FFFFF, np.uint32)  # more than a 16-bit counter holds
    tails = [np.resize(np.uint32([0x3F808001, *unusual]), count) for count in (*range(35), 127, 129, 300)]
    cases = every_tie, alone.ravel(), overflows_only, DATA.view(np.uint32), *tails
    return [(bits, *references.narrow(bits, half, truncate)) for bits in cases]


@each_half
@each_rounding
def test_narrowing(kernels, half, truncate):
    for case in narrowing_cases(half, truncate):
        check_cast(kernels, native_cast("float32", half, truncate), *case)


@each_half
def test_widening(kernels, half):
    every = np.arange(1 << 16, dtype=np.uint16)
    expected = references.widen(every, half)
    for part in (slice(None), *(slice(0x7BF0, 0x7BF0 + count) for count in (*range(35), 127, 129, 300))):
        check_cast(kernels, native_cast(half, "float32", False), every[part], expected[part], 0)


@pytest.mark.parametrize(("number", "name"), [*enumerate(["float16", "bfloat16", "float32", "float64"], 1)])
def test_counting_nans_and_infinities(kernels, number, name):
    dtype = as_dtype(name)
    infinities = np.array([np.inf, -np.inf], dtype).view(f"u{dtype.itemsize}")
    edges = np.concatenate([infinities - 1, infinities, infinities + 1]).view(dtype)
    cases = DATA.view(dtype), np.resize(edges, 400_000), *(np.resize(edges, count) for count in range(70))
    for skew, values in enumerate(cases):
        with np.errstate(invalid="ignore"):
            expected = np.count_nonzero(np.isnan(values)), np.count_nonzero(np.isinf(values))
        assert kernels.count_non_finite(number, skewed(values, skew)) == expected
