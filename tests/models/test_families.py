"""Each family against Transformers, on tiny random models. `-k cuda` picks the GPU's share."""

import shutil

import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType
from models.comparison import Errors, all_logprobs, logprobs, random_text
from models.tiny_models import edit_json, instantiate
from models.variants import SLIDING, VARIANTS, WINDOW

TEXT = random_text(8 * WINDOW + 5)
FILES = [(name, "saved") for name in VARIANTS] + [
    (name, "gguf") for name, variant in VARIANTS.items() if variant.gguf
]
# Between them, these have every op and every kind of attention.
DIVERSE = [
    "llama",
    "qwen3_moe",
    "qwen3_5_moe",
    "gpt2",
    "bloom",
    "gpt_oss_mxfp4",
    "gemma2",
    "gemma4_donors",
    "gemma4_k_eq_v",
    "gemma4_experts",
    "deepseek_v3",
    "nemotron_h_moe",
    "qwen4_exp",
]

tuned = pytest.mark.parametrize("device", ["cpu", "cuda", "cuda_int8", "vulkan"], indirect=True)


@pytest.mark.parametrize(("name", "form"), FILES)
def test_matches_transformers(name, form, device, tiny, evaluate, oracle):
    result = evaluate(getattr(tiny(name), form), TEXT, device)
    assert len(result["tokens"]) == len(TEXT)
    oracle(name, result["tokens"]).check(result["logprobs"], device)


@pytest.mark.parametrize("name", DIVERSE)
def test_one_token_at_a_time(name, device, tiny, evaluate, oracle):
    result = evaluate(tiny(name).saved, TEXT, device, "--prefill-chunk", 1)
    oracle(name, result["tokens"]).check(result["logprobs"], device)


@pytest.mark.parametrize("name", ["llama", "gpt2", "gpt_oss_mxfp4", "gemma4_donors", "qwen3_5"])
def test_greedy_tokens_are_transformers_best(name, device, tiny, command, oracle):
    """Unlike eval, this wants the logits of one row of the prompt, so some chunks have none."""
    options = ["--raw", "--temperature", 0, "--max-tokens", 40, "--prefill-chunk", 50]
    result = command.json("run", tiny(name).saved, TEXT, "--device", device, *options)
    prompt, reply = result["prompt_tokens"], result["tokens"]
    assert len(reply) >= 5
    rows = all_logprobs(tiny(name).model(), prompt + reply)[len(prompt) - 1 : -1]
    errors = Errors.between(rows[range(len(reply)), reply], rows.max(-1).values.numpy())
    assert errors.within(oracle(name, prompt + reply).limits(device))


@tuned
@pytest.mark.parametrize(
    "name", ["qwen3", "qwen3_5_moe", "gpt2", "gpt_oss_mxfp4", "gemma4_donors", "gemma4_experts"]
)
@pytest.mark.parametrize("matrix_type", ["Q8_0", "Q4_0"])
def test_quantized_file_matches_reference(
    name, matrix_type, device, tiny, evaluate, oracle, tmp_path
):
    path = tiny(name).write_gguf(tmp_path / "m.gguf", matrix_type=GGMLQuantizationType[matrix_type])
    wanted, got = evaluate(path, TEXT, "reference"), evaluate(path, TEXT, device)
    errors = Errors.between(got["logprobs"], np.array(wanted["logprobs"]))
    assert errors.within(oracle(name, got["tokens"]).limits(device, times=2))


def test_llama3_scaling_in_a_gguf_past_8192_tokens(device, tiny, evaluate, oracle):
    result = evaluate(tiny("llama3_long").gguf, random_text(8300), device, "--context", 8400)
    oracle("llama3_long", result["tokens"], "sdpa").check(result["logprobs"], device)


def test_kimi_is_a_deepseek(tiny, evaluate, tmp_path):
    """Transformers has no class for it: its own code is DeepSeek V3's."""
    source = tiny("deepseek_v3").published
    edit_json(shutil.copytree(source, tmp_path / "kimi") / "config.json", model_type="kimi_k2")
    wanted = evaluate(source, TEXT, "reference")["logprobs"]
    assert evaluate(tmp_path / "kimi", TEXT, "reference")["logprobs"] == wanted


