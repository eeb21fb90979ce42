"""Finds what would make a command's result other than its user meant.

What a program may rely on gets a warning. What nobody could use is refused, before anything is written.
"""

import math
import re
from collections.abc import Mapping, Sequence

import numpy as np

from formats import TensorInfo, storage
from formats.codecs import huggingface
from formats.discovery.names import is_numbered_shard
from formats.dtypes import BY_NAME, Array, DType, as_dtype, float_limits, is_floating
from formats.errors import MismatchError, UnsupportedError, bulleted
from formats.writing import format_by_suffix
from savedmodel.cli import renaming
from savedmodel.cli.output import counted, notice, warn
from savedmodel.converting.choice import Choice, is_castable, real_shape
from savedmodel.converting.plan import Entry

_SAMPLED_TENSORS, _SAMPLED_VALUES = 16, 4096
_LOSS_TO_WARN_OF, _LOSS_TO_REFUSE = 0.1, 0.9
_CONFIG_DTYPE = re.compile(rb'"(?:torch_)?dtype":\s*"(\w+)"')
# What trainers, DistributedDataParallel and torch.compile put before a model's names.
_WRAPPERS = ("state_dict.", "model_state_dict.", "module.", "_orig_mod.")
_SCALE_SUFFIXES = ("_scale", "_scale_inv")


def warn_of_idle_options(choice: Choice, rules: Sequence[renaming.Rule], entries: Sequence[Entry]) -> None:
    for rule in renaming.idle_rules(rules, [each.name for each in entries]):
        warn(f"{rule.option} changes no name.")
    if choice.dtype is None:
        return
    target = as_dtype(choice.dtype)
    sources = {each.stored.dtype for each in entries if is_castable(each.stored)}
    if choice.dtype not in BY_NAME:
        warn(f"--dtype {choice.dtype} is NumPy's name for {target.name}.")
    if not sources:
        warn("--dtype changes nothing: it is for floating and quantized tensors, and there are none.")
    elif choice.truncate and not any(_truncates(source, target) for source in sources):
        names = ", ".join(sorted(source.name for source in sources))
        warn(f"--truncate changes nothing in a cast from {names} to {target.name}.")


def _truncates(source: DType, target: DType) -> bool:
    from restore import cast

    source = source if is_floating(source) else as_dtype("float32")  # once it is dequantized
    below_two = np.array(2 - float(float_limits(source).eps), source)
    return bool(cast(below_two, target, truncate=True) != cast(below_two, target))


def check_cast(choice: Choice, entries: Sequence[Entry], *, force: bool) -> None:
    """A cast applies no scales, so one to an integer or a very small float can erase a model."""
    cast = [each for each in entries if each.result.dtype != each.stored.dtype]
    _warn_of_unapplied_scales(cast)
    cast = [each for each in cast if each.result.quantization is None]
    if (
        not cast
        or (target := cast[0].result.dtype).kind == "c"
        or (is_floating(target) and target.itemsize > 1)
    ):
        return
    loss = _sampled_loss(cast, choice.truncate)
    problem = f"--dtype {target.name} is a plain cast, and does not quantize"
    if loss >= _LOSS_TO_WARN_OF:
        problem += f": about {loss:.0%} of the values become zero or are otherwise lost"
    if loss >= _LOSS_TO_REFUSE and not force:
        raise MismatchError(f"{problem}. For a smaller model use bfloat16, or pass --force to cast anyway.")
    if loss >= _LOSS_TO_WARN_OF or not is_floating(target):
        warn(f"{problem}.")


def _sampled_loss(entries: Sequence[Entry], truncate: bool) -> float:
    """The share of values that the cast changes by their own size or more, judged by the largest tensors."""
    from restore import cast

    lost = total = 0.0
    for entry in sorted(entries, key=lambda each: -each.result.nbytes)[:_SAMPLED_TENSORS]:
        values = _sample(entry) if entry.result.nbytes else np.empty(0)
        values = values[np.isfinite(values) & (values != 0)]
        if values.size:
            kept = np.abs(cast(values, entry.result.dtype, truncate).astype(float) - values) < np.abs(values)
            lost += (1 - kept.mean()) * entry.result.nbytes
            total += entry.result.nbytes
    return lost / total if total else 0.0


