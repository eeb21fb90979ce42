"""Puts a step into the objects, tensors and containers of a live state."""

import argparse
import contextlib
import copy
import dataclasses
import functools
import sys
import types
from collections import deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any, TypeAlias

import numpy as np

from formats import dlpack
from formats.devices.pytorch import is_dense, is_wrapper
from formats.dtypes import as_dtype
from formats.errors import CheckpointError, MismatchError, bulleted, located
from formats.interface import BATCH_STATISTICS, OBJECT_GRAPH_KEY
from restore.frameworks import is_dtensor, overwrite, to_torch
from restore.interface import Catalogue
from savedmodel.training import optimizers, tags
from savedmodel.training.assembly import Assembly, describe
from savedmodel.training.choices import Choices
from savedmodel.training.notes import StoredLeaf
from savedmodel.training.pairing import OptimizerMatch, Places
from savedmodel.training.renaming import redivide
from savedmodel.training.shares import Share, join_stages, parameter_keys, stages_of
from savedmodel.training.trees import (
    StateNode,
    are_equal,
    has_only_variables,
    has_variables,
    is_jax_node,
    is_plain,
    is_torch_module,
)
from savedmodel.training.wanted import Build, Wanted
from savedmodel.values.memory import overlapping, sharing_as, span_of_array
from savedmodel.values.nest import IndexPath, dotted

Installer: TypeAlias = Callable[[contextlib.ExitStack], object]
"""Gives an object its state, and puts on the stack what undoes that after an error."""

_MUTABLE = (MutableMapping, list, deque, set, argparse.Namespace, types.SimpleNamespace)


