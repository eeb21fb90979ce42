"""A module's variable, whether it was declared in Python or loaded from a file."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, Self

import numpy as np

from formats import dtypes
from formats.dtypes import Array, DType, DTypeLike, Shape
from formats.errors import CheckpointError, MismatchError
from restore import Registry, TensorFuture, VarHandle
from restore.cells import Cell
from restore.handles import Key
from restore.pool import LOCK
from restore.updates import checked_copy
from savedmodel.errors import DeclarationError
from savedmodel.tracing.errors import refusal
from savedmodel.tracing.graph import is_tracing
from savedmodel.tracing.operand import VariableOperand
from savedmodel.values import nest
from savedmodel.values.nest import IndexPath
from savedmodel.values.object_graph import ObjectGraph
from savedmodel.values.specs import TensorSpec, as_partial_shape, shape_fits
from savedmodel.values.tree import Tree, walk_declared


class Variable(VariableOperand):
    """Give a first value, which is copied, or only a shape and a dtype, which take no memory.

    In a `registry`, variables with equal container and shared name are one, and the first value stays.
    """

    def __init__(
        self,
        value: Any = None,
        *,
        shape: Iterable[int] | None = None,
        dtype: DTypeLike | None = None,
        container: str = "",
        shared_name: str | None = None,
        registry: Registry | None = None,
        trainable: bool = True,
    ) -> None:
        if is_tracing():
            raise refusal("a traced method cannot make a Variable. Make it in the module's __init__.")
        sizes: Any = as_partial_shape(shape)
        array = _first_value(value, sizes, dtype)
        if array is not None:
            sizes, dtype = array.shape, array.dtype
        if sizes is None or dtype is None:
            raise DeclarationError("a Variable needs a value, or both a shape and a dtype.")
        if shared_name is None:
            handle = VarHandle.anonymous(dtype, sizes)
        else:
            handle = VarHandle(container, shared_name, dtype, sizes)
        dtypes.stored_type_of(handle.dtype)
        self.cell = Cell(handle) if registry is None else registry.cell(handle)
        self.spec = TensorSpec(handle.shape, handle.dtype)
        """As functions see it. The value may be held narrower."""
        self.container, self.shared_name, self.trainable = container, shared_name, trainable
        self.claimed_name: Key | None = None if shared_name is None else handle.key
        self._place: tuple[ObjectGraph, int] | None = None
        self._is_loaded, self._stored_key = False, None
        with LOCK:
            if array is not None and not self.cell.has_value:
                self.cell.replace(TensorFuture.ready(handle.name, array))

    @classmethod
    def _loaded(
        cls,
        cell: Cell,
        spec: TensorSpec,
        place: tuple[ObjectGraph, int] | None,
        key: str | None,
        **names: Any,
    ) -> Self:
        variable = cls.__new__(cls)
        vars(variable).update(names, cell=cell, spec=spec, claimed_name=None)
        vars(variable).update(_place=place, _is_loaded=True, _stored_key=key)
        return variable

    @property
    def handle(self) -> VarHandle:
        return self.cell.handle

    @property
    def dtype(self) -> DType:
        return self.spec.dtype if is_tracing() else self.cell.handle.dtype

    @property
    def shape(self) -> Shape:
        future = self.cell.future  # a loaded graph may leave the shape open
        return self.cell.handle.shape if future is None else future.shape

    @property
    def name(self) -> str:
        """Its key in `Module.variables`."""
        place = self._locate()
        return (self.shared_name or "unnamed") if place is None else place[0].names[place[1]]

    @property
    def index_path(self) -> IndexPath:
        """The first breadth-first route to it, from the module whose `variables` last listed it."""
        place = self._locate()
        return () if place is None else place[0].paths[place[1]]

    @property
    def exported_names(self) -> tuple[str, ...]:
        """A dotted name for each route to it."""
        place = self._locate()
        return () if place is None else place[0].exported_names(place[1])

    @property
    def checkpoint_key(self) -> str | None:
        """Where it was restored from, or will be saved. None if it is in no checkpoint."""
        if self._is_loaded:
            return self._stored_key
        place = self._locate()
        return None if place is None else place[0].checkpoint_key(place[1])

    def _locate(self) -> tuple[ObjectGraph, int] | None:
        if self._place is not None or self._is_loaded:
            return self._place
        places = [
            (graph, node)
            for graph, leaves in walk_declared(Variable)
            for node, leaf in leaves.items()
            if leaf is self
        ]
        return max(places, key=lambda place: len(place[0].paths[place[1]]), default=None)

    def read(self) -> TensorFuture:
        """The present value, as a read-only array that may still be on its way."""
        if is_tracing():
            raise refusal(
                "this would fix the variable's present value in the graph. Use the variable itself."
            )
        with self._named_in_errors():
            return self.cell.read()

    def numpy(self, timeout: float | None = None) -> Array:
        return self.read().result(timeout)

    def assign(self, value: Any) -> None:
        """Store a copy of `value`, which must have the same shape and cast safely."""
        if is_tracing():
            return self._record("AssignVariableOp", value)
        with self._named_in_errors():
            handle, shape = self.handle, np.shape(value) if None in (self.spec.shape or [None]) else None
            if shape is not None and shape_fits(shape, self.spec.shape):
                handle = VarHandle(handle.container, handle.shared_name, handle.dtype, shape)
            self.cell.replace(TensorFuture.ready(handle.name, checked_copy(handle, value)))

    def assign_add(self, delta: Any) -> None:
        """Atomic, and never waits. It is applied after a pending restore."""
        if is_tracing():
            return self._record("AssignAddVariableOp", delta)
        with self._named_in_errors():
            self.cell.assign_add(delta)

    def assign_sub(self, delta: Any) -> None:
        if is_tracing():
            return self._record("AssignSubVariableOp", delta)
        with self._named_in_errors():
            if self.dtype.kind in "Ob":
                raise MismatchError(f"cannot subtract from {self.handle.name!r}, which is {self.spec}.")
            self.cell.assign_add(np.negative(checked_copy(self.handle, delta, allow_scalar=True)))

    @contextlib.contextmanager
    def _named_in_errors(self) -> Iterator[None]:
        """A handle's name may be random, and users know the variable by its path."""
        try:
            yield
        except CheckpointError as error:
            error.message = error.message.replace(repr(self.handle.name), repr(self.name))
            error.args = (error.message,)
            raise

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        if is_tracing():
            self._traced().__array__()
        return np.array(self.numpy(), self.spec.dtype if dtype is None else dtype, copy=copy)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A private variable with the same value, which costs nothing: no array is changed in place."""
        other = type(self).__new__(type(self))
        if id(self.cell) not in memo:
            memo[id(self.cell)] = Cell(self.handle)
            memo[id(self.cell)].replace(self.cell.future)
        vars(other).update(vars(self), cell=memo[id(self.cell)])
        return other

    def __repr__(self) -> str:
        return f"<Variable {self.name!r} {TensorSpec(self.shape, self.dtype)}>"


def _first_value(value: Any, shape: Iterable[int] | None, dtype: DTypeLike | None) -> Array | None:
    if value is None:
        return None
    try:
        array = dtypes.as_tensor(value)
        return np.array(TensorSpec(shape, array.dtype if dtype is None else dtype).convert(array), order="C")
    except ValueError as error:
        raise MismatchError(f"the first value does not fit the Variable: {str(error).rstrip('.')}.") from None


def place_variables(tree: Tree) -> None:
    """Tell a declared module's variables where they are, and check that no two claim one name."""
    paths: set[str] = set()
    claims: dict[Key, str] = {}
    for node, leaf in tree.leaves.items():
        name = nest.dotted(tree.graph.paths[node])
        if name in paths:
            raise DeclarationError(f"two different objects have the exported name {name!r}. Rename a key.")
        paths.add(name)
        if not isinstance(leaf, Variable):
            continue
        if leaf.claimed_name and claims.setdefault(leaf.claimed_name, name) != name:
            raise DeclarationError(
                f"the variables {claims[leaf.claimed_name]!r} and {name!r} both claim the shared name "
                f"{leaf.shared_name!r} in container {leaf.container!r}. Rename one, or share a registry."
            )
        if not leaf._is_loaded:
            leaf._place = tree.graph, node
