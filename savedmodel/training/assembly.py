"""Reads a step back in the types of a template, or into the live objects of a training state.

The step and the template are walked together first, which checks all of both and lists the tensors to read.
Each node yields a function that later builds its value from those tensors.
"""

import contextlib
import copy
import functools
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from formats import Checkpoint, dlpack
from formats.devices.pytorch import is_wrapper
from formats.dtypes import DType, Shape, as_dtype, dtype_name
from formats.errors import MismatchError, bulleted, located
from restore.interface import (
    Item,
    JaxForm,
    JaxSpec,
    Options,
    Restore,
    RestoreOptions,
    Shards,
    UnknownAndMismatchedError,
    from_items,
    is_jax,
    to_torch,
)
from savedmodel.checkpoints.stored import read_objects
from savedmodel.training import mappings
from savedmodel.training.containers import Container, as_container
from savedmodel.training.mappings import Leaf
from savedmodel.training.stateful import State, in_types_of, is_live, leaves, module_tensors, state_of
from savedmodel.values.nest import IndexPath, dotted

Build: TypeAlias = Callable[[], Any]


@dataclass(frozen=True)
class Leeway:
    """How far a step may differ from the template."""

    allow_missing: bool = False
    allow_extra: bool = False
    narrow: bool = False
    truncate: bool = False


class Assembly:
    """Making one reads and verifies all that the template asks for, and changes nothing."""

    def __init__(self, checkpoint: Checkpoint, like: Any, leeway: Leeway, options: RestoreOptions) -> None:
        self._checkpoint, self._leeway = checkpoint, leeway
        self._items: dict[str, Item] = {}
        self._shardings: dict[str, Any] = {}
        self._arrays: dict[str, Any] = {}
        self._missing: list[str] = []
        self._problems: list[str] = []
        settings = Options(writable=True, **options)
        with located(checkpoint.path):
            objects = read_objects(checkpoint, verify=settings.verify)
            self.build = self._plan(mappings.outline(objects, checkpoint.tensors), like, ())
            self._raise_problems()
        destination = Shards(self._shardings, settings.memory_limit) if self._shardings else None
        request = from_items(checkpoint.index, list(self._items.values()))
        with Restore(checkpoint, request, settings, destination).start() as tensors:
            self._arrays.update(tensors.result())

    def _raise_problems(self) -> None:
        if problems := [*self._missing, *self._problems]:
            kind = UnknownAndMismatchedError if self._missing else MismatchError
            raise kind(f"the step does not fit the state:{bulleted(problems)}")

    def _misfit(self, path: IndexPath, problem: str) -> Build:
        self._problems.append(f"{repr(dotted(path)) if path else 'the state'} {problem}")
        return lambda: None

    def _plan(self, saved: Any, like: Any, path: IndexPath) -> Build:
        if like is None or state_of(like) or (saved is None and isinstance(like, int | float | str)):
            return self._as_saved(saved, path)
        if container := as_container(like):
            children = self._plan_children(saved, container, path, self._plan)
            return lambda: container.rebuild([build() for build in children])
        if not isinstance(saved, Leaf):
            return self._misfit(path, f"is one value, but was saved as a {type(saved).__name__}")
        if is_jax(like):
            return self._jax_array(saved, JaxSpec.of(like), path)
        if dlpack.is_torch(like):
            read = self._read(saved, path, as_dtype(like.dtype), tuple(like.shape))
            return lambda: to_torch(read(), None if like.is_meta else like.device)
        if isinstance(like, np.ndarray) and like.dtype.kind not in "OSUT":
            return self._read(saved, path, like.dtype, like.shape)
        if isinstance(like, deque):  # which is saved as one array
            if not self._checkpoint.tensors[saved.key].shape:
                return self._misfit(path, "is a deque, but was saved as one value")
            rows = self._as_saved(saved, path)
            return lambda: deque(rows().tolist() if rows().ndim == 1 else rows(), like.maxlen)
        return self._as_saved(saved, path)

    def _plan_children(
        self, saved: Any, like: Container, path: IndexPath, plan: Callable[[Any, Any, IndexPath], Build]
    ) -> list[Build]:
        if not (stored := as_container(saved)):
            return [self._misfit(path, "is a container, but was not saved as one")]
        if not self._leeway.allow_extra:
            for key in (each for each in stored.children if each not in like.children):
                self._misfit((*path, key), "is only in the step. To leave it out, pass allow_extra=True")
        builds = []
        for key, child in like.children.items():
            if key in stored.children:
                builds.append(plan(stored.children[key], child, (*path, key)))
            else:
                builds.append(functools.partial(lambda kept: kept, child))
                if not self._leeway.allow_missing:
                    name = dotted((*path, key))
                    self._missing.append(f"{name!r} is not in the step. To keep it, pass allow_missing=True")
        return builds

    def _as_saved(self, saved: Any, path: IndexPath) -> Build:
        if container := as_container(saved):
            children = [self._as_saved(child, (*path, key)) for key, child in container.children.items()]
            return lambda: container.rebuild([build() for build in children])
        if saved is None:
            return lambda: None
        info = self._checkpoint.tensors[saved.key]
        if saved.library == "jax":
            return self._jax_array(saved, JaxSpec(info.dtype, info.shape, JaxForm(*saved.details)), path)
        read = self._read(saved, path, info.dtype, info.shape)
        return lambda: to_torch(read()) if saved.library == "torch" else saved.value(read())

    def _jax_array(self, saved: Leaf, spec: JaxSpec, path: IndexPath) -> Build:
        if saved.library == "jax":  # the template may not know that a value has lost its weak type
            spec = spec._replace(form=spec.form._replace(is_weak=JaxForm(*saved.details).is_weak))
        name = str(len(self._items))  # never shared, since JAX refuses to be donated one buffer twice
        self._shardings[name] = spec.stored_sharding
        read = self._read(saved, path, spec.dtype, spec.shape, name)
        return lambda: spec.make(read())

    def _read(self, saved: Leaf, path: IndexPath, dtype: DType, shape: Shape, name: str = "") -> Build:
        """Tensors that were saved tied share one read, and so are tied again."""
        info = self._checkpoint.tensors[saved.key]
        if info.shape != shape:
            return self._misfit(path, f"has shape {shape}, but was saved with {info.shape}")
        is_narrowed = dtype != info.dtype and dtype.itemsize <= info.dtype.itemsize and saved.form != "python"
        if is_narrowed and not (self._leeway.narrow or self._leeway.truncate):
            problem = (
                f"is {dtype_name(dtype)}, but was saved as {info.stored_type}. To cast, pass narrow=True"
            )
            return self._misfit(path, problem)
        name = name or f"{saved.key} {dtype}"
        self._items[name] = Item(name, saved.key, dtype, self._leeway.truncate)
        return functools.partial(self._arrays.__getitem__, name)  # a cycle through `self` would keep them


