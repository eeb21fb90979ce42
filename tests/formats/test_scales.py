import ml_dtypes
import numpy as np
import pytest

import formats
import restore
from formats.layout.scales import find_scales, scales_in

F8, VALUE = "float8_e4m3fn", "/.ATTRIBUTES/VARIABLE_VALUE"

SPELLINGS = {
    "vllm": (F8, "fc.weight", ["fc.weight_scale"]),
    "deepseek": (F8, "fc.weight", ["fc.weight_scale_inv"]),
    "deepseek's own": (F8, "fc.weight", ["fc.scale"]),
    "comfy": (F8, "fc.weight", ["fc.scale_weight"]),
    "no layer": (F8, "weight", ["scale"]),
    "fused experts": (F8, "experts.down_proj", ["experts.down_proj_scale_inv"]),
    "nvfp4": ("uint8", "fc.weight", ["fc.weight_scale", "fc.weight_scale_2"]),
    "compressed-tensors": ("int32", "fc.weight_packed", ["fc.weight_global_scale", "fc.weight_zero_point"]),
    "eetq": ("int8", "fc.weight", ["fc.weight_scales"]),
    "gptq": ("int32", "fc.qweight", ["fc.scales", "fc.qzeros", "fc.g_idx"]),
    "exl2": ("int32", "fc.q_weight", ["fc.q_scale", "fc.q_scale_max"]),
    "hqq": ("uint8", "fc.W_q", ["fc.scale", "fc.zero"]),
    "mlx": ("uint32", "fc.weight", ["fc.scales", "fc.biases"]),
    "gpt-fast": ("int32", "fc.weight", ["fc.scales_and_zeros"]),
    "bitsandbytes 8": ("int8", "fc.weight", ["fc.SCB"]),
    "a layer named q": ("int8", "attn.q.weight", ["attn.q.SCB"]),
    "bitsandbytes 4": ("uint8", "fc.weight", ["fc.weight.absmax", "fc.weight.quant_state.bitsandbytes__nf4"]),
    "onnx": ("uint8", "W_quantized", ["W_scale", "W_zero_point"]),
    "onnx 4 bits": ("uint8", "onnx::MatMul_7_Q4", ["onnx::MatMul_7_scales"]),
    "torchao": ("int8", "fc._weight_qdata", ["fc._weight_scale", "fc._weight_zero_point"]),
    "quanto": ("uint8", "fc.weight._data._data", ["fc.weight._scale", "fc.weight._shift"]),
    "quark": ("int8", "fc.weight", ["fc.weight_quantizer.scale"]),
    "mxfp4": ("uint8", "mlp.down_proj_blocks", ["mlp.down_proj_scales"]),
    "mxfp4's own": ("uint8", "mlp.mlp1_weight.blocks", ["mlp.mlp1_weight.scales"]),
    "flax": ("int8", "Dense_0/kernel/qvalue", ["Dense_0/kernel/scale"]),
    "tensorflow": ("int8", f"dense/kernel{VALUE}", [f"dense/kernel_scale{VALUE}"]),
    "tensorflow 1": ("int8", "dense/kernel:0", ["dense/kernel_scale:0"]),
    "tensorrt-llm": (F8, "fc.weight", ["fc.weights_scaling_factor"]),
    "tensorrt-llm 8": ("int8", "fc.weight", ["fc.per_channel_scale"]),
    "ascend": ("int8", "fc.weight", ["fc.deq_scale"]),
    "dequant": (F8, "fc.weight", ["fc.dequant_scale"]),
    "short": (F8, "fc.weight", ["fc.w_scale"]),
    "keras": ("int8", "layers/dense/vars/0", ["layers/dense/vars/2"]),
}


@pytest.mark.parametrize("dtype, codes, scales", SPELLINGS.values(), ids=SPELLINGS)
def test_codes_are_paired_with_their_scales_and_nothing_else(dtype, codes, scales):
    others = ["fc.bias", "fc.input_scale", "norm.scale", "fc_scale", "logit_scale", "layers/dense/vars/1"]
    tensors = [(codes, dtype, (8, 8)), *((name, "float32", (8,)) for name in others + scales)]
    assert find_scales(tensors) == {codes: tuple(scales)}


@pytest.mark.parametrize(
    "tensors",
    [
        [("fc.weight", "float32", (8, 8)), ("fc.scale", "float32", (8,)), ("fc.weight_scale", "float32", ())],
        [("norm.count", "int32", (8,)), ("norm.scale", "float32", (8,))],
        [("fc.weight", F8, (8, 8)), ("fc.scale", F8, (8,))],
        [("norm.weight", F8, (8,)), ("norm.scale", "float32", (8,))],
        [("loss", "int32", ()), ("loss_scale", "float32", ())],
        [("fc.weight", F8, (8, 8)), ("fc.shift", "float32", (8,))],
    ],
)
def test_a_layers_own_scale_is_not_paired(tensors):
    assert find_scales(tensors) == {}


def test_codes_that_are_packed_into_floats_are_paired():
    tensors = [("fc.weight", "bfloat16", (16, 1)), ("fc.weight.absmax", "float32", (1,))]
    assert find_scales(tensors) == {"fc.weight": ("fc.weight.absmax",)}


def test_a_checkpoints_scales_are_found_from_its_index(tmp_path):
    formats.write(path := tmp_path / "a.npz", {"w": np.ones(4, np.int8), "w_scale": np.float32(2)})
    with formats.open(path) as checkpoint:
        assert scales_in(checkpoint.index) == {"w": ("w_scale",)}


@pytest.mark.parametrize("dtype", ["bfloat16", {"fc.weight": "float32"}, {"q": "float32"}])
def test_a_restore_does_not_pass_codes_off_as_real_values(tmp_path, dtype):
    codes = {"fc.weight": np.full((2, 2), 448, ml_dtypes.float8_e4m3fn), "q": np.int8([100])}
    formats.write(path := tmp_path / "a.npz", codes | {"fc.scale_weight": 1e-4, "q_scale": 0.1, "bias": 1.0})
    for read in (restore.load, lambda *where, **options: next(restore.stream(*where, **options))):
        with pytest.raises(formats.UnsupportedError, match="does not apply their scales"):
            read(path, dtype=dtype)
    arrays = restore.load(path, dtype={"bias": "float16", "fc.weight": F8, "q": "int32"}).result()
    assert (arrays["bias"].dtype, arrays["fc.weight"][0, 0], arrays["q"][0]) == (np.float16, 448, 100)


def test_the_restore_op_does_not_pass_codes_off_as_real_values(tmp_path):
    formats.write(path := tmp_path / "a.npz", {"q": np.int8([100]), "q_scale": 0.1})

    def start(dtype):
        handle = restore.VarHandle("", "q", dtype, (1,))
        return restore.start_restore(
            path, tensor_names=["q"], var_handles=[handle], registry=restore.Registry()
        )

    with pytest.raises(formats.UnsupportedError, match="does not apply their scales"):
        start("float32")
    assert [each.tolist() for each in start("int8").result().values()] == [[100]]
