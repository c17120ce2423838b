"""Checkpoints that others quantized: their values, and what is refused."""

import json

import gguf
import numpy as np
import pytest
import torch
from checkpoint.model_writers import EMBEDDING, normal, random_blocks, write_folder, write_gguf
from checkpoint.quantized_writers import (
    METHODS,
    Method,
    compressed,
    gptq,
    quantize_folder,
    scheme_of,
)
from gguf import GGMLQuantizationType as Type
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.torch import load_file, save_file

Q, OUT = "model.layers.0.self_attn.q_proj", "model.layers.0.self_attn.o_proj"
# Neither is whole tiles of 128. The second is more than one task of a transpose, in each direction.
SHAPES = {EMBEDDING: (8, 256), f"{Q}.weight": (200, 192), f"{OUT}.weight": (1064, 576)}
FORMATS = {
    "fp8_tensor": "f8_e4m3",
    "fp8_channel": "f8_e4m3",
    "fp8_block": "f8_e4m3_g128",
    "fp8_scale_inv": "f8_e4m3_g128",
    "mxfp8": "f8_e4m3_g32",
    "nvfp4": "nvfp4",
    "mxfp4": "mxfp4",
    "modelopt": "f8_e4m3",
    "w4": "int4_g64",
    "w4_zeros": "int4_g32z",
    "w4_g16": "f32",
    "w4_actorder": "int4_g32",
    "w8": "int8",
    "w8a8_zeros": "int8_z",
    "mixed": "int4_g64",
    "awq": "int4_g32z",
    "gptq": "int4_g128z",
    "gptq_v2_8bit": "int8_g64z",
    "gptq_channel": "int4_z",
    "gptq_desc_act": "int4_g32z",
}


@pytest.fixture
def quantize(tmp_path):
    def quantize(method, shapes=SHAPES, **config):
        source = write_folder(tmp_path / "source", **config)
        tensors = {
            name: torch.from_numpy(normal(*shape, seed=seed)).bfloat16()
            for seed, (name, shape) in enumerate(shapes.items())
        }
        save_file(tensors, source / "model.safetensors")
        return tmp_path / "m", quantize_folder(source, tmp_path / "m", method)

    return quantize


def check_values(loaded, decoded):
    assert len(loaded["values"]) == len(decoded)
    for name, wanted in decoded.items():
        own = name.removeprefix("model.")
        # Dividing by NVFP4's global scale, and multiplying by its inverse, round differently.
        is_exact = loaded["formats"][own] != "nvfp4"
        assert_allclose(loaded["values"][own], wanted, rtol=0 if is_exact else 3e-7)


@pytest.mark.parametrize("name", METHODS)
def test_values_are_the_outside_decoders(name, quantize, driver):
    folder, decoded = quantize(METHODS[name])
    loaded = driver.load(folder)
    assert "warning" not in driver.log.lower()
    assert loaded["formats"]["layers.0.self_attn.q_proj.weight"] == FORMATS[name]
    check_values(loaded, decoded)


@pytest.mark.parametrize("name", ["fp8_block", "w8", "gptq", "gptq_desc_act"])
def test_a_width_that_no_kernel_takes_is_widened(name, quantize, driver):
    folder, decoded = quantize(METHODS[name], {f"{Q}.weight": (24, 168)})
    loaded = driver.load(folder)
    assert set(loaded["formats"].values()) == {"f32"} and "held as f32" in driver.log
    check_values(loaded, decoded)


@pytest.mark.parametrize("bits", [4, 8])
def test_gptq_v1_with_zero_points_of_0(bits, quantize, driver):
    usual = gptq(bits, 32)

    def encode(name, weight):
        weight = weight.clone()
        weight[::3] = weight[::3].abs()
        return usual.encode(name, weight)

    folder, decoded = quantize(Method(usual.config, encode), {f"{Q}.weight": (200, 192)})
    check_values(driver.load(folder), decoded)


def test_awqs_scaled_activation_is_refused(quantize, driver):
    folder, _ = quantize(METHODS["awq"], {f"{Q}.weight": (200, 192)})
    tensors = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}
    tensors["model.layers.0.mlp.gelu_impl.scales"] = torch.ones(96)
    save_file(tensors, folder / "model.safetensors")
    assert "gelu_impl.scales belongs to" in driver.load_error(folder)


def test_stacked_experts_have_tiles_of_their_own(quantize, driver):
    experts = "model.layers.0.mlp.experts"
    shapes = {f"{experts}.{e}.down_proj.weight": (200, 192) for e in range(3)}
    config = {"model_type": "qwen3_moe", "num_experts": 3, "num_experts_per_tok": 1}
    folder, decoded = quantize(METHODS["fp8_scale_inv"], shapes, **config)
    wanted = {f"{experts}.down_proj.weight": torch.cat([decoded[name] for name in shapes])}
    check_values(driver.load(folder), wanted)

    apart = load_file(folder / "model.safetensors")
    stacked = {
        f"{experts}.down_proj{end}": torch.stack([apart[name + end] for name in shapes])
        for end in ("", "_scale_inv")
    }
    save_file(stacked, folder / "model.safetensors")
    check_values(driver.load(folder), wanted)


