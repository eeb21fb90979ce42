"""What a save takes from its caller at once, and the tensors that it later writes."""

from collections.abc import Container, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from formats import TensorInfo
from formats.dtypes import OBJECT, Array, DType
from formats.errors import bulleted
from formats.interface import OBJECT_GRAPH_KEY, describe
from restore import TensorFuture, VariableNotFoundError
from restore.interface import Cell, Future, Interest
from savedmodel.checkpoints.stored import SAVE_COUNTER, SAVE_COUNTER_KEY
from savedmodel.checkpoints.tables import StoredTables
from savedmodel.core.module import Module
from savedmodel.core.state import snapshot
from savedmodel.core.targets import is_transient, variable_tree
from savedmodel.core.variable import Variable
from savedmodel.errors import DeclarationError
from savedmodel.training.flattening import Flat
from savedmodel.training.notes import Outline
from savedmodel.training.trees import is_plain, variables_in, walk
from savedmodel.values.object_graph import ObjectGraph
from savedmodel.values.tree import Tree


class StateSnapshot(NamedTuple):
    graph: ObjectGraph
    values: Mapping[int, Array | TensorFuture]  # by node
    declared: Mapping[int, DType]  # of loaded variables, which may be held narrower
    tables: StoredTables
    entries: Mapping[Any, Future[Any]]
    outline: Outline | None = None  # unless the source is a module
    flat: Flat | None = None

    def tensors(self, step: int, elsewhere: Iterable[int] = ()) -> tuple[list[TensorInfo], Iterable[Array]]:
        """This waits for values that are still being restored. The nodes `elsewhere` have tensors too."""
        keys = {node: self.graph.checkpoint_key(node) for node in (*self.values, *elsewhere)}
        tensors = {
            keys[node]: value.result() if isinstance(value, TensorFuture) else value
            for node, value in self.values.items()
        }
        if SAVE_COUNTER not in self.graph.children[0]:
            # TensorFlow's manager numbers its next save from this, and so goes on after ours.
            tensors[SAVE_COUNTER_KEY] = np.array(step, np.int64)
        if self.outline:
            keys |= {node: keys[first] for node, first in self.outline.ties.items()}
        encoded = self.graph.to_checkpoint(keys, save_counter=True).item()
        if self.tables:
            tensors.update(self.tables.tensors(self.entries))
            encoded = self.tables.add_attributes(encoded)
        tensors[OBJECT_GRAPH_KEY] = np.array(encoded + (self.outline.note() if self.outline else b""), OBJECT)
        declared = {keys[node]: dtype for node, dtype in self.declared.items()}
        infos = [describe(key, array, declared.get(key)) for key, array in tensors.items()]
        arrays = (tensors[info.name].astype(info.dtype, copy=False) for info in infos)
        # A list is written in batches, but widened copies must be made one at a time.
        is_widened = any(tensors[info.name].dtype != info.dtype for info in infos)
        return infos, arrays if is_widened else list(arrays)


def take_snapshot(source: Any, *, is_distributed: bool = False) -> StateSnapshot:
    """A snapshot keeps variables from changing, so only a state's own arrays are copied. Nothing waits."""
    if isinstance(source, Module):
        return _of_variables(variable_tree(source), StoredTables(source))
    root = walk(source)
    # A bare array, or a list of numbers, is more likely a mistake than a state.
    if not root.stateful and root.form != "dict" and (root.form == "leaf" or is_plain(root)):
        raise DeclarationError(
            f"expected a module, a mapping or a pytree of arrays, got {type(source).__name__}."
        )
    flat = Flat(root, is_distributed=is_distributed)
    if not (is_distributed or flat.arrays or flat.with_variables):
        raise DeclarationError(
            "the state holds no value to save. If other ranks hold them, pass distributed=True to "
            "CheckpointManager, or save only on the rank that has them."
        )
    tables = StoredTables(variables_in(root) if flat.with_variables else {})
    if not flat.with_variables:
        return StateSnapshot(flat.graph, flat.arrays, {}, tables, {}, flat.outline, flat)
    taken = _of_variables(_grafted(flat), tables)
    return taken._replace(values={**flat.arrays, **taken.values}, outline=flat.outline, flat=flat)


def _grafted(flat: Flat) -> Tree:
    """Add the nodes of our own modules and variables to the state's graph."""
    own = variable_tree({str(at): value for at, (_, _, value) in enumerate(flat.with_variables)})
    graph, offset = flat.graph, len(flat.graph.kinds) - 1
    graph.kinds += own.graph.kinds[1:]
    graph.children += [
        {label: offset + child for label, child in edges.items()} for edges in own.graph.children[1:]
    ]
    for at, (parent, label, _) in enumerate(flat.with_variables):
        found = own.graph.children[0].get(str(at))  # a module without variables has no node
        graph.children[parent][label] = graph.add("object") if found is None else offset + found
    return Tree(graph, {offset + node: each for node, each in own.leaves.items()})


def _of_variables(tree: Tree, tables: StoredTables) -> StateSnapshot:
    cells: dict[int | Cell, Cell] = {node: each.cell for node, each in tree.leaves.items()}
    cells.update(tables.cells.items())
    entries = snapshot(cells)
    held = _with_values(tree, entries)
    for future in entries.values():
        future.want(Interest.START)  # from here, since an exiting interpreter may start no thread to read it
    declared = {node: each.spec.dtype for node, each in held.items() if each._is_loaded}
    return StateSnapshot(tree.graph, {node: entries[node] for node in held}, declared, tables, entries)


def _with_values(tree: Tree, valued: Container[Any]) -> dict[int, Variable]:
    held = {node: each for node, each in tree.leaves.items() if node in valued or not is_transient(each)}
    if unset := [repr(tree.graph.names[node]) for node in held if node not in valued]:
        raise VariableNotFoundError(
            f"these variables have no value to save. Restore or assign them.{bulleted(unset)}"
        )
    return held
