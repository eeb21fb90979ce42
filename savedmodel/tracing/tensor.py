"""A traced tensor, and the few steps from which every handler builds its nodes."""

from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import numpy as np

from formats import dtypes
from formats.dtypes import Array, DType
from formats.errors import UnsupportedError
from savedmodel import ops
from savedmodel.core.operand import Handler, Operand, is_weak
from savedmodel.core.tracer import refusal
from savedmodel.tracing import graph
from savedmodel.tracing.dims import Dim, Dims, Unknown, to_partial
from savedmodel.tracing.graph import NodeOutput
from savedmodel.values.specs import TensorSpec

BOOL, INT32, INT64, FLOAT32, FLOAT64 = map(np.dtype, ("bool", "int32", "int64", "float32", "float64"))

_NO_VALUE = "a tensor has no value while its method is traced"
_PYTHON_ZEROS = {"i": 0, "f": 0.0, "c": 0j}


def _in_place(operate: Handler) -> Handler:
    def method(self: "Tensor", other: Any) -> Any:
        result = operate(self, other)
        if self.known_dims == ():  # as for NumPy's scalars, this only rebinds the name
            return result
        if not np.can_cast(result.dtype, self.dtype, "same_kind"):
            raise refusal(f"a result of {result.dtype} cannot be stored in {self}. Write `a = a + b`.")
        return as_tensor(result, self.dtype)

    return method


class Tensor(Operand):
    """Stands for an array in a method that is being traced. It is immutable."""

    def __init__(
        self, output: NodeOutput, dims: Dims | None, *, weak: bool = False, size: Dim | None = None
    ) -> None:
        self.output = output
        self.dtype = output.type.dtype
        self.known_dims = dims
        self.as_size = size  # the dimension that this scalar is the size of
        self._weak = weak

    @property
    def dims(self) -> Dims:
        if self.known_dims is None:
            raise refusal(
                "this needs the rank of a tensor that has none. Give its TensorSpec a shape such as "
                "[None, None], and let branches and loop variables keep their rank."
            )
        return self.known_dims

    @property
    def shape(self) -> tuple[Any, ...]:
        """An unknown size is a traced scalar."""
        return tuple(self.size_of(axis) for axis in range(len(self.dims)))

    @property
    def spec(self) -> TensorSpec:
        return TensorSpec(to_partial(self.known_dims), self.dtype)

    def size_of(self, axis: int) -> Any:
        size = self.dims[axis]
        if isinstance(size, int):
            return size
        sizes = emit("Shape", [self], INT64, (len(self.dims),), T=self.dtype, out_type=INT64)
        return Tensor(sizes[axis].output, (), weak=True, size=size)

    def here(self) -> "Tensor":
        """Itself, once it is known to be in reach of the current graph."""
        graph.current().local(self.output)
        return self

    def as_weak(self) -> "Tensor":
        return Tensor(self.output, self.known_dims, weak=True)

    def __repr__(self) -> str:
        return f"<traced {self.spec}>"

    def _traced(self) -> "Tensor":
        return self

    def _concrete(self) -> Array:
        raise graph.escaped()

    __iadd__, __isub__ = _in_place(Operand.__add__), _in_place(Operand.__sub__)
    __imul__, __itruediv__ = _in_place(Operand.__mul__), _in_place(Operand.__truediv__)
    __ifloordiv__, __imod__ = _in_place(Operand.__floordiv__), _in_place(Operand.__mod__)
    __ipow__ = _in_place(Operand.__pow__)

    def __len__(self) -> int:
        if not self.dims or not isinstance(self.dims[0], int):
            raise refusal(
                f"the length of {self} is not known while its method is traced. "
                "Use x.shape[0] for len(x), and savedmodel.while_loop for a loop over it."
            )
        return self.dims[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __bool__(self) -> NoReturn:
        raise refusal(
            f"{_NO_VALUE}, so `if`, `while`, `and`, `or`, `not`, min() and max() cannot test it. Write "
            "savedmodel.cond(test, if_true, if_false), savedmodel.while_loop, np.where, np.maximum, "
            "`&` or `|`."
        )

    def __index__(self) -> NoReturn:
        raise refusal(
            f"{_NO_VALUE}, so it cannot be a Python number. Write x.astype(dtype) to convert it, "
            "savedmodel.while_loop for range(n), np.full(shape, 0.0, like=x) for np.zeros(shape), "
            "and np.arange(n, like=x) for np.arange(n)."
        )

    __int__ = __float__ = __complex__ = item = tolist = numpy = __index__

    def __array__(self, dtype: Any = None, copy: Any = None) -> NoReturn:
        raise refusal(
            f"{_NO_VALUE}, so it cannot become a NumPy array. Write savedmodel.constant(array)[x] to "
            "index an array with it, np.stack for a list of tensors, and x.astype(t) for np.asarray(x, t)."
        )

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"a traced tensor has no {name!r}")
        raise refusal(f"a traced tensor has no {name!r}. Use the functions that docs/exporting.md lists.")

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        raise refusal(
            "a traced tensor cannot be changed in place. Make a new one with np.where or np.concatenate."
        )


