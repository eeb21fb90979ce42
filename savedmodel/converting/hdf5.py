"""Carries groups and attributes from HDF5 to HDF5, so that Keras loads the result as it did the source."""

import re
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from formats.errors import UnsupportedError, bulleted
from formats.interface import Attributes
from savedmodel.converting.choice import Choice
from savedmodel.converting.plan import Input, Transfer

# Keras splits a long list over numbered attributes.
_LISTS_MEMBERS = re.compile(r"(layer|weight)_names\d*")
_KERAS_VARIABLE = re.compile(r"vars/\d+$")


def carry_attributes(inputs: Sequence[Input], entries: Sequence[Transfer], choice: Choice) -> Attributes:
    """Under their new names. A group goes only if it had tensors, and has none left."""
    from formats.codecs.hdf5.attributes import read_attributes

    new_names = {each.name: each.result.name for each in entries}
    names = set(new_names.values())
    filled, carried = _groups_of(names), Attributes({}, {})
    levels = re.split("[./]", choice.subtree.strip("./")) if choice.subtree else []
    below = re.compile("".join(f"{re.escape(level)}(?:[./]|$)" for level in levels))
    for checkpoint in (each.checkpoint for each in inputs if each.checkpoint.format in ("hdf5", "keras")):
        were_filled = _groups_of(checkpoint.tensors)
        for groups, tensors in map(read_attributes, checkpoint.index.files):
            for path, values in tensors.items():
                if (found := below.match(path)) and path[found.end() :] in new_names:
                    carried.tensors[new_names[path[found.end() :]]] = values
            for path, values in groups.items():
                if found := below.match(path):
                    old = path[found.end() :]
                    new = old and choice.rename(f"{old}/").rstrip("/")
                    if new in filled or (
                        old not in were_filled and names.isdisjoint(_groups_of([f"{new}/"]))
                    ):
                        carried.groups[new] = values | carried.groups.get(new, {})
    return carried


def _groups_of(names: Iterable[str]) -> set[str]:
    groups = {""}
    for name in names:
        while (name := name.rpartition("/")[0]) not in groups:
            groups.add(name)
    return groups


def check_loadable(entries: Sequence[Transfer], attributes: Attributes, destination: str) -> None:
    """Keras's legacy files list layers and weights in attributes. Its newer ones number the variables."""
    names = {each.result.name for each in entries}
    listed = list(_listed_members(attributes))
    if missing := [repr(path) for path in listed if path not in names and path not in attributes.groups]:
        raise UnsupportedError(
            "Keras could not load the result, whose attributes list what it would lack. For the tensors "
            f"alone, write another format or pass force=True.{bulleted(missing, most=5)}"
        )
    opaque = [each.result.dtype for each in entries if each.result.dtype != each.stored.dtype]
    if listed and opaque and opaque[0].type.__module__ != "numpy":
        raise UnsupportedError(
            f"Keras cannot read {opaque[0]} from its legacy .h5 files. Use float16, or pass force=True."
        )
    # Under this suffix, today's Keras reads no legacy file. One that had the suffix is no worse for it.
    is_renamed = not listed or not all(each.checkpoint.path.endswith(".weights.h5") for each in entries)
    if destination.endswith(".weights.h5") and is_renamed and not any(map(_KERAS_VARIABLE.search, names)):
        raise UnsupportedError(
            "Keras's load_weights would find nothing in it: it needs names such as layers/dense/vars/0. "
            "Choose a name that ends in .h5 alone, or pass force=True.",
            path=destination,
        )


def _listed_members(attributes: Attributes) -> Iterator[str]:
    if "model_config" in attributes.groups.get("", ()):
        yield "model_weights"
    for group, values in attributes.groups.items():
        for key in filter(_LISTS_MEMBERS.fullmatch, map(str, values)):
            for each in np.ravel(values[key][0]).tolist():
                name = each.decode(errors="surrogateescape") if isinstance(each, bytes) else each
                yield f"{group}/{name}".lstrip("/")
