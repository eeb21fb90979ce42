"""What a state wants from a step: the leaves of one `match`, and the tensors that it takes as they are."""

import functools
import math
from collections.abc import Callable, Collection, Hashable
from typing import Any, TypeAlias

import restore
from restore.interface import Catalogue, Leaf, match, plan
from savedmodel.training.choices import Choices
from savedmodel.values.nest import IndexPath, dotted, unique

Build: TypeAlias = Callable[[], Any]
"""Gives a value, once the step has been read."""

_MOST_MATCHED = 100  # of the tensors that are taken as they are; for more, a read by name is quicker


class Wanted:
    """Fill it, and then `read`."""

    def __init__(self, catalogue: Catalogue, choices: Choices) -> None:
        self._catalogue, self._choices = catalogue, choices
        self.keys: dict[str, str] = {}  # what `match` sees of the step: the stored key for each name
        self.ignored: set[str] = set()
        self.problems: list[str] = []
        self.as_stored: dict[str, Any] = {}
        """By key, the tensors of which no dtype or shape is asked."""
        self._leaves: dict[Hashable, Leaf] = {}
        self._taken: set[str] = set()  # two paths can be spelled alike, but need two names
        self._values: dict[str, Any] = {}

    def name(self, path: IndexPath, key: str | None = None) -> str:
        """A new name, which the step has if there is a `key`."""
        self._taken.add(name := unique(dotted(path), self._taken))
        if key:
            self.keys[name] = key
        return name

    def prefix(self, path: IndexPath, names: Collection[str]) -> str:
        """What makes these names below a path new ones."""
        prefix = dotted((*path, ""))
        while not self._taken.isdisjoint(new := [prefix + name for name in names]):
            prefix += "."
        self._taken.update(new)
        return prefix

    def add(self, name: str, tie: Hashable = None, **needs: Any) -> Build:
        """Names with one `tie` have one result. `needs` are the fields of a `Leaf`."""
        if leaf := self._leaves.get(tie):
            self.ignored.add(name)
        return self.add_leaf(leaf or Leaf([name], made_from=[name], **needs), tie)

    def add_leaf(self, leaf: Leaf, tie: Hashable = None) -> Build:
        self._leaves[tie or leaf.names[0]] = leaf
        return functools.partial(self._values.__getitem__, leaf.names[0])  # a cycle would keep the values

    def stored_keys(self) -> set[str]:
        return {*self.keys.values(), *self.as_stored}

    def read(self) -> None:
        """Raises one `MismatchError`, or else waits until every tensor is verified."""
        catalogue, choices, plain = self._catalogue, self._choices, list(self.as_stored)
        if plain and not (self._leaves or self.keys or self.problems or choices.subtree):  # nothing to match
            self._read_by_name(plain, 0)
            return
        # `match` has to see that something is filled, and whether codes come with their scales.
        matched = plain if catalogue.scales or len(plain) <= _MOST_MATCHED else plain[:1]
        reads = {key: self.add(self.name((key,), key)) for key in matched}
        view, leaves = catalogue.named(self.keys), list(self._leaves.values())
        found = match(view, leaves, choices.policy, ignored=self.ignored, problems=self.problems)
        with plan(found, choices.options).start() as tensors:
            self._values.update(tensors.result())
        self.as_stored.update({key: read() for key, read in reads.items()})
        if rest := plain[len(matched) :]:
            self._read_by_name(rest, sum(math.prod(x.shape) * x.type.itemsize for x in found.fills.values()))

    def _read_by_name(self, keys: list[str], used_bytes: int) -> None:
        options = self._choices.given.copy()
        if limit := self._choices.options.memory_limit:
            options["memory_limit"] = max(0, limit - used_bytes)
        with restore.load(self._catalogue.checkpoint, keys, writable=True, **options) as tensors:
            self.as_stored.update(tensors.result())
