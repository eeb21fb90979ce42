"""`savedmodel.from_pretrained`, against the `from_pretrained` of each library."""

import contextlib
import gc
import hashlib
import json
import os
import pickle
import tempfile
import types
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import diffusers
import gguf
import peft
import pytest
import safetensors.torch
import tokenizers
import torch
import transformers
from torch.testing._internal.two_tensor import TwoTensor
from transformers import AutoModelForCausalLM

import formats
import savedmodel
from restore.runtime import promise
from savedmodel import from_pretrained
from savedmodel.pretrained import redirecting, weights
from tests import minio
from tests.formats import test_hub as hub_tests
from tests.frameworks import model_sweep, small_models
from tests.frameworks.tensors import assert_same
from tests.savedmodel.cli.running import run

IDS = torch.arange(3, 11)[None]
SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}


def llama(path=None, seed=0, **saving):
    torch.manual_seed(seed)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64, **SIZES)).eval()
    if path:
        model.save_pretrained(path, **saving)
    return model


def assert_same_model(model, reference):
    assert type(model) is type(reference)
    assert_same(model.state_dict(), reference.state_dict())
    trainable = [
        {name: x.requires_grad for name, x in each.named_parameters()} for each in (model, reference)
    ]
    assert trainable[0] == trainable[1]
    assert model.training == reference.training


def vouch(folder):
    files = [path for path in Path(folder).rglob("*") if path.is_file()]
    lines = [f"{hashlib.sha256(x.read_bytes()).hexdigest()}  {x.relative_to(folder)}\n" for x in files]
    Path(folder, "SHA256SUMS").write_text("".join(lines))


