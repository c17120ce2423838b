"""An embedder with a LoRA adapter, against peft inside sentence-transformers."""

import copy

import numpy as np
import peft
import pytest
import torch

TEXTS = ["the cat sat", "a much longer line about the weather today"]


@pytest.mark.parametrize("name", ["bert_mean", "modern_mean"])
def test_matches_peft(name, retriever, embed, tmp_path):
    folder, plain = retriever(name)
    model = copy.deepcopy(plain)
    torch.manual_seed(0)
    config = peft.LoraConfig(r=3, target_modules=r".*\.\d+\..*(query|dense|Wqkv|Wi|Wo)")
    config.init_lora_weights = False  # so that it changes something
    peft.get_peft_model(model[0].auto_model, config).eval().save_pretrained(tmp_path / "lora")
    wanted = model.encode(TEXTS)
    assert np.abs(wanted - plain.encode(TEXTS)).max() > 0.01
    got = embed(folder, TEXTS, "--device", "reference", "--lora", tmp_path / "lora")
    np.testing.assert_allclose(got, wanted, atol=1e-4)