@pytest.mark.parametrize("name", ["fp8_scale_inv", "fp8_channel"])
def test_transposed_experts_need_square_blocks(name, quantize, driver):
    experts = "model.layers.0.mlp.experts"
    shapes = {"gate_up_proj": (256, 320), "down_proj": (160, 256)}
    apart = {f"{experts}.{e}.{part}.weight": shapes[part] for e in range(2) for part in shapes}
    config = {"model_type": "qwen3_vl_moe_text", "num_experts": 2, "moe_intermediate_size": 160}
    folder, decoded = quantize(METHODS[name], apart, **config)

    def stacked(tensors, part, end=""):
        return torch.stack([tensors[f"{experts}.{e}.{part}.weight{end}"] for e in range(2)])

    stored = load_file(folder / "model.safetensors")
    ends = ["", "_scale_inv" if name == "fp8_scale_inv" else "_scale"]
    tensors = {
        f"{experts}.{part}{end}": stacked(stored, part, end) for part in shapes for end in ends
    }
    save_file(tensors, folder / "model.safetensors")
    if name == "fp8_channel":
        assert "is stored transposed" in driver.load_error(folder)
        return
    gate, up = stacked(decoded, "gate_up_proj").mT.chunk(2, 1)
    wanted = {"gate": gate, "up": up, "down": stacked(decoded, "down_proj").mT}
    loaded = driver.load(folder)
    assert set(loaded["formats"].values()) == {"f8_e4m3_g128"}
    check_values(loaded, {f"{experts}.{k}_proj.weight": v.flatten(0, 1) for k, v in wanted.items()})


def test_experts_with_orders_of_their_own_are_refused(quantize, driver):
    shapes = {f"model.layers.0.mlp.experts.{e}.up_proj.weight": (32, 64) for e in range(2)}
    method = gptq(4, 32, seed_of=lambda name: sum(name.encode()))
    folder, _ = quantize(method, shapes, model_type="qwen3_moe", num_experts=2)
    assert "experts.1.up_proj.qweight orders its inputs (desc_act" in driver.load_error(folder)


@pytest.mark.parametrize(
    ("name", "key", "change", "message"),
    [
        ("fp8_block", "weight_scale", None, "q_proj.weight_scale, which is missing"),
        ("fp8_block", "weight_scale", lambda s: s[:1], "[1, 2], but the quantization config"),
        ("fp8_channel", "weight_scale", lambda s: s.T, "shape [1, 200]"),
        ("fp8_channel", "weight_scale", lambda s: s[0], "implies [200, 1]"),
        ("fp8_tensor", "weight_scale", lambda s: s / 0, "not finite"),
        ("fp8_tensor", "weight", lambda w: w.to(torch.float8_e5m2), "stored as F8_E5M2"),
        ("fp8_tensor", "weight", lambda w: w.float(), "has a scale, but is stored as F32"),
        ("nvfp4", "weight_global_scale", None, "weight_global_scale, which is missing"),
        ("nvfp4", "weight_global_scale", lambda s: 0 * s, "weight_global_scale is 0"),
        ("nvfp4", "weight_scale", lambda s: s.half(), "should be F8_E4M3"),
        ("w4_zeros", "weight_zero_point", None, "weight_zero_point, which is missing"),
        ("w4_zeros", "weight_zero_point", lambda z: z[1:], "implies [25, 6]"),
        ("w4", "weight_shape", lambda s: s * 2, "weight_shape is [400, 384]"),
        ("w4", "pre_quant_scale", lambda _: torch.ones(192), "pre_quant_scale belongs to"),
        ("awq", "qzeros", None, "q_proj.qzeros, which is missing"),
        ("awq", "scales", lambda s: s[:3], "implies [6, 200]"),
        ("awq", "scales", lambda s: s[:, None, :, None], "shape [6, 1, 200, 1], but"),
        ("gptq_desc_act", "g_idx", None, "q_proj.g_idx, which is missing"),
        ("gptq_desc_act", "g_idx", lambda g: g + 1, "g_idx does not divide the inputs"),
        ("gptq_desc_act", "g_idx", lambda g: g // 2, "g_idx does not divide the inputs"),
    ],
)
def test_an_unsound_tensor_is_named(name, key, change, message, quantize, driver):
    folder, _ = quantize(METHODS[name], {f"{Q}.weight": (200, 192)})
    tensors = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}
    old = tensors.pop(f"{Q}.{key}", None)
    if change:
        tensors[f"{Q}.{key}"] = change(old).contiguous()
    save_file(tensors, folder / "model.safetensors")
    assert message in driver.load_error(folder)