@contextlib.contextmanager
def damaged(path):
    """One bit of a tensor, or of a config's last number."""
    data = bytearray(original := Path(path).read_bytes())
    is_text = str(path).endswith(".json")
    data[max(map(data.rfind, b"0123456789")) if is_text else len(data) * 3 // 4] ^= 1
    Path(path).write_bytes(data)
    yield
    Path(path).write_bytes(original)


def edit_config(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


@contextlib.contextmanager
def loopback_hub():
    """The fixtures, which pytest cannot give to this process."""
    directories = types.SimpleNamespace(mktemp=lambda name: Path(tempfile.mkdtemp(dir=Path.cwd())))
    with pytest.MonkeyPatch.context() as patch:
        yield from hub_tests.hub.__wrapped__(hub_tests.cache.__wrapped__(directories, patch), patch)


def test_a_sample_of_the_sweep():
    for name in ("mixtral", "deepseek_v3", "gptj", "marian", "llava", "mamba", "wav2vec2", "chinese_clip"):
        result = model_sweep.check(name)
        assert result["has_outputs"] and set(result["verdicts"].values()) == {"exact"}, result


def test_it_generates_as_the_library_does():
    source = llama()
    source.generation_config.eos_token_id = [2, source.generate(IDS, max_new_tokens=3)[0, -1].item()]
    source.save_pretrained("model", max_shard_size="20KB")
    model, reference = from_pretrained("model"), AutoModelForCausalLM.from_pretrained("model")
    assert_same_model(model, reference)
    assert model.config.to_dict() == reference.config.to_dict()
    assert model.name_or_path == model.model.name_or_path == "model"
    assert_same(tokens := model.generate(IDS, max_new_tokens=40), reference.generate(IDS, max_new_tokens=40))
    assert tokens.shape[1] <= 11


def test_the_class_the_dtype_and_the_keywords():
    llama("model")
    for model_class in ("AutoModel", transformers.AutoModel, "LlamaModel", transformers.LlamaModel):
        assert type(from_pretrained(Path("model"), model_class, device="cpu")) is transformers.LlamaModel
    reference = AutoModelForCausalLM.from_pretrained("model", dtype=torch.bfloat16)
    for options in {"dtype": "bfloat16", "workers": 1}, {"torch_dtype": torch.bfloat16, "mmap": True}:
        assert_same_model(from_pretrained("model", **options), reference)
    model, info = from_pretrained(".", subfolder="model", num_hidden_layers=1, output_loading_info=True)
    assert len(model.model.layers) == 1 and "model.layers.1.mlp.up_proj.weight" in info["unexpected_keys"]
    with pytest.raises(savedmodel.LimitError, match="memory_limit"):
        from_pretrained("model", memory_limit=1000)


def test_the_library_chooses_among_the_files():
    llama("model")
    llama("model", seed=1, variant="ema")
    torch.save(llama(seed=2).half().state_dict(), "model/pytorch_model.bin")
    safetensors.torch.save_file(llama(seed=3).state_dict(), "model/other.safetensors")
    edit_config("model/config.json", dtype=None)
    for keywords in {}, {"variant": "ema"}, {"use_safetensors": False}:
        reference = AutoModelForCausalLM.from_pretrained("model", **keywords)
        assert_same_model(from_pretrained("model", **keywords), reference)
    edit_config("model/config.json", transformers_weights="other.safetensors")
    assert_same(from_pretrained("model").state_dict(), llama(seed=3).state_dict())


def test_quantized_codes_get_their_scales():
    state = (source := llama()).state_dict()
    source.config.quantization_config = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    source.config.architectures = ["LlamaForCausalLM"]
    source.config.save_pretrained("model")
    for name in [name for name in state if "proj" in name]:
        scale = state[name].abs().max() / 448
        state[name] = (state[name] / scale).to(torch.float8_e4m3fn)
        state[f"{name}_scale_inv"] = scale.reshape(1, 1)
    safetensors.torch.save_file(state, "model/model.safetensors", {"format": "pt"})
    assert_same_model(model := from_pretrained("model"), AutoModelForCausalLM.from_pretrained("model"))
    torch.testing.assert_close(model(IDS).logits.float(), source(IDS).logits, atol=0.05, rtol=0)


def test_pytorch_rebuilds_the_pickles_of_torchao():
    class Quantized:
        """Stands for a model of torchao's, which the tests do not install."""

        def from_pretrained(path, weights_only=True, **keywords):
            return torch.load(f"{path}/pytorch_model.bin", weights_only=weights_only)

    llama("model")
    edit_config("model/config.json", quantization_config={"quant_method": "torchao"})
    os.unlink("model/model.safetensors")
    torch.save({"w": TwoTensor(codes := torch.randn(4096), -codes)}, "model/pytorch_model.bin")
    with pytest.raises(pickle.UnpicklingError):
        from_pretrained("model", Quantized, weights_only=False)
    with torch.serialization.safe_globals([TwoTensor]):
        assert_same(from_pretrained("model", Quantized)["w"].b, -codes)
        with damaged("model/pytorch_model.bin"), pytest.raises(savedmodel.CorruptCheckpointError):
            from_pretrained("model", Quantized)


def test_any_other_file_that_transformers_asks_for():
    text = transformers.Qwen2Config(vocab_size=64, num_key_value_heads=2, **SIZES)
    source = transformers.JevForDecision(transformers.JevConfig(hidden_size=32, text_config=text))
    source.decision_config.temperature, source.decision_config.chat_template = {"noul": 1.5}, "{{ state }}"
    source.save_pretrained("model")
    vouch("model")
    assert from_pretrained("model").decision_config == source.decision_config
    with damaged("model/decision.json"), pytest.raises(savedmodel.CorruptCheckpointError):
        from_pretrained("model")


def test_a_gguf_file():
    os.mkdir("model")
    writer = gguf.GGUFWriter("model/q.gguf", "llama")
    writer.add_name("small")
    for name, value in {"block_count": 2, "embedding_length": 32, "feed_forward_length": 64}.items():
        getattr(writer, f"add_{name}")(value)
    writer.add_head_count(4), writer.add_head_count_kv(4), writer.add_vocab_size(64)
    writer.add_layer_norm_rms_eps(1e-6), writer.add_context_length(64), writer.add_rope_dimension_count(8)
    names, blocks = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2), gguf.GGMLQuantizationType.Q8_0
    for name, tensor in llama().state_dict().items():
        data, kind = (
            (gguf.quantize(tensor.numpy(), blocks), blocks) if "proj" in name else (tensor.numpy(), None)
        )
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), data, raw_dtype=kind)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
    writer.close()
    vouch("model")
    reference = AutoModelForCausalLM.from_pretrained("model", gguf_file="q.gguf")
    assert_same_model(from_pretrained("model", gguf_file="q.gguf"), reference)
    with damaged("model/q.gguf"), pytest.raises(savedmodel.CorruptCheckpointError):
        from_pretrained("model", gguf_file="q.gguf")


