"""What the commands refuse or warn of, so that they never write nonsense unnoticed."""

import os
from pathlib import Path

import gguf
import h5py
import ml_dtypes
import numpy as np
import pytest

import formats
import restore
import savedmodel
from tests.formats.samples import read_all
from tests.formats.test_tflite import blockwise, model  # noqa: F401
from tests.savedmodel.cli.running import run

VALUES = np.random.default_rng(0).standard_normal((64, 64), np.float32)


@pytest.fixture(autouse=True)
def sources(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    formats.write("model.npz", {"dense.w": VALUES / 50, "norm.w": np.ones(64, np.float32), "step": 7})
    formats.write("counts.npz", {"ids": [1, 2]})
    formats.write("whole.npz", {"w": np.float16([3, -4])})
    formats.write("empty.npz", {})


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int64", "bool", "int4", "float4_e2m1fn"])
@pytest.mark.parametrize("command", ["save model.npz out", "restore model.npz --out out"])
def test_a_cast_that_erases_the_model_needs_force(command, dtype):
    with pytest.raises(formats.MismatchError, match="does not quantize: .* pass --force to"):
        run(f"{command} --dtype {dtype}")
    assert not os.path.exists("out.index")
    run(f"{command} --dtype {dtype} --force")
    assert read_all("out")["dense.w"].dtype.name == dtype


def test_a_cast_to_float16_that_erases_moments_needs_force():
    formats.write("m.npz", {"w": VALUES, "moment": VALUES**2 * 1e-10, "noise": VALUES[0] * 1e-10})
    with pytest.raises(formats.MismatchError, match="about 50% of the values are lost"):
        run("save m.npz m.npz --dtype float16 --overwrite")
    assert read_all("m.npz")["moment"].all()
    run("save m.npz out --dtype float16 --exclude moment")
    assert np.array_equal(read_all("out")["w"], VALUES.astype(np.float16))


def write_model(file, config, names):
    formats.write(f"hf/{file}", dict.fromkeys(names, VALUES[0]))
    Path("hf", config).write_text("{}")


@pytest.mark.parametrize(
    "options", ["--exclude head.w", "--prefix x.", "--rename mlp=ffn", "--subtree model"]
)
def test_a_model_directory_keeps_the_names_that_its_config_asks_for(options):
    write_model("model.safetensors", "config.json", ["model.mlp.w", "head.w"])
    with pytest.raises(formats.UnsupportedError, match="would leave them random"):
        run(f"save hf hf --format huggingface --overwrite {options}")
    assert set(read_all("hf")) == {"model.mlp.w", "head.w"}
    os.mkdir("own")
    Path("own/config.json").write_text('{"fits": true}')
    run(f"save hf own --format huggingface {options}")
    assert set(read_all("own")) != set(read_all("hf"))


@pytest.mark.parametrize(
    "name, remedy",
    [("net.a.w", "--subtree 'net'"), ("a._fsdp_wrapped_module.w", "--rename '_fsdp_wrapped_module.='")],
)
def test_a_wrappers_names_are_refused_with_the_option_that_removes_them(name, remedy):
    write_model("model.safetensors", "config.json", [name])
    with pytest.raises(formats.UnsupportedError, match=remedy):
        run("save hf out --format huggingface")
    run("save hf out --format huggingface " + remedy.replace("'", ""))
    assert list(read_all("out")) == ["a.w"]


@pytest.mark.parametrize(
    "file, config, options",
    [
        ("adapter_model.safetensors", "adapter_config.json", "--strip-prefix base_model."),
        ("last.safetensors", "config.json", ""),
    ],
)
def test_pefts_names_are_written_only_as_an_adapter(file, config, options):
    write_model(file, config, ["base_model.model.q.lora_A.weight"])
    with pytest.raises(formats.UnsupportedError, match="random"):
        run(f"save hf out --format huggingface {options}")


def test_a_legacy_keras_file_does_not_take_the_new_formats_suffix():
    with h5py.File("old.h5", "w") as file:
        file["dense/kernel:0"] = VALUES
        file.attrs["layer_names"] = [b"dense"]
    with pytest.raises(formats.UnsupportedError, match="load_weights would find nothing"):
        run("save old.h5 new.weights.h5")


def test_a_cast_that_erases_one_small_tensor_needs_force():
    formats.write(
        "m.npz", {"large": VALUES, "none": np.ones((2, 0)), "one": 1.0, "tiny": np.full(4, 1e-5, np.float32)}
    )
    with pytest.raises(formats.MismatchError, match="100% of the values of 'tiny'"):
        run("save m.npz out --dtype float8_e4m3fn")


@pytest.mark.parametrize(
    "command",
    ["save m.npz m.npz --overwrite", "restore m.npz", "restore m.npz --out o", "diff m.npz half.npz"],
)
def test_an_overflow_is_an_error_and_leaves_the_old_file(command):
    formats.write("m.npz", {"w": np.float32([1e5, 1])})
    formats.write("half.npz", {"w": np.float16([np.inf, 1])})
    before = sorted(os.listdir())
    with pytest.raises(restore.CastError, match="overflow float16"):
        run(f"{command} --dtype float16")
    assert read_all("m.npz")["w"].tolist() == [1e5, 1]
    assert sorted(os.listdir()) == before
    assert not run(f"{command} --dtype float16 --overflow ignore").stderr


@pytest.mark.parametrize("codes", [ml_dtypes.float8_e4m3fn, np.int8])
@pytest.mark.parametrize("scale", ["fc.weight_scale", "fc.scale_weight", "fc.SCB"])
def test_codes_keep_their_separate_scales_or_need_force(codes, scale):
    tensors = {"fc.weight": np.full((2, 2), 64, codes), scale: np.float32(0.25), "fc.bias": np.ones(2)}
    formats.write("q.npz", tensors)
    for options in (
        "--dtype bfloat16",
        "--only fc.weight",
        f"--exclude {scale}",
        "--subtree fc --only weight",
    ):
        with pytest.raises(formats.UnsupportedError, match="scales.* --force"):
            run(f"save q.npz out.npz --overwrite {options}")
        run(f"save q.npz out.npz --overwrite {options} --force")
        run(f"diff q.npz out.npz {options}")
    with pytest.raises(formats.UnsupportedError, match="does not apply their scales"):
        run("restore q.npz --dtype float32")
    run("save q.npz bias.npz --only fc.bias --dtype float16")
    run("save q.npz copy.safetensors --exclude fc.bias")
    assert read_all("copy.safetensors")[scale] == 0.25


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("save whole.npz out --dtype int8", "every fraction is lost"),
        ("save model.npz out.weights.h5", "load_weights would find nothing"),
        ("save model.npz out --format huggingface --prefix state_dict.", "Pass --subtree 'state_dict'"),
    ],
)
def test_what_is_no_longer_the_model_needs_force(line, problem):
    with pytest.raises(formats.CheckpointError, match=problem):
        run(line)
    run(f"{line} --force")


