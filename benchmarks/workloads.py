"""The tensors that are measured, the same on every run."""

import numpy as np

Arrays = dict[str, np.ndarray]
LAST_TENSOR = "z.bias"


def _random(shapes: dict[str, tuple[int, ...]]) -> Arrays:
    random = np.random.default_rng(0)
    return {name: random.random(shape, np.float32) for name, shape in shapes.items()}


def large(blocks: int = 24) -> Arrays:
    """1 GiB in 146 tensors, shaped like a transformer's, with a small one at the end."""
    width = 960
    block = {
        "attention.in": (width, 3 * width),
        "attention.out": (width, width),
        "mlp.bias": (4 * width,),
        "mlp.down": (4 * width, width),
        "mlp.up": (width, 4 * width),
        "norm": (width,),
    }
    shapes = {f"block{number:02d}.{name}": shape for number in range(blocks) for name, shape in block.items()}
    return _random(shapes | {"positions": (128 * blocks, width), LAST_TENSOR: (width,)})


def table(rows: int = 1 << 21) -> Arrays:
    """One tensor of 1 GiB."""
    return _random({"table": (rows, 128)})


def many(count: int = 20_000) -> Arrays:
    """Tensors of 4 KiB."""
    return _random({f"layer{number:06d}.weight": (32, 32) for number in range(count)})


def ragged(count: int, most_elements: int) -> Arrays:
    """Tensors of one to three odd dimensions, in float32 and float16, with log-uniform sizes."""
    random, arrays = np.random.default_rng(0), {}
    for number in range(count):
        rank = number % 3 + 1
        side = most_elements ** (random.uniform(0.3, 1) / rank)
        shape = [int(side * random.uniform(0.8, 1.25)) | 1 for _ in range(rank)]
        dtype = np.float16 if number % 5 == 0 else np.float32
        arrays[f"tensor{number}"] = random.random(shape, np.float32).astype(dtype)
    return arrays


def gpt2() -> Arrays:
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    return load_file(hf_hub_download("openai-community/gpt2", "model.safetensors"))
