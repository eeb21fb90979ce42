"""Branches, loops and constants. Outside a trace they are plain Python."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from formats import dtypes
from formats.dtypes import DTypeLike
from formats.protos.graph import NameAttrList
from formats.protos.tensors import encode_shape
from savedmodel.core.operand import is_weak
from savedmodel.core.tracer import is_tracing, refusal
from savedmodel.tracing import dims, graph
from savedmodel.tracing.graph import NodeOutput, TracedGraph
from savedmodel.tracing.tensor import BOOL, Tensor, as_tensor, output_of, promoted
from savedmodel.values import nest


def constant(value: Any, dtype: DTypeLike | None = None) -> Any:
    """`value` as a tensor of the method being traced, which other tensors can index. Elsewhere, an array."""
    wanted = None if dtype is None else dtypes.as_dtype(dtype)
    return as_tensor(value, wanted) if is_tracing() else np.asarray(dtypes.as_tensor(value), wanted)


def cond(predicate: Any, if_true: Callable[..., Any], if_false: Callable[..., Any], *operands: Any) -> Any:
    """`if_true(*operands) if predicate else if_false(*operands)`, decided on each call.

    Both must return the same structure and dtypes. Only the chosen branch's assignments happen.
    """
    if not is_tracing():
        return if_true(*operands) if predicate else if_false(*operands)
    test = _truth(as_tensor(predicate))
    branches = TracedGraph(graph.current()), TracedGraph(graph.current())
    (structure, first), (other, second) = (
        _record(branch, function, operands)
        for branch, function in zip(branches, (if_true, if_false), strict=True)
    )
    if _outline(structure) != _outline(other):
        raise refusal(f"the branches must return one structure, but return {structure} and {other}.")
    results = [
        _either(a, b, "one branch returns {} and the other {}") for a, b in zip(first, second, strict=True)
    ]
    functions, captured = _close(
        branches, [_cast(*each, results) for each in zip(branches, (first, second), strict=True)]
    )
    attributes = {
        "Tcond": BOOL,
        "Tin": [each.type for each in captured],
        "Tout": [each.dtype for each in results],
    }
    attributes |= {"then_branch": functions[0], "else_branch": functions[1]}
    return nest.pack(structure, _finish("If", branches, [test.output, *captured], attributes, results))


def while_loop(condition: Callable[..., Any], body: Callable[..., Any], state: Any) -> Any:
    """`while condition(*state): state = body(*state)`, and then the state.

    A state that is no tuple or list is the only argument. Its shapes may change, but not its dtypes.
    """
    spread = isinstance(state, tuple | list)

    def arguments(value: Any) -> Sequence[Any]:
        return value if spread else [value]

    def step(*values: Any) -> Any:
        result = body(*values)
        return [result] if spread and len(state) == 1 and not isinstance(result, tuple | list) else result

    if not is_tracing():
        current = state
        while condition(*arguments(current)):
            current = nest.pack(state, _leaves_like(state, step(*arguments(current))))
        return current

    def advance(entering: list[Tensor]) -> list[Tensor]:
        return list(map(_tensor, _leaves_like(state, step(*arguments(nest.pack(state, entering))))))

    initial = [_tensor(leaf) for leaf in nest.flatten(state).values()]
    inner, leaving, looped = _record_body(advance, initial)
    check, entering = _entered(looped)
    with check.recording():
        test = _truth(as_tensor(condition(*arguments(nest.pack(state, entering)))))
    outputs = [[check.local(test.output)], _cast(inner, leaving, looped)]
    functions, captured = _close((check, inner), outputs, loop=True)
    inputs = [*_cast(graph.current(), initial, looped), *captured]
    attributes = {"T": [each.type for each in inputs], "cond": functions[0], "body": functions[1]}
    return nest.pack(state, _finish("While", (check, inner), inputs, attributes, looped, captured))


def _record_body(
    advance: Callable[[list[Tensor]], list[Tensor]], initial: list[Tensor]
) -> tuple[TracedGraph, list[Tensor], list[Tensor]]:
    """A loop's body, its results, and a description of the state that holds in every round."""
    assumed = initial
    while True:  # until the body keeps what is assumed of the state; each round assumes less
        inner, entering = _entered(assumed)
        with inner.recording():
            leaving = advance(entering)
        found = [
            _either(*pair, "the loop's body turns {} into {}") for pair in zip(assumed, leaving, strict=True)
        ]
        if all(_settled(*each) for each in zip(initial, assumed, found, strict=True)):
            return inner, leaving, found
        assumed = found


