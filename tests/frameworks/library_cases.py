"""Models of Transformers, Diffusers and PEFT, against each library's own loader."""

import copy
import functools
import hashlib
import json
from pathlib import Path

import accelerate
import diffusers
import gguf
import peft
import pytest
import safetensors.torch
import torch
import transformers
from torch import nn
from transformers import conversion_mapping, core_model_loading

import formats
import restore
from restore.interface import Options, open_catalogue
from restore.matching.composing import Computed, Concatenate, Cut, Stack, Transpose
from savedmodel import from_pretrained
from savedmodel.torch import empty_parameters, load, swap
from savedmodel.torch.conversions import ConversionTable
from tests.frameworks import small_models
from tests.frameworks.tensors import assert_refused, assert_same
from tests.savedmodel.cli.running import run

IDS = torch.tensor([[1, 5, 7]])


def llama(**more):
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, **sizes, **more)).eval()


def empty_like(model, **options):
    with empty_parameters():
        return type(model)._from_config(copy.deepcopy(model.config), **options).eval()


def everything(model):
    return dict(model.named_buffers()) | model.state_dict()


def converting(model, *operations, source, target):
    """Gives the model's class one conversion, as a new type of model would have."""
    model.__class__ = type(f"Converting{id(operations)}", (type(model),), {})
    table = [core_model_loading.WeightConverter(source, target, list(operations))]
    conversion_mapping.register_checkpoint_conversion_mapping(type(model).__name__, table, True)
    return model


def test_conversions_come_from_the_librarys_table():
    library, parts = core_model_loading, ["q_proj", "k_proj", "v_proj"]
    for operations, source, target, kind in (
        ([library.Chunk(0)], "qkv", parts, Cut),
        ([library.Split(0)], "qkv", parts, Cut),
        ([library.Concatenate(1)], ["left", "right"], "up_proj", Concatenate),
        ([library.MergeModulelist(0)], "rows.*.weight", "up_proj.weight", Stack),
        ([library.Transpose()], "turned", "up_proj", Transpose),
        ([library.Interleave(0), library.Chunk(0)], "qkv", parts, Computed),
        ([library.PermuteForRope()], "permuted", "q_proj", Computed),
    ):
        saved = converting(llama(), *operations, source=source, target=target)
        saved.save_pretrained(path := f"{kind.__name__}{operations}")
        table = ConversionTable(saved, state := saved.state_dict(), state.__getitem__)
        with open_catalogue(path, Options()) as catalogue:
            sources, problems = table.sources({name: name for name in catalogue}, catalogue)
        assert not problems and {type(each) for _, each in sources} == {str, kind}
        for fill, source in (load, path), (swap, path), (load, restore.load(path)):
            fill(model := empty_like(saved), source).result()
            assert_same(model.state_dict(), state)
        load(model := empty_like(saved), path, dtype=torch.bfloat16).result()
        assert_same(model.state_dict(), {name: each.bfloat16() for name, each in state.items()})


