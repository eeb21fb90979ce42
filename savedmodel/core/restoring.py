"""`Module.restore`: checks a whole checkpoint against a module, and only then starts to read."""

from collections.abc import Container, Mapping, Sequence
from typing import Any

from formats.errors import MismatchError
from formats.interface import is_bookkeeping
from restore import Tensors
from restore.interface import (
    STORE,
    Catalogue,
    IfExists,
    Leaf,
    Match,
    Options,
    Policy,
    Rename,
    Restore,
    RestoreOptions,
    Source,
    check_if_exists,
    composing,
    live_arrays,
    match,
    off_loop,
    open_catalogue,
    parse_shape_and_slice,
    plan,
)
from savedmodel.checkpoints import matching
from savedmodel.checkpoints.stored import read_objects
from savedmodel.checkpoints.tables import StoredTables
from savedmodel.core.targets import is_transient, variable_tree
from savedmodel.errors import DeclarationError
from savedmodel.values.tree import Owner


class Restorer:
    """Restores into the variables that the module has when this is made."""

    def __init__(
        self,
        target: Owner | Mapping[str, Any],
        policy: Policy,
        options: RestoreOptions,
        *,
        subtree: str | None = None,
        rename: Rename | None = None,
        allow_unused_renames: bool = False,
    ) -> None:
        self._tree, self._policy, self._options = variable_tree(target), policy, Options.of(options)
        if not self._tree.leaves and not isinstance(target, Owner):
            raise DeclarationError("the mapping holds no variables to restore. For arrays, use `load`.")
        self._subtree, self._rename, self._allow_unused = subtree or None, rename, allow_unused_renames
        self._cells = {self._tree.graph.names[node]: each.cell for node, each in self._tree.leaves.items()}
        origin = target._origin if isinstance(target, Owner) else None
        self._request = origin.parsed.request if origin else {}
        self._tables = StoredTables(target)

    def start(self, source: Source, if_exists: IfExists, ignored: Container[str] = ()) -> Tensors:
        """The `ignored` stored keys are not extra."""
        check_if_exists(if_exists)
        return self._install(self._prepare(source, ignored), if_exists)

    def verify(self, source: Source, ignored: Container[str] = ()) -> None:
        """Read all that `start` would, and change nothing."""
        with self._prepare(source, ignored).start() as tensors:
            tensors.result()

    async def start_async(self, source: Source, if_exists: IfExists, ignored: Container[str] = ()) -> Tensors:
        check_if_exists(if_exists)
        restore = await off_loop(lambda: self._prepare(source, ignored), discard=Restore.abandon)
        return self._install(restore, if_exists)

    def _install(self, restore: Restore, if_exists: IfExists) -> Tensors:
        tensors = restore.tensors
        variables = {cell: tensors[name] for name, cell in self._cells.items() if name in tensors}
        return STORE.install(restore, {**variables, **self._tables.restored(tensors)}, if_exists)

    def _prepare(self, source: Source, ignored: Container[str]) -> Restore:
        """This blocks, and changes nothing."""
        options = self._options
        with open_catalogue(source, options, subtree=self._subtree, by_key=True, is_swap=True) as catalogue:
            found = self._match(catalogue, ignored)
            live = live_arrays(self._cells) | self._tables.live_arrays() if catalogue.can_reuse else None
            return plan(found, options, live=live)

    def _match(self, catalogue: Catalogue, ignored: Container[str]) -> Match:
        objects = None if self._subtree else read_objects(catalogue.checkpoint, verify=self._options.verify)
        catalogue, names, problems = (
            matching.by_objects(self._tree, catalogue, objects, self._rename, self._allow_unused)
            if objects
            else matching.by_names(self._tree, catalogue, self._rename, self._allow_unused)
        )
        leaves = []
        for node, variable in self._tree.leaves.items():
            name, declared = self._tree.graph.names[node], variable.spec
            sources: Sequence[composing.Expression] = names.get(node, ())
            if (row := self._request.get(name)) and row.shape_and_slice:
                sources = [_part(row, each, catalogue, problems) for each in names.get(node, ())]
            # Judged by the declared dtype: a variable that `load` was asked to hold narrower stays so.
            leaf = Leaf(
                (name,), variable.handle.dtype, declared.shape, None, sources, declared=declared.dtype
            )
            leaves.append(leaf._replace(if_missing="keep") if is_transient(variable) else leaf)
        leaves += self._tables.leaves(catalogue)
        taken = {name for found in names.values() for name in found}
        keys = set(map(catalogue.key_of, taken)) if self._subtree else ()  # there, a tensor has several names
        others = ((name, catalogue.key_of(name)) for name in catalogue if name not in taken)
        spared = {name for name, key in others if key in keys or key in ignored or is_bookkeeping(key)}
        return match(catalogue, leaves, self._policy, ignored=spared, problems=problems)


def _part(row: Any, name: str, catalogue: Catalogue, problems: list[str]) -> composing.Expression:
    """The slice that a loaded graph's variable takes of its own tensor."""
    part: composing.Expression = name
    if row.key == catalogue.key_of(name):
        try:
            for axis, at in enumerate(parse_shape_and_slice(row.shape_and_slice, catalogue[name].shape)):
                part = composing.Cut(part, axis, slice(at.start, at.stop))
        except MismatchError as error:
            problems.append(f"{name!r}: {error.message}")
    return part
