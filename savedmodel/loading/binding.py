"""Makes a module of a parsed model and the futures of its tensors."""

from collections.abc import Collection, Mapping
from typing import Any

from formats import Checkpoint
from formats.dtypes import Array, DType, Shape
from formats.errors import MismatchError, TensorNotFoundError, bulleted, located
from restore import Registry, TensorFuture, VarHandle
from restore.interface import STORE, Cell, Future
from savedmodel.checkpoints.tables import RestoredTable
from savedmodel.core.calling import Parameters, Specialization
from savedmodel.core.function import Function
from savedmodel.core.module import Module
from savedmodel.core.variable import Variable
from savedmodel.graph.resources import Resource
from savedmodel.loading.origin import Origin, Reads
from savedmodel.loading.parsed import ParsedFunction, ParsedModel, ParsedVariable
from savedmodel.values.specs import TensorSpec, shape_fits
from savedmodel.values.tree import Tree


def bind(
    parsed: ParsedModel,
    tensors: Mapping[str, TensorFuture],
    *,
    registry: Registry | None = None,
    started: Collection[str] | None = None,
    reads: Reads | None = None,
    checkpoint: Checkpoint | None = None,
) -> Module:
    """`tensors` has a future for each name in `parsed.request`, in its dtype or a narrower one.

    A function's writes replace the module's own references, and never touch those arrays. The module's
    `restoring` covers `started`, by default all, and its `close` cancels `reads` and closes `checkpoint`.
    This runs the init op, which waits only if it reads a variable.
    """
    with located(parsed.path):
        _check_tensors(parsed, tensors)
        variables = {at: _variable(parsed, at, tensors, registry) for at in parsed.variables}
        tables = {at: Cell(str(at), _table(parsed, at, tensors)) for at in parsed.tables}
        origin = Origin(
            parsed, variables, tables, list(parsed.request) if started is None else started, reads, checkpoint
        )
        names = {variable: parsed.variables[at].name for at, variable in variables.items()}
        futures = {variable: tensors[name] for variable, name in names.items() if name in parsed.request}
        origin.own_futures.update(
            (variable, future)
            for variable, future in futures.items()
            if variable._claim and not _was_adopted(variable, future)
        )
        STORE.assign({variable.cell: future for variable, future in futures.items()}, only_if_unset=True)
        _initialize(origin)
    return _module(origin)


def bind_arrays(parsed: ParsedModel, arrays: Mapping[str, Array]) -> Module:
    """The caller gives the arrays up: they become read-only."""
    return bind(parsed, {name: TensorFuture.ready(name, array) for name, array in arrays.items()})


def _was_adopted(variable: Variable, future: TensorFuture) -> bool:
    """Whether the registry had this future already, from a restore that is not this module's to cancel."""
    return STORE.snapshot([variable.cell])[0] is future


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
        handle,
        registry if is_shared(resource, declared) else None,
        TensorSpec(declared.shape, declared.dtype),
        None if declared.node is None else (parsed.objects, declared.node),
        row.key if row else None,
        container=declared.container,
        shared_name=declared.shared_name,
        trainable=declared.trainable,
    )


def _table(parsed: ParsedModel, resource: Resource, tensors: Mapping[str, TensorFuture]) -> Future[Any]:
    empty, stored = parsed.tables[resource]
    return (
        Future.of(empty) if stored is None else RestoredTable(empty, tensors[stored[0]], tensors[stored[1]])
    )


def _initialize(origin: Origin) -> None:
    """Parts that need ops we lack are left out. The functions that depend on them say so."""
    if (program := origin.parsed.init) is not None:
        Function("the init op", origin.define(ParsedFunction((Specialization(program),), Parameters())))()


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