def test_what_the_library_converts_is_verified_first():
    saved = converting(llama(), core_model_loading.PermuteForRope(), source="permuted", target="q_proj")
    saved.save_pretrained("model")
    data = (file := Path("model/model.safetensors")).read_bytes()
    Path("model/SHA256SUMS").write_text(f"{hashlib.sha256(data).hexdigest()}  model.safetensors\n")
    name = "model.layers.0.self_attn.permuted.weight"
    at = data.index(safetensors.torch.load(data)[name].numpy().tobytes())
    file.write_bytes(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
    loading = load(empty_like(saved), "model")
    assert isinstance(loading.exception(), restore.CheckpointError)
    assert isinstance(loading[name.replace("permuted", "q_proj")].exception(), restore.CorruptCheckpointError)


def test_experts_load_from_either_layout_also_in_a_nested_model():
    saved = small_models.build("mixtral")[0]
    saved.save_pretrained("model")
    formats.write("own", state := saved.state_dict())
    for path in "model", "own":
        hooked, nested = empty_like(saved), nn.ModuleDict({"text": empty_like(saved)})
        hooked.register_load_state_dict_post_hook(lambda *_: None)
        load(hooked, path).result()
        load(nested, path, rename=lambda name: f"text.{name}").result()
        assert_same(hooked.state_dict(), state)
        assert_same(nested.text.state_dict(), state)
    stored = safetensors.torch.load_file("model/model.safetensors")
    for left_out in "experts.1.w1.", "experts.1.":
        formats.write(left_out + "x", {name: each for name, each in stored.items() if left_out not in name})
        assert_refused(load, saved, "gate_up_proj", source=left_out + "x", strict=False)


def test_float32_layers_and_tables_are_the_librarys():
    dtypes = {"t5": torch.float16, "gptj": torch.float16, "marian": torch.bfloat16, "xlnet": torch.bfloat16}
    for model_type, dtype in dtypes.items():
        (saved := small_models.build(model_type)[0]).save_pretrained(model_type)
        expected = everything(type(saved).from_pretrained(model_type, dtype=dtype))
        load(built_so := empty_like(saved, dtype=dtype), model_type).result()
        nested = nn.ModuleDict({"inner": empty_like(saved)})
        load(nested, model_type, dtype, rename=lambda name: f"inner.{name}").result()
        assert_same(everything(built_so), expected)
        assert_same(everything(nested.inner), expected)


def test_a_batch_norms_counter_follows_its_float32_layer():
    saved = small_models.build("granite_speech5_encoder")[0]
    for name, buffer in saved.named_buffers():
        buffer += 3 * name.endswith("num_batches_tracked")
    saved.save_pretrained("model")
    expected = everything(served := type(saved).from_pretrained("model", dtype=torch.bfloat16))
    expected = {name: each.clone() for name, each in expected.items()}
    assert expected["layers.0.conv.norm.num_batches_tracked"].dtype == torch.float32
    load(model := empty_like(saved), "model", torch.bfloat16).result()
    swap(served, "model").result()
    assert_same(everything(model), expected)
    assert_same(everything(served), expected)


def test_an_attribute_that_the_library_leaves_empty_does_not_stop_a_swap():
    (saved := llama()).save_pretrained("model")
    (model := llama()).model.norm.padding = torch.empty((), device="meta")  # as in Mimi's convolutions
    swap(model, "model").result()
    assert_same(model(IDS).logits, saved(IDS).logits)
    for empty in copy.deepcopy(model).to("meta"), model.to_empty(device="cpu"):
        assert_refused(load, empty, "padding' is empty", source="model")


def test_a_table_that_the_user_has_changed_is_kept():
    (saved := small_models.build("gptj")[0]).save_pretrained("model")
    model = empty_like(saved, dtype=torch.float16)
    attention = next(each for each in model.modules() if hasattr(each, "embed_positions"))
    attention.embed_positions = changed = attention.embed_positions / 2
    load(model, "model").result()
    assert attention.embed_positions is changed


def test_diffusers_keeps_layers_in_float32_and_knows_old_names():
    kind = diffusers.WanTransformer3DModel
    sizes = {"num_attention_heads": 2, "attention_head_dim": 12, "text_dim": 8, "ffn_dim": 8, "num_layers": 1}
    (saved := kind(**sizes, rope_max_seq_len=8)).save_pretrained("wan")
    with empty_parameters():
        model = kind.from_config(saved.config)
    load(model, "wan", dtype=torch.bfloat16).result()
    assert_same(everything(model), everything(kind.from_pretrained("wan", torch_dtype=torch.bfloat16)))
    state = (saved := diffusers.AutoencoderKL(block_out_channels=(32,))).state_dict()
    formats.write("old", old := {name.replace("to_q", "query"): each for name, each in state.items()})
    load(model := type(saved).from_config(saved.config), "old").result()
    assert old.keys() != state.keys()
    assert_same(model.state_dict(), state)


def test_a_tie_whose_origin_is_not_stored_follows_its_first_stored_end():
    saved = small_models.build("t5")[0]
    state = {name: x.clone() for name, x in saved.state_dict().items() if "shared" not in name}
    del state["encoder.embed_tokens.weight"]
    saved.config.save_pretrained("model")
    safetensors.torch.save_file(
        state | {"lm_head.weight": -state["lm_head.weight"]}, "model/model.safetensors"
    )
    load(model := empty_like(saved), "model").result()
    assert_same(model.state_dict(), type(saved).from_pretrained("model").state_dict())


def test_generation_settings_are_loaded_unless_the_model_has_its_own():
    (saved := llama()).generation_config.eos_token_id = [2, 9]
    saved.save_pretrained("model")
    load(model := empty_like(saved), "model").result()
    assert model.generation_config.eos_token_id == [2, 9]
    (model := empty_like(saved)).generation_config.eos_token_id = 4
    load(model, "model").result()
    assert model.generation_config.eos_token_id == 4


def test_generation_settings_follow_the_weights_unless_the_user_changed_them():
    for path, end in ("base", 2), ("chat", [2, 9]):
        (saved := llama()).generation_config.update(eos_token_id=end, max_length=7)
        saved.save_pretrained(path)
    for fill in load, swap:
        fill(model := from_pretrained("base"), "chat").result()
        assert model.generation_config.eos_token_id == [2, 9]
        fill(model, "base").result()
        assert model.generation_config.eos_token_id == 2
        fill(model, "chat").result()
        model.generation_config.eos_token_id.append(4)
        fill(model, "base").result()
        assert model.generation_config.eos_token_id == [2, 9, 4]
        fill(
            model := from_pretrained("base", generation_config=transformers.GenerationConfig(max_length=5)),
            "chat",
        ).result()
        assert model.generation_config.max_length == 5


def test_the_configs_that_a_load_reads_are_checked():
    (tuned := peft.get_peft_model(llama(), peft.LoraConfig(target_modules=["q_proj"]))).save_pretrained(
        "lora"
    )
    (plain := llama()).save_pretrained("model")
    for model, config in (
        (tuned, Path("lora/adapter_config.json")),
        (plain, Path("model/generation_config.json")),
    ):
        digest = hashlib.sha256(text := config.read_bytes()).hexdigest()
        config.with_name("SHA256SUMS").write_text(f"{digest}  {config.name}\n")
        config.write_bytes(text + b" ")
        for fill in load, swap:
            with pytest.raises(restore.CorruptCheckpointError, match=config.name):
                fill(model, config.parent)
            fill(model, config.parent, verify=False).result()


def test_a_peft_model_takes_an_adapters_folder():
    base, lora = llama(), {"r": 2, "target_modules": ["q_proj"], "init_lora_weights": False}
    for number, config in enumerate(
        [
            peft.LoraConfig(**lora),
            peft.LoraConfig(**lora, use_dora=True, modules_to_save=["lm_head"]),
            peft.IA3Config(target_modules=["v_proj"], feedforward_modules=[]),
        ]
    ):
        tuned = peft.get_peft_model(copy.deepcopy(base), copy.deepcopy(config)).eval()
        for each in tuned.parameters():
            each.data += torch.randn_like(each) * each.requires_grad
        tuned.save_pretrained(path := f"adapter{number}")
        for fill in load, swap:
            wrapped = peft.get_peft_model(copy.deepcopy(base), copy.deepcopy(config), "other")
            (injected := copy.deepcopy(base)).add_adapter(copy.deepcopy(config))
            for model in wrapped, injected:
                fill(model.eval(), path).result()
                assert_same(model(IDS).logits, tuned(IDS).logits)


def adapted(kind=peft.LoraConfig, **settings):
    torch.manual_seed(0)
    settings = {"task_type": "CAUSAL_LM", "target_modules": ["q_proj", "v_proj"]} | settings
    return peft.get_peft_model(llama(), kind(**settings)).eval()


def save_trained(model, path):
    for each in model.parameters():
        each.data += torch.randn_like(each) * each.requires_grad / 10
    model.save_pretrained(path)
    return model


def test_an_adapter_that_would_act_differently_is_refused():
    adapted().save_pretrained("adapter")
    (merged := adapted()).merge_adapter()
    for model, message in (
        (adapted(lora_alpha=3), "saved with lora_alpha=8, but the model's has 3"),
        (adapted(init_lora_weights="pissa"), "init_lora_weights"),
        (adapted(target_modules=".*[qkv]_proj"), "no tensor named.*k_proj.lora_A"),
        (merged, "unmerge_adapter"),
    ):
        assert_refused(swap, model, message, source="adapter")


def test_any_setting_of_an_adapter_counts_unless_it_is_harmless():
    for kind, key, own, other in (
        (peft.LoraConfig, "trainable_token_indices", [1, 5], [5, 1]),
        (peft.LoraConfig, "alora_invocation_tokens", None, [5, 7]),
        (peft.LoraConfig, "layer_replication", [(0, 1)], [(0, 1), (0, 1)]),
        (functools.partial(peft.OFTConfig, oft_block_size=4), "use_cayley_neumann", True, False),
        (peft.HRAConfig, "apply_GS", False, True),
        (peft.RoadConfig, "group_size", 4, 8),
        (functools.partial(peft.MissConfig, r=4), "init_weights", True, "bat"),
        (peft.IA3Config, "feedforward_modules", ["q_proj"], ["q_proj", "v_proj"]),
    ):
        saved = save_trained(adapted(kind, **{key: other}), key)
        for fill in load, swap:
            assert_refused(fill, adapted(kind, **{key: own}), f"saved with {key}=", source=key)
            fill(model := adapted(kind, **{key: other}), key).result()
            assert_same(model(IDS).logits, saved(IDS).logits)
    saved = save_trained(adapted(lora_dropout=0.1, init_lora_weights="gaussian"), "lora")
    swap(model := adapted(target_modules=".*[qv]_proj", task_type=None), "lora").result()
    assert_same(model(IDS).logits, saved(IDS).logits)


def test_a_setting_that_an_earlier_peft_did_not_save_has_its_default():
    saved = save_trained(adapted(), "lora")
    early = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "enable_lora": None, "merge_weights": False}
    Path("lora/adapter_config.json").write_text(json.dumps(early))
    swap(model := adapted(), "lora").result()
    assert_same(model(IDS).logits, saved(IDS).logits)
    assert_refused(swap, adapted(use_rslora=True), "use_rslora=False", source="lora")


