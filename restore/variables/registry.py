"""Variables by container and shared name."""

import weakref
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from formats.dtypes import Array, dtype_name
from formats.errors import MismatchError, bulleted, nearest
from restore.engine.restore import Restore
from restore.errors import RestoreCancelledError, VariableNotFoundError
from restore.runtime.future import Future, TensorFuture
from restore.runtime.promise import Interest
from restore.runtime.tensors import Tensors
from restore.runtime.threads import LOCK, uninterrupted
from restore.variables import updates
from restore.variables.cells import Cell, atomically
from restore.variables.handles import Key, VarHandle, make_key
from restore.variables.live import live_arrays
from restore.variables.store import STORE, IfExists
from restore.variables.swap import cancel_swap

Reference: TypeAlias = VarHandle | tuple[str, str]


class _Entry:
    def __init__(self, handle: VarHandle) -> None:
        self.handle, self.cell = handle, Cell(handle.name)
        self.is_declared = False  # a module has had its cell, so the registry must keep it
        self.installs = 0  # restores that have found it, and are about to give it a value
        self.claims: weakref.WeakSet[Claim] | None = None


class Claim:
    """One module's use of a registered variable. It lasts until it is given up or dropped."""

    def __init__(self, entry: _Entry) -> None:
        self._entry = entry
        self.cell, self.handle = entry.cell, entry.handle

    def give_up(self, own: Future[Any] | None) -> bool:
        """Returns whether others need `own`, the future that this module put there and means to cancel.

        If not, the variable fails at once, so that a module which is loading now reads it for itself.
        """
        cancelled = TensorFuture(self.handle.name, own.spec) if isinstance(own, TensorFuture) else None
        if cancelled:
            cancelled.set_exception(RestoreCancelledError("the restore was cancelled."))

        def leave() -> bool:
            assert self._entry.claims is not None
            self._entry.claims.discard(self)
            if not self._entry.claims and own and not own.done() and self.cell.future is own:
                self.cell.publish(cancelled)
            return bool(self._entry.claims)

        return atomically(leave)


