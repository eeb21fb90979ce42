"""A module's variable, whether it was declared in Python or loaded from a file."""

import contextlib
import copy
from collections.abc import Iterable, Iterator
from typing import Any, Self

import numpy as np

from formats import dtypes
from formats.dtypes import Array, DType, DTypeLike, Shape
from formats.errors import CheckpointError, MismatchError
from restore import Registry, TensorFuture, VarHandle
from restore.errors import no_value
from restore.interface import STORE, Cell, Claim, claim, updates
from savedmodel.core.operand import VariableOperand
from savedmodel.core.tracer import is_tracing, refusal
from savedmodel.errors import DeclarationError
from savedmodel.values import nest
from savedmodel.values.nest import IndexPath
from savedmodel.values.object_graph import ObjectGraph
from savedmodel.values.specs import TensorSpec, as_partial_shape, shape_fits
from savedmodel.values.tree import Tree, trees_above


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
        self._attach(handle, registry)
        self.spec = TensorSpec(handle.shape, handle.dtype)
        """The dtype and shape that graphs declare. The stored array may be narrower."""
        self.container, self.shared_name, self.trainable = container, shared_name, trainable
        self.claimed_name: tuple[str, str] | None = None if shared_name is None else handle.key
        self._place: tuple[ObjectGraph, int] | None = None
        self._is_loaded, self._stored_key = False, None
        if array is not None:
            STORE.assign({self.cell: TensorFuture.ready(handle.name, array)}, only_if_unset=True)

    def _attach(self, handle: VarHandle, registry: Registry | None) -> None:
        self._claim: Claim | None = None if registry is None else claim(registry, handle)
        self.cell = self._claim.cell if self._claim else Cell(handle.name)
        self.handle = self._claim.handle if self._claim else handle

    @classmethod
    def _loaded(
        cls,
        handle: VarHandle,
        registry: Registry | None,
        spec: TensorSpec,
        place: tuple[ObjectGraph, int] | None,
        key: str | None,
        **names: Any,
    ) -> Self:
        variable = cls.__new__(cls)
        variable._attach(handle, registry)
        vars(variable).update(names, spec=spec, claimed_name=None)
        vars(variable).update(_place=place, _is_loaded=True, _stored_key=key)
        return variable

    @property
    def dtype(self) -> DType:
        return self.spec.dtype if is_tracing() else self.handle.dtype

    @property
    def shape(self) -> Shape:
        future = self._future()  # a loaded graph may leave the shape open
        return self.handle.shape if future is None else future.shape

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
            for graph, leaves in trees_above(self)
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
        if (future := self._future()) is None:
            raise self._no_value()
        return future

    def _future(self) -> TensorFuture | None:
        return STORE.snapshot([self.cell])[0]  # type: ignore[return-value]

    def _no_value(self) -> CheckpointError:
        return no_value(self.name)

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
            STORE.assign({self.cell: TensorFuture.ready(handle.name, updates.checked_copy(handle, value))})

    def assign_add(self, delta: Any) -> None:
        """Atomic, and never waits. It is applied after a pending restore."""
        if is_tracing():
            return self._record("AssignAddVariableOp", delta)
        with self._named_in_errors():
            updates.assign_add(self.cell, self.handle, delta)

    def assign_sub(self, delta: Any) -> None:
        if is_tracing():
            return self._record("AssignSubVariableOp", delta)
        with self._named_in_errors():
            if self.dtype.kind in "Ob":
                raise MismatchError(f"cannot subtract from {self.handle.name!r}, which is {self.spec}.")
            negated = np.negative(updates.checked_copy(self.handle, delta, allow_scalar=True))
            updates.assign_add(self.cell, self.handle, negated)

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
        """A private variable with the same value, which costs nothing: a shared array never changes."""
        other = type(self).__new__(type(self))
        vars(other).update(self.__getstate__(), cell=copy.deepcopy(self.cell, memo))
        return other

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_claim": None}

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
    claims: dict[tuple[str, str], str] = {}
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
