"""Mixes, at load and as written files."""

import fcntl
import json

import gguf
import numpy as np
import pytest
from checkpoint.model_writers import EMBEDDING, TOKENIZER, normal, write_folder, write_gguf
from gguf import GGMLQuantizationType as Type
from numpy.testing import assert_array_equal

# The formats of: most matrices, V, the head, and a sensitive matrix with rows of 96.
MIXES = {
    "q8_0": "q8_0 q8_0 q8_0 q8_0",
    "q6_k": "q6_k q6_k q6_k q8_0",
    "q5_k_m": "q5_k q6_k q6_k q8_0",
    "q4_k_m": "q4_k q6_k q6_k q8_0",
    "q4_0": "q4_0 q4_0 q6_k q4_0",
    "iq4_xs": "iq4_xs iq4_xs q6_k iq4_nl",
}
SHAPES = {
    "embed_tokens.weight": (8, 256),
    "lm_head.weight": (8, 256),
    "norm.weight": (256,),
    "layers.0.self_attn.q_proj.weight": (256, 256),
    "layers.0.self_attn.v_proj.weight": (256, 256),
    "layers.0.self_attn.o_proj.weight": (256, 160),
    "layers.0.mlp.gate_proj.weight": (96, 256),
    "layers.0.mlp.up_proj.weight": (96, 50),
    "layers.0.mlp.down_proj.weight": (256, 96),
}
TENSORS = {name: normal(*shape, seed=i) for i, (name, shape) in enumerate(SHAPES.items())}


@pytest.fixture
def folder(tmp_path):
    return write_folder(tmp_path / "m", TENSORS)


@pytest.mark.parametrize("mix", MIXES)
def test_the_file_holds_what_loading_gives(mix, folder, driver, tmp_path):
    loaded = driver.load(folder, mix)
    roles = (
        "layers.0.mlp.gate_proj",
        "layers.0.self_attn.v_proj",
        "lm_head",
        "layers.0.mlp.down_proj",
    )
    assert [loaded["formats"][f"{role}.weight"] for role in roles] == MIXES[mix].split()
    assert loaded["formats"]["norm.weight"] == "f32"
    assert loaded["formats"]["layers.0.mlp.up_proj.weight"] == "f16"

    driver.run("quantize", folder, tmp_path / "m.gguf", mix)
    reader = gguf.GGUFReader(tmp_path / "m.gguf")
    file_type = gguf.LlamaFileType(reader.fields["general.file_type"].contents())
    assert file_type.name == f"MOSTLY_{mix.upper()}"
    written = {t.name: gguf.dequantize(t.data, t.tensor_type) for t in reader.tensors}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 1)
    for name, values in loaded["values"].items():
        if "q_proj" in name:  # rows 2i and 2i + 1 of a head are rows i and i + 32
            values = values.reshape(4, 2, 32, -1).swapaxes(1, 2)
        own_name = names.get_name(name if name[:2] == "lm" else f"model.{name}", [".weight"])
        assert_array_equal(written.pop(own_name).ravel(), values.ravel())
    assert not written


@pytest.mark.parametrize("source", [None, "q8_0", "q4_0"])
def test_fp8_rounds_rows_as_torch_does(source, folder, driver, tmp_path):
    import torch

    if source:
        driver.run("quantize", folder, tmp_path / "m.gguf", source)
        folder = tmp_path / "m.gguf"
    before, after = driver.load(folder), driver.load(folder, "fp8")
    changed = [name for name, kind in after["formats"].items() if kind == "f8_e4m3"]
    assert changed == sorted(n for n in SHAPES if n.startswith("layers") and "up_proj" not in n)
    assert_array_equal(after["values"]["lm_head.weight"], before["values"]["lm_head.weight"])
    for name in changed:
        values = torch.from_numpy(before["values"][name])
        scales = values.abs().amax(1, keepdim=True) / 448
        rounded = (values / scales).to(torch.float8_e4m3fn).float() * scales
        assert_array_equal(after["values"][name], rounded.numpy())


@pytest.mark.parametrize("mix", ["q8_0", "q4_0", "q4_k_m", "q5_k_m"])
def test_the_search_beats_plain_rounding(mix, folder, driver):
    name = "layers.0.self_attn.o_proj.weight"
    loaded, exact = driver.load(folder, mix), TENSORS[name]
    kind = Type[loaded["formats"][name].upper()]
    rounded = gguf.dequantize(gguf.quantize(exact, kind), kind)
    assert np.square(loaded["values"][name] - exact).sum() < 0.95 * np.square(rounded - exact).sum()


