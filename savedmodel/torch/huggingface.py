"""What a Transformers model says about its checkpoints. Any other module says nothing.

Transformers is never imported: if it made the model, it is loaded already.
"""

import copy
import re
import sys
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch

from savedmodel.torch.empty import empty_parameters
from savedmodel.torch.garbage import was_emptied
from savedmodel.torch.names import unwrapped

# Layers make their weights and biases in the default dtype, and rotary tables in float32.
_USUAL_NAMES = ("weight", "bias", "inv_freq")
_INITIALIZED = "_is_hf_initialized"


def is_transformers_model(model: torch.nn.Module) -> bool:
    library = sys.modules.get("transformers.modeling_utils")
    return library is not None and isinstance(model, library.PreTrainedModel)


class Conventions:
    def __init__(self, model: torch.nn.Module, names: Collection[str], dtype: torch.dtype | None) -> None:
        """`names` are those of the model's state dict, and `dtype` is the one that is asked for."""
        self._model, self._names, self._asked = model, names, dtype
        self._twin: dict[str, torch.Tensor] | None = None
        self._prefix = f"{model.base_model_prefix}." if is_transformers_model(model) else ""
        self.ties: dict[str, str] = getattr(model, "all_tied_weights_keys", {})
        """The model's own record of which weight is tied to which. `to_empty` cuts ties, but leaves this."""
        kept = self._declared("_keep_in_fp32_modules") if dtype == torch.float16 else []
        if dtype in (torch.float16, torch.bfloat16):
            kept += self._declared("_keep_in_fp32_modules_strict")
        self._kept_in_float32 = [each.replace("*", ".*") for each in kept]

    def _declared(self, attribute: str) -> list[str]:
        return list(getattr(self._model, attribute, None) or ())

    def own_names(self, stored: list[str]) -> Iterator[str]:
        """The model's names for tensors that an earlier release saved, or a model with another head."""
        renamings = _renamings(self._model) if self._prefix and stored else []
        for name in stored:
            for rename in renamings:
                name = rename(name)[0]
            spellings = (name, name.removeprefix(self._prefix), self._prefix + name)
            yield next((each for each in spellings if each in self._names), name)

    def may_be_missing(self, name: str) -> bool:
        return _matches(self._declared("_keys_to_ignore_on_load_missing"), name)

    def unexpected(self, unused: Collection[str], stored: Collection[str]) -> list[str]:
        """Those of the unused tensors that are no sign of a wrong file."""
        ignored = self._declared("_keys_to_ignore_on_load_unexpected")
        if self._prefix:  # earlier releases saved these buffers
            ignored += [r"rotary_emb\.inv_freq", r"(^|\.)position_ids$", r"\.masked_bias$"]
            if self._model.base_model is self._model and any(
                each.startswith(self._prefix) for each in stored
            ):
                ignored.append(f"^(?!{re.escape(self._prefix)})")  # the head, which a base model lacks
        return [name for name in unused if not _matches(ignored, name)]

    def dtype_of(self, name: str, tensor: torch.Tensor) -> torch.dtype:
        """That of a weight. Some layers stay in float32, because they would overflow."""
        if self._asked is None or not tensor.is_floating_point():
            return tensor.dtype
        if _matches(self._kept_in_float32, name):
            return torch.float32
        rebuilt = self.in_asked_dtype(name, tensor)
        return self._asked if rebuilt is None else rebuilt.dtype

    def in_asked_dtype(self, name: str, tensor: torch.Tensor) -> torch.Tensor | None:
        """The tensor as the class makes it for the asked dtype. None if that is no news.

        Only the class knows whether a table of positions or a decay rate follows the dtype, so for such a
        tensor the model is built a second time.
        """
        is_usual = name.endswith(_USUAL_NAMES) and (name in self._names or name.endswith("inv_freq"))
        if is_usual or self._asked in (None, tensor.dtype) or not tensor.is_floating_point():
            return None
        if (twin := self._twin_of(name, tensor)) is None:
            return None
        if name in self._names:
            return twin
        if twin.is_meta or twin.dtype == tensor.dtype:
            return None
        return twin

    def _twin_of(self, name: str, tensor: torch.Tensor) -> torch.Tensor | None:
        if self._twin is None:
            self._twin = _built_again(self._model, self._asked)
        twin = self._twin.get(name)
        return twin if twin is not None and twin.shape == tensor.shape else None

    def rebuilt(self, name: str, buffer: torch.Tensor) -> torch.Tensor | None:
        """The values of an empty buffer that the class computes, such as `position_ids`, or None."""
        if (values := _initialized(self._model, name)) is None:
            values = self._twin_of(name, buffer)
        return None if values is None or values.is_meta else values.to(buffer.dtype)

    def may_be_garbage(self, name: str) -> bool:
        """Whether a buffer got its memory from a `to_empty` that came too early to leave marks.

        The library flags each module that it initializes, and initializes none on the meta device.
        """
        owner, parent = _owners(self._model, name)
        if (
            parent is None
            or was_emptied(owner)
            or hasattr(owner, _INITIALIZED)
            or hasattr(parent, _INITIALIZED)
        ):
            return False
        return not any(each.is_meta for each in parent.parameters())

    def record_load(self) -> None:
        """Some models, and their caches, take their dtype from the configuration."""
        for module in filter(is_transformers_model, self._model.modules()):
            setattr(module, _INITIALIZED, True)  # as `from_pretrained` does
        if self._asked and is_transformers_model(self._model):
            config = self._model.config
            for each in config, *(getattr(config, key) for key in config.sub_configs):
                if each is not None:
                    each.dtype = self._asked


