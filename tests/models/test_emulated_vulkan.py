"""Whole models on lavapipe, under the validation layer. A real GPU gets all of test_families.py."""

import pytest
from models.comparison import random_text
from models.variants import WINDOW

pytestmark = pytest.mark.usefixtures("lavapipe")

ONE_OF_EACH_FAMILY = [
    "llama",
    "mistral_window",
    "qwen2_yarn",
    "qwen3",
    "qwen3_moe",
    "qwen3_5_moe",
    "gpt2",
    "bloom",
    "gpt_oss_mxfp4",
    "gemma2",
    "gemma3_past_fp16",
    "gemma4_k_eq_v",
    *(
        pytest.param(name, marks=pytest.mark.long)
        for name in ("deepseek_v3", "nemotron_h_moe", "qwen4_exp")
    ),
]


@pytest.mark.parametrize("name", ONE_OF_EACH_FAMILY)
def test_matches_transformers(name, tiny, evaluate, oracle):
    result = evaluate(tiny(name).saved, random_text(8 * WINDOW + 5), "vulkan")
    oracle(name, result["tokens"]).check(result["logprobs"], "vulkan")


def test_a_real_model_answers(command):
    model, question = "HuggingFaceTB/SmolLM2-135M-Instruct", "What is the capital of France?"
    options = ["--device", "vulkan", "--temperature", 0, "--max-tokens", 8, "--context", 256]
    assert "Paris" in command.json("run", model, question, *options)["text"]


@pytest.mark.parametrize("name, draft", [("qwen3_5", "llama"), ("mistral_window", "ngram")])
def test_drafts_change_no_bit(name, draft, tiny, command):
    line = ["run", tiny(name).saved, random_text(50), "--raw", "--device", "vulkan"]
    line += ["--deterministic", "--seed", 1, "--temperature", 2, "--top-p", 1, "--logprobs"]
    line += ["--max-tokens", 30, "--logit-bias", "70=100", "--logit-bias", "71=97"]
    plain = command.json(*line, "--draft", "none")
    drafted = command.json(*line, "--draft", draft if draft == "ngram" else tiny(draft).saved)
    assert (drafted["tokens"], drafted["logprobs"]) == (plain["tokens"], plain["logprobs"])
    assert drafted["drafted_tokens"] > 0
