"""Takes a live state apart for a save: into an `Outline`, and copies of its leaves."""

import sys
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from formats import dlpack, dtypes
from formats.dtypes import OBJECT, Array, DType, Shape, as_dtype
from formats.errors import UnsupportedError
from formats.interface import Box, as_saved, box_shape
from restore.frameworks import (
    JaxForm,
    TorchDevices,
    copy_from_jax,
    is_jax,
    is_sharded,
    memory_identity,
    shards_of,
)
from savedmodel.training import optimizers, zero
from savedmodel.training.notes import Outline
from savedmodel.training.trees import StateNode, has_variables, is_torch_module, walk
from savedmodel.values.nest import dotted
from savedmodel.values.object_graph import Label, ObjectGraph


class Portion(NamedTuple):
    """What one rank has of a tensor."""

    dtype: DType
    shape: Shape  # of the whole
    team: Hashable  # the same on the ranks that have the whole between them; None if this one has it alone
    arrays: dict[Box | None, Array]  # None stands for the whole


class Flat:
    """Tied tensors have one copy. Only with `is_distributed` may other ranks hold parts of a tensor."""

    def __init__(self, root: StateNode, *, is_distributed: bool = False) -> None:
        self.graph, self.outline = ObjectGraph(), Outline([], {}, {}, {}, {}, {}, {}, {})
        self.arrays: dict[int, Array] = {}  # by node
        self.portions: dict[int, Portion] = {}  # by node, those of the tensors that span ranks
        self.generators: set[int] = set()
        self.with_variables: list[tuple[int, Label, Any]] = []  # a parent, and the edge that it still lacks
        self._is_distributed, self._devices = is_distributed, TorchDevices()
        self._owners: dict[int, Any] = {}
        self._tensors: dict[Hashable, int] = {}  # the first node of each
        self._broadcast: dict[Hashable, Any] = {}  # by a buffer's identity, the group of its DDP wrapper
        self._teams: dict[int, int] = {}  # by the id of a mesh or a sharding
        self._add(root)
        for number, owner in self._owners.items():
            self.outline.objects[number] = optimizers.record(owner, self._tensors)
        self._owners.clear()
        self._broadcast.clear()

    def _add(self, node: StateNode) -> None:
        number, forms = self.graph.add("object"), self.outline.forms
        if node.tag:
            self.outline.tags[number] = node.tag
        if node.stateful:
            self._add_object(number, owner := node.stateful.owner)
            if not self._is_distributed and zero.local_optimizer(owner):
                node = walk(owner.state_dict())  # which raises unless this rank has gathered it all
        try:
            forms.append(self._form(number, node))
        except UnsupportedError as error:
            error.tensor = dotted(self.graph.paths[number])
            raise
        if not node.children:
            return
        edges = self.graph.children[number]
        for label, child in zip(node.labels(), node.children.values(), strict=True):
            edges[label] = len(forms)
            if has_variables(child):
                self.with_variables.append((number, label, child.value))
            else:
                self._add(child)

    def _add_object(self, number: int, owner: Any) -> None:
        self._owners[number] = owner
        if not hasattr(owner, "state_dict"):
            self.generators.add(number)
        elif self._is_distributed and is_torch_module(owner):
            for module in owner.modules():
                if isinstance(module, sys.modules["torch"].nn.parallel.DistributedDataParallel):
                    buffers = module.modules_buffers if module.broadcast_buffers else ()
                    self._broadcast |= dict.fromkeys(
                        map(optimizers.identity_of, buffers), module.process_group
                    )

    def _form(self, number: int, node: StateNode) -> Any:
        if node.form == "dict":
            return [key if type(key) is str else _encode_key(walk(key)) for key in node.children]
        if node.form != "leaf":
            return node.form
        value = node.data
        if type(value) is np.ndarray or not (dlpack.is_torch(value) or is_jax(value)):
            form, self.arrays[number] = _encode_leaf(value)
            return form
        try:
            self._add_tensor(number, value)
        except (BufferError, RuntimeError, TypeError) as error:
            raise UnsupportedError(f"this {type(value).__name__} cannot be saved: {error}") from None
        return "array"

    def _add_tensor(self, number: int, tensor: Any) -> None:
        is_torch, spans_ranks = dlpack.is_torch(tensor), is_sharded(tensor)
        self.outline.libraries[number] = ["torch"] if is_torch else ["jax", *JaxForm.of(tensor)]
        identity: Hashable = id(tensor)
        if is_torch:
            identity = optimizers.identity_of(tensor) if spans_ranks else memory_identity(tensor)
        if (first := self._tensors.setdefault(identity, number)) != number:
            self.outline.ties[number] = first
            return
        copy = self._devices.copy_to_host if is_torch else copy_from_jax
        if spans_ranks:
            portion = self._portion(tensor, copy, is_torch)
        elif self._broadcast and (group := self._broadcast.get(identity)):
            # The next forward pass overwrites each rank's buffer with that of the group's first rank.
            team = sys.modules["torch.distributed"].get_global_rank(group, 0)
            arrays: dict[Box | None, Array] = {} if group.rank() else {None: copy(tensor)}
            portion = Portion(as_dtype(tensor.dtype), tuple(tensor.shape), ("buffer", team), arrays)
        else:
            self.arrays[number] = copy(tensor)
            dtypes.stored_type_of(self.arrays[number].dtype)
            return
        dtypes.stored_type_of(portion.dtype)
        if self._is_distributed:
            self.portions[number] = portion
        else:
            self.arrays[number] = portion.arrays[None]

    def _portion(self, tensor: Any, copy: Any, is_torch: bool) -> Portion:
        shape, dtype, shards = shards_of(tensor)
        held = {None if box_shape(each.box) == shape else each.box: each.data for each in shards}
        if 0 in shape:
            return Portion(as_dtype(dtype), shape, None, {None: np.empty(shape, as_dtype(dtype))})
        if not (self._is_distributed or None in held):
            raise UnsupportedError(
                "other ranks hold parts of it. Pass distributed=True to CheckpointManager, and save on "
                "every rank."
            )
        layout = tensor.device_mesh if is_torch else tensor.sharding
        if id(layout) not in self._teams:
            ranks = (
                layout.mesh.flatten().tolist() if is_torch else [x.process_index for x in layout.device_set]
            )
            self._teams[id(layout)] = hash(frozenset(ranks))
        arrays = {box: copy(data) for box, data in held.items()}
        return Portion(as_dtype(dtype), shape, self._teams[id(layout)], arrays)


