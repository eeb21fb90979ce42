"""`:classify` and `:regress`, which feed a signature serialized `tf.train.Example`s."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from formats import dtypes
from formats.dtypes import OBJECT, Array
from formats.protos.example import Example
from formats.protos.schema import Message
from savedmodel.errors import InputError
from savedmodel.service.inference import json_tensors
from savedmodel.service.inference.bodies import TooLargeError
from savedmodel.service.inference.signatures import Caller
from savedmodel.service.settings import MAX_REQUEST_BYTES
from savedmodel.values.specs import TensorSpec


def regress(caller: Caller, body: Mapping[str, Any]) -> dict[str, Any]:
    outputs, count = _call(caller, body)
    result = outputs.get("outputs")
    if result is None or not dtypes.is_floating(result.dtype) or result.shape not in ((count,), (count, 1)):
        raise _wrong_outputs("regress", "'outputs', with one float for each example", outputs)
    return {"results": result.reshape(count).tolist()}


def classify(caller: Caller, body: Mapping[str, Any]) -> dict[str, Any]:
    outputs, count = _call(caller, body)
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
    rows = zip(labels.reshape(count, -1).tolist(), numbers.reshape(count, -1).tolist(), strict=True)
    return {
        "results": [
            [[json_tensors.to_text(label), score] for label, score in zip(*row, strict=True)] for row in rows
        ]
    }


def _wrong_outputs(method: str, wanted: str, outputs: Mapping[str, Array]) -> InputError:
    found = ", ".join(f"{key!r} as {TensorSpec(each.shape, each.dtype)}" for key, each in outputs.items())
    return InputError(
        f":{method} needs a signature that gives {wanted}. This one gives {found or 'nothing'}."
    )


def _call(caller: Caller, body: Mapping[str, Any]) -> tuple[dict[str, Array], int]:
    examples, context = body.get("examples"), body.get("context", {})
    if not (isinstance(examples, list) and examples and all(isinstance(each, dict) for each in examples)):
        raise InputError("'examples' must be a list of at least one object.")
    if not isinstance(context, dict):
        raise InputError("'context' must be an object.")
    signature = caller(body)
    if [type(spec) for spec in signature.inputs.values()] != [TensorSpec]:
        raise InputError(f"signature {signature.name!r} does not take one tensor of examples. Use :predict.")
    [(key, spec)] = signature.inputs.items()
    if spec.dtype == OBJECT:
        batch = _serialized(examples, context)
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
    return signature.call({key: batch}), len(examples)


def _serialized(examples: list[dict[str, Any]], context: Mapping[str, Any]) -> Array:
    """Joined messages parse as one, in which the later feature of a name wins."""
    shared = _serialize(context)
    if len(shared) * len(examples) > MAX_REQUEST_BYTES:
        raise TooLargeError("the context, once repeated for each example,")
    return np.fromiter((shared + _serialize(each) for each in examples), OBJECT, len(examples))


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
