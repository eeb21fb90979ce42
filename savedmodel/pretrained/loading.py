"""`from_pretrained`."""

import contextlib
import importlib.util
import itertools
import json
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, cast

from formats import storage
from formats.errors import CorruptCheckpointError, UnsupportedError
from formats.extras import require
from formats.storage import PathLike
from restore.frameworks import find_device
from restore.interface import Options, RestoreOptions
from savedmodel.pretrained import classes
from savedmodel.pretrained.folders import (
    ADAPTER_CONFIG,
    CONFIG,
    GENERATION_CONFIG,
    PIPELINE_CONFIG,
    Folder,
    expect_download,
    resolve,
)
from savedmodel.pretrained.redirecting import redirected
from savedmodel.pretrained.staging import Staging
from savedmodel.pretrained.weights import PLAIN_FLOATS, Forecast

_CODE_KEYWORDS = ("trust_remote_code", "custom_pipeline", "allow_all_kernels")
# The library never sees the Hub, so these would be ignored.
_HUB_KEYWORDS = {
    "token": "Set HF_TOKEN, or run `hf auth login`",
    "cache_dir": "Set HF_HUB_CACHE",
    "local_files_only": "Set HF_HUB_OFFLINE=1",
    "proxies": "Set HTTPS_PROXY",
    "force_download": "A damaged file is downloaded again without it",
}
_GROUPS = re.compile("Multi(ControlNet|Adapter)")
_SHARE_IF_QUANTIZED = 1 / 8  # of the stored bytes, which a model keeps that is quantized as it is loaded


class _Part(NamedTuple):
    """A folder to stage: a model, an adapter, a pipeline or one of its components."""

    folder: Folder
    staged: str
    config: dict[str, Any]
    component: str | None = None

    @property
    def is_diffusers(self) -> bool:
        return "_class_name" in self.config and "model_type" not in self.config


def from_pretrained(
    source: PathLike,
    model_class: type | str | None = None,
    dtype: Any = None,
    device: Any = None,
    *,
    revision: str | None = None,
    subfolder: str | None = None,
    **keywords: Any,
) -> Any:
    """What the `from_pretrained` of Transformers, Diffusers or PEFT returns, with every weight verified.

    `source` is a name on the Hub, a directory or a URL. Its download and its reads start before those
    libraries are imported. The class is `model_class`, or its name, or else the one that the config names.
    This takes the options of every restore, and passes other keywords to the library.
    """
    given = {name: keywords.pop(name) for name in RestoreOptions.__annotations__ if name in keywords}
    options = Options.of(cast(RestoreOptions, given), writable=True)
    older_dtype = keywords.pop("torch_dtype", None)
    dtype, path = older_dtype if dtype is None else dtype, resolve(source, revision)
    _check_keywords(keywords, device, path)
    expect_download(path)
    top = Folder(storage.join(path, subfolder) if subfolder else path, verify=options.verify)
    with Staging(options) as staging:
        if not (
            model_class or "gguf_file" in keywords or {CONFIG, PIPELINE_CONFIG, ADAPTER_CONFIG} & {*top.files}
        ):
            raise top.explain_missing_config()
        adapter = top.config(ADAPTER_CONFIG)
        parts = _find_parts(top, os.fspath(source), staging, keywords, model_class)
        for part in parts if "gguf_file" not in keywords else ():
            _check_whole(part)
        if model_class is None and "gguf_file" in keywords:
            model_class = "AutoModelForCausalLM"
        is_chosen, config = bool(model_class), parts[-1 if adapter else 0].config
        model_class = model_class or classes.class_name(config, adapter, top.path)
        if not (for_peft := "Peft" in str(model_class)):
            classes.check_transformers_applies(adapter, top.path)
        _stage(parts, staging, dtype, device, keywords, for_peft=for_peft)
        with classes.collector_paused():
            model_class = _import_class(model_class, parts, staging, has_adapter=bool(adapter))
            if adapter and not is_chosen:
                tensors = (name for file in staging.files.values() for name in file.tensors)
                model_class = classes.around_trained_model(model_class, config, tensors, top.path)
        result = _build(model_class, parts[0], staging, dtype, device, keywords)
        model = result[0] if isinstance(result, tuple) else result
        _finish(model, staging, options)
        if "generation_config" in getattr(model, "__dict__", ()):  # for a later swap
            with contextlib.suppress(CorruptCheckpointError):  # which the library has passed over
                model._stored_generation_config = top.config(GENERATION_CONFIG)
        return result


