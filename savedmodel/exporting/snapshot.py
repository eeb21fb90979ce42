"""A module's state at one instant, with the graph that it belongs to."""

import math
from collections.abc import Iterator

from formats.dtypes import Array
from formats.errors import LimitError, size_text
from formats.limits import MAX_GRAPH_BYTES
from formats.protos.schema import Message
from restore import TensorFuture
from restore.errors import no_value
from restore.interface import Cell
from savedmodel.checkpoints.tables import StoredTables
from savedmodel.core.module import Module, signatures_of, tree_of
from savedmodel.core.state import snapshot
from savedmodel.core.variable import Variable
from savedmodel.errors import DeclarationError
from savedmodel.exporting.declared import build_model
from savedmodel.graph.resources import Resource
from savedmodel.graph.state.tables import Table
from savedmodel.loading.messages import BINARY_GRAPH
from savedmodel.loading.origin import origin_of
from savedmodel.loading.parse import parse
from savedmodel.loading.parsed import ParsedModel
from savedmodel.values.caching import cached


class ModuleSnapshot:
    """Taking one waits for nothing. A declared module is traced when its graph is first asked for."""

    def __init__(self, module: Module) -> None:
        self.origin = origin_of(module)
        self.tree = tree_of(module)
        if self.origin is None:
            leaves = self.tree.leaves.items()
            variables = {self.tree.graph.names[at]: each for at, each in leaves if isinstance(each, Variable)}
        else:
            declared = self.origin.parsed.variables
            variables = {declared[at].name: each for at, each in self.origin.variables.items()}
        cells: dict[str | Resource | Cell, Cell] = {name: each.cell for name, each in variables.items()}
        cells.update((self.origin.tables if self.origin else {}).items())
        self.nested_tables = StoredTables({} if self.origin else module)
        cells.update(self.nested_tables.cells.items())
        self._futures = snapshot(cells)

    @cached
    def parsed(self) -> ParsedModel:
        if self.origin is not None:
            return self.origin.parsed
        return parse({BINARY_GRAPH: serialize(build_model(self.tree, signatures_of(self.tree)))})

    def has_value(self, variable: Resource) -> bool:
        return self.parsed.variables[variable].name in self._futures

    def future(self, variable: Resource) -> TensorFuture:
        name = self.parsed.variables[variable].name
        if name not in self._futures:
            raise no_value(name)
        future: TensorFuture = self._futures[name]
        return future

    def value(self, variable: Resource) -> Array:
        """In the dtype that the graph declares."""
        return self.future(variable).result().astype(self.parsed.variables[variable].dtype, copy=False)

    def nbytes(self, variable: Resource) -> int:
        return math.prod(self.future(variable).shape) * self.parsed.variables[variable].dtype.itemsize

    def table(self, resource: Resource) -> Table:
        table: Table = self._futures[resource].result()
        return table

    def nested_table_tensors(self) -> Iterator[tuple[str, Array]]:
        """Those of the loaded models that a declared module holds."""
        return self.nested_tables.tensors(self._futures)


def take_snapshot(module: Module) -> ModuleSnapshot:
    if not isinstance(module, Module):
        raise DeclarationError(
            f"expected a savedmodel.Module, got {type(module).__name__}. For arrays, use formats.write."
        )
    return ModuleSnapshot(module)


def serialize(message: Message) -> bytes:
    from google.protobuf.message import EncodeError

    try:
        data: bytes = message.SerializeToString(deterministic=True)
    except EncodeError:
        data = b""
    if not 0 < len(data) < MAX_GRAPH_BYTES:
        raise LimitError(
            f"the graph's constants pass the {size_text(MAX_GRAPH_BYTES)} that one protocol buffer holds. "
            "Keep large arrays in variables, which have no such limit."
        )
    return data
