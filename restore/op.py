"""The restore op, with the arguments of TensorFlow's `IfrtRestoreVariableOp`."""

import functools
from collections.abc import Sequence
from typing import Unpack

from formats.dtypes import DTypeLike, as_dtype
from formats.errors import MismatchError, bulleted
from restore.engine.restore import Restore
from restore.matching.catalogue import Source, open_catalogue
from restore.matching.planning import plan_request
from restore.request.items import Item, from_items
from restore.request.options import Options, RestoreOptions
from restore.request.report import Report
from restore.request.selection import check_codes
from restore.runtime.combinators import off_loop
from restore.runtime.tensors import Tensors
from restore.variables.handles import VarHandle
from restore.variables.registry import Registry, install, live_values
from restore.variables.store import IfExists


async def restore_variables(
    prefix: Source,
    tensor_names: Sequence[str],
    shape_and_slices: Sequence[str] | None = None,
    var_handles: Sequence[VarHandle] = (),
    restored_dtypes: Sequence[DTypeLike | None] | None = None,
    truncate_in_cast: Sequence[bool] | None = None,
    *,
    registry: Registry,
    if_exists: IfExists = "fail",
    **options: Unpack[RestoreOptions],
) -> Tensors:
    """Read the index off the loop, check the whole request, and register a future for each handle.

    It returns without waiting for tensor data. `restored_dtypes` are those on disk, and each tensor is
    cast to its handle's dtype. If it raises or is cancelled, nothing is registered.
    """
    handles = list(var_handles)
    items = _items(tensor_names, shape_and_slices, handles, restored_dtypes, truncate_in_cast)
    prepare = functools.partial(_prepare, prefix, items, Options.of(options), registry, handles)
    return install(registry, await off_loop(prepare, discard=Restore.abandon), handles, if_exists)


def start_restore(
    prefix: Source,
    tensor_names: Sequence[str],
    shape_and_slices: Sequence[str] | None = None,
    var_handles: Sequence[VarHandle] = (),
    restored_dtypes: Sequence[DTypeLike | None] | None = None,
    truncate_in_cast: Sequence[bool] | None = None,
    *,
    registry: Registry,
    if_exists: IfExists = "fail",
    **options: Unpack[RestoreOptions],
) -> Tensors:
    """`restore_variables` for code with no event loop."""
    handles = list(var_handles)
    items = _items(tensor_names, shape_and_slices, handles, restored_dtypes, truncate_in_cast)
    restore = _prepare(prefix, items, Options.of(options), registry, handles)
    return install(registry, restore, handles, if_exists)


def _prepare(
    prefix: Source, items: Sequence[Item], options: Options, registry: Registry, handles: Sequence[VarHandle]
) -> Restore:
    with open_catalogue(prefix, options, by_key=True, is_swap=True) as catalogue:
        live = live_values(registry, handles) if catalogue.can_reuse else None
        index = catalogue.index
        request, report = from_items(index, items), Report(index.path, index.names)
        check_codes(request, index, report)
        report.raise_for_request()
        return plan_request(catalogue, request, options, live=live)


def _items(
    keys: Sequence[str],
    slices: Sequence[str] | None,
    handles: Sequence[VarHandle],
    stored_dtypes: Sequence[DTypeLike | None] | None,
    truncations: Sequence[bool] | None,
) -> list[Item]:
    if any(isinstance(each, str | bool) for each in (keys, slices, stored_dtypes, truncations)):
        raise TypeError("each argument after the prefix must be a list, with an entry per tensor")
    if not all(isinstance(text, str) for text in (*keys, *filter(None, () if slices is None else slices))):
        raise TypeError("tensor_names and shape_and_slices must be lists of str")
    if not all(isinstance(handle, VarHandle) for handle in handles):
        raise TypeError("var_handles must be a list of VarHandle")
    count = len(keys)
    slices = [""] * count if slices is None else slices
    stored_dtypes = [None] * count if stored_dtypes is None else stored_dtypes
    truncations = [False] * count if truncations is None else truncations
    lengths = {
        "shape_and_slices": len(slices),
        "var_handles": len(handles),
        "restored_dtypes": len(stored_dtypes),
        "truncate_in_cast": len(truncations),
    }
    problems = [
        f"{name} has {size} entries for {count} tensor_names"
        for name, size in lengths.items()
        if size != count
    ]
    first_use: dict[VarHandle, int] = {}
    problems += [
        f"variable {handle.name!r} is named twice"
        for slot, handle in enumerate(handles)
        if first_use.setdefault(handle, slot) != slot
    ]
    if problems:
        raise MismatchError(f"the arguments do not fit one another:{bulleted(problems)}")
    return [
        Item(
            handle.name,
            key,
            handle.dtype,
            bool(truncate),
            shape_and_slice,
            stored_dtype=None if stored is None else as_dtype(stored),
            shape=handle.shape,
        )
        for key, shape_and_slice, handle, stored, truncate in zip(
            keys, slices, handles, stored_dtypes, truncations, strict=True
        )
    ]
