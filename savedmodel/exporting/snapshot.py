"""A module's state at one instant, with the graph that it belongs to."""

import math
from functools import cached_property

from formats.dtypes import Array
from formats.errors import LimitError, size_text
from formats.limits import MAX_GRAPH_BYTES
from formats.protos.schema import Message
from restore import TensorFuture, VariableNotFoundError
from savedmodel.core.module import Module, signatures_of, tree_of
from savedmodel.core.state import take_state
from savedmodel.core.variable import Variable
from savedmodel.errors import DeclarationError
from savedmodel.exporting.declared import build_model
from savedmodel.graph.resources import Resource
from savedmodel.graph.tables import Table
from savedmodel.loading.messages import BINARY_GRAPH
from savedmodel.loading.parse import parse
from savedmodel.loading.parsed import ParsedModel


class Snapshot:
    """Taking one waits for nothing. A declared module is traced when its graph is first asked for."""

    def __init__(self, module: Module) -> None:
        self.origin = module._origin
        self.tree = tree_of(module)
        if self.origin is None:
            leaves = self.tree.leaves.items()
            variables = {self.tree.graph.names[at]: each for at, each in leaves if isinstance(each, Variable)}
        else:
            declared = self.origin.parsed.variables
            variables = {declared[at].name: each for at, each in self.origin.variables.items()}
        valued = {name: each.cell for name, each in variables.items() if each.cell.future or each.cell.swap}
        futures, self._tables = take_state(list(valued.values()), self.origin.tables if self.origin else None)
        self._futures = dict(zip(valued, futures, strict=True))

    @cached_property
    def parsed(self) -> ParsedModel:
        if self.origin is not None:
            return self.origin.parsed
        return parse({BINARY_GRAPH: serialize(build_model(self.tree, signatures_of(self.tree)))})

    def has_value(self, variable: Resource) -> bool:
        return self.parsed.variables[variable].name in self._futures

    def future(self, variable: Resource) -> TensorFuture:
        name = self.parsed.variables[variable].name
        if name not in self._futures:
            raise VariableNotFoundError(f"variable {name!r} has no value. Restore or assign it.")
        return self._futures[name]

    def value(self, variable: Resource) -> Array:
        """In the dtype that the graph declares."""
        return self.future(variable).result().astype(self.parsed.variables[variable].dtype, copy=False)

    def nbytes(self, variable: Resource) -> int:
        return math.prod(self.future(variable).shape) * self.parsed.variables[variable].dtype.itemsize

    def table(self, resource: Resource) -> Table:
        table: Table = self._tables[resource].result()
        return table


def take_snapshot(module: Module) -> Snapshot:
    if not isinstance(module, Module):
        raise DeclarationError(
            f"expected a savedmodel.Module, got {type(module).__name__}. For arrays, use formats.write."
        )
    return Snapshot(module)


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
