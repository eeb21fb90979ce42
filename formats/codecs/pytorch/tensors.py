"""Recognises the calls by which PyTorch would rebuild a tensor."""

from typing import Any, NamedTuple

from formats import dtypes
from formats.codecs.pytorch.pickles import Global, Object, Persistent
from formats.dtypes import Shape
from formats.layout.decoding import corrupt
from formats.limits import MAX_NESTING, MAX_RANK

PACKED_FLOAT4 = "float4_e2m1fn_x2"  # two values to each element
_STORAGE_TYPES = {
    "DoubleStorage": "float64",
    "FloatStorage": "float32",
    "HalfStorage": "float16",
    "BFloat16Storage": "bfloat16",
    "LongStorage": "int64",
    "IntStorage": "int32",
    "ShortStorage": "int16",
    "CharStorage": "int8",
    "ByteStorage": "uint8",
    "UntypedStorage": "uint8",
    "BoolStorage": "bool",
    "ComplexDoubleStorage": "complex128",
    "ComplexFloatStorage": "complex64",
    "QInt8Storage": "qint8",
    "QInt32Storage": "qint32",
    "QUInt8Storage": "quint8",
    "QUInt4x2Storage": "quint4x2",
    "QUInt2x4Storage": "quint2x4",
}
_WRAPPERS = {
    "Parameter",
    "_rebuild_parameter",
    "_rebuild_parameter_with_state",
    "_rebuild_device_tensor_from_cpu_tensor",
}


class StorageReference(NamedTuple):
    key: str
    type_name: str
    offset: int = 0  # before PyTorch 0.4, a storage could itself be a view


class View(NamedTuple):
    """A strided tensor. Its offset and strides count elements."""

    storage: str
    type_name: str
    offset: int
    shape: Shape
    strides: Shape
    flags: frozenset[str] = frozenset()  # "conj" and "neg", which PyTorch applies when it reads the values
    quantizer: Any = None


class Unreadable(NamedTuple):
    type_name: str
    shape: Shape
    problem: str


def is_tensor(value: Any) -> bool:
    match value:
        case Object(maker=Global(module, name)) if module.partition(".")[0] == "torch":
            return (
                name.startswith("_rebuild_") or name in ("Parameter", "Variable") or name.endswith("Tensor")
            )
    return False


def attributes_of(tensor: Object | Persistent) -> Any:
    """What was set on a dense tensor, such as the scales that a quantizing library hangs on a weight."""
    match tensor:
        case Object(maker=Global(_, "_rebuild_parameter_with_state"), arguments=(_, _, _, state)):
            return state
        case Object(maker=Global(_, "_rebuild_from_type_v2"), arguments=(Global(_, inner), _, _, state)):
            return state if inner.startswith("_rebuild_tensor") else None
    return None


def describe(tensor: Object | Persistent) -> View | Unreadable:
    if isinstance(tensor, Persistent):
        match tensor.key:
            case ("storage", _, _, _, _, (_, _, count)) | ("storage", _, _, _, count, *_):
                return _view(tensor, 0, (count,), (1,))
        return Unreadable("unknown", (), "it refers to data outside the file")
    name, arguments = _unwrap(tensor)
    match name, arguments:
        case "_rebuild_tensor" | "_rebuild_tensor_v2", (storage, offset, shape, strides, *rest):
            return _view(storage, offset, shape, strides)._replace(flags=_flags(rest[2:]))
        case "_rebuild_tensor_v3", (storage, offset, shape, strides, _, _, Global(_, type_name), *rest):
            return _view(storage, offset, shape, strides)._replace(type_name=type_name, flags=_flags(rest))
        case "_rebuild_qtensor", (storage, offset, shape, strides, quantizer, *_):
            return _view(storage, offset, shape, strides)._replace(quantizer=quantizer)
        case "_rebuild_sparse_tensor", (_, (_, _, *rest)):
            shapes = [as_shape(each) for each in rest[:2] if _is_size(each)]
            problem = "it is a sparse tensor, which cannot be read: save it after to_dense()"
            return Unreadable("sparse", shapes[0] if shapes else (), problem)
        case "_rebuild_meta_tensor_no_storage", (_, shape, *_):
            return Unreadable("meta", as_shape(shape), "it was saved from the meta device, with no values")
        case "_rebuild_wrapper_subclass", (Global(_, subclass), _, shape, *_):
            problem = f"it is a {subclass[:100]}, whose values only that class can compute"
            return Unreadable(subclass[:100], as_shape(shape), problem)
    return Unreadable("unknown", (), f"PyTorch would make it with {name[:100]}, which is not supported")


