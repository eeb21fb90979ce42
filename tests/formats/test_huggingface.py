"""Writing a Hugging Face directory."""

import itertools
import json
import os

import numpy as np
import pytest
import safetensors.numpy

import formats
from formats.writing import describe, write_stream
from tests.formats.samples import assert_same, read_all

INDEX = "model.safetensors.index.json"


def tensors(version=1):
    return {f"h.{layer}.w": np.full(25, version, np.float32) for layer in range(4)}


def write(path, version=1, **options):
    formats.write(path, tensors(version), format="huggingface", **options)


def weight_files(path):
    """As Transformers chooses them."""
    if (path / "model.safetensors").exists():
        return {"model.safetensors"}
    return {INDEX, *json.loads((path / INDEX).read_text())["weight_map"].values()}


def test_shards_respect_their_size_and_one_shard_is_a_single_file(tmp_path):
    write(tmp_path / "one", max_shard_bytes=400)
    assert os.listdir(tmp_path / "one") == ["model.safetensors"]
    write(f"{tmp_path}/two/", max_shard_bytes=399)
    first, second = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"
    assert json.loads((tmp_path / "two" / INDEX).read_text()) == {
        "metadata": {"total_size": 400},
        "weight_map": {"h.0.w": first, "h.1.w": first, "h.2.w": first, "h.3.w": second},
    }
    assert list(safetensors.numpy.load_file(tmp_path / "two" / second)) == ["h.3.w"]
    assert_same(read_all(tmp_path / "two"), tensors())


@pytest.mark.parametrize(("old", "new"), list(itertools.product([None, 100, 200], repeat=2)))
def test_an_overwrite_leaves_no_stale_weights_and_every_other_file(old, new, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    write(tmp_path, max_shard_bytes=old)
    (tmp_path / "pytorch_model.bin").touch()
    with pytest.raises(formats.CheckpointExistsError, match="overwrite"):
        write(tmp_path, 2, max_shard_bytes=new)
    write(tmp_path, 2, max_shard_bytes=new, overwrite=True)
    assert set(os.listdir(tmp_path)) == {"config.json", *weight_files(tmp_path)}
    assert_same(read_all(tmp_path), tensors(2))


@pytest.mark.parametrize(("old", "new"), list(itertools.product([None, 200], repeat=2)))
def test_the_directory_is_one_whole_version_after_every_step_of_an_overwrite(old, new, tmp_path, monkeypatch):
    write(tmp_path, max_shard_bytes=old)
    seen = []

    def watched(call):
        def step(*arguments, **options):
            call(*arguments, **options)
            [version] = {int(array[0]) for array in read_all(tmp_path).values()}
            seen.append(version)

        return step

    for name in ("replace", "unlink"):
        monkeypatch.setattr(os, name, watched(getattr(os, name)))
    write(tmp_path, 2, max_shard_bytes=new, overwrite=True)
    assert seen == sorted(seen) and seen[-1] == 2


def test_a_failed_save_leaves_nothing(tmp_path):
    infos = [describe(name, array) for name, array in tensors().items()]
    too_few = iter(list(tensors().values())[:3])
    with pytest.raises(formats.MismatchError):
        write_stream(tmp_path / "out", infos, too_few, format="huggingface", max_shard_bytes=100)
    assert not os.listdir(tmp_path)


def test_a_file_is_never_replaced_by_the_directory(tmp_path):
    (tmp_path / "out").write_text("mine")
    with pytest.raises(formats.CheckpointExistsError, match="it is a file"):
        write(tmp_path / "out", overwrite=True)


def test_to_a_bucket(any_bucket):
    write(any_bucket / "model", max_shard_bytes=200)
    assert_same(read_all(any_bucket / "model"), tensors())
    with pytest.raises(formats.CheckpointExistsError, match="under a new name"):
        write(any_bucket / "model", overwrite=True)


def convert_and_load(root):
    """Whether each loader gives the original's logits, after the command converts a `torch.save` file."""
    import accelerate
    import torch
    import transformers
    from tokenizers import Tokenizer, models
    from typer.testing import CliRunner

    from savedmodel.cli import app

    config = transformers.GPT2Config(n_layer=2, n_head=2, n_embd=8, vocab_size=16, n_positions=8)
    model, ids = transformers.GPT2LMHeadModel(config).eval(), torch.tensor([[1, 2, 3]])
    words = Tokenizer(models.WordLevel({"?": 0, "word": 7}, unk_token="?"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(root)
    config.save_pretrained(root)
    torch.save({"state_dict": model.state_dict(), "epoch": 3}, root / "last.ckpt")
    out, agrees = root / "out", []
    for sharding in ([], ["--max-shard-bytes=2kB"], ["--max-shard-bytes=2kB"], []):
        options = ["--format=huggingface", "--subtree=state_dict", "--overwrite", *sharding]
        CliRunner().invoke(app, ["save", str(root / "last.ckpt"), str(out), *options], catch_exceptions=False)
        filled = transformers.GPT2LMHeadModel(config).eval()
        accelerate.load_checkpoint_in_model(filled, str(out))
        loaded = transformers.AutoModelForCausalLM.from_pretrained(out)
        agrees += [torch.equal(each(ids).logits, model(ids).logits) for each in (filled, loaded)]
    return agrees, transformers.AutoTokenizer.from_pretrained(out).convert_tokens_to_ids("word")


def test_transformers_and_accelerate_load_it(oracle, tmp_path):
    assert oracle(convert_and_load, tmp_path) == ([True] * 8, 7)
