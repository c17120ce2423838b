"""The ways in which real checkpoints differ, and the ways in which bad ones are refused."""

import json
import shutil

import gguf
import numpy as np
import pytest
import torch
from models.comparison import REFERENCE_LIMIT, logprobs, random_text
from models.tiny_models import edit_json, edit_tensors, instantiate, make_tokenizer
from models.variants import FULL, SLIDING, VARIANTS, YARN

TEXT = random_text(80)


@pytest.fixture
def copy_of(tiny, tmp_path):
    return lambda name: shutil.copytree(tiny(name).published, tmp_path / name)


@pytest.fixture
def assert_matches(tiny, evaluate):
    def check(path, name, model=None):
        result = evaluate(path, TEXT, "reference")
        wanted = logprobs(model or tiny(name).model(), result["tokens"])
        np.testing.assert_allclose(result["logprobs"], wanted, atol=REFERENCE_LIMIT, rtol=0)

    return check


@pytest.fixture
def try_to_run(command):
    return lambda path: command.run(
        "run", path, "ab", "--raw", "--max-tokens", 1, "--device", "cpu"
    )


@pytest.mark.parametrize("name", VARIANTS)
def test_published_spelling_of_the_config(name, tiny, assert_matches):
    assert_matches(tiny(name).published, name)


def test_the_two_spellings_do_differ(tiny):
    old, new = (
        json.loads((folder / "config.json").read_text())
        for folder in (tiny("gemma3").published, tiny("gemma3").saved)
    )
    assert "rope_parameters" not in old and "rope_theta" not in new
    assert new["rope_parameters"][SLIDING]["rope_theta"] == old["rope_local_base_freq"]


def test_a_redundant_copy_of_a_tied_head(tiny, copy_of, assert_matches, tmp_path):
    folder = copy_of("qwen3")
    edit_tensors(folder, lambda t: t.update({"lm_head.weight": t["model.embed_tokens.weight"] * 1}))
    assert_matches(folder, "qwen3")
    assert_matches(tiny("qwen3").write_gguf(tmp_path / "m.gguf", redundant_head=True), "qwen3")


def test_a_stored_head_wins_over_tying(copy_of, assert_matches):
    folder = copy_of("llama")
    edit_json(folder / "config.json", tie_word_embeddings=True)
    assert_matches(folder, "llama")


def test_gpt2_as_first_published(copy_of, assert_matches):
    def no_prefix_and_stored_masks(tensors):
        for name in list(tensors):
            tensors[name.removeprefix("transformer.")] = tensors.pop(name).float()
        tensors["h.0.attn.bias"] = torch.ones(1, 1, 8, 8).tril()

    edit_tensors(folder := copy_of("gpt2"), no_prefix_and_stored_masks)
    assert_matches(folder, "gpt2")


def test_keys_and_values_of_a_layer_with_a_donor_are_skipped(copy_of, assert_matches):
    def add_leftovers(tensors):
        for part in ("k_proj", "v_proj", "k_norm"):
            name = f"model.layers.{{}}.self_attn.{part}.weight"
            tensors[name.format(4)] = tensors[name.format(0)].clone()

    edit_tensors(folder := copy_of("gemma4_donors"), add_leftovers)
    assert_matches(folder, "gemma4_donors")


@pytest.mark.parametrize("inputs_first", [False, True])
def test_qwen3_vls_experts_in_either_layout(inputs_first, tiny, copy_of, assert_matches):
    def lay_out(tensors):
        for name, weight in tiny("qwen3_vl_moe").weights.items():
            if ".experts." in name:
                assert name in tensors
                tensors[name] = (weight.mT if inputs_first else weight).contiguous()

    edit_tensors(folder := copy_of("qwen3_vl_moe"), lay_out)
    assert_matches(folder, "qwen3_vl_moe")


def test_an_unused_tensor_gets_a_warning(copy_of, try_to_run):
    edit_tensors(folder := copy_of("llama"), lambda t: t.update(stray=torch.ones(3)))
    done = try_to_run(folder)
    assert done.returncode == 0 and "stray" in done.stderr


@pytest.mark.parametrize("source", ["generation_config", "config", "tokenizer_config"])
def test_stops_at_an_eos_from_any_file(source, copy_of, command):
    folder = copy_of("llama")
    line = ["run", folder, TEXT, "--raw", "--temperature", 0, "--max-tokens", 12, "--device", "cpu"]
    free = command.json(*line)["tokens"]
    stop = next(token for i, token in enumerate(free) if i >= 3 and token not in free[:i])
    changes = {
        "generation_config": {"eos_token_id": [300, stop]},
        "config": {"eos_token_id": stop},
        "tokenizer_config": {"eos_token": make_tokenizer().id_to_token(stop)},
    }
    edit_json(folder / f"{source}.json", **changes[source])
    stopped = command.json(*line)
    assert stopped["finish_reason"] == "stop"
    assert [token for token in stopped["tokens"] if token != stop] == free[: free.index(stop)]


