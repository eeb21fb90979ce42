"""How a call's nested arguments become a program's flat inputs, and its outputs nested results."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from formats.dtypes import Array
from formats.errors import bulleted
from savedmodel.errors import InputError
from savedmodel.graph.executor import Executable
from savedmodel.graph.program import Program
from savedmodel.values import nest
from savedmodel.values.caching import cached
from savedmodel.values.nest import IndexPath
from savedmodel.values.specs import SparseSpec, TensorSpec

_ABSENT = object()


class Parameters(NamedTuple):
    """The names that positional arguments may be passed under, and the defaults of any argument."""

    names: tuple[str, ...] = ()
    defaults: Mapping[str, Any] = MappingProxyType({})


def keyword_parameters(keys: Collection[str], defaults: Mapping[str, Any] | None = None) -> Parameters:
    """A signature takes keywords. Only a lone input may go without its name."""
    return Parameters(tuple(keys) if len(keys) == 1 else (), defaults or {})


@dataclass(frozen=True, eq=False)
class Specialization:
    """One graph of a function, and the nested specs that it was made for.

    The program takes the specs in `args` and then `kwargs`, and gives those in `results`, each dict in the
    order that it lists its keys. Any other leaf is a Python value that the trace is specialized on.
    """

    program: Program
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    results: Any = None
    lacks: tuple[str, ...] = ()
    """What stops it from running, apart from its program's own ops."""

    labels: Mapping[IndexPath, TensorSpec] = field(default_factory=dict)
    """What the file says of an input, where that is not what its graph takes."""

    @cached
    def inputs(self) -> Mapping[IndexPath, TensorSpec]:
        return MappingProxyType(specs_in(self.args) | specs_in(self.kwargs) | dict(self.labels))

    @cached
    def outputs(self) -> Mapping[IndexPath, TensorSpec]:
        return MappingProxyType(specs_in(self.results))

    @cached
    def missing_ops(self) -> tuple[str, ...]:
        compiled = self.program.compiled
        return tuple(sorted({*self.lacks, *(() if isinstance(compiled, Executable) else compiled)}))


def specs_in(structure: Any) -> dict[IndexPath, TensorSpec]:
    return {path: leaf for path, leaf in nest.flatten(structure).items() if isinstance(leaf, TensorSpec)}


class Misfit(Exception):
    """Why arguments do not fit a trace. Whoever catches it names the function."""


def choose_trace(
    name: str,
    traces: Sequence[Specialization],
    parameters: Parameters,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    *,
    check_shapes: bool = True,
) -> tuple[Specialization, list[Array]]:
    """The trace that the arguments fit, and its inputs. One that needs no array converted is preferred."""
    problems: list[str] = []
    for exact in (True, False) if len(traces) > 1 else (False,):
        problems = []
        for trace in traces:
            inputs: list[Array] = []
            try:
                for label, spec, value in _bind(trace, parameters, args, kwargs):
                    wanted = spec if check_shapes else nest.map_with_paths(_of_any_shape, spec)
                    _collect(wanted, value, (label,), inputs, exact)
            except Misfit as misfit:
                problems.append(str(misfit))
            else:
                return trace, inputs
    if len(traces) == 1:
        raise InputError(f"function {name!r}: {problems[0]}.")
    raise InputError(
        f"function {name!r} has {len(traces)} traces, and the call fits none:{bulleted(problems)}"
    )


def _of_any_shape(_: IndexPath, spec: Any) -> Any:
    return TensorSpec(None, spec.dtype) if type(spec) is TensorSpec else spec