class Resumption(Assembly):
    """`apply` puts the step into the template's own objects, tensors, dicts and lists."""

    def __init__(self, checkpoint: Checkpoint, live: Any, leeway: Leeway, options: RestoreOptions) -> None:
        self._unchecked: list[tuple[IndexPath, State, Build]] = []  # objects that may yet refuse their state
        self._changes: list[Callable[[], object]] = []  # these have been checked
        super().__init__(checkpoint, live, leeway, options)

    def _plan(self, saved: Any, like: Any, path: IndexPath) -> Build:
        if state := state_of(like):
            if (tensors := module_tensors(like)) is None:
                self._unchecked.append((path, state, self._as_saved(saved, path)))
            else:
                self._plan_module(saved, state, tensors, path)
        elif dlpack.is_torch(like):
            read = self._plan_tensor(saved, like, path)
            self._changes.append(lambda: like.detach().copy_(read()))
        elif isinstance(like, deque):
            self._changes.append(functools.partial(_refill, like, super()._plan(saved, like, path)))
        elif _is_plain_data(like) and isinstance(like, type(saved)):  # such as a list of losses, which grows
            self._changes.append(functools.partial(_refill, like, self._as_saved(saved, path)))
        elif isinstance(like, dict | list) and (container := as_container(like)):
            builds = self._plan_children(saved, container, path, self._plan)
            for key, build in zip(container.children, builds, strict=False):
                self._changes.append(functools.partial(_assign, like, key, build))
        else:
            return super()._plan(saved, like, path)
        return lambda: like

    def _plan_module(self, saved: Any, state: State, tensors: Mapping[str, Any], path: IndexPath) -> None:
        container = Container(tensors, lambda values: dict(zip(tensors, values, strict=True)))
        builds = self._plan_children(saved, container, path, self._plan_tensor)
        self._changes.append(
            lambda: state.set(in_types_of(state.get(), container.rebuild([build() for build in builds])))
        )

    def _plan_tensor(self, saved: Any, live: Any, path: IndexPath) -> Build:
        """Its values on the host, from where they are copied in."""
        if not dlpack.is_torch(live) or dotted(path).endswith("_extra_state"):
            return self._as_saved(saved, path)
        if live.is_meta or is_wrapper(live.detach()):
            return self._misfit(path, "has no memory of its own to fill. Use savedmodel.torch.load")
        if not isinstance(saved, Leaf):
            return self._misfit(path, f"is a tensor, but was saved as a {type(saved).__name__}")
        read = self._read(saved, path, as_dtype(live.dtype), tuple(live.shape))
        return lambda: to_torch(read())

    def apply(self) -> None:
        """If an object refuses its state, those before it get their own back, and nothing else changes."""
        with contextlib.ExitStack() as undo:
            for path, state, build in self._unchecked:
                current = state.get()
                undo.callback(state.set, copy.deepcopy(current))
                try:
                    state.set(in_types_of(current, build()))
                except (LookupError, RuntimeError, TypeError, ValueError) as error:
                    problem = f"{dotted(path) or 'the object'!r} refuses its saved state: {error}"
                    raise MismatchError(problem, path=self._checkpoint.path) from error
            undo.pop_all()
        for change in self._changes:
            change()


def _is_plain_data(value: Any) -> bool:
    is_template = (
        is_live(each) or hasattr(each, "shape") or isinstance(each, deque) for each in leaves(value)
    )
    return isinstance(value, dict | list) and not any(is_template)


def _refill(container: dict[Any, Any] | list[Any] | deque[Any], build: Build) -> None:
    container.clear()
    (container.update if isinstance(container, dict) else container.extend)(build())


def _assign(container: Any, key: Any, build: Build) -> None:
    container[key] = build()
