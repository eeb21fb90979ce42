"""A tree of variables and exported functions, whether it was declared in Python or loaded from a file."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any, Generic, Protocol, Self, SupportsIndex, TypeVar, Unpack

from formats.errors import CheckpointError, UnsupportedError, nearest
from restore import Tensors, VariableNotFoundError
from restore.interface import Cell, IfExists, Policy, Rename, RestoreOptions, Source
from savedmodel.core.copying import with_one_version
from savedmodel.core.function import METHODS_ATTRIBUTE, ExportedMethod, Function
from savedmodel.core.mlir import to_mlir
from savedmodel.core.restoring import Restorer
from savedmodel.core.signatures import DEFAULT_SIGNATURE, flatten_trace
from savedmodel.core.state import snapshot
from savedmodel.core.tracer import is_tracing, refusal
from savedmodel.core.variable import Variable, place_variables
from savedmodel.errors import DeclarationError, FunctionNotFoundError
from savedmodel.values.nest import IndexPath
from savedmodel.values.tree import Owner, Tree, note_holder, walk

_Member = TypeVar("_Member")
_traced_by: "weakref.WeakKeyDictionary[Cell, MutableMapping[int, Module]]" = weakref.WeakKeyDictionary()


class Members(Mapping[str, _Member], Generic[_Member]):
    """Lists each member once, under its first name. An alias or an index path finds it too."""

    def __init__(
        self,
        named: Mapping[str, _Member],
        noun: str,
        error: type[CheckpointError],
        find: Callable[[Any], _Member | None] = lambda _: None,
    ) -> None:
        self._named, self._noun, self._error, self._find = named, noun, error, find

    def _lookup(self, key: Any) -> _Member | None:
        if isinstance(key, str) and key in self._named:
            return self._named[key]
        return self._find(key) if isinstance(key, str | tuple) else None

    def __getitem__(self, key: str | IndexPath) -> _Member:
        if (found := self._lookup(key)) is None:
            listed = f" Choose from {list(self._named)}." if 0 < len(self._named) <= 20 else ""
            hint = "" if listed else nearest(str(key), self._named)
            raise self._error(f"the module has no {self._noun} {key!r}{hint}.{listed}")
        return found

    def __contains__(self, key: object) -> bool:
        return self._lookup(key) is not None

    def __iter__(self) -> Iterator[str]:
        return iter(self._named)

    def __len__(self) -> int:
        return len(self._named)

    def __repr__(self) -> str:
        return repr(dict(self._named))


class Loaded(Protocol):
    """What a module asks of the files that it was loaded from."""

    path: str
    parsed: Any
    signatures: dict[str, Function]
    members: dict[str, Members[Any]]

    def restoring(self) -> Tensors: ...

    def close(self) -> None: ...


class Module(Owner):
    """Subclass it, and keep variables in attributes, lists, tuples, dicts and submodules.

    A subclass need not call `super().__init__()`.
    """

    tags: Any = frozenset({"serve"})
    """Of the meta graph that it was loaded from. A declared module is always saved as "serve"."""

    _origin: Loaded | None = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for name, value in vars(cls).items():
            if isinstance(value, ExportedMethod):
                for each in (name, *value.names):
                    _check_free(each)
        if "__init__" in vars(cls):
            cls.__init__ = _noting_holder(cls.__init__)  # type: ignore[method-assign]

    def __setattr__(self, name: str, value: Any) -> None:
        _check_free(name)
        if is_tracing() and isinstance(held := vars(self).get(name), Variable) and value is not held:
            raise refusal(f"this replaces the variable itself. Write self.{name}.assign(value).")
        if self._origin is not None and walk([value], (Variable, Function)).leaves:
            raise DeclarationError(
                f"a loaded module cannot gain {name!r}. Declare a Module that holds them both."
            )
        before = vars(self).get(name)
        super().__setattr__(name, value)
        if before is not value and (user := _left_behind(before)):
            super().__setattr__(name, before)
            raise DeclarationError(
                f"an exported method of {type(user).__name__} was traced with the variables of {name!r}, and "
                "would go on using them. Change them with `assign` or `restore`, or make a new module."
            )
        note_holder(self, [value], Variable)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        recipe = super().__reduce_ex__(protocol)
        with contextlib.suppress(DeclarationError):  # such a module cannot be swapped either
            return with_one_version((each.cell for each in walk(self, Variable).leaves.values()), recipe)
        return recipe

    def __getstate__(self) -> dict[str, Any]:
        """A copy traces its methods anew, since these use this module's variables."""
        if self._origin is not None:
            raise UnsupportedError(
                "a loaded module cannot be copied or pickled. Load it again, after savedmodel.save if its "
                "variables have changed. Processes can share one through `savedmodel serve`.",
                path=self._origin.path,
            )
        return {name: value for name, value in vars(self).items() if name != METHODS_ATTRIBUTE}

    def _owned(self) -> Iterable[tuple[str, Any]]:
        owned = Module.__getstate__(self)
        for name, member in _class_attributes(type(self)).items():
            if name in vars(self):
                continue
            if isinstance(member, Variable):
                raise DeclarationError(
                    f"the variable {name!r} belongs to the class {type(self).__name__}, so no checkpoint "
                    f"would hold it. Set self.{name} in __init__."
                )
            for exported in member.names if isinstance(member, ExportedMethod) else ():
                if exported in owned:
                    raise DeclarationError(f"{type(self).__name__} has two members named {exported!r}.")
                owned[exported] = member.__get__(self)
        return owned.items()

    @property
    def variables(self) -> Members[Variable]:
        """By dotted path; in a model with no object graph, by shared name or node name."""
        return self._members(Variable, "variable", VariableNotFoundError)

    @property
    def functions(self) -> Members[Function]:
        return self._members(Function, "function", FunctionNotFoundError)

    @property
    def signatures(self) -> Members[Function]:
        """Flat functions, which take keywords and give a dict."""
        named = signatures_of(tree_of(self)) if self._origin is None else self._origin.signatures
        return Members(named, "signature", FunctionNotFoundError)

    def _members(self, kind: type[_Member], noun: str, error: type[CheckpointError]) -> Members[_Member]:
        if self._origin is not None and noun in self._origin.members:
            return self._origin.members[noun]
        graph, leaves = tree_of(self)
        own: dict[int | None, _Member] = {
            node: leaf for node, leaf in leaves.items() if isinstance(leaf, kind)
        }
        named = {name: own[node] for node, name in graph.names.items() if node in own}
        members = Members(named, noun, error, lambda key: own.get(graph.find(key)))
        if self._origin is not None:
            self._origin.members[noun] = members
        return members

    @property
    def restoring(self) -> Tensors:
        """The present values of the variables that `load` started on; for a declared module, of all."""
        if self._origin is not None:
            return self._origin.restoring()
        return Tensors(snapshot({name: each.cell for name, each in self.variables.items()}))

    def restore(
        self,
        path: Source,
        *,
        subtree: str | None = None,
        rename: Rename | None = None,
        allow_missing: bool = False,
        allow_extra: bool = False,
        narrow: bool = False,
        truncate: bool = False,
        if_exists: IfExists = "replace",
        **options: Unpack[RestoreOptions],
    ) -> Tensors:
        """Check a checkpoint of any format against the variables, and return while it is being read.

        A mismatch changes nothing. Calls wait for the new values; with `if_exists="swap"` they get the old
        ones until all have passed.
        """
        policy = Policy(allow_missing, allow_extra, narrow, truncate)
        return Restorer(self, policy, options, subtree=subtree, rename=rename).start(path, if_exists)

    async def restore_async(
        self,
        path: Source,
        *,
        subtree: str | None = None,
        rename: Rename | None = None,
        allow_missing: bool = False,
        allow_extra: bool = False,
        narrow: bool = False,
        truncate: bool = False,
        if_exists: IfExists = "replace",
        **options: Unpack[RestoreOptions],
    ) -> Tensors:
        """`restore`, with the index read off the loop. If it is cancelled, nothing changes."""
        policy = Policy(allow_missing, allow_extra, narrow, truncate)
        restorer = Restorer(self, policy, options, subtree=subtree, rename=rename)
        return await restorer.start_async(path, if_exists)

    def to_mlir(self) -> str:
        """The module's interface in the `tf_saved_model` dialect, without weights."""
        return to_mlir(tree_of(self), {} if self._origin is None else self._origin.signatures)

    def close(self) -> None:
        """Cancel what `load` has not yet read, and close its files. What has arrived stays usable."""
        if self._origin is not None:
            self._origin.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return super().__repr__() if self._origin is None else f"<Module loaded from {self._origin.path!r}>"


