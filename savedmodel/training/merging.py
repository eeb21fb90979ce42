"""Merges the states of all ranks into one tree, and decides which rank writes each part of it.

Where ranks disagree about a value, the tree gets a node of the form "ranks", with a child for each variant.
Mappings that hold tensors are united instead, as those of pipeline stages must be.
"""

import hashlib
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from formats.dtypes import OBJECT, Array
from formats.errors import MismatchError
from formats.interface import Box, Output
from savedmodel.training import tags
from savedmodel.training.flattening import Flat, Portion
from savedmodel.training.notes import Outline
from savedmodel.values.nest import dotted, unique
from savedmodel.values.object_graph import Label, ObjectGraph

Member: TypeAlias = tuple[int, int]  # a rank, and a node of its own tree
Digests: TypeAlias = dict[Box | None, Hashable]
_MOST_HASHED_BYTES = 2047  # for more, `hashlib` gives up the GIL, and waits long to get it back
_SUMS = 4  # for each larger array, since one CRC would collide among a thousand ranks' values


class Offer(NamedTuple):
    """A rank's tree, without its values."""

    outline: Outline
    children: list[dict[Label, int]]
    marks: list[Hashable]
    """By node. Ranks can share a node only if they mark it alike."""
    holdings: dict[int, tuple[Hashable, Digests, int]]
    """By node, a `Portion`'s team, the digest of each of its arrays, and the size of the largest."""


class Task(NamedTuple):
    """An array that a rank is to write."""

    node: int  # in the merged tree
    own_node: int
    box: Box | None


