"""Adds nodes to a graph or a function."""

import re
from collections.abc import Iterable
from typing import Any

from formats import dtypes
from formats.protos.graph import AttrValue, NameAttrList, make_node
from formats.protos.schema import Message
from formats.protos.tensors import encode_shape
from savedmodel.values import nest
from savedmodel.values.specs import TensorSpec


class Nodes:
    """Appends to a list of NodeDefs. Each method returns the name that it chose, which is valid and free."""

    def __init__(self, container: Any, taken: Iterable[str] = ()) -> None:
        self._container = container
        self._taken = {*taken, *(node.name for node in container)}

    def add(self, wanted: str, op: str, inputs: Iterable[str] = (), /, **attrs: Any) -> str:
        name = re.sub(r"[^A-Za-z0-9_./-]", "_", wanted)
        name = nest.unique(name if re.match(r"[A-Za-z0-9.]", name) else f"n{name}", self._taken)
        self._taken.add(name)
        self._container.append(make_node(name, op, inputs, **attrs))
        return name

    def constant(self, wanted: str, value: Any, controls: Iterable[str] = ()) -> str:
        array = dtypes.as_tensor(value)
        return self.add(wanted, "Const", controls, dtype=array.dtype, value=array)

    def placeholder(self, wanted: str, spec: TensorSpec) -> str:
        return self.add(wanted, "Placeholder", dtype=spec.dtype, shape=encode_shape(spec.shape))


def call_attrs(function: Message) -> dict[str, Message]:
    """The attributes of a StatefulPartitionedCall to a FunctionDef."""
    signature = function.signature
    return {
        "f": NameAttrList(name=signature.name),
        "Tin": AttrValue(list={"type": [each.type for each in signature.input_arg]}),
        "Tout": AttrValue(list={"type": [each.type for each in signature.output_arg]}),
    }
