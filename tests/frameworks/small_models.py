"""Builds a small model of any Transformers model type, and inputs for it."""

import contextlib
import inspect
import re

import torch
import transformers
from transformers.models.auto import modeling_auto

MOST_ELEMENTS = 12_000_000
VOCABULARY = 128
_HEADS = (
    *("CAUSAL_LM", "IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "MASKED_LM"),
    *("IMAGE_CLASSIFICATION", "OBJECT_DETECTION", "CTC", "DEPTH_ESTIMATION", "SEMANTIC_SEGMENTATION"),
)
# Each maps a pattern for the names of settings to their small value.
_VOCABULARIES = {r".*vocab_size.*": VOCABULARY}
_DEPTHS = {
    r"(num_|n_)?(hidden_|encoder_|decoder_)?layers?|depths?": 2,
    r"first_k_dense_replace|num_dense_layers": 1,
    r"num_kv_shared_layers": 0,
}
_WIDTHS = {
    r"(\w+_)?(hidden_size|embed_dim|hidden_dim)s?|d_model|n_embd|d_embed|(embedding_|emb_)?dim": 32,
    r"embedding_size|word_embed_proj_dim|projection_dim|hidden_size_per_layer_input": 32,
    r"(\w+_)?(intermediate_size|ffn_dim|ffn_hidden_size)(_mlp)?|d_ff|d_inner|n_inner|dff|mlp_dim": 48,
    r"(\w+_)?(attention_heads|key_value_heads|kv_heads)|n_heads?|num_heads": 2,
    r"(\w+_)?head_dim|d_kv|d_head|kv_channels|(q|kv)_lora_rank": 16,
    r"qk_(rope|nope)_head_dim|rotary_dim": 8,
    r"(moe_)?num_(local_)?experts|n_routed_experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_(top)?k|top_k_experts": 2,
    r"n_groups?|topk_group|mamba_n_groups": 1,
    r"mamba_(n|num)_heads": 4,
    r"mamba_d_head|(mamba_)?chunk_size|mamba_d_state|(ssm_)?state_size": 16,
    r"mamba_d_ssm": 64,
    r"linear_num_(key|value)_heads": 2,
}
# A type takes the first of these with which it runs, or else the first with which it can be built.
_PLANS = (
    _VOCABULARIES | _DEPTHS | _WIDTHS,
    _VOCABULARIES | _DEPTHS | _WIDTHS | {r"head_dim": 128, r"hidden_size": 256},  # for fixed rotary sections
    _VOCABULARIES | _WIDTHS,
    _VOCABULARIES | _DEPTHS | _WIDTHS | {r"head_dim": 8},
    _VOCABULARIES | _DEPTHS,
    {},
)
_HUNYUAN, _SERIES = {"head_dim": 16}, {"prediction_length": 4}
_CODEC = {"num_filters": 4, "codebook_size": 16, "codebook_dim": 32}
# What a type's default config leaves open, or what no plan gets right.
_SETTINGS = {
    "autoformer": _SERIES,
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}, "ffn_config": {"ffn_hidden_size": 48}},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "encodec": _CODEC,
    "esm": {"vocab_size": VOCABULARY, "pad_token_id": 1, "mask_token_id": 2},
    "falcon_h1": {"mamba_d_head": 16},
    "hunyuan_v1_dense": _HUNYUAN,
    "hunyuan_v1_moe": _HUNYUAN | {"num_experts": 4},
    "hunyuan_vl_text": _HUNYUAN,
    "informer": _SERIES,
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"num_heads": 4},
    "mimi": _CODEC | {"upsample_groups": 32, "vector_quantization_hidden_dimension": 32},
    "time_series_transformer": _SERIES,
}


def model_types():
    return sorted({name for table in _tables() for name in table})


def _tables():
    heads = [getattr(modeling_auto, f"MODEL_FOR_{head}_MAPPING_NAMES") for head in _HEADS]
    return [*heads, modeling_auto.MODEL_MAPPING_NAMES]