def test_offloaded_layers_outlive_the_call():
    source = llama("model")
    places = dict.fromkeys(["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], "cpu")
    model = from_pretrained("model", device_map=places | {"model.layers": "disk"}, offload_folder="offloaded")
    os.unlink("model/model.safetensors")
    torch.testing.assert_close(model(IDS).logits, source(IDS).logits)


@loopback_hub()  # which PEFT asks for a tokenizer
def adapt(base, config, path, **saving):
    tuned = peft.get_peft_model(base, config).eval()
    for each in tuned.parameters():
        each.data += torch.randn_like(each) * each.requires_grad
    tuned.save_pretrained(path, **saving)
    return tuned


def lora(task="CAUSAL_LM", **settings):
    return peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type=task, **settings)


def test_every_kind_of_adapter_acts_as_it_was_trained():
    llama("base")
    for path, config in {
        "lora": lora(),
        "pickled": lora(),
        "taskless": lora(None),
        "dora": lora(use_dora=True),
        "activated": lora(alora_invocation_tokens=[7]),
        "vera": peft.VeraConfig(r=2, target_modules=["q_proj"], task_type="CAUSAL_LM"),
        "prompt": peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
    }.items():
        base = AutoModelForCausalLM.from_pretrained("base")
        tuned = adapt(base, config, path, safe_serialization=path != "pickled")
        model = from_pretrained(path)
        assert type(model) is type(tuned)
        assert_same(model(input_ids=IDS).logits, tuned(input_ids=IDS).logits)
        assert model.peft_config["default"].base_model_name_or_path == "base"
        if path in ("lora", "pickled"):
            assert_same(from_pretrained(path, AutoModelForCausalLM)(IDS).logits, tuned(IDS).logits)
        elif path in ("dora", "activated"):
            with pytest.raises(savedmodel.UnsupportedError, match="would not apply"):
                from_pretrained(path, AutoModelForCausalLM)


def test_an_adapter_finds_its_base_model_and_its_class():
    llama("base")
    tuned = adapt(
        transformers.AutoModelForSequenceClassification.from_pretrained("base"), lora("SEQ_CLS"), "head"
    )
    tuned.config.save_pretrained("head")  # with no weights, which some trainers leave
    assert_same(from_pretrained("head")(IDS).logits, tuned(IDS).logits)

    tuned = adapt(llama("beside", seed=1), lora(), "beside")
    edit_config("beside/adapter_config.json", base_model_name_or_path="base")
    for model_class in None, AutoModelForCausalLM:
        assert_same(from_pretrained("beside", model_class)(IDS).logits, tuned(IDS).logits)
    named = peft.AutoPeftModelForCausalLM
    assert_same_model(from_pretrained("beside", named), named.from_pretrained(os.path.abspath("beside")))

    (injected := AutoModelForCausalLM.from_pretrained("base")).add_adapter(
        lora(None, init_lora_weights=False)
    )
    injected.save_pretrained("injected")
    assert_same(from_pretrained("injected")(IDS).logits, injected(IDS).logits)

    (seeing := small_models.build("qwen3_5")[0]).save_pretrained("seeing")
    for trained_on in type(seeing), AutoModelForCausalLM:  # the whole, or its text part
        config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["up_proj"])
        tuned = adapt(trained_on.from_pretrained("seeing"), config, "tuned")
        assert_same(from_pretrained("tuned").state_dict(), tuned.state_dict())


def test_damage_to_an_adapter_or_its_base_is_one_error():
    llama("base")
    adapt(AutoModelForCausalLM.from_pretrained("base"), lora(), "lora")
    vouch("base")
    with damaged("base/model.safetensors"), pytest.raises(savedmodel.CorruptCheckpointError):
        from_pretrained("lora")
    vouch("lora")
    with damaged("lora/adapter_model.safetensors"), pytest.raises(savedmodel.CorruptCheckpointError):
        from_pretrained("lora")
    llama("unread", seed=3)
    vouch("unread")
    with mock.patch.object(promise.log, "error") as log_error:
        with damaged("unread/model.safetensors"), pytest.raises(savedmodel.CorruptCheckpointError):
            from_pretrained("unread", "AutoModel", num_hidden_layers=1)  # which leaves tensors untaken
        gc.collect()
    log_error.assert_not_called()


