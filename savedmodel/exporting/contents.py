"""The files and the tensors that a snapshot is saved as."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np

from formats import TensorInfo, dtypes
from formats.dtypes import OBJECT, Array, DType
from formats.errors import UnsupportedError
from formats.interface import OBJECT_GRAPH_KEY, as_slices, describe
from restore.interface import Interest, parse_shape_and_slice
from savedmodel.exporting import pieces, restores
from savedmodel.exporting.snapshot import ModuleSnapshot, serialize
from savedmodel.graph.resources import Resource
from savedmodel.loading import messages
from savedmodel.loading.restore_graph import Restored

# TensorFlow cuts a slice from a whole tensor only for these. A part of any other gets a key of its own.
_SLICEABLE = frozenset(
    {"bfloat16", "float32", "float64", "complex64", "complex128"}
    | {"bool", "uint8", "int8", "int16", "int32", "int64"}
)


class Contents:
    """Each tensor keeps its key. Those that belong to no variable or table are copied as they are."""

    def __init__(self, snapshot: ModuleSnapshot) -> None:
        self._snapshot, self._parsed = snapshot, snapshot.parsed
        self._source = snapshot.origin.checkpoint if snapshot.origin else None
        self._tensors: dict[str, tuple[TensorInfo, Callable[[], Array]]] = {}
        self._widened: list[Restored] = []
        self._split: dict[tuple[str, str], str] = {}
        self._add_variables()
        self._add_tables()
        self._add_others()
        self.infos = [info for info, _ in self._tensors.values()]
        self.files = self._files()

    def arrays(self, rows: Iterable[int]) -> Iterator[Array]:
        return (self._tensors[self.infos[row].name][1]() for row in rows)

    def _add_array(self, key: str, array: Array) -> None:
        self._tensors[key] = describe(key, array), lambda: array

    def _add_variables(self) -> None:
        parts: dict[str, list[Resource]] = {}
        for resource, variable in self._parsed.variables.items():
            if row := self._parsed.request.get(variable.name):
                key = row.key
                if row.shape_and_slice and not {row.dtype.name, row.stored_dtype.name} <= _SLICEABLE:
                    key = self._split[row.key, row.shape_and_slice] = f"{row.key}/{row.shape_and_slice}"
                parts.setdefault(key, []).append(resource)
        for resources in parts.values():  # those that lie idle are then read side by side
            for resource in resources:
                self._snapshot.future(resource).want(Interest.START)
        for key, resources in parts.items():
            self._add_stored(key, resources)

    def _add_stored(self, key: str, resources: Sequence[Resource]) -> None:
        """One tensor, from the variables that are restored from it."""
        row = self._parsed.request[self._parsed.variables[resources[0]].name]
        dtype, shape = row.stored_dtype, self._snapshot.future(resources[0]).shape
        if not np.can_cast(row.dtype, dtype):  # the graph widens it, and new values may need that width
            dtype = row.dtype
            self._widened += [self._parsed.restores.variables[each] for each in resources]
        read = functools.partial(self._value, resources[0], dtype)
        if key == row.key and (row.shape_and_slice or len(resources) > 1):
            shape = tuple(map(int, row.shape_and_slice.split(" ")[:-1])) or shape
            read = functools.partial(self._assemble, key, resources, dtype, shape)
        if dtype == OBJECT:
            self._add_array(key, read())
            return
        before = self._source.tensors.get(key) if self._source else None
        stored = before.stored_type if before and before.dtype == dtype else dtypes.stored_type_of(dtype).name
        self._tensors[key] = (
            TensorInfo(key, dtype, shape, math.prod(shape) * dtype.itemsize, True, stored),
            read,
        )

    def _value(self, resource: Resource, dtype: DType) -> Array:
        return self._snapshot.value(resource).astype(dtype, copy=False)

    def _assemble(
        self, key: str, resources: Sequence[Resource], dtype: DType, shape: tuple[int, ...]
    ) -> Array:
        """A partitioned tensor is written whole, and each variable takes its slice as before."""
        values = [self._value(each, dtype) for each in resources]
        slices = [
            self._parsed.request[self._parsed.variables[each].name].shape_and_slice for each in resources
        ]
        if sum(value.size for value in values) < math.prod(shape) and self._source:
            whole = self._source.read(key).astype(dtype, copy=False)
        else:
            whole = np.full(shape, b"", dtype) if dtype == OBJECT else np.zeros(shape, dtype)
        places = [as_slices(parse_shape_and_slice(text, shape) if text else ()) for text in slices]
        for place, value in zip(places, values, strict=True):
            whole[place] = value
        for place, value in zip(places, values, strict=True):
            if not np.array_equal(whole[place], value, equal_nan=dtypes.is_floating(dtype)):
                raise UnsupportedError(
                    "several variables are restored from it, and they now differ.", tensor=key
                )
        return whole

    def _add_tables(self) -> None:
        for resource, (_, stored) in self._parsed.tables.items():
            if stored:
                table = self._snapshot.table(resource)
                self._add_array(stored[0], table.keys)
                self._add_array(stored[1], table.values)
        for key, array in self._snapshot.nested_table_tensors():
            self._add_array(key, array)

    def _add_others(self) -> None:
        parsed = self._parsed
        if self._source is not None:
            replaced = {*self._tensors, *(key for key, _ in self._split)}
            for key, info in self._source.tensors.items():
                if key not in replaced:
                    self._tensors[key] = info, functools.partial(self._source.read_stored, key)
        has_objects = bool(parsed.meta_graph.object_graph_def.nodes)
        needs_source = (
            parsed.restores.foreign
            or (has_objects and parsed.restores.tables)
            or len(parsed.message.meta_graphs) > 1
        )
        if self._source is None and parsed.request and needs_source:
            raise UnsupportedError(
                "a save copies tensors from this model's checkpoint, which is not open. Load it again."
            )
        if has_objects and OBJECT_GRAPH_KEY not in self._tensors:
            keys = {
                each.node: parsed.request[each.name].key
                for each in parsed.variables.values()
                if each.node is not None and each.name in parsed.request
            }
            graph = parsed.objects.to_checkpoint(keys)
            if tables := self._snapshot.nested_tables:
                graph = np.array(tables.add_attributes(graph.item()), object)
            self._add_array(OBJECT_GRAPH_KEY, graph)

    def _files(self) -> Mapping[str, bytes]:
        files = dict(self._parsed.files)
        is_text = files.pop(messages.TEXT_GRAPH, None) is not None
        if is_text or self._widened or self._split:
            message = pieces.copy_of(self._parsed.message)
            for meta_graph in message.meta_graphs:
                self._parsed.library.constants.put_back_in_graph(meta_graph.graph_def)
            if self._widened:
                restores.restore_in_own_dtype(message, self._widened)
            restores.restore_parts_whole(message, self._split)
            files[messages.BINARY_GRAPH] = serialize(message)
        return files
