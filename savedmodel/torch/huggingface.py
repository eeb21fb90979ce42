"""What a Transformers model says about its checkpoints. Any other module says nothing.

Transformers is never imported: if it made the model, it is loaded already.
"""

import copy
import re
import sys
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch


def is_transformers_model(model: torch.nn.Module) -> bool:
    library = sys.modules.get("transformers.modeling_utils")
    return library is not None and isinstance(model, library.PreTrainedModel)


class Conventions:
    def __init__(self, model: torch.nn.Module, names: Collection[str]) -> None:
        """`names` are those of the model's state dict."""
        self._model, self._names = model, names
        self._prefix = f"{model.base_model_prefix}." if is_transformers_model(model) else ""
        self.ties: dict[str, str] = getattr(model, "all_tied_weights_keys", {})
        """The model's own record of which weight is tied to which. `to_empty` cuts ties, but leaves this."""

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

    def dtype_of(self, name: str, asked: torch.dtype) -> torch.dtype:
        """Some layers stay in float32, because they would overflow."""
        kept = self._declared("_keep_in_fp32_modules") if asked == torch.float16 else []
        if asked in (torch.float16, torch.bfloat16):
            kept += self._declared("_keep_in_fp32_modules_strict")
        return torch.float32 if _matches([each.replace("*", ".*") for each in kept], name) else asked


def _matches(patterns: list[str], name: str) -> bool:
    return any(re.search(pattern, name) for pattern in patterns)


def _renamings(model: torch.nn.Module) -> list[Callable[[str], tuple[str, Any]]]:
    """The library's own table of renamed weights, without the conversions that split or join tensors."""
    if not (table := sys.modules.get("transformers.conversion_mapping")):
        return []
    conversions = table.get_model_conversion_mapping(model)
    return [each.rename_source_key for each in conversions if isinstance(each, table.WeightRenaming)]


def rebuild_buffer(model: torch.nn.Module, path: str) -> torch.Tensor | None:
    """The values of a meta buffer that the model's initializer computes, such as `position_ids`, or None."""
    owner_path, _, name = path.rpartition(".")
    parts = owner_path.split(".")
    ancestors = (model.get_submodule(".".join(parts[:depth])) for depth in range(len(parts), -1, -1))
    if (parent := next(filter(is_transformers_model, ancestors), None)) is None:
        return None
    owner, results = model.get_submodule(owner_path), []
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
