"""TensorFlow's "stateless" random ops, which give the same numbers for the same seed here as there.

Keras 3's random layers use them. The generator is Philox 4x32-10, which turns a key and a counter into four
32-bit words. NumPy's Philox is the 64-bit kind, and gives other numbers.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from formats.dtypes import DType, float_limits
from formats.errors import UnsupportedError
from savedmodel.ops.common import FLOAT32, INT64, Value, integers
from savedmodel.ops.op import Kernel, Op, plain, row

_WORD = 0xFFFFFFFF
_SCRAMBLING_KEY = 0x02461E293EC8F720
_PHILOX, _AUTOMATIC = 1, 3
_BLOCKS_PER_GAMMA = 256
_UINT64, _FLOAT64 = np.dtype(np.uint64), np.dtype(np.float64)


class _Stream(NamedTuple):
    key: int  # of 64 bits
    counter: int  # of 128 bits

    def words(self, count: int) -> Value:
        high, low = divmod(self.counter % 2**128, 2**64)
        lows = np.arange(-(-count // 4), dtype=np.uint64) + np.uint64(low)
        highs = (lows < low) + np.uint64(high)
        a, b, c, d = lows & _WORD, lows >> 32, highs & _WORD, highs >> 32
        for number in range(10):
            first = (self.key + number * 0x9E3779B9) & _WORD
            second = ((self.key >> 32) + number * 0xBB67AE85) & _WORD
            a, c = a * 0xD2511F53, c * 0xCD9E8D57
            a, b, c, d = c >> 32 ^ b ^ first, c & _WORD, a >> 32 ^ d ^ second, a & _WORD
        return np.stack([a, b, c, d], 1).astype("<u4").reshape(-1)[:count]

    def bits(self, count: int, dtype: DType) -> Value:
        return self.words(2 * count).view("<u8") if dtype.itemsize == 8 else self.words(count)

    def uniform(self, count: int, dtype: DType) -> Value:
        """Random bits become the mantissa of a number between 1 and 2, from which 1 is taken."""
        bits, steps = self.bits(count, dtype), 2 ** int(float_limits(dtype).nmant)
        if dtype.itemsize == 8:
            bits = bits << 32 | bits >> 32
        return (bits % steps / steps).astype(dtype)

    def normal(self, count: int, dtype: DType) -> Value:
        """The Box-Muller transform."""
        draws = self.uniform(count + count % 2, dtype if dtype.itemsize == 8 else FLOAT32)
        radius, angle = np.sqrt(-2 * np.log(draws[::2].clip(1e-7))), 2 * np.pi * draws[1::2]
        pairs = np.stack([radius * np.sin(angle), radius * np.cos(angle)], 1)
        return pairs.reshape(-1)[:count].astype(dtype)


def _from_seed(seed: Value) -> _Stream:
    if seed.shape != (2,):
        raise ValueError(f"a seed is two numbers, but has shape {seed.shape}")
    counter = int.from_bytes(seed.astype("<i8").tobytes(), "little")
    key, high = _Stream(_SCRAMBLING_KEY, counter).words(4).view("<u8").tolist()
    return _Stream(key, high << 64)


def _from_key(key: Value, counter: Value, algorithm: Value) -> _Stream:
    if algorithm not in (_PHILOX, _AUTOMATIC):
        raise UnsupportedError(f"the random algorithm {algorithm} is not Philox.")
    return _Stream(key.item(), int(counter[0]) | int(counter[1]) << 64)


def _key_and_counter(seed: Value) -> Value:
    key, counter = _from_seed(seed)
    return np.array([key], _UINT64), np.array(divmod(counter, 2**64)[::-1], _UINT64)


def _integers(stream: _Stream, count: int, dtype: DType, low: Value = None, high: Value = None) -> Value:
    bits = stream.bits(count, dtype)
    if low is None:
        return bits.astype(dtype)
    if low >= high:
        raise ValueError(f"there is no integer from {low} up to {high}")
    return (bits % (int(high) - int(low))).astype(dtype) + low


def _gamma_sample(stream: _Stream, alpha: float) -> float:
    """Marsaglia and Tsang's method. Normal and uniform numbers come in pairs from one run of blocks."""
    blocks = (stream._replace(counter=counter) for counter in itertools.count(stream.counter))

    def numbers(draw: Kernel) -> Iterator[float]:
        for block in blocks:
            yield from draw(block, 2, _FLOAT64)[::-1].tolist()

    normals, uniforms = numbers(_Stream.normal), numbers(_Stream.uniform)
    if alpha == 1:
        return -math.log1p(-next(uniforms))
    d = alpha + (2 / 3 if alpha < 1 else -1 / 3)
    while True:
        x = next(normals)
        v = (1 + x / (3 * math.sqrt(d))) ** 3
        if v > 0 and np.log(next(uniforms)) < x * x / 2 + d * (1 - v + math.log(v)):
            return float(d * v * (next(uniforms) ** (1 / alpha) if alpha < 1 else 1))


