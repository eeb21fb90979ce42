"""A Hugging Face export is what its own library then loads."""

import hashlib
import json
import os
from pathlib import Path

import numpy as np
import pytest

import formats
from tests.formats.test_digests import write_sums
from tests.savedmodel.cli.running import run

DIFFUSERS = {"config.json": '{"_diffusers_version": "0.30"}'}
ADAPTER = {"base_model.model.q.lora_A.weight": np.ones(2), "base_model.model.q.lora_B.weight": np.ones(2)}


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make(directory, files, weights="model.safetensors", tensors=None):
    for name, text in files.items():
        Path(directory, name).parent.mkdir(parents=True, exist_ok=True)
        Path(directory, name).write_text(text)
    formats.write(Path(directory, weights), tensors or {"w": np.ones(2)})


def listing(directory):
    return {str(path.relative_to(directory)) for path in Path(directory).rglob("*") if path.is_file()}


def export(source, destination, options=""):
    run(f"save {source} {destination} --format huggingface {options}")


def test_the_models_files_are_copied_and_no_others():
    modules = json.dumps([{"path": ""}, {"path": "1_Pooling"}, {"path": "2_Normalize"}])
    names = ["1_Pooling/config.json", "additional_chat_templates/rag.jinja", "qformer_tokenizer/vocab.txt"]
    files = {"config.json": '{"auto_map": {}}', "modules.json": modules, "rotary.py": ""}
    files |= dict.fromkeys([*names, "config_sentence_transformers.json", "processor_config.json"], "{}")
    make("source", files | dict.fromkeys(["data.json", ".env", "checkpoint-1/config.json"], ""))
    export("source", "out")
    assert listing("out") == {*files, "model.safetensors"}


@pytest.mark.parametrize("path", ["../private", "/etc", ".", 3])
def test_a_module_outside_the_directory_is_refused(path):
    make("source", {"config.json": "{}", "modules.json": json.dumps([{"path": path}])})
    with pytest.raises(formats.CorruptCheckpointError, match="modules inside its directory"):
        export("source", "out")


def test_the_destinations_config_chooses_the_file_name():
    make("vae", DIFFUSERS, "diffusion_pytorch_model.safetensors")
    formats.write("vae", {"w": np.zeros(2)}, format="huggingface", overwrite=True)
    assert listing("vae") == {"config.json", "diffusion_pytorch_model.safetensors"}
    with formats.open("vae") as checkpoint:
        assert not checkpoint.read("w").any()


def test_an_adapter_goes_with_its_model_or_alone():
    make("source", {"config.json": "{}", "adapter_config.json": "{}"})
    formats.write("source/adapter_model.safetensors", ADAPTER)
    export("source/model.safetensors", "both")
    assert listing("both") == listing("source")
    export("source/adapter_model.safetensors", "alone")
    assert listing("alone") == {"adapter_config.json", "adapter_model.safetensors"}
    with pytest.raises(formats.UnsupportedError, match="one file only"):
        export("alone", "shards", "--max-shard-bytes 1")
    make("plain", {"config.json": "{}"})
    with pytest.raises(formats.UnsupportedError, match="would apply to the new weights"):
        export("plain", "both", "--overwrite")


def test_a_pipeline_is_converted_by_its_components():
    make("pipe/unet", DIFFUSERS, "diffusion_pytorch_model.safetensors")
    Path("pipe/model_index.json").write_text("{}")
    for source, destination in (("pipe", "out"), ("pipe/unet", "pipe")):
        with pytest.raises(formats.CheckpointError, match="Diffusers pipeline"):
            export(source, destination)
    export("pipe/unet", "pipe/unet", "--overwrite --dtype float16")
    assert len(listing("pipe")) == 3


def test_two_tokenizers_are_not_mixed():
    make("old", {"config.json": "{}", "tokenizer_config.json": "{}", "chat_template.jinja": "old"})
    make("new", {"config.json": "{}", "tokenizer_config.json": "{}"})
    with pytest.raises(formats.UnsupportedError, match="(?s)another model.*chat_template.jinja"):
        export("new", "old", "--overwrite")


def test_another_frameworks_names_are_refused():
    make("source", {"config.json": "{}"}, "tf_model.h5", {"bert/dense/kernel:0": np.ones(2)})
    with pytest.raises(formats.UnsupportedError, match="would leave the model random"):
        export("source", "out")