def test_qwen4_takes_the_earlier_name_of_its_sparse_layers(tiny, evaluate, tmp_path):
    saved = tiny("qwen4_exp").saved
    earlier = shutil.copytree(saved, tmp_path / "earlier")
    config = (earlier / "config.json").read_text()
    assert "indexed_attention" in config
    (earlier / "config.json").write_text(
        config.replace("indexed_attention", "qwen_sparse_attention")
    )
    assert evaluate(earlier, TEXT, "cpu")["logprobs"] == evaluate(saved, TEXT, "cpu")["logprobs"]


def test_the_overflow_variant_does_pass_fp16(tiny):
    with torch.no_grad():
        model = tiny("gemma3_past_fp16").model()
        states = model(torch.arange(32)[None], output_hidden_states=True).hidden_states
    assert states[-2].abs().amax(-1).min() > 65504


def set_everywhere(attribute, value):
    def change(model):
        holders = [module for module in model.modules() if hasattr(module, attribute)]
        assert holders
        for module in holders:
            old = getattr(module, attribute)
            old.data.fill_(value) if torch.is_tensor(old) else setattr(module, attribute, value)

    return change


def remove_alibi(model):
    for block in model.transformer.h:
        block.register_forward_pre_hook(
            lambda _, args, options: (args, options | {"alibi": 0 * options["alibi"]}),
            with_kwargs=True,
        )


def remove_shared_expert_gate(model):
    for layer in model.model.layers:
        layer.mlp.shared_expert_gate.weight.data.zero_()


def use_an_earlier_donor(model):
    sliding = [layer.self_attn for layer in model.model.layers if layer.self_attn.is_sliding]
    assert model.config.layer_types[0] == SLIDING and sliding[1].store_full_length_kv
    sliding[0].store_full_length_kv, sliding[1].store_full_length_kv = True, False


REMOVALS = {
    "sinks": ("gpt_oss", set_everywhere("sinks", -1e9)),
    "clamp": ("gpt_oss", set_everywhere("limit", 1e9)),
    "score_softcap": ("gemma2", set_everywhere("attn_logit_softcapping", None)),
    "logit_softcap": ("gemma2", lambda m: setattr(m.config, "final_logit_softcapping", None)),
    "window": ("mistral_window", lambda m: setattr(m.config, "sliding_window", WINDOW + 1)),
    "decay": ("qwen3_5", set_everywhere("A_log", -30)),
    "decay_bias": ("qwen3_5", set_everywhere("dt_bias", 0)),
    "shared_expert_gate": ("qwen3_5_moe", remove_shared_expert_gate),
    "router_bias": ("deepseek_v3", set_everywhere("e_score_correction_bias", 0)),
    "scan_decay": ("nemotron_h", set_everywhere("A_log", -30)),
    "scan_skip": ("granite_hybrid", set_everywhere("D", 0)),
    "ngram_hash": ("qwen4_moe", set_everywhere("layer_multipliers", 1)),
    "alibi": ("bloom", remove_alibi),
    "donor_link": ("gemma4_donors", use_an_earlier_donor),
    "layer_scale": ("gemma4_donors", set_everywhere("layer_scalar", 1)),
    "expert_scales": ("gemma4_experts", set_everywhere("per_expert_scale", 1)),
}


@pytest.mark.parametrize("part", REMOVALS)
def test_a_missing_part_would_show(part, tiny, evaluate, oracle):
    """Takes the part out of Transformers, and expects even the tuned backends' limits to notice."""
    name, remove = REMOVALS[part]
    result = evaluate(tiny(name).saved, TEXT, "reference")
    model = tiny(name).model()
    remove(model)
    errors = Errors.between(result["logprobs"], logprobs(model, result["tokens"]))
    assert not errors.within(oracle(name, result["tokens"]).limits("cpu"))


@pytest.mark.parametrize(
    ("name", "key"), [(name, key) for name in VARIANTS for key in VARIANTS[name].mistakes]
)
def test_a_misread_setting_would_show(name, key, tiny, oracle):
    """Gives Transformers a wrong value, and expects even the tuned backends' limits to notice."""
    variant, tokens = VARIANTS[name], list(TEXT.encode())
    model = instantiate(variant.config_with({key: variant.mistakes[key]}), torch.float32)
    model.load_state_dict(tiny(name).weights)
    right = oracle(name, tokens)
    assert not Errors.between(logprobs(model, tokens), right.exact).within(right.limits("cpu"))
