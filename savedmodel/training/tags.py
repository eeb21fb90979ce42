"""Typed values as a tag and plain data, and back.

A tag is a list for JSON: a kind, and what that kind needs besides the data. It never makes us import a
module or call a class that it names. A library's types come from the table here, and the program's own are
looked for among the classes that it has already defined.
"""

import builtins
import dataclasses
import datetime
import enum
import importlib
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from formats import dlpack, dtypes
from formats.errors import MismatchError

Tag: TypeAlias = Sequence[Any]

ENUM, DATACLASS, NAMED_TUPLE, SPARSE = "enum", "dataclass", "named tuple", "sparse tensor"
_FACTORIES = ("list", "dict", "set", "int", "float")
_PACKED = {float: np.float64, int: np.int64, bool: np.bool_, str: object, bytes: object}
_MAIN_MODULES = ("__main__", "__mp_main__")
_SPARSE_PARTS = {
    "sparse_coo": ("_indices", "_values"),
    "sparse_csr": ("crow_indices", "col_indices", "values"),
    "sparse_bsr": ("crow_indices", "col_indices", "values"),
    "sparse_csc": ("ccol_indices", "row_indices", "values"),
    "sparse_bsc": ("ccol_indices", "row_indices", "values"),
}


class _Row(NamedTuple):
    split: Callable[[Any], tuple[Any, ...] | None]
    """Gives the plain data and then the tag's details, or None for a value that would not come back."""
    join: Callable[..., Any]
    """Takes the class, the plain data and the details."""


def _as(plain: Callable[[Any], Any]) -> _Row:
    """For a class whose constructor takes the plain data."""
    return _Row(lambda value: (plain(value),), lambda kind, data: kind(data))


def _attributes(*names: str) -> _Row:
    """For a class whose constructor takes these attributes."""
    return _Row(lambda value: ([getattr(value, name) for name in names],), lambda kind, data: kind(*data))


def _pack(collection: Iterable[Any]) -> tuple[Any, bool]:
    """The items, as one array if they are scalars of one type; and whether those are NumPy's."""
    items = list(collection)
    kind = type(items[0]) if len(set(map(type, items))) == 1 else object
    if kind in _PACKED and (kind is not int or -(1 << 63) <= min(items) <= max(items) < 1 << 63):
        return np.array(items, _PACKED[kind]), False
    is_numpy = issubclass(kind, np.number | np.bool_)
    return np.array(items) if is_numpy else items, is_numpy


def _unpack(kind: type, items: Any, is_numpy: bool, *arguments: Any) -> Any:
    return kind(items.tolist() if isinstance(items, np.ndarray) and not is_numpy else items, *arguments)


def _split_defaultdict(value: Any) -> tuple[Any, ...] | None:
    names = [name for name in _FACTORIES if value.default_factory is getattr(builtins, name)]
    return (dict(value), *names) if names else None


def _join_defaultdict(kind: type, items: Any, factory: str) -> Any:
    return kind({name: getattr(builtins, name) for name in _FACTORIES}[factory], items)


def _split_time(value: Any) -> tuple[Any, ...] | None:
    if value.tzinfo is None or type(value.tzinfo) is datetime.timezone:
        return value.isoformat(), value.fold, None
    zone = value.tzinfo.key if _name_of(type(value.tzinfo)) == "zoneinfo.ZoneInfo" else None
    return (value.isoformat(), value.fold, zone) if zone else None


def _join_time(kind: Any, text: str, fold: int, zone: str | None) -> Any:
    value = kind.fromisoformat(text).replace(fold=fold)
    return value.replace(tzinfo=_library_class("zoneinfo.ZoneInfo")(zone)) if zone else value


def _torch_constant(kind: type, name: str) -> Any:
    if not isinstance(constant := vars(sys.modules["torch"]).get(name), kind):
        raise MismatchError(f"this PyTorch has no {kind.__name__} {name!r}.")
    return constant


def _split_dtype(value: Any) -> tuple[Any, ...] | None:
    dtype = np.dtype(value)
    text = dtype.str if dtype.isbuiltin != 2 else dtype.name  # 2 is for those that ml_dtypes adds
    return None if dtype.names or dtype.subdtype or dtype.kind == "T" else (text,)


def _join_dtype(text: str) -> Any:
    return dtypes.BY_NAME[text].dtype if text in dtypes.BY_NAME else np.dtype(text)