def _check_whole(part: _Part) -> None:
    folder = part.folder
    folder.check_not_only_deltas()
    folder.refuse_missing(name for name in folder.needed if name != GENERATION_CONFIG)
    if part.component and not part.config:
        folder.check_processor_is_whole()


def _check_keywords(keywords: dict[str, Any], device: Any, path: str) -> None:
    for name in _CODE_KEYWORDS:
        if keywords.pop(name, None):
            raise UnsupportedError(
                f"{name}= would run a repository's code, which from_pretrained never does."
            )
    for name, advice in _HUB_KEYWORDS.items():
        if keywords.get(name) and storage.is_on_hub(path):
            raise UnsupportedError(f"from_pretrained does not take {name}=. {advice}.")
    if device is not None and keywords.get("device_map") is not None:
        raise ValueError("give device= or device_map=, not both")
    keywords.pop("disable_mmap", None)  # nothing is mapped without mmap=True
    keywords.pop("weights_only", None)  # no pickle is ever run


def _find_parts(
    top: Folder, name: str, staging: Staging, keywords: dict[str, Any], model_class: object
) -> list[_Part]:
    """The first is the one that the library is given."""
    if not (top.files or top.folders):
        raise top.explain_missing_config()
    staged = staging.new_folder(name)
    if pipeline := top.config(PIPELINE_CONFIG):
        top.refuse_missing(x for x in pipeline if x not in keywords and pipeline[x] != [None, None])
        names = [each for each in pipeline if each in top.folders and each not in keywords]
        folders = storage.overlapped(top.path, top.child, names)
        configs = storage.overlapped(top.path, lambda folder: folder.config(CONFIG), folders)
        parts = [_Part(top, staged, pipeline)]
        for each, folder, config in zip(names, folders, configs, strict=True):
            parts += _with_sequels(_Part(folder, os.path.join(staged, each), config, each), pipeline[each])
        return parts
    # Transformers applies an adapter to the model beside it, except on the Hub. PEFT takes the one named.
    is_beside = CONFIG in top.files and "Peft" not in str(model_class) and not storage.is_on_hub(top.path)
    if ADAPTER_CONFIG not in top.files or (is_beside and model_class):
        return list(_with_sequels(_Part(top, staged, top.config(CONFIG)), model_class))
    top.check_not_only_deltas()  # while its config still counts
    if is_beside and top.likely_weights("model", keywords.get("variant"), None):
        base_name, base = name, Folder(top.path, verify=top.verify)
        base.files.remove(ADAPTER_CONFIG)
    else:
        base_name, base = _named_base(top)
    if model_class and "Peft" not in str(model_class):  # so that Transformers follows the name
        top.files = [each for each in top.files if each != CONFIG]
    return [_Part(top, staged, {}), _Part(base, staging.new_folder(base_name), base.config(CONFIG))]


def _named_base(top: Folder) -> tuple[str, Folder]:
    adapter = top.config(ADAPTER_CONFIG)
    if not (base_name := adapter.get("base_model_name_or_path")):
        raise UnsupportedError("it names no base model.", path=top.place(ADAPTER_CONFIG))
    base_path = resolve(base_name, adapter.get("revision"))
    if storage.is_on_hub(top.path) and storage.is_url(base_path) and not storage.is_on_hub(base_path):
        raise UnsupportedError("an adapter on the Hub may not name a bucket.", path=top.place(ADAPTER_CONFIG))
    if CONFIG not in (base := Folder(base_path, verify=top.verify)).files:
        raise base.explain_missing_config()
    return base_name, base


