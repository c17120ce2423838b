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


@pytest.mark.long
@pytest.mark.parametrize(("model_id", "pieces"), [(SMOLLM2, 1), (GPT2, 5)])
def test_cpu_perplexity(model_id, pieces, evaluate):
    """GPT-2 takes the text in pieces, each within its 1,024 positions."""
    model, got, wanted = load(model_id, torch.float32), [], []
    letters = 20_000 // pieces
    for start in range(0, 20_000, letters):
        result = evaluate(model_id, PROSE[start : start + letters], "cpu")
        got += result["logprobs"]
        wanted += list(logprobs(model, result["tokens"]))
    ours, theirs = math.exp(-np.mean(got)), math.exp(-np.mean(wanted))
    print(f"perplexity {ours:.4f}, Transformers {theirs:.4f}, {len(got)} tokens")
    assert len(got) >= 4000
    assert ours == pytest.approx(theirs, rel=0.005)