def _jax_scalar_type(text: str) -> Any:
    return getattr(importlib.import_module("jax.numpy"), _join_dtype(text).name)


_COLLECTION = _Row(_pack, _unpack)
_NAMESPACE = _Row(lambda value: (dict(vars(value)),), lambda kind, attributes: kind(**attributes))
_TORCH_CONSTANT = _Row(lambda value: (str(value).removeprefix("torch."),), _torch_constant)
_LIBRARY_TYPES = {
    "builtins.set": _COLLECTION,
    "builtins.frozenset": _COLLECTION,
    "builtins.bytearray": _as(bytes),
    "builtins.range": _attributes("start", "stop", "step"),
    "builtins.slice": _attributes("start", "stop", "step"),
    "collections.deque": _Row(lambda value: (*_pack(value), value.maxlen), _unpack),
    "collections.OrderedDict": _as(dict),
    "collections.Counter": _as(dict),
    "collections.defaultdict": _Row(_split_defaultdict, _join_defaultdict),
    "argparse.Namespace": _NAMESPACE,
    "types.SimpleNamespace": _NAMESPACE,
    "pathlib.PosixPath": _as(str),
    "pathlib.PurePosixPath": _as(str),
    "pathlib.PureWindowsPath": _as(str),
    "datetime.datetime": _Row(_split_time, _join_time),
    "datetime.time": _Row(_split_time, _join_time),
    "datetime.date": _attributes("year", "month", "day"),
    "datetime.timedelta": _attributes("days", "seconds", "microseconds"),
    "decimal.Decimal": _as(str),
    "fractions.Fraction": _attributes("numerator", "denominator"),
    "uuid.UUID": _as(str),
    "numpy.str_": _as(str),
    "numpy.bytes_": _as(bytes),
    "numpy.dtype": _Row(_split_dtype, lambda _, text: _join_dtype(text)),
    "numpy.generic": _Row(_split_dtype, lambda _, text: _join_dtype(text).type),  # a class, as np.float32 is
    "jax._ScalarMeta": _Row(_split_dtype, lambda _, text: _jax_scalar_type(text)),  # as jnp.float32 is
    "torch.dtype": _TORCH_CONSTANT,
    "torch.layout": _TORCH_CONSTANT,
    "torch.memory_format": _TORCH_CONSTANT,
    "torch.device": _as(str),
    "torch.Size": _as(tuple),
}


def _name_of(kind: type) -> str:
    return f"{str(kind.__module__).partition('.')[0]}.{kind.__qualname__}"


def _library_class(name: str) -> Any:
    package, _, attribute = name.partition(".")
    return getattr(importlib.import_module(package), attribute, None)


def _is_dataclass(kind: Any) -> bool:
    """Whether it is one whose instances are no more than their attributes."""
    is_inert = kind.__new__ is object.__new__ and not hasattr(kind, "__del__")
    return dataclasses.is_dataclass(kind) and is_inert and not hasattr(kind, "keys")


_OWN_KINDS: dict[str, Callable[[type], bool]] = {
    ENUM: lambda kind: issubclass(kind, enum.Enum),
    NAMED_TUPLE: lambda kind: issubclass(kind, tuple) and hasattr(kind, "_fields"),
    DATACLASS: _is_dataclass,
}


def split(value: Any) -> tuple[Tag, Any]:
    """Its tag and its plain data. A value that has no tag is its own data."""
    if dlpack.is_torch(value):
        return _split_sparse(value)
    kind = type(value)
    name = "numpy.dtype" if isinstance(value, np.dtype) else _name_of(kind)
    if isinstance(value, type) and np.generic in value.__mro__:
        name = "numpy.generic"
    if name in _LIBRARY_TYPES and (parts := _LIBRARY_TYPES[name].split(value)):
        return (name, *parts[1:]), parts[0]
    for own, is_of_kind in _OWN_KINDS.items():
        if is_of_kind(kind):
            return (own, kind.__module__, kind.__qualname__), _own_data(own, value)
    return (), value


