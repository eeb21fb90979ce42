"""Reads a step back in the types of a template.

The step's tree and the template's are walked together, which lists the leaves for one `match`. Each pair of
nodes yields a function that later builds its value from the verified tensors.
"""

import functools
import sys
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from formats.dtypes import Array, DType, as_dtype, as_stored_type, is_integer
from formats.errors import MismatchError, UnsupportedError, located
from formats.interface import OBJECT_GRAPH_KEY, decode_name
from restore.frameworks import JaxForm, JaxSpec, is_dtensor, is_jax, is_sharded, local_boxes, to_torch
from restore.interface import Catalogue, Policy, stored_spellings
from savedmodel.checkpoints.stored import read_objects
from savedmodel.training import tags
from savedmodel.training.choices import Choices
from savedmodel.training.notes import StoredLeaf, read_state
from savedmodel.training.renaming import redivide, viewed
from savedmodel.training.shares import Hiding, Share
from savedmodel.training.trees import StateNode, is_array, is_jax_node, is_plain
from savedmodel.training.wanted import Build, Wanted
from savedmodel.values.nest import IndexPath, dotted

# What a class raises when stored data does not suit it.
_UNSUITED = (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)


class Assembly:
    """Making one reads and verifies all that the template asks for, and changes nothing.

    With no template, tensors are NumPy arrays.
    """

    def __init__(
        self, catalogue: Catalogue, template: StateNode | None, choices: Choices, share: Share
    ) -> None:
        self._catalogue, self._choices, self._wanted = catalogue, choices, Wanted(catalogue, choices)
        self._has_template = template is not None
        self._optax_paths: set[IndexPath] = set()
        examples = [(node.tag, node.value) for node in template.nodes() if node.tag] if template else ()
        self._types = tags.Types(examples, is_strict=self._has_template)
        with located(catalogue.path):
            objects = read_objects(catalogue.checkpoint, verify=choices.options.verify)
            stored, self._has_tags, self._saved_ranks = read_state(objects, catalogue, self._types, share.job)
            stored = viewed(stored, choices.subtree, choices.rename, template)
            is_lenient = choices.policy.allow_missing and not template
            hiding = Hiding(catalogue, share.job, self._saved_ranks, hides_variants=is_lenient)
            if share.elsewhere or self._saved_ranks > 1:
                hiding.by_entry(stored, template, share.elsewhere, ())
            self._hidden_keys = hiding.keys
            self._stored, self._is_alone = stored, share.job.store is None
            self._build = self._plan(stored, template)
        self._wanted.read()

    def build(self) -> Any:
        """Only once, since the plan refers to `self`, and that cycle would keep the step in memory."""
        with located(self._catalogue.path):
            return vars(self).pop("_build")()

    def _plan(self, stored: StateNode, template: StateNode | None) -> Build:
        if template:
            return self._fit(stored, template, ())
        if self._saved_ranks > 1:
            return self._as_saved(stored, None, ())
        self._wanted.as_stored = {node.data.key: None for node in stored.nodes() if node.form == "leaf"}
        return functools.partial(self._unpaired, stored, ())

    def _unpaired(self, stored: StateNode, path: IndexPath) -> Any:
        """What `_as_saved` builds where there is no template, without a function for each node."""
        if stored.form == "leaf":
            data = stored.data.value(self._wanted.as_stored[stored.data.key])
        else:
            data = stored.plain([self._unpaired(x, (*path, key)) for key, x in stored.children.items()])
        return _typed(self._types, True, stored, None, path, lambda: data) if stored.tag else data

    def _misfit(self, path: IndexPath, problem: str) -> Build:
        self._wanted.problems.append(f"{describe(path)} {problem}")
        return lambda: None

    def _fit(self, stored: StateNode, live: StateNode, path: IndexPath) -> Build:
        """The value that takes the place of `live`."""
        if stored.form == "ranks":
            return self._of_other_ranks(stored, live, path)
        if live.kind == tags.SPARSE:
            return self._sparse_tensor(stored, live, path)
        if is_array(live):
            if stored.form != "leaf" or stored.tag:
                return self._misfit(path, f"is an array, but was saved as {_kind_of(stored)}")
            return self._array(stored.data, live.value, path)
        if live.form == "leaf" and not (live.tag or stored.tag or live.stateful) and stored.children:
            return self._misfit(path, f"is one value, but was saved as {_kind_of(stored)}")
        if self._is_replaced(stored, live, path):
            return self._as_saved(stored, live, path)
        if stored.form in ("leaf", "none"):
            return self._misfit(path, f"is a container, but was saved as {_kind_of(stored)}")
        _align(stored, live)
        # NNX keeps none of Optax's classes in a state, only this name.
        if type(live.value).__module__.startswith("optax.") or path[-1:] == ("opt_state",):
            self._optax_paths.add(path)
        for key, child in stored.children.items():
            if key not in live.children:
                self._note_extra(child, (*path, key))
        builds = {
            key: self._fit(stored.children[key], child, (*path, key))
            if key in stored.children
            else self._keep(child, (*path, key))
            for key, child in live.children.items()
        }
        return lambda: self._container(live, {key: build() for key, build in builds.items()})

    def _of_other_ranks(self, stored: StateNode, live: StateNode | None, path: IndexPath) -> Build:
        """For a value that each rank saved for itself, where none is this one's."""
        if live and self._choices.policy.allow_missing:
            return lambda: live.held
        count = self._saved_ranks
        advice = ", or pass allow_missing=True to do without it" if live or not self._has_template else ""
        return self._misfit(
            path, f"differs between the {count} ranks that saved it. Resume on {count}{advice}"
        )

    def _container(self, live: StateNode, items: dict[Any, Any]) -> Any:
        return live.with_items(items)

    def _is_replaced(self, stored: StateNode, live: StateNode, path: IndexPath) -> bool:
        """Whether the saved value comes back whole, and not entry by entry into the template's structure."""
        if live.stateful or live.form in ("leaf", "none"):
            return True
        if live.kind in (tags.DATACLASS, tags.NAMED_TUPLE):  # which may hold one of several classes
            is_other = stored.kind == live.kind and stored.tag[2:] and stored.tag[2] != live.tag[2]
            is_whole = stored.form == "none" or (is_other and self._types.find(stored.tag))
            return bool(is_whole) and is_plain(live)
        return bool(live.tag) and (live.form != "dict" or (bool(path) and is_plain(live)))

    def _keep(self, live: StateNode, path: IndexPath) -> Build:
        """For an entry that the step lacks."""
        self._wanted.add(self._wanted.name(path))
        return lambda: live.held

    def _note_extra(self, stored: StateNode, path: IndexPath) -> None:
        """An entry that holds no tensor, such as None, stands in the catalogue for the object graph."""
        keys = (node.data.key for node in stored.nodes() if node.form == "leaf")
        self._wanted.name(path, next(keys, OBJECT_GRAPH_KEY))

    def _array(self, stored: StoredLeaf, like: Any, path: IndexPath) -> Build:
        if is_jax(like):
            spec = JaxSpec.of(like)
            spec = spec._replace(dtype=self._dtype_for(stored, spec.dtype, path))
            return self._jax_array(stored, spec, path)
        if is_dtensor(like):
            return self._dtensor(stored, like, path, as_dtype(like.dtype))
        dtype = self._dtype_for(stored, as_dtype(like.dtype), path)
        read = self._read(stored, path, dtype, tuple(like.shape))
        if isinstance(like, np.ndarray):
            return read
        return lambda: to_torch(read(), None if like.is_meta else like.device)

    def _dtype_for(self, stored: StoredLeaf, dtype: DType, path: IndexPath) -> DType:
        """The template's, unless that would round Optax's state, which wider gradients widen after `init`."""
        paths = self._optax_paths
        if not paths or stored.form == "python" or paths.isdisjoint(path[:at] for at in range(len(path))):
            return dtype
        saved, own = self._catalogue[stored.key].type, as_stored_type(dtype)
        if not (saved.is_floating and own.is_floating and Policy().cast_problem(saved, own)):
            return dtype
        jax = sys.modules.get("jax")  # which has no float64 by default
        return dtype if jax and jax.dtypes.canonicalize_dtype(saved.dtype) != saved.dtype else saved.dtype

    def _dtensor(self, stored: StoredLeaf, like: Any, path: IndexPath, dtype: DType) -> Build:
        from savedmodel.torch import dtensors

        read = self._local_tensor(stored, like, path, dtype)
        device = like.device_mesh.device_type if like.is_meta else like.device
        return lambda: dtensors.around(read().to(device), like)

    def _local_tensor(self, stored: StoredLeaf, like: Any, path: IndexPath, dtype: DType) -> Build:
        """This rank's part of a DTensor."""
        from savedmodel.torch import dtensors

        shape, boxes = tuple(like.shape), tuple(local_boxes(like))
        self._check_distributed(like, path)
        read = self._read(stored, path, dtype, shape, tie=(stored.key, dtype, shape, boxes), boxes=boxes)
        return lambda: dtensors.as_local(like, read(), dtype)

    def _check_distributed(self, tensor: Any, path: IndexPath) -> None:
        """Ranks that restore on their own might each choose another step."""
        if self._is_alone and tensor._local_tensor.shape != tensor.shape:
            raise UnsupportedError(
                f"other ranks hold parts of {describe(path)}. Pass distributed=True to CheckpointManager, "
                "and restore on every rank."
            )

    def _jax_array(self, stored: StoredLeaf, spec: JaxSpec, path: IndexPath) -> Build:
        if stored.library == "jax":  # the template may not know that a value has lost its weak type
            spec = spec._replace(form=spec.form._replace(is_weak=JaxForm(*stored.details).is_weak))
        # Never tied, since JAX refuses to be donated one buffer twice.
        read = self._read(stored, path, spec.dtype, spec.shape, tie=object(), boxes=spec.boxes)
        return lambda: spec.make(read())

    def _sparse_tensor(self, stored: StateNode, live: StateNode, path: IndexPath) -> Build:
        if list(stored.tag[:3]) != list(live.tag[:3]):
            return self._misfit(path, f"is {_kind_of(live)}, but was saved as {_kind_of(stored)}")
        build = self._as_saved(stored, None, path, {"values": as_dtype(live.value.dtype)})
        return lambda: build().to(live.value.device)

    def _read(
        self, stored: StoredLeaf, path: IndexPath, dtype: DType, shape: Any = None, **needs: Any
    ) -> Build:
        """Tensors that were saved tied share one read, and so are tied again."""
        if stored.form == "python":  # a Python number has no precision to keep
            saved = self._catalogue[stored.key].type
            if dtype.kind != "b" and is_integer(saved.dtype) == is_integer(dtype):
                needs["declared"] = saved
        needs.setdefault("tie", (stored.key, dtype, shape))
        return self._wanted.add(self._wanted.name(path, stored.key), dtype=dtype, shape=shape, **needs)

    def _as_saved(
        self,
        stored: StateNode,
        live: StateNode | None,
        path: IndexPath,
        dtypes: Mapping[Any, DType] | None = None,
    ) -> Build:
        """The saved value. `live` only lends it classes and shardings.

        `dtypes` are for tensors among its children.
        """
        if stored.form == "ranks":
            return self._of_other_ranks(stored, live, path)
        if stored.form == "leaf":
            plain = self._saved_leaf(stored.data, live, path)
        else:
            others = live.children if live else {}
            builds = [
                self._saved_leaf(child.data, others.get(key), (*path, key), dtypes[key])
                if dtypes and key in dtypes
                else self._as_saved(child, others.get(key), (*path, key))
                for key, child in stored.children.items()
            ]
            plain = lambda: stored.plain([build() for build in builds])  # noqa: E731
        if not (stored.tag or (live and (live.tag or live.form == "dict"))):
            return plain
        return functools.partial(_typed, self._types, self._has_tags, stored, live, path, plain)

    def _saved_leaf(
        self, stored: StoredLeaf, live: StateNode | None, path: IndexPath, dtype: DType | None = None
    ) -> Build:
        if live and is_dtensor(live.data):
            saved = self._catalogue[stored.key].type.dtype
            return self._dtensor(stored, live.data, path, saved if dtype is None else dtype)
        library = stored.library if self._has_template else None
        if library == "jax":
            info = self._catalogue[stored.key]
            spec = JaxSpec(info.type.dtype, info.shape, JaxForm(*stored.details))
            if live and is_sharded(live.data):
                spec = JaxSpec.of(live.data)
            return self._jax_array(stored, spec, path)
        make = to_torch if library == "torch" else stored.value
        if dtype is not None:
            read = self._read(stored, path, dtype)
            return lambda: make(read())
        self._wanted.as_stored[stored.key] = None
        return functools.partial(_made, make, self._wanted.as_stored, stored.key)


