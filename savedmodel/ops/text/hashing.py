"""Ops that hash strings into buckets, and TensorFlow's hash functions other than FarmHash."""

import functools
import math
import struct
from collections.abc import Callable, Sequence

import numpy as np

from formats.dtypes import OBJECT
from savedmodel.ops.common import INT64, Value, for_each
from savedmodel.ops.native import kernels
from savedmodel.ops.op import Kernel, Op, plain, row
from savedmodel.ops.text.fingerprint import fingerprint

_MASK = (1 << 64) - 1
_MURMUR_FACTOR, _MURMUR_SEED = 0xC6A4A7935BD1E995, 0xDECAFCAFFE
_SIP_STATE = struct.unpack(">4Q", b"somepseudorandomlygeneratedbytes")


def _words_and_tail(data: bytes) -> tuple[tuple[int, ...], int]:
    count = len(data) // 8
    return struct.unpack_from(f"<{count}Q", data), int.from_bytes(data[8 * count :], "little")


def murmur(data: bytes) -> int:
    """MurmurHash64A with TensorFlow's seed."""
    words, tail = _words_and_tail(data)
    state = _MURMUR_SEED ^ len(data) * _MURMUR_FACTOR & _MASK
    for word in words:
        word = word * _MURMUR_FACTOR & _MASK
        state = (state ^ (word ^ word >> 47) * _MURMUR_FACTOR) * _MURMUR_FACTOR & _MASK
    if len(data) % 8:
        state = (state ^ tail) * _MURMUR_FACTOR & _MASK
    state = (state ^ state >> 47) * _MURMUR_FACTOR & _MASK
    return state ^ state >> 47


def combined(first: int, second: int) -> int:
    """One hash for two, as a dense table makes it for a key that is a vector."""
    return first ^ second + 0x9E3779B97F4A7800 + (first << 10) + (first >> 4) & _MASK


def _sip_rounds(a: int, b: int, c: int, d: int, count: int) -> tuple[int, int, int, int]:
    for _ in range(count):
        a, c = a + b & _MASK, c + d & _MASK
        b, d = (b << 13 & _MASK | b >> 51) ^ a, (d << 16 & _MASK | d >> 48) ^ c
        a, c = (a << 32 | a >> 32) + d & _MASK, c + b & _MASK
        b, d = (b << 17 & _MASK | b >> 47) ^ c, (d << 21 & _MASK | d >> 43) ^ a
        c = c << 32 & _MASK | c >> 32
    return a, b, c, d


def salted(salt: Sequence[int]) -> Callable[[bytes], int]:
    """SipHash-2-4, keyed with two 64-bit numbers."""
    if len(salt) != 2:
        raise ValueError(f"a salt is two numbers, not {len(salt)}")
    start = [constant ^ key & _MASK for constant, key in zip(_SIP_STATE, [*salt, *salt], strict=True)]

    def siphash(data: bytes) -> int:
        (a, b, c, d), (words, tail) = start, _words_and_tail(data)
        for word in (*words, tail | len(data) % 256 << 56):
            a, b, c, d = _sip_rounds(a, b, c, d ^ word, 2)
            a ^= word
        a, b, c, d = _sip_rounds(a, b, c ^ 0xFF, d, 4)
        return a ^ b ^ c ^ d

    return siphash


def _into_buckets(function: Callable[[bytes], int], count: int) -> Kernel:
    def run(texts: Value) -> Value:
        hashes = np.zeros(texts.size, np.uint64)
        if function is fingerprint and kernels is not None:
            kernels.fingerprint_words(hashes, texts.ravel().tolist())
        if not hashes.all():
            left = hashes == 0
            # Words and categories repeat, and looking one up costs far less than hashing it.
            hashes[left] = list(map(functools.cache(function), texts.ravel()[left].tolist()))
        if count < 1 and texts.size:
            raise ValueError(f"strings cannot be put into {count} buckets")
        return (hashes - hashes // count * count).view(INT64).reshape(texts.shape)  # NumPy's % is slower

    return run


def _bucket(function: Callable[[bytes], int]) -> Op:
    return row(lambda *, num_buckets: _into_buckets(function, num_buckets), ignores="")


def _salted_bucket(*, num_buckets: int, key: Sequence[int]) -> Kernel:
    return _into_buckets(salted(key), num_buckets)


def _fingerprint_rows(x: Value, method: Value) -> Value:
    if method.item() != b"farmhash64" or x.ndim == 0:
        raise ValueError(f"cannot fingerprint shape {x.shape} with the method {method.item()!r}")
    rows, of_each = x.reshape(len(x), math.prod(x.shape[1:])), for_each(fingerprint, np.dtype("<u8"))
    if x.dtype == OBJECT:
        rows = of_each(rows)
        if rows.shape[1] == 1:
            return rows.view(np.uint8)
    return of_each(np.array([each.tobytes() for each in rows], OBJECT))[:, None].view(np.uint8)


OPS = {
    "Fingerprint": plain(_fingerprint_rows, "fingerprint"),
    "StringToHashBucket": _bucket(murmur),
    "StringToHashBucketFast": _bucket(fingerprint),
    "StringToHashBucketStrong": row(_salted_bucket, ignores=""),
}
