"""The `export` decorator, which traces a method for each module on first use."""

import contextlib
import dataclasses
import inspect
import re
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar, copy_context
from typing import Any

from formats import dtypes
from savedmodel.core import tracer
from savedmodel.core.calling import Parameters
from savedmodel.core.function import CallOptions, Definition, ExportedMethod, Function
from savedmodel.core.module import note_traced
from savedmodel.core.tracer import TracingError, refusal
from savedmodel.core.variable import Variable
from savedmodel.errors import DeclarationError
from savedmodel.tracing import (
    composites,
    dims,
    embedding,
    indexing,
    products,
    reductions,
    shaping,
    ufuncs,
    variables,
)
from savedmodel.tracing.arguments import bind_arguments
from savedmodel.tracing.graph import TracedGraph
from savedmodel.tracing.tensor import Tensor, as_tensor
from savedmodel.values import nest
from savedmodel.values.specs import TensorSpec
from savedmodel.values.tree import Place, Tree, items_leading_to, places_in, put_back, walk

_FAMILIES = (composites, indexing, products, reductions, shaping, ufuncs)  # each registers its handlers
_running: ContextVar[tuple[Any, ...]] = ContextVar("savedmodel.tracing.export", default=())


def export(*specs: Any, names: Sequence[str] | str = ()) -> Callable[[Callable[..., Any]], Any]:
    """Make a module's method a `Function`. Give a TensorSpec, or a nest of them, for each argument.

    `names` are the names that it is exported under, by default the method's own.
    """
    for path, leaf in nest.flatten(specs).items():
        if type(leaf) is not TensorSpec:
            hint = " A method with no arguments takes `@savedmodel.export()`." if callable(leaf) else ""
            raise DeclarationError(f"export needs a TensorSpec at {path}, not {leaf!r}.{hint}")
        dtypes.stored_type_of(leaf.dtype)
    exported = (names,) if isinstance(names, str) else tuple(names)
    if not all(isinstance(name, str) and name for name in exported):
        raise DeclarationError(f"exported names must be strings that are not empty: {names!r}.")

    def decorate(method: Callable[..., Any]) -> ExportedMethod:
        parameters = _parameters(method, len(specs))

        def make(module: Any) -> Function:
            name = exported[0] if exported else method.__name__
            return _Method(name, descriptor, method.__get__(module), specs, parameters)

        descriptor = ExportedMethod(make, exported)
        descriptor.__doc__ = method.__doc__
        return descriptor

    return decorate


def _parameters(method: Callable[..., Any], count: int) -> Parameters:
    """Those that have specs. Any further ones keep their defaults."""
    declared = list(inspect.signature(method).parameters.values())[1:]
    traced, rest = declared[:count], declared[count:]
    if any(each.kind not in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD) for each in traced):
        raise DeclarationError(
            f"the exported method {method.__name__!r} must take plain positional arguments."
        )
    variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    if len(traced) < count or any(each.default is each.empty and each.kind not in variadic for each in rest):
        raise DeclarationError(
            f"export needs one spec for each argument of {method.__name__!r} after self, "
            f"({', '.join(each.name for each in declared)}), but has {count}."
        )
    defaults = {each.name: each.default for each in traced if each.default is not each.empty}
    return Parameters(tuple(each.name for each in traced), defaults)