def test_the_head_is_most_exact_where_the_final_gain_is_large(driver, tmp_path):
    head, gain = normal(2000, 256), np.ones(256, np.float32)
    gain[5] = 20
    folder = write_folder(tmp_path / "m", {EMBEDDING: head, "model.norm.weight": gain})
    errors = np.square(driver.load(folder, "q8_0")["values"]["embed_tokens.weight"] - head).mean(0)
    assert errors[5] < np.median(errors) / 4


def test_from_a_gguf_its_keys_are_kept(driver, tmp_path):
    source = write_gguf(tmp_path / "in.gguf", add_keys=lambda w: w.add_token_list(["a", "é"]))
    driver.run("quantize", source, tmp_path / "q8.gguf", "q8_0")
    driver.run("quantize", tmp_path / "q8.gguf", tmp_path / "q6.gguf", "Q6_K")
    reader = gguf.GGUFReader(tmp_path / "q6.gguf")
    assert reader.fields["tokenizer.ggml.tokens"].contents() == ["a", "é"]
    assert [tensor.tensor_type for tensor in reader.tensors] == [Type.Q6_K]
    assert "quantized already" in driver.error("quantize", "q6.gguf", "again.gguf", "q4_0")


def test_a_failure_leaves_the_old_file_and_nothing_else(driver, tmp_path):
    broken = normal(8, 256)
    broken[7, 3] = np.nan
    folder = write_folder(tmp_path / "m", {EMBEDDING: broken})
    (tmp_path / "out.gguf").write_text("old")
    assert f"{EMBEDDING}: it holds the value nan" in driver.error(
        "quantize", folder, "out.gguf", "q8_0"
    )
    assert [file.read_text() for file in tmp_path.glob("out*")] == ["old"]


@pytest.mark.parametrize("killed", [False, True])
def test_a_full_disk_or_a_kill_leaves_nothing_that_loads(killed, driver, tmp_path):
    folder, out = write_folder(tmp_path / "m", {EMBEDDING: normal(8, 256)}), tmp_path / "out.gguf"
    driver.run("quantize", folder, out, "q8_0")
    whole = out.read_bytes()
    out.write_text("old")
    for room in (10, len(whole) // 2, len(whole) - 1):
        driver.overfill("quantize", folder, out, "q8_0", room=room, killed=killed)
        assert out.read_text() == "old"
        left = list(tmp_path.glob("out.gguf.*"))
        assert len(left) == killed
        assert all("cut short" in driver.load_error(file) for file in left)
    driver.run("quantize", folder, out, "q8_0")
    assert [file.read_bytes() for file in tmp_path.glob("out*")] == [whole]


def test_a_vocabulary_as_large_as_gemmas(driver, tmp_path):
    folder = write_folder(tmp_path / "m")
    vocabulary = {f"t{id}": id for id in range(3, 262_144)} | TOKENIZER["model"]["vocab"]
    tokenizer = TOKENIZER | {"model": TOKENIZER["model"] | {"vocab": vocabulary}}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    driver.run("quantize", folder, "out.gguf", "q8_0")
    assert (
        gguf.GGUFReader(tmp_path / "out.gguf").fields["tokenizer.ggml.tokens"].contents(7) == "t7"
    )


def test_two_programs_do_not_write_one_file(driver, tmp_path):
    with open(tmp_path / "out.gguf.incomplete", "w") as other:
        fcntl.flock(other, fcntl.LOCK_EX)
        error = driver.error("quantize", write_folder(tmp_path / "m"), "out.gguf", "q8_0")
    assert "another program is writing" in error


@pytest.mark.parametrize(
    ("destination", "mix", "message"),
    [
        ("in.gguf", "q8_0", "is the model itself"),
        ("m", "q8_0", "is not a file"),
        ("m/config.json", "q8_0", "will not be replaced"),
        ("out.gguf", "q3", "the formats are q8_0, q6_k"),
    ],
)
def test_refusals(destination, mix, message, folder, driver, tmp_path):
    assert message in driver.error("quantize", write_gguf(tmp_path / "in.gguf"), destination, mix)


def test_a_pre_tokenizer_with_no_gguf_name_is_refused(folder, driver):
    unknown = {"pre_tokenizer": {"type": "Split", "pattern": {"Regex": "x+"}}}
    (folder / "tokenizer.json").write_text(json.dumps(TOKENIZER | unknown))
    assert "tokenizer.json: pre_tokenizer" in driver.error("quantize", folder, "out.gguf", "q8_0")
