"""What `scripts/test-vllm` runs: a small Llama in vLLM, through its own loader and through ours."""

import gc
import hashlib
import os
import tempfile
from pathlib import Path

import torch
import transformers
import vllm
from vllm.distributed import cleanup_dist_env_and_memory

import formats

SIZES = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
SETTINGS = {"skip_tokenizer_init": True, "enforce_eager": True, "max_model_len": 64, "dtype": "float32"}


def generate(load_format, **extra):
    """Eight tokens, each with its log-probability."""
    try:
        engine = vllm.LLM("model", load_format=load_format, model_loader_extra_config=extra, **SETTINGS)
        sampling = vllm.SamplingParams(temperature=0, max_tokens=8, logprobs=0, ignore_eos=True)
        [answer] = engine.generate({"prompt_token_ids": [3, 4, 5]}, sampling)
        return [(token, each.logprob) for step in answer.outputs[0].logprobs for token, each in step.items()]
    finally:
        gc.collect()
        cleanup_dist_env_and_memory()


def main():
    for seed, path in enumerate(("model", "other")):
        torch.manual_seed(seed)
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=128, **SIZES))
        model.save_pretrained(path, max_shard_size="300KB")
    shards = sorted(Path("model").glob("*.safetensors"))
    sums = [f"{hashlib.sha256(path.read_bytes()).hexdigest()}  {path.name}\n" for path in shards]
    Path("model/SHA256SUMS").write_text("".join(sums))
    expected = generate("auto")
    assert len(expected) == 8 and generate("savedmodel") == expected
    assert generate("savedmodel", source="other", read_ahead=0) != expected
    data = bytearray(shards[-1].read_bytes())
    data[-9] ^= 1
    shards[-1].write_bytes(data)
    try:
        generate("savedmodel")
    except formats.CorruptCheckpointError:
        print("passed: the same tokens and log-probabilities, another source, and a flipped bit refused")
    else:
        raise AssertionError("a flipped bit was loaded")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        os.environ["XDG_CACHE_HOME"] = directory
        main()
