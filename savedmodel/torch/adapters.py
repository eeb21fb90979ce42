"""Matches a PEFT adapter's checkpoint to the active adapter of a model. PEFT is never imported."""

import re
import sys
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch

from restore.interface import Catalogue
from savedmodel.torch.huggingface import read_config

_PREFIX = "base_model.model."  # of stored names, whether or not the model is wrapped in a `PeftModel`
# The settings that change what an adapter's tensors mean, and that their shapes do not show.
_DECISIVE = re.compile(r"peft_type|alpha|scal|rslora|fan_in_fan_out|prng|seed")
_CHANGES_THE_BASE = re.compile(r"pissa|olora|corda|loftq|lora_ga")


class Adapter(NamedTuple):
    names: dict[str, str]
    """By stored name, the model's name for each tensor of the adapter."""
    problems: list[str]


def find_adapter(
    model: Any, state: Mapping[str, Any], stored: Collection[str], catalogue: Catalogue, *, verify: bool
) -> Adapter | None:
    """None unless the model has an adapter, and the checkpoint holds one as PEFT saves it."""
    peft, configs = sys.modules.get("peft"), getattr(model, "peft_config", None)
    if not (peft and configs) or all(name in state for name in stored):
        return None
    layers = [each for each in model.modules() if isinstance(each, peft.tuners.tuners_utils.BaseTunerLayer)]
    active = list(dict.fromkeys(name for each in layers for name in each.active_adapters)) or list(configs)
    own_names = {id(tensor): name for name, tensor in state.items()}
    with torch.no_grad():
        saved = peft.get_peft_model_state_dict(model, dict(state), active[0], save_embedding_layers=False)
    names = {key: own_names.get(id(tensor)) for key, tensor in saved.items()}
    names |= {_PREFIX + key: name for key, name in names.items() if not key.startswith(_PREFIX)}
    if not any(key in names and key not in state for key in stored):
        return None
    problems = [
        f"PEFT derives {key!r} from other tensors, so it needs the model's own load_adapter"
        for key in stored
        if key in names and names[key] is None
    ]
    if len(active) > 1:
        problems.append(f"the adapters {active} are all active. Choose the one to fill with set_adapter")
    if any(each.merged for each in layers):
        problems.append("the model's adapter is merged into its weights. Call unmerge_adapter first")
    problems += _differences(
        configs[active[0]].to_dict(), read_config(catalogue, "adapter_config.json", verify=verify) or {}
    )
    return Adapter({key: name for key, name in names.items() if name}, problems)


def _differences(own: Mapping[str, Any], stored: Mapping[str, Any]) -> list[str]:
    def is_decisive(key: str) -> bool:
        is_initializer = key == "init_lora_weights" and _CHANGES_THE_BASE.search(f"{own[key]} {stored[key]}")
        return bool(is_initializer or _DECISIVE.search(key))

    return [
        f"the adapter was saved with {key}={stored[key]!r}, but the model's has {own[key]!r}"
        for key in own
        if key in stored and is_decisive(key) and own[key] != stored[key]
    ]
