"""Finds the library's class for a model. This is where the libraries are first imported."""

import contextlib
import gc
from collections.abc import Iterator, Mapping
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


def is_learned_prompt(adapter: Mapping[str, Any]) -> bool:
    """Only PEFT's own wrapper applies one."""
    return "num_virtual_tokens" in adapter


def class_name(config: Mapping[str, Any], adapter: Mapping[str, Any], path: str) -> str:
    """The one that the configs mean. An adapter may bring another head than its base model has."""
    stated = config.get("architectures") or [config.get("_class_name")]
    names = [str(each) for each in (stated if isinstance(stated, list) else [stated]) if each]
    if (task := adapter.get("task_type")) in _TASKS:
        if is_learned_prompt(adapter):
            return f"AutoPeftModel{_TASKS[task]}"
        # The Auto class would take only the text model of one that also sees or hears.
        if not (task.endswith("_LM") and names and names[0].endswith("ConditionalGeneration")):
            return f"AutoModel{_TASKS[task]}".removesuffix("ForFeatureExtraction")
    elif recorded := (adapter.get("auto_mapping") or {}).get("base_model_class"):
        return str(recorded)
    if not names:
        raise UnsupportedError(
            "its config names no class. Pass one, as in model_class='AutoModelForCausalLM'.", path=path
        )
    return names[0]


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