def _bind(
    trace: Specialization, parameters: Parameters, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[tuple[str | int, Any, Any]]:
    if not args and not trace.args and kwargs.keys() == trace.kwargs.keys():  # a signature's usual call
        return [(key, spec, kwargs[key]) for key, spec in trace.kwargs.items()]
    return pair_arguments(trace.args, trace.kwargs, parameters, args, kwargs)


def pair_arguments(
    positional: Sequence[Any],
    keywords: Mapping[str, Any],
    parameters: Parameters,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> list[tuple[str | int, Any, Any]]:
    """The label, spec and value of each argument, whether the specs or the call name it or not."""
    names, defaults = parameters
    most = max(len(names), len(positional))
    if len(args) > most:
        hint = f"; pass {', '.join(keywords)} by keyword" if keywords else ""
        raise Misfit(f"it takes {most} positional arguments, but got {len(args)}{hint}")
    given: dict[Any, Any] = dict(kwargs)
    for position, value in enumerate(args):
        key = names[position] if position < len(names) else position
        if key in given:
            raise Misfit(f"the argument {key!r} is given twice")
        given[key] = value
    bound, missing = [], []
    labelled: list[tuple[str | int, Any]] = [*enumerate(positional), *keywords.items()]
    for label, spec in labelled:
        key = names[label] if isinstance(label, int) and label < len(names) else label
        value = given.pop(key) if key in given else defaults.get(key, _ABSENT)  # type: ignore[arg-type]
        if value is _ABSENT:
            missing.append(key)
        bound.append((label, spec, value))
    unexpected = [key for key in given if key not in defaults or not _equal(given[key], defaults[key])]
    if missing or unexpected:
        raise Misfit(f"the arguments are wrong: {_differences(missing, unexpected)}")
    return bound


def _collect(spec: Any, value: Any, path: IndexPath, inputs: list[Array], exact: bool) -> None:
    if type(spec) is TensorSpec:
        if exact and getattr(value, "dtype", spec.dtype) != spec.dtype:
            raise Misfit
        try:
            inputs.append(spec.convert(value))
        except ValueError as error:
            raise Misfit(f"input {path}: {error}") from None
    elif isinstance(spec, SparseSpec):
        _collect(spec.parts, value, path, inputs, exact)
    elif isinstance(spec, dict):
        if not isinstance(value, Mapping):
            raise Misfit(f"input {path}: expected a dict with the keys {list(spec)}, got {_kind(value)}")
        if value.keys() != spec.keys():
            missing = [(*path, key) for key in spec if key not in value]
            raise Misfit(
                f"input {path}: {_differences(missing, [(*path, key) for key in value if key not in spec])}"
            )
        for key, item in spec.items():
            _collect(item, value[key], (*path, key), inputs, exact)
    elif isinstance(spec, list | tuple):
        if not isinstance(value, list | tuple) or len(value) != len(spec):
            raise Misfit(f"input {path}: expected a list or tuple of {len(spec)}, got {_kind(value)}")
        for position, item in enumerate(spec):
            _collect(item, value[position], (*path, position), inputs, exact)
    elif not _equal(spec, value):
        raise Misfit(f"input {path}: it was traced for the value {spec!r}")


def _equal(first: Any, second: Any) -> bool:
    if isinstance(first, np.ndarray) or isinstance(second, np.ndarray):
        return np.array_equal(first, second)
    return bool(first == second)


def _kind(value: Any) -> str:
    return type(value).__name__ + (f" of {len(value)}" if isinstance(value, list | tuple) else "")


def _differences(missing: Sequence[Any], unexpected: Sequence[Any]) -> str:
    groups = {"missing": missing, "unexpected": unexpected}
    return "; ".join(f"{word} {', '.join(map(repr, keys))}" for word, keys in groups.items() if keys)


def pack_results(spec: Any, outputs: Iterator[Any]) -> Any:
    """The results, as arrays that the caller may change: a constant or a variable's value is copied."""
    if type(spec) is TensorSpec:
        value = next(outputs)
        if type(value) is np.ndarray and value.flags.writeable:
            return value
        if isinstance(value, np.ndarray | np.generic):
            return np.array(value)
        boxed = np.empty((), object)
        boxed[()] = value
        return boxed
    if isinstance(spec, dict):
        return {key: pack_results(item, outputs) for key, item in spec.items()}
    if isinstance(spec, SparseSpec):
        return pack_results(spec.parts, outputs)
    if isinstance(spec, list | tuple):
        items = [pack_results(item, outputs) for item in spec]
        return type(spec)(*items) if nest.is_named_tuple(spec) else type(spec)(items)
    return spec
