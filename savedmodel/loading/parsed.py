"""What parsing a SavedModel yields. It holds no weights, never changes, and may be bound many times."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from formats.dtypes import DType
from formats.errors import CheckpointError
from formats.protos.schema import Message
from savedmodel.core.calling import Parameters, Specialization
from savedmodel.graph.body import Graph, Library
from savedmodel.graph.program import Program
from savedmodel.graph.resources import Resource
from savedmodel.graph.state.tables import Table
from savedmodel.loading.model_files import ModelFiles
from savedmodel.loading.restore_graph import Restores, StoredTensor
from savedmodel.values.object_graph import ObjectGraph
from savedmodel.values.specs import PartialShape


class ParsedVariable(NamedTuple):
    name: str
    """Its key in `Module.variables`, and in the request if the checkpoint has it."""

    node: int | None
    """Its place among the objects; None for one that only the graph uses, such as an asset's path."""

    container: str
    shared_name: str
    dtype: DType
    shape: PartialShape
    trainable: bool


class ParsedTable(NamedTuple):
    empty: Table
    stored: tuple[str, str] | None
    """The request's names for its keys and values."""


class ParsedFunction(NamedTuple):
    traces: tuple[Specialization, ...]
    parameters: Parameters
    method_name: str = ""
    problem: CheckpointError | None = None
    """Why it could not be parsed. Only a call to it fails."""


@dataclass(frozen=True, eq=False)
class ParsedModel:
    path: str
    files: ModelFiles
    """The graph, the assets and whatever else is not the checkpoint, by relative path."""

    tags: frozenset[str]
    message: Message
    """It lacks the content of large constants. `library.constants` can put that back in a copy."""

    meta_graph: Message
    graph: Graph
    library: Library
    restores: Restores
    objects: ObjectGraph
    variables: Mapping[Resource, ParsedVariable]
    tables: Mapping[Resource, ParsedTable]
    functions: Mapping[int, ParsedFunction]
    signatures: Mapping[str, ParsedFunction]
    initializers: Mapping[str, Program]
    """The parts of the init op, by the node that each runs."""

    init: Program | None
    """Those parts that we can run."""

    assets: Mapping[bytes, bytes]
    """Contents, by the path that the graph is given."""

    request: Mapping[str, StoredTensor]
    """Everything to restore, by name: first what is `used`, in order of use."""

    used: frozenset[str]
    """The names that a signature, an exported function or the init op reads."""

    written: frozenset[str]
    """The names of the variables that one of those writes."""