def _with_sequels(first: _Part, its_class: object) -> Iterator[_Part]:
    """Diffusers keeps a group of models in the folders NAME, NAME_1, NAME_2 and so on."""
    yield first
    for number in itertools.count(1) if _GROUPS.search(str(its_class)) else ():
        folder = Folder(f"{first.folder.path}_{number}", verify=first.folder.verify)
        folder.refuse_missing([CONFIG])
        if not folder.files:
            return
        yield _Part(folder, f"{first.staged}_{number}", folder.config(CONFIG), first.component)


def _stage(
    parts: list[_Part], staging: Staging, dtype: Any, device: Any, keywords: dict[str, Any], *, for_peft: bool
) -> None:
    """Start the reads, and then copy the small files."""
    forecasts, choice = dict[str, Forecast](), (keywords.get("variant"), keywords.get("use_safetensors"))
    for part in parts:
        is_torchao = (part.config.get("quantization_config") or {}).get("quant_method") == "torchao"
        staging.add_weights(part.folder, part.staged, with_pickled_classes=is_torchao)
        stem = "diffusion_pytorch_model" if part.is_diffusers else "model"
        names = (
            part.folder.likely_weights(stem, *choice) if part.config and "gguf_file" not in keywords else []
        )
        forecasts |= {os.path.join(part.staged, name): _forecast(part, dtype, keywords) for name in names}
        if ADAPTER_CONFIG in part.folder.files:
            names = part.folder.likely_weights("adapter_model", None, choice[1])
            forecasts |= {os.path.join(part.staged, name): Forecast() for name in names}
    forecasts = {path: each for path, each in forecasts.items() if path in staging.openers}
    stays_on_host = str(keywords.get("device_map") or device or "cpu") == "cpu"
    staging.read_ahead(forecasts, parts[-1].folder.path, stays_on_host=stays_on_host)
    for part in parts:
        # An early pipeline keeps its components' files at its top.
        in_pipeline = part.component is not None or PIPELINE_CONFIG in part.folder.files
        with_processors = in_pipeline or (for_peft and part is parts[0])
        staging.add_configs(part.folder, part.staged, with_processors=with_processors)
    if name := keywords.get("gguf_file"):
        path = os.fspath(name) if os.path.isfile(name) else parts[0].folder.place(name)
        keywords["gguf_file"] = staging.add_copy(path, parts[0].staged)
    if len(staging.names) > 1:
        adapter = parts[0].folder.config(ADAPTER_CONFIG) | {"base_model_name_or_path": parts[1].staged}
        if for_peft:
            adapter = classes.with_base_class(adapter, parts[1].config, parts[1].folder.path)
        Path(parts[0].staged, ADAPTER_CONFIG).write_text(json.dumps(adapter))


def _forecast(part: _Part, dtype: Any, keywords: dict[str, Any]) -> Forecast:
    if part.config.get("quantization_config"):
        return Forecast()
    if keywords.get("quantization_config"):
        return Forecast(share=_SHARE_IF_QUANTIZED)
    if isinstance(dtype, dict) and part.component:
        dtype = dtype.get(part.component, dtype.get("default"))
    if dtype is None and part.is_diffusers:
        dtype = "float32"  # whatever its files hold
    elif dtype in (None, "auto") and not part.is_diffusers:
        dtype = part.config.get("dtype") or part.config.get("torch_dtype")
    name = str(dtype).removeprefix("torch.")
    # Only on its usual path does Diffusers cast every tensor that its class does not exempt.
    is_usual = keywords.get("low_cpu_mem_usage", True) and importlib.util.find_spec("accelerate") is not None
    return (
        Forecast(name, is_cast_early=part.is_diffusers and is_usual) if name in PLAIN_FLOATS else Forecast()
    )