def digests_of(arrays: Sequence[Array]) -> list[Hashable]:
    sums: list[list[Any]] = [[] for _ in arrays]
    with Output(None, keep_arrays=True) as output:
        for array, own in zip(arrays, sums, strict=True):
            if array.dtype == OBJECT or array.nbytes <= _MOST_HASHED_BYTES:
                data = repr(array.tolist()).encode() if array.dtype == OBJECT else array.tobytes()
                own.append(hashlib.blake2b(data, digest_size=16).digest())
            else:
                output.queue_array(array, own.append, -(-array.nbytes // _SUMS))
    return list(map(tuple, sums))


def make_offer(flat: Flat, portions: Mapping[int, Portion]) -> Offer:
    digests = iter(digests_of([array for each in portions.values() for array in each.arrays.values()]))
    holdings = {
        node: (
            team,
            {box: next(digests) for box in arrays},
            max((x.nbytes for x in arrays.values()), default=0),
        )
        for node, (_, _, team, arrays) in portions.items()
    }
    outline, children = flat.outline, flat.graph.children
    count = len(outline.forms)
    marks: list[Hashable] = [None] * count
    with_objects, with_arrays = set[int](), set[int]()  # the nodes at or above such; a tensor counts as both

    def content(node: int) -> Hashable:
        held = holdings.get(outline.ties.get(node, node))
        return marks[node], held[1].get(None) if held else tuple(map(content, children[node].values()))

    for node, form in reversed(list(enumerate(outline.forms))):  # children come after their parent
        tag, below = outline.tags.get(node), children[node].values()
        if portion := portions.get(outline.ties.get(node, node)):
            marks[node] = form, portion.dtype.name, portion.shape, *outline.libraries.get(node, ())
        elif isinstance(form, str):
            marks[node] = form, len(below)
        if (
            node in outline.libraries
            or node in outline.objects
            or (below and (max(below) >= count or not with_objects.isdisjoint(below)))
        ):
            with_objects.add(node)
        if node in with_objects or form == "array" or not with_arrays.isdisjoint(below):
            with_arrays.add(node)
        if isinstance(form, list):
            is_united = node in with_arrays or not (node and below)
            marks[node] = "dict", None if is_united else repr(form)
        if record := outline.objects.get(node):
            paths = [flat.graph.paths.get(each[0]) for each in record["parameters"]]
            marks[node] = record["optimizer"], repr([paths, [each[1:] for each in record["parameters"]]])
        if tag and tag[0] != "collections.OrderedDict":
            marks[node] = marks[node], repr(tag)
        is_sequence = isinstance(form, str) and below and node not in with_objects
        if is_sequence or node in flat.generators or (tag and tag[0] == tags.SPARSE):  # stored or kept whole
            marks[node] = hashlib.blake2b(repr((form, content(node))).encode()).digest()
    return Offer(outline, children, marks, holdings)


class Merge:
    """`graph` and `outline` are the step's, and `tasks` has each rank's."""

    def __init__(self, offers: Sequence[Offer]) -> None:
        self.graph, self.outline = ObjectGraph(), Outline([], {}, {}, {}, {}, {}, {}, {}, len(offers))
        self.tasks: list[list[Task]] = [[] for _ in offers]
        self.leaves: dict[tuple[Member, ...], int] = {}
        """The nodes that have tensors of their own, by the members that hold those."""
        self._offers, self._loads = offers, [0] * len(offers)  # in bytes
        self._places: list[dict[int, int]] = [{} for _ in offers]  # by rank and own node, the merged one
        self._objects: dict[int, Member] = {}
        self._to_variables: list[tuple[int, Label, int]] = []
        self._add([(rank, 0) for rank in range(len(offers))])
        for parent, label, offset in self._to_variables:
            self.graph.children[parent][label] = len(self.outline.forms) + offset
        for number, (rank, node) in self._objects.items():
            if record := dict(offers[rank].outline.objects[node]):
                record["parameters"] = [
                    (self._places[rank].get(x), *rest) for x, *rest in record["parameters"]
                ]
            self.outline.objects[number] = record

    def _add(self, members: list[Member]) -> int:
        number, alike = len(self.outline.forms), defaultdict(list)
        for rank, node in members:
            alike[self._offers[rank].marks[node]].append((rank, node))
            self._places[rank][node] = number
        variants = [variant for group in alike.values() for variant in self._by_values(group)]
        if len(variants) == 1:
            return self._add_variant(*variants[0])
        self.graph.add("object")
        self.outline.forms.append("ranks")
        self.outline.variants[number] = [[rank for rank, _ in group] for group, _ in variants]
        for group, sources in variants:
            self.graph.children[number][f"rank{group[0][0]}"] = self._add_variant(group, sources)
        return number

    def _source(self, member: Member) -> Member:
        rank, node = member
        return rank, self._offers[rank].outline.ties.get(node, node)

    def _by_values(self, group: list[Member]) -> list[tuple[list[Member], Any]]:
        """The members that have the same tensor, and for each box of it those that could write that."""
        rank, node = self._source(group[0])
        if node not in self._offers[rank].holdings:
            return [(group, None)]
        holders: dict[tuple[Box | None, Hashable], list[Member]] = defaultdict(list)
        teams: dict[Hashable, list[tuple[list[Member], Digests]]] = defaultdict(list)
        for member in group:
            rank, node = source = self._source(member)
            team, digests, _ = self._offers[rank].holdings[node]
            for item in digests.items():
                holders[item].append(source)
            # Replicas that have drifted apart make several versions of one team's tensor.
            versions = teams[(None, digests[None]) if team is None else team]
            for members, known in versions:
                if all(known.get(box, digest) == digest for box, digest in digests.items()):
                    members.append(member)
                    known.update(digests)
                    break
            else:
                versions.append(([member], dict(digests)))
        variants: dict[frozenset[tuple[Box | None, Hashable]], list[Member]] = defaultdict(list)
        for versions in teams.values():
            for members, known in versions:
                variants[frozenset((versions[0][1] | known).items())] += members
        return [(members, {item[0]: holders[item] for item in items}) for items, members in variants.items()]

    def _add_variant(self, members: list[Member], sources: Mapping[Box | None, list[Member]] | None) -> int:
        number, outline = self.graph.add("object"), self.outline
        rank, node = members[0]
        own = self._offers[rank].outline
        outline.forms.append(own.forms[node])
        if node in own.tags:
            outline.tags[number] = own.tags[node]
        if node in own.libraries:
            outline.libraries[number] = own.libraries[node]
        if node in own.objects:
            self._objects[number] = rank, node
        if sources is None:
            self._add_children(number, members)
        elif (first := self.leaves.setdefault(tuple(map(self._source, members)), number)) != number:
            outline.ties[number] = first
        elif not sources:
            name = dotted(ObjectGraph(children=self._offers[rank].children).paths[node])
            raise MismatchError("the ranks that hold it do not save it. Save it on all of them.", tensor=name)
        else:
            for box, holders in sources.items():
                rank, node = min(holders, key=lambda each: self._loads[each[0]])
                self._loads[rank] += self._offers[rank].holdings[node][2]
                self.tasks[rank].append(Task(number, node, box))
        return number

    def _add_children(self, number: int, members: list[Member]) -> None:
        is_mapping = isinstance(self.outline.forms[number], list)
        entries: dict[Hashable, tuple[Any, Label, list[Member]]] = {}
        for rank, node in members:
            offer = self._offers[rank]
            edges = offer.children[node]
            keys = offer.outline.forms[node] if is_mapping else edges
            for key, (label, child) in zip(keys, edges.items(), strict=True):
                entries.setdefault(repr(key), (key, label, []))[2].append((rank, child))
        if is_mapping:
            self.outline.forms[number] = merged = [key for key, _, _ in entries.values()]
            if any(self._offers[rank].outline.forms[node] != merged for rank, node in members):
                self._note_orders(number, [holders for _, _, holders in entries.values()])
        edges = self.graph.children[number]
        for _, label, children in entries.values():
            label = unique(str(label), edges) if label in edges else label
            rank, child = children[0]
            if (offset := child - len(self._offers[rank].marks)) >= 0:
                self._to_variables.append((number, label, offset))
                edges[label] = number
                continue
            edges[label] = self._add(children)
            if len(children) < len(members):
                self.outline.holders[edges[label]] = [rank for rank, _ in children]

    def _note_orders(self, number: int, entries: list[list[Member]]) -> None:
        """A loader may take turns by the order of its mapping, so each rank is to get its own back."""
        own: dict[int, list[tuple[int, int]]] = defaultdict(list)
        for position, holders in enumerate(entries):
            for rank, node in holders:
                if node < len(self._offers[rank].marks):  # which are numbered in the rank's order
                    own[rank].append((node, position))
        orders = defaultdict(list)
        for rank, pairs in own.items():
            if pairs != (in_order := sorted(pairs)):
                orders[tuple(position for _, position in in_order)].append(rank)
        if orders:
            self.outline.orders[number] = [(ranks, positions) for positions, ranks in orders.items()]
