"""Downloaded models against Transformers."""

import math
from pydoc_data.topics import topics

import numpy as np
import pytest
import torch
from models.comparison import Oracle, logprobs
from transformers import AutoModelForCausalLM

SMOLLM2, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
# Python's own manual: English that every installation has.
PROSE = " ".join(" ".join(topics[name] for name in ("objects", "execmodel", "types")).split())


def load(model_id, dtype):
    return AutoModelForCausalLM.from_pretrained(model_id, dtype=dtype).eval()


@pytest.mark.parametrize(
    ("model_id", "letters"),
    [
        (SMOLLM2, 400),
        pytest.param(SMOLLM2, 4000, marks=pytest.mark.long),
        pytest.param(GPT2, 4000, marks=pytest.mark.long),
    ],
)
def test_matches_transformers(model_id, letters, evaluate):
    results = {name: evaluate(model_id, PROSE[:letters], name) for name in ("reference", "cpu")}
    tokens = results["reference"]["tokens"]
    oracle = Oracle(*(logprobs(load(model_id, t), tokens) for t in (torch.float32, torch.bfloat16)))
    for name, result in results.items():
        oracle.check(result["logprobs"], name)


def pieces(count):
    """Over 4,000 tokens in all. GPT-2 needs five pieces, to stay within its 1,024 positions."""
    letters = 20_000 // count
    return [PROSE[start : start + letters] for start in range(0, 20_000, letters)]


def perplexity(scores):
    scores = np.concatenate(scores)
    assert len(scores) >= 4000
    return math.exp(-np.mean(scores))


@pytest.mark.long
@pytest.mark.parametrize(("model_id", "count"), [(SMOLLM2, 1), (GPT2, 5)])
def test_cpu_perplexity(model_id, count, evaluate):
    results = [evaluate(model_id, text, "cpu") for text in pieces(count)]
    model = load(model_id, torch.float32)
    ours = perplexity([result["logprobs"] for result in results])
    theirs = perplexity([logprobs(model, result["tokens"]) for result in results])
    print(f"perplexity {ours:.4f}, Transformers {theirs:.4f}")
    assert ours == pytest.approx(theirs, rel=0.005)


@pytest.mark.long
def test_quantized_gpt2_perplexity(evaluate):
    """A few channels of its head's input dwarf the rest, which rounding to 8 bits would lose."""
    cpu, reference = (
        perplexity([evaluate(GPT2, t, name, "--quantize", "q8_0")["logprobs"] for t in pieces(5)])
        for name in ("cpu", "reference")
    )
    assert cpu == pytest.approx(reference, rel=0.01)