@pytest.mark.parametrize(
    "name",
    [
        "config.json",
        "generation_config.json",
        "vocab.txt",
        "modeling_x.py",
        "1_Pooling/config.json",
        "adapter_model.bin",
    ],
)
def test_a_damaged_side_file_is_reported_and_not_copied(name):
    make("m", {"config.json": "{}", "modules.json": '[{"path": "1_Pooling"}]', name: "[0]"})
    write_sums(Path("m"))
    run("verify m")
    sums = Path("m/SHA256SUMS").read_text()
    Path("m", name).write_text("[1]")
    for destination in "out", "m":
        with pytest.raises(formats.CorruptCheckpointError, match=name):
            export("m", destination, "--overwrite --force")
    assert Path("m/SHA256SUMS").read_text() == sums and not os.path.exists("out")
    report = json.loads(run("verify m/ --json", status=1).stdout)
    assert [each["file"] for each in report["damaged_files"]] == [f"m/{name}"]
    run("verify m/model.safetensors")
    export("m", "out", "--no-verify")


def test_a_side_file_in_the_hubs_cache_is_checked_against_its_blobs_name():
    make("models--a--b/snapshots/c", {"config.json": "{}"})
    blob = Path("models--a--b/blobs", hashlib.sha256(b"[0]").hexdigest())
    blob.parent.mkdir()
    blob.write_text("[1]")
    Path("models--a--b/snapshots/c/tokenizer.json").symlink_to(blob.absolute())
    assert "tokenizer.json" in run("verify models--a--b", status=1).stdout
    with pytest.raises(formats.CorruptCheckpointError, match="tokenizer.json"):
        export("models--a--b", "out")


@pytest.mark.parametrize("options", ["--prefix x.", "--exclude head"])
@pytest.mark.parametrize(
    "name",
    [
        "model.fp16.safetensors",
        "diffusion_pytorch_model.non_ema.safetensors",
        "model.safetensors.index.fp16.json",
        "model.delta",
    ],
)
def test_a_variant_or_a_delta_keeps_the_names_that_its_config_asks_for(name, options):
    tensors = {"body": np.ones(2), "head": np.ones(2)}
    if name.endswith(".json"):
        shard = "model.fp16-00001-of-00001.safetensors"
        make("m", {name: json.dumps({"weight_map": dict.fromkeys(tensors, shard)})}, shard, tensors)
    else:
        formats.write("base.safetensors", tensors)
        formats.write(f"m/{name}", tensors, base="base.safetensors" if name.endswith(".delta") else None)
    Path("m/config.json").write_text("{}")
    with pytest.raises(formats.UnsupportedError, match="would leave them random"):
        export("m", "out", options)
    export("m", "out")
    assert listing("out") == {"config.json", "model.safetensors"}


def test_the_old_models_settings_go_with_its_config():
    old = dict.fromkeys(["config.json", "generation_config.json", "quantize_config.json", "vocab.txt"], "{}")
    make("old", old)
    make("bare", {})
    for source in "old", "bare":
        export(source, "old", "--overwrite")
        assert listing("old") == {*old, "model.safetensors"}
    make("new", {"config.json": "{}"})
    export("new", "old", "--overwrite")
    assert listing("old") == {"config.json", "vocab.txt", "model.safetensors"}


def test_two_processors_are_not_mixed():
    make("old", {"config.json": "{}", "processor_config.json": "{}"})
    make("new", {"config.json": "{}", "preprocessor_config.json": "{}"})
    with pytest.raises(formats.UnsupportedError, match="(?s)another model.*- processor_config.json"):
        export("new", "old", "--overwrite")


@pytest.mark.parametrize(
    ("config", "delta", "whole"),
    [
        ("config.json", "model.delta", "model.safetensors"),
        ("adapter_config.json", "model.delta", "adapter_model.safetensors"),
        ("adapter_config.json", "adapter_model.delta", "adapter_model.safetensors"),
    ],
)
def test_a_delta_is_made_whole_in_place_unless_another_needs_it(config, delta, whole):
    tensors = {"w": np.ones(2)} if config == "config.json" else ADAPTER
    formats.write("v1/model.safetensors", tensors)
    formats.write(f"v2/{delta}", tensors, base="v1")
    formats.write("v3/model.delta", tensors, base="v2")
    Path("v2", config).write_text("{}")
    with pytest.raises(formats.CheckpointExistsError, match="(?s)base of these deltas.*v3"):
        export("v2", "v2", "--overwrite")
    os.remove("v3/model.delta")
    with pytest.raises(formats.CheckpointExistsError, match="overwrite"):
        export("v2", "v2")
    export("v2", "v2", "--overwrite")
    assert listing("v2") == {config, whole}
    run("diff v1 v2")