class Resumption(Assembly):
    """Making one verifies the step and builds every value. Only `applying` changes the state.

    Our own variables are left to a `Restorer`, which then also reports the extra tensors.
    """

    def __init__(
        self, catalogue: Catalogue, live: StateNode, choices: Choices, share: Share, *, has_restorer: bool
    ) -> None:
        self._has_restorer = has_restorer
        self._loads: list[Installer] = []  # these may yet be refused
        self._changes: list[Callable[[], object]] = []  # these cannot
        self._writes: list[tuple[str, Any, Any]] = []  # a name, a live tensor and its new values
        self._dense_writes: list[tuple[Any, Any]] = []  # those outside modules, which are made together
        self._arrays: dict[IndexPath, tuple[Any, Build]] = {}  # each live NumPy array, and its new values
        self._views: dict[IndexPath, Any] | None = None  # the new values of those that share memory
        self._refilled: dict[int, Any] = {}  # by a live container's id, its new contents
        self._optimizers: list[tuple[StateNode, StateNode, IndexPath]] = []
        self._matches: list[OptimizerMatch] = []
        self._optimizer_states: dict[IndexPath, Build] = {}
        self._keys_read_ahead: set[str] = set()
        self._is_in_object = False
        super().__init__(catalogue, live, choices, share)
        if self.build() is not live.held:
            problem = f"this {type(live.held).__name__} cannot take what was saved. Put it into a dict."
            raise MismatchError(problem, path=catalogue.path)
        self._check_shared_memory()

    @property
    def keys(self) -> set[str]:
        """Of the stored tensors that it has seen to, or that are other ranks'."""
        own = {node.data.key for node in self._stored.nodes() if node.form == "leaf"}
        others = self._catalogue.keys() - own if self._saved_ranks > 1 else ()
        return {*others, *self._keys_read_ahead, *self._wanted.stored_keys()}

    @contextlib.contextmanager
    def applying(self) -> Iterator[None]:
        """If an object refuses its state, or the block fails, the objects get their own states back."""
        with contextlib.ExitStack() as undo:
            with located(self._catalogue.path):
                for load in self._loads:
                    load(undo)
            yield
        if self._dense_writes:
            overwrite(self._dense_writes)
        for change in self._changes:
            change()
        vars(self).clear()  # or cycles would keep the step, and the state that it has replaced

    def _plan(self, stored: StateNode, template: StateNode | None) -> Build:
        build = super()._plan(stored, template)
        if template and self._optimizers:  # last, when each module's stored names are known
            places, self._is_in_object = Places(template, stored), True
            for saved, live, path in self._optimizers:
                self._optimizer_states[path] = self._optimizer_state(saved, live, path, places)
        return build

    def _fit(self, stored: StateNode, live: StateNode, path: IndexPath) -> Build:
        if has_only_variables(live):
            return lambda: live.value
        if stored.form == "ranks":
            return self._of_other_ranks(stored, live, path)
        if live.stateful:
            return self._object(stored, live, path)
        if dlpack.is_torch(live.value) and (stored.form == "leaf" or live.kind == tags.SPARSE):
            return self._tensor(stored, live, path)
        return super()._fit(stored, live, path)

    def _of_other_ranks(self, stored: StateNode, live: StateNode | None, path: IndexPath) -> Build:
        if live and optimizers.unwrapped(live.held) and stages_of(stored):
            return self._object(stored, live, path)
        return super()._of_other_ranks(stored, live, path)

    def _container(self, live: StateNode, items: dict[Any, Any]) -> Any:
        if all(items[key] is child.held for key, child in live.children.items()):
            return live.value
        return self._in_place(live, live.with_items(items))

    def _keep(self, live: StateNode, path: IndexPath) -> Build:
        if self._has_restorer:
            is_left_out = not self._has_tags and all(node.form != "leaf" for node in live.nodes())
            if is_left_out or has_only_variables(live) or self._choices.policy.allow_missing:
                return lambda: live.held
        return super()._keep(live, path)

    def _note_extra(self, stored: StateNode, path: IndexPath) -> None:
        if not (self._has_restorer and any(node.form == "leaf" for node in stored.nodes())):
            super()._note_extra(stored, path)

    def _is_replaced(self, stored: StateNode, live: StateNode, path: IndexPath) -> bool:
        """A container of plain values, such as a list of losses, may have grown."""
        is_record = tags.NAMED_TUPLE in (live.kind, stored.kind) or live.kind == tags.DATACLASS
        may_grow = bool(path) and not (is_record or is_jax_node(live.value)) and is_plain(live)
        was_container = stored.form != "leaf" or bool(stored.tag)
        return (may_grow and was_container) or super()._is_replaced(stored, live, path)

    def _as_saved(
        self, stored: StateNode, live: StateNode | None, path: IndexPath, dtypes: Any = None
    ) -> Build:
        if stored.form == "ranks":
            return self._of_other_ranks(stored, live, path)
        if live and live.stateful and stored.form != "none":
            return self._object(stored, live, path)
        if self._is_in_object and stored.record is not None and (live is None or live.form == "none"):
            return self._misfit(path, "was saved from a stateful object, and the live state has none there")
        build = super()._as_saved(stored, live, path, dtypes)
        is_kept = live and not self._is_in_object and _is_mutable(live)
        return (lambda: self._in_place(live, build())) if is_kept else build

    def _in_place(self, live: Any, value: Any) -> Any:
        """The live container, with the built one's contents to come, if it can take them."""
        container = live.value
        if not (_is_mutable(live) and _can_take(container, value)):
            return value
        if id(container) in self._refilled:  # the state holds it twice
            return container if are_equal(value, self._refilled[id(container)]) else value
        self._refilled[id(container)] = value
        self._changes.append(functools.partial(_refill, container, value))
        return container

    # ---- Tensors

    def _array(self, stored: StoredLeaf, like: Any, path: IndexPath) -> Build:
        read = super()._array(stored, like, path)
        if not isinstance(like, np.ndarray):
            return read
        self._arrays[path] = like, read
        return lambda: self._shared_arrays().get(path, read())

    def _shared_arrays(self) -> dict[IndexPath, Any]:
        if self._views is None:
            self._views, arrays = {}, self._arrays
            for paths in overlapping(arrays, lambda path: span_of_array(arrays[path][0])):
                views = sharing_as([arrays[path][0] for path in paths], [arrays[path][1]() for path in paths])
                if views is None:
                    raise _sharing_error([list(map(dotted, paths))], self._catalogue.path)
                self._views.update(zip(paths, views, strict=True))
        return self._views

    def _tensor(self, stored: StateNode, live: StateNode, path: IndexPath) -> Build:
        from savedmodel.torch.sharing import REPEATS_ELEMENTS, repeats_elements

        tensor = target = live.value
        if is_dtensor(tensor):
            target = tensor._local_tensor
        if target.is_meta or (is_wrapper(target) and is_wrapper(target.detach())):
            return self._misfit(path, "has no memory of its own to fill. Use `load`")
        if repeats_elements(target):
            return self._misfit(path, REPEATS_ELEMENTS)
        if live.kind == tags.SPARSE or stored.tag:
            read = super()._fit(stored, live, path)
        elif target is not tensor:
            read = self._local_tensor(stored.data, tensor, path, as_dtype(tensor.dtype))
        else:
            read = self._read(stored.data, path, as_dtype(tensor.dtype), tuple(tensor.shape))

        def build() -> Any:
            values = to_torch(read())
            self._writes.append((dotted(path), target, values))
            if is_dense(target):
                self._dense_writes.append((target, values))
            else:
                self._changes.append(functools.partial(_overwrite_unusual, target, values))
            return tensor

        return build

    def _check_shared_memory(self) -> None:
        """Within a module, or between any two entries of the state."""
        if len(self._writes) > 1:
            from savedmodel.torch.sharing import disagreements

            if groups := disagreements(self._writes):
                raise _sharing_error(groups, self._catalogue.path)

    # ---- Stateful objects

    def _object(self, stored: StateNode, live: StateNode, path: IndexPath) -> Build:
        was_in_object, self._is_in_object = self._is_in_object, True
        saved = stored.variants if stored.form == "ranks" else [stored]
        if is_torch_module(live.held):
            load = self._module(stored, live, path)
        elif optimizers.unwrapped(live.held) and all(map(optimizers.has_usual_layout, (live, *saved))):
            self._optimizers.append((stored, live, path))
            load = functools.partial(_optimizer_load, live, self._optimizer_states, path)
        else:
            self._check_sharded_entries(stored, live, path)
            load = functools.partial(_object_load, live, super()._as_saved(stored, live, path), self._matches)
        self._is_in_object = was_in_object

        def build() -> Any:
            with _as_refusal(path):
                self._loads.append(_as_refusal(path)(load()))
            return live.held

        return build

    def _check_sharded_entries(self, stored: StateNode, live: StateNode, path: IndexPath) -> None:
        """An object with DTensors must show the layout of each, or it would get that one whole."""
        if self._choices.policy.allow_extra or not any(is_dtensor(node.data) for node in live.nodes()):
            return
        index = self._catalogue.checkpoint.index
        pairs: list[tuple[StateNode, StateNode | None, IndexPath]] = [(stored, live, path)]
        for saved, own, place in pairs:
            if not own and saved.form == "leaf" and len(index.pieces(index.rows[saved.data.key])) > 1:
                advice = (
                    "Put the module and its optimizer into the state themselves, or pass allow_extra=True "
                    "if the object ignores it"
                )
                self._misfit(place, f"was sharded, and its object has no tensor there to show how. {advice}")
                return
            present = own.children if own else {}
            pairs += [
                (child, present.get(key), (*place, key))
                for key, child in saved.children.items()
                if not (key in present and present[key].stateful)
            ]

    def _module(self, stored: StateNode, live: StateNode, path: IndexPath) -> Callable[[], Installer]:
        """By the leaves and the rules of `savedmodel.torch.load`."""
        from savedmodel.torch import dtensors
        from savedmodel.torch.installing import Installation
        from savedmodel.torch.leaves import LeafSettings, ModuleLeaves
        from savedmodel.torch.names import plain_stored_names

        redivide(stored, live)
        wanted, saved = self._wanted, {str(key): child for key, child in stored.children.items()}
        if stored.form != "dict":
            return self._misfit(path, "is a module, but was not saved as one")
        for name, child in live.children.items():
            if self._is_alone and is_dtensor(child.data):
                self._check_distributed(child.data, (*path, name))
            if name in saved and saved[name].form == "ranks":
                if name.rpartition(".")[2] in BATCH_STATISTICS and saved[name].variants:
                    saved[name] = saved[name].variants[0]
                else:
                    self._of_other_ranks(saved.pop(name), child, (*path, name))
        prefix = wanted.prefix(path, [*saved, *live.children])
        leaves = ModuleLeaves(live.held, saved, LeafSettings(in_place=True), prefix)
        stored.children = dict(
            zip(plain_stored_names(live.held, saved, live.children), saved.values(), strict=True)
        )
        objects = {}  # such as extra state, or a sparse buffer
        for name, child in saved.items():
            own = live.children.get(name)
            is_array = child.form == "leaf" and not child.tag
            if is_array and (child.data.library == "torch" or (own and dlpack.is_torch(own.value))):
                wanted.keys[prefix + name] = child.data.key
            elif prefix + name in leaves.own_inputs:
                objects[prefix + name] = self._as_saved(child, own, (*path, name))
            else:
                wanted.keys[prefix + name] = child.data.key if is_array else OBJECT_GRAPH_KEY
        reads = {
            leaf.names[0]: wanted.add_leaf(leaf) for leaf in leaves.wanted if leaf.names[0] not in objects
        }
        wanted.ignored |= leaves.ignored
        wanted.problems += leaves.problems
        if saved and live.children and not (leaves.weights or leaves.own_inputs):
            self._misfit(path, "would get none of its saved tensors")
        job = Installation(leaves, self._choices.policy, self._choices.options)

        def build() -> Installer:
            values = _built(objects)
            values |= {
                name: to_torch(reads[name]())
                for name in (*leaves.weights, *leaves.own_inputs)
                if name in reads
            }
            self._writes += [
                (name, dtensors.local_part(each.tensors[0]), values[name])
                for name, each in leaves.weights.items()
                if not isinstance(values[name], dict)
            ]

            def load(undo: contextlib.ExitStack) -> None:
                if leaves.runs_own_code:
                    undo.enter_context(job.undo_on_error())
                    job.install(values)
                else:
                    self._changes.append(functools.partial(job.install, values))

            return load

        return build

    def _optimizer_state(self, stored: StateNode, live: StateNode, path: IndexPath, places: Places) -> Build:
        def groups_of(saved: StateNode) -> Any:
            return self._read_ahead(saved.children["param_groups"], (*path, "param_groups"))

        stages = stages_of(stored)
        others = (key for each in stages if each is not stored for key in parameter_keys(each))
        if stored.form == "ranks" or not places.filled.keys().isdisjoint(others):  # the stages have changed
            stored, groups = join_stages(stages, list(map(groups_of, stages)))
        else:
            groups = groups_of(stored)
        with _as_refusal(path):
            found = OptimizerMatch(live, stored, groups, places, self._catalogue.checkpoint.tensors)
        self._matches.append(found)
        for problem in found.problems:
            self._misfit(path, problem)
        for parameter in found.missing:
            self._keep(live, (*path, "state", parameter))
        for parameter, key in found.extra:
            if key not in self._hidden_keys:
                self._note_extra(StateNode("none"), (*path, "state", parameter))
        saved, own = stored.children["state"].children, live.children["state"].children
        entries = {}
        for number, saved_number, dtypes, parameter in found.entries():
            entry, like = saved[saved_number], own.get(number)
            if is_dtensor(parameter):
                like = self._sharded_like(parameter, entry, like, (stored.record or {}).get("layouts", {}))
            entries[number] = self._as_saved(entry, like, (*path, "state", number), dtypes)
        rest = {
            key: self._as_saved(child, live.children.get(key), (*path, key))
            for key, child in stored.children.items()
            if key not in ("state", "param_groups")
        }
        return lambda: _built(rest) | found.state_dict(_built(entries))

    def _sharded_like(
        self, parameter: Any, stored: StateNode, live: StateNode | None, layouts: Mapping[str, str]
    ) -> StateNode:
        """The template for a DTensor's state, of which a fresh optimizer has none. A counter stays plain."""
        from savedmodel.torch import dtensors

        children = {
            key: StateNode("leaf", dtensors.state_like(parameter, shape, is_cut=str(key) in layouts))
            for key, child in stored.children.items()
            if child.form == "leaf" and child.data.library == "torch" and key != "step"
            if layouts.get(str(key)) != "plain"
            if (shape := self._catalogue[child.data.key].shape) or not parameter.ndim
        }
        return StateNode(stored.form, {}, children | dict(live.children if live else {}))

    def _read_ahead(self, stored: StateNode, path: IndexPath) -> Any:
        """A small value that the plan depends on."""
        later, self._wanted = self._wanted, Wanted(self._catalogue, self._choices)
        build = self._as_saved(stored, None, path)
        self._wanted.read()
        self._keys_read_ahead |= self._wanted.stored_keys()
        self._wanted = later
        return build()


