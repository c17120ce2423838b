"""Safetensors and GGUF files, sound and unsound."""

import json
import struct

import gguf
import numpy as np
import pytest
from checkpoint.model_writers import (
    EMBEDDING,
    normal,
    random_blocks,
    write_folder,
    write_gguf,
    write_shards,
)
from gguf import GGMLQuantizationType as Type
from numpy.testing import assert_array_equal

FORMATS = """F32 F16 BF16 Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4
    TQ1_0 TQ2_0 IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S"""


@pytest.mark.parametrize("name", FORMATS.split())
def test_any_bytes_decode_as_the_gguf_package_says(name, driver, tmp_path):
    blocks = random_blocks(Type[name])
    model = driver.load(write_gguf(tmp_path / "m.gguf", {"x": (blocks, Type[name])}))
    with np.errstate(all="ignore"):
        expected = gguf.dequantize(blocks, Type[name])
    assert model["formats"]["x"] == name.lower()
    assert_array_equal(model["values"]["x"], expected)


def test_split_gguf(driver, tmp_path):
    tensors = {f"x{i}": normal(2, 32, seed=i) for i in range(4)}
    write_gguf(tmp_path / "m.gguf", tensors, split_max_tensors=2, small_first_shard=True)
    parts = sorted(tmp_path.glob("m-*.gguf"))
    values = driver.load(parts[0])["values"]
    for name, tensor in tensors.items():
        assert_array_equal(values[name], tensor)

    assert f"give the first, {parts[0].name}" in driver.load_error(parts[1])
    parts[2].write_bytes(parts[1].read_bytes())
    assert "is not part 3 of 4" in driver.load_error(parts[0])
    parts[2].unlink()
    assert parts[2].name in driver.load_error(parts[0])


def test_gguf_with_another_alignment(driver, tmp_path):
    path = write_gguf(
        tmp_path / "m.gguf", add_keys=lambda writer: writer.add_custom_alignment(4096)
    )
    assert_array_equal(driver.load(path)["values"]["embed_tokens.weight"], normal(8, 256))


def test_gguf_with_a_header_of_several_megabytes(driver, tmp_path):
    path = write_gguf(tmp_path / "m.gguf", add_keys=lambda w: w.add_description("x" * 5_000_000))
    assert_array_equal(driver.load(path)["values"]["embed_tokens.weight"], normal(8, 256))


@pytest.mark.parametrize(
    ("rope_base", "stated", "window"),
    [(1e4, None, 4096), (1e6, None, None), (1e4, 0, None), (1e4, 99, 99)],
)
def test_the_first_mistral_gets_its_window_back(rope_base, stated, window, driver, tmp_path):
    def add_keys(writer):
        del writer.kv_data[0]["llama.block_count"]
        writer.add_block_count(32)
        writer.add_feed_forward_length(14336)
        writer.add_head_count_kv(8)
        writer.add_context_length(32768)
        writer.add_rope_freq_base(rope_base)
        if stated is not None:
            writer.add_sliding_window(stated)

    config = driver.load(write_gguf(tmp_path / "m.gguf", add_keys=add_keys))["config"]
    assert config["sliding_window"] == window
    assert set(config["layer_types"]) == {"sliding_attention" if window else "full_attention"}


def test_shards_prefixes_towers_and_leftovers(driver, tmp_path):
    half = normal(1, 256).astype(np.float16)
    shards = {
        "a.safetensors": {
            "model.language_model.embed_tokens.weight": normal(8, 256),
            "model.vision_tower.patch.weight": np.zeros(3, np.int8),
        },
        "b.safetensors": {
            "language_model.model.norm.weight": half,
            "language_model.model.layers.0.self_attn.rotary_emb.inv_freq": normal(32),
        },
    }
    values = driver.load(write_shards(write_folder(tmp_path / "m"), shards))["values"]
    assert values.keys() == {"embed_tokens.weight", "norm.weight"}
    assert_array_equal(values["norm.weight"], half)
    assert driver.log == ""


@pytest.mark.parametrize(("seed", "kept"), [(0, False), (1, True)])
def test_a_tied_head_is_dropped_only_if_it_is_a_copy(seed, kept, driver, tmp_path):
    tensors = {EMBEDDING: normal(8, 256), "lm_head.weight": normal(8, 256, seed=seed)}
    model = driver.load(write_folder(tmp_path / "m", tensors, tie_word_embeddings=True))
    assert ("lm_head.weight" in model["values"]) == kept


def test_a_file_in_the_folder_stands_for_it(driver, tmp_path):
    model = driver.load(write_folder(tmp_path / "m") / "model.safetensors")
    assert model["config"]["head_dim"] == 64