@pytest.mark.parametrize(
    ("gone", "needed"),
    [
        ("generation_config.json", "generation_config.json"),
        ("adapter_config.json adapter_model.safetensors", "adapter_config.json"),
        ("adapter_model.safetensors", "adapter_model.safetensors"),
        ("README.md pytorch_model.bin model.fp16.safetensors onnx/model.onnx vocab.txt", None),
        ("config.json generation_config.json", None),
    ],
)
@pytest.mark.parametrize("listed_in", ["m", "."])
def test_a_listed_file_may_be_missing_only_if_the_model_is_the_same(gone, needed, listed_in):
    adapter = ["adapter_config.json"] if "adapter" in gone else []
    make("m", dict.fromkeys(["config.json", *adapter, *gone.split()], "{}"))
    write_sums(Path(listed_in))
    for name in gone.split():
        os.remove(f"m/{name}")
    report = json.loads(run("verify m --json", status=int(bool(needed))).stdout)
    assert {f"m/{name}" for name in gone.split() if "/" not in name} == set(report["missing_files"])
    assert [each["file"] for each in report["damaged_files"]] == [f"m/{needed}"] * bool(needed)
    if needed:
        with pytest.raises(formats.CheckpointNotFoundError, match=f"{needed}: it is missing"):
            export("m", "out")
    export("m", "out", "--no-verify" if needed else "")


def save_bert(path):
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.BertModel(transformers.BertConfig(vocab_size=8, **sizes)).save_pretrained(path)
    words = Tokenizer(models.WordLevel({"[PAD]": 0, "[UNK]": 1, "a": 2, "b": 3}, "[UNK]"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]")
    tokenizer.chat_template = {"default": "plain", "rag": "with documents"}
    tokenizer.save_pretrained(path)
    return tokenizer


def diffusers_model():
    import diffusers

    old, new = (diffusers.AutoencoderKL(block_out_channels=(32,)) for _ in range(2))
    old.save_pretrained("vae")
    new.save_pretrained("trained")
    for destination, options in (("vae", "--max-shard-bytes 100kB"), ("vae", ""), ("fresh", "")):
        export("trained", destination, f"--overwrite {options}")
        yield diffusers.AutoencoderKL.from_pretrained(destination).state_dict(), new.state_dict()


def peft_adapter():
    import peft
    import transformers

    save_bert("bert")
    config = peft.LoraConfig(target_modules=["query"], init_lora_weights=False)
    model = peft.get_peft_model(transformers.AutoModel.from_pretrained("bert"), config)
    model.save_pretrained("adapter")
    export("adapter", "out")
    loaded = peft.PeftModel.from_pretrained(transformers.AutoModel.from_pretrained("bert"), "out")
    yield loaded.state_dict(), model.state_dict()


def sentence_embeddings():
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    save_bert("bert")
    stages = [modules.Transformer("bert"), modules.Pooling(8, pooling_mode="cls"), modules.Dense(8, 4)]
    model = SentenceTransformer(modules=stages, prompts={"query": "b "}, default_prompt_name="query")
    model.save("source", create_model_card=False)
    export("source", "out")
    yield {"x": SentenceTransformer("out").encode("a b")}, {"x": model.encode("a b")}
    export("source", "wide", "--dtype float64")
    wide = SentenceTransformer("wide").encode("a b")
    yield {"close": np.allclose(wide, model.encode("a b"), atol=1e-5)}, {"close": True}


def templates_and_dtype():
    import transformers

    tokenizer = save_bert("bert")
    export("bert", "out", "--dtype bfloat16")
    yield transformers.AutoTokenizer.from_pretrained("out").chat_template, tokenizer.chat_template
    yield {"dtype": str(transformers.AutoModel.from_pretrained("out").dtype)}, {"dtype": "torch.bfloat16"}


def processor():
    import transformers

    tokenizer = save_bert("bert")
    images = transformers.ViTImageProcessorPil(size={"height": 5, "width": 5})
    transformers.LlavaProcessor(images, tokenizer, patch_size=3, chat_template="look").save_pretrained("bert")
    export("bert", "out")
    loaded = transformers.LlavaProcessor.from_pretrained("out")
    found = {"size": loaded.image_processor.size["height"], "patch": loaded.patch_size}
    yield found, {"size": 5, "patch": 3}


def count_agreements(case, root):
    os.chdir(root)
    pairs = list(case())
    for found, expected in pairs:
        assert found.keys() == expected.keys()
        assert all(np.array_equal(found[name], value) for name, value in expected.items())
    return len(pairs)


@pytest.mark.parametrize(
    "case", [diffusers_model, peft_adapter, sentence_embeddings, templates_and_dtype, processor]
)
def test_its_own_library_loads_it(oracle, case, tmp_path):
    assert oracle(count_agreements, case, tmp_path)
