"""`:predict`, in TensorFlow Serving's row and column formats."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from formats.dtypes import Array
from formats.errors import nearest
from savedmodel.errors import InputError
from savedmodel.service.inference import json_tensors
from savedmodel.service.inference.codec import Decoded
from savedmodel.service.inference.signatures import Invocation, Outputs, Signature
from savedmodel.values.specs import TensorSpec


def predict(signature: Signature, body: Mapping[str, Any]) -> Decoded:
    if ("instances" in body) == ("inputs" in body):
        raise InputError("the body must have exactly one of the keys 'instances' and 'inputs'.")
    if "instances" in body:
        columns, write = _columns_of_rows(signature, body["instances"]), _write_rows
    elif _is_named(signature, body["inputs"]):
        columns, write = _without_strays(signature, body["inputs"]), _write_columns
    else:
        columns, write = _only(signature, body["inputs"]), _write_columns
    invocation = Invocation(signature, _arrays(signature, columns))
    return Decoded([invocation], lambda outputs: write(outputs[0]))


def _without_strays(signature: Signature, given: dict[str, Any]) -> dict[str, Any]:
    """Keys that the signature lacks are dropped, unless one may be the misspelt name of an absent input."""
    absent = signature.inputs.keys() - given.keys()
    strays = given.keys() - signature.inputs.keys()
    if strays and any(
        key not in signature.function.parameters.defaults or nearest(key, strays) for key in absent
    ):
        return given
    return {key: value for key, value in given.items() if key not in strays}


def _is_named(signature: Signature, value: Any) -> bool:
    return isinstance(value, dict) and ("b64" in signature.inputs or not json_tensors.is_binary(value))


def _only(signature: Signature, value: Any) -> dict[str, Any]:
    if len(signature.inputs) > 1:
        raise InputError(f"the signature has several inputs, so name each: {_listed(signature)}.")
    if not signature.inputs and value not in (None, []):
        raise InputError("the signature takes no inputs.")
    return dict.fromkeys(signature.inputs, value)


def _listed(signature: Signature) -> str:
    return ", ".join(map(repr, signature.inputs)) or "none"


def _columns_of_rows(signature: Signature, rows: Any) -> dict[str, Any]:
    if not isinstance(rows, list) or not rows:
        raise InputError("'instances' must be a list of at least one instance.")
    if not _is_named(signature, rows[0]):
        return _only(signature, rows)
    keys = rows[0].keys()
    for position, row in enumerate(rows):
        if not isinstance(row, dict) or row.keys() != keys:
            raise InputError(f"instance {position} does not name the same inputs as the first.")
    return {key: [row[key] for row in rows] for key in keys}


def _arrays(signature: Signature, columns: Mapping[str, Any]) -> dict[str, Array]:
    for key in columns:
        if key not in signature.inputs:
            raise InputError(f"the signature has no input {key[:200]!r}. It takes: {_listed(signature)}.")
        if type(signature.inputs[key]) is not TensorSpec:
            raise InputError(f"input {key!r} is sparse or ragged, which the REST API cannot carry.")
    return {
        key: json_tensors.to_array(key, value, signature.inputs[key].dtype) for key, value in columns.items()
    }


def _write_columns(outputs: Outputs) -> Iterator[bytes]:
    is_named = len(outputs) != 1
    yield b'{"outputs": {' if is_named else b'{"outputs": '
    for position, (key, array) in enumerate(outputs.items()):
        if is_named:
            yield f"{', ' * bool(position)}{json.dumps(key)}: ".encode()
        yield from json_tensors.write(key, array)
    yield b"}}" if is_named else b"}"


def _write_rows(outputs: Outputs) -> Iterator[bytes]:
    counts = {array.shape[:1] for array in outputs.values()}
    if len(counts) > 1 or () in counts:
        shapes = ", ".join(f"{key!r} is {array.shape}" for key, array in outputs.items())
        raise InputError(f"the outputs do not share a batch dimension: {shapes}. Send 'inputs' instead.")
    yield b'{"predictions": '
    if len(outputs) == 1:
        [(key, array)] = outputs.items()
        yield from json_tensors.write(key, array)
    else:
        yield from json_tensors.write_list(_named_rows(outputs))
    yield b"}"


def _named_rows(outputs: Outputs) -> Iterator[list[dict[str, Any]]]:
    """Some rows at a time."""
    count = max(map(len, outputs.values()), default=0)
    values = sum(array.size for array in outputs.values())
    step = max(1, json_tensors.PIECE_VALUES * count // max(1, values))
    for start in range(0, count, step):
        columns = [json_tensors.to_json(key, array[start : start + step]) for key, array in outputs.items()]
        yield [dict(zip(outputs, row, strict=True)) for row in zip(*columns, strict=True)]