def test_a_delta_has_the_configs_of_its_version():
    save_trained(adapted(), "a")
    saved = save_trained(adapted(lora_alpha=32), "b")
    run("delta a b first/b.delta")
    run("delta first first second/b.delta")
    run("save second whole.safetensors")
    for source in "first", "second", "whole.safetensors":
        for fill in load, swap:
            assert_refused(fill, adapted(), "saved with lora_alpha=32", source=source)
            fill(model := adapted(lora_alpha=32), source).result()
            assert_same(model(IDS).logits, saved(IDS).logits)
    for path, end in ("base", 2), ("chat", [2, 9]):
        (saved := llama()).generation_config.eos_token_id = end
        saved.save_pretrained(path)
    run("delta base chat chat.delta")
    swap(model := from_pretrained("base"), "chat.delta").result()
    assert model.generation_config.eos_token_id == [2, 9]


def test_an_attention_adapter_that_peft_would_rescale_is_refused():
    model = peft.get_peft_model(
        nn.Sequential(nn.MultiheadAttention(4, 2)), peft.LoraConfig(target_modules=["0"])
    )
    model.save_pretrained("lora")
    load(model, "lora").result()
    config = Path("lora/adapter_config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"peft_version": "0.21.0"}))
    assert_refused(load, model, "needs load_adapter", source="lora")


def test_no_error_advises_a_mixture_of_two_versions():
    (tied := llama(tie_word_embeddings=True)).save_pretrained("tied")
    adapted().save_pretrained("lora")
    for fill in load, swap:
        for model, source, advice in (
            (llama(), "tied", "tie_word_embeddings=True"),
            (empty_like(llama()), "tied", "tie_word_embeddings=True"),
            (adapted(target_modules=["q_proj"]), "lora", "the checkpoint's config"),
            (adapted(target_modules=".*[qkv]_proj"), "lora", "the checkpoint's config"),
        ):
            with pytest.raises(restore.MismatchError, match=advice) as refusal:
                fill(model, source)
            assert "strict=False" not in str(refusal.value)
        fill(model := llama(tie_word_embeddings=True), "tied").result()
        assert_same(model(IDS).logits, tied(IDS).logits)


def test_an_offloaded_model_is_refused():
    formats.write("new", llama().state_dict())
    grouped = llama()
    diffusers.hooks.apply_group_offloading(grouped, "cpu", offload_type="leaf_level")
    for model in accelerate.cpu_offload(llama(), torch.device("cpu")), grouped:
        for fill in load, swap:
            assert_refused(fill, model, "is offloaded", source="new")


def test_codes_and_permuted_weights_are_refused_by_name():
    state, name = (model := llama()).state_dict(), "model.layers.0.self_attn.q_proj.weight"
    codes = {name: state[name].to(torch.float8_e4m3fn), f"{name}_scale_inv": torch.ones(1, 1)}
    formats.write("fp8", state | codes)
    assert_refused(load, model, "q_proj.weight' holds quantized codes", source="fp8", strict=False)
    writer = gguf.GGUFWriter("model.gguf", "llama")
    writer.add_tensor("blk.0.attn_q.weight", state[name].numpy())
    for step in writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file:
        step()
    writer.close()
    with pytest.raises(restore.MismatchError, match="permutes.*GGUF"):
        load(model, "model.gguf", rename={"blk.0.attn_q.weight": name}, strict=False)


def test_the_private_names_that_we_read_with_a_default_exist():
    model = llama(tie_word_embeddings=True)
    assert model.all_tied_weights_keys == {"lm_head.weight": "model.embed_tokens.weight"}
    assert model.model.norm._is_hf_initialized and model.model.rotary_emb.rope_type == "default"
    for kind in "load_missing", "load_unexpected":
        assert hasattr(model, f"_keys_to_ignore_on_{kind}")
    model._keep_in_fp32_modules, model._keep_in_fp32_modules_strict = ["a"], ["b"]
    assert list(model._get_dtype_plan(torch.float16)) == ["a", "b"]
    assert list(model._get_dtype_plan(torch.bfloat16)) == ["b"]
    with torch.device("meta"):
        assert not hasattr(llama().model.norm, "_is_hf_initialized")


def test_a_cast_does_not_build_a_plain_model_again():
    """GPT-2's constructor calls `float`, which chooses no dtype."""
    config = transformers.GPT2Config(n_layer=1, n_head=2, n_embd=8, vocab_size=16, n_positions=8)
    transformers.GPT2LMHeadModel(config).save_pretrained("gpt2")
    model = transformers.GPT2LMHeadModel(config)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(type(model), "_from_config", None)
        load(model, "gpt2", dtype="bfloat16").result()
    assert {each.dtype for each in model.parameters()} == {torch.bfloat16}
