"""Matches a PEFT adapter's checkpoint to the active adapter of a model. PEFT is never imported."""

import dataclasses
import re
import sys
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch

from restore.interface import Catalogue, configs

_PREFIX = "base_model.model."  # of stored names, whether or not the model is wrapped in a `PeftModel`
# Any other setting may change what an adapter's tensors mean.
_HARMLESS = re.compile(
    r"""
    base_model_name_or_path | revision | peft_version | auto_mapping | task_type | tokenizer_.*
    # How it runs, and how it is trained
    | inference_mode | runtime_.* | megatron_.* | progressbar | .*dropout.* | regularization_alpha
    | tinit | tfinal | deltaT | beta[12] | total_step | target_r | orth_reg_weight | auxiliary_loss_weight
    | asa_.* | .*_warmup | mask_interval
    # Its first values
    | (eva|loftq|corda|astra|lora_ga)_config | init_.*_(bound|std) | d_initial | prompt_tuning_init.*
    # What the tensors' names and shapes show
    | (target|exclude)_modules | modules_to_save | layers_(to_transform|pattern) | bias | rank_pattern
    | qalora_group_size | save_projection
    """,
    re.VERBOSE,
)
# Others change the base's weights, as PiSSA does, or choose a variant of the method, as MiSS's do.
_PLAIN_INITIALIZERS = re.compile(r"None|True|False|gaussian|eva|orthogonal|mica|nora|\w+_uniform")
_UNORDERED = ("feedforward_modules", "target_parameters")


class Adapter(NamedTuple):
    names: dict[str, str]
    """By stored name, the model's name for each tensor of the adapter."""
    problems: list[str]


def find_adapter(
    model: Any, state: Mapping[str, Any], stored: Collection[str], catalogue: Catalogue, *, verify: bool
) -> Adapter | None:
    """None unless the model has an adapter, and the checkpoint holds one as PEFT saves it."""
    peft, by_name = sys.modules.get("peft"), getattr(model, "peft_config", None)
    if not (peft and by_name) or all(name in state for name in stored):
        return None
    layers = [each for each in model.modules() if isinstance(each, peft.tuners.tuners_utils.BaseTunerLayer)]
    active = list(dict.fromkeys(name for each in layers for name in each.active_adapters)) or list(by_name)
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
    if settings := configs.read(catalogue.checkpoint, "adapter_config.json", verify=verify):
        problems += _differences(by_name[active[0]], settings)
        is_early = _applies_twice(settings.get("peft_version")) and not _applies_twice(peft.__version__)
        if is_early and any(key.endswith(".base_layer.out_proj.lora_B.weight") for key in stored):
            problems.append("PEFT rescales this early MultiheadAttention adapter, so it needs load_adapter")
    return Adapter({key: name for key, name in names.items() if name}, problems)


def _applies_twice(version: str | None) -> bool:
    """Whether that release of PEFT adds the LoRA of a `MultiheadAttention`'s `out_proj` twice."""
    return [int(each) for each in re.findall(r"\d+", str(version))[:2]] < [0, 22]


def _differences(config: Any, stored: Mapping[str, Any]) -> list[str]:
    """A setting that an earlier PEFT did not save has its default, as when PEFT loads the adapter."""
    own, problems = config.to_dict(), []
    for field in dataclasses.fields(config):
        if (key := field.name) not in own or _HARMLESS.fullmatch(key):
            continue
        saved = stored.get(key, None if field.default is dataclasses.MISSING else field.default)
        if _meaning(key, saved) != _meaning(key, own[key]):
            problems.append(f"the adapter was saved with {key}={saved!r}, but the model's has {own[key]!r}")
    return problems


def _meaning(key: str, value: Any) -> Any:
    """A form in which a setting is equal to its copy in JSON, and to any other value with its effect."""
    if key.startswith("init_") and key.endswith("weights") and _PLAIN_INITIALIZERS.fullmatch(str(value)):
        return None
    if isinstance(value, dict):
        return {str(name): _meaning("", each) for name, each in value.items()} or None
    if isinstance(value, list | tuple | set):
        is_unordered = isinstance(value, set) or key in _UNORDERED
        return [_meaning("", each) for each in (sorted(value) if is_unordered else value)] or None
    return value
