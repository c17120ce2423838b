"""Draft heads beside the engine's other features. On a GPU they run ahead of the host."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from checkpoint.conftest import Driver
from checkpoint.mock_hub import REPOSITORY
from models.drafters.built_in_heads import Mtp
from models.drafters.separate_heads import Assistant
from models.drafters.test_heads import PENALIZED, answer
from models.drafters.tiny_heads import make_head_for_images
from models.test_offload import FIXED, gpu, splits  # noqa: F401
from models.test_vision_serving import CHATS, bits, reply
from server.live_server import LiveServer

ACCEPTED = "vllm:spec_decode_num_accepted_tokens_total"
HOT = {"max_tokens": 30, "temperature": 12, "seed": 2, "logprobs": 2, "ignore_eos": True}
REQUESTS = [
    HOT | {"prompt": "a" * 50},  # it crosses a page's edge
    HOT | {"prompt": "b", "frequency_penalty": 2, "repetition_penalty": 1.5},
    HOT | {"prompt": "c", "structured_outputs": {"regex": "[ -~]{9}[0-9]{2}"}, "ignore_eos": False},
    HOT | {"prompt": "a" * 50, "n": 2, "stop": list("aeiou")},
    HOT | {"prompt": "d", "temperature": 0, "max_tokens": 8},
]


@pytest.mark.parametrize(
    "name",
    ["mtp", *(pytest.param(n, marks=pytest.mark.long) for n in ("dflash", "dflash2", "assistant"))],
)
def test_a_batch_keeps_its_bits_on_a_gpu(name, gpu, drafting, lanner):  # noqa: F811
    model, draft = drafting(name)
    fixed = [model, "--device", gpu, "--deterministic", "--context", 128, "--max-batch", 4]

    def ask(body):
        return server.json("/v1/completions", body)["choices"]

    with LiveServer(lanner, *fixed, "--draft", "none") as server, ThreadPoolExecutor(5) as pool:
        expected = list(pool.map(ask, REQUESTS))
    with LiveServer(lanner, *fixed, "--draft", draft) as server, ThreadPoolExecutor(5) as pool:
        for body, wanted in zip(REQUESTS[:3], expected, strict=False):
            before = server.metrics()[ACCEPTED]
            assert ask(body) == wanted
            assert server.metrics()[ACCEPTED] > before or name == "dflash2"
        assert list(pool.map(ask, REQUESTS)) == expected


@pytest.mark.parametrize("device", ["cpu", "cuda", "vulkan"], indirect=True)
@pytest.mark.parametrize("kind, name", [(Mtp, "qwen3_5"), (Assistant, "gemma4_donors")])
def test_a_reply_to_images_keeps_its_bits(kind, name, device, lanner, tmp_path):
    model, draft = make_head_for_images(kind, name, tmp_path)
    fixed = [model, "--device", device, "--deterministic", "--context", 320]
    with LiveServer(lanner, *fixed, "--draft", "none") as server:
        expected = [bits(reply(server, chat)) for chat in CHATS[:4]]
    with LiveServer(lanner, *fixed, "--draft", draft, "--prefill-chunk", 13) as server:
        for chat, wanted in zip(CHATS, expected, strict=False):
            before = server.metrics()[ACCEPTED]
            assert bits(reply(server, chat)) == wanted
            assert server.metrics()[ACCEPTED] > before


@pytest.mark.long
def test_a_split_model_keeps_a_head_that_is_named(gpu, command, drafting):  # noqa: F811
    model, draft = drafting("mtp_glm")
    sizes = [size for size, _ in splits(command, model, gpu)]
    for size, head_on_cpu in (sizes[1], False), (sizes[-3], True):
        options = ["--device", gpu, *FIXED, "--gpu-memory", size]
        done = command.run("run", model, "hi", "--raw", "--max-tokens", 1, *options)
        assert "left out" in done.stderr and "name it with --draft" in done.stderr
        plan = command.json("inspect", model, *options, "--draft", draft)
        assert plan["draft_head"] == "MTP" and plan["on_cpu"]["head"] == head_on_cpu
        assert answer(command, model, draft, *options, *PENALIZED)[2] > 10


def test_a_head_that_nobody_named_yields_to_a_small_cache(command, drafting):
    line = ["run", drafting("mtp")[0], "hi", "--raw", "--max-tokens", 1, "--device", "cpu", *FIXED]
    done = command.run(*line)
    assert done.returncode == 0 and "left out" in done.stderr
    assert "is too small" in command.run(*line, "--draft", "mtp").stderr


@pytest.fixture
def cli(lanner, hub, tmp_path):
    return Driver(lanner, tmp_path, hub)


def test_a_head_that_is_named_comes_from_the_hub(hub, cli, head):
    model, folder = head("eagle3").files("safetensors")
    hub.publish(folder)
    assert "EAGLE-3" in cli.run("inspect", model, "--draft", REPOSITORY)
    assert len(hub.downloads()) == 1
    cli.run(
        "run", model, "hi", "--raw", "--max-tokens", 4, "--draft", REPOSITORY, HF_HUB_OFFLINE="1"
    )
    cli.run("pull", REPOSITORY)
    assert "is a draft head" in cli.error("run", REPOSITORY, "hi")


def test_a_head_beside_a_model_is_downloaded_only_when_asked(hub, cli, head, tmp_path):
    own = head("mtp_experts")
    lone = own.write_lone_gguf(tmp_path / "lone.gguf")
    hub.files = {"t-F16.gguf": own.tiny.gguf.read_bytes(), "mtp-t-F32.gguf": lone.read_bytes()}
    cli.run("pull", REPOSITORY)
    assert "MTP" not in cli.run("inspect", REPOSITORY)
    assert {request.name for request in hub.downloads()} == {"t-F16.gguf"}
    assert "MTP" in cli.run("inspect", REPOSITORY, "--draft", f"{REPOSITORY}:mtp-t")
    assert "MTP" in cli.run("inspect", REPOSITORY)