def assert_refused(done, *words):
    assert done.returncode == 1 and done.stdout == ""
    assert all(word in done.stderr for word in words), done.stderr


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("llama", "lm_head.weight"),
        ("llama", "model.layers.1.mlp.up_proj.weight"),
        ("llama_odd_sizes", "model.layers.1.self_attn.o_proj.bias"),
        ("qwen2_yarn", "model.layers.0.self_attn.k_proj.bias"),
        ("phi3_window", "model.layers.1.self_attn.qkv_proj.weight"),
        ("qwen3", "model.layers.1.self_attn.q_norm.weight"),
        ("gpt2", "transformer.wpe.weight"),
        ("bloom", "transformer.word_embeddings_layernorm.bias"),
        ("gpt_oss", "model.layers.1.self_attn.sinks"),
        ("gemma4_donors", "model.layers.5.layer_scalar"),
        ("gemma4_donors", "model.embed_tokens_per_layer.weight"),
        ("gemma4_experts", "model.layers.2.router.per_expert_scale"),
    ],
)
def test_a_missing_or_misshapen_weight_is_named(name, tensor, copy_of, try_to_run):
    folder, short_name = copy_of(name), tensor.removeprefix("model.").removeprefix("transformer.")
    edit_tensors(folder, lambda t: t.update({tensor: torch.cat([t[tensor]] * 2)}))
    assert_refused(try_to_run(folder), short_name, "shape")
    edit_tensors(folder, lambda t: t.pop(tensor))
    assert_refused(try_to_run(folder), short_name, "missing")


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("llama", "blk.1.attn_v.weight"),
        ("llama_odd_sizes", "blk.0.attn_q.bias"),
        ("llama_odd_sizes", "blk.0.ffn_up.bias"),
        ("gemma4_donors", "rope_freqs.weight"),
        ("gemma4_donors", "blk.1.attn_v.weight"),
        ("gemma4_experts", "blk.0.ffn_gate_inp.weight"),
    ],
)
def test_a_weight_missing_from_a_gguf_has_its_gguf_name(name, tensor, tiny, try_to_run, tmp_path):
    """Among these are tensors whose presence stands for a setting."""
    path = tiny(name).write_gguf(tmp_path / "m.gguf", without=tensor)
    assert_refused(try_to_run(path), tensor, "missing")


