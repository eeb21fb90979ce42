"""Pairs quantized codes with the scales and zero points that are stored beside them as separate tensors.

No format records the link, so it is read from names. A scale is named after its tensor (`fc.weight_scale`
for `fc.weight`), or after its layer (`fc.scales` for `fc.qweight`). Only integers and floats of 8 bits or
fewer are codes, so a float layer's own `scale` parameter is never paired.
"""

import functools
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import TypeAlias

from formats.dtypes import Shape
from formats.layout.index import Index

ListedTensor: TypeAlias = tuple[str, str, Shape]
"""A tensor's name, its dtype's name and its shape."""

_CODE_TYPE = re.compile(r"float[48]_.*|u?int(2|4|8|16|32)")
_VARIABLE = "/.ATTRIBUTES/VARIABLE_VALUE"
_TAIL = 64  # patterns search only a name's end, so that time is linear in its length

# Zero points and codebooks belong to the codes too, but only a factor shows that a tensor is quantized.
_FACTOR = r"(?:q|w|wc|wt)?scale[sr]?|scaling_factors?|scb|absmax"
_OFFSET = r"[qw]?zeros?(?:_?points?)?|zp|shift|offset|biases|g_idx|codebooks|quant_map|quant_state\.\w+"
_SCALE_ENDING = re.compile(
    rf"(?:^|[._/:]+)(?:(?P<factor>{_FACTOR})|{_OFFSET})(?:_(?:inv|2|max|and_zeros?|(?P<weight>weight)))?$",
    re.IGNORECASE,
)
_QUALIFIERS = re.compile(
    r"(?:(?:^|[._/:]+)(?:w|weights|q|de?q|(?:de)?quant|quantize[dr]|inv|global|block|nested"
    r"|per_(?:tensor|channel)))+$",
    re.IGNORECASE,
)
_CODE_ENDING = re.compile(
    r"(?:[._/:]+(?:packed|quant|quantized|q?data|int_data|blocks|qvalue|(?:dq_)?q\d?|int[48]|fp[48]))+$",
    re.IGNORECASE,
)
_WEIGHT_OF_LAYER = re.compile(
    r"(?:^|[./])(?:q_?)?(?:weights?|kernel|w|embeddings?|codes|blocks|qvalue)$", re.IGNORECASE
)
_UP_TO_LAST_NUMBER = re.compile(r".*[._/]\d+(?=[./])")
_KERAS_VARIABLE = re.compile(r"(?P<layer>.*/vars)/\d+")


def find_scales(tensors: Iterable[ListedTensor]) -> dict[str, tuple[str, ...]]:
    """For each tensor of codes, the names of the tensors without which its values mean nothing."""
    by_name = {each[0].removesuffix(_VARIABLE).removesuffix(":0"): each for each in tensors}
    if not any(itertools.starmap(_may_be_codes, {each[1:] for each in by_name.values()})):
        return {}
    of_tensor: defaultdict[str, list[tuple[ListedTensor, bool]]] = defaultdict(list)
    of_layer: defaultdict[str, list[tuple[ListedTensor, bool]]] = defaultdict(list)
    codes = {}
    for name, tensor in by_name.items():
        stem, ending = _split(name, _SCALE_ENDING)
        if ending:
            scale = tensor, bool(ending["factor"])
            # In `attn.q.scale` the q is a layer, and in `fc.q_scale` a part of the scale's own name.
            for owner in {stem, _split(stem, _QUALIFIERS)[0]}:
                of_tensor[owner].append(scale)
                if ending["weight"] or not owner or name[len(owner)] != "_":
                    of_layer[owner].append(scale)
        elif _holds_codes(name, tensor, by_name):
            codes[name] = tensor
    # Keras numbers a layer's variables, and a quantized layer's scale comes last.
    last_variable = {
        found["layer"]: tensor
        for name, tensor in by_name.items()
        if "/vars/" in name
        and (found := _KERAS_VARIABLE.fullmatch(name))
        and tensor[1].startswith(("float", "bfloat"))
    }

    paired = {}
    for name, code in codes.items():
        stem, marked = _split(name, _CODE_ENDING)
        scales = of_tensor.get(name, []) + (of_tensor.get(stem, []) if marked else [])
        layer, is_weight = _split(stem, _WEIGHT_OF_LAYER)
        if is_weight and not any(is_factor for _, is_factor in scales):
            scales += [each for each in of_layer.get(layer, []) if _could_scale(each, code)]
        if code[1] == "int8" and name.endswith("/vars/0") and name[:-2] in last_variable:
            scales.append((last_variable[name[:-2]], True))
        if any(is_factor for _, is_factor in scales) and (marked or code[2] or code[1] != "int32"):
            paired[code[0]] = tuple(dict.fromkeys(scale[0] for scale, _ in scales))
    return paired


def scales_in(index: Index) -> dict[str, tuple[str, ...]]:
    """`find_scales` for a checkpoint. It leaves out tensors whose scales the format itself holds."""
    if not any(_may_be_codes(kind.stored.name, kind.shape) for kind in index.kinds):
        return {}
    kinds = (index.kinds[each] for each in index.kind_ids.tolist())
    return find_scales(
        (name, kind.stored.name, kind.shape)
        for row, (name, kind) in enumerate(zip(index.names, kinds, strict=True))
        if not index.is_quantized(row)
    )


def _split(name: str, ending: re.Pattern[str]) -> tuple[str, re.Match[str] | None]:
    tail = name[-_TAIL:]
    numbered = _UP_TO_LAST_NUMBER.match(tail)
    found = _search(ending, tail[numbered.end() :] if numbered else tail)
    return (name[: -len(found[0])] if found else name), found


@functools.lru_cache(4096)
def _search(ending: re.Pattern[str], tail: str) -> re.Match[str] | None:
    """After its number, every layer has the same few names."""
    return ending.search(tail)


def _may_be_codes(dtype: str, shape: Shape) -> bool:
    return bool(_CODE_TYPE.fullmatch(dtype)) or shape[1:] == (1,)


def _holds_codes(name: str, tensor: ListedTensor, by_name: dict[str, ListedTensor]) -> bool:
    _, dtype, shape = tensor
    # bitsandbytes can pack its 4-bit codes into a column of floats.
    return _may_be_codes(dtype, shape) and bool(_CODE_TYPE.fullmatch(dtype) or f"{name}.absmax" in by_name)


def _could_scale(scale: tuple[ListedTensor, bool], code: ListedTensor) -> bool:
    """False for a layer's own `scale` parameter, in a model whose every tensor was cast to float8."""
    (_, dtype, shape), is_factor = scale
    _, code_dtype, code_shape = code
    if not is_factor or not code_dtype.startswith("float"):
        return True
    return dtype != code_dtype and (len(code_shape) > 1 or math.prod(shape) == 1)
