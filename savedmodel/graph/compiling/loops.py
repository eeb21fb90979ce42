"""TF1's `while_loop`, which lies in its graph as a cycle between Enter and Exit nodes.

    Enter -> Merge -> Switch -> Exit
               ^        |
               +-- NextIteration <- the body

Each loop is cut out as a condition and a body, which then run as a TF2 `While` does.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from formats.protos.graph import make_node
from savedmodel.graph.body import BACK_EDGES, ENTERS, Body, Edge, Graph, Node


class Loop(NamedTuple):
    """Both bodies take the loop's variables and then its invariants, which are the inputs of its node."""

    condition: Body
    body: Body


def collapse_loops(body: Body) -> tuple[Body, dict[str, Loop]]:
    """The body with one node for each outermost loop, and the loops by the names of those nodes."""
    if not any(node.op == "LoopCond" for node in body.order):
        return body, {}
    graph, loops = Graph((), body.graph.scope), {}
    graph.protos.update(body.graph.protos)
    for frame, nodes in _outermost_frames(body).items():
        name = f"{frame} loop"  # no node's name has a space
        loops[name] = _collapse(name, nodes, body.graph, graph)
    return Body(graph, body.inputs, body.outputs, body.targets), loops


def _outermost_frames(body: Body) -> dict[str, list[Node]]:
    """The nodes of each outermost loop, but for those of the loops within it."""
    fed = set(body.inputs)
    places: dict[str, tuple[int, str]] = {}  # how deep each node's outputs lie, and in which outermost loop
    frames = defaultdict(list)
    for node in body.order:
        sources = [*(edge.node for edge in node.inputs if edge not in fed), *node.controls]
        depth, frame = max((places[name] for name in sources if name in places), default=(0, ""))
        if node.op in ENTERS:
            depth, frame = depth + 1, frame if depth else node.attr("frame_name").decode()
        if depth == 1:
            frames[frame].append(node)
        if node.op == "Exit":
            if not depth:
                raise node.damaged("leaves a loop that nothing has entered")
            depth -= 1
        if depth and node.op not in BACK_EDGES:
            places[node.name] = depth, frame
    return frames


def _collapse(name: str, nodes: Sequence[Node], source: Graph, collapsed: Graph) -> Loop:
    """Put the loop's node in `collapsed`, and make each Exit one of its outputs."""
    tests = [node for node in nodes if node.op == "LoopCond"]
    if len(tests) != 1:
        raise nodes[0].damaged(f"enters a loop that has {len(tests)} conditions")
    (test,) = tests
    invariants = [node.name for node in nodes if node.op in ENTERS and node.attr("is_constant", False)]
    merges, initial, updates = [], [], []
    for node in nodes:
        if node.op == "Merge" and any(source[edge.node].op in BACK_EDGES for edge in node.inputs):
            first, again = sorted(node.inputs, key=lambda edge: source[edge.node].op in BACK_EDGES)
            merges.append(node.name)
            initial.append(first.node)
            updates.append(source[again.node])

    # In a copy of the graph for the body, what marks the loop's edges only passes values on.
    inside = Graph((), source.scope)
    inside.protos.update(source.protos)
    exits = {}
    for node in nodes:
        if node.op == "Switch" and node.inputs[1].node == test.name and node.inputs[0].node in merges:
            inside.append(make_node(node.name, "IdentityN", [node.proto.input[0]] * 2))
            exits[node.name] = merges.index(node.inputs[0].node)
    for node in updates:
        inside.append(make_node(f"{node.name} value", "Identity", node.proto.input))

    collapsed.append(make_node(name, "While", [*initial, *invariants]))
    for node in nodes:
        if node.op == "Exit":
            if node.inputs[0].node not in exits:
                raise node.damaged("does not follow one of its loop's variables")
            collapsed.append(make_node(node.name, "Identity", [f"{name}:{exits[node.inputs[0].node]}"]))
        elif node.op in ENTERS:
            op = "RefIdentity" if node.op == "RefEnter" else "Identity"
            collapsed.append(make_node(node.name, op, node.proto.input))

    inputs = [Edge(each, "output" if source.scope else "") for each in (*merges, *invariants)]
    return Loop(
        Body(source, inputs, test.inputs[:1], test.controls),
        Body(inside, inputs, [Edge(f"{node.name} value") for node in updates]),
    )