def test_a_diffusers_model_keeps_its_float32_layers():
    model_class, widths = diffusers.WanTransformer3DModel, {"text_dim": 16, "freq_dim": 16, "ffn_dim": 32}
    source = model_class(num_attention_heads=2, attention_head_dim=12, num_layers=1, **widths)
    source.save_pretrained("whole")
    source.save_pretrained("sharded", max_shard_size="20KB")
    source.half().save_pretrained("pickled", safe_serialization=False)
    for path in "whole", "sharded", "pickled":
        for dtype in None, torch.bfloat16, torch.float16:
            model = from_pretrained(path, dtype=dtype and str(dtype).removeprefix("torch."))
            assert_same_model(model, reference := model_class.from_pretrained(path, dtype=dtype))
            assert model.config == reference.config


def stable_diffusion():
    torch.manual_seed(0)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"[PAD]": 0, "cat": 1}, unk_token="[PAD]"))
    blocks = {"block_out_channels": (8,), "norm_num_groups": 2, "layers_per_block": 1, "sample_size": 8}
    return diffusers.StableDiffusionPipeline(
        vae=diffusers.AutoencoderKL(**blocks),
        text_encoder=transformers.CLIPTextModel(transformers.CLIPTextConfig(vocab_size=8, **SIZES)).eval(),
        tokenizer=transformers.TokenizersBackend(
            tokenizer_object=words, pad_token="[PAD]", model_max_length=4
        ),
        unet=diffusers.UNet2DConditionModel(
            down_block_types=["CrossAttnDownBlock2D"],
            up_block_types=["CrossAttnUpBlock2D"],
            cross_attention_dim=32,
            attention_head_dim=2,
            **blocks,
        ),
        scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )


def test_a_pipeline_from_the_hub():
    stable_diffusion().to(torch.float16).save_pretrained("pipeline", variant="fp16")
    stable_diffusion().save_pretrained("pipeline")
    Path("pipeline/whole.safetensors").write_bytes(b"the same model, for another tool")
    with loopback_hub() as hub:
        hub.push(Path("pipeline"))
        pipeline = from_pretrained("org/name", dtype={"unet": "bfloat16"}, variant="fp16", vae=None)
        assert sorted(name for name in hub.downloads if not name.endswith(".json")) == [
            "text_encoder/model.fp16.safetensors",
            "unet/diffusion_pytorch_model.fp16.safetensors",
        ]
        assert (pipeline.unet.dtype, pipeline.text_encoder.dtype) == (torch.bfloat16, torch.float32)
        pipeline = from_pretrained("org/name", device="cpu")
    reference = diffusers.DiffusionPipeline.from_pretrained("pipeline")
    for name in "vae", "unet", "text_encoder":
        assert_same_model(getattr(pipeline, name), getattr(reference, name))
    images = [
        each("cat", num_inference_steps=1, output_type="pt", generator=torch.manual_seed(0)).images
        for each in (pipeline, reference)
    ]
    torch.testing.assert_close(*images)
    pipeline.save_pretrained("again")
    assert pipeline.name_or_path == "org/name"
    assert not [x for x in Path("again").rglob("*.json") if "savedmodel-" in x.read_text()]
    vouch("pipeline")
    for name in "unet/diffusion_pytorch_model.safetensors", "scheduler/scheduler_config.json":
        with damaged(f"pipeline/{name}"), pytest.raises(savedmodel.CorruptCheckpointError, match=name):
            from_pretrained("pipeline")


