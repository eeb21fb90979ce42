"""A version's signatures, called as TensorFlow Serving calls them. This runs off the event loop."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

from formats.dtypes import Array, Shape
from savedmodel.core.function import Function
from savedmodel.core.signatures import DEFAULT_SIGNATURE
from savedmodel.errors import InputError
from savedmodel.values.specs import PartialShape, TensorSpec, shape_fits


class Signature(NamedTuple):
    name: str
    inputs: Mapping[str, TensorSpec]
    function: Function

    def call(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        for key, array in inputs.items():
            if not _is_acceptable(array.shape, self.inputs[key].shape):
                raise InputError(f"input {key!r} must be {self.inputs[key]}, but has shape {array.shape}.")
        outputs: dict[str, Any] = self.function(**inputs) or {}
        if composite := [key for key, value in outputs.items() if isinstance(value, tuple)]:
            raise InputError(f"output {composite[0]!r} is sparse or ragged, which the REST API cannot carry.")
        return outputs


Caller: TypeAlias = Callable[[Mapping[str, Any]], Signature]
"""Gives the signature that a request's body names."""


class Signatures:
    def __init__(self, functions: Mapping[str, Function]) -> None:
        """This compiles them all, so that no request has to."""
        self._signatures = {name: Signature(name, _inputs(each), each) for name, each in functions.items()}
        self.unrunnable = {name: lacks for name, each in functions.items() if (lacks := each.missing_ops)}
        self.runnable = functions.keys() - self.unrunnable.keys()

    def caller(self, deadline: float, *, discard_writes: bool = False) -> Caller:
        def choose(body: Mapping[str, Any]) -> Signature:
            name = body.get("signature_name", "")
            if not isinstance(name, str):
                raise InputError("'signature_name' must be a string.")
            name = name or DEFAULT_SIGNATURE
            if name not in self._signatures:
                known = ", ".join(map(repr, self._signatures)) or "none"
                raise InputError(f"the model has no signature {name[:200]!r}. It has: {known}.")
            found = self._signatures[name]
            function = found.function.with_options(
                deadline=deadline, discard_writes=discard_writes, check_shapes=False
            )
            return found._replace(function=function)

        return choose


def _inputs(function: Function) -> dict[str, TensorSpec]:
    if not function.traces:
        return {}
    trace = function.traces[0]
    return dict(zip(function.parameters.names, trace.args, strict=False)) | dict(trace.kwargs)


def _is_acceptable(shape: Shape, declared: PartialShape) -> bool:
    """TensorFlow Serving checks no shapes, so its clients send any batch, and skip or add axes of size 1."""
    if declared is None or shape_fits(shape[1:], declared[1:]):
        return True
    return shape_fits(
        [size for size in shape[1:] if size != 1], tuple(size for size in declared[1:] if size != 1)
    )
