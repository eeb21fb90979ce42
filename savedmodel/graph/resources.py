"""The identity of a graph's variables and tables. At run time, a handle is a `Resource`."""

from typing import Literal, NamedTuple

from savedmodel.graph.body import Node

ANONYMOUS = "cd2c89b7-88b7-44c8-ad83-06c2a9158347"
REFERENCE_VARIABLES = frozenset({"Variable", "VariableV2"})
_TABLES = ("HashTable", "MutableHashTable", "MutableHashTableOfTensors", "MutableDenseHashTable")
TABLES = frozenset(form.format(op) for op in _TABLES for form in ("{}", "{}V2", "Anonymous{}"))
DECLARATIONS = REFERENCE_VARIABLES | TABLES | {"VarHandleOp"}


class Resource(NamedTuple):
    """An anonymous variable is known by its node's name, and a local one lasts for one call."""

    kind: Literal["variable", "reference", "anonymous", "local", "table"]
    container: str
    name: str

    def __str__(self) -> str:
        return f"{'table' if self.kind == 'table' else 'variable'} {self.name!r}"


def declared_by(node: Node) -> Resource:
    container, name = text_attr(node, "container") or "localhost", text_attr(node, "shared_name")
    own_name = f"{node.scope}/{node.name}" if node.scope else node.name
    if node.op in TABLES:
        return Resource("table", container, own_name if name in ("", ANONYMOUS) else name)
    if node.op in REFERENCE_VARIABLES:
        return Resource("reference", container, name or own_name)
    if name == ANONYMOUS:
        return Resource("local" if node.scope else "anonymous", container, own_name)
    return Resource("variable", container, name)


def text_attr(node: Node, name: str) -> str:
    value = node.attr(name, b"")
    if not isinstance(value, bytes):
        raise node.damaged(f"has a {name} that is not text")
    return value.decode("utf-8", "replace")
