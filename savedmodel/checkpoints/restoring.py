"""`Module.restore`: checks a whole checkpoint against a module, and only then starts to read."""

import functools
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from formats import Checkpoint, TensorInfo
from formats.dtypes import OBJECT, DType, dtype_name, is_integer
from formats.errors import CheckpointError, MismatchError, bulleted, located, nearest
from formats.storage import PathLike
from restore import Tensors, cast
from restore.interface import (
    STORE,
    Cell,
    IfExists,
    Item,
    Options,
    Rename,
    Restore,
    RestoreOptions,
    UnknownAndMismatchedError,
    check_if_exists,
    from_items,
    live_arrays,
    make_recipe,
    off_loop,
    open_catalogue,
    plan_request,
)
from savedmodel.checkpoints import matching
from savedmodel.checkpoints.matching import Match
from savedmodel.checkpoints.stored import StoredObjects, is_bookkeeping, read_objects
from savedmodel.checkpoints.tables import StoredTables
from savedmodel.checkpoints.targets import is_transient, variable_tree
from savedmodel.core.module import Module
from savedmodel.core.variable import Variable
from savedmodel.errors import DeclarationError
from savedmodel.loading.origin import origin_of
from savedmodel.values.specs import shape_fits


@dataclass(frozen=True)
class Rules:
    """How far a checkpoint may differ from the module."""

    rename: Rename | None = None
    allow_missing: bool = False
    allow_extra: bool = False
    narrow: bool = False
    truncate: bool = False
    allow_unused_renames: bool = False


