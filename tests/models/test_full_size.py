"""A random Llama of full size on the GPU, where long sums and long contexts let errors build up."""

import shutil

import pytest
import torch
from models.comparison import Oracle, logprobs, random_text
from models.tiny_models import instantiate, save_tokenizer
from models.variants import LLAMA, LLAMA3_ROPE

LLAMA_1B = LLAMA | {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
    "rope_scaling": LLAMA3_ROPE | {"factor": 32.0, "original_max_position_embeddings": 8192},
}
# Keeps this test's own code working where there is no GPU.
REHEARSAL = LLAMA_1B | {
    "vocab_size": 1000,
    "hidden_size": 512,
    "intermediate_size": 1024,
    "num_hidden_layers": 3,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
}
OUTLIER_CHANNELS = [7, 130, 131, 500]


@torch.no_grad()
def random_llama(config, device, outliers):
    with torch.device(device):
        model = instantiate(config, torch.bfloat16, "sdpa")
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        if weight.dim() == 1:
            weight.normal_(1, 0.2)
        elif "embed" in name:
            weight.normal_(0, 1)
        else:  # scores and logits spread by about 2, so that attention is not a plain mean
            sharp = "q_proj" in name or "lm_head" in name
            weight.normal_(0, (2 if sharp else 1) * weight.shape[1] ** -0.5)
    if outliers:
        # As in trained models: a few channels of the residual stream are hundreds of times the
        # rest, and the norms' gains bring them down to tens of times.
        model.model.embed_tokens.weight[:, OUTLIER_CHANNELS] *= 0.1
        model.model.embed_tokens.weight[:, OUTLIER_CHANNELS] += 300
        rms = 300 * (len(OUTLIER_CHANNELS) / config["hidden_size"]) ** 0.5
        for name, weight in model.named_parameters():
            if "norm" in name:
                weight *= rms / 2
                weight[OUTLIER_CHANNELS] /= 10
            elif "o_proj" in name or "down_proj" in name:
                # The outliers pin the norms' factor, so nothing else would keep the rest bounded.
                weight *= 0.3
    return model


@pytest.mark.long
@pytest.mark.parametrize("outliers", [False, True], ids=["plain", "outliers"])
@pytest.mark.parametrize(
    ("device", "config", "tokens"),
    [("cuda", LLAMA_1B, 8192), ("cpu", REHEARSAL, 600)],
    indirect=["device"],
    ids=["cuda", "cpu"],
)
def test_as_close_to_float32_as_bfloat16_is(device, config, tokens, outliers, evaluate, tmp_path):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("this build of torch cannot use the GPU")
    model, folder = random_llama(config, device, outliers), tmp_path / "model"
    model.save_pretrained(folder)
    save_tokenizer(folder)
    result = evaluate(folder, random_text(tokens), device, "--context", tokens + 8)
    shutil.rmtree(folder)

    bf16 = logprobs(model, result["tokens"])
    exact = logprobs(model.float(), result["tokens"])
    del model
    torch.cuda.empty_cache()
    assert abs(bf16 - exact).mean() < 0.5, "too chaotic a model to tell anything"
    Oracle(exact, bf16).check(result["logprobs"], device)
