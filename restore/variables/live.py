"""The values that variables have now, for a delta to draw on."""

from collections.abc import Mapping

import numpy as np

from formats.dtypes import Array
from restore.variables.cells import Cell
from restore.variables.store import STORE


def live_arrays(cells: Mapping[str, Cell]) -> dict[str, Array]:
    """Those that have arrived. An array that someone holds is never updated in place."""
    futures = STORE.snapshot(list(cells.values()))
    values = {name: future.peek() for name, future in zip(cells, futures, strict=True) if future is not None}
    return {name: value for name, value in values.items() if isinstance(value, np.ndarray)}
