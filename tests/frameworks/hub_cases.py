"""Models from the Hugging Face Hub, against `from_pretrained`."""

import huggingface_hub
import safetensors.torch
import torch
import transformers
from transformers import AutoConfig

from savedmodel.torch import empty_parameters, load, swap
from tests.frameworks.tensors import assert_same

IDS = torch.tensor([[101, 2023, 2003, 1037, 3231, 102]])
TINY_T5 = transformers.T5Config(vocab_size=9, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)


def check(auto_class, name, inputs, *, builders=(empty_parameters, lambda: torch.device("meta"))):
    directory = huggingface_hub.snapshot_download(name, allow_patterns=["config.json", "model.safetensors"])
    for dtype, building in zip((torch.float32, torch.bfloat16), builders, strict=True):
        with building():
            model = auto_class.from_config(AutoConfig.from_pretrained(directory)).eval()
        loading = load(model, directory, dtype=dtype)
        with torch.no_grad():
            output = model(**inputs)[0]
            reference = auto_class.from_pretrained(directory, dtype=dtype)
            assert_same(output, reference(**inputs)[0])
        loading.result()
        assert_same(model.state_dict(), reference.state_dict())
        assert len(list(model.parameters())) == len(list(reference.parameters()))


def test_gpt2():
    check(transformers.AutoModelForCausalLM, "distilbert/distilgpt2", {"input_ids": IDS})


def test_t5():
    inputs = {"input_ids": IDS, "decoder_input_ids": IDS}
    check(transformers.AutoModelForSeq2SeqLM, "google-t5/t5-small", inputs)


def test_bert():
    """Its file has a head, the base model's prefix, and the old names `gamma` and `beta`."""
    check(transformers.AutoModel, "google-bert/bert-base-uncased", {"input_ids": IDS})


def test_dinov2():
    """Its file's names differ from the model's in every layer."""
    check(transformers.AutoModel, "facebook/dinov2-small", {"pixel_values": torch.randn(1, 3, 56, 56)})


def test_ties_follow_the_file():
    state = {k: v.clone() for k, v in transformers.T5ForConditionalGeneration(TINY_T5).state_dict().items()}
    for is_tied, head in (True, state["lm_head.weight"]), (False, torch.randn(9, 8)):
        safetensors.torch.save_file(state | {"lm_head.weight": head}, f"{is_tied}.safetensors")
        with torch.device("meta"):
            model = transformers.T5ForConditionalGeneration(TINY_T5)
        load(model, f"{is_tied}.safetensors").result()
        assert_same(model.state_dict(), state | {"lm_head.weight": head})
        assert (model.lm_head.weight is model.shared.weight) == is_tied
        assert model.encoder.embed_tokens.weight is model.shared.weight


def test_ties_that_to_empty_cut_are_mended():
    (source := transformers.T5ForConditionalGeneration(TINY_T5)).save_pretrained("model")
    with torch.device("meta"):
        model = transformers.T5ForConditionalGeneration(TINY_T5)
    load(model.to_empty(device="cpu"), "model", dtype=torch.float16).result()
    assert model.lm_head.weight is model.shared.weight
    assert_same(model.state_dict(), type(source).from_pretrained("model", dtype=torch.float16).state_dict())


def test_an_empty_models_rotary_tables_are_computed():
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=4000, **sizes)
    (source := transformers.LlamaForCausalLM(config)).save_pretrained("model")

    def unmarked(model):
        """As if `to_empty` had run before `savedmodel.torch` was imported."""
        return model._apply(lambda tensor: torch.full_like(tensor, 7, device="cpu"))

    for building, emptying, fill in (
        (lambda: torch.device("meta"), lambda model: model, load),
        (lambda: torch.device("meta"), lambda model: model.to_empty(device="cpu"), load),
        (lambda: torch.device("meta"), unmarked, load),
        (empty_parameters, lambda model: model.to_empty(device="cpu"), swap),
    ):
        with building():
            model = transformers.LlamaForCausalLM(config)
        fill(emptying(model), "model").result()
        assert_same(model(IDS).logits, source(IDS).logits)
        rotary = model.model.rotary_emb
        rotary.inv_freq = scaled = rotary.inv_freq / 4
        fill(model, "model").result()
        assert rotary.inv_freq is scaled


def test_the_class_decides_what_follows_the_dtype():
    """XGLM's table of positions is in no checkpoint, and must be cast. Mamba's decay rates must not be."""
    for config in (
        transformers.XGLMConfig(vocab_size=4000, d_model=8, ffn_dim=8, num_layers=1, attention_heads=2),
        transformers.MambaConfig(vocab_size=4000, hidden_size=8, num_hidden_layers=1),
    ):
        auto_class, path = transformers.AutoModelForCausalLM, config.model_type
        auto_class.from_config(config).save_pretrained(path)
        reference = auto_class.from_pretrained(path, dtype=torch.bfloat16)
        with empty_parameters():
            model = auto_class.from_config(config).eval()
        load(model, path, dtype=torch.bfloat16).result()
        assert_same(model.state_dict(), reference.state_dict())
        assert_same(model(IDS).logits, reference(IDS).logits)
        assert model.config.dtype == reference.config.dtype
