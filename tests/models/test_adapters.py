"""LoRA adapters against peft, on tiny random models."""

import functools
import json
import shutil

import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType
from models.comparison import Errors, Oracle, logprobs, random_text
from models.test_offload import FIXED, gpu, splits  # noqa: F401 (gpu is a fixture)
from models.test_published_formats import published  # noqa: F401 (a fixture)
from models.tiny_adapters import TinyAdapter
from models.tiny_models import edit_json, make_tokenizer
from models.variants import VARIANTS
from safetensors.torch import load_file, save_file

TEXT = random_text(70)
TOKENS = make_tokenizer().encode(TEXT).ids
# Between them: biases, and matrices that are stored fused, transposed, reordered or shared.
DIVERSE = ["qwen2_yarn", "phi3_window", "gpt2", "bloom", "qwen3_5_moe", "gemma4_donors"]
EVERY = [*DIVERSE, *(pytest.param(n, marks=pytest.mark.long) for n in VARIANTS if n not in DIVERSE)]
SETTINGS = {
    "rslora": {"use_rslora": True, "r": 9, "lora_alpha": 4},
    "patterns": {
        "rank_pattern": {"v_proj": 20, "layers.1.mlp.up_proj": 1},
        "alpha_pattern": {"k_proj": 12, r"^model\.layers\.0\..*(gate|down)_proj": 2, "proj": 99},
    },
    "one_layer": {"target_modules": ["q_proj", "up_proj"], "layers_to_transform": [1]},
    "some_modules": {"target_modules": ["q_proj", "v_proj", "gate_proj"]},
    "head": {"target_modules": ["o_proj", "lm_head"]},
}


@pytest.fixture(scope="module")
def adapter(tiny, tmp_path_factory):
    @functools.cache
    def make(name, settings=None):
        folder = tmp_path_factory.mktemp(name)
        made = TinyAdapter(tiny(name), folder, **SETTINGS.get(settings, {}))
        made.expected = made.oracle(TOKENS)
        return made

    return make


@pytest.fixture
def check(evaluate):
    def check(model, made, device, *options, file=None):
        result = evaluate(model, TEXT, device, "--lora", file or made.folder, *options)
        made.expected.check(result["logprobs"], device)

    return check


@pytest.mark.parametrize("name", EVERY)
def test_matches_peft(name, device, tiny, adapter, check, oracle):
    made = adapter(name)
    assert Errors.between(oracle(name, TOKENS).exact, made.expected.exact).quartile > 0.1
    check(tiny(name).saved, made, device)
    if VARIANTS[name].gguf:
        check(tiny(name).gguf, made, device, "--prefill-chunk", 1)


@pytest.mark.parametrize("settings", SETTINGS)
def test_settings(settings, device, tiny, adapter, check):
    check(tiny("llama").saved, adapter("llama", settings), device)


def test_a_tied_head_changes_and_its_embeddings_do_not(device, tiny, adapter, check):
    check(tiny("llama3_tied").gguf, adapter("llama3_tied", "head"), device)


@pytest.mark.parametrize("form", ["saved", "gguf"])
@pytest.mark.parametrize("name", ["llama", "qwen2_yarn"])
def test_a_gguf_adapter(name, form, tiny, adapter, check):
    check(getattr(tiny(name), form), adapter(name), "reference", file=adapter(name).gguf)


@pytest.mark.parametrize("name", ["qwen2_yarn", "phi3_window", "qwen3_5"])
def test_a_base_whose_inputs_are_reordered(name, adapter, published, evaluate):  # noqa: F811
    base, made = published(name, "gptq_desc_act"), adapter(name)
    exact = logprobs(made.model(base.model(torch.float32)), TOKENS)
    result = evaluate(base.folder, TEXT, "reference", "--lora", made.folder)
    Oracle(exact, exact).check(result["logprobs"], "reference")


def test_a_quantized_base(device, tiny, adapter, evaluate, tmp_path):
    made = adapter("llama")
    path = tiny("llama").write_gguf(tmp_path / "m.gguf", matrix_type=GGMLQuantizationType.Q8_0)
    wanted = evaluate(path, TEXT, "reference", "--lora", made.folder)["logprobs"]
    assert Errors.between(wanted, made.expected.exact).within(made.expected.limits("cpu", times=2))
    got = evaluate(tiny("llama").saved, TEXT, device, "--lora", made.folder, "--quantize", "q8_0")
    errors = Errors.between(got["logprobs"], np.array(wanted))
    assert errors.within(made.expected.limits("cpu", times=2))


@pytest.mark.parametrize("name", ["qwen2_yarn", "qwen3_5_moe"])
def test_tensor_parallel(name, tiny, adapter, check, monkeypatch):
    monkeypatch.setenv("LANNER_COLLECTIVES", "mpi")
    check(tiny(name).saved, adapter(name), "reference", "--tensor-parallel", 2)


