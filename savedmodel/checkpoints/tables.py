"""The mutable lookup tables of a loaded module. Each is two tensors, under the keys of its own checkpoint."""

from collections.abc import Container, Iterator, Mapping
from typing import Any

from formats.dtypes import Array
from formats.protos.saved_model import TrackableObjectGraph
from restore import Tensors
from restore.interface import Cell, Future, Item
from savedmodel.core.module import Module
from savedmodel.core.state import snapshot
from savedmodel.graph.resources import Resource
from savedmodel.loading.origin import RestoredTable, origin_of
from savedmodel.values.object_graph import ObjectGraph

_KEYS_SUFFIX = "-keys"


class StoredTables:
    """Empty for anything but a loaded module that has some."""

    def __init__(self, root: Module | Mapping[Any, Any]) -> None:
        self._origin = origin = origin_of(root)
        self.cells = origin.tables if origin else {}
        self._items: dict[Resource, list[Item]] = {}
        if origin:
            request = origin.parsed.request
            self._items = {
                at: [Item(name, request[name].key, request[name].dtype) for name in table.stored]
                for at, table in origin.parsed.tables.items()
                if table.stored
            }

    def __bool__(self) -> bool:
        return bool(self._items)

    def tensors(self, snapshot: Mapping[Any, Future[Any]]) -> Iterator[tuple[str, Array]]:
        for at, (keys, values) in self._items.items():
            table = snapshot[at].result()
            yield from ((keys.key, table.keys), (values.key, table.values))

    def add_attributes(self, graph: ObjectGraph, encoded: bytes) -> bytes:
        """TensorFlow finds both tensors from one attribute, which holds their keys' common start."""
        message = TrackableObjectGraph.FromString(encoded)
        for keys, _ in self._items.values():
            if (node := graph.node_for_key(keys.key)) is not None:
                start = keys.key.removesuffix(_KEYS_SUFFIX)
                message.nodes[node].attributes.add(name=start.rpartition("/")[2], checkpoint_key=start)
        return bytes(message.SerializeToString())

    def request(self, stored: Container[str]) -> tuple[list[Item], list[str]]:
        """What to restore for the tables that the checkpoint has whole, and the names of the others."""
        found, missing = [], []
        for items in self._items.values():
            if all(item.key in stored for item in items):
                found += items
            else:
                missing.append(items[0].key.removesuffix(_KEYS_SUFFIX))
        return found, missing

    def live_arrays(self) -> dict[str, Array]:
        """For a delta to draw on: the tensors of the tables that nothing has written since their restore."""
        return {
            item.name: tensor.result()
            for at, table in snapshot({at: self.cells[at] for at in self._items}).items()
            if isinstance(table, RestoredTable) and table.has_result()
            for item, tensor in zip(self._items[at], table.tensors, strict=True)
        }

    def restored(self, tensors: Tensors) -> dict[Cell, Future[Any]]:
        """The new value of each table that `tensors` has."""
        tables = self._origin.parsed.tables if self._origin else {}
        return {
            self.cells[at]: RestoredTable(tables[at].empty, tensors[keys.name], tensors[values.name])
            for at, (keys, values) in self._items.items()
            if keys.name in tensors
        }
