"""Classification and regression, which feed a signature serialized `tf.train.Example`s."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from formats import dtypes
from formats.dtypes import OBJECT, Array
from formats.protos.example import Example
from formats.protos.schema import Message
from savedmodel.errors import InputError
from savedmodel.service.inference import json_tensors
from savedmodel.service.inference.bodies import too_large
from savedmodel.service.inference.codec import Decoded
from savedmodel.service.inference.signatures import Invocation, Outputs, Signature
from savedmodel.service.settings import MAX_REQUEST_BYTES
from savedmodel.values.specs import TensorSpec


def regress(signature: Signature, body: Mapping[str, Any]) -> Decoded:
    inputs, count = _inputs(signature, body)

    def encode(outputs: Sequence[Outputs]) -> Iterator[bytes]:
        values = json_tensors.to_json("", regression(outputs[0], count))
        yield json.dumps({"results": values}).encode()

    return Decoded([Invocation(signature, inputs)], encode)


def classify(signature: Signature, body: Mapping[str, Any]) -> Decoded:
    inputs, count = _inputs(signature, body)

    def encode(outputs: Sequence[Outputs]) -> Iterator[bytes]:
        labels, scores = (json_tensors.to_json("", each) for each in classification(outputs[0], count))
        pairs = [list(zip(*row, strict=True)) for row in zip(labels, scores, strict=True)]
        yield json.dumps({"results": pairs}).encode()

    return Decoded([Invocation(signature, inputs)], encode)


def examples_input(signature: Signature) -> tuple[str, TensorSpec]:
    """The key and spec of the signature's only input."""
    if [type(spec) for spec in signature.inputs.values()] != [TensorSpec]:
        raise InputError(f"signature {signature.name!r} does not take one tensor of examples. Use :predict.")
    [(key, spec)] = signature.inputs.items()
    return key, spec


def regression(outputs: Outputs, count: int) -> Array:
    """One value for each of `count` examples."""
    result = outputs.get("outputs")
    if result is None or not dtypes.is_floating(result.dtype) or result.shape not in ((count,), (count, 1)):
        raise _wrong_outputs("regress", "'outputs', with one float for each example", outputs)
    return result.reshape(count)


def classification(outputs: Outputs, count: int) -> tuple[Array, Array]:
    """The labels and the scores, each with a row for each of `count` examples."""
    classes, scores = outputs.get("classes"), outputs.get("scores")
    shapes = {each.shape for each in (classes, scores) if each is not None}
    shape = shapes.pop() if len(shapes) == 1 else ()
    if (
        shape[:1] != (count,)
        or len(shape) > 2
        or (classes is not None and classes.dtype != OBJECT)
        or (scores is not None and not dtypes.is_floating(scores.dtype))
    ):
        raise _wrong_outputs(
            "classify", "string 'classes' or float 'scores', with a row for each example", outputs
        )
    labels = np.full(shape, b"", OBJECT) if classes is None else classes
    numbers = np.zeros(shape) if scores is None else scores
    return labels.reshape(count, -1), numbers.reshape(count, -1)


def _wrong_outputs(method: str, wanted: str, outputs: Outputs) -> InputError:
    found = ", ".join(f"{key!r} as {TensorSpec(each.shape, each.dtype)}" for key, each in outputs.items())
    return InputError(
        f":{method} needs a signature that gives {wanted}. This one gives {found or 'nothing'}."
    )


def _inputs(signature: Signature, body: Mapping[str, Any]) -> tuple[dict[str, Array], int]:
    examples, context = body.get("examples"), body.get("context", {})
    if not (isinstance(examples, list) and examples and all(isinstance(each, dict) for each in examples)):
        raise InputError("'examples' must be a list of at least one object.")
    if not isinstance(context, dict):
        raise InputError("'context' must be an object.")
    key, spec = examples_input(signature)
    if spec.dtype == OBJECT:
        batch = with_context(_serialize(context), list(map(_serialize, examples)))
    else:
        # Some signatures are fed past the parser, and take a feature's values themselves.
        if len(context) > 1 or any(len(context | each) != 1 for each in examples):
            raise InputError(
                f"signature {signature.name!r} takes {spec}, so an example must have one feature."
            )
        if context and len(examples) > 1:
            raise InputError(f"signature {signature.name!r} takes {spec}, so it has no use for a context.")
        batch = json_tensors.to_array(
            key, [value for each in examples for value in (context | each).values()], spec.dtype
        )
    return {key: batch}, len(examples)


def with_context(context: bytes, examples: Sequence[bytes]) -> Array:
    """Each example after the context. Joined messages parse as one, where the later of two features wins."""
    if len(context) * len(examples) > MAX_REQUEST_BYTES:
        raise too_large("the context, once repeated for each example,")
    return np.fromiter((context + each for each in examples), OBJECT, len(examples))


def _serialize(features: Mapping[str, Any]) -> bytes:
    example = Example()
    for name, value in features.items():
        try:
            _fill(example.features.feature[name], value if isinstance(value, list) else [value])
        except (ValueError, OverflowError) as error:
            raise InputError(f"feature {name[:200]!r}: {error}.") from None
    serialized: bytes = example.SerializeToString()
    return serialized


def _fill(feature: Message, items: list[Any]) -> None:
    kinds = set(map(type, items))
    if not items:
        feature.SetInParent()
    elif kinds <= {int, bool}:
        feature.int64_list.value.extend(map(int, items))
    elif kinds <= {int, float}:
        feature.float_list.value.extend(map(float, items))
    elif kinds <= {str, dict}:
        feature.bytes_list.value.extend([json_tensors.to_bytes(item) for item in items])
    else:
        raise ValueError("it must be a number or a string, or a flat list of one of those")
