"""The groups and attributes of an HDF5 file, where Keras keeps a model's architecture and layer order."""

from collections.abc import Mapping
from typing import Any

import h5py
from h5py import h5o

from formats.codecs.hdf5 import conventions, library, walk
from formats.codecs.writer import Attributes
from formats.errors import UnsupportedError
from formats.layout.decoding import is_unicode
from formats.storage import File

_OURS = "savedmodel."


def read_attributes(file: File) -> Attributes:
    attributes: Attributes = library.call(file, f"{__name__}:_read_all")
    return attributes


def _read_all(root: Any, file: File) -> Attributes:
    paths = [b"/"]
    h5o.visit(root.id, paths.append, order=walk.AS_STORED)
    found = Attributes({}, {})
    for path in paths:
        member, name = root[path], path.decode(errors="surrogateescape").lstrip("/")
        if isinstance(member, h5py.Group) and is_unicode(name):
            found.groups[name] = _read(member, name)
        elif isinstance(member, h5py.Dataset) and (values := _read(member, name)):
            if conventions.NAME in member.attrs:
                name = conventions.original_name(name, member.attrs[conventions.NAME])
            # Keras marks its bfloat16 so, and the writer does that for the dtype that it writes.
            if member.dtype.kind == "V":
                values.pop(conventions.KERAS_DTYPE.decode(), None)
            found.tensors[name] = values
    return found


def _read(member: Any, path: str) -> dict[str, tuple[Any, Any]]:
    values = {}
    for name in (each for each in member.attrs if not str(each).startswith(_OURS)):
        stored = member.attrs.get_id(name)
        if stored.get_type().detect_class(h5py.h5t.REFERENCE):
            raise UnsupportedError(
                f"the attribute {name!r} of {path or '/'!r} refers to other objects, and cannot be copied. "
                "For the tensors alone, write another format."
            )
        values[name] = member.attrs[name], stored.dtype
    return values


def write_attributes(root: Any, attributes: Attributes, paths: Mapping[str, str]) -> None:
    """`paths` has each tensor's dataset."""
    members = [(root[paths[name]], values) for name, values in attributes.tensors.items()]
    for path, values in attributes.groups.items():
        members.append((root.require_group(path or "/"), values))
    for member, values in members:
        for name, (value, dtype) in values.items():
            member.attrs.create(name, value, dtype=dtype)
