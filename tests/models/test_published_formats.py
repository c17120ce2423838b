"""Models that others quantized, against Transformers on the weights that their decoders give."""

import functools
import itertools
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from checkpoint.model_writers import normal, random_blocks, write_gguf
from checkpoint.quantized_writers import METHODS, compressed, quantize_folder, scheme_of
from gguf import GGMLQuantizationType, GGUFReader
from models.comparison import REFERENCE_LIMIT, Errors, Oracle, logprobs, random_text
from models.test_offload import FIXED, gpu, splits  # noqa: F401 (gpu is a fixture)
from models.test_real_weights import perplexity, pieces
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

TEXT = random_text(150)
# Between them, these have every format, experts, fused matrices, biases and reordered heads.
CASES = [
    ("llama", "fp8_scale_inv"),
    ("qwen2_yarn", "gptq_desc_act"),
    ("phi3_window", "gptq_desc_act"),
    ("qwen3_moe", "awq"),
    ("qwen3_moe", "gptq_desc_act"),
    ("qwen3_moe", "modelopt"),
    ("qwen3_5", "gptq"),
    ("qwen3_5", "gptq_desc_act"),
    ("qwen3", "mixed"),
]


def decoded_model(source, target, tensors):
    shutil.copytree(source, target)
    save_file(tensors, target / "model.safetensors", metadata={"format": "pt"})
    return lambda dtype: AutoModelForCausalLM.from_pretrained(target, dtype=dtype).eval()


class Published:
    def __init__(self, tiny, method, root):
        self.folder, self.has_experts = root / "quantized", tiny.variant.has_experts
        decoded = quantize_folder(tiny.saved, self.folder, METHODS[method], "in_proj_a")
        self.model, self.oracle = decoded_model(tiny.saved, root / "decoded", decoded), None
        self.rounds_inputs = method in ("fp8_scale_inv", "modelopt")

    def check(self, result, device):
        if not self.oracle:
            models = (self.model(dtype) for dtype in (torch.float32, torch.bfloat16))
            self.oracle = Oracle(*(logprobs(m, result["tokens"]) for m in models), self.has_experts)
        # As for a quantized GGUF, 8-bit inputs lose twice what bfloat16 does. A card may round the
        # inputs of these checkpoints to FP8, which has four bits fewer than bfloat16.
        times = 16 if self.rounds_inputs and device == "cuda" else 2
        errors = Errors.between(result["logprobs"], self.oracle.exact)
        assert errors.within(self.oracle.limits(device, times))


@pytest.fixture(scope="session")
def published(tiny, tmp_path_factory):
    return functools.cache(
        lambda name, method: Published(tiny(name), method, tmp_path_factory.mktemp(method))
    )


@pytest.mark.parametrize(
    "device", ["reference", "cpu", "cuda", "cuda_int8", "vulkan"], indirect=True
)
@pytest.mark.parametrize(("name", "method"), CASES)
def test_matches_transformers(name, method, device, published, evaluate):
    model = published(name, method)
    model.check(evaluate(model.folder, TEXT, device), device)


@pytest.mark.parametrize(("name", "method"), [CASES[0], CASES[4], CASES[6]])
def test_a_batch_changes_no_bit(name, method, device, published, evaluate):
    whole, alone = (
        evaluate(published(name, method).folder, TEXT, device, "--deterministic", *options)
        for options in ([], ["--prefill-chunk", 1])
    )
    assert whole["logprobs"] == alone["logprobs"]


@pytest.mark.parametrize(("name", "method"), [CASES[0], CASES[4], CASES[6]])
def test_tensor_parallel(name, method, device, published, evaluate, monkeypatch):
    monkeypatch.setenv("LANNER_COLLECTIVES", "mpi")
    model = published(name, method)
    model.check(evaluate(model.folder, TEXT, device, "--tensor-parallel", 2), device)