def _import_class(model_class: Any, parts: list[_Part], staging: Staging, *, has_adapter: bool) -> Any:
    require("torch", "torch", "from_pretrained")
    if has_adapter:
        classes.library("peft")  # without which Transformers ignores an adapter
    top = parts[0]
    if isinstance(model_class, str):
        model_class = classes.find_class(model_class, is_diffusers=top.is_diffusers, path=top.folder.path)
    if not all(part.is_diffusers for part in parts if part.config):
        require("transformers.modeling_utils", "transformers", "from_pretrained")  # an Auto class would not
    for part in parts:
        files = [file for path, file in staging.files.items() if os.path.dirname(path) == part.staged]
        if files and part.is_diffusers:
            own_class = model_class if part is top and hasattr(model_class, "_keep_in_fp32_modules") else None
            for file in files:
                file.keep_as_stored(classes.float32_parts(part.config, own_class))
    return model_class


def _torch_dtype(dtype: Any) -> Any:
    """Diffusers takes float32 in place of a name."""
    if isinstance(dtype, dict):
        return {name: _torch_dtype(each) for name, each in dtype.items()}
    torch = sys.modules["torch"]
    found = getattr(torch, str(getattr(dtype, "__name__", dtype)).removeprefix("torch."), None)
    if not isinstance(found, torch.dtype):
        raise UnsupportedError(f"dtype must be one of PyTorch's, not {dtype!r}.")
    return found


def _build(
    model_class: Any, top: _Part, staging: Staging, dtype: Any, device: Any, keywords: dict[str, Any]
) -> Any:
    is_pipeline, device = PIPELINE_CONFIG in top.folder.files, None if device is None else find_device(device)
    if dtype is not None and dtype != "auto":
        keywords["dtype"] = _torch_dtype(dtype)
    if device is not None and device.type != "cpu" and not is_pipeline:
        keywords["device_map"] = device
    if not top.is_diffusers:
        keywords["trust_remote_code"] = False  # or else it asks on the terminal
    try:
        with redirected(staging.openers, staging.copiers):
            result = model_class.from_pretrained(top.staged, **keywords)
    except Exception as error:
        error.args = tuple(map(staging.unstaged, error.args))
        if not staging.failure:
            raise
    if staging.failure:
        raise staging.failure
    return result.to(device) if is_pipeline and device is not None else result


def _finish(result: Any, staging: Staging, options: Options) -> None:
    """Check for overflows, and give everything the name that it would have had."""
    torch = sys.modules["torch"]
    for each in result, *getattr(result, "components", {}).values():
        is_module = isinstance(each, torch.nn.Module)
        if is_module and options.overflow != "ignore" and _has_infinite_halves(each):
            for file in staging.files.values():
                file.check_float16()
        for holder in each.modules() if is_module else [each]:
            _unstage(holder, staging)


def _has_infinite_halves(model: Any) -> bool:
    torch = sys.modules["torch"]
    halves = (x for x in model.parameters() if type(x) is torch.nn.Parameter and x.dtype == torch.float16)
    ends = (end for x in halves if x.numel() and not x.is_meta for end in x.detach().aminmax())
    return any(not end.isfinite() for end in ends)


def _unstage(holder: Any, staging: Staging) -> None:
    """PEFT and `save_pretrained` write these names into files."""
    own = getattr(holder, "__dict__", {})
    if "_name_or_path" in own.get("_internal_dict", ()):
        holder.register_to_config(_name_or_path=staging.unstaged(holder.config["_name_or_path"]))
    configs = [own.get("config"), *(own.get("peft_config") or own.get("_peft_config") or {}).values()]
    for fields in own, own.get("init_kwargs", {}), *(getattr(each, "__dict__", {}) for each in configs):
        for name in {"name_or_path", "_name_or_path", "base_model_name_or_path"} & fields.keys():
            fields[name] = staging.unstaged(fields[name])
