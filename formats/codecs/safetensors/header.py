"""The names that a header uses."""

from formats import dtypes

PREFIX_BYTES = 8  # hold the header's length
METADATA = "__metadata__"
PACKED = "float4_e2m1fn"  # two values to a byte, the first in its low bits

_TYPE_NAMES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F4": PACKED,
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
SAFETENSORS_TYPES = {code: dtypes.BY_NAME[name] for code, name in _TYPE_NAMES.items()}
