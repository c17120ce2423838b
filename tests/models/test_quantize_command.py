"""`lanner quantize` on every family."""

import gguf
import numpy as np
import pytest
from models.comparison import random_text
from models.variants import VARIANTS, WINDOW

TEXT = random_text(3 * WINDOW)


def shapes(path):
    return {tensor.name: tensor.shape.tolist() for tensor in gguf.GGUFReader(path).tensors}


@pytest.mark.parametrize("name", VARIANTS)
def test_the_file_runs_as_quantizing_at_load_does(name, tiny, command, evaluate, tmp_path):
    path = tmp_path / "m.gguf"
    done = command.run("quantize", tiny(name).saved, path, "--to", "q8_0")
    assert done.returncode == 0, done.stderr
    at_load = evaluate(tiny(name).saved, TEXT, "reference", "--quantize", "q8_0")
    written = evaluate(path, TEXT, "reference")
    assert written["tokens"] == at_load["tokens"]
    np.testing.assert_allclose(written["logprobs"], at_load["logprobs"], rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    "name", ["llama3_tied", "qwen3_moe", "gpt2", "bloom", "gemma3", "gpt_oss_mxfp4"]
)
def test_tensors_have_ggufs_names_and_shapes(name, tiny, command, tmp_path):
    command.json("quantize", tiny(name).saved, tmp_path / "m.gguf", "--to", "q4_0")
    assert shapes(tmp_path / "m.gguf") == shapes(tiny(name).gguf)


def test_a_setting_that_other_programs_will_miss_is_announced(tiny, command, tmp_path):
    done = command.run(
        "quantize", tiny("mistral_window").saved, tmp_path / "m.gguf", "--to", "q8_0"
    )
    assert "only lanner will apply" in done.stderr and f'"sliding_window":{WINDOW}' in done.stderr
