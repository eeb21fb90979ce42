"""Inputs whose shapes are not the declared ones, which TensorFlow Serving's clients send freely.

They send any batch size, skip or add axes of size 1, and repeat a scalar in every row. Run as it is, such an
input may broadcast along the wrong axis, and a branch takes any predicate but a scalar as true. So it is
given its declared form wherever it has one.
"""

from collections.abc import Mapping

from formats.dtypes import Array, Shape
from savedmodel.errors import InputError
from savedmodel.values.specs import TensorSpec, shape_fits


def conform(
    inputs: Mapping[str, Array], specs: Mapping[str, TensorSpec], *, has_predicates: bool
) -> Mapping[str, Array]:
    """The inputs to run. That is `inputs` itself if none needs a change."""
    changed = {}
    for key, array in inputs.items():
        declared = specs[key].shape if key in specs else None
        if declared is None or (array.ndim == len(declared) and shape_fits(array.shape[1:], declared[1:])):
            continue
        if not declared:
            if array.size == 1 or has_predicates or not _rows_line_up(inputs):
                changed[key] = _repeated_scalar(key, array)
        elif (shape := _with_ones_as_declared(array.shape, declared)) is not None:
            changed[key] = array.reshape(shape)
        elif has_predicates and array.ndim != len(declared):
            raise InputError(f"input {key!r} must be {specs[key]}, but has shape {array.shape}.")
    return {**inputs, **changed} if changed else inputs


def shaped_like(outputs: Mapping[str, Array], others: Mapping[str, Array]) -> Mapping[str, Array]:
    """Each output in the shape of its namesake, if the two differ only in axes of size 1."""
    reshaped = {
        key: outputs[key].reshape(other.shape)
        for key, other in others.items()
        if _without_ones(other.shape) == _without_ones(outputs[key].shape)
    }
    return {**outputs, **reshaped}


def _without_ones(shape: Shape) -> list[int]:
    return [size for size in shape if size != 1]


def _rows_line_up(inputs: Mapping[str, Array]) -> bool:
    """Whether broadcasting would pair each one's rows with the others' rows, and not with their columns."""
    return len({(array.ndim, len(array)) for array in inputs.values() if array.size != 1}) <= 1


def _repeated_scalar(key: str, array: Array) -> Array:
    flat = array.reshape(-1)
    if not flat.size or (flat[1:] != flat[:1]).any():
        raise InputError(
            f"input {key!r} is a scalar, so it takes one value for the whole call, but has shape "
            f"{array.shape}. Send one value, or the same one in every instance."
        )
    return flat[:1].reshape(())


def _with_ones_as_declared(shape: Shape, declared: tuple[int | None, ...]) -> Shape | None:
    """None unless the two differ only in the first axis and in axes of size 1."""
    sizes = _without_ones(shape[1:])
    if not shape_fits(sizes, tuple(size for size in declared[1:] if size != 1)):
        return None
    return (shape[0] if shape else 1, *(1 if size == 1 else sizes.pop(0) for size in declared[1:]))
