"""Carries what a call wrote, to variables and tables, from one worker's module to another's."""

import contextlib
import pickle
from collections.abc import Iterable, Mapping

from restore import TensorFuture, VariableNotFoundError
from savedmodel.core.function import Definition
from savedmodel.graph.resources import Resource
from savedmodel.graph.tables import Ready


def export(definition: Definition, resources: Iterable[Resource]) -> dict[Resource, bytes]:
    """The values of those that have one."""
    values = {}
    for resource in resources:
        with contextlib.suppress(VariableNotFoundError):
            if resource.kind == "table":
                assert definition.tables
                value = definition.tables.current[resource].result()
            else:
                value = definition.variables[resource].cell.read().result()
            values[resource] = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    return values


def install(definition: Definition, values: Mapping[Resource, bytes]) -> None:
    for resource, pickled in values.items():
        value = pickle.loads(pickled)
        if resource.kind == "table":
            assert definition.tables
            definition.tables.current = {**definition.tables.current, resource: Ready(value)}
        else:
            definition.variables[resource].cell.replace(TensorFuture.ready(resource.name, value))
