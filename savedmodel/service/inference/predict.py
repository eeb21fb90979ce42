"""`:predict`, in TensorFlow Serving's row and column formats."""

from collections.abc import Mapping
from typing import Any

from formats.dtypes import Array
from savedmodel.errors import InputError
from savedmodel.service.inference import json_tensors
from savedmodel.service.inference.signatures import Caller, Signature
from savedmodel.values.specs import TensorSpec


def predict(caller: Caller, body: Mapping[str, Any]) -> dict[str, Any]:
    if ("instances" in body) == ("inputs" in body):
        raise InputError("the body must have exactly one of the keys 'instances' and 'inputs'.")
    signature = caller(body)
    if "instances" in body:
        columns = _columns_of_rows(signature, body["instances"])
        return {"predictions": _rows(signature.call(_arrays(signature, columns)))}
    given = body["inputs"]
    outputs = signature.call(
        _arrays(signature, given if _is_named(signature, given) else _only(signature, given))
    )
    columns = {key: json_tensors.to_json(key, array) for key, array in outputs.items()}
    return {"outputs": next(iter(columns.values())) if len(columns) == 1 else columns}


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


def _rows(outputs: Mapping[str, Array]) -> Any:
    if len({array.shape[:1] for array in outputs.values()}) > 1 or not all(
        each.ndim for each in outputs.values()
    ):
        shapes = ", ".join(f"{key!r} is {array.shape}" for key, array in outputs.items())
        raise InputError(f"the outputs do not share a batch dimension: {shapes}. Send 'inputs' instead.")
    columns = {key: json_tensors.to_json(key, array) for key, array in outputs.items()}
    if len(columns) == 1:
        return next(iter(columns.values()))
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
