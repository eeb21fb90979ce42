"""Makes a module of a parsed model and the futures of its tensors."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from formats import Checkpoint
from formats.dtypes import Array, DType, Shape
from formats.errors import MismatchError, TensorNotFoundError, bulleted, located
from restore import Registry, TensorFuture, Tensors, VarHandle
from restore.cells import Cell
from restore.pool import LOCK
from savedmodel.core.calling import Parameters, Trace
from savedmodel.core.function import Definition, Function
from savedmodel.core.module import Members, Module
from savedmodel.core.state import Tables
from savedmodel.core.variable import Variable
from savedmodel.graph.executor import Pending
from savedmodel.graph.resources import Resource
from savedmodel.graph.tables import Ready, RestoringTable
from savedmodel.loading.parsed import ParsedFunction, ParsedModel, ParsedVariable
from savedmodel.values.specs import TensorSpec, shape_fits
from savedmodel.values.tree import Tree


@dataclass
class Origin:
    """What a loaded module keeps. Nothing in it refers back, so dropping the module frees its weights."""

    parsed: ParsedModel
    variables: Mapping[Resource, Variable]
    tables: Tables
    started: Collection[str]
    cancel: Callable[[], None] | None
    checkpoint: Checkpoint | None
    """Open, for the tensors that belong to no variable, which a save copies."""

    signatures: dict[str, Function] = field(default_factory=dict)
    members: dict[str, Members[Any]] = field(default_factory=dict)

    def restoring(self) -> Tensors:
        futures: dict[str, TensorFuture | None] = {}
        with LOCK:
            for resource, variable in self.variables.items():
                futures[self.parsed.variables[resource].name] = variable.cell.future
            for resource, table in self.tables.current.items():
                if isinstance(table, RestoringTable):
                    futures.update(zip(self.parsed.tables[resource].stored or (), table.futures, strict=True))
        return Tensors({name: future for name in self.started if (future := futures.get(name))}, self.cancel)

    def close(self) -> None:
        if self.cancel:
            self.cancel()
        if self.checkpoint:
            self.checkpoint.close()
        self.checkpoint = None

    def define(self, function: ParsedFunction) -> Definition:
        traces, parameters, _, problem = function
        return Definition(traces, parameters, self.variables, self.tables, self.parsed.assets, problem)


def bind(
    parsed: ParsedModel,
    tensors: Mapping[str, TensorFuture],
    *,
    registry: Registry | None = None,
    started: Collection[str] | None = None,
    cancel: Callable[[], None] | None = None,
    checkpoint: Checkpoint | None = None,
) -> Module:
    """`tensors` has a future for each name in `parsed.request`, in its dtype or a narrower one.

    A function's writes replace the module's own references, and never touch those arrays. The module's
    `restoring` covers `started`, by default all, and its `close` calls `cancel` and closes `checkpoint`.
    This runs the init op, which waits only if it reads a variable.
    """
    with located(parsed.path):
        _check_tensors(parsed, tensors)
        variables = {at: _variable(parsed, at, tensors, registry) for at in parsed.variables}
        tables = Tables({at: _table(parsed, at, tensors) for at in parsed.tables})
        started = list(parsed.request) if started is None else started
        origin = Origin(parsed, variables, tables, started, cancel, checkpoint)
        with LOCK:
            for resource, variable in variables.items():
                name = parsed.variables[resource].name
                if name in parsed.request and not variable.cell.has_value:
                    variable.cell.replace(tensors[name])
        _initialize(origin)
    return _module(origin)


def bind_arrays(parsed: ParsedModel, arrays: Mapping[str, Array]) -> Module:
    """The caller gives the arrays up: they become read-only."""
    return bind(parsed, {name: TensorFuture.ready(name, array) for name, array in arrays.items()})


def _check_tensors(parsed: ParsedModel, tensors: Mapping[str, TensorFuture]) -> None:
    if absent := [repr(name) for name in parsed.request if name not in tensors]:
        raise TensorNotFoundError(f"the model needs tensors that it was not given:{bulleted(absent)}")
    misfits = [
        f"{name!r} is {TensorSpec(row.shape, row.dtype)}, but was given the shape {tensors[name].shape}"
        for name, row in parsed.request.items()
        if not shape_fits(tensors[name].shape, row.shape)
    ]
    if misfits:
        raise MismatchError(f"the tensors do not fit the model:{bulleted(misfits)}")


def is_shared(resource: Resource, declared: ParsedVariable) -> bool:
    """Whether a registry would hold it. One that only the graph uses stays private."""
    return resource.kind != "anonymous" and declared.node is not None


def handle_for(resource: Resource, declared: ParsedVariable, dtype: DType, shape: Shape) -> VarHandle:
    if resource.kind == "anonymous":
        return VarHandle.anonymous(dtype, shape)
    return VarHandle(declared.container, declared.shared_name, dtype, shape)


def _variable(
    parsed: ParsedModel, resource: Resource, tensors: Mapping[str, TensorFuture], registry: Registry | None
) -> Variable:
    declared = parsed.variables[resource]
    row = parsed.request.get(declared.name)
    if row is None:
        handle = handle_for(
            resource, declared, declared.dtype, tuple(size or 0 for size in declared.shape or ())
        )
    else:
        handle = handle_for(resource, declared, tensors[declared.name].dtype, tensors[declared.name].shape)
    return Variable._loaded(
        registry.cell(handle) if registry is not None and is_shared(resource, declared) else Cell(handle),
        TensorSpec(declared.shape, declared.dtype),
        None if declared.node is None else (parsed.objects, declared.node),
        row.key if row else None,
        container=declared.container,
        shared_name=declared.shared_name,
        trainable=declared.trainable,
    )


def _table(parsed: ParsedModel, resource: Resource, tensors: Mapping[str, TensorFuture]) -> Pending:
    empty, stored = parsed.tables[resource]
    return Ready(empty) if stored is None else RestoringTable(empty, tensors[stored[0]], tensors[stored[1]])


def _initialize(origin: Origin) -> None:
    """Parts that need ops we lack are left out. The functions that depend on them say so."""
    if (program := origin.parsed.init) is not None:
        Function("the init op", origin.define(ParsedFunction((Trace(program),), Parameters())))()


def _module(origin: Origin) -> Module:
    parsed = origin.parsed
    leaves: dict[int | None, Any] = {parsed.variables[at].node: each for at, each in origin.variables.items()}
    for node, function in parsed.functions.items():
        leaves[node] = Function(parsed.objects.names[node], origin.define(function))
        leaves[node]._place = parsed.objects, node
    for key, signature in parsed.signatures.items():
        origin.signatures[key] = Function(key, origin.define(signature), method_name=signature.method_name)
    tree = Tree(parsed.objects, {node: leaves[node] for node in parsed.objects.paths if node in leaves})
    module = Module()
    vars(module).update(_loaded_tree=tree, _origin=origin, tags=parsed.tags)
    return module
