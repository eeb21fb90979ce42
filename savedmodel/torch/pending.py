"""Parameters and buffers whose values have yet to arrive.

A tensor keeps its identity throughout, so an optimizer may hold it. Its states are:

    plain     as PyTorch made it
    pending   `defer` has dropped its memory and given it a subclass, through which every use waits
    plain     `fill` has given it the verified values, and its own class back

After a failure it stays pending, and every use raises that error. Native code that bypasses
`__torch_function__` finds a tensor of no elements, and so sees no bytes either.
"""

import copy
import functools
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from restore.interface import Future

_ATTRIBUTE = "_savedmodel_pending"
_lock = threading.Lock()  # for changes of state


def _methods(names: str) -> set[Callable[..., Any]]:
    """Tensor methods and properties, as `__torch_function__` gets them."""
    members = (getattr(torch.Tensor, name) for name in names.split())
    return {member if callable(member) else member.__get__ for member in members}


_ASKS_FOR_SHAPE = _methods("shape size ndim dim numel nelement nbytes __len__")
_NEEDS_NO_VALUES = {torch.Tensor.requires_grad.__set__} | _methods(
    "dtype device layout is_meta is_cpu is_cuda is_sparse is_floating_point is_complex element_size itemsize "
    "requires_grad requires_grad_ is_leaf grad grad_fn retains_grad"
)


class Arrival(NamedTuple):
    future: Future[Any]
    outline: torch.Tensor  # on the meta device, with the coming dtype, shape and strides


class _Pending:
    """Mixed into a tensor's class while it is pending."""

    __slots__ = ()
    plain_class: type

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in _NEEDS_NO_VALUES:
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs)
        if function in _ASKS_FOR_SHAPE and (arrival := arrival_of(args[0])):
            return function(arrival.outline, *args[1:], **kwargs)
        for tensor in _pending_among([args, list(kwargs.values())]):
            _wait(tensor)
        return function(*args, **kwargs)

    def detach(self) -> Any:
        values = torch.Tensor.detach(self)
        # `Parameter(self)` has taken this for a custom tensor, whose `detach` must keep its type.
        is_wrapped = sys._getframe(1).f_code is torch.nn.Parameter.__new__.__code__
        return type(self)(values) if is_wrapped else values

    # These two would otherwise copy the class and the attribute before their first use of the values.

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        _wait(self)
        return copy.deepcopy(self, memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        _wait(self)
        return self.__reduce_ex__(protocol)


@functools.cache
def _pending_class(plain: type) -> type:
    return type(plain)(f"Pending{plain.__name__}", (_Pending, plain), {"plain_class": plain})  # type: ignore


def _pending_among(values: Sequence[Any]) -> Iterator[_Pending]:
    for value in values:
        if isinstance(value, _Pending):
            yield value
        elif isinstance(value, list | tuple):
            yield from _pending_among(value)


def _wait(tensor: Any) -> None:
    while arrival := arrival_of(tensor):
        error = arrival.future.exception()
        if error and arrival_of(tensor) is arrival:  # and no later load has taken over
            raise error


def arrival_of(tensor: Any) -> Arrival | None:
    arrival: Arrival | None = vars(tensor).get(_ATTRIBUTE)
    return arrival


def outline_of(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A meta tensor of its shape and memory format. This never waits."""
    like = arrival.outline if (arrival := arrival_of(tensor)) else tensor
    if like.is_contiguous():  # `empty_like` is slow on the meta device, and its first call takes a second
        return torch.empty(like.shape, dtype=dtype, device="meta")
    return torch.empty_like(like, dtype=dtype, device="meta")


def defer(tensor: Any, arrival: Arrival, device: torch.device) -> None:
    """Make every use of the tensor wait for the arrival's future, whose producer calls `fill` first."""
    with _lock:
        vars(tensor)[_ATTRIBUTE] = arrival
        if not isinstance(tensor, _Pending):
            tensor.__class__ = _pending_class(type(tensor))
        set_values(tensor, torch.empty(0, dtype=arrival.outline.dtype, device=device))


def fill(tensor: Any, values: torch.Tensor, arrival: Arrival | None = None) -> None:
    """Make it a plain tensor with these values. With `arrival`, only if it still waits for that one."""
    with _lock:
        if arrival is None or arrival_of(tensor) is arrival:
            set_values(tensor, values)
            if isinstance(tensor, _Pending):
                tensor.__class__ = tensor.plain_class
            vars(tensor).pop(_ATTRIBUTE, None)


def set_values(tensor: torch.Tensor, values: torch.Tensor) -> None:
    with torch._C.DisableTorchFunctionSubclass(), torch.inference_mode(False):
        if tensor.is_meta or tensor.is_inference():
            # `.data` cannot change what kind it is, and `swap_tensors` refuses an RNN's weakly held weights.
            torch._C._swap_tensor_impl(tensor, values.detach().requires_grad_(tensor.requires_grad))
            return
        if (tensor.dtype, tensor.device) != (values.dtype, values.device):
            tensor.grad = None
        tensor.data = values
