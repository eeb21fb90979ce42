"""The loading rules of the Transformers and Diffusers models in a module, at its root or at any depth.

Neither library is ever imported: if it made the model, it is loaded already.
"""

import contextlib
import copy
import dis
import functools
import inspect
import re
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch

from formats.dtypes import as_stored_type
from formats.errors import MismatchError
from restore.interface import Catalogue, composing, configs
from savedmodel.torch.conversions import ConversionTable, Sources
from savedmodel.torch.empty import empty_parameters
from savedmodel.torch.garbage import was_emptied
from savedmodel.torch.names import unwrapped
from savedmodel.torch.sharing import are_identical

_INITIALIZED = "_is_hf_initialized"
_HALVES = (torch.float16, torch.bfloat16)
_DTYPE_WORDS = re.compile(r"b?float\d*|half|double|(Float|BFloat16|Half|Double)Tensor")


def is_transformers_model(model: torch.nn.Module) -> bool:
    library = sys.modules.get("transformers.modeling_utils")
    return library is not None and isinstance(model, library.PreTrainedModel)


def _is_diffusers_model(model: torch.nn.Module) -> bool:
    library = sys.modules.get("diffusers.models.modeling_utils")
    return library is not None and isinstance(model, library.ModelMixin)


class Conventions:
    """The rules of a module that no library has made. The subclasses are those of each library.

    Names begin with `prefix`, which is the path to `model`. `dtype` is the one that the caller asked for.
    """

    def __init__(self, model: Any, prefix: str, state: Mapping[str, Any], dtype: torch.dtype | None) -> None:
        self.model, self.prefix, self._state, self._asked = model, prefix, state, dtype
        self._twins: dict[torch.dtype, torch.nn.Module] = {}

    def ties(self) -> dict[str, str]:
        """The model's own record of which weight is tied to which. `to_empty` cuts ties, but leaves this."""
        return {}

    def embeddings(self) -> list[Any]:
        """The weights of the input and output embeddings, which a model's configuration may tie."""
        return []

    def record_tie(self, name: str, origin: str | None) -> None:
        """Note in the model that a declared tie is made again, or with None that it is cut."""

    def sources(self, stored: Mapping[str, str], catalogue: Catalogue | None) -> Sources:
        """`stored` gives each stored name's plain form."""
        return [(name, key) for key, name in stored.items()], []

    def may_be_missing(self, name: str) -> bool:
        return self._is_listed("_keys_to_ignore_on_load_missing", name)

    def may_be_extra(self, name: str) -> bool:
        return self._is_listed("_keys_to_ignore_on_load_unexpected", name)

    def _is_listed(self, attribute: str, name: str) -> bool:
        patterns = getattr(self.model, attribute, None) or ()
        return any(re.search(each, name.removeprefix(self.prefix)) for each in patterns)

    def dtype_of(self, name: str, tensor: torch.Tensor) -> torch.dtype:
        """The dtype in which to load a weight."""
        return self._asked if self._asked and tensor.is_floating_point() else tensor.dtype

    def recomputed(self, name: str, buffer: torch.Tensor) -> torch.Tensor | None:
        """The library's values for a floating buffer that no checkpoint holds. None if they are its own."""
        if self._asked in (None, buffer.dtype):
            return None
        built = self._built(name, buffer, self._asked)
        return None if built is None or built.is_meta or built.dtype == buffer.dtype else built

    def computed(self, name: str, tensor: torch.Tensor) -> torch.Tensor | None:
        """The values of an empty tensor that the class computes, such as `position_ids`, or None."""
        built = self._built(name, tensor, self._asked or torch.float32)
        return None if built is None or built.is_meta else built.to(tensor.dtype)

    def may_be_garbage(self, name: str) -> bool:
        """Whether a buffer got its memory from a `to_empty` that came too early to leave marks."""
        return False

    def record_load(self) -> None:
        """Make the changes to the model's settings that `from_pretrained` makes."""

    def _build(self, dtype: torch.dtype) -> Any:
        """Another model like this one. None for a user's class, which may do anything when it is built."""
        return None

    def _twin(self, dtype: torch.dtype) -> Any:
        if dtype not in self._twins:
            with torch.random.fork_rng(devices=[]), torch.device("cpu"), empty_parameters():
                self._twins[dtype] = self._build(dtype)
        return self._twins[dtype]

    def _built(self, name: str, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor | None:
        """The tensor as the class builds it for a dtype, which only building it again can tell."""
        try:
            built = functools.reduce(getattr, name.removeprefix(self.prefix).split("."), self._twin(dtype))
        except AttributeError:
            return None
        return built if isinstance(built, torch.Tensor) and built.shape == tensor.shape else None


class _Diffusers(Conventions):
    def sources(self, stored: Mapping[str, str], catalogue: Catalogue | None) -> Sources:
        keys = {name.removeprefix(self.prefix): key for key, name in stored.items()}
        if len(keys) < len(stored):
            return super().sources(stored, catalogue)
        self.model._fix_state_dict_keys_on_load(keys)
        return [(self.prefix + name, key) for name, key in keys.items()], []

    def dtype_of(self, name: str, tensor: torch.Tensor) -> torch.dtype:
        parts = name.removeprefix(self.prefix).split(".")
        is_kept = self._asked and any(each in parts for each in self.model._keep_in_fp32_modules or ())
        return torch.float32 if is_kept and tensor.is_floating_point() else super().dtype_of(name, tensor)

    def _build(self, dtype: torch.dtype) -> Any:
        if not type(self.model).__module__.startswith("diffusers.") or dtype.itemsize == 1:
            return None
        before = self.model._set_default_torch_dtype(dtype)
        try:
            return type(self.model).from_config(self.model.config)
        finally:
            torch.set_default_dtype(before)


class _Transformers(Conventions):
    _has_other_head = False  # whether a base model's checkpoint is that of a model around it

    def ties(self) -> dict[str, str]:
        declared = getattr(self.model, "all_tied_weights_keys", {})
        return {self.prefix + name: self.prefix + origin for name, origin in declared.items()}

    def embeddings(self) -> list[Any]:
        with contextlib.suppress(Exception):  # each class has its own way to say that it lacks one
            return [self.model.get_output_embeddings().weight, self.model.get_input_embeddings().weight]
        return []

    def record_tie(self, name: str, origin: str | None) -> None:
        declared, name = self.model.all_tied_weights_keys, name.removeprefix(self.prefix)
        if origin:
            declared[name] = origin.removeprefix(self.prefix)
        else:
            del declared[name]

    def sources(self, stored: Mapping[str, str], catalogue: Catalogue | None) -> Sources:
        sources, problems = self._converted(stored, catalogue)
        for position, (name, source) in enumerate(sources):
            if catalogue and self._is_float_counter(name):
                kind = as_stored_type("float32"), composing.describe(source, catalogue).shape
                sources[position] = (
                    name,
                    composing.Computed([source], lambda parts: parts[0].astype("float32"), *kind),
                )
        return sources, problems

    def _converted(self, stored: Mapping[str, str], catalogue: Catalogue | None) -> Sources:
        prefix, base = self.prefix, f"{self.model.base_model_prefix}."
        is_gguf = catalogue and catalogue.index.format == "gguf"
        if catalogue and is_gguf and any(".attn_" in name for name in catalogue.index.names):
            raise MismatchError(
                "llama.cpp permutes or shifts some weights as it writes a GGUF file, and only Transformers' "
                "from_pretrained(gguf_file=...) undoes that.",
                path=catalogue.path,
            )
        if all(name in self._state for name in stored.values()) and self._shapes_fit(stored, catalogue):
            return super().sources(stored, catalogue)  # the model's own state dict, converted already
        names = {key: name.removeprefix(prefix) for key, name in stored.items()}
        self._has_other_head = self.model.base_model is self.model and any(
            name.startswith(base) for name in names.values()
        )
        if "transformers.core_model_loading" not in sys.modules:  # before release 5
            spellings = {key: (name, name.removeprefix(base), base + name) for key, name in names.items()}
            return [
                (next((prefix + x for x in each if prefix + x in self._state), prefix + each[0]), key)
                for key, each in spellings.items()
            ], []
        state = {name.removeprefix(prefix): x for name, x in self._state.items() if name.startswith(prefix)}
        sources, problems = ConversionTable(self.model, state, self._outline).sources(names, catalogue)
        return [(prefix + name, source) for name, source in sources], problems

    def _shapes_fit(self, stored: Mapping[str, str], catalogue: Catalogue | None) -> bool:
        shapes = ((key, getattr(self._state[name], "shape", None)) for key, name in stored.items())
        return not catalogue or all(shape in (None, catalogue[key].shape) for key, shape in shapes)

    def _outline(self, name: str) -> torch.Tensor:
        tensor = self._state[self.prefix + name]
        return torch.empty(tensor.shape, dtype=self.dtype_of(self.prefix + name, tensor), device="meta")

    def may_be_extra(self, name: str) -> bool:
        if re.search(r"rotary_emb\.inv_freq|(^|\.)position_ids$|\.masked_bias$", name):  # of earlier releases
            return True
        is_head = not name.startswith(f"{self.prefix}{self.model.base_model_prefix}.")
        return (self._has_other_head and is_head) or super().may_be_extra(name)

    @functools.cached_property
    def _built_dtype(self) -> torch.dtype:
        """The dtype that `from_config` built the model in. A constructor ignores the configuration's."""
        dtype: Any = getattr(self.model.config, "dtype", None)
        return dtype if any(each.dtype == dtype for each in self.model.parameters()) else torch.float32

    def dtype_of(self, name: str, tensor: torch.Tensor) -> torch.dtype:
        if not tensor.is_floating_point():
            return torch.float32 if self._is_float_counter(name) else tensor.dtype
        dtype = self._asked or tensor.dtype
        if dtype in _HALVES and (self._asked or dtype == self._built_dtype) and self._is_kept(name):
            return torch.float32
        if dtype == tensor.dtype:
            return dtype
        if name.endswith(("weight", "bias")) and not any(map(_names_a_dtype, map(type, self._owners(name)))):
            return dtype  # which spares the usual model a second build
        built = self._built(name, tensor, dtype)
        return dtype if built is None else built.dtype

    def _is_kept(self, name: str) -> bool:
        """Whether it is in a layer that stays in float32 in a model of half precision."""
        if (dtype := self._asked or self._built_dtype) not in _HALVES:
            return False
        kept = [*(getattr(self.model, "_keep_in_fp32_modules_strict", None) or ())]
        kept += (self.model._keep_in_fp32_modules or ()) if dtype == torch.float16 else ()
        return any(re.search(each.replace("*", ".*"), name.removeprefix(self.prefix)) for each in kept)

    def _is_float_counter(self, name: str) -> bool:
        """In such a layer, the library casts even a batch norm's integer."""
        return name.endswith("num_batches_tracked") and self._is_kept(name)

    def recomputed(self, name: str, buffer: torch.Tensor) -> torch.Tensor | None:
        """`from_pretrained` computes tables in float32, and a constructor in the model's dtype."""
        dtype = self._asked or self._built_dtype
        if dtype == self._built_dtype == torch.float32 and self._asked in (None, buffer.dtype):
            return None
        if name.endswith("inv_freq") and hasattr(self._owners(name)[-1], "rope_type"):  # always in float32
            return None
        if (built := self._built(name, buffer, dtype)) is None or built.is_meta:
            return None
        values = _initialized(_owners(self._twin(dtype), name.removeprefix(self.prefix)), name, built.dtype)
        values = built if values is None else values
        if self._asked and values.dtype != buffer.dtype:
            return values
        if buffer.is_meta or are_identical(values, buffer.cpu()):
            return None
        original = self._built(name, buffer, self._built_dtype)  # other values are the user's
        return values if original is not None and are_identical(original, buffer.cpu()) else None

    def computed(self, name: str, tensor: torch.Tensor) -> torch.Tensor | None:
        dtype = self.dtype_of(name, tensor) if name in self._state and tensor.is_floating_point() else None
        if (values := _initialized(self._owners(name), name, dtype or tensor.dtype)) is None:
            values = self._built(name, tensor, self._asked or self._built_dtype)
        return None if values is None or values.is_meta else values.to(dtype or tensor.dtype)

    def may_be_garbage(self, name: str) -> bool:
        # The library flags each module that it initializes, and initializes none on the meta device.
        owner, parent = (owners := self._owners(name))[-1], _nearest_model(owners)
        if was_emptied(owner) or hasattr(owner, _INITIALIZED) or hasattr(parent, _INITIALIZED):
            return False
        return not any(each.is_meta for each in parent.parameters())

    def record_load(self) -> None:
        for module in filter(is_transformers_model, self.model.modules()):
            setattr(module, _INITIALIZED, True)
        if self._asked:  # some models, and their caches, take their dtype from the configuration
            config = self.model.config
            for each in config, *(getattr(config, key) for key in config.sub_configs):
                if each is not None:
                    each.dtype = self._asked

    def _build(self, dtype: torch.dtype) -> Any:
        if not type(self.model).__module__.startswith("transformers."):
            return None
        return type(self.model)._from_config(copy.deepcopy(self.model.config), dtype=dtype)

    def _owners(self, name: str) -> list[Any]:
        return _owners(self.model, name.removeprefix(self.prefix))


def find_conventions(
    modules: Mapping[str, torch.nn.Module], state: Mapping[str, Any], dtype: torch.dtype | None
) -> list[Conventions]:
    """Those of each outermost library model, and last those for all other names. Parents precede children."""
    found: list[Conventions] = []
    for path, module in modules.items():
        if not (found and path.startswith(found[-1].prefix)):
            for kind, is_its in (_Transformers, is_transformers_model), (_Diffusers, _is_diffusers_model):
                if is_its(module):
                    found.append(kind(module, f"{path}." if path else "", state, dtype))
                    break
    return [*found, Conventions(modules[""], "", state, dtype)]


def generation_config_update(model: Any, catalogue: Catalogue, *, verify: bool) -> Callable[[], None]:
    """A function that gives the model the checkpoint's settings for `generate`, unless it has the user's."""
    if vars(model).get("generation_config") is None or not is_transformers_model(model):
        return lambda: None
    settings = configs.read(catalogue.checkpoint, "generation_config.json", verify=verify)
    config = settings and type(model.generation_config).from_dict(copy.deepcopy(settings))

    def update() -> None:
        if config and _has_stock_generation_config(model):
            model.generation_config, model._stored_generation_config = config, settings

    return update


def _has_stock_generation_config(model: Any) -> bool:
    """Whether it is the default, or what the last `from_pretrained`, `load` or `swap` read."""
    if (own := model.generation_config) is None:
        return False
    stored = vars(model).get("_stored_generation_config")
    return bool(
        own == (own.from_dict(copy.deepcopy(stored)) if stored else own.from_model_config(model.config))
    )


@functools.cache
def _names_a_dtype(kind: type) -> bool:
    """Whether a class's constructor may make a layer in a dtype of its own choice."""
    constructors = (vars(each).get("__init__") for each in kind.__mro__ if each.__module__[:6] != "torch.")
    codes = (getattr(inspect.unwrap(each), "__code__", None) for each in constructors if each)
    steps = (step for code in codes if code for step in dis.get_instructions(code))
    # A call of the built-in `float` makes a number, where `x.float()` and `dtype=float` choose a dtype.
    names = (x.argval for x in steps if x.opcode in dis.hasname and not _calls_float(x))
    return any(map(_DTYPE_WORDS.fullmatch, names))


def _calls_float(step: dis.Instruction) -> bool:
    return step.opname == "LOAD_GLOBAL" and step.argval == "float" and bool((step.arg or 0) & 1)


def _owners(model: torch.nn.Module, path: str) -> list[Any]:
    """The modules from the model down to the one that holds a tensor."""
    owners = [model]
    for part in path.split(".")[:-1]:
        if (child := owners[-1]._modules.get(part)) is None:  # a state dict's hook has made this name up
            break
        owners.append(unwrapped(child))
    return owners


def _nearest_model(owners: list[Any]) -> Any:
    return next(filter(is_transformers_model, reversed(owners)))


def _initialized(owners: list[Any], path: str, dtype: torch.dtype) -> torch.Tensor | None:
    """The values that the model's initializer gives a tensor. None if it gives random ones, or none."""
    owner, name, results = owners[-1], path.rpartition(".")[2], []

    def like(tensors: Mapping[str, Any], filling: int, device: str) -> dict[str, Any]:
        return {
            key: torch.full(x.shape, filling, dtype=dtype, device="cpu")
            if key == name
            else x
            if x is None
            else torch.full(x.shape, filling, dtype=x.dtype, device=device)
            for key, x in tensors.items()
        }

    with torch.random.fork_rng(devices=[]):
        for filling in (0, 1):  # only what the initializer computed comes out the same from both
            trial = copy.copy(owner)
            trial._modules = {}
            trial._parameters = like(owner._parameters, filling, "meta")
            trial._buffers = like(owner._buffers, filling, "cpu")
            try:
                _nearest_model(owners)._init_weights(trial)
            except AttributeError:  # it would also initialize the children, which must stay as they are
                return None
            results.append(getattr(trial, name))
    return results[0] if not results[0].is_meta and torch.equal(*results) else None
