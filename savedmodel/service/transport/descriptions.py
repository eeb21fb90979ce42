"""The JSON that describes a model: TensorFlow Serving's status and metadata, and our own."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from google.protobuf import json_format

from formats.dtypes import OBJECT, dtype_name
from formats.errors import CheckpointError
from savedmodel.protocol.status import code_of_load
from savedmodel.service.versions.manager import Manager
from savedmodel.service.versions.models import Load, Model, Status


def status(statuses: Iterable[Status]) -> dict[str, Any]:
    return {
        "model_version_status": [
            {
                "version": str(version),
                "state": state,
                "status": {"error_code": code_of_load(error), "error_message": str(error or "")},
            }
            for version, state, _, error, _ in statuses
        ]
    }


def overview(manager: Manager, errors: Mapping[str, CheckpointError | None]) -> dict[str, Any]:
    """What `savedmodel status` shows. `errors` are those that belong to no one model."""
    return {
        "ready": manager.is_ready,
        "errors": {what: str(error) for what, error in errors.items() if error},
        "models": {name: _model(model, manager.statuses(model)) for name, model in manager.models.items()},
    }


def _model(model: Model, statuses: Iterable[Status]) -> dict[str, Any]:
    return {
        "directory": model.config.directory,
        "error": model.scan_error and str(model.scan_error),
        "from_cache": model.is_from_cache,
        "default_version": model.default and model.default.version.number,
        "labels": {label: number for label, number in model.labels.items() if number in model.live},
        "pending_labels": {label: n for label, n in model.config.labels.items() if n not in model.live},
        "versions": [
            {
                "version": version,
                "state": state,
                "verified_by": verified_by,
                "progress": progress and progress._asdict(),
                "error": error and str(error),
            }
            for version, state, progress, error, verified_by in statuses
        ],
    }


def _model_spec(load: Load) -> dict[str, str]:
    return {"name": load.model, "signature_name": "", "version": str(load.version.number)}


def metadata(load: Load) -> dict[str, Any]:
    parsed = load.servable.parsed
    signatures = {
        key: json_format.MessageToDict(
            signature, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
        )
        for key, signature in sorted(parsed.meta_graph.signature_def.items() if parsed else ())
    }
    return {"model_spec": _model_spec(load), "metadata": {"signature_def": {"signature_def": signatures}}}


def tensors(load: Load) -> dict[str, Any]:
    request = load.servable.parsed.request if load.servable.parsed else {}
    # A part of a partitioned variable has no key of its own.
    keys = {name: None if row.shape_and_slice else row.key for name, row in request.items()}
    rows = []
    for name, future in load.servable.tensors.items():
        dtype, shape = future.dtype, future.shape
        nbytes = future.spec.nbytes if dtype == OBJECT else math.prod(shape) * dtype.itemsize
        row = {"name": name, "dtype": dtype_name(dtype), "shape": shape, "nbytes": nbytes}
        rows.append(row | {"checkpoint_key": keys.get(name, name)})
    return {"model_spec": _model_spec(load), "tensors": rows}