def output_of(name: str, dtype: DType, dims: Dims | None) -> Tensor:
    return Tensor(NodeOutput(graph.current(), name, dtypes.stored_type_of(dtype), to_partial(dims)), dims)


def emit(op: str, inputs: Sequence[Tensor], dtype: DType, dims: Dims | None, /, **attributes: Any) -> Tensor:
    """Add a node of the op table, and give its first result."""
    name = graph.current().add(op, [each.output for each in inputs], attributes)
    names = ops.OPS[op].outputs
    assert isinstance(names, tuple)
    return output_of(f"{name}:{names[0]}:0", dtype, dims)


def _holds_operand(value: Any) -> bool:
    return isinstance(value, Operand) or (isinstance(value, list | tuple) and any(map(_holds_operand, value)))


def as_operand(value: Any) -> Any:
    """A tensor, a Python number or an array, with no node added for a constant yet."""
    if isinstance(value, Operand):
        return value._traced()
    if is_weak(value):
        return value
    if _holds_operand(value):
        return np.stack([as_tensor(item) for item in value])
    try:
        array = dtypes.as_tensor(value)
        dtypes.stored_type_of(array.dtype)
    except (UnsupportedError, ValueError):
        raise refusal(f"a {type(value).__name__} is no tensor. Use an array, a number or a string.") from None
    return array


def as_tensor(value: Any, dtype: DType | None = None) -> Tensor:
    """`value` as a tensor with a dtype of its own, cast if one is given."""
    value = as_operand(value)
    if not isinstance(value, Tensor):
        try:
            array = np.asarray(value, dtype)
        except (OverflowError, ValueError) as error:
            raise refusal(f"{error}. Use a wider dtype.") from None
        if dtype == dtypes.OBJECT and np.asarray(value).dtype != dtype:
            raise refusal(f"{value} cannot stand among strings: strings and numbers do not mix.")
        return Tensor(graph.current().constant(array), array.shape)
    if dtype is None or dtype == value.dtype:
        return Tensor(value.output, value.known_dims, size=value.as_size) if value._weak else value
    if dtypes.OBJECT in (dtype, value.dtype):
        raise refusal(
            f"{value} cannot be cast to {dtypes.dtype_name(dtype)}: strings and numbers do not mix."
        )
    # TensorFlow casts its smallest types only to and from their own kind.
    for small in (value.dtype, dtype):
        if small.itemsize == 1 and small.char not in "?bB" and carrier(small) not in (value.dtype, dtype):
            value = as_tensor(value, carrier(small))
    return emit("Cast", [value], dtype, value.known_dims, SrcT=value.dtype, DstT=dtype)


def stand_in(operand: Any) -> Any:
    """For a result of `as_operand`, a value that NumPy promotes in the same way."""
    if not isinstance(operand, Tensor):
        return operand
    return _PYTHON_ZEROS[operand.dtype.kind] if is_weak(operand) else np.zeros((), operand.dtype)


def promoted(*operands: Any) -> DType:
    """NumPy's common dtype for results of `as_operand`."""
    try:
        return np.result_type(*map(stand_in, operands))
    except TypeError as error:
        raise refusal(f"{error}. Convert one of them with astype.") from None


def carrier(dtype: DType) -> DType:
    """The dtype to compute in, as TensorFlow's CPU kernels cover few. Casting back gives NumPy's result."""
    if dtype.kind in "cO" or dtype.itemsize == 8 or dtype in (FLOAT32, INT32):
        return dtype
    return FLOAT32 if dtypes.is_floating(dtype) else INT64 if dtype.itemsize == 4 else INT32


def ring_carrier(dtype: DType) -> DType:
    """As `carrier`, for sums and products, where uint64 may wrap around as int64."""
    if dtype == dtypes.OBJECT:
        raise refusal("this needs numbers, but the tensor holds strings.")
    return INT64 if dtype == np.uint64 else carrier(dtype)


def integer_vector(values: Any) -> tuple[Tensor, Dims]:
    """Integers, some of them traced, as an int64 vector, with what is known of each."""
    if isinstance(values, np.ndarray | Tensor) and values.ndim == 1:
        values = list(values)
    items = [as_operand(each) for each in (values if isinstance(values, list | tuple) else [values])]
    if any(np.ndim(each) or promoted(each).kind not in "iu" for each in items):
        raise refusal(f"expected integers, found {values}.")
    known = tuple((each.as_size or Unknown()) if isinstance(each, Tensor) else int(each) for each in items)
    if not _holds_operand(items):
        return as_tensor(np.array(items, INT64)), known
    scalars = [as_tensor(each, INT64) for each in items]
    return emit("Pack", scalars, INT64, (len(items),), N=len(items), T=INT64), known
