"""From the arguments of `restore.load` to a request."""

import contextlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from formats.dtypes import BY_NAME, DType, DTypeLike, StoredType, as_dtype
from formats.errors import CheckpointError, MismatchError, UnsupportedError
from formats.layout.index import OPAQUE_TYPES, Index
from formats.layout.scales import scales_in
from restore.request.items import Item, Request, fill_slot, make_recipe
from restore.request.renaming import Rename, check_rename, rename_all, unused_key
from restore.request.report import Report

DTypes: TypeAlias = DTypeLike | Mapping[str, DTypeLike]


@dataclass(frozen=True, kw_only=True)
class Selection:
    names: Iterable[str] | None = None
    dtype: DTypes | None = None
    truncate: bool = False
    slices: Mapping[str, Any] | None = None
    rename: Rename | None = None
    into: Mapping[str, Any] | None = None
    may_cast_codes: bool = False  # whether a cast may leave separately stored scales unapplied

    def __post_init__(self) -> None:
        for option in ("slices", "into"):
            if not isinstance(value := getattr(self, option), Mapping | None):
                raise TypeError(f"{option} must be a mapping by tensor name, not a {type(value).__name__}")
        if empty := [name for name, target in (self.into or {}).items() if target is None]:
            raise MismatchError("its target is None, not a NumPy array or a DLPack tensor.", tensor=empty[0])
        check_rename(self.rename)

    def request(self, index: Index) -> Request:
        report = Report(index.path, index.names)
        keys = self._keys(index, report)
        names, unused, collisions = rename_all(keys, self.rename)
        report.add_lines(collisions + unused)
        self._check_unused(index, keys, names, report)
        whole = keys is index.names
        rows = np.arange(len(keys)) if whole else np.array([index.rows[key] for key in keys], np.int64)
        request = Request(names, rows, np.zeros_like(rows))
        self._fill(request, keys, index, report)
        if self.dtype is not None and not self.may_cast_codes:
            check_codes(request, index, report)
        report.raise_for_request()
        return request

    def _keys(self, index: Index, report: Report) -> list[str]:
        if self.names is not None:
            keys = list(dict.fromkeys([self.names] if isinstance(self.names, str) else self.names))
            report.missing += [key for key in keys if key not in index.rows]
            return [key for key in keys if key in index.rows]
        if self.into is not None:
            stored = list(zip(index.names, rename_all(index.names, self.rename).names, strict=True))
            new_names = {name for _, name in stored}
            report.missing += [name for name in self.into if name not in new_names and name not in index.rows]
            return [key for key, name in stored if name in self.into]
        opaque = [kind.stored.name in OPAQUE_TYPES for kind in index.kinds]
        if not any(opaque):
            return index.names
        return [key for key, kind in zip(index.names, index.kind_ids, strict=True) if not opaque[kind]]

    def _check_unused(self, index: Index, keys: list[str], names: list[str], report: Report) -> None:
        for option, known in (("dtype", keys), ("slices", keys), ("into", names)):
            mapping = getattr(self, option)
            if isinstance(mapping, Mapping):
                for count, key in enumerate(sorted(mapping.keys() - set(known), key=str)):
                    if key not in index.rows:
                        report.missing.append(key)
                    report.add_lines(
                        [unused_key(option, key, known if count < 3 and key in index.rows else ())]
                    )

    def _fill(self, request: Request, keys: list[str], index: Index, report: Report) -> None:
        """Tensors of one kind and slice share a recipe. Those that another option names get their own."""
        by_name: Mapping[str, Any] = self.dtype if isinstance(self.dtype, Mapping) else {}
        common = None if self.dtype is None or isinstance(self.dtype, Mapping) else _as_type(self.dtype)
        slices, into = self.slices or {}, self.into or {}

        def item(slot: int) -> Item:
            key, name, row = keys[slot], request.names[slot], int(request.rows[slot])
            dtype: DType | StoredType | None = None
            if by_name.get(key) is not None:
                dtype = _as_type(by_name[key])
            elif index.kind(row).stored.is_floating or index.is_quantized(row):
                dtype = common
            return Item(name, key, dtype, self.truncate, index=slices.get(key), target=into.get(name))

        unusual = np.zeros(len(index.names), bool)
        unusual[[*index.irregular, *index.quantized_rows]] = True
        is_special = unusual[request.rows]
        if by_name or into:
            pairs = zip(keys, request.names, strict=True)
            is_special |= np.array([key in by_name or name in into for key, name in pairs], bool)
        form_ids, usual = index.kind_ids[request.rows], np.flatnonzero(~is_special)
        forms: dict[tuple[int, str], int] = {}
        if slices:
            each_form = zip(form_ids.tolist(), _spellings(list(map(slices.get, keys))), strict=True)
            form_ids = np.array([forms.setdefault(form, len(forms)) for form in each_form], np.int64)
        examples, shared = np.full((2, max(len(index.kinds), len(forms))), -1)
        examples[form_ids[usual]] = usual
        for form_id, slot in enumerate(examples.tolist()):
            if slot >= 0:
                with contextlib.suppress(CheckpointError):  # then each of them is reported, below
                    shared[form_id] = request.add_recipe(
                        make_recipe(index, request.rows.item(slot), item(slot))
                    )
        request.recipe_ids = shared[form_ids]
        is_special |= request.recipe_ids < 0
        for slot in np.flatnonzero(is_special).tolist():
            fill_slot(request, slot, item(slot), index, report)


def _spellings(indices: list[Any]) -> list[str]:
    """Slices cannot be hashed, so their text stands in. That is slow to make, and many are one object."""
    distinct = {id(each): each for each in indices}
    texts = {identity: repr(each) for identity, each in distinct.items()}
    return [texts[id(each)] for each in indices]


def check_codes(request: Request, index: Index, report: Report) -> None:
    """Cast to floats, quantized codes would pass for the real values."""
    scales = scales_in(index)
    rows = [index.rows[key] for key in scales]
    for slot in np.flatnonzero(np.isin(request.rows, rows) & (request.recipe_ids >= 0)).tolist():
        key, recipe = index.names[request.rows[slot]], request.recipe(slot)
        if recipe.is_cast and (recipe.type.is_floating or recipe.source.is_floating):
            problem = (
                f"it holds quantized codes, and a cast does not apply their scales in {scales[key][0]!r}. "
                "Load it as it is stored, and dequantize it as the library that made it does."
            )
            report.add(UnsupportedError(problem), key)


def _as_type(dtype: DTypeLike) -> DType | StoredType:
    """A name stays a type, since making its dtype may be a slow import."""
    return BY_NAME[dtype] if isinstance(dtype, str) and dtype in BY_NAME else as_dtype(dtype)
