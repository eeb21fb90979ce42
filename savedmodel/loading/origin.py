"""What a loaded module keeps of the files that it came from, and of the restore that fills it."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol
from weakref import WeakValueDictionary

from formats import Checkpoint
from restore import TensorFuture, Tensors
from restore.interface import Cell, Future
from savedmodel.checkpoints.tables import RestoredTable
from savedmodel.core.function import Definition, Function
from savedmodel.core.module import Members, Module
from savedmodel.core.state import snapshot
from savedmodel.core.variable import Variable
from savedmodel.graph.resources import Resource
from savedmodel.loading.parsed import ParsedFunction, ParsedModel


class Reads(Protocol):
    """The restore, or the service's transfer, that fills a module."""

    def cancel(self, *, sparing: Iterable[Future[Any]] = ()) -> None: ...

    def when_stopped(self, close: Callable[[], object]) -> None: ...


@dataclass
class Origin:
    """Nothing in it refers back to the module, so dropping the module frees its weights."""

    parsed: ParsedModel
    variables: Mapping[Resource, Variable]
    tables: Mapping[Resource, Cell]
    started: Collection[str]
    reads: Reads | None
    checkpoint: Checkpoint | None
    """Open, for the tensors that belong to no variable, which a save copies."""

    own_futures: WeakValueDictionary[Variable, TensorFuture] = field(default_factory=WeakValueDictionary)
    """What its own restore gave to its variables in a registry."""

    signatures: dict[str, Function] = field(default_factory=dict)
    members: dict[str, Members[Any]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.path = self.parsed.path
        self.cells = {**{at: each.cell for at, each in self.variables.items()}, **self.tables}

    def restoring(self) -> Tensors:
        futures: dict[str, TensorFuture] = {}
        for resource, future in snapshot(self.cells).items():
            if resource in self.variables:
                futures[self.parsed.variables[resource].name] = future
            elif isinstance(future, RestoredTable):
                futures.update(zip(self.parsed.tables[resource].stored or (), future.tensors, strict=True))
        return Tensors({name: futures[name] for name in self.started if name in futures}, self.cancel)

    def cancel(self) -> None:
        """A variable that another module shares goes on loading."""
        spared = []
        for variable in self.variables.values():
            own = self.own_futures.get(variable)
            if variable._claim and variable._claim.give_up(own) and own:
                spared.append(own)
        if self.reads:
            self.reads.cancel(sparing=spared)

    def close(self) -> None:
        self.cancel()
        if checkpoint := self.checkpoint:
            self.checkpoint = None
            self.reads.when_stopped(checkpoint.close) if self.reads else checkpoint.close()

    def define(self, function: ParsedFunction) -> Definition:
        traces, parameters, _, problem = function
        return Definition(traces, parameters, self.variables, self.tables, self.parsed.assets, problem)


def origin_of(root: object) -> Origin | None:
    """None for a declared module, and for anything that is no module."""
    origin = root._origin if isinstance(root, Module) else None
    return origin if isinstance(origin, Origin) else None