@pytest.mark.long
@pytest.mark.parametrize(("name", "method"), [CASES[0], CASES[4]])
def test_offload(name, method, gpu, command, published, evaluate):  # noqa: F811
    model = published(name, method)
    size, _ = list(splits(command, model.folder, gpu))[1]
    model.check(evaluate(model.folder, TEXT, gpu, *FIXED, "--gpu-memory", size), gpu)


def test_an_mlp_needs_no_reordering_of_its_hidden_values(published, command, monkeypatch):
    monkeypatch.setenv("LANNER_CPU", "portable")  # wider vectors pad such small matrices
    folder = published("qwen2_yarn", "gptq_desc_act").folder
    plan = command.json("inspect", folder, "--device", "cpu", "--program")
    assert plan["program"].count("pick_columns") == 2 * 3  # before QKV, O, and gate and up
    totals = plan["formats"]["int4_g32z"]
    assert totals["device_bytes"] == totals["bytes"] < totals["parameters"] * 0.7


def test_gemma_4s_router_scales_apply_once_to_fp8_experts(tiny, evaluate, tmp_path):
    """A GGUF keeps them under the name that an FP8 matrix's scales have."""
    path = tiny("gemma4_experts").gguf
    as_floats, as_fp8 = bytearray(path.read_bytes()), bytearray(path.read_bytes())
    stacks = [t for t in GGUFReader(path).tensors if t.name.endswith("ffn_down_exps.weight")]
    assert stacks and all(t.tensor_type == GGMLQuantizationType.F16 for t in stacks)
    for tensor in stacks:
        codes, at = torch.tensor(tensor.data).to(torch.float8_e4m3fn), tensor.data_offset
        as_floats[at : at + tensor.n_bytes] = codes.half().numpy().tobytes()
        as_fp8[at : at + codes.numel()] = codes.view(torch.uint8).numpy().tobytes()
        as_fp8[tensor.field.offset + sum(part.nbytes for part in tensor.field.parts[:4])] = 43
    results = []
    for contents in (as_floats, as_fp8):
        (tmp_path / "m.gguf").write_bytes(contents)
        results.append(evaluate(tmp_path / "m.gguf", TEXT, "reference")["logprobs"])
    assert results[1] == pytest.approx(results[0], abs=REFERENCE_LIMIT)


def test_compact_weights_take_what_the_file_does(device, command, tmp_path, monkeypatch):
    monkeypatch.setenv("LANNER_COMPACT_WEIGHTS", "1")
    names = (
        "Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4 NVFP4 TQ1_0 TQ2_0"
    )
    names += " Q1_0 IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S"
    kinds = itertools.cycle(GGMLQuantizationType[name] for name in names.split())
    tensors = {"output_norm.weight": normal(2048), "token_embd.weight": normal(16, 2048)}
    for layer in range(4):
        tensors |= {f"blk.{layer}.{part}_norm.weight": normal(2048) for part in ("attn", "ffn")}
        for part in "attn_q attn_k attn_v attn_output ffn_gate ffn_up ffn_down".split():
            kind = next(kinds)
            shape = {"ffn_gate": (4096, 2048), "ffn_up": (4096, 2048), "ffn_down": (2048, 4096)}
            blocks = random_blocks(kind, *shape.get(part, (2048, 2048)))
            tensors[f"blk.{layer}.{part}.weight"] = (blocks, kind)

    def add_keys(writer):
        writer.kv_data[0].clear()
        writer.add_architecture()
        writer.add_block_count(4)
        writer.add_embedding_length(2048)
        writer.add_feed_forward_length(4096)
        writer.add_head_count(16)

    path = write_gguf(tmp_path / "m.gguf", tensors, add_keys=add_keys)
    formats = command.json("inspect", path, "--device", device)["formats"]
    for name in names.lower().split():
        assert formats[name]["device_bytes"] <= 1.05 * formats[name]["bytes"], name


SMOLLM2 = "HuggingFaceTB/SmolLM2-360M-Instruct"


@pytest.fixture(scope="module")
def smollm2():
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(SMOLLM2, allow_patterns=["*.json", "model.safetensors"]))