def test_generation_defaults(driver, tmp_path):
    folder = write_folder(tmp_path / "m", eos_token_id=2)
    settings = {"eos_token_id": [5, 2, 7], "temperature": 0.5, "top_k": 20}
    settings["suppress_tokens"] = [6, -1, 3, 6]
    (folder / "generation_config.json").write_text(json.dumps(settings))
    driver.run("quantize", folder, tmp_path / "m.gguf", "q8_0")
    for model in map(driver.load, (folder, tmp_path / "m.gguf")):
        assert (model["eos"], model["temperature"], model["top_k"]) == ([5, 2, 7], 0.5, 20)
        assert model["suppress"] == [6, 3]
    stored = gguf.GGUFReader(tmp_path / "m.gguf").fields["tokenizer.ggml.suppress_tokens"]
    assert stored.types == [gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.INT32]

    (folder / "generation_config.json").write_text(json.dumps(settings | {"do_sample": False}))
    assert driver.load(folder)["temperature"] == 0


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "mamba"}, 'family "mamba" is not supported'),
        ({"model_type": 'a\\"NaN', "limits": [-np.inf, np.nan]}, 'family "a\\"NaN" is not'),
        ({"model_type": None}, "model_type is missing"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantized with hqq"),
        ({"hidden_size": "256"}, "hidden_size must be a whole number"),
        ({"num_attention_heads": 0}, "num_attention_heads is 0"),
        ({"num_hidden_layers": 10**6}, "num_hidden_layers must be at most"),
        ({"layer_types": ["full_attention"] * 2}, "layer_types lists 2 layers, not 1"),
        ({"layer_types": ["sliding_attention"]}, "sliding_window is missing"),
        ({"rope_scaling": 4}, "rope_scaling must be an object"),
    ],
)
def test_bad_config(config, message, driver, tmp_path):
    error = driver.load_error(write_folder(tmp_path / "m", **config))
    assert "config.json" in error and message in error


def entry(shape, start, end, dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ({"a": entry([32], 0, 128)}, "is cut short"),
        ({"a": entry([3], 0, 16)}, "a has 16 bytes, but its shape needs 12"),
        ({"a": entry([2**40, 2**40], 0, 0)}, "a is too large"),
        ({"a": entry([-1, -4], 0, 16)}, "a is too large"),
        ({"a": entry([4], 16, 0)}, "data_offsets must be"),
        ({"a": entry([4], 0, 16), "b": entry([4], 8, 24)}, "b overlaps a"),
        ({"a.weight": entry([4], 0, 4, "F8_E4M3")}, "stored as F8_E4M3"),
        ({"a": 3}, "a must hold a JSON object"),
    ],
)
def test_bad_safetensors(header, message, driver, tmp_path):
    text = json.dumps(header).encode()
    file = write_folder(tmp_path / "m") / "model.safetensors"
    file.write_bytes(struct.pack("<Q", len(text)) + text + bytes(64))
    error = driver.load_error(file.parent)
    assert str(file) in error and message in error


@pytest.mark.parametrize("name", ["../out.safetensors", "{}/out.safetensors"])
def test_a_shard_cannot_leave_the_folder(name, driver, tmp_path):
    shards = {name.format(tmp_path): {EMBEDDING: normal(8, 256)}}
    folder = write_shards(write_folder(tmp_path / "m"), shards)
    assert "must name a file inside the model's folder" in driver.load_error(folder)


def test_folders_without_usable_weights(driver, tmp_path):
    folder = write_folder(tmp_path / "m")
    weights = folder / "model.safetensors"
    weights.write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "git lfs pull" in driver.load_error(folder)
    weights.rename(folder / "pytorch_model.bin")
    assert "PyTorch's .bin" in driver.load_error(folder)
    (folder / "config.json").unlink()
    assert str(write_gguf(folder / "m.gguf")) in driver.load_error(folder)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"architecture": "mamba"}, 'family "mamba" is not supported'),
        (
            {"add_keys": lambda writer: writer.add_string("llama.context_length", "8")},
            "llama.context_length must hold",
        ),
        ({"tensors": {"x": (random_blocks(Type.Q8_K), Type.Q8_K)}}, "x has the format Q8_K"),
        ({"tensors": {"blk.0.attn_q.weight": normal(3, 256)}}, "blk.0.attn_q.weight has 3 outputs"),
        ({"endianess": gguf.GGUFEndian.BIG}, "big-endian"),
    ],
)
def test_bad_gguf(options, message, driver, tmp_path):
    error = driver.load_error(write_gguf(tmp_path / "m.gguf", **options))
    assert "m.gguf" in error and message in error