def _tensor(value: Any) -> Tensor:
    """A Python number stays weakly typed, so that it can take the dtype of its counterpart."""
    return as_tensor(value).as_weak() if is_weak(value) else as_tensor(value)


def _truth(test: Tensor) -> Tensor:
    if test.known_dims and any(dims.differ(size, 1) for size in test.dims):
        raise refusal(
            f"a condition must be one value, not {test}. Use np.any or np.all, or np.where for each element."
        )
    result: Tensor = (test if test.known_dims == () else test.reshape(())).astype(BOOL)
    return result


def _record(
    branch: TracedGraph, function: Callable[..., Any], operands: Sequence[Any]
) -> tuple[Any, list[Tensor]]:
    with branch.recording():
        structure = function(*operands)
        return structure, [_tensor(leaf) for leaf in nest.flatten(structure).values()]


def _outline(structure: Any) -> list[nest.IndexPath]:
    return list(nest.flatten(structure))


def _leaves_like(state: Any, result: Any) -> list[Any]:
    if _outline(result) != _outline(state):
        raise refusal(
            f"the loop's body must return the structure of its state, {state}, but returns {result}."
        )
    return list(nest.flatten(result).values())


def _either(first: Tensor, second: Tensor, context: str) -> Tensor:
    """Describes a value that is one of the two. It is no node's result."""
    weak = [each for each in (first, second) if is_weak(each)]
    strong = {each.dtype for each in (first, second) if not is_weak(each)}
    dtype = promoted(first, second) if weak else first.dtype
    if strong - {dtype}:
        raise refusal(f"{context.format(first.spec, second.spec)}. Give them one dtype with astype.")
    described = output_of("", dtype, dims.either(first.known_dims, second.known_dims))
    return described.as_weak() if len(weak) == 2 else described


def _settled(initial: Tensor, assumed: Tensor, found: Tensor) -> bool:
    """Whether a round left a loop variable's description as it was."""
    if assumed.spec != found.spec or is_weak(assumed) != is_weak(found):
        return False
    # A size that is no longer the initial one is already assumed to be anything.
    sizes = zip(*(each.known_dims or () for each in (initial, assumed, found)), strict=False)
    return all(before == after or before != first for first, before, after in sizes)


def _entered(state: Sequence[Tensor]) -> tuple[TracedGraph, list[Tensor]]:
    inner = TracedGraph(graph.current())
    return inner, [
        Tensor(inner.argument(x.output.type, x.output.shape), x.known_dims, weak=is_weak(x)) for x in state
    ]


def _cast(inside: TracedGraph, values: Sequence[Tensor], wanted: Sequence[Tensor]) -> list[NodeOutput]:
    with inside.recording():
        return [inside.local(as_tensor(x, like.dtype).output) for x, like in zip(values, wanted, strict=True)]


def _close(
    parts: Sequence[TracedGraph], results: Sequence[list[NodeOutput]], *, loop: bool = False
) -> tuple[list[Any], list[NodeOutput]]:
    """Define functions that both take all that either captures. A loop's body hands those on."""
    outer = graph.current()
    captured: list[Any] = list(dict.fromkeys(key for part in parts for key in part.captures))
    names = []
    for part, outputs in zip(parts, results, strict=True):
        extra = [part.local(each) for each in captured]
        handed_on = extra if loop and part is parts[-1] else []
        function = part.define("loop" if loop else "branch", outputs + handed_on, extra)
        outer.functions |= part.functions | {function.signature.name: function}
        names.append(NameAttrList(name=function.signature.name))
    return names, captured


def _finish(
    op: str,
    parts: Sequence[TracedGraph],
    inputs: Sequence[NodeOutput],
    attributes: dict[str, Any],
    results: Sequence[Tensor],
    handed_on: Sequence[NodeOutput] = (),
) -> list[Tensor]:
    touches: dict[Hashable, bool] = {
        key: any(each.touched.get(key) for each in parts) for part in parts for key in part.touched
    }
    # Without these, TensorFlow assumes that a loop keeps its initial shapes.
    attributes["output_shapes"] = [
        encode_shape(each.shape) for each in [*(x.output for x in results), *handed_on]
    ]
    name = graph.current().add(op if touches else f"Stateless{op}", inputs, attributes, touches)
    outputs = [output_of(f"{name}:output:{at}", x.dtype, x.known_dims) for at, x in enumerate(results)]
    return [each.as_weak() if is_weak(like) else each for each, like in zip(outputs, results, strict=True)]
