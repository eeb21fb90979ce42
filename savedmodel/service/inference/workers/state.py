"""Carries what a call wrote, to variables and tables, from one worker's module to another's."""

import pickle
from collections.abc import Iterable, Mapping
from typing import Any

from restore import TensorFuture
from restore.interface import STORE, Future
from savedmodel.core.function import Definition
from savedmodel.core.state import snapshot
from savedmodel.graph.resources import Resource


def export(definition: Definition, resources: Iterable[Resource]) -> dict[Resource, bytes]:
    """The values of those that have one."""
    futures = snapshot({resource: definition.cells[resource] for resource in resources})
    return {at: pickle.dumps(future.result(), pickle.HIGHEST_PROTOCOL) for at, future in futures.items()}


def install(definition: Definition, values: Mapping[Resource, bytes]) -> None:
    STORE.assign({definition.cells[at]: _future(at, pickle.loads(pickled)) for at, pickled in values.items()})


def _future(resource: Resource, value: Any) -> Future[Any]:
    return Future.of(value) if resource.kind == "table" else TensorFuture.ready(resource.name, value)