class Restorer:
    """Restores into the variables that the module has when this is made."""

    def __init__(self, target: Module | Mapping[str, Any], rules: Rules, options: RestoreOptions) -> None:
        self._tree, self._rules, self._options = variable_tree(target), rules, Options.of(options)
        if not self._tree.leaves and not isinstance(target, Module):
            raise DeclarationError("the mapping holds no variables to restore. For arrays, use `load`.")
        origin = origin_of(target)
        self._request = origin.parsed.request if origin else {}
        self._tables = StoredTables(target)

    def start(self, path: PathLike, if_exists: IfExists) -> Tensors:
        check_if_exists(if_exists)
        return self._install(*self._prepare(path), if_exists)

    async def start_async(self, path: PathLike, if_exists: IfExists) -> Tensors:
        check_if_exists(if_exists)
        prepared = await off_loop(lambda: self._prepare(path), discard=lambda unwanted: unwanted[0].abandon())
        return self._install(*prepared, if_exists)

    def _install(self, restore: Restore, cells: Mapping[str, Cell], if_exists: IfExists) -> Tensors:
        variables = {cell: restore.tensors[name] for name, cell in cells.items()}
        return STORE.install(restore, {**variables, **self._tables.restored(restore.tensors)}, if_exists)

    def _prepare(self, path: PathLike) -> tuple[Restore, dict[str, Cell]]:
        """This blocks, and changes nothing."""
        with (
            open_catalogue(path, self._options, by_key=True, is_swap=True) as catalogue,
            located(catalogue.path),
        ):
            items, cells = self._plan(catalogue.checkpoint)
            live = live_arrays(cells) | self._tables.live_arrays() if catalogue.can_reuse else None
            return plan_request(
                catalogue, from_items(catalogue.index, items), self._options, live=live
            ), cells

    def _plan(self, checkpoint: Checkpoint) -> tuple[list[Item], dict[str, Cell]]:
        tree, rules = self._tree, self._rules
        objects = read_objects(checkpoint, verify=self._options.verify)
        if objects:
            match = matching.match_objects(tree, objects, rules.rename)
        else:
            match = matching.match_names(tree, checkpoint.tensors, rules.rename)
        items, cells = [], {}
        misfits: list[str] = []
        for node, variable in tree.leaves.items():
            if node in match.keys:
                items.append(item := self._item(tree.graph.names[node], variable, match.keys[node]))
                cells[item.name] = variable.cell
                misfits += self._misfits(checkpoint, item, variable)
        self._check(checkpoint, objects, match, misfits)
        return items + self._tables.request(checkpoint.tensors)[0], cells

    def _item(self, name: str, variable: Variable, key: str) -> Item:
        row = self._request.get(name)
        part = row.shape_and_slice if row and row.key == key else ""
        return Item(name, key, variable.handle.dtype, self._rules.truncate, part)

    def _misfits(self, checkpoint: Checkpoint, item: Item, variable: Variable) -> Iterator[str]:
        info, declared = checkpoint.tensors[item.key], variable.spec
        subject, shape = f"variable {item.name!r}", info.shape
        try:
            shape = make_recipe(checkpoint.index, checkpoint.index.row(item.key), item).shape
        except CheckpointError as error:
            yield f"{subject} cannot be restored from {item.key!r}: {error.message.removesuffix('.')}"
        else:
            # Against the declared dtype: one that `load` was asked to hold narrower stays so.
            if not (self._rules.narrow or self._rules.truncate or _holds(declared.dtype, info)):
                yield (
                    f"{subject} is {dtype_name(declared.dtype)}, which cannot hold every {info.stored_type}. "
                    "Pass narrow=True to round, or truncate=True"
                )
        if not shape_fits(shape, declared.shape):
            yield f"{subject} has shape {declared.shape}, but the checkpoint has {shape}"

    def _check(
        self, checkpoint: Checkpoint, objects: StoredObjects | None, match: Match, misfits: list[str]
    ) -> None:
        tree, rules, used = self._tree, self._rules, set(match.keys.values())
        table_items, absent = self._tables.request(checkpoint.tensors)
        used.update(item.key for item in table_items)
        absent += [
            tree.graph.names[node]
            for node, variable in tree.leaves.items()
            if node not in match.keys and not is_transient(variable)
        ]
        spare = [
            match.shown.get(key, key)
            for key in checkpoint.tensors
            if key not in used and not is_bookkeeping(key)
        ]
        missing = [] if rules.allow_missing else _lines("missing: variable", absent, spare)
        extra = [] if rules.allow_extra else _lines("extra: tensor", spare, absent)
        unused = [] if rules.allow_unused_renames else match.unused_renames
        if not (problems := [*missing, *extra, *misfits, *match.collisions, *unused]):
            return
        ways = ["allow_missing=True"] * bool(missing) + ["allow_extra=True"] * bool(extra)
        advice = f"\nPass rename= for names that differ, or {' and '.join(ways)}." if ways else ""
        if objects and not match.keys and (root := matching.suggest_root(tree, objects)):
            advice = f"\nThe module seems to be stored under {root!r}. Pass rename={{{root!r}: ''}}."
        kind = UnknownAndMismatchedError if missing else MismatchError
        raise kind(f"the checkpoint does not fit the module:{bulleted(problems, most=None)}{advice}")


def _lines(label: str, names: list[str], others: Collection[str]) -> list[str]:
    """Only the first few get a hint, which bounds the search."""
    hinted = max(3, 3000 // max(1, len(others)))
    return [
        f"{label} {name!r}{nearest(name, others) if at < hinted else ''}" for at, name in enumerate(names)
    ]


def _holds(dtype: DType, info: TensorInfo) -> bool:
    """Whether every stored value survives the cast."""
    if dtype in (info.dtype, OBJECT):
        return True
    if info.dtype.itemsize <= 2:  # few enough to try, and `can_cast` is unsound for the small floats
        return _round_trips(info.dtype, dtype)
    is_long_to_float = is_integer(info.dtype) and info.dtype.itemsize == 8 and not is_integer(dtype)
    return bool(np.can_cast(info.dtype, dtype)) and not is_long_to_float


@functools.cache
def _round_trips(source: DType, target: DType) -> bool:
    patterns = np.arange(2 if source.kind == "b" else 256**source.itemsize, dtype=f"u{source.itemsize}")
    values = patterns.view(source)
    with np.errstate(all="ignore"):
        before, after = cast(values, np.float64), cast(cast(values, target), np.float64)
    return np.array_equal(before, after, equal_nan=True)