def _unwrap(tensor: Object) -> tuple[str, Any]:
    """The innermost call of a parameter, or of a tensor that has a subclass or attributes."""
    name, arguments = _call_of(tensor)
    for _ in range(MAX_NESTING):
        if not isinstance(arguments, tuple) or len(arguments) > 16:
            break
        match arguments:
            case (Object() as inner, *_) if name in _WRAPPERS and is_tensor(inner):
                name, arguments = _call_of(inner)
            case (Global(_, function), _, inner_arguments, _) if name.startswith("_rebuild_from_type"):
                name, arguments = function, inner_arguments
            case _:
                return name, arguments
    raise corrupt("its pickle does not describe a tensor")


def _call_of(tensor: Object) -> tuple[str, Any]:
    """Before PyTorch 0.4, a tensor or a parameter was made empty and then given its state."""
    match tensor.maker.name, tensor.state:
        case "Parameter" | "Variable", (Object(), _, _, _, _):
            return "Parameter", tensor.state
        case _, (Persistent(), _, _, _):
            return "_rebuild_tensor", tensor.state
    return tensor.maker.name, tensor.arguments


def _view(storage: Any, offset: Any, shape: Any, strides: Any) -> View:
    reference = storage_reference(storage.key) if isinstance(storage, Persistent) else None
    [offset], shape, strides = as_shape((offset,)), as_shape(shape), as_shape(strides)
    if reference is None or len(shape) != len(strides):
        raise corrupt("its pickle gives it no storage, or strides that do not fit its shape")
    return View(reference.key, reference.type_name, reference.offset + offset, shape, strides)


def _flags(rest: list[Any]) -> frozenset[str]:
    entries = rest[0].entries if rest and isinstance(rest[0], Object) else []
    return frozenset(key for key, is_set in entries[:16] if key in ("conj", "neg") and is_set)


def storage_reference(key: Any) -> StorageReference | None:
    match key:
        case ("storage", Global(_, storage_type), str(name), _, _, (_, offset, _)):
            return StorageReference(
                name, _STORAGE_TYPES.get(storage_type, storage_type), *as_shape((offset,))
            )
        case ("storage", Global(_, storage_type), str(name), *_):
            return StorageReference(name, _STORAGE_TYPES.get(storage_type, storage_type))
    return None


def _is_size(value: Any) -> bool:
    return isinstance(value, Object) and value.maker == Global("torch", "Size")


def as_shape(value: Any) -> Shape:
    """A tuple or a `torch.Size` of counts. `make_kind` refuses one whose rank is past the limit."""
    match value:
        case Object(arguments=(sizes,)) if _is_size(value):
            value = sizes
    if isinstance(value, tuple | list):
        shape = tuple(value[: MAX_RANK + 1])
        if all(type(size) is int and 0 <= size < 1 << 63 for size in shape):
            return shape
    raise corrupt("its pickle gives it an impossible shape, stride or offset")


def stored_type(type_name: str) -> dtypes.StoredType | None:
    stored = dtypes.BY_NAME.get("float4_e2m1fn" if type_name == PACKED_FLOAT4 else type_name)
    return stored if stored and not stored.is_object else None
