"""--gpu-memory, on lavapipe and on each GPU that is present."""

import subprocess

import pytest
from models.comparison import random_text
from models.variants import WINDOW

KV_BYTES = 8 << 20
FIXED = ["--context", 256, "--max-batch", 1, "--kv-memory", KV_BYTES]


@pytest.fixture(params=["lavapipe", "cuda", "vulkan"])
def gpu(request):
    if request.param == "lavapipe":
        request.getfixturevalue("lavapipe")
        return "vulkan"
    if request.param not in request.getfixturevalue("present"):
        pytest.skip(f"`lanner devices` lists no {request.param} device")
    return request.param


@pytest.fixture
def in_order(monkeypatch):
    """Room for streaming moves more experts, and a second layout of the weights repeats a split.
    With either, placements would not follow each other in order."""
    monkeypatch.setenv("LANNER_COMPACT_WEIGHTS", "1")
    monkeypatch.setenv("LANNER_STREAM_ROWS", "0")


def splits(command, model, gpu, *more):
    """Each size is a little less than what the placement before it takes."""
    size = 1 << 30
    for _ in range(50):
        options = ["--device", gpu, *FIXED, "--gpu-memory", size, *more]
        if command.run("inspect", model, *options).returncode != 0:
            return
        plan = command.json("inspect", model, *options)
        memory = plan["memory"]
        taken = memory["weight_bytes"] + memory["scratch_bytes"] + KV_BYTES
        assert memory["kv_bytes"] <= KV_BYTES and taken <= memory["free_bytes"] <= size
        if plan["on_cpu"]:
            yield size, plan["on_cpu"]
        size -= memory["free_bytes"] - (taken * 32 // 31 - 2)
    pytest.fail("the sizes never reached a refusal")


@pytest.mark.parametrize(
    "name",
    [
        "llama",
        "gpt_oss_mxfp4",
        pytest.param("gemma4_donors", marks=pytest.mark.long),
        pytest.param("qwen3_5_moe", marks=pytest.mark.long),
        pytest.param("deepseek_v3", marks=pytest.mark.long),
        pytest.param("nemotron_h_moe", marks=pytest.mark.long),
        pytest.param("qwen4_exp", marks=pytest.mark.long),
    ],
)
@pytest.mark.usefixtures("in_order")
def test_a_split_model_matches_transformers(name, gpu, command, tiny, evaluate, oracle):
    model = tiny(name).saved
    found = list(splits(command, model, gpu))
    kept = [on_cpu["weight_bytes"] for _, on_cpu in found]
    assert kept == sorted(set(kept)) and found[-1][1]["trailing_layers"] > 0
    has_experts = any(on_cpu["expert_layers"] and not on_cpu["head"] for _, on_cpu in found)
    assert has_experts == tiny(name).variant.has_experts
    for size, _ in found[1], found[-1]:
        result = evaluate(model, random_text(8 * WINDOW + 5), gpu, *FIXED, "--gpu-memory", size)
        oracle(name, result["tokens"]).check(result["logprobs"], gpu)


@pytest.mark.usefixtures("in_order")
def test_the_split_is_reported(gpu, command, tiny):
    model = tiny("gpt_oss_mxfp4").saved
    size = next(size for size, on_cpu in splits(command, model, gpu) if on_cpu["expert_layers"])
    options = ["--device", gpu, *FIXED, "--gpu-memory", size]
    shown = command.run("inspect", model, *options, "--program").stdout
    assert "the experts of 1 of" in shown and "experts on the CPU" in shown
    assert f"on {gpu}:0:" in shown and "on cpu:" in shown
    done = command.run("bench", model, *options, "--prompt", 9, "--generate", 3, "--profile")
    assert done.returncode == 0 and "cpu: experts" in done.stderr, done.stderr
    assert done.stderr.count(f"does not fit on {gpu}:0, so the CPU keeps the experts of 1") == 1


def streaming(command, model, gpu):
    """The last layer may run only on the rows that want logits, so it takes two."""
    found = splits(command, model, gpu)
    size = next(size for size, on in found if on["streams_experts"] and on["expert_layers"] > 1)
    return [*FIXED, "--gpu-memory", size]


@pytest.mark.parametrize(
    "name",
    [
        "gpt_oss_mxfp4",
        pytest.param("qwen3_5_moe", marks=pytest.mark.long),
        pytest.param("deepseek_v3", marks=pytest.mark.long),
        pytest.param("nemotron_h_moe", marks=pytest.mark.long),
        pytest.param("qwen4_exp", marks=pytest.mark.long),
    ],
)
def test_streamed_experts_match_transformers(
    name, gpu, command, tiny, evaluate, oracle, monkeypatch
):
    monkeypatch.setenv("LANNER_STREAM_ROWS", "16")
    model = tiny(name).saved
    result = evaluate(model, random_text(8 * WINDOW + 5), gpu, *streaming(command, model, gpu))
    oracle(name, result["tokens"]).check(result["logprobs"], gpu)


def test_what_chooses_streaming(gpu, command, tiny, monkeypatch):
    model = tiny("gpt_oss_mxfp4").saved
    options = ["--device", gpu, *streaming(command, model, gpu)]
    assert "long prompts stream" in command.run("inspect", model, *options).stdout
    exact = command.json("inspect", model, *options, "--deterministic")
    assert not exact["on_cpu"]["streams_experts"]

    def profile():
        done = command.run("bench", model, *options, "--prompt", 40, "--generate", 3, "--profile")
        assert done.returncode == 0, done.stderr
        return done.stderr

    assert " GB/s" in profile().split("the CPU keeps")[1].splitlines()[1]
    for rows, streams in (40, True), (41, False):
        monkeypatch.setenv("LANNER_STREAM_ROWS", str(rows))
        shown = profile()
        assert ("wait for experts" in shown) == streams and "cpu: experts" in shown
    monkeypatch.setenv("LANNER_STREAM_ROWS", "many")
    assert "must be a number of tokens" in command.run("inspect", model, *options).stderr


def test_sizes_that_split_nothing(gpu, command, tiny):
    model = tiny("llama").saved
    for size in "auto", "1T":
        plan = command.json("inspect", model, "--device", gpu, *FIXED, "--gpu-memory", size)
        assert plan["on_cpu"] is None
    done = command.run("inspect", model, "--device", gpu, "--gpu-memory", "1M")
    assert done.returncode != 0 and "even one layer" in done.stderr
    assert "--gpu-memory is 1" in done.stderr
    assert "must be a size" in command.run("inspect", model, "--gpu-memory", "half").stderr
    done = command.run("inspect", model, "--device", "cpu", "--gpu-memory", "1M")
    assert done.returncode == 0 and "no effect" in done.stderr


@pytest.mark.long
@pytest.mark.usefixtures("lavapipe")
def test_every_placement_of_toy_models_on_lavapipe(bin_dir):
    cases = "--gtest_filter=*/vulkan_cpu_gpt_oss*:*/vulkan_cpu_hybrid"
    done = subprocess.run([bin_dir / "offload_test", cases], capture_output=True, text=True)
    assert done.returncode == 0 and "PASSED  ] 2 tests" in done.stdout, done.stdout[-4000:]


@pytest.mark.usefixtures("lavapipe")
@pytest.mark.parametrize(
    "formats, plain",
    [("q4_k", "0"), ("iq2_xxs", "1"), pytest.param("*", "0", marks=pytest.mark.long)],
)
def test_streamed_formats_keep_their_bits_on_lavapipe(formats, plain, bin_dir, monkeypatch):
    """A plain device imports no memory, so its pieces pass through a buffer."""
    monkeypatch.setenv("LANNER_VULKAN_PLAIN", plain)
    cases = f"--gtest_filter=StreamedExperts*/vulkan_{formats}"
    done = subprocess.run([bin_dir / "offload_test", cases], capture_output=True, text=True)
    assert done.returncode == 0 and "[       OK ]" in done.stdout, done.stdout[-4000:]
