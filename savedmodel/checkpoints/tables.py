"""The mutable lookup tables of loaded modules, as a checkpoint holds them.

A table is two tensors. They have the keys of the module's own checkpoint, below the path to that module.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from formats.dtypes import Array
from formats.errors import CorruptCheckpointError
from formats.protos.saved_model import TrackableObjectGraph
from restore import TensorFuture, Tensors
from restore.interface import STORE, Catalogue, Cell, Future, Item, Leaf, derive
from savedmodel.graph.state.tables import Table
from savedmodel.values.object_graph import escape, unescape
from savedmodel.values.tree import Owner, loaded_modules

_KEYS_SUFFIX = "-keys"


class RestoredTable(Future[Table]):
    """A lookup table that is built once its two tensors have arrived."""

    def __init__(self, empty: Table, keys: TensorFuture, values: TensorFuture) -> None:
        super().__init__()
        self.tensors = keys, values
        name = keys.name

        def build(*entries: Array) -> Table:
            try:
                return empty.holding(*entries)
            except ValueError as error:
                raise CorruptCheckpointError(
                    f"it does not fit its lookup table: {error}.", tensor=name
                ) from None

        derive(self, self.tensors, build)


class _StoredTable(NamedTuple):
    empty: Table
    items: list[Item]  # its keys and its values


class StoredTables:
    """Those of `root` if it is a loaded module, or else of the loaded modules that it holds."""

    def __init__(self, root: Owner | Mapping[Any, Any]) -> None:
        self._tables: dict[Cell, _StoredTable] = {}
        for path, module in loaded_modules(root):
            if not (origin := module._origin):
                continue
            prefix, request = f"{escape(path)}/" if path else "", origin.parsed.request
            for at, (empty, stored) in origin.parsed.tables.items():
                if stored:
                    items = [Item(prefix + x, prefix + request[x].key, request[x].dtype) for x in stored]
                    self._tables.setdefault(origin.tables[at], _StoredTable(empty, items))
        self.cells: dict[Any, Cell] = {cell: cell for cell in self._tables}
        """For a snapshot, which `tensors` then takes."""

    def __bool__(self) -> bool:
        return bool(self._tables)

    def tensors(self, snapshot: Mapping[Any, Future[Any]]) -> Iterator[tuple[str, Array]]:
        for cell, (_, (keys, values)) in self._tables.items():
            table = snapshot[cell].result()
            yield from ((keys.key, table.keys), (values.key, table.values))

    def add_attributes(self, encoded: bytes) -> bytes:
        """TensorFlow finds both tensors from one attribute, which holds their keys' common start.

        A declared module's object graph has only what leads to variables, so the way to a table may be new.
        """
        nodes = (message := TrackableObjectGraph.FromString(encoded)).nodes
        for _, (keys, _) in self._tables.values():
            start = keys.key.removesuffix(_KEYS_SUFFIX)
            path, is_object_based, attribute = start.rpartition("/.ATTRIBUTES/")
            if not is_object_based:
                continue
            node = nodes[0]
            for label in unescape(path):
                child = next((each.node_id for each in node.children if each.local_name == label), None)
                if child is None:
                    node.children.add(local_name=label, node_id=len(nodes))
                node = nodes.add() if child is None else nodes[child]
            node.attributes.add(name=attribute, checkpoint_key=start)
        return bytes(message.SerializeToString())

    def leaves(self, catalogue: Catalogue) -> Iterator[Leaf]:
        """A table is restored whole or not at all."""
        for _, items in self._tables.values():
            names = [item.key if item.key in catalogue else _in_subtree(item.key) for item in items]
            is_whole = all(name in catalogue for name in names)
            for item, name in zip(items, names, strict=True):
                yield Leaf([item.name], item.dtype, made_from=[name] if is_whole else [])

    def live_arrays(self) -> dict[str, Array]:
        """For a delta to draw on: the tensors of the tables that nothing has written since their restore."""
        return {
            item.name: tensor.result()
            for cell, table in zip(self._tables, STORE.snapshot(list(self._tables)), strict=True)
            if isinstance(table, RestoredTable) and table.has_result()
            for item, tensor in zip(self._tables[cell].items, table.tensors, strict=True)
        }

    def restored(self, tensors: Tensors) -> dict[Cell, Future[Any]]:
        """The new value of each table that `tensors` has."""
        return {
            cell: RestoredTable(empty, tensors[keys.name], tensors[values.name])
            for cell, (empty, (keys, values)) in self._tables.items()
            if keys.name in tensors
        }


def _in_subtree(key: str) -> str:
    """The dotted name that a subtree gives it."""
    path, _, attribute = key.rpartition("/.ATTRIBUTES/")
    return ".".join([*unescape(path), attribute])
