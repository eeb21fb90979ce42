"""Values that depend on variables alone, such as a batch normalization's scale and shift.

Each is computed once for each version of its variables, and is dropped with that version. Only small ones are
kept, so weights are never held twice.
"""

import weakref
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from formats.dtypes import Array
from savedmodel.graph.compiling.layout import Operation
from savedmodel.graph.compiling.regions import Region, grouped
from savedmodel.ops.op import Kernel

READ, WIDEN = "ReadVariableOp", "Widen"
"""The `Operation.op` of reading a variable as it is held, and of casting that to its declared dtype."""

_MOST_VECTOR_BYTES, _MOST_MATRIX_BYTES = 64 << 10, 1 << 10


class Memo:
    """Remembers a kernel's results by the identity of its input arrays, which never change.

    It takes no lock: two calls that miss at once compute the same value.
    """

    def __init__(self, compute: Kernel) -> None:
        self._compute = compute
        self._kept: dict[tuple[int, ...], tuple[Array, list[weakref.ref[Array]]]] = {}

    @property
    def nbytes(self) -> int:
        return sum(value.nbytes for value, _ in self._kept.copy().values())

    def run(self, *inputs: Any) -> Any:
        key = tuple(map(id, inputs))
        if (known := self._kept.get(key)) is not None:
            return known[0]
        value = self._compute(*inputs)
        if not _is_small(value) or not all(isinstance(each, np.ndarray) for each in inputs):
            return value
        value = np.array(value)  # a copy, since a view would keep its variable alive
        value.flags.writeable = False
        # An array's callback runs before its id can be given to another. Ctrl-C could skip one in Python.
        forget = partial(self._kept.pop, key)
        self._kept[key] = value, [weakref.ref(each, forget) for each in inputs]
        return value


def _is_small(value: Any) -> bool:
    """A value for each channel is small. A matrix of weights is not, unless it is tiny."""
    if not isinstance(value, np.ndarray | np.generic) or value.dtype.hasobject:
        return False
    return value.nbytes <= (_MOST_VECTOR_BYTES if value.size in value.shape else _MOST_MATRIX_BYTES)


def memoize(
    operations: Sequence[Operation], constants: Mapping[int, Any], results: Sequence[int]
) -> tuple[list[Operation], list[Memo]]:
    """The operations, with a memo in place of each group that depends only on variables and constants."""
    steady, derived, feeds_derived = set(constants), set[int](), set[int]()
    for each in operations:
        if each.op == READ:
            steady.update(each.outputs)
        elif each.op and not each.plural and steady.issuperset(each.inputs):
            steady.update(each.outputs)
            if each.op != WIDEN:
                derived.update(each.outputs)
                feeds_derived.update(each.inputs)
    # Widening alone is not worth a memo: mostly it does nothing, and a narrow weight is meant to stay narrow.
    derived.update(
        each.outputs[0] for each in operations if each.op == WIDEN and each.outputs[0] in feeds_derived
    )

    rewritten, memos = [], []
    for item in grouped(operations, results, lambda each: not derived.isdisjoint(each.outputs)):
        if isinstance(item, Region):
            inputs = item.inputs(but=constants)
            memos.append(Memo(item.as_kernel(inputs, constants)))
            item = item.replaced(memos[-1].run, inputs)
        rewritten.append(item)
    return rewritten, memos