def _sample(entry: Entry) -> Array:
    """Leading rows of the tensor, or the start of its first one."""
    from restore import load

    name, shape = entry.stored.name, real_shape(entry.stored)
    index = tuple(
        slice(max(1, _SAMPLED_VALUES // math.prod(shape[axis + 1 :]))) for axis in range(len(shape))
    )
    with load(entry.checkpoint, names=[name], dtype="float64", slices={name: index}, verify=False) as tensors:
        return tensors[name].result().ravel()


def _warn_of_unapplied_scales(cast: Sequence[Entry]) -> None:
    scaled = [
        stored.name
        for checkpoint, _, stored, _ in cast
        if stored.dtype.itemsize == 1
        and any(stored.name + end in checkpoint.tensors for end in _SCALE_SUFFIXES)
    ]
    if scaled:
        warn(
            f"--dtype does not apply the scales that are stored beside {counted(len(scaled), 'tensor')}, "
            f"such as {scaled[0]!r}. The result still needs them."
        )


def check_quantized(entries: Sequence[Entry], *, force: bool) -> None:
    """No format that we write holds scales."""
    quantized = [each for each in entries if each.result.quantization]
    advice = "For real values, pass --dtype float32"
    if blocks := [_labelled(each.stored) for each in quantized if each.stored.stored_type not in BY_NAME]:
        raise UnsupportedError(
            f"quantized blocks mean nothing in another format. {advice}.{bulleted(blocks, most=5)}"
        )
    # Programs may rely on getting TFLite's integers.
    refused = [_labelled(each.stored) for each in quantized if each.checkpoint.format != "tflite"]
    if refused and not force:
        raise UnsupportedError(
            f"these would lose their scales. {advice}; for integers, --force.{bulleted(refused, most=5)}"
        )
    if quantized:
        notice(f"note: saving {counted(len(quantized), 'quantized tensor')} without the scales. {advice}.")


def _labelled(info: TensorInfo) -> str:
    return f"{info.name!r}: {info.stored_type}"


def warn_of_destination(path: str, format: str, infos: Sequence[TensorInfo]) -> None:
    """Of a result that the tool which its name or format suggests would not load."""
    named = format_by_suffix(path)
    if not infos:
        warn("the source has no tensors, so the result is empty.")
    if named and format not in (named.name, "bundle", "huggingface"):
        warn(f"the name {path} suggests the format {named.name}, but --format {format} is written.")
    if format == "huggingface" and any("/.ATTRIBUTES/" in info.name for info in infos):
        warn("from_pretrained does not know an object-based checkpoint's keys. --subtree gives plain names.")
    if path.endswith(".weights.h5") and not any(re.search(r"vars/\d+$", info.name) for info in infos):
        warn("Keras's load_weights will find nothing here: it needs names such as layers/dense/vars/0.")


def check_model_sources(entries: Sequence[Entry], *, force: bool) -> None:
    """`from_pretrained` fills whatever it does not find in a model directory with random values."""
    sources = {(each.checkpoint.path, each.checkpoint.format) for each in entries}
    names = [storage.split(path)[1] for path, _ in sources]
    if len(sources) == 1 and is_numbered_shard(names[0], entries[0].checkpoint.format) and not force:
        raise UnsupportedError(
            f"{names[0]} is one shard, and the result would pass for the whole model. "
            "Give its directory, or pass --force."
        )
    results = [each.result.name for each in entries]
    if wrapper := next((each for each in _WRAPPERS if any(name.startswith(each) for name in results)), None):
        warn(f"from_pretrained knows no names that start with {wrapper!r}. Pass --subtree {wrapper[:-1]}")
    elif any(each.checkpoint.format == "gguf" and each.result.name.startswith("blk.") for each in entries):
        warn("from_pretrained does not know GGUF's names. It reads the GGUF file itself, with gguf_file=.")


def warn_of_model_directory(
    infos: Sequence[TensorInfo], companions: Mapping[str, bytes], metadata: Mapping[str, str]
) -> None:
    config = companions.get(huggingface.CONFIG)
    declared = {name.decode() for name in _CONFIG_DTYPE.findall(config or b"")}
    if config is None:
        notice(f"note: there is no {huggingface.CONFIG} beside the source. from_pretrained needs one.")
    elif declared and declared.isdisjoint(info.stored_type for info in infos):
        notice(
            f"note: {huggingface.CONFIG} still says {min(declared)}, which from_pretrained may cast back to."
        )
    if metadata.get("format", "pt") != "pt":
        warn("accelerate loads only safetensors whose metadata has format=pt.")
