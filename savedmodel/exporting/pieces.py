"""Parts of a graph that both a declared and a frozen model need."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from formats import dtypes
from formats.dtypes import OBJECT
from formats.protos.saved_model import TensorInfo
from formats.protos.schema import Message
from formats.protos.tensors import encode_shape
from savedmodel.graph.nodes import Nodes
from savedmodel.values.specs import TensorSpec

DONE = "done", TensorSpec((), "bool")
"""The output of a signature that has none. A session runs only what leads to something that it fetches."""


def tensor_info(name: str, spec: TensorSpec) -> Message:
    number = dtypes.stored_type_of(spec.dtype).number
    return TensorInfo(name=name, dtype=number, tensor_shape=encode_shape(spec.shape))


def add_restore(meta_graph: Message, nodes: Nodes, targets: Sequence[tuple[Message, Sequence[str]]]) -> None:
    """Restore each declaration, a variable or a table, from its keys, as a session's loader expects."""
    if not targets:
        return
    empty = nodes.constant("save/no_filename", b"")
    filename = nodes.add(
        "save/filename", "PlaceholderWithDefault", [empty], dtype=OBJECT, shape=encode_shape(())
    )
    keys = [key for _, each in targets for key in each]
    names = nodes.constant("save/tensor_names", keys)
    slices = nodes.constant("save/shape_and_slices", np.full(len(keys), b"", object))
    types = [each for declaration, _ in targets for each in _stored_types(declaration)]
    restore = nodes.add("save/RestoreV2", "RestoreV2", [filename, names, slices], dtypes=types)
    tensors = (f"{restore}:{position}" for position in range(len(keys)))
    assignments = [_add_assignment(nodes, declaration, tensors) for declaration, _ in targets]
    saver = meta_graph.saver_def
    saver.restore_op_name = nodes.add("save/restore_all", "NoOp", [f"^{name}" for name in assignments])
    saver.filename_tensor_name = saver.save_tensor_name = f"{filename}:0"
    saver.version = "V2"


def _stored_types(declaration: Message) -> list[dtypes.StoredType]:
    names = ["dtype"] if "dtype" in declaration.attr else ["key_dtype", "value_dtype"]
    return [dtypes.from_number(declaration.attr[name].type) for name in names]


def _add_assignment(nodes: Nodes, declaration: Message, tensors: Iterator[str]) -> str:
    types = _stored_types(declaration)
    inputs = [declaration.name, *(next(tensors) for _ in types)]
    if len(types) == 2:
        op = "LookupTableImportV2" if declaration.op.endswith("V2") else "LookupTableImport"
        return nodes.add("save/import", op, inputs, Tin=types[0], Tout=types[1])
    wanted = f"save/{declaration.name}/assign"
    if declaration.op == "VarHandleOp":
        return nodes.add(wanted, "AssignVariableOp", inputs, dtype=types[0])
    return nodes.add(wanted, "Assign", inputs, T=types[0], validate_shape=False)


def _function_references(node: Message) -> Iterator[Message]:
    """The NameAttrLists in a node's attributes."""
    for attr in node.attr.values():
        if attr.HasField("func"):
            yield attr.func
        elif attr.HasField("list"):
            yield from attr.list.func


def reachable(nodes: Iterable[Message], functions: Mapping[str, Message]) -> dict[str, Message]:
    """The functions that these nodes mention, directly or not."""
    found: dict[str, Message] = {}
    pending = list(nodes)
    for node in pending:
        for name in (node.op, *(each.name for each in _function_references(node))):
            if name in functions and name not in found:
                found[name] = functions[name]
                pending += found[name].node_def
    return found


def rename_callees(node: Message, names: Mapping[str, str]) -> None:
    node.op = names.get(node.op, node.op)
    for reference in _function_references(node):
        reference.name = names.get(reference.name, reference.name)


def renamed_copies(functions: Iterable[Message], names: Mapping[str, str]) -> list[Message]:
    """Copies that have their new names, and call each other by them."""
    copies = list(map(copy_of, functions))
    for copy in copies:
        copy.signature.name = names[copy.signature.name]
        for node in copy.node_def:
            rename_callees(node, names)
    return copies


def copy_of(message: Message) -> Message:
    copy = type(message)()
    copy.CopyFrom(message)
    return copy
