"""The FarmHash 64-bit fingerprint, with which TensorFlow puts strings into buckets.

Its libraries all need a compiler to install. Sums and products here may carry past 64 bits; whatever is
shifted right, rotated or returned is cut back first.
"""

import struct

_MASK = (1 << 64) - 1
_K0, _K1, _K2 = 0xC3A5C85C97CB3127, 0xB492B66FBE98F273, 0x9AE16A3B2F90404F
_JOINING = 0xC6A4A7935BD1E995


def _words(data: bytes) -> tuple[int, ...]:
    return struct.unpack(f"<{len(data) // 8}Q", data)


def _rotate(value: int, bits: int) -> int:
    value &= _MASK
    return (value >> bits | value << 64 - bits) & _MASK


def _fold(value: int) -> int:
    value &= _MASK
    return value ^ value >> 47


def _mix(first: int, second: int, factor: int) -> int:
    return _fold((second ^ _fold((first ^ second) * factor)) * factor) * factor & _MASK


def _mix_four(a: int, b: int, c: int, d: int, offset: int, factor: int) -> tuple[int, int]:
    spread = _rotate(a + b, 43) + _rotate(c, 30) + d
    return spread, _mix(spread, a + _rotate(b + offset, 18) + c, factor)


def fingerprint(data: bytes) -> int:
    size = len(data)
    factor = _K2 + 2 * size
    if size == 0:
        return _K2
    if size < 4:
        return _fold((data[0] + (data[size // 2] << 8)) * _K2 ^ (size + (data[-1] << 2)) * _K0) * _K2 & _MASK
    if size < 8:
        head, tail = struct.unpack("<2I", data[:4] + data[-4:])
        return _mix(size + (head << 3), tail, factor)
    if size <= 16:
        head, tail = _words(data[:8] + data[-8:])
        head += _K2
        return _mix(_rotate(tail, 37) * factor + head, (_rotate(head, 25) + tail) * factor, factor)
    if size > 64:
        return _of_blocks(data)
    a, b, d, c = _words(data[:16] + data[-16:])
    a *= _K1 if size <= 32 else _K2
    spread, outer = _mix_four(a, b, c * factor, d * _K2, _K2, factor)
    if size <= 32:
        return outer
    e, f, g, h = _words(data[16:32] + data[-32:-16])
    return _mix_four(e * factor, f, (spread + g) * factor, (outer + h) * factor, a, factor)[1]


def joined(first: int, second: int) -> int:
    """One fingerprint for two, as a feature cross makes it."""
    return _fold(_fold((first ^ _JOINING ^ _fold(second * _JOINING) * _JOINING) * _JOINING) * _JOINING)


def _absorb(words: tuple[int, ...], a: int, b: int) -> tuple[int, int]:
    a += words[0]
    total = a + words[1] + words[2]
    return (total + words[3]) & _MASK, (_rotate(b + a + words[3], 21) + _rotate(total, 44) + a) & _MASK


def _of_blocks(data: bytes) -> int:
    y = 81 * _K1 + 113
    x, z = 81 * _K2 + _words(data[:8])[0], _fold(y * _K2 + 113) * _K2
    v0 = v1 = w0 = w1 = 0
    factor, weight = _K1, 1
    for start in range(0, len(data), 64):
        if start + 64 >= len(data):  # the last block overlaps the one before it, and is mixed harder
            start, factor, weight = len(data) - 64, _K1 + 2 * (z & 0xFF), 9
            w0 += (len(data) - 1) % 64
            v0 += w0
            w0 += v0
        words = _words(data[start : start + 64])
        x = _rotate(x + y + v0 + words[1], 37) * factor ^ w1 * weight
        y = _rotate(y + v1 + words[6], 42) * factor + v0 * weight + words[5]
        z = _rotate(z + w0, 33) * factor
        v0, v1 = _absorb(words[:4], v1 * factor, x + w0)
        w0, w1 = _absorb(words[4:], z + w1, y + words[2])
        x, z = z, x
    return _mix(_mix(v0, w0, factor) + _fold(y) * _K0 + z, _mix(v1, w1, factor) + x, factor)