def _sharing_error(groups: list[list[str]], path: str | None) -> MismatchError:
    lines = bulleted([" and ".join(map(repr, names)) for names in groups])
    problem = f"these share memory in the state, but the step holds different values:{lines}"
    return MismatchError(problem, path=path)


def _built(builds: Mapping[Any, Build]) -> dict[Any, Any]:
    return {key: build() for key, build in builds.items()}


@contextlib.contextmanager
def _as_refusal(path: IndexPath) -> Iterator[None]:
    try:
        yield
    except CheckpointError:
        raise
    except (AssertionError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise MismatchError(f"{describe(path)} refuses its saved state: {error}") from error


@contextlib.contextmanager
def _on_error(undo: Callable[..., object], *arguments: Any) -> Iterator[None]:
    try:
        yield
    except BaseException:
        undo(*arguments)
        raise


def _object_load(live: Any, build: Build, matches: list[OptimizerMatch]) -> Installer:
    state = build()
    for found in matches:
        if found.has_moved_groups() and found.is_scheduled_by(live.held):
            state = found.regrouped(state, live.value)

    def load(undo: contextlib.ExitStack) -> None:
        undo.enter_context(_on_error(live.stateful.set, _copy_of(live)))
        live.stateful.set(state)

    return load


def _optimizer_load(live: StateNode, states: Mapping[IndexPath, Build], path: IndexPath) -> Installer:
    state, owner = states[path](), live.held

    def load(undo: contextlib.ExitStack) -> None:
        if optimizers.has_own_loading_code(owner):
            undo.enter_context(_on_error(optimizers.load_exactly, owner, _copy_of(live)))
        else:  # PyTorch replaces these two, and changes nothing in them
            before = {"state": owner.state, "param_groups": owner.param_groups}
            undo.enter_context(_on_error(vars(owner).update, before))
        optimizers.load_exactly(owner, state)

    return load


def _copy_of(live: StateNode) -> Any:
    """Of an object's state. The objects inside that stay themselves."""
    copies = {}
    for node in live.nodes():
        value = node.value
        if node.stateful:
            copies[id(node.held)] = node.held
        if dlpack.is_torch(value) and (tags.is_sparse(value) or not value.is_leaf):
            copies[id(value)] = value.detach().clone()  # which `deepcopy` may refuse
    return copy.deepcopy(live.value, copies)


def _overwrite_unusual(tensor: Any, values: Any) -> None:
    """A sparse one, or one that is still arriving."""
    with sys.modules["torch"].inference_mode(tensor.is_inference()), sys.modules["torch"].no_grad():
        is_compressed = tags.is_sparse(tensor) and not tensor.is_sparse
        (tensor.resize_as_sparse_(values) if is_compressed else tensor).copy_(values)


def _is_mutable(live: StateNode) -> bool:
    if live.kind == tags.DATACLASS:
        return not live.value.__dataclass_params__.frozen
    return isinstance(live.value, _MUTABLE) and not is_jax_node(live.value)


def changes_in_place(live: StateNode) -> bool:
    """Whether a resume needs no new object to stand in its place."""
    if live.stateful or has_variables(live) or dlpack.is_torch(live.value) or _is_mutable(live):
        return True
    return bool(live.children) and all(map(changes_in_place, live.children.values()))


def _can_take(container: Any, value: Any) -> bool:
    if isinstance(container, deque) and isinstance(value, deque):  # whose bound cannot change
        return value.maxlen == container.maxlen or (
            value.maxlen is None and len(value) <= (container.maxlen or 0)
        )
    return isinstance(container, type(value)) or (
        type(value) is dict and isinstance(container, MutableMapping)
    )


def _refill(container: Any, value: Any) -> None:
    if isinstance(container, list | deque | set):
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(value)
    elif dataclasses.is_dataclass(container) and not isinstance(container, MutableMapping):
        for name, item in tags.split(value)[1].items():
            object.__setattr__(container, name, item)
    else:
        own: Any
        own, items = (each if isinstance(each, Mapping) else vars(each) for each in (container, value))
        if list(own) != list(items):
            own.clear()
        for key, item in items.items():
            own[key] = item
