"""Lookup tables and their ops. A table never changes: an update makes a new one, as for a variable."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from formats.dtypes import OBJECT, Array, DType, Shape
from formats.errors import UnsupportedError
from savedmodel.graph.body import Node
from savedmodel.graph.executor import Frame
from savedmodel.graph.resources import Resource
from savedmodel.graph.state.stateful import StatefulOp, fixed
from savedmodel.graph.state.table_entries import TableEntries
from savedmodel.ops.common import zeros
from savedmodel.ops.op import Kernel
from savedmodel.ops.text.hashing import combined, murmur

_WHOLE_LINE, _LINE_NUMBER = -2, -1


class Table:
    """`keys` and `values` are the two tensors that a checkpoint holds, and `holding` takes them back."""

    def __init__(self, keys: Array, values: Array, *, mutable: bool) -> None:
        """The arrays are empty, and give the dtypes and shapes of a key and a value."""
        self.mutable = mutable
        self._no_keys, self._no_values = keys, values
        self._entries = TableEntries.of(keys, values)
        self._is_ready = mutable

    @staticmethod
    def declared_by(node: Node, inputs: Sequence[Array] = ()) -> "Table":
        """An empty table. `inputs` are the values of the node's inputs, which only a dense table has."""
        value_shape: Shape = node.attr("value_shape", ())
        values = np.empty((0, *value_shape), node.attr("value_dtype"))
        if "Dense" not in node.op:
            return Table(np.empty(0, node.attr("key_dtype")), values, mutable="Mutable" in node.op)
        count, load = node.attr("initial_num_buckets", 1 << 17), node.attr("max_load_factor", 0.8)
        if not inputs or not 0 < load < 1 or count < 1 or count & count - 1:
            raise node.damaged("lacks its empty key, or has an impossible number of buckets or load factor")
        return DenseTable(np.stack(inputs), values, count, load)

    def __len__(self) -> int:
        return len(self._entries)

    @property
    def keys(self) -> Array:
        return self._stored()[0]

    @property
    def values(self) -> Array:
        return self._stored()[1]

    def find(self, keys: Any, default: Any) -> Array:
        if not self._is_ready:
            raise ValueError("the table is not initialized: the model's init op does not fill it")
        rows, value_shape = self._key_rows(keys), self._no_values.shape[1:]
        batch = np.shape(keys)[: np.ndim(keys) - (rows.ndim - 1)]
        result = np.empty(batch + value_shape, self._no_values.dtype)
        result[...] = default
        self._entries.find(rows, result.reshape(len(rows), *value_shape))
        return result

    def holding(self, keys: Any, values: Any) -> Self:
        """A table like this one with only these entries."""
        keys, values = self._rows(keys, values)
        table = self._with(TableEntries.of(keys, values))
        if (
            not self.mutable
            and len(table) < len(keys)
            and (clash := table.find(keys, values) != values).any()
        ):
            raise ValueError(f"a static table is given two values for the key {keys[clash][0]!r}")
        return table

    def inserting(self, keys: Any, values: Any) -> Self:
        return self._with(self._changing().inserting(*self._rows(keys, values)))

    def removing(self, keys: Any) -> Self:
        return self._with(self._changing().removing(self._key_rows(keys).copy()))

    def _stored(self) -> tuple[Array, Array]:
        return self._entries.arrays()

    def _changing(self) -> TableEntries:
        if not self.mutable:
            raise ValueError("a static table cannot be changed")
        return self._entries

    def _key_rows(self, keys: Any) -> Array:
        keys, key_shape = np.asarray(keys, self._no_keys.dtype), self._no_keys.shape[1:]
        if keys.shape[keys.ndim - len(key_shape) :] != key_shape:
            raise ValueError(f"keys of shape {keys.shape} do not end in the table's key shape {key_shape}")
        rows: Array = keys.reshape(-1, *key_shape)
        return rows

    def _rows(self, keys: Any, values: Any) -> tuple[Array, Array]:
        """Copies, with one row for each entry."""
        keys, like = self._key_rows(keys).copy(), self._no_values
        return keys, np.array(values, like.dtype).reshape(len(keys), *like.shape[1:])

    def _with(self, entries: TableEntries) -> Self:
        table = copy.copy(self)
        table._entries, table._is_ready = entries, True
        return table