def test_offload(gpu, command, tiny, adapter, check):  # noqa: F811
    model, made = tiny("llama").saved, adapter("llama")
    size, on_cpu = list(splits(command, model, gpu, "--lora", made.folder))[-1]
    assert on_cpu["trailing_layers"] > 0
    check(model, made, gpu, *FIXED, "--gpu-memory", size)


def refusal(command, model, adapter):
    done = command.run("run", model, "hi", "--raw", "--device", "cpu", "--lora", adapter)
    assert done.returncode == 1 and not done.stdout
    return done.stderr


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"modules_to_save": ["norm"]}, "modules_to_save"),
        ({"lora_bias": True}, "lora_bias"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights is pissa"),
        ({"trainable_token_indices": [3]}, "trainable_token_indices"),
        ({"alora_invocation_tokens": [3], "task_type": "CAUSAL_LM"}, "alora_invocation_tokens"),
        ({"bias": "all"}, "k_proj.base_layer.bias"),
        ({"target_modules": ["embed_tokens"]}, "embed_tokens"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(settings, named, command, tiny, tmp_path):
    TinyAdapter(tiny("qwen2_yarn"), tmp_path, **settings)
    assert named in refusal(command, tiny("qwen2_yarn").saved, tmp_path)


@pytest.mark.parametrize(
    ("pattern", "shape", "value", "named"),
    [
        ({"(.*)*[xy]": 1}, (2, 2), 1.0, "takes too long"),
        ({}, (2, 2), float("nan"), "v_proj has weights that are not"),
        ({}, (1, 2, 2), 1.0, "v_proj.lora_A.weight has 3 dimensions"),
    ],
)
def test_a_damaged_adapter_is_refused(pattern, shape, value, named, command, tiny, tmp_path):
    module = "base_model.model.model.layers.0.self_attn.v_proj"
    tensors = {f"{module}.lora_{half}.weight": torch.full(shape, value) for half in "AB"}
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 2, "alpha_pattern": pattern}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    assert named in refusal(command, tiny("qwen2_yarn").saved, tmp_path)


def test_a_matrix_that_is_no_plain_product_is_refused(command, tiny, tmp_path):
    TinyAdapter(tiny("deepseek_v3"), tmp_path, target_modules=".*kv_b_proj")
    assert "kv_b_proj" in refusal(command, tiny("deepseek_v3").saved, tmp_path)


def test_a_changed_tower_is_refused_unless_it_is_left_out(command, seer, tmp_path):
    folder, shape = seer("gemma3").folder, {"A": (2, 32), "B": (32, 2)}
    width = load_file(folder / "model.safetensors")
    width = next(w for name, w in width.items() if name.endswith("embed_tokens.weight")).shape[1]
    tensors = {}
    for half in "AB":
        tower = "base_model.model.model.vision_tower.encoder.layers.0.self_attn.q_proj"
        text = "base_model.model.model.language_model.layers.0.mlp.down_proj"
        tensors[f"{tower}.lora_{half}.weight"] = torch.ones(shape[half])
        inner = seer("gemma3").seer.config["text_config"]["intermediate_size"]
        tensors[f"{text}.lora_{half}.weight"] = torch.ones(
            (2, inner) if half == "A" else (width, 2)
        )
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 2}')
    line = ["inspect", folder, "--lora", tmp_path]
    assert "changes the vision tower" in command.run(*line).stderr
    assert command.run(*line, "--no-vision").returncode == 0


def test_an_adapter_of_another_model_is_refused(command, tiny, adapter, tmp_path):
    llama, another = adapter("llama"), "was made for another model"
    assert "has shape" in refusal(command, tiny("llama_odd_sizes").saved, llama.folder)
    assert another in refusal(command, tiny("gpt2").saved, llama.folder)
    assert "architecture is llama" in refusal(command, tiny("qwen2_yarn").saved, llama.gguf)

    # The same widths, and fewer layers.
    shallow = shutil.copytree(adapter("llama", "one_layer").folder, tmp_path / "shallow")
    edit_json(shallow / "adapter_config.json", layers_to_transform=None)
    assert "has nothing for layers.0." in refusal(command, tiny("llama").saved, shallow)

    # New tokens were trained into the head.
    retrained = shutil.copytree(adapter("llama", "head").folder, tmp_path / "retrained")
    tensors = {k: v.clone() for k, v in load_file(retrained / "adapter_model.safetensors").items()}
    tensors["base_model.model.lm_head.base_layer.weight"][7] *= -1
    save_file(tensors, retrained / "adapter_model.safetensors")
    assert "at token 7" in refusal(command, tiny("llama").saved, retrained)


def test_models_and_adapters_are_not_taken_for_each_other(command, tiny, adapter):
    model, made = tiny("llama"), adapter("llama")
    assert "not an adapter's folder" in refusal(command, model.saved, model.saved)
    assert "of no adapter" in refusal(command, model.saved, model.gguf)
    for path in made.folder, made.gguf:
        assert "is an adapter" in command.run("inspect", path).stderr