def _class_of(model_type):
    """One that takes the type's own config, and not only that of its text model."""
    names = [table[model_type] for table in _tables() if model_type in table]
    classes = [getattr(transformers, name if isinstance(name, str) else name[0]) for name in names]
    config_class = transformers.CONFIG_MAPPING[model_type]
    return next((each for each in classes if each.config_class is config_class), classes[0])


def _shrunk(config, plan):
    changes = {}
    for name, value in vars(config).items():
        small = [size for pattern, size in plan.items() if re.fullmatch(pattern, name)]
        if isinstance(value, transformers.PreTrainedConfig):
            changes[name] = _shrunk(value, plan)
        elif type(value) is int and plan and re.search(r"token_(id|index)$", name) and value >= VOCABULARY:
            changes[name] = 3 + value % 64
        elif small and type(value) is int and value > 0:
            changes[name] = min(value, small[-1])
        elif small and isinstance(value, list | tuple) and set(map(type, value)) == {int}:
            changes[name] = [min(each, small[-1]) for each in value]
        elif small and value is None and name == "num_key_value_heads":
            changes[name] = 2
    return type(config)(**changes | _SETTINGS.get(config.model_type, {}))


def build(model_type):
    """A model with random weights, and inputs on which it runs, or None if none were found."""
    model_class, unrun, failures = _class_of(model_type), None, []
    for plan in _PLANS:
        try:
            config = _shrunk(transformers.CONFIG_MAPPING[model_type](), plan)
            with torch.device("meta"):
                outline = model_class(config)
            size = sum(each.numel() for each in outline.state_dict().values())
            if size > (MOST_ELEMENTS if unrun is None else MOST_ELEMENTS // 3):
                raise ValueError("it stays large")
            torch.manual_seed(0)
            model = model_class(config).eval()
        except Exception as error:
            failures.append(error)
            continue
        for inputs in _candidate_inputs(model):
            with contextlib.suppress(Exception):
                if outputs_of(model, inputs):
                    return model, inputs
        unrun = model if unrun is None else unrun
    if unrun is None:
        raise failures[0]
    return unrun, None


def _candidate_inputs(model):
    config, accepted = model.config, inspect.signature(model.forward).parameters
    vision = getattr(config, "vision_config", None) or config
    side = getattr(vision, "image_size", None) or 64
    sides = (side, side) if isinstance(side, int) else tuple(side)[-2:]
    ids = torch.arange(70, 78)[None]
    text = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "decoder_input_ids": ids}
    image = torch.randn(1, getattr(vision, "num_channels", None) or 3, *sides)
    bins = getattr(config, "num_mel_bins", None) or 80
    frames = 2 * (getattr(config, "max_source_positions", None) or 32)
    candidates = [
        text,
        text | {"pixel_values": image},
        {"pixel_values": image},
        {"pixel_values": image[:, None].repeat(1, getattr(config, "num_frames", None) or 2, 1, 1, 1)},
        {"input_values": torch.randn(1, 4000), "decoder_input_ids": ids},
        {"input_values": torch.randn(1, 1, 4000)},
        {"input_features": torch.randn(1, bins, frames), "decoder_input_ids": ids},
        {"input_features": torch.randn(1, 64, bins), "decoder_input_ids": ids},
    ]
    return filter(None, ({k: v for k, v in each.items() if k in accepted} for each in candidates))


def outputs_of(model, inputs, dtype=torch.float32):
    """The tensors that a forward pass gives, by name."""
    torch.manual_seed(0)
    with torch.no_grad():
        outputs = model(**{k: v.to(dtype) if v.is_floating_point() else v for k, v in inputs.items()})
    named = outputs.items() if isinstance(outputs, dict) else enumerate(outputs)
    return {f"output {name}": each for name, each in named if isinstance(each, torch.Tensor)}