def _encode_leaf(value: Any) -> tuple[str, Array]:
    """Its form, and a copy of it as an array."""
    if type(value) is np.ndarray and value.dtype.kind != "O" and dtypes.find_stored_type(value.dtype):
        return "array", value.copy()  # the usual case, and the caller is waiting
    if isinstance(value, int) and not -(1 << 63) <= value < 1 << 64:  # such as a generator's state
        return "long", dtypes.as_tensor(hex(value))
    # NumPy would also take a masked array or a data frame, and keep only a part of it.
    is_array = type(value) in (np.ndarray, np.memmap) or dlpack.is_tensor(value)
    if not (is_array or isinstance(value, int | float | complex | str | bytes | np.generic)):
        raise UnsupportedError(
            f"this {type(value).__name__} cannot be saved. Convert it to arrays and plain values, or give it "
            "state_dict() and load_state_dict()."
        )
    array = as_saved(value)
    dtypes.stored_type_of(array.dtype)
    return _leaf_form(value, array), np.array(array, order="C")


def _leaf_form(value: Any, array: Array) -> str:
    if isinstance(value, str):
        return "str"
    if isinstance(value, np.generic):
        return "scalar"
    if isinstance(value, int | float | complex | bytes):
        return "python"
    if array.dtype != OBJECT or not isinstance(value, np.ndarray):
        return "array"
    if value.dtype != OBJECT:
        return f"array of {value.dtype.kind}"
    if (texts := sum(isinstance(item, str) for item in value.flat)) not in (0, value.size):
        raise UnsupportedError("an array of both str and bytes cannot be saved.")
    return "array of str" if texts else "array"


def _encode_key(node: StateNode) -> Any:
    """A key as JSON, where a list is a tuple."""
    key = node.data.item() if isinstance(node.data, np.generic) else node.data
    if node.stateful is None and (node.tag or node.form == "tuple"):
        if node.form == "leaf":
            data = [_encode_key(walk(each)) for each in key.tolist()] if hasattr(key, "tolist") else key
        else:
            data = [_encode_key(child) for child in node.children.values()]
        data = _encode_key(walk(data)) if isinstance(data, bytes) else data
        fields = {"fields": list(node.children)} if node.form == "dict" else {}
        return {"tag": node.tag, "data": data, **fields} if node.tag else data
    if isinstance(key, bytes):
        return {"bytes": key.hex()}
    if node.stateful is None and (key is None or isinstance(key, str | int | float)):
        return key
    raise UnsupportedError(f"the key {node.held!r} cannot be saved. Use strings, numbers, or tuples of them.")
