"""GGUFs from llama.cpp's own converter. LANNER_LLAMA_CPP names a checkout of it."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from models.comparison import random_text
from models.variants import WINDOW

CHECKOUT = os.environ.get("LANNER_LLAMA_CPP")
NAMES = ["deepseek_v2", "deepseek_v3", "glm4_moe_lite", "glm4_moe", "nemotron_h", "nemotron_h_moe"]
NAMES += ["granite_hybrid", "granite_hybrid_moe", "qwen3_5", "qwen3_5_moe", "qwen4_exp"]

# The converter knows only published tokenizers, and needs a process of its own for its own `gguf`.
CONVERT = """
import json, sys
import convert_hf_to_gguf, transformers
from conversion.base import ModelBase, TextModel

TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
transformers.AutoTokenizer.from_pretrained = transformers.PreTrainedTokenizerFast.from_pretrained
TextModel._set_vocab_glm = TextModel._set_vocab_gpt2
# As for a published model with code of its own. It checks Mamba's heads against `d_head` alone.
ModelBase.load_hparams = staticmethod(
    lambda folder, *_, **__: json.loads((folder / "config.json").read_text()) | {"d_head": 16}
)
for folder in sys.argv[1:]:
    sys.argv[1:] = [folder, "--outtype", "f32", "--outfile", folder + ".gguf"]
    sys.argv += ["--no-mtp"] * folder.split("/")[-1].startswith("qwen")
    convert_hf_to_gguf.main()
"""

pytestmark = [pytest.mark.long, pytest.mark.skipif(not CHECKOUT, reason="no LANNER_LLAMA_CPP")]


@pytest.fixture(scope="module")
def converted(tiny, tmp_path_factory):
    root = tmp_path_factory.mktemp("converted")
    for name in NAMES:
        config = shutil.copytree(tiny(name).published, root / name) / "config.json"
        saved = json.loads((tiny(name).saved / "config.json").read_text())
        # It has no defaults, and tells a Nemotron's kind by the keys that it has.
        keys = ["architectures"] if name.startswith("nemotron") else saved
        config.write_text(json.dumps({key: saved[key] for key in keys} | tiny(name).variant.config))
    line = [sys.executable, "-B", "-c", CONVERT, *(root / name for name in NAMES)]
    done = subprocess.run(line, cwd=Path(CHECKOUT), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return root


@pytest.mark.parametrize("name", NAMES)
def test_its_file_matches_transformers(name, converted, evaluate, oracle):
    result = evaluate(converted / f"{name}.gguf", random_text(8 * WINDOW + 5), "reference")
    oracle(name, result["tokens"]).check(result["logprobs"], "reference")