def _built_again(model: torch.nn.Module, dtype: torch.dtype | None) -> dict[str, torch.Tensor]:
    """The parameters and buffers of such a model. A user's subclass may do anything when it is built."""
    if not (is_transformers_model(model) and type(model).__module__.startswith("transformers.")):
        return {}
    with torch.random.fork_rng(devices=[]), torch.device("cpu"), empty_parameters():
        twin = type(model)._from_config(copy.deepcopy(model.config), dtype=dtype or model.dtype)
    return dict(twin.named_parameters(remove_duplicate=False)) | dict(
        twin.named_buffers(remove_duplicate=False)
    )


def _matches(patterns: list[str], name: str) -> bool:
    return any(re.search(pattern, name) for pattern in patterns)


def _renamings(model: torch.nn.Module) -> list[Callable[[str], tuple[str, Any]]]:
    """The library's own table of renamed weights, without the conversions that split or join tensors."""
    if not (table := sys.modules.get("transformers.conversion_mapping")):
        return []
    conversions = table.get_model_conversion_mapping(model)
    return [each.rename_source_key for each in conversions if isinstance(each, table.WeightRenaming)]


def _owners(model: torch.nn.Module, path: str) -> tuple[torch.nn.Module, Any]:
    """The module that holds a tensor, and the nearest Transformers model around it, if any."""
    ancestors = [model]
    for part in path.split(".")[:-1]:
        ancestors.append(unwrapped(ancestors[-1]._modules[part]))
    return ancestors[-1], next(filter(is_transformers_model, reversed(ancestors)), None)


def _initialized(model: torch.nn.Module, path: str) -> torch.Tensor | None:
    """The values that the model's initializer gives a buffer, or None."""
    (owner, parent), name, results = _owners(model, path), path.rpartition(".")[2], []
    if parent is None:
        return None
    for filling in (0, 1):  # only what the initializer wrote comes out the same from both
        trial = copy.copy(owner)
        trial._modules = {}
        trial._parameters = _like(owner._parameters, filling, "meta")
        trial._buffers = _like(owner._buffers, filling, "cpu")
        try:
            parent._init_weights(trial)
        except AttributeError:  # it would also initialize the children, which must stay as they are
            return None
        results.append(trial._buffers[name])
    return results[0] if not results[0].is_meta and torch.equal(*results) else None


def _like(tensors: dict[str, Any], filling: int, device: str) -> dict[str, Any]:
    return {
        name: None if each is None else torch.full(each.shape, filling, dtype=each.dtype, device=device)
        for name, each in tensors.items()
    }