def rope(**scaling):
    return {"rope_scaling": scaling}


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("llama", {"model_type": "mamba"}, "mamba"),
        ("llama", {"hidden_size": 128}, "embed_tokens"),
        ("llama", {"vocab_size": 2**40}, "vocab_size"),
        ("llama", {"num_hidden_layers": 3}, "layers.2"),
        ("llama", {"num_attention_heads": 2**24, "head_dim": 512}, "q_proj"),
        ("llama", {"num_key_value_heads": 3}, "num_key_value_heads"),
        ("llama", {"head_dim": 1024}, "head_dim"),
        ("llama", {"num_attention_heads": 64, "num_key_value_heads": 32}, "head_dim"),
        ("llama", {"hidden_act": "mish"}, "mish"),
        ("llama", {"rms_norm_eps": -1}, "rms_norm_eps"),
        ("llama", {"rms_norm_eps": 1e300}, "rms_norm_eps"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("llama", {"rope_theta": 1}, "rope_theta"),
        ("llama", {"partial_rotary_factor": 0}, "partial_rotary_factor"),
        ("llama", {"partial_rotary_factor": 1.5}, "partial_rotary_factor"),
        ("llama", rope(type="dynamic", factor=2), "dynamic"),
        ("llama", rope(rope_type="longrope"), "longrope"),
        ("llama", rope(type="linear"), "factor"),
        ("llama", rope(type="linear", factor=0), "factor"),
        ("llama", rope(type="linear", factor=1e-37), "factor"),
        ("llama", rope(rope_type="llama3", factor=8), "low_freq_factor"),
        ("llama", rope(**YARN, beta_fast=0.5), "beta_fast"),
        ("llama", {"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}, "per_layer_config"),
        ("mistral_window", {"sliding_window": -4}, "sliding_window"),
        ("qwen3", {"layer_types": [FULL, "linear_attention"]}, "linear_attention"),
        ("qwen3_moe", {"num_experts_per_tok": 8}, "num_experts_per_tok"),
        ("qwen3_moe", {"decoder_sparse_step": 0}, "decoder_sparse_step"),
        ("qwen3_5", {"linear_num_key_heads": 4}, "linear_num_key_heads"),
        ("qwen3_5", {"linear_value_head_dim": 16}, "linear_attn"),
        ("qwen3_5", {"linear_conv_kernel_dim": 13}, "linear_conv_kernel_dim"),
        ("qwen3_5", {"hidden_act": "gelu"}, "hidden_act"),
        ("qwen3_next", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("qwen3_next", {"linear_key_head_dim": 16}, "in_proj_qkvz"),
        ("qwen4", {"indexer_kv_heads": 2}, "indexer_kv_heads"),
        ("qwen4", {"indexer_compress_ratio": 3}, "indexer_compress_ratio"),
        ("qwen4", {"output_gate_type": "relu"}, "output_gate_type"),
        ("qwen4_exp", {"seed": 5}, "layer_multipliers"),
        ("qwen4_exp", {"ple_layer_ids": [0]}, "ple_layer_ids"),
        ("deepseek_v2", {"norm_topk_prob": True}, "norm_topk_prob"),
        ("deepseek_v3", {"scoring_func": "sqrtsoftplus"}, "scoring_func"),
        ("deepseek_v3", {"n_group": 5}, "n_group"),
        ("deepseek_v3", {"moe_layer_freq": 2}, "moe_layer_freq"),
        ("deepseek_v3", {"index_topk": 2048}, "index_topk"),
        ("deepseek_v3", {"v_head_dim": 32}, "kv_b_proj"),
        ("nemotron_h", {"hybrid_override_pattern": "M-*-X"}, "hybrid_override_pattern"),
        ("nemotron_h", {"time_step_limit": [0, 5]}, "time_step_limit"),
        ("granite_hybrid", {"mamba_d_state": 512}, "mamba_d_state"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        ("gpt2", {"n_head": 5}, "num_attention_heads"),
        ("gpt2", {"n_positions": 1024}, "wpe"),
        ("gemma2", {"attn_logit_softcapping": -1}, "attn_logit_softcapping"),
        ("gemma3", {"attn_logit_softcapping": 50}, "attn_logit_softcapping"),
        ("gemma2", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma4_donors", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4_donors", {"num_kv_shared_layers": 6}, "num_kv_shared_layers"),
        ("gemma4_donors", {"num_kv_shared_layers": 5}, "num_kv_shared_layers"),
        ("gemma4_experts", {"per_layer_config": {"0": {"sliding_window": 8}}}, "per_layer_config"),
    ],
)
def test_a_config_that_cannot_run_is_refused_by_name(name, changes, cause, copy_of, try_to_run):
    edit_json((folder := copy_of(name)) / "config.json", **changes)
    assert_refused(try_to_run(folder), cause)


def test_learned_positions_bound_the_context(tiny, command):
    assert_refused(command.run("run", tiny("gpt2").saved, "ab", "--raw", "--context", 300), "256")


def test_yarn_stretches_the_context(copy_of, command):
    edit_json((folder := copy_of("qwen2_yarn")) / "config.json", max_position_embeddings=64)
    assert command.json("inspect", folder)["context_length"] == 64 * YARN["factor"]


@pytest.mark.parametrize("form", ["saved", "gguf"])
def test_longrope_takes_its_short_factors_for_a_short_context(form, tiny, evaluate):
    source = tiny("phi3_longrope")
    result = evaluate(getattr(source, form), TEXT[:60], "reference", "--context", 64)
    wanted = logprobs(source.model(), result["tokens"])
    np.testing.assert_allclose(result["logprobs"], wanted, atol=REFERENCE_LIMIT, rtol=0)


YARN_GAIN = 1 + 0.1 * np.log(YARN["factor"])


@pytest.mark.parametrize(
    ("key", "sort_keys", "gain"),
    [
        ("yarn_attn_factor", False, 0.878 * YARN_GAIN),
        ("attn_factor", False, 0.878 * YARN_GAIN),
        ("yarn_attn_factor", True, 0.878),  # as lanner's first release wrote it
    ],
)
def test_yarns_gain_in_a_gguf(key, sort_keys, gain, tiny, assert_matches, command, tmp_path):
    source, keys = tiny("qwen2_yarn"), {f"rope.scaling.{key}": 0.878}
    path = source.write_gguf(tmp_path / "m.gguf", keys=keys, sort_keys=sort_keys)
    config = source.variant.config | rope(**YARN, attention_factor=float(gain))
    model = instantiate(config, torch.float32)
    model.load_state_dict(source.weights)
    assert_matches(path, "qwen2_yarn", model)

    command.json("quantize", path, tmp_path / "q8.gguf", "--to", "q8_0")
    fields = gguf.GGUFReader(tmp_path / "q8.gguf").fields
    assert fields["qwen2.rope.scaling.attn_factor"].contents() == pytest.approx(gain / YARN_GAIN)
    assert "qwen2.rope.scaling.yarn_attn_factor" not in fields


def test_yarns_gain_survives_quantizing(copy_of, command, evaluate, tmp_path):
    edit_json(
        (folder := copy_of("qwen2_yarn")) / "config.json", **rope(**YARN, attention_factor=0.878)
    )
    command.json("quantize", folder, tmp_path / "m.gguf", "--to", "q8_0")
    at_load = evaluate(folder, TEXT, "reference", "--quantize", "q8_0")
    written = evaluate(tmp_path / "m.gguf", TEXT, "reference")
    np.testing.assert_allclose(written["logprobs"], at_load["logprobs"], rtol=0, atol=1e-4)
