"""NumPy's operators, methods and protocols, for traced tensors and for variables.

While a method is traced they add nodes, by the handlers in `HANDLERS`. At other times they are NumPy's own.
"""

import functools
import inspect
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, Self, TypeVar

import numpy as np

from formats.dtypes import Array, as_dtype
from savedmodel.core.tracer import TRACER, is_tracing, refusal

Handler = Callable[..., Any]
HANDLERS: dict[Any, Handler] = {}
"""By NumPy function, by ufunc, or by a ufunc and the name of its method."""

_Handler = TypeVar("_Handler", bound=Handler)
_signature = functools.cache(inspect.signature)


def handles(*functions: Any) -> Callable[[_Handler], _Handler]:
    def register(handler: _Handler) -> _Handler:
        HANDLERS.update(dict.fromkeys(functions, handler))
        return handler

    return register


def _resolve(value: Any) -> Any:
    """`value`, with each operand in it as a tensor if a method is being traced, and as an array if not."""
    if isinstance(value, Operand):
        return value._traced() if is_tracing() else value._concrete()
    if type(value) in (list, tuple):
        return type(value)(map(_resolve, value))
    return value


def _dispatch(key: Any, function: Handler, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    if kwargs.get("out") is not None and (is_tracing() or _has_operand(kwargs["out"])):
        raise refusal(f"{name} cannot write into its `out` here. Write `a = a + b`, not `a += b`.")
    args, kwargs = _resolve(args), {keyword: _resolve(value) for keyword, value in kwargs.items()}
    if not is_tracing():
        return function(*args, **kwargs)
    if key not in HANDLERS:
        raise refusal(f"{name} cannot be traced. Build it from the functions that docs/exporting.md lists.")
    kwargs.pop("out", None)
    try:
        _signature(HANDLERS[key]).bind(*args, **kwargs)
    except TypeError as error:
        taken = ", ".join(_signature(HANDLERS[key]).parameters)
        raise refusal(f"{name} cannot be traced with these arguments ({error}). It takes: {taken}.") from None
    return HANDLERS[key](*args, **kwargs)


def _has_operand(value: Any) -> bool:
    return any(isinstance(each, Operand) for each in (value if isinstance(value, tuple) else [value]))


def _operator(ufunc: np.ufunc, *, reflected: bool = False) -> Handler:
    def method(*operands: Any) -> Any:
        result = ufunc(*(operands[::-1] if reflected else operands))
        # Python's own arithmetic gives a Python number, which NumPy then treats as weakly typed.
        if all(map(is_weak, operands)) and result.dtype.kind != "b":
            result = result.as_weak()
        return result

    return method


def _both(ufunc: np.ufunc) -> tuple[Handler, Handler]:
    return _operator(ufunc), _operator(ufunc, reflected=True)


def _method(function: Handler) -> Handler:
    return lambda self, *args, **kwargs: function(self, *args, **kwargs)


def is_weak(value: Any) -> bool:
    """Whether it is a Python number, or stands for one, and so takes the dtype of the array that it meets."""
    return type(value) in (int, float, complex) or (isinstance(value, Operand) and value._weak)


class Operand:
    _weak = False

    def _traced(self) -> Any:
        """The tensor that this is in the current trace."""
        raise NotImplementedError

    def _concrete(self) -> Array:
        """The value, for code that is not traced."""
        raise NotImplementedError

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        key, name = (ufunc, "") if method == "__call__" else ((ufunc, method), f".{method}")
        return _dispatch(key, getattr(ufunc, method), f"numpy.{ufunc.__name__}{name}", inputs, kwargs)

    def __array_function__(self, function: Handler, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return _dispatch(function, function, f"{function.__module__}.{function.__name__}", args, kwargs)

    def __getitem__(self, index: Any) -> Any:
        return _dispatch(operator.getitem, operator.getitem, "indexing", (self, index), {})

    __add__, __radd__ = _both(np.add)
    __sub__, __rsub__ = _both(np.subtract)
    __mul__, __rmul__ = _both(np.multiply)
    __matmul__, __rmatmul__ = _both(np.matmul)
    __truediv__, __rtruediv__ = _both(np.divide)
    __floordiv__, __rfloordiv__ = _both(np.floor_divide)
    __mod__, __rmod__ = _both(np.remainder)
    __rpow__ = _operator(np.power, reflected=True)
    __and__, __rand__ = _both(np.bitwise_and)
    __or__, __ror__ = _both(np.bitwise_or)
    __xor__, __rxor__ = _both(np.bitwise_xor)
    __lshift__, __rlshift__ = _both(np.left_shift)
    __rshift__, __rrshift__ = _both(np.right_shift)
    __divmod__, __rdivmod__ = _both(np.divmod)
    __lt__, __gt__ = _operator(np.less), _operator(np.greater)
    __le__, __ge__ = _operator(np.less_equal), _operator(np.greater_equal)
    __neg__, __pos__ = _operator(np.negative), _operator(np.positive)
    __abs__, __invert__ = _operator(np.absolute), _operator(np.invert)

    def __pow__(self, exponent: Any) -> Any:
        if type(exponent) is int and exponent == 2:  # as NumPy does; it is much quicker
            return _operator(np.square)(self)
        return _operator(np.power)(self, exponent)

    def __eq__(self, other: object) -> Any:
        return self._compare(np.equal, other)

    def __ne__(self, other: object) -> Any:
        return self._compare(np.not_equal, other)

    __hash__ = object.__hash__

    def _compare(self, ufunc: Handler, other: object) -> Any:
        if is_tracing():
            return NotImplemented if other is None else ufunc(self, other)
        # Against anything else it is identity, so that `variable in variables` works and reads nothing.
        return (
            ufunc(self, other)
            if isinstance(other, np.ndarray | np.generic | int | float | list)
            else NotImplemented
        )

    all, any = _method(np.all), _method(np.any)
    argmax, argmin, argsort = _method(np.argmax), _method(np.argmin), _method(np.argsort)
    conj, copy, diagonal, dot = _method(np.conj), _method(np.copy), _method(np.diagonal), _method(np.dot)
    cumprod, cumsum = _method(np.cumprod), _method(np.cumsum)
    flatten, ravel = _method(np.ravel), _method(np.ravel)
    max, mean, min, prod = _method(np.max), _method(np.mean), _method(np.min), _method(np.prod)
    nonzero, repeat, round = _method(np.nonzero), _method(np.repeat), _method(np.round)
    squeeze, swapaxes, take = _method(np.squeeze), _method(np.swapaxes), _method(np.take)
    std, sum, trace, var = _method(np.std), _method(np.sum), _method(np.trace), _method(np.var)
    T, mT = property(np.transpose), property(np.matrix_transpose)
    real, imag = property(np.real), property(np.imag)
    ndim, size = property(np.ndim), property(np.size)

    def astype(self, dtype: Any, *, copy: bool = True) -> Any:
        return _dispatch(
            np.astype, lambda x, dtype: x.astype(as_dtype(dtype), copy=copy), "astype", (self, dtype), {}
        )

    def clip(self, min: Any = None, max: Any = None) -> Any:
        return _dispatch(np.clip, np.clip, "clip", (self, min, max), {})

    def reshape(self, *shape: Any, **options: Any) -> Any:
        return np.reshape(self, shape[0] if len(shape) == 1 else shape, **options)  # type: ignore[call-overload]

    def __round__(self, ndigits: int | None = None) -> Any:
        return self.round().astype(np.int64) if ndigits is None else self.round(ndigits)

    def transpose(self, *axes: Any) -> Any:
        order = axes[0] if len(axes) == 1 and not isinstance(axes[0], int) else axes or None
        return _dispatch(np.transpose, np.transpose, "transpose", (self, order), {})


def _assigning(operate: Handler) -> Handler:
    def method(variable: Any, other: Any) -> Any:
        variable.assign(operate(variable, other))
        return variable

    return method


class VariableOperand(Operand):
    """The base of `Variable`: in an expression, it stands for its value at that point."""

    shape: Any
    assign: Handler
    assign_add: Handler
    assign_sub: Handler

    def _traced(self) -> Any:
        return TRACER.get().read(self)

    def _concrete(self) -> Array:
        return np.asarray(self)

    def _record(self, op: str, value: Any) -> None:
        TRACER.get().assign(self, value, op)

    ndim = property(lambda self: len(self.shape))
    size = property(lambda self: math.prod(self.shape))

    def __iadd__(self, delta: Any) -> Self:  # type: ignore[misc]
        self.assign_add(delta)
        return self

    def __isub__(self, delta: Any) -> Self:  # type: ignore[misc]
        self.assign_sub(delta)
        return self

    # Python's fallback would put a plain array in the variable's place.
    __imul__, __itruediv__ = _assigning(operator.mul), _assigning(operator.truediv)
    __ifloordiv__, __imod__ = _assigning(operator.floordiv), _assigning(operator.mod)
    __ipow__, __imatmul__ = _assigning(operator.pow), _assigning(operator.matmul)
    __iand__, __ior__, __ixor__ = map(_assigning, (operator.and_, operator.or_, operator.xor))
    __ilshift__, __irshift__ = _assigning(operator.lshift), _assigning(operator.rshift)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a scalar variable has no length")
        return int(self.shape[0])

    def __iter__(self) -> Iterator[Any]:
        yield from _resolve(self)

    def __bool__(self) -> bool:
        return bool(_resolve(self))

    def __int__(self) -> int:
        return int(_resolve(self))

    def __float__(self) -> float:
        return float(_resolve(self))

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        raise refusal(
            "a variable is assigned as a whole. Write variable.assign(np.where(mask, new, variable))."
        )
