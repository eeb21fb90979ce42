"""A version's signatures, called as TensorFlow Serving calls them. This runs in a worker."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple, TypeAlias

from formats.dtypes import Array
from formats.errors import CheckpointError
from savedmodel.core.function import Function
from savedmodel.core.signatures import DEFAULT_SIGNATURE
from savedmodel.errors import InputError
from savedmodel.graph.body import IFS, WHILES, Body, Library
from savedmodel.protocol.status import UnknownSignatureError
from savedmodel.service.inference import shapes
from savedmodel.values.specs import TensorSpec

Outputs: TypeAlias = Mapping[str, Array]

_METHOD_PREFIX = "tensorflow/serving/"
_METHODS = ("predict", "classify", "regress")


class Signature:
    def __init__(self, name: str, function: Function) -> None:
        """This compiles the function, so that no request has to."""
        self.name, self.function, self.method_name = name, function, function.method_name
        self.missing_ops = function.missing_ops
        self.inputs: dict[str, TensorSpec] = {}
        self.outputs: dict[str, TensorSpec] = {}
        for trace in function.traces[:1]:
            self.inputs = dict(zip(function.parameters.names, trace.args, strict=False)) | dict(trace.kwargs)
            self.outputs = dict(trace.results or {})
        programs = [trace.program for trace in function.traces]
        self.writes = {resource for each in programs for resource in each.effects.writes}
        ops = {op for each in programs for op in _ops_in(each.body, each.library, set())}
        self.has_loops = not ops.isdisjoint(WHILES)
        self.has_predicates = self.has_loops or not ops.isdisjoint(IFS)


def _ops_in(body: Body, library: Library, seen: set[str]) -> Iterator[str]:
    """With those of the functions that it calls, unless they have been `seen`."""
    for node in body.order:
        yield node.op
        for name in library.callees(node):
            if name not in seen:
                seen.add(name)
                yield from _ops_in(library.body(name), library, seen)


class Invocation(NamedTuple):
    signature: Signature
    inputs: Mapping[str, Array]

    def run(self, deadline: float | None, *, discard_writes: bool = False) -> Outputs:
        signature = self.signature
        inputs = shapes.conform(self.inputs, signature.inputs, has_predicates=signature.has_predicates)
        as_sent: Outputs = {}
        if inputs is not self.inputs and not signature.has_loops:
            # A client that skips or adds an axis expects the outputs to follow, and this run shows how. Its
            # values may be wrong, and a loop in it might never end.
            with contextlib.suppress(CheckpointError):
                as_sent = self._call(self.inputs, deadline, discard_writes=True)
        return shapes.shaped_like(self._call(inputs, deadline, discard_writes=discard_writes), as_sent)

    def _call(self, inputs: Mapping[str, Array], deadline: float | None, *, discard_writes: bool) -> Outputs:
        function = self.signature.function.with_options(
            deadline=deadline, discard_writes=discard_writes, check_shapes=False
        )
        outputs: Outputs = function(**inputs) or {}
        if composite := [key for key, value in outputs.items() if isinstance(value, tuple)]:
            raise InputError(f"output {composite[0]!r} is sparse or ragged, which an answer cannot carry.")
        return outputs


class Signatures:
    def __init__(self, functions: Mapping[str, Function], *, check_method_names: bool = False) -> None:
        self._signatures = {name: Signature(name, each) for name, each in functions.items()}
        self._check_method_names = check_method_names
        self.missing_ops = {name: each.missing_ops for name, each in self._signatures.items()}

    def find(self, name: str, method: str = "predict") -> Signature:
        """An empty name is the default signature. `method` is predict, classify or regress."""
        name = name or DEFAULT_SIGNATURE
        if name not in self._signatures:
            known = ", ".join(map(repr, self._signatures)) or "none"
            raise UnknownSignatureError(f"the model has no signature {name[:200]!r}. It has: {known}.")
        found = self._signatures[name]
        if self._check_method_names:
            allowed = [_METHOD_PREFIX + each for each in _METHODS if method in (each, "predict")]
            if found.method_name not in allowed:
                raise InputError(
                    f"signature {name!r} has the method name {found.method_name!r}, "
                    f"but {method} needs {' or '.join(allowed)}."
                )
        return found