def _made(make: Callable[[Array], Any], arrays: Mapping[str, Array], key: str) -> Any:
    return make(arrays[key])


def describe(path: IndexPath) -> str:
    return repr(dotted(path)) if path else "the state"


def _kind_of(node: StateNode) -> str:
    if node.kind == tags.SPARSE:
        return f"a {node.tag[1]} tensor of shape {tuple(node.tag[2])}"
    return {"none": "None", "leaf": "one value"}.get(kind := node.kind or node.form, f"a {kind}")


def _align(stored: StateNode, live: StateNode) -> None:
    """Give the stored children the live keys, where a named tuple, a wrapper or nesting changed them."""
    if tags.NAMED_TUPLE in (stored.kind, live.kind) and (stored.form == "dict") != (live.form == "dict"):
        keys = [*live.children, *range(len(live.children), len(stored.children))]
        stored.children = dict(zip(keys, stored.children.values(), strict=False))
    elif live.children.keys() != stored.children.keys():
        saved, own = ({key: None for key in each.children if isinstance(key, str)} for each in (stored, live))
        respelled = {old: new for new, old in stored_spellings(saved, list(own)).items()}
        stored.children = {respelled.get(key, key): child for key, child in stored.children.items()}
        redivide(stored, live)


def _typed(
    types: tags.Types,
    has_tags: bool,
    stored: StateNode,
    live: StateNode | None,
    path: IndexPath,
    plain: Build,
) -> Any:
    data = plain()
    try:
        if live and stored.form == live.form == "dict" and _has_type_of(stored, live):
            return live.with_items(data)
        if stored.tag:
            return types.join(stored.tag, data)
        return data if has_tags or not live or data is None else _untagged_like(live, data)
    except (MismatchError, *_UNSUITED) as error:
        reason = error.message if isinstance(error, MismatchError) else f"{error!r}."
        raise MismatchError(f"{describe(path)} cannot be made again: {reason}") from error


def _has_type_of(stored: StateNode, live: StateNode) -> bool:
    """For mappings and records. One of a class that has no tag was saved as a dict."""
    if stored.kind in (tags.DATACLASS, tags.NAMED_TUPLE):
        return stored.kind == live.kind and list(stored.tag[2:]) in ([], [live.tag[2]])
    if isinstance(live.value, dict):
        return not stored.tag or list(stored.tag) == list(live.tag)
    return is_jax_node(live.value) and list(stored.children) == list(live.children)


def _untagged_like(live: StateNode, data: Any) -> Any:
    """What a note without tags has made of a value like the live one, in that one's type again."""
    value = live.value
    if isinstance(value, deque) and isinstance(data, np.ndarray):
        items = data.tolist() if data.ndim == 1 else list(data)
        if data.dtype == object and not (value and isinstance(value[0], bytes)):
            items = list(map(decode_name, items))
        return deque(items, value.maxlen)
    if live.kind == tags.NAMED_TUPLE and isinstance(data, tuple | list):
        return live.with_items(dict(zip(live.children, data, strict=True)))
    return type(value)(data) if live.kind in (tags.ENUM, "torch.Size") else data