@pytest.mark.parametrize(
    ("line", "warning"),
    [
        ("save model.npz out --dtype float", "float is NumPy's name for float64"),
        ("save counts.npz out --dtype float16", "--dtype changes nothing"),
        (
            "save whole.npz out --dtype bfloat16 --truncate",
            "--truncate changes nothing in a cast from float16",
        ),
        ("save model.npz out.pt --format npz", "suggests the format pytorch"),
        ("save empty.npz out", "the result is empty"),
        ("save model.npz out --rename dense/=d", "--rename dense/=d changes no name"),
        ("save model.npz out --rename dense=d --rename dense=e", "--rename dense=e changes no name"),
        ("save model.npz out --strip-prefix module.", "--strip-prefix module. changes no name"),
        ("restore model.npz --rename-regex '^w=v'", "--rename-regex '^w=v' changes no name"),
        ("diff model.npz model.npz --exclude stpe", "'stpe' matches no tensor (nearest: 'step')"),
        ("save model.npz out --format huggingface --metadata format=np", "accelerate loads only"),
    ],
)
def test_what_is_most_likely_a_mistake_is_warned_of(line, warning):
    assert warning in run(line).stderr


@pytest.mark.parametrize(
    "line",
    [
        "save model.npz out.safetensors --dtype bfloat16 --truncate --exclude step --rename dense=d",
        "save model.npz out --dtype float8_e4m3fn",
        "save model.npz out.pt --format bundle",
    ],
)
def test_a_sound_command_has_no_warning(line):
    assert not run(line).stderr