class DenseTable(Table):
    """TensorFlow's open-addressed table, whose keys may be vectors.

    It stores its buckets, and TensorFlow finds a key only in the bucket where its own probing leads. Free
    buckets hold a marker: the empty key, or the deleted key.
    """

    def __init__(self, markers: Array, values: Array, bucket_count: int, most_load: float) -> None:
        super().__init__(markers[:0], values, mutable=True)
        self._markers = markers.reshape(len(markers), -1)
        self._bucket_count, self._most_load = bucket_count, most_load
        self._buckets: tuple[Array, Array] | None = None

    def holding(self, keys: Any, values: Any) -> Self:
        keys, values = np.array(keys, self._no_keys.dtype), np.array(values, self._no_values.dtype)
        if not len(keys) or len(keys) & len(keys) - 1 or len(keys) != len(values):
            raise ValueError(f"keys of shape {keys.shape} are not the buckets of a dense table")
        taken = ~self._is_marker(keys)
        table = super().holding(keys[taken].reshape(-1, *self._no_keys.shape[1:]), values[taken])
        keys.flags.writeable = values.flags.writeable = False
        table._bucket_count, table._buckets = len(keys), (keys, values)
        return table

    def _is_marker(self, keys: Array) -> Array:
        found: Array = (keys.reshape(len(keys), 1, self._markers.shape[1]) == self._markers).all(2).any(1)
        return found

    def _key_rows(self, keys: Any) -> Array:
        rows = super()._key_rows(keys)
        if self._is_marker(rows).any():
            raise ValueError("a dense table's empty key and deleted key cannot be used as keys")
        return rows

    def _with(self, entries: TableEntries) -> Self:
        table = super()._with(entries)
        table._buckets = None
        return table

    def _stored(self) -> tuple[Array, Array]:
        if self._buckets is None:
            keys, values = self._entries.arrays()
            count = self._bucket_count
            while len(keys) > count * self._most_load:
                count *= 2
            keys = keys.reshape(len(keys), self._markers.shape[1])
            key_buckets, places = self._markers[:1].repeat(count, 0), _probe(keys, count)
            value_buckets = zeros((count, *values.shape[1:]), values.dtype)
            key_buckets[places], value_buckets[places] = keys, values
            key_buckets.flags.writeable = value_buckets.flags.writeable = False
            self._buckets = key_buckets, value_buckets.reshape(count, -1)
        return self._buckets


def _probe(keys: Array, count: int) -> list[int]:
    """The bucket of each row of `keys`: from its hash, steps of 1, 2, 3 and so on lead to a free one."""
    taken: dict[int, None] = {}
    for key in keys.tolist():
        hashes = [murmur(part) if isinstance(part, bytes) else part % 2**64 for part in key]
        place, step = (hashes[0] if len(key) == 1 else functools.reduce(combined, hashes, 0)) % count, 0
        while place in taken:
            step += 1
            place = (place + step) % count
        taken[place] = None
    return list(taken)


def _find(frame: Frame, handle: Resource, keys: Any, default: Any) -> Any:
    return frame.read(handle).find(keys, default)


def _size(frame: Frame, handle: Resource) -> Any:
    return np.int64(len(frame.read(handle)))


def _export(frame: Frame, handle: Resource) -> Any:
    table = frame.read(handle)
    return table.keys.copy(), table.values.copy()


def _import(frame: Frame, handle: Resource, keys: Any, values: Any) -> None:
    frame.write(handle, frame.read(handle).holding(keys, values))


def _insert(frame: Frame, handle: Resource, keys: Any, values: Any) -> None:
    frame.write(handle, frame.read(handle).inserting(keys, values))


def _remove(frame: Frame, handle: Resource, keys: Any) -> None:
    frame.write(handle, frame.read(handle).removing(keys))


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
