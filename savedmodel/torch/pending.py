"""Parameters and buffers whose values have yet to arrive.

A tensor stays the same Python object throughout, so an optimizer may hold it. Its states are:

    plain     as PyTorch made it
    pending   `defer` has given it a subclass, and in place of its contents a stand-in with no memory
    plain     `fill` has given it back its class and its contents, hooks included, with the verified values

Every use of a pending tensor waits: in `__torch_function__`, or in `__torch_dispatch__` if it comes from
native code. After a failure the tensor stays pending, and every use raises that error.
"""

import contextlib
import copy
import functools
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from formats.forking import hold_across_fork
from restore.interface import Future

_ARRIVAL, _CONTENTS, _OWNER = "_savedmodel_arrival", "_savedmodel_contents", "_savedmodel_owner"
_lock = threading.RLock()  # for changes of state
hold_across_fork(_lock)

# The public `swap_tensors` refuses a tensor that anything else refers to, as an RNN does to its weights.
_swap_contents = torch._C._swap_tensor_impl


def _methods(names: str) -> set[Callable[..., Any]]:
    """Tensor methods and properties, as `__torch_function__` gets them."""
    members = (getattr(torch.Tensor, name) for name in names.split())
    return {member if callable(member) else member.__get__ for member in members}


_NEEDS_NO_VALUES = {torch.Tensor.requires_grad.__set__} | _methods(
    "shape size ndim dim numel nelement nbytes __len__ is_contiguous dtype element_size itemsize "
    "is_floating_point is_complex device is_meta is_cpu is_cuda layout is_sparse "
    "requires_grad requires_grad_ is_leaf grad grad_fn retains_grad"
)


class Arrival(NamedTuple):
    future: Future[Any]
    outline: torch.Tensor  # on the meta device, with the coming dtype, shape and strides
    device: torch.device


class _Pending:
    """Mixed into a tensor's class while it is pending."""

    __slots__ = ()
    plain_class: type

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function in _NEEDS_NO_VALUES:
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs or {})
        if torch.jit.is_tracing():  # the tracer holds on to the stand-ins, so that none could be taken out
            raise RuntimeError("to trace the model, first wait for the result() of savedmodel.torch.load")
        return cls.__torch_dispatch__(function, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(
        cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function is torch.ops.prim.device.default and (arrival := arrival_of(args[0])):
            return arrival.device
        return function(*_arrived(args), **{name: _arrived(each) for name, each in (kwargs or {}).items()})

    def detach(self: Any) -> Any:
        values = _arrived(self).detach()
        # `Parameter(self)` has taken this for a custom tensor, whose `detach` must keep its type.
        is_wrapped = sys._getframe(1).f_code is torch.nn.Parameter.__new__.__code__
        return type(self)(values) if is_wrapped else values

    # These two would otherwise copy the class and the attributes before their first use of the values.

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(_arrived(self), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _arrived(self).__reduce_ex__(protocol)


@functools.cache
def _pending_class(plain: Any) -> Any:
    return type(plain)(f"Pending{plain.__name__}", (_Pending, plain), {"plain_class": plain})


def _arrived(value: Any) -> Any:
    """An operation's argument, once every tensor in it is plain."""
    if isinstance(value, list | tuple):
        items = list(map(_arrived, value))
        return type(value)(items) if type(value) in (list, tuple) else value
    if isinstance(value, _Pending):
        value = vars(value).get(_OWNER, value)  # a stand-in that was taken out speaks for its tensor
        while arrival := arrival_of(value):
            error = arrival.future.exception()
            if error and arrival_of(value) is arrival:  # and no later load has taken over
                raise error
    return value


def arrival_of(tensor: Any) -> Arrival | None:
    arrival: Arrival | None = vars(tensor).get(_ARRIVAL)
    return arrival


def outline_of(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A meta tensor of its shape and memory format. This never waits."""
    like = arrival.outline if (arrival := arrival_of(tensor)) else tensor
    if like.is_contiguous():  # `empty_like` is slow on the meta device, and its first call takes a second
        return torch.empty(like.shape, dtype=dtype, device="meta")
    return torch.empty_like(like, dtype=dtype, device="meta")


def defer(tensor: Any, arrival: Arrival) -> None:
    """Free its memory, and make every use wait for the future, whose producer calls `fill` first."""
    with _lock, _without_waiting():
        vars(tensor)[_ARRIVAL] = arrival
        if not isinstance(tensor, _Pending):
            tensor.__class__ = _pending_class(tensor.__class__)
        # Underneath it is a meta tensor, so that what would take its memory without asking gets an error.
        other = torch.Tensor._make_subclass(
            type(tensor), arrival.outline, tensor.requires_grad, dispatch_device=True
        )
        torch._C._set_throw_on_mutable_data_ptr(other)
        vars(other)[_OWNER] = tensor
        _swap_contents(tensor, other)
        is_first = vars(tensor).setdefault(_CONTENTS, other) is other  # or else it was pending already
        if is_first and not other.is_meta:
            other.grad = None
            torch.autograd.graph.increment_version(other)  # a backward pass that needs the old values raises
            _set_values(other, torch.empty(0, dtype=arrival.outline.dtype, device=arrival.device))


def memory_of(tensor: torch.Tensor) -> torch.Tensor:
    """Its `.data`, as a plain tensor also where it is a lazy layer's buffer."""
    with _without_waiting() if torch.nn.parameter.is_lazy(tensor) else contextlib.nullcontext():
        return tensor.data


def fill(tensor: Any, values: torch.Tensor, arrival: Arrival | None = None) -> None:
    """Make it a plain tensor with these values. With `arrival`, only if it still waits for that one."""
    with _lock, _without_waiting():
        if arrival is not None and arrival_of(tensor) is not arrival:
            return
        contents = vars(tensor).get(_CONTENTS, tensor)
        _set_values(contents, values)
        if contents is not tensor:
            _swap_contents(tensor, contents.requires_grad_(tensor.requires_grad))
            _pass_gradients_on(contents, tensor)
            tensor.__class__ = tensor.plain_class
            del vars(tensor)[_CONTENTS], vars(tensor)[_ARRIVAL]


def _pass_gradients_on(stand_in: Any, owner: Any) -> None:
    """Native code may still hold a stand-in, as a scripted module or a graph does."""
    if stand_in.requires_grad and stand_in._use_count() > 1:
        stand_in.register_hook(lambda gradient: torch.autograd.backward(owner, gradient))


def _set_values(tensor: torch.Tensor, values: torch.Tensor) -> None:
    if tensor.is_meta or values.is_meta or tensor.is_inference():  # kinds that `.data` cannot change
        _swap_contents(tensor, values.detach().requires_grad_(tensor.requires_grad))
        return
    if (tensor.dtype, tensor.device) != (values.dtype, values.device):
        tensor.grad = None
    tensor.data = values


@contextlib.contextmanager
def _without_waiting() -> Iterator[None]:
    with torch._C.DisableTorchFunctionSubclass(), torch.inference_mode(False):
        yield