def check_perplexity(path, model, device, evaluate):
    if device == "reference":
        pytest.skip("too slow for 4,000 tokens")
    results = [evaluate(path, text, device) for text in pieces(5)]
    ours = perplexity([result["logprobs"] for result in results])
    theirs = perplexity([logprobs(model, result["tokens"]) for result in results])
    print(f"perplexity {ours:.4f}, outside {theirs:.4f}")
    assert ours == pytest.approx(theirs, rel=0.01)


@pytest.mark.long
@pytest.mark.parametrize("preset", ["FP8_DYNAMIC", "W4A16"])
def test_compressed_tensors_perplexity(preset, device, smollm2, evaluate, tmp_path):
    method = compressed(scheme_of(preset, **{"group_size": 64} if preset == "W4A16" else {}))
    decoded = quantize_folder(smollm2, tmp_path / "m", method, "none")
    model = decoded_model(smollm2, tmp_path / "decoded", decoded)(torch.float32)
    check_perplexity(tmp_path / "m", model, device, evaluate)


@pytest.mark.long
def test_iq3_s_perplexity(device, smollm2, command, evaluate, tmp_path):
    """Only the MLPs' last matrices have whole blocks of 256, and the others fall back to IQ4_NL."""
    if not shutil.which("llama-quantize"):
        pytest.skip("llama.cpp's llama-quantize is not on the PATH")
    command.json("quantize", smollm2, tmp_path / "q8.gguf", "--to", "q8_0")
    files = [tmp_path / "q8.gguf", tmp_path / "m.gguf"]
    subprocess.run(["llama-quantize", "--allow-requantize", *files, "IQ3_S"], check=True)
    assert "iq3_s" in command.json("inspect", files[1])["formats"]
    model = AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file="m.gguf", dtype=torch.float32)
    check_perplexity(files[1], model.eval(), device, evaluate)


def rounded_to_fp8(values, group, power_of_two=False):
    """With a scale for each `group` columns of a row, of which the last may be short."""
    parts = []
    for part in values.split(group, -1):
        scale = (part.abs().amax(-1, keepdim=True) / 448).clamp_min(2**-100)
        scale = scale.log2().ceil().exp2() if power_of_two else scale
        parts.append((part / scale).to(torch.float8_e4m3fn).float() * scale)
    return torch.cat(parts, -1)


@pytest.mark.long
@torch.no_grad()
def test_fp8_throughout_costs_little(smollm2, monkeypatch):
    """The roundings of `--quantize fp8 --kv-type fp8` on a card with FP8 products, in PyTorch."""
    model = AutoModelForCausalLM.from_pretrained(smollm2, dtype=torch.float32).eval()
    texts = [AutoTokenizer.from_pretrained(smollm2)(text).input_ids for text in pieces(5)]
    exact = perplexity([logprobs(model, tokens) for tokens in texts])

    for name, module in model.model.layers.named_modules():
        if not isinstance(module, torch.nn.Linear):
            continue
        module.weight.copy_(rounded_to_fp8(module.weight, module.in_features))
        module.register_forward_pre_hook(lambda _, inputs: rounded_to_fp8(inputs[0], 128))
        if not name.endswith(("gate_proj", "up_proj")):
            module.register_forward_hook(lambda _, inputs, sums: sums.bfloat16().float())

    attend = torch.nn.functional.scaled_dot_product_attention

    def attend_to_fp8(queries, keys, values, **options):
        cached = (rounded_to_fp8(x, x.shape[-1], power_of_two=True) for x in (keys, values))
        calls.append(1)
        return attend(queries, *cached, **options)

    calls = []
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", attend_to_fp8)
    rounded = perplexity([logprobs(model, tokens) for tokens in texts])
    print(f"perplexity {rounded:.4f}, unrounded {exact:.4f}")
    assert len(calls) == len(texts) * len(model.model.layers)
    assert rounded <= 1.03 * exact
