"""From the bytes of a gRPC request to calls of signatures, and from their outputs to the answer's bytes.

This runs in a worker, and needs only protobuf.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from google.protobuf.message import DecodeError

from formats import dtypes
from formats.dtypes import OBJECT, Array
from formats.errors import CheckpointError, UnsupportedError
from formats.protos.schema import Message
from formats.protos.tensors import VALUE_LISTS, TensorProto, decode_tensor, encode_shape, encode_tensor
from savedmodel.errors import InputError
from savedmodel.protocol import messages
from savedmodel.protocol.status import UnknownSignatureError
from savedmodel.service.inference import classify
from savedmodel.service.inference.codec import Decoded
from savedmodel.service.inference.signatures import Invocation, Outputs, Signature, Signatures
from savedmodel.values.specs import TensorSpec

_REQUESTS = {
    "predict": messages.PredictRequest,
    "classify": messages.ExamplesRequest,
    "regress": messages.ExamplesRequest,
    "multi_inference": messages.MultiInferenceRequest,
}
_SLICE_VALUES = 1 << 16
_TASK_METHODS = {f"tensorflow/serving/{method}": method for method in ("classify", "regress")}


@dataclass(frozen=True)
class GrpcCodec:
    method: str
    model: str
    version: int
    tensor_content: bool = False

    def __call__(self, body: bytes, signatures: Signatures) -> Decoded:
        try:
            request = _REQUESTS[self.method].FromString(body)
        except DecodeError:
            raise InputError("the request is not a valid message for this method.") from None
        if self.method == "predict":
            return self._predict(request, signatures)
        if self.method == "multi_inference":
            return self._multi_inference(request, signatures)
        return self._classify_or_regress(request, signatures)

    def _spec(self, signature: Signature) -> dict[str, object]:
        return {"name": self.model, "version": {"value": self.version}, "signature_name": signature.name}

    def _predict(self, request: Message, signatures: Signatures) -> Decoded:
        signature = signatures.find(request.model_spec.signature_name, "predict")
        inputs = {key: _decode_input(signature, key, tensor) for key, tensor in request.inputs.items()}
        wanted = _check_filter(signature, list(request.output_filter))
        encode_output = encode_tensor if self.tensor_content else _encode_as_list

        def encode(results: Sequence[Outputs]) -> Iterable[bytes]:
            # Messages that are joined parse as one, so only one output at a time is held twice.
            yield messages.PredictResponse(model_spec=self._spec(signature)).SerializeToString()
            for key in wanted or results[0]:
                output = encode_output(results[0][key])
                yield messages.PredictResponse(outputs={key: output}).SerializeToString()

        return Decoded([Invocation(signature, inputs)], encode)

    def _classify_or_regress(self, request: Message, signatures: Signatures) -> Decoded:
        examples = _examples(request.input)
        invocation = _invocation(signatures, request.model_spec.signature_name, self.method, examples)

        def encode(results: Sequence[Outputs]) -> Iterable[bytes]:
            is_classify = self.method == "classify"
            kind = messages.ClassificationResponse if is_classify else messages.RegressionResponse
            response = kind(model_spec=self._spec(invocation.signature))
            (_add_classes if is_classify else _add_values)(response.result, results[0], len(examples))
            yield response.SerializeToString()

        return Decoded([invocation], encode)

    def _multi_inference(self, request: Message, signatures: Signatures) -> Decoded:
        examples = _examples(request.input)
        tasks: dict[str, tuple[str, Invocation]] = {}
        for task in request.tasks:
            spec, first = task.model_spec, request.tasks[0].model_spec
            # The first task chose the version, and the others need not say it again.
            is_another_version = spec.WhichOneof("choice") and (spec.version, spec.version_label) != (
                first.version,
                first.version_label,
            )
            if spec.name != first.name or is_another_version:
                raise InputError("all tasks must name the same model and version.")
            if (method := _TASK_METHODS.get(task.method_name)) is None:
                raise UnsupportedError(f"a task's method_name must be {' or '.join(_TASK_METHODS)}.")
            invocation = _invocation(signatures, spec.signature_name, method, examples)
            if invocation.signature.name in tasks:
                raise InputError(f"two tasks name the signature {invocation.signature.name!r}.")
            tasks[invocation.signature.name] = method, invocation

        def encode(results: Sequence[Outputs]) -> Iterable[bytes]:
            response = messages.MultiInferenceResponse()
            for (method, invocation), outputs in zip(tasks.values(), results, strict=True):
                result = response.results.add(model_spec=self._spec(invocation.signature))
                if method == "classify":
                    _add_classes(result.classification_result, outputs, len(examples))
                else:
                    _add_values(result.regression_result, outputs, len(examples))
            yield response.SerializeToString()

        return Decoded([invocation for _, invocation in tasks.values()], encode)


def _decode_input(signature: Signature, key: str, tensor: Message) -> Array:
    if key not in signature.inputs:
        known = ", ".join(map(repr, signature.inputs)) or "none"
        raise InputError(f"the signature has no input {key[:200]!r}. It takes: {known}.")
    if type(spec := signature.inputs[key]) is not TensorSpec:
        raise InputError(f"input {key!r} is sparse or ragged, which Predict cannot carry.")
    try:
        array = decode_tensor(tensor)
    except CheckpointError as error:
        raise InputError(f"input {key!r}: {error.message.replace('a constant', 'a tensor')}") from None
    if array.dtype != spec.dtype:
        given, declared = map(dtypes.dtype_name, (array.dtype, spec.dtype))
        raise InputError(f"input {key!r} must be {declared}, but is {given}.")
    return array


def _check_filter(signature: Signature, wanted: list[str]) -> list[str]:
    for key in wanted:
        if key not in signature.outputs:
            known = ", ".join(map(repr, signature.outputs)) or "none"
            raise InputError(f"output_filter names {key[:200]!r}, but the signature gives: {known}.")
    if len(set(wanted)) < len(wanted):
        raise InputError("output_filter names an output twice.")
    return wanted


def _encode_as_list(array: Array) -> Message:
    """With its values in the list for their type, such as `float_val`."""
    if array.dtype == OBJECT:
        return encode_tensor(array)
    stored = dtypes.stored_type_of(array.dtype)
    tensor = TensorProto(dtype=stored.number, tensor_shape=encode_shape(array.shape))
    values = np.ascontiguousarray(array).reshape(-1)
    if stored.name.startswith("float8"):
        tensor.float8_val = values.tobytes()
    elif stored.name not in VALUE_LISTS:
        _extend(tensor.int_val, values.astype(np.int32))
    elif (field := VALUE_LISTS[stored.name][0]) in messages.FloatLists.DESCRIPTOR.fields_by_name:
        tensor.MergeFromString(messages.FloatLists(**{field: values.tobytes()}).SerializeToString())
    else:
        _extend(getattr(tensor, field), values.view(VALUE_LISTS[stored.name][1]))
    return tensor


def _extend(repeated_field: Message, values: Array) -> None:
    """A slice at a time, since a list of Python's numbers is ten times the size of its array."""
    for start in range(0, len(values), _SLICE_VALUES):
        repeated_field.extend(values[start : start + _SLICE_VALUES].tolist())


def _examples(given: Message) -> Array:
    listed = getattr(given, given.WhichOneof("kind") or "example_list")
    if not listed.examples:
        raise InputError("the input has no examples.")
    return classify.with_context(listed.context, listed.examples)


def _invocation(signatures: Signatures, name: str, method: str, examples: Array) -> Invocation:
    try:
        signature = signatures.find(name, method)
    except UnknownSignatureError as error:  # TensorFlow Serving gives it a code of its own only in Predict
        raise InputError(error.message) from None
    key, spec = classify.examples_input(signature)
    if spec.dtype != OBJECT:
        raise InputError(f"signature {signature.name!r} takes {spec}, and not examples. Use Predict.")
    return Invocation(signature, {key: examples})


def _add_classes(result: Message, outputs: Outputs, count: int) -> None:
    labels, scores = classify.classification(outputs, count)
    for row in zip(labels.tolist(), scores.tolist(), strict=True):
        classes = result.classifications.add().classes
        for label, score in zip(*row, strict=True):
            classes.add(label=label, score=score)


def _add_values(result: Message, outputs: Outputs, count: int) -> None:
    for value in classify.regression(outputs, count).tolist():
        result.regressions.add(value=value)