class _Method(Function):
    """A function that has its Python at hand, and so can become a part of another's graph."""

    def __init__(
        self, name: str, method: ExportedMethod, bound: Any, specs: Sequence[Any], parameters: Parameters
    ) -> None:
        # In a copy of the context, so that not even Ctrl-C can leave this thread tracing.
        super().__init__(
            name, lambda: copy_context().run(_trace, bound, specs, parameters), python_function=bound
        )
        self._method, self._bound, self._specs, self._declared = method, bound, specs, parameters

    def _call_in_trace(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return _run(self._bound, bind_arguments(self.name, self._declared, self._specs, {}, args, kwargs))

    def __reduce__(self) -> tuple[Any, ...]:
        """Like a bound method, a copy belongs to a copy of its module."""
        return _method_of, (self._bound.__self__, self._method, self._options)


def _method_of(module: Any, method: ExportedMethod, options: CallOptions) -> Function:
    function: Function = method.__get__(module)
    return function if options == CallOptions() else function._having(options)


def _trace(bound: Any, specs: Sequence[Any], parameters: Parameters) -> Definition:
    graph = TracedGraph()
    tracer.TRACER.set(_Tracer())

    def argument(_: nest.IndexPath, spec: TensorSpec) -> Tensor:
        return Tensor(
            graph.argument(dtypes.stored_type_of(spec.dtype), spec.shape), dims.from_partial(spec.shape)
        )

    objects, found = before = walk(bound.__self__, Variable)
    places = places_in(bound.__self__, objects)
    with _keeping_variables(bound, before, places), graph.recording(), _unmasking_refusals():
        results = _run(bound, nest.map_with_paths(argument, specs))
    outputs = [each.output for each in nest.flatten(results).values()]
    function = graph.define(re.sub(r"[^A-Za-z0-9_]", "_", bound.__name__), outputs, graph.captures.values())
    names = {variable.cell: objects.names[node] for node, variable in found.items()}
    note_traced(bound.__self__, names.keys() & graph.variables.keys())
    definition = Definition.of_function_def(
        [function, *graph.functions.values()],
        function.signature.name,
        specs,
        nest.map_with_paths(lambda _, tensor: tensor.spec, results),
        {variable: names.get(cell) or variable.name for cell, variable in graph.variables.items()},
        parameters,
    )
    used = (node for node, variable in found.items() if variable.cell in graph.variables)
    return dataclasses.replace(definition, bound_items=items_leading_to(used, objects, places))


class _Tracer:
    read = staticmethod(variables.read)
    assign = staticmethod(variables.assign)
    call = staticmethod(embedding.call)


def _run(bound: Any, arguments: Sequence[Any]) -> Any:
    """The method's results, with a tensor of the current graph for each leaf."""
    if bound in _running.get():
        raise refusal(
            f"{bound.__name__!r} calls itself, so its trace would never end. Use savedmodel.while_loop."
        )
    token = _running.set((*_running.get(), bound))
    try:
        results = bound(*arguments)
    finally:
        _running.reset(token)

    def result(path: nest.IndexPath, leaf: Any) -> Tensor:
        try:
            return as_tensor(leaf).here()
        except TracingError as error:
            problem = f"the result {path} of {bound.__name__!r}: {error.message.splitlines()[0]}"
            raise refusal(problem, _first_line(bound)) from None

    return nest.map_with_paths(result, results)


def _first_line(bound: Any) -> tuple[str, int]:
    code = inspect.unwrap(bound).__code__
    return code.co_filename, code.co_firstlineno


@contextlib.contextmanager
def _keeping_variables(bound: Any, before: Tree, places: Sequence[Place]) -> Iterator[None]:
    """`self.weights["w"] = new` would drop the variable from the module, and no call would update it."""
    try:
        yield
    finally:
        kept = set(map(id, walk(bound.__self__, Variable).leaves.values()))
        lost = [before.graph.names[node] for node, each in before.leaves.items() if id(each) not in kept]
        if lost:
            put_back(places)
    if lost:
        problem = (
            f"{bound.__name__!r} replaces the variable {lost[0]!r} itself. Write variable.assign(value)."
        )
        raise refusal(problem, _first_line(bound))


@contextlib.contextmanager
def _unmasking_refusals() -> Iterator[None]:
    """NumPy's C code replaces some of our errors with its own, which say less."""
    tracer.LATEST.set(None)
    try:
        yield
    except (TypeError, ValueError, IndexError) as error:
        latest = tracer.LATEST.get()
        lines = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
        if isinstance(error, TracingError) or latest is None or latest[1] not in lines:
            raise
        raise refusal(*latest) from error