def test_a_pipeline_gets_every_model_of_a_group_and_every_template():
    parts = stable_diffusion().components
    parts["tokenizer"].chat_template = {"default": "a", "tools": "b"}
    widths = {"conditioning_embedding_out_channels": (8,)}
    group = [diffusers.ControlNetModel.from_unet(parts["unet"], **widths) for _ in range(3)]
    source = diffusers.StableDiffusionControlNetPipeline(**parts, controlnet=group)
    source.save_pretrained("pipeline")
    pipeline = from_pretrained("pipeline")
    assert pipeline.tokenizer.chat_template == {"default": "a", "tools": "b"}
    for found in pipeline.controlnet, from_pretrained("pipeline/controlnet", "MultiControlNetModel"):
        assert_same(found.state_dict(), source.controlnet.state_dict())


def test_a_pipeline_with_its_files_at_the_top():
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "norm_num_groups": 2}
    unet = diffusers.UNet2DModel(block_out_channels=[8], **blocks)
    diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler(7)).save_pretrained("pipeline")
    for path in list(Path("pipeline").glob("*/*")):
        path.rename(Path("pipeline", path.name))
        with contextlib.suppress(OSError):
            path.parent.rmdir()
    pipeline = from_pretrained("pipeline")
    assert_same(pipeline.unet.state_dict(), unet.state_dict())
    assert len(pipeline.scheduler) == 7


def test_revisions_and_outages_of_the_hub():
    old, new = llama("old"), llama("new", seed=1, max_shard_size="40KB")
    os.unlink("old/model.safetensors")
    torch.save(old.state_dict(), "old/pytorch_model.bin")
    with loopback_hub() as hub:
        hub.push(Path("old"), "v/1")
        hub.push(Path("new"))
        assert_same(from_pretrained("org/name", revision="v/1").state_dict(), old.state_dict())
        assert_same(from_pretrained("hf://org/name").state_dict(), new.state_dict())
        with pytest.raises(savedmodel.CheckpointNotFoundError, match="no such model"):
            from_pretrained("org/other")
        hub.server.rule = lambda request: 503
        hub_tests.forget_listings()
        assert_same(from_pretrained("org/name").state_dict(), new.state_dict())


def test_a_bucket():
    source = llama("model", max_shard_size="40KB")
    with pytest.MonkeyPatch.context() as patch:
        bucket = minio.memory_bucket.__wrapped__(patch)
        for path in Path("model").iterdir():
            bucket.put(f"run/{path.name}", path.read_bytes())
        model = from_pretrained(bucket / "run", dtype="bfloat16")
    assert_same(model.state_dict(), source.bfloat16().state_dict())


def test_damage_anywhere_is_an_error():
    sizes = SIZES | {"vocab_size": 64, "num_key_value_heads": 2, "num_local_experts": 2}
    transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes)).save_pretrained(
        "model", max_shard_size="60KB"
    )
    vouch("model")
    for dtype in None, "bfloat16":  # before and after the digests are recorded
        for path in sorted(set(Path("model").iterdir()) - {Path("model/SHA256SUMS")}):
            with damaged(path), pytest.raises(savedmodel.CorruptCheckpointError, match=path.name):
                from_pretrained("model", dtype=dtype)
        from_pretrained("model")
    with damaged(min(Path("model").glob("*.safetensors"))):
        from_pretrained("model", verify=False)


@contextlib.contextmanager
def without(folder, *names):
    for number, name in enumerate(names):
        Path(folder, name).rename(f"aside-{number}")
    yield
    for number, name in enumerate(names):
        Path(f"aside-{number}").rename(Path(folder, name))


def test_a_listed_file_is_missed_only_if_it_would_change_the_model():
    (source := llama("base")).save_pretrained("model")
    source.save_pretrained("model", variant="fp16")
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["v_proj"])
    peft.get_peft_model(AutoModelForCausalLM.from_pretrained("base"), config).save_pretrained("model")
    vouch("model")
    vouch("base")
    for name in "generation_config.json", "adapter_config.json", "config.json", "adapter_model.safetensors":
        with without("model", name), pytest.raises(FileNotFoundError, match=f"/{name}: it is missing"):
            from_pretrained("model")
    for names in (
        ["README.md", "model.fp16.safetensors"],
        ["config.json", "generation_config.json", "model.safetensors", "model.fp16.safetensors"],
    ):
        with without("model", *names):
            assert isinstance(from_pretrained("model"), peft.PeftModel)
    with without("base", "generation_config.json"):
        with pytest.raises(savedmodel.CheckpointNotFoundError, match="base/SHA256SUMS lists it"):
            from_pretrained("base")
        from_pretrained("base", "AutoModel")
        from_pretrained("base", verify=False)
        from_pretrained("base", generation_config=transformers.GenerationConfig())


