"""GGUFs from llama.cpp's own converter. LANNER_LLAMA_CPP names a checkout of it."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from models.comparison import random_text
from models.test_vision import ask, check  # noqa: F401
from models.tiny_models import edit_json, edit_tensors
from models.tiny_vision import PUBLISHED_SIZES, SEERS
from models.variants import WINDOW
from retrieval.conftest import embed, retriever  # noqa: F401
from retrieval.test_matching import QUERIES, TEXTS, pairs, scores

CHECKOUT = os.environ.get("LANNER_LLAMA_CPP")
NAMES = ["gemma4_unified", "ministral3", "phi3_window", "phi3_longrope", "qwen3_next", "smollm3"]
NAMES += ["mixtral", "granite", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe", "qwen4_exp"]
NAMES += ["deepseek_v2", "deepseek_v3", "glm4_moe_lite", "glm4_moe", "nemotron_h"]
NAMES += ["nemotron_h_moe", "granite_hybrid", "granite_hybrid_moe"]
EMBEDDERS = ["nomic_mean", "modern_mean", "gemma_published"]
TOWERS = [*PUBLISHED_SIZES, *(name for name in SEERS if not name.startswith("qwen"))]

# What it needs of the published configs, and Transformers does not save.
NOMIC_KEYS = {"n_positions": 8192, "activation_function": "swiglu", "rotary_emb_base": 1000}
NOMIC_KEYS |= {"rotary_emb_fraction": 1.0, "rotary_emb_scale_base": None}
NOMIC_KEYS |= dict.fromkeys(["causal", "prenorm", "rotary_emb_interleaved", "qkv_proj_bias"], False)
NOMIC_KEYS |= dict.fromkeys(["mlp_fc1_bias", "mlp_fc2_bias"], False)
MODERN_KEYS = {"bos_token_id": 0, "cls_token_id": 0, "eos_token_id": 2, "sep_token_id": 2}
MODERN_KEYS |= {"global_attn_every_n_layers": 2}
RETRIEVER_KEYS = {"nomic_mean": NOMIC_KEYS, "modern_mean": MODERN_KEYS, "modern_score": MODERN_KEYS}
RETRIEVER_KEYS |= {"gemma_published": {"eos_token_id": 2}}
UNIFIED_KEYS = {"architectures": ["Gemma4UnifiedForConditionalGeneration"]}

# The converter knows only published tokenizers, and needs a process of its own for its own `gguf`.
CONVERT = """
import json, sys, traceback
import convert_hf_to_gguf, transformers
from conversion.base import ModelBase, TextModel

def start(model, *arguments, original=TextModel.__init__, **options):
    original(model, *arguments, **options)
    if "bert" not in type(model).__name__.lower():
        model.set_vocab = model._set_vocab_gpt2

TextModel.__init__ = start
TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
transformers.AutoTokenizer.from_pretrained = transformers.PreTrainedTokenizerFast.from_pretrained
# As for a published model with code of its own. It checks Mamba's heads against `d_head` alone.
ModelBase.load_hparams = staticmethod(
    lambda folder, *_, **__: json.loads((folder / "config.json").read_text()) | {"d_head": 16}
)
for folder, target, *options in json.load(sys.stdin):
    sys.argv[1:] = [folder, "--outtype", "f32", "--outfile", target, *options]
    try:
        convert_hf_to_gguf.main()
    except BaseException:
        open(target + ".log", "w").write(traceback.format_exc())
"""

pytestmark = [pytest.mark.long, pytest.mark.skipif(not CHECKOUT, reason="no LANNER_LLAMA_CPP")]


def convert(root, jobs):
    """Takes each file's name, source and options, and gives a function that finds the file."""
    lines = [[str(job[0]), str(root / f"{name}.gguf"), *job[1:]] for name, job in jobs.items()]
    line = [sys.executable, "-B", "-c", CONVERT]
    done = subprocess.run(
        line, input=json.dumps(lines), cwd=Path(CHECKOUT), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]

    def find(name):
        log = root / f"{name}.gguf.log"
        assert not log.exists(), log.read_text()
        return root / f"{name}.gguf"

    return find


def transpose_experts(tensors):
    for name in [name for name in tensors if ".experts." in name]:
        tensors[name] = tensors[name].transpose(1, 2).contiguous()


def nest_the_tower(tensors):
    for name in [name for name in tensors if name.startswith("vision_tower.")]:
        tensors[name.replace(".", ".vision_model.", 1)] = tensors.pop(name)


def text_job(name, model, folder):
    config = shutil.copytree(model.published, folder) / "config.json"
    saved = json.loads((model.saved / "config.json").read_text())
    # It has no defaults, and tells a Nemotron's kind by the keys that it has.
    keys = ["architectures"] if name.startswith("nemotron") else saved
    config.write_text(json.dumps({key: saved[key] for key in keys} | model.variant.config))
    if name == "gemma4_unified":
        edit_json(config, **UNIFIED_KEYS)
    if name == "qwen3_vl_moe":
        edit_tensors(folder, transpose_experts)
    return [folder, *["--no-mtp"] * name.startswith(("qwen3_5", "qwen3_next", "qwen4"))]


def tower_job(name, model, folder):
    shutil.copytree(model.folder, folder)
    if name == "gemma3":
        edit_tensors(folder, nest_the_tower)
    if name == "gemma4_unified":
        edit_json(folder / "config.json", audio_config={"audio_embed_dim": 8})
    return [folder, "--mmproj"]


@pytest.fixture(scope="module")
def converted(tiny, seer, retriever, tmp_path_factory):  # noqa: F811
    root = tmp_path_factory.mktemp("converted")
    jobs = {name: text_job(name, tiny(name), root / name) for name in NAMES}
    for name in TOWERS:
        jobs[f"tower-{name}"] = tower_job(name, seer(name), root / f"tower-{name}")
    for name, keys in RETRIEVER_KEYS.items():
        edit_json(shutil.copytree(retriever(name)[0], root / name) / "config.json", **keys)
        jobs[name] = [root / name, "--sentence-transformers-dense-modules"]
    return convert(root, jobs)


@pytest.mark.parametrize("name", NAMES)
def test_its_file_matches_transformers(name, converted, evaluate, oracle):
    result = evaluate(converted(name), random_text(8 * WINDOW + 5), "reference")
    oracle(name, result["tokens"]).check(result["logprobs"], "reference")


@pytest.mark.parametrize("name", EMBEDDERS)
def test_its_embedder_matches(name, converted, retriever, embed):  # noqa: F811
    found = embed(converted(name), TEXTS[:40], "--device", "reference")
    np.testing.assert_allclose(found, retriever(name)[1].encode(TEXTS[:40]), atol=1e-5)


def test_its_cross_encoder_matches(converted, retriever, lanner):  # noqa: F811
    found = scores(lanner, converted("modern_score"), QUERIES[:1], TEXTS[1:9], "--device=reference")
    wanted = retriever("modern_score")[1].predict(pairs(QUERIES[:1], TEXTS[1:9]))
    np.testing.assert_allclose(found, wanted, atol=1e-5)


@pytest.mark.parametrize("name", TOWERS)
def test_its_mmproj_matches_transformers(name, converted, seer, ask, check):  # noqa: F811
    options = ["--device", "reference", "--mmproj", converted(f"tower-{name}")]
    options += ["--image-tokens", 70] * name.startswith("gemma4")  # which a GGUF does not state
    check(name, ask(seer(name).folder, *options), "reference")
