"""Refuses a conversion that would lose the values: a cast that erases them, or codes without their scales."""

import math
from collections.abc import Sequence

import numpy as np

from formats import Checkpoint
from formats.dtypes import BY_NAME, Array, DType, Shape, as_dtype, is_floating
from formats.errors import MismatchError, UnsupportedError, bulleted
from savedmodel.converting.choice import Choice, real_shape
from savedmodel.converting.plan import ConversionPlan, Transfer

_SAMPLED_TENSORS, _SAMPLED_VALUES = 1024, 4096
_SAMPLED_FOR_FLOAT16 = 64  # that cast is common, and must not wait
_MOST_LOSS_OF_MODEL, _MOST_LOSS_OF_TENSOR = 0.1, 0.9
_FOR_REAL_VALUES = "For real values, pass dtype='float32'"


def check_blocks(entries: Sequence[Transfer]) -> None:
    """Nothing can force this: no format that we write has the types of GGUF's blocks."""
    blocks = [each for each in entries if each.result.quantization and each.stored.stored_type not in BY_NAME]
    if blocks:
        problem = f"quantized blocks mean nothing in another format. {_FOR_REAL_VALUES}."
        raise UnsupportedError(problem + _listed(blocks))


def check_scales_are_kept(plan: ConversionPlan) -> None:
    if quantized := [each for each in plan.entries if each.result.quantization]:
        problem = f"these would lose their scales. {_FOR_REAL_VALUES}; for bare integers, force=True."
        raise UnsupportedError(problem + _listed(quantized))
    kept = {each.name for each in plan.entries}
    lost = [
        f"{codes!r} needs {scale!r}"
        for codes, scales in plan.scales.items()
        for scale in scales
        if codes in kept and scale not in kept
    ]
    if lost:
        problem = "these would lose their scales. Take those too, or pass force=True for the bare codes."
        raise UnsupportedError(problem + bulleted(lost, most=5))


def check_cast(plan: ConversionPlan, choice: Choice) -> None:
    """A cast applies no scales and makes none, so it neither quantizes nor undoes that."""
    if choice.dtype is None:
        return
    if codes := [each for each in plan.entries if each.name in plan.scales]:
        raise UnsupportedError(
            "these are quantized, and a cast does not apply their scales, which are separate tensors. "
            "Dequantize the model with the library that made it, or pass force=True for a plain cast."
            + _listed(codes)
        )
    target = as_dtype(choice.dtype)
    cast = [each for each in plan.entries if each.result.dtype != each.stored.dtype]
    # Only the whole model's loss counts, since ordinary ones have small tensors of rounding noise.
    if target == np.float16 and (loss := _describe_loss(cast, target, choice.truncate, of_model_only=True)):
        raise MismatchError(
            f"{loss}, being too small for float16, as an optimizer's moments often are. "
            "Use bfloat16, leave those tensors out, or pass force=True to cast anyway."
        )
    if not cast or target.kind == "c" or (is_floating(target) and target.itemsize > 1):
        return
    loss = _describe_loss(cast, target, choice.truncate) if is_floating(target) else "every fraction is lost"
    if loss:
        raise MismatchError(
            f"a cast to {target.name} does not quantize: {loss}. "
            "For a smaller model use bfloat16, or pass force=True to cast anyway."
        )


def _describe_loss(
    entries: Sequence[Transfer], target: DType, truncate: bool, *, of_model_only: bool = False
) -> str | None:
    """None if little is lost. A value is lost if it changes by its own size or more."""
    from restore import cast

    count = _SAMPLED_FOR_FLOAT16 if of_model_only else _SAMPLED_TENSORS
    if not (largest := sorted(entries, key=lambda each: -each.result.nbytes)[:count]):
        return None
    shares = []
    samples = {source: _sample(source, largest) for source in {each.checkpoint for each in largest}}
    for entry in largest:
        values = samples[entry.checkpoint][entry.stored.name]
        values = values[np.isfinite(values) & (values != 0)]
        results = cast(values, target, truncate).astype(float)
        kept = np.abs(results - values) < np.abs(values)
        if of_model_only:
            kept |= np.isinf(results)  # an overflow has its own option
        shares.append(1 - kept.mean() if values.size else 0)
    overall = np.average(shares, weights=[each.result.nbytes + 1 for each in largest])
    if overall >= _MOST_LOSS_OF_MODEL:
        return f"about {overall:.0%} of the values are lost"
    if not of_model_only and max(shares) >= _MOST_LOSS_OF_TENSOR:
        return f"about {max(shares):.0%} of the values of {largest[np.argmax(shares)].name!r} are lost"
    return None


def _sample(source: Checkpoint, entries: Sequence[Transfer]) -> dict[str, Array]:
    """Of each entry that `source` has, the leading rows or the start of the first one."""
    from restore import load

    def start(shape: Shape) -> tuple[slice, ...]:
        strides = (max(1, math.prod(shape[axis + 1 :])) for axis in range(len(shape)))
        return tuple(slice(max(1, _SAMPLED_VALUES // stride)) for stride in strides)

    slices = {
        each.stored.name: start(real_shape(each.stored)) for each in entries if each.checkpoint is source
    }
    return load(source, slices, "float64", slices=slices, verify=False).result()


def _listed(entries: Sequence[Transfer]) -> str:
    return bulleted([f"{each.name!r}: {each.stored.stored_type}" for each in entries], most=5)
