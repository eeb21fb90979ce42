"""A parsed model's request to the restore engine."""

import warnings
from collections.abc import Mapping
from typing import Any, TypeAlias

from formats import dtypes
from formats.dtypes import DType, DTypeLike, Shape
from formats.errors import MismatchError, bulleted, nearest
from restore.interface import Item
from savedmodel.loading.parsed import ParsedModel
from savedmodel.values.specs import PartialShape

DTypes: TypeAlias = DTypeLike | Mapping[str, DTypeLike]


def request_items(
    parsed: ParsedModel, *, dtype: DTypes | None = None, truncate: bool = False, lazy: bool = False
) -> list[Item]:
    """An item for each tensor, named as `bind` looks for it. With `lazy`, so are those that nothing uses."""
    narrowed = _narrowed(parsed, dtype)
    return [
        Item(
            name,
            row.key,
            narrowed.get(name, row.dtype),
            truncate if name in narrowed else row.truncate,
            row.shape_and_slice,
            stored_dtype=row.stored_dtype,
            shape=known_shape(row.shape),
            lazy=lazy and name not in parsed.used,
        )
        for name, row in parsed.request.items()
    ]


def known_shape(shape: PartialShape) -> Shape | None:
    if shape is None or None in shape:
        return None
    return tuple(size or 0 for size in shape)


def _narrowed(parsed: ParsedModel, dtype: DTypes | None) -> dict[str, DType]:
    declared = {each.name: each.dtype for each in parsed.variables.values() if each.name in parsed.request}
    if dtype is None:
        return {}
    if not isinstance(dtype, Mapping):
        wanted = dtypes.as_dtype(dtype)
        if not dtypes.is_floating(wanted):
            raise MismatchError(f"dtype must be a floating type, not {dtypes.dtype_name(wanted)}.")
        return {
            name: wanted
            for name, own in declared.items()
            if _narrows(own, wanted) and name not in parsed.written
        }
    narrowed, problems = {}, []
    by_name: Mapping[str, Any] = dtype
    for key, each in by_name.items():
        node = parsed.objects.find(key)
        name = key if key in declared or node is None else parsed.objects.names.get(node, key)
        wanted = dtypes.as_dtype(each)
        if name not in declared:
            problems.append(f"no restored variable is named {key!r}{nearest(key, declared)}")
        elif wanted != declared[name] and not _narrows(declared[name], wanted):
            problems.append(
                f"{key!r} is {dtypes.dtype_name(declared[name])}; {wanted} is no narrower form of that"
            )
        elif wanted != declared[name] and name in parsed.written:
            warnings.warn(
                f"variable {key!r} stays {declared[name]}, because a function writes it", stacklevel=2
            )
        elif wanted != declared[name]:
            narrowed[name] = wanted
    if problems:
        raise MismatchError(f"dtype does not fit the model:{bulleted(problems)}")
    return narrowed


def _narrows(declared: DType, wanted: DType) -> bool:
    return dtypes.is_floating(declared) and dtypes.is_floating(wanted) and wanted.itemsize < declared.itemsize