def note_traced(module: Module, cells: Iterable[Cell]) -> None:
    """Remember that a graph of this module has bound the variables of these cells."""
    for cell in cells:
        _traced_by.setdefault(cell, weakref.WeakValueDictionary())[id(module)] = module


def _left_behind(replaced: Any) -> Module | None:
    """A module whose graph has bound one of the variables in `replaced`, and that holds it no longer."""
    if not _traced_by or not isinstance(replaced, Variable | Module | Mapping | list | tuple):
        return None
    held: dict[int, set[Cell]] = {}
    with contextlib.suppress(DeclarationError):  # then no trace has reached them
        for variable in walk([replaced], Variable).leaves.values():
            for key, user in list(_traced_by.get(variable.cell, {}).items()):
                if key not in held:
                    held[key] = {each.cell for each in walk(user, Variable).leaves.values()}
                if variable.cell not in held[key]:
                    return user
    return None


def _noting_holder(initialize: Callable[..., None]) -> Callable[..., None]:
    """A variable that `__init__` appends to a list passes through no `__setattr__`."""

    @functools.wraps(initialize)
    def run(self: Module, /, *args: Any, **kwargs: Any) -> None:
        initialize(self, *args, **kwargs)
        note_holder(self, vars(self).values(), Variable)

    return run


def _class_attributes(kind: type[Module]) -> dict[str, Any]:
    # Module's own attributes are many, and none of them is exported.
    bases = [each for each in reversed(kind.__mro__) if each not in Module.__mro__]
    return {name: value for each in bases for name, value in vars(each).items()}


def _check_free(name: str) -> None:
    if name != "tags" and hasattr(Module, name) and not name.startswith("__"):
        raise DeclarationError(f"{name!r} is one of Module's own names. Choose another.")


def tree_of(module: Module) -> Tree:
    """The module's variables and functions as they are now. Variables that share a cell are one."""
    if module._loaded_tree is not None:
        return module._loaded_tree
    tree = walk(module, (Variable, Function), lambda each: getattr(each, "cell", each))
    place_variables(tree)
    for node, leaf in tree.leaves.items():
        if isinstance(leaf, Function) and leaf.python_function is not None:
            leaf._place = tree.graph, node
    return tree


def signatures_of(tree: Tree) -> dict[str, Function]:
    """A declared module has one for each name of each function, and the only function's is the default."""
    functions = {node: leaf for node, leaf in tree.leaves.items() if isinstance(leaf, Function)}
    named = {tree.graph.names[node]: leaf for node, leaf in functions.items()}
    named |= {
        str(label): functions[node] for label, node in tree.graph.children[0].items() if node in functions
    }
    if len(functions) == 1:
        named.setdefault(DEFAULT_SIGNATURE, *functions.values())
    return {name: function._reshaped(name, flatten_trace) for name, function in named.items()}
