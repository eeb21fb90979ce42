"""Makes a copy or a pickle of a module hold one version of its variables.

Python copies the variables one by one, and a swap may fall between two. So a module's recipe opens with a
snapshot of them all, which settles the values of the copies before any variable is reached.
"""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

from restore import TensorFuture
from restore.interface import STORE, Cell
from savedmodel.core.state import snapshot

_pinned: weakref.WeakSet[Cell] = weakref.WeakSet()


def with_one_version(cells: Iterable[Cell], recipe: Any) -> Any:
    """`recipe` is what `__reduce_ex__` would give."""
    if isinstance(recipe, str):
        return recipe
    make, arguments, *rest = recipe
    return _rebuild, (_Version(cells), make, arguments), *rest


def _rebuild(version: object, make: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    return make(*arguments)


class _Version:
    """An outer module's comes first, and so wins over those of the modules inside it."""

    def __init__(self, cells: Iterable[Cell]) -> None:
        self._futures = snapshot({cell: cell for cell in cells})

    def __deepcopy__(self, memo: dict[int, Any]) -> None:
        for cell, future in self._futures.items():
            memo.setdefault(id(cell), Cell(cell.name, future))

    def __reduce__(self) -> tuple[Any, ...]:
        return _pin, ([(cell, future.result()) for cell, future in self._futures.items()],)


def _pin(values: list[tuple[Cell, Any]]) -> None:
    STORE.assign(
        {cell: TensorFuture.ready(cell.name, array) for cell, array in values if cell not in _pinned}
    )
    _pinned.update(cell for cell, _ in values)
