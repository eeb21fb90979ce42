"""What a save takes from its caller at once, and the tensors that it later writes."""

import functools
from collections.abc import Container, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from formats import TensorInfo
from formats.codecs.bundle.names import OBJECT_GRAPH_KEY
from formats.dtypes import OBJECT, Array, DType
from formats.errors import UnsupportedError, bulleted
from formats.writing import describe
from restore import TensorFuture, VariableNotFoundError
from restore.interface import Cell, Future, Interest
from savedmodel.checkpoints.stored import SAVE_COUNTER, SAVE_COUNTER_KEY
from savedmodel.checkpoints.tables import StoredTables
from savedmodel.core.module import Module
from savedmodel.core.state import snapshot
from savedmodel.core.targets import is_transient, variable_tree
from savedmodel.core.variable import Variable
from savedmodel.training import mappings
from savedmodel.values import nest
from savedmodel.values.object_graph import ObjectGraph
from savedmodel.values.tree import Tree


class Snapshot(NamedTuple):
    graph: ObjectGraph
    values: Mapping[int, Array | TensorFuture]
    declared: Mapping[int, DType]  # of loaded variables, which may be held narrower
    tables: StoredTables
    entries: Mapping[Any, Future[Any]]
    flat: mappings.Flat | None = None  # for a tree without variables
    leaf_forms: Mapping[nest.IndexPath, str] | None = None  # for one with them

    def tensors(self, step: int) -> tuple[list[TensorInfo], Iterable[Array]]:
        """This waits for values that are still being restored."""
        keys = {node: self.graph.checkpoint_key(node) for node in self.values}
        tensors = {
            keys[node]: value.result() if isinstance(value, TensorFuture) else value
            for node, value in self.values.items()
        }
        if SAVE_COUNTER not in self.graph.children[0]:
            # TensorFlow's manager numbers its next save from this, and so goes on after ours.
            tensors[SAVE_COUNTER_KEY] = np.array(step, np.int64)
        if self.flat:
            keys |= {node: keys[first] for node, first in self.flat.ties.items()}
        encoded = self.graph.to_checkpoint(keys, save_counter=True).item()
        if self.tables:
            tensors.update(self.tables.tensors(self.entries))
            encoded = self.tables.add_attributes(encoded)
        tensors[OBJECT_GRAPH_KEY] = np.array(encoded + self._note(keys), OBJECT)
        declared = {keys[node]: dtype for node, dtype in self.declared.items()}
        infos = [describe(key, array, declared.get(key)) for key, array in tensors.items()]
        arrays = (tensors[info.name].astype(info.dtype, copy=False) for info in infos)
        # A list is written in batches, but widened copies must be made one at a time.
        is_widened = any(tensors[info.name].dtype != info.dtype for info in infos)
        return infos, arrays if is_widened else list(arrays)

    def _note(self, keys: Mapping[Any, str]) -> bytes:
        if self.flat:
            return self.flat.note()
        if self.leaf_forms:
            leaves = {keys[self.graph.find(path)]: form for path, form in self.leaf_forms.items()}
            return mappings.encode_note(leaves=leaves)
        return b""


def take_snapshot(source: Any) -> Snapshot:
    """A snapshot keeps variables from changing, so only a mapping's own arrays are copied. Nothing waits."""
    tables = StoredTables(source)
    forms: dict[nest.IndexPath, str] = {}
    if not isinstance(source, Module):
        flat = mappings.Flat(source)
        if not has_variables(flat) and (isinstance(source, Mapping) or _is_pytree(flat)):
            flat.copy_leaves()
            return Snapshot(flat.graph, flat.leaves, {}, tables, {}, flat)
        if isinstance(source, Mapping):
            source = nest.map_with_paths(functools.partial(_as_member, forms), source)
    tree = variable_tree(source)
    cells: dict[int | Cell, Cell] = {node: each.cell for node, each in tree.leaves.items()}
    cells.update(tables.cells.items())
    entries = snapshot(cells)
    held = _with_values(tree, entries)
    for future in entries.values():
        future.want(Interest.START)  # from here, since an exiting interpreter may start no thread to read it
    declared = {node: each.spec.dtype for node, each in held.items() if each._is_loaded}
    values = {node: entries[node] for node in held}
    return Snapshot(tree.graph, values, declared, tables, entries, leaf_forms=forms)


def has_variables(flat: mappings.Flat) -> bool:
    return any(isinstance(leaf, Module | Variable) for leaf in flat.leaves.values())


def _is_pytree(flat: mappings.Flat) -> bool:
    """Whether it is a container of arrays. A bare array, or a list of numbers, is more likely a mistake."""
    has_arrays = any(hasattr(leaf, "shape") for leaf in flat.leaves.values())
    return 0 not in flat.leaves and (has_arrays or flat.has_objects)


def _as_member(forms: dict[nest.IndexPath, str], path: nest.IndexPath, leaf: Any) -> Module | Variable:
    """Any other leaf becomes a variable, and its form goes into `forms`."""
    if not isinstance(leaf, Module | Variable):
        try:
            forms[path], array = mappings.encode_leaf(leaf)
        except UnsupportedError as error:
            error.tensor = nest.dotted(path)
            raise
        return Variable(array)
    return leaf


def _with_values(tree: Tree, valued: Container[Any]) -> dict[int, Variable]:
    held = {node: each for node, each in tree.leaves.items() if node in valued or not is_transient(each)}
    if unset := [repr(tree.graph.names[node]) for node in held if node not in valued]:
        raise VariableNotFoundError(
            f"these variables have no value to save. Restore or assign them.{bulleted(unset)}"
        )
    return held