ROTATION = {"config_groups": {"u": {"type": "hadamard", "apply": [{"location": "input"}]}}}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "FP8 e5m2"),
        ({"quant_method": "modelopt", "quant_algo": "INT4_AWQ"}, "ModelOpt's INT4_AWQ"),
        (METHODS["awq"].config | {"version": "gemv"}, "AWQ's gemv layout"),
        (gptq(3, 128).config, "3-bit GPTQ"),
        (gptq(4, 128, "marlin").config, "GPTQ's marlin layout"),
        (gptq(4, 128).config | {"dynamic": {"+:.*mlp.*": {"bits": 2}}}, "2-bit GPTQ"),
        (compressed(scheme_of("W3A16")).config, "3-bit int weights by group"),
        (METHODS["w4"].config | {"transform_config": ROTATION}, "a hadamard transform"),
        (METHODS["w4"].config | {"sparsity_config": {"format": "sparse-24"}}, "sparse-24"),
    ],
)
def test_an_unknown_scheme_is_named(config, message, driver, tmp_path):
    folder = write_folder(tmp_path / "m", quantization_config=config)
    assert f"quantized with {message}" in driver.load_error(folder)


def test_an_old_gptq_folder_has_its_config_apart(quantize, driver):
    folder, decoded = quantize(METHODS["gptq"])
    config = json.loads((folder / "config.json").read_text())
    del config["quantization_config"]
    (folder / "config.json").write_text(json.dumps(config))
    assert "does not say how it is quantized" in driver.load_error(folder)
    (folder / "quantize_config.json").write_text('{"bits": 4, "group_size": 128}')
    check_values(driver.load(folder), decoded)


def retype(path, old, new):
    """Gives the tensor x.weight a type that the gguf package does not know yet."""
    entry = gguf.GGUFReader(path).tensors[1].field
    at = entry.offset + sum(part.nbytes for part in entry.parts[:4])
    contents = bytearray(path.read_bytes())
    assert contents[at] == old
    contents[at] = new
    path.write_bytes(contents)
    return path


@pytest.mark.parametrize("scales", [None, [0.5, 3, 7, 0.1]])
def test_a_ggufs_scales_multiply_its_experts(scales, driver, tmp_path):
    codes = random_blocks(Type.I8).view(np.int8).reshape(4, 16, -1)
    blocks = random_blocks(Type.NVFP4).reshape(4, 16, -1) % 255
    extra = {"x.input_scale": normal(4)} | ({"x.scale": np.float32(scales)} if scales else {})
    for tensor, wanted in [
        ((blocks, Type.NVFP4), gguf.dequantize(blocks, Type.NVFP4)),
        (codes, torch.from_numpy(codes).view(torch.float8_e4m3fn).float().numpy()),
    ]:
        path = write_gguf(tmp_path / "m.gguf", {"x.weight": tensor} | extra)
        if tensor is codes:
            retype(path, Type.I8, 43)
        values = driver.load(path)["values"]
        assert list(values) == ["embed_tokens.weight", "x.weight"]
        wanted = wanted * np.float32(scales or [1])[:, None, None]
        assert_array_equal(values["x.weight"], wanted.reshape(64, -1))


@pytest.mark.parametrize(
    ("kind", "count", "message"),
    [(Type.NVFP4, 2, "must be one float"), (Type.Q4_0, 1, "scales a matrix that is neither")],
)
def test_a_gguf_scale_that_cannot_apply(kind, count, message, driver, tmp_path):
    tensors = {"x.weight": (random_blocks(kind), kind), "x.scale": normal(count)}
    assert f"x.scale {message}" in driver.load_error(write_gguf(tmp_path / "m.gguf", tensors))


@pytest.mark.parametrize("bits", [1, 2])
def test_q1_0_and_q2_0(bits, driver, tmp_path):
    """The gguf package decodes neither. Their blocks are an f16 scale and 16 bytes of codes."""
    blocks = random_blocks(Type.Q1_0).reshape(-1, 18)
    blocks[:, 1] &= 0x3F
    planes = np.unpackbits(blocks[:, 2:], 1, bitorder="little").astype(np.float32)
    levels = 2 * planes - 1 if bits == 1 else planes[:, 0::2] + 2 * planes[:, 1::2] - 1
    wanted = blocks[:, :2].copy().view(np.float16) * levels
    kind = Type.Q1_0 if bits == 1 else Type.IQ4_NL
    path = write_gguf(tmp_path / "m.gguf", {"x.weight": (blocks.reshape(64, -1), kind)})
    if bits == 2:  # the same shape in blocks of twice as many weights has half of them
        retype(path, kind, 42)
        wanted = wanted[: len(wanted) // 2]
    assert_array_equal(driver.load(path)["values"]["x.weight"].ravel(), wanted.ravel())