def test_a_pipeline_misses_the_listed_files_of_the_components_that_it_loads():
    (source := stable_diffusion()).save_pretrained("pipeline")
    Path("pipeline/tokenizer/spiece.model").touch()
    vouch("pipeline")
    os.remove("pipeline/tokenizer/spiece.model")
    for name in "tokenizer/tokenizer_config.json", "tokenizer/tokenizer.json", "tokenizer":
        with without("pipeline", name):
            with pytest.raises(savedmodel.CheckpointNotFoundError, match="tokenizer.*: it is missing"):
                from_pretrained("pipeline")
            from_pretrained("pipeline", tokenizer=source.tokenizer)
    from_pretrained("pipeline")


def test_a_delta_is_refused_with_a_command_that_makes_it_load():
    llama("v1")
    (source := llama(seed=1)).config.save_pretrained("v2")
    formats.write("v2/model.delta", source.state_dict(), base="v1")
    with pytest.raises(savedmodel.UnsupportedError, match="are a delta") as refusal:
        from_pretrained("v2", "AutoModelForCausalLM")
    run(str(refusal.value).split("`")[1].removeprefix("savedmodel"))
    assert_same(from_pretrained("NEW", "AutoModelForCausalLM").state_dict(), source.state_dict())


def test_a_read_that_is_not_redirected_finds_no_weights():
    llama("model")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(safetensors.SafetensorError):
        patch.setattr(redirecting, "_REPLACEMENTS", {})
        from_pretrained("model")


def test_the_model_has_the_very_arrays_that_were_read_and_nothing_else_does():
    llama("model")
    arrays, to_torch = [], weights.to_torch
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            weights, "to_torch", lambda array: (arrays.append(weakref.ref(array)), to_torch(array))[1]
        )
        model = from_pretrained("model")
        assert {each().ctypes.data for each in arrays} == {each.data_ptr() for each in model.parameters()}
        model = from_pretrained("model", dtype="bfloat16")
    gc.collect()
    assert not [each for each in arrays if each() is not None]


def test_a_cast_that_overflows():
    (source := llama()).lm_head.weight.data[0, 0] = 1e6
    source.save_pretrained("model")
    with pytest.raises(savedmodel.CastError, match=r"lm_head\.weight"):
        from_pretrained("model", dtype="float16")
    assert from_pretrained("model", dtype="float16", overflow="ignore").lm_head.weight[0, 0] == torch.inf
    source.lm_head.weight.data[0, 0] = -torch.inf
    source.save_pretrained("model")
    assert from_pretrained("model", dtype="float16").lm_head.weight[0, 0] == -torch.inf


def test_calls_on_two_threads_leave_nothing_behind():
    sources = [llama(str(seed), seed) for seed in range(2)]
    before = safetensors.safe_open, torch.load, transformers.modeling_utils.safe_open
    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(2) as pool:
        patch.setattr(tempfile, "tempdir", tempfile.mkdtemp(dir="."))
        for model, source in zip(pool.map(from_pretrained, "01"), sources, strict=True):
            assert_same(model.state_dict(), source.state_dict())
        assert not os.listdir(tempfile.tempdir)
    assert (safetensors.safe_open, torch.load, transformers.modeling_utils.safe_open) == before
    assert gc.isenabled()


def test_a_repositorys_code_is_never_run():
    llama("model")
    Path("model/own.py").write_text("open('ran', 'w')")
    own = {"AutoConfig": "own.Config", "AutoModel": "own.Own"}
    edit_config("model/config.json", model_type="own", architectures=["Own"], auto_map=own)
    with pytest.raises(savedmodel.UnsupportedError, match="no class 'Own'"):
        from_pretrained("model")
    with pytest.raises(ValueError, match="repository model contains custom code"):
        from_pretrained("model", "AutoModel")
    with pytest.raises(savedmodel.UnsupportedError, match="trust_remote_code"):
        from_pretrained("model", "AutoModel", trust_remote_code=True)
    assert not os.path.exists("ran")
