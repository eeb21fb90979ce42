"""Finds the library's class for a model. This is where the libraries are first imported."""

import contextlib
import gc
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from formats.errors import UnsupportedError
from formats.extras import require

_EXTRAS = {"transformers": "transformers", "peft": "transformers", "diffusers": "diffusers"}
# By an adapter's task, the end of the name of its Auto class.
_TASKS = {
    "CAUSAL_LM": "ForCausalLM",
    "SEQ_2_SEQ_LM": "ForSeq2SeqLM",
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
    "FEATURE_EXTRACTION": "ForFeatureExtraction",
}
_TEXT_LAYERS = "base_model.model.model.layers."
_LOST_BY_TRANSFORMERS = ("use_dora", "alora_invocation_tokens")  # of an adapter's settings


def library(name: str) -> Any:
    return require(name, _EXTRAS[name], "from_pretrained")


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """The imports make a million lasting objects, which the garbage collector would keep scanning."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():  # which moves them to the oldest generation without a scan
            gc.freeze()
            gc.unfreeze()
        if was_enabled:
            gc.enable()


def class_name(config: Mapping[str, Any], adapter: Mapping[str, Any], path: str) -> str:
    """The one that the configs mean. Only PEFT's own classes apply every kind of adapter."""
    if adapter:
        return f"AutoPeftModel{_TASKS.get(str(adapter.get('task_type')), '')}"
    if not (name := _stated_class(config)):
        raise UnsupportedError(
            "its config names no class. Pass one, as in model_class='AutoModelForCausalLM'.", path=path
        )
    return name


def _stated_class(config: Mapping[str, Any]) -> str:
    stated = config.get("architectures") or [config.get("_class_name")]
    return next((str(each) for each in (stated if isinstance(stated, list) else [stated]) if each), "")


def with_base_class(adapter: dict[str, Any], config: Mapping[str, Any], path: str) -> dict[str, Any]:
    """PEFT needs a task or a recorded class, and an adapter that Transformers saved may have neither."""
    if adapter.get("task_type") or adapter.get("auto_mapping"):
        return adapter
    recorded = {"base_model_class": class_name(config, {}, path), "parent_library": "transformers"}
    return adapter | {"auto_mapping": recorded}


def around_trained_model(
    peft_class: Any, config: Mapping[str, Any], tensors: Iterable[str], path: str
) -> Any:
    """Of a model that also sees or hears, PEFT's class takes only the text part.

    An adapter may have been trained on that part or on the whole, and only its tensors' names tell.
    """
    name, auto = _stated_class(config), library("transformers").models.auto.modeling_auto
    has_text_part = config.get("model_type") in auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    is_of_text_part = has_text_part and any(each.startswith(_TEXT_LAYERS) for each in tensors)
    if is_of_text_part or not (peft_class.__name__.endswith("LM") and name.endswith("ConditionalGeneration")):
        return peft_class
    base_class = find_class(name, is_diffusers=False, path=path)
    return type(peft_class.__name__, (peft_class,), {"_target_class": base_class})


def check_transformers_applies(adapter: Mapping[str, Any], path: str) -> None:
    for setting in filter(adapter.get, _LOST_BY_TRANSFORMERS):
        raise UnsupportedError(
            f"a class of Transformers would not apply this adapter's {setting}. "
            "Leave out model_class, or pass one of PEFT's.",
            path=path,
        )


def find_class(name: str, *, is_diffusers: bool, path: str) -> Any:
    home = "peft" if name.startswith("AutoPeft") else "diffusers" if is_diffusers else "transformers"
    found = getattr(module := library(home), name, None)
    if not (isinstance(found, type) and hasattr(found, "from_pretrained")):
        raise UnsupportedError(
            f"{home} {module.__version__} has no class {name!r}, and a repository's own code is never run. "
            f"Upgrade {home}, or pass one of its classes as model_class.",
            path=path,
        )
    return found


def float32_parts(config: Mapping[str, Any], model_class: Any = None) -> list[str]:
    """Parts of the names of the tensors that Diffusers may keep in float32. "" is a part of every name."""
    found = model_class or getattr(library("diffusers"), str(config.get("_class_name")), None)
    parts = getattr(found, "_keep_in_fp32_modules", [""]) or []
    return [parts] if isinstance(parts, str) else list(parts)