@pytest.mark.parametrize(
    "options",
    [
        "out --dtype f8",
        "out --metadata a=b",
        "out.npz --metadata a=b",
        "out.h5 --metadata a",
        "out.h5 --metadata a=1 --metadata a=2",
        "out.safetensors --metadata savedmodel.checksums=1",
        "out --format huggingface --step 1",
        "out --rename-regex '(=x'",
        "out --rename-regex w",
        r"out --rename-regex 'w=\2'",
        "out --rename-regex '(w)=$1'",
    ],
)
def test_an_option_that_cannot_work_is_wrong_usage(options):
    run(f"save model.npz {options}", status=2)


def test_object_based_keys_in_a_model_directory_are_refused():
    savedmodel.CheckpointManager("run").save({"model": {"w": np.ones(2)}}, step=1).result()
    with pytest.raises(formats.UnsupportedError, match="For plain names, pass --subtree,"):
        run("save run out --format huggingface")
    run("save run out --format huggingface --subtree model")
    assert list(read_all("out")) == ["w"]


def test_one_shard_does_not_become_a_model_directory():
    formats.write("model-00001-of-00002.safetensors", {"a": 1})
    formats.write("model-00002-of-00002.safetensors", {"b": 2})
    with pytest.raises(formats.UnsupportedError, match="is one shard"):
        run("save model-00001-of-00002.safetensors out --format huggingface")
    run("save model-00001-of-00002.safetensors model-00002-of-00002.safetensors out --format huggingface")
    assert set(read_all("out")) == {"a", "b"}


def test_blockwise_tflite_is_dequantized_or_refused(model, tmp_path):  # noqa: F811
    blockwise(model, [[1, 0.5], [2, 4]])
    model.save(tmp_path / "m.tflite")
    run("save m.tflite real.npz --dtype float32")
    assert read_all("real.npz")["w"].tolist() == [[1, 2, 1.5, 2], [-2, -4, 28, -32]]
    for options in ("", "--dtype int8"):
        with pytest.raises(formats.UnsupportedError, match="would lose their scales"):
            run(f"save m.tflite raw.npz --overwrite {options}")
        run(f"save m.tflite raw.npz --overwrite {options} --force")


def test_gguf_blocks_are_saved_only_as_real_values():
    kind = gguf.GGMLQuantizationType.Q8_0
    blocks, writer = gguf.quantize(VALUES, kind), gguf.GGUFWriter("m.gguf", "llama")
    writer.add_tensor("w", blocks, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    for options in ("", "--dtype uint8", "--dtype int8 --force"):
        with pytest.raises(formats.UnsupportedError, match="(?s)--dtype 'float32'.*'w': Q8_0"):
            run(f"save m.gguf out.safetensors {options}")
    run("save m.gguf out.safetensors --dtype float32")
    assert np.array_equal(read_all("out.safetensors")["w"], gguf.dequantize(blocks, kind))
    run("diff m.gguf out.safetensors --dtype float32")
    run("diff m.gguf m.gguf")
    assert "shape" not in run("diff m.gguf out.safetensors", status=1).stdout
    text = run("inspect m.gguf --dtype float16").stdout
    assert "4,096 parameters in 1 tensor: 4.2 KiB stored, 8.0 KiB in memory" in text
    assert "Q8_0 (quantized)  [64, 64]" in text


def save_quantized(path):
    import torch

    torch.save({"q": torch.quantize_per_tensor(torch.tensor([1.0, -2.0]), 0.5, 0, torch.qint8)}, path)


def test_pytorchs_quantized_integers_lose_their_scales_only_by_force(oracle, tmp_path):
    oracle(save_quantized, tmp_path / "q.pt")
    with pytest.raises(formats.UnsupportedError, match="would lose their scales"):
        run("save q.pt out.npz")
    for option, expected in (("--force", [2, -4]), ("--dtype float16", [1, -2])):
        run(f"save q.pt out.npz --overwrite {option}")
        assert read_all("out.npz")["q"].tolist() == expected
        run(f"diff q.pt out.npz {option.removeprefix('--force')}")
