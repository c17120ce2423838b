"""Models that are split among ranks, against Transformers. `-k cuda` picks the GPU's share."""

from pathlib import Path

import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType
from models.comparison import Errors, Oracle, logprobs, random_text
from models.test_real_weights import PROSE, SMOLLM2, load
from models.variants import VARIANTS, WINDOW

TEXT = random_text(8 * WINDOW + 5)
# Most have 4 heads over 2 KV heads, so that 3 ranks are uneven, and two of them repeat a KV head.
SPLITS = [
    ("llama", 2),
    ("llama", 3),
    ("llama_odd_sizes", 3),
    ("qwen3_moe", 2),
    ("qwen3_moe", 3),
    ("gpt2", 2),
    ("bloom_norm_residual", 3),
    ("gpt_oss_mxfp4", 3),
    ("gemma4_donors", 3),
    ("gemma4_k_eq_v", 2),
    ("gemma4_experts", 2),
    ("qwen3_5", 3),
    ("qwen3_5_moe", 2),
    ("qwen3_5_narrow_expert", 3),
    ("deepseek_v3", 3),
    ("nemotron_h_moe", 2),
    ("granite_hybrid", 2),
    ("qwen4_exp", 2),
]


@pytest.fixture
def split(evaluate, monkeypatch):
    monkeypatch.setenv("LANNER_COLLECTIVES", "mpi")
    return lambda model, text, device, ranks, *options: evaluate(
        model, text, device, "--tensor-parallel", ranks, *options
    )


@pytest.mark.parametrize(("name", "ranks"), SPLITS)
def test_matches_transformers(name, ranks, device, tiny, split, oracle):
    result = split(tiny(name).saved, TEXT, device, ranks)
    oracle(name, result["tokens"]).check(result["logprobs"], device)


@pytest.mark.long
@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("name", VARIANTS)
def test_every_variant(name, ranks, tiny, split, oracle):
    ranks = min(ranks, VARIANTS[name].text_config.get("linear_num_value_heads", ranks))
    for form in ["saved"] + ["gguf"] * VARIANTS[name].gguf:
        result = split(getattr(tiny(name), form), TEXT, "reference", ranks)
        oracle(name, result["tokens"]).check(result["logprobs"], "reference")


@pytest.mark.parametrize("name", ["llama", "gemma4_donors"])
def test_decoding(name, device, tiny, command, oracle, monkeypatch):
    """Unlike eval, this has chunks with no picked row, and tokens that only rank 0 knows."""
    monkeypatch.setenv("LANNER_COLLECTIVES", "mpi")
    options = ["--raw", "--seed", 1, "--max-tokens", 40, "--ignore-eos", "--prefill-chunk", 50]
    options += ["--logprobs", "--device", device, "--tensor-parallel", 2]
    check_answer(command.json("run", tiny(name).saved, TEXT, *options), name, device, oracle)


def check_answer(result, name, device, oracle):
    wanted = oracle(name, result["prompt_tokens"] + result["tokens"])
    assert len(result["logprobs"]) == 40
    assert Errors.between(result["logprobs"], wanted.exact[-40:]).within(wanted.limits(device))


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize(
    ("name", "log"), [("llama", "VERSION"), ("qwen3_moe", "WARN"), ("gemma4_donors", "INFO")]
)
def test_nccl_with_one_rank(name, log, device, tiny, command, evaluate, oracle, monkeypatch):
    monkeypatch.setenv("LANNER_COLLECTIVES", "nccl")
    monkeypatch.setenv("NCCL_DEBUG", log)  # which must not spoil the JSON
    beside_torch = Path(torch.__file__).parents[1] / "nvidia/nccl/lib"
    monkeypatch.setenv("LD_LIBRARY_PATH", str(beside_torch), prepend=":")
    result = evaluate(tiny(name).saved, TEXT, device, "--tensor-parallel", 1)
    oracle(name, result["tokens"]).check(result["logprobs"], device)
    options = ["--raw", "--seed", 1, "--max-tokens", 40, "--ignore-eos", "--logprobs"]
    options += ["--device", device, "--tensor-parallel", 1]
    check_answer(command.json("run", tiny(name).saved, TEXT, *options), name, device, oracle)


def test_cuts_fall_on_quantization_blocks(device, tiny, evaluate, split, oracle, tmp_path):
    """The MLP's 160 columns are 5 blocks, and a block holds two heads of 16."""
    path = tiny("llama").write_gguf(tmp_path / "m.gguf", matrix_type=GGMLQuantizationType.Q8_0)
    wanted, got = evaluate(path, TEXT, "reference"), split(path, TEXT, device, 2)
    errors = Errors.between(got["logprobs"], np.array(wanted["logprobs"]))
    assert errors.within(oracle("llama", got["tokens"]).limits(device, times=2))


def test_on_an_emulated_gpu(lavapipe, tiny, split, oracle):
    result = split(tiny("qwen3_moe").saved, TEXT[:12], "vulkan", 2)
    oracle("qwen3_moe", result["tokens"]).check(result["logprobs"], "vulkan")


def test_a_real_model(evaluate, split):
    wanted = evaluate(SMOLLM2, PROSE[:300], "reference")
    bf16 = logprobs(load(SMOLLM2, torch.bfloat16), wanted["tokens"])
    reference = Oracle(np.array(wanted["logprobs"]), bf16)
    for ranks in (2, 3):
        reference.check(split(SMOLLM2, PROSE[:300], "cpu", ranks)["logprobs"], "cpu")


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("name", [SMOLLM2, "gpt_oss"])
def test_each_rank_has_about_its_share(name, ranks, tiny, command):
    model = name if name == SMOLLM2 else tiny(name).saved
    plan = command.json("inspect", model, "--device", "cpu", "--tensor-parallel", ranks)
    all_bytes = sum(totals["bytes"] for totals in plan["formats"].values())
    share = (all_bytes - plan["ranks"][0]["other_weight_bytes"]) / ranks
    assert len(plan["ranks"]) == ranks
    for rank in plan["ranks"]:
        assert rank["layer_weight_bytes"] == pytest.approx(
            share, rel=0.1 if name == SMOLLM2 else 0.2
        )