def _gamma(stream: _Stream, count: int, dtype: DType, alphas: Value) -> Value:
    if not alphas.size or count % alphas.size or not (np.isfinite(alphas) & (alphas > 0)).all():
        raise ValueError(f"cannot draw {count} gamma samples for the concentrations {alphas.ravel()[:9]}")
    samples = [
        _gamma_sample(stream._replace(counter=stream.counter + at * _BLOCKS_PER_GAMMA), alpha)
        for at, alpha in enumerate(alphas.repeat(count // alphas.size).tolist())
    ]
    return np.array(samples).astype(dtype).reshape(alphas.size, -1).T


def _sampler(draw: Kernel, seed_inputs: int, ignores: str, default: Value = None) -> Op:
    """The op takes a shape, then a seed or else a key, a counter and an algorithm, then what `draw` needs."""
    start = _from_seed if seed_inputs == 1 else _from_key

    def bind(*, dtype: DType = default) -> Kernel:
        def run(shape: Value, *inputs: Value) -> Value:
            sizes = integers(shape)
            if min(sizes, default=0) < 0:
                raise ValueError(f"cannot make a tensor of shape {sizes}")
            return draw(start(*inputs[:seed_inputs]), math.prod(sizes), dtype, *inputs[seed_inputs:]).reshape(
                sizes
            )

        return run

    return row(bind, ignores=ignores)


def _shuffle(x: Value, *seed: Value) -> Value:
    if x.ndim == 0 or len(x) < 2:
        return x
    order = list(range(len(x)))
    for at, word in enumerate(_from_key(*seed).words(len(x) - 1).tolist()):
        other = at + word % (len(x) - at)
        order[at], order[other] = order[other], order[at]
    return x[order]


def choose_classes(logits: Value, draws: Value, dtype: DType) -> Value:
    """For each row of `logits`, the class that each of its row of uniform `draws` falls on."""
    logits = np.where(np.isfinite(logits), logits.astype(_FLOAT64), -np.inf)
    totals = np.exp(logits - logits.max(1, keepdims=True)).cumsum(1)
    found = [
        np.searchsorted(sums, each * sums[-1], "right") for sums, each in zip(totals, draws, strict=True)
    ]
    return np.array(found, dtype).reshape(draws.shape)


def _multinomial(*, output_dtype: DType = INT64) -> Kernel:
    def run(logits: Value, count: Value, seed: Value) -> Value:
        draws = _from_seed(seed).uniform(len(logits) * int(count), _FLOAT64)
        return choose_classes(logits, draws.reshape(len(logits), int(count)), output_dtype)

    return run


OPS = {
    "StatelessMultinomial": row(_multinomial, ignores="T Tseed"),
    "StatelessRandomGammaV2": _sampler(_gamma, 1, "T Tseed"),
    "StatelessRandomGammaV3": _sampler(_gamma, 3, "shape_dtype"),
    "StatelessRandomGetAlg": plain(lambda: np.int32(_PHILOX), "alg", ""),
    "StatelessRandomGetKeyCounter": plain(_key_and_counter, "key counter", "Tseed"),
    "StatelessRandomGetKeyCounterAlg": plain(
        lambda seed: (*_key_and_counter(seed), np.int32(_PHILOX)), "key counter alg", "Tseed"
    ),
    "StatelessRandomNormal": _sampler(_Stream.normal, 1, "T Tseed", FLOAT32),
    "StatelessRandomNormalV2": _sampler(_Stream.normal, 3, "Tshape", FLOAT32),
    "StatelessRandomUniform": _sampler(_Stream.uniform, 1, "T Tseed", FLOAT32),
    "StatelessRandomUniformV2": _sampler(_Stream.uniform, 3, "Tshape", FLOAT32),
    "StatelessRandomUniformFullInt": _sampler(_integers, 1, "T Tseed", _UINT64),
    "StatelessRandomUniformFullIntV2": _sampler(_integers, 3, "Tshape", _UINT64),
    "StatelessRandomUniformInt": _sampler(_integers, 1, "T Tseed"),
    "StatelessRandomUniformIntV2": _sampler(_integers, 3, "Tshape"),
    "StatelessShuffle": plain(_shuffle),
}