class Registry:
    """Safe to use from any thread and any loop. No method waits for a read."""

    def __init__(self) -> None:
        self._entries: dict[Key, _Entry] = {}

    def read(self, variable: Reference) -> TensorFuture:
        return self._futures([variable])[0][1]

    def snapshot(self, handles: Iterable[Reference] | None = None) -> Tensors:
        """All the variables, or the given ones, at one instant, by handle name."""
        found = self._futures(None if handles is None else list(handles))
        named = {handle.name: future for handle, future in found}
        if len(named) < len(found):
            [(name, _)] = Counter(handle.name for handle, _ in found).most_common(1)
            raise MismatchError(f"two variables have the joined name {name!r}. Snapshot them separately.")
        # Waiting for every variable changes no priority, so that a later reader of one can still go first.
        is_subset = handles is not None and len(found) < len(self._entries)
        return Tensors(named, interest=Interest.FIRST if is_subset else Interest.WAIT)

    def assign(self, variable: Reference, value: Any) -> None:
        """Create or replace a variable. This wins over a pending restore that is no swap."""
        handle = variable if isinstance(variable, VarHandle) else self._find(variable).handle
        future = TensorFuture.ready(handle.name, updates.checked_copy(handle, value))
        atomically(lambda: self._register([handle])[0].cell.replace(future))

    def assign_add(self, variable: Reference, delta: Any) -> None:
        """Atomic, and never waits. It is applied after a pending restore, and fails with it."""
        entry = self._find(variable)
        updates.assign_add(entry.cell, entry.handle, delta)

    def remove(self, variable: Reference) -> None:
        entry = self._find(variable)
        atomically(lambda: self._remove(entry))

    @uninterrupted
    def _remove(self, entry: _Entry) -> None:
        cancel_swap(entry.cell)
        entry.cell.replace(None)
        self._forget_if_unused(entry)

    def _forget_if_unused(self, entry: _Entry) -> None:
        is_unused = entry.cell.future is None and not (entry.is_declared or entry.installs)
        if is_unused and self._entries.get(entry.handle.key) is entry:
            del self._entries[entry.handle.key]

    def __contains__(self, variable: Reference) -> bool:
        entry = self._entries.get(_key(variable))
        return entry is not None and entry.cell.future is not None

    def __repr__(self) -> str:
        return f"<Registry of {len(self._valued()):,} variables>"

    def _register(self, handles: Sequence[VarHandle]) -> list[_Entry]:
        """Under `atomically`: the entries of these names, made empty where there are none."""
        found, problems = [], []
        for handle in handles:
            entry = self._entries.get(handle.key)
            if entry and (problem := _difference(entry.handle, handle)):
                if entry.cell.has_value or entry.is_declared or entry.installs:
                    problems.append(problem)
                entry = None
            found.append(entry or _Entry(handle))
        if problems:
            raise MismatchError(
                f"a variable keeps its dtype and shape until it is removed:{bulleted(problems)}"
            )
        self._entries.update((entry.handle.key, entry) for entry in found)
        return found

    def _valued(self) -> list[_Entry]:
        return [entry for entry in self._entries.copy().values() if entry.cell.future is not None]

    def _futures(self, variables: Sequence[Reference] | None) -> list[tuple[VarHandle, TensorFuture]]:
        wanted = None if variables is None else list(dict.fromkeys(map(self._find, variables)))
        with LOCK:
            entries = self._valued() if wanted is None else wanted
            futures: list[Any] = STORE.snapshot([entry.cell for entry in entries])
        if None in futures:  # removed since it was found
            return self._futures(variables)
        return [(entry.handle, future) for entry, future in zip(entries, futures, strict=True)]

    def _find(self, variable: Reference) -> _Entry:
        key = _key(variable)
        entry = self._entries.get(key)
        if entry is None or entry.cell.future is None:
            hint = nearest(key[1], [each.handle.shared_name for each in self._valued()])
            raise VariableNotFoundError(
                f"no variable {key[1]!r} in container {key[0]!r}{hint}. Restore or assign it first."
            )
        if isinstance(variable, VarHandle) and (problem := _difference(entry.handle, variable)):
            raise MismatchError(f"{problem}.")
        return entry


def claim(registry: Registry, handle: VarHandle) -> Claim:
    """The storage that all users of this name share. From now on it keeps its dtype and shape."""

    def register() -> Claim:
        [entry] = registry._register([handle])
        entry.is_declared, entry.claims = True, entry.claims or weakref.WeakSet()
        entry.claims.add(made := Claim(entry))
        return made

    return atomically(register)


def live_values(registry: Registry, handles: Sequence[VarHandle]) -> dict[str, Array]:
    """By handle name, the arrays that those variables have now."""
    entries = {handle.name: registry._entries.get(handle.key) for handle in handles}
    return live_arrays({name: entry.cell for name, entry in entries.items() if entry})


def install(
    registry: Registry, restore: Restore, handles: Sequence[VarHandle], if_exists: IfExists
) -> Tensors:
    """Start a restore whose results are named as `handles` are, and register all of them or none."""
    entries: list[_Entry] = []

    def reserve() -> None:
        for entry in registry._register(handles):
            entry.installs += 1
            entries.append(entry)

    try:
        atomically(reserve)
        values = {x.cell: restore.tensors[each.name] for x, each in zip(entries, handles, strict=True)}
        return STORE.install(restore, values, if_exists)
    except BaseException:
        restore.abandon()
        raise
    finally:
        with LOCK:
            for entry in entries:
                entry.installs -= 1
                registry._forget_if_unused(entry)


def _key(variable: Reference) -> Key:
    if isinstance(variable, VarHandle):
        return variable.key
    if not isinstance(variable, tuple) or len(variable) != 2:
        raise TypeError(f"expected a VarHandle or (container, shared_name), not {variable!r}")
    return make_key(*variable)


def _difference(registered: VarHandle, given: VarHandle) -> str | None:
    if (registered.dtype, registered.shape) == (given.dtype, given.shape):
        return None
    return (
        f"{given.name!r} is registered as {dtype_name(registered.dtype)} of shape {registered.shape}, "
        f"not {dtype_name(given.dtype)} of shape {given.shape}"
    )
