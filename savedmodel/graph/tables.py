"""Lookup tables. A table's contents never change: an update makes new ones, as it does for a variable."""

import itertools
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from formats.dtypes import OBJECT, Array, DType, Shape
from formats.errors import UnsupportedError
from restore import TensorFuture
from savedmodel.graph.body import Node
from savedmodel.graph.executor import Frame
from savedmodel.graph.resources import Resource
from savedmodel.graph.stateful import StatefulOp, fixed
from savedmodel.ops.op import Kernel

_WHOLE_LINE, _LINE_NUMBER = -2, -1


class Table:
    def __init__(self, keys: Array, values: Array, *, mutable: bool, filled: bool = True) -> None:
        if keys.ndim != 1 or keys.shape != values.shape[:1]:
            raise ValueError(f"keys of shape {keys.shape} do not match values of shape {values.shape}")
        self.keys, self.values, self.mutable = keys, values, mutable
        self._is_ready = filled or mutable

    @classmethod
    def declared_by(cls, node: Node) -> "Table":
        value_shape: Shape = node.attr("value_shape", ())
        keys, values = (
            np.empty(0, node.attr("key_dtype")),
            np.empty((0, *value_shape), node.attr("value_dtype")),
        )
        return cls(keys, values, mutable="Mutable" in node.op, filled=False)

    @cached_property
    def rows(self) -> dict[Any, int]:
        """The last row of each key."""
        return dict(zip(self.keys.tolist(), itertools.count()))

    def find(self, keys: Any, default: Any) -> Array:
        if not self._is_ready:
            raise ValueError("the table is not initialized: the model's init op does not fill it")
        keys = np.asarray(keys, self.keys.dtype)
        listed = map(self.rows.get, keys.ravel().tolist(), itertools.repeat(-1))
        rows = np.fromiter(listed, np.intp, keys.size).reshape(keys.shape)
        result = np.empty(keys.shape + self.values.shape[1:], self.values.dtype)
        result[...] = default
        found = rows >= 0
        result[found] = self.values[rows[found]]
        return result

    def holding(self, keys: Any, values: Any, *, keep: bool = False) -> "Table":
        """A table like this one with these entries, and with `keep` the present ones too."""
        keys = np.array(keys, self.keys.dtype).ravel()
        values = np.array(values, self.values.dtype).reshape(keys.size, *self.values.shape[1:])
        if keep:
            keys, values = np.concatenate([self.keys, keys]), np.concatenate([self.values, values])
        table = Table(keys, values, mutable=self.mutable)
        if len(table.rows) == keys.size:
            return table
        if not self.mutable and (clashes := table.find(keys, values) != values).any():
            raise ValueError(f"a static table is given two values for the key {keys[clashes][0]!r}")
        return table.taking(list(table.rows.values()))

    def taking(self, rows: list[int]) -> "Table":
        return Table(self.keys[rows], self.values[rows], mutable=self.mutable)


class Ready(NamedTuple):
    table: Table

    def result(self, timeout: float | None = None) -> Table:
        return self.table


class RestoringTable:
    """A table whose entries are still being read from the checkpoint."""

    def __init__(self, empty: Table, keys: TensorFuture, values: TensorFuture) -> None:
        self._empty, self.futures = empty, (keys, values)
        self._table: Table | None = None

    def result(self, timeout: float | None = None) -> Table:
        if self._table is None:
            self._table = self._empty.holding(*(future.result(timeout) for future in self.futures))
        return self._table


def _find(frame: Frame, handle: Resource, keys: Any, default: Any) -> Any:
    return frame.read(handle).find(keys, default)


def _size(frame: Frame, handle: Resource) -> Any:
    return np.int64(frame.read(handle).keys.size)


def _export(frame: Frame, handle: Resource) -> Any:
    table = frame.read(handle)
    return table.keys.copy(), table.values.copy()


def _import(frame: Frame, handle: Resource, keys: Any, values: Any) -> None:
    frame.write(handle, frame.read(handle).holding(keys, values))


def _insert(frame: Frame, handle: Resource, keys: Any, values: Any) -> None:
    frame.write(handle, frame.read(handle).holding(keys, values, keep=True))


def _remove(frame: Frame, handle: Resource, keys: Any) -> None:
    table = frame.read(handle)
    gone = set(np.asarray(keys, table.keys.dtype).ravel().tolist())
    frame.write(handle, table.taking([row for key, row in table.rows.items() if key not in gone]))


def _from_text_file(node: Node) -> Kernel:
    key_index, value_index = node.attr("key_index"), node.attr("value_index")
    size, delimiter, offset = (
        node.attr("vocab_size", -1),
        node.attr("delimiter", b"\t"),
        node.attr("offset", 0),
    )

    def column(lines: list[bytes], index: int, dtype: DType) -> Any:
        if index == _LINE_NUMBER:
            return np.arange(offset, offset + len(lines))
        texts = lines if index == _WHOLE_LINE else [line.split(delimiter)[index] for line in lines]
        parse: Callable[[bytes], Any] = bytes if dtype == OBJECT else float if dtype.kind == "f" else int
        return list(map(parse, texts))

    def run(frame: Frame, handle: Resource, filename: Any) -> None:
        name = np.asarray(filename, object).item()
        if name not in frame.assets:
            raise UnsupportedError(f"{node} would read {name!r}, which is not one of the model's assets.")
        lines = frame.assets[name].replace(b"\r", b"").split(b"\n")
        if not lines[-1]:
            lines.pop()
        if not lines:
            raise ValueError(f"{name!r} is empty. Copy the model again")
        if len(lines) < size:
            raise ValueError(f"{name!r} has {len(lines):,} lines, but the table needs {size:,}")
        lines = lines if size < 0 else lines[:size]
        if b"" in lines:
            raise ValueError(f"line {lines.index(b'') + 1:,} of {name!r} is empty")
        table = frame.read(handle)
        keys, values = (
            column(lines, key_index, table.keys.dtype),
            column(lines, value_index, table.values.dtype),
        )
        frame.write(handle, table.holding(keys, values))

    return run


_OPS = {
    "LookupTableFind": StatefulOp(fixed(_find)),
    "LookupTableSize": StatefulOp(fixed(_size)),
    "LookupTableExport": StatefulOp(fixed(_export), outputs=("keys", "values")),
    "LookupTableImport": StatefulOp(fixed(_import), writes=True),
    "LookupTableInsert": StatefulOp(fixed(_insert), writes=True),
    "LookupTableRemove": StatefulOp(fixed(_remove), writes=True),
    "InitializeTable": StatefulOp(fixed(_import), writes=True),
    "InitializeTableFromTextFile": StatefulOp(_from_text_file, writes=True),
}
TABLE_OPS = {name + version: row for name, row in _OPS.items() for version in ("", "V2")}