def _own_data(own: str, value: Any) -> Any:
    if own == ENUM:  # by name, since `auto()` renumbers the members when one is added
        return value.value if isinstance(value, enum.Flag) else value.name
    if own == NAMED_TUPLE:
        return dict(zip(value._fields, value, strict=True))
    names = [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
    return {name: getattr(value, name) for name in names} | getattr(value, "__dict__", {})


def is_sparse(tensor: Any) -> bool:
    return tensor.layout is not sys.modules["torch"].strided


def _split_sparse(tensor: Any) -> tuple[Tag, Any]:
    if (layout := str(tensor.layout).removeprefix("torch.")) not in _SPARSE_PARTS:
        return (), tensor
    parts = {name.lstrip("_"): getattr(tensor.detach(), name)() for name in _SPARSE_PARTS[layout]}
    return (SPARSE, layout, list(tensor.shape), tensor.is_sparse and tensor.is_coalesced()), parts


def _join_sparse(parts: Any, layout: str, shape: list[int], is_coalesced: bool) -> Any:
    torch = importlib.import_module("torch")
    tensors = [torch.as_tensor(parts[name.lstrip("_")]) for name in _SPARSE_PARTS[layout]]
    if layout == "sparse_coo":
        return torch.sparse_coo_tensor(*tensors, shape, check_invariants=True, is_coalesced=is_coalesced)
    return torch.sparse_compressed_tensor(*tensors, shape, layout=vars(torch)[layout], check_invariants=True)


def join_own(own: str, kind: Any, data: Any) -> Any:
    """An enum's member, a named tuple or a dataclass. The class's constructor does not run."""
    if own == ENUM:
        if not issubclass(kind, enum.Flag) and data not in kind.__members__:
            raise MismatchError(f"{kind.__qualname__} has no member {data!r}.")
        return kind(data) if issubclass(kind, enum.Flag) else kind[data]
    fields = kind._fields if own == NAMED_TUPLE else [field.name for field in dataclasses.fields(kind)]
    # A dataclass may have attributes besides its fields.
    if not data.keys() >= set(fields) or (len(data) > len(fields) and not kind.__dictoffset__):
        raise MismatchError(
            f"{kind.__qualname__} has the fields {list(fields)}, but {list(data)} were saved."
        )
    if own == NAMED_TUPLE:
        return tuple.__new__(kind, [data[name] for name in fields])
    value = object.__new__(kind)
    for name, item in data.items():
        if name in fields:
            object.__setattr__(value, name, item)
        else:
            vars(value)[name] = item
    return value


class Types:
    """Gives tagged data its type.

    `examples` are tagged values of the program's, whose classes go before others of the same name. Unless
    `is_strict`, data stays plain where the program has not loaded its class, PyTorch's and JAX's too.
    """

    def __init__(self, examples: Iterable[tuple[Tag, Any]] = (), *, is_strict: bool) -> None:
        self._classes: dict[Tag, type | None] = {
            tuple(tag): type(value) for tag, value in examples if tag[0] in _OWN_KINDS
        }
        self._is_strict = is_strict

    def join(self, tag: Tag, data: Any) -> Any:
        name, *details = tag
        if name in _OWN_KINDS:
            if details and (kind := self.find(tag)):
                return join_own(name, kind, data)
            if details and self._is_strict:
                raise MismatchError(
                    f"the program has no {name} {'.'.join(details)}, or has several. Import it, or put one "
                    "into the state."
                )
            return tuple(data.values()) if name == NAMED_TUPLE else data
        package = "torch" if name == SPARSE else name.partition(".")[0]
        if package in ("torch", "jax") and not self._is_strict and package not in sys.modules:
            return data
        if name == SPARSE:
            return _join_sparse(data, *details)
        row = _LIBRARY_TYPES[name]
        return row.join(_library_class(name), data, *details)

    def find(self, tag: Tag) -> type | None:
        """The program's class for an enum, a named tuple or a dataclass."""
        if (key := tuple(tag)) not in self._classes:
            own, module, name = key
            found: Any = sys.modules.get(module)
            for part in name.split("."):  # not `getattr`, with which a lazy module would import
                found = getattr(found, "__dict__", {}).get(part)
            if not (isinstance(found, type) and _OWN_KINDS[own](found)):
                defined = set(filter(_OWN_KINDS[own], _classes_named(module, name)))
                found = defined.pop() if len(defined) == 1 else None
            self._classes[key] = found
        return self._classes[key]


def _classes_named(module: str, name: str) -> Iterator[type]:
    """This finds a class that a function defined, and that of a script which is now imported or now run."""
    pending, seen = list[type]([object]), set()
    for kind in pending:
        if id(kind) not in seen:
            seen.add(id(kind))
            pending += type.__subclasses__(kind)
            if kind.__qualname__ == name and (
                kind.__module__ in (module, *_MAIN_MODULES) or module in _MAIN_MODULES
            ):
                yield kind
