"""A request with images keeps its bits however it is batched, chunked, cached or drafted."""

import base64
from concurrent.futures import ThreadPoolExecutor

import pytest
from media.pictures import picture, saved
from models.tiny_vision import ID, SPECIAL
from server.live_server import LiveServer

ENCODED = "lanner:encoded_images_total"
# Rope on a grid with a recurrent state and with an indexer, further features, spans that see
# themselves, many spans.
KINDS = ["qwen3_5", "qwen4_exp", "qwen3_vl", "gemma3", "gemma4", "mistral3"]


def image_part(image, **options):
    data = base64.b64encode(saved(image, **options)).decode()
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}


def user(*parts):
    content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return {"role": "user", "content": content}


def reply(server, messages, status=200, **fields):
    body = {"messages": messages, "max_tokens": 40, "seed": 1, "temperature": 9, "logprobs": True}
    body["logit_bias"] = {ID[token]: -100 for token in SPECIAL}
    return server.json("/v1/chat/completions", body | fields, status=status)


def bits(answer):
    return [entry["logprob"] for entry in answer["choices"][0]["logprobs"]["content"]]


def cached(answer):
    return answer["usage"]["prompt_tokens_details"]["cached_tokens"]


A, B, C = (image_part(picture(83, 70, seed=seed)) for seed in range(3))
LATER = [{"role": "assistant", "content": "a slope, " * 3}, user("and this?", C, "tell")]
CHATS = [
    [user("look: ", A, "what is it?")],
    [user("look: ", B, "what is it?")],
    [user("look: ", A, "what is it?"), *LATER],
    [user(A, B, "compare " * 5)],
    [user("no image at all " * 4)],
]


@pytest.mark.parametrize("device", ["cpu", "cuda", "vulkan"], indirect=True)
@pytest.mark.parametrize("name", KINDS)
def test_same_bits(name, device, seer, lanner):
    fixed = [seer(name).folder, "--device", device, "--deterministic", "--context", 320]
    with LiveServer(lanner, *fixed, "--no-prefix-cache") as server:
        alone = [bits(reply(server, chat)) for chat in CHATS]
    assert alone[0] != alone[1]
    crowded = ["--prefill-chunk", 13, "--draft", "ngram", "--kv-memory", "1G"]
    with LiveServer(lanner, *fixed, *crowded) as server, ThreadPoolExecutor(10) as pool:
        for _ in range(2):
            answers = pool.map(lambda chat: reply(server, chat, n=2), CHATS * 2)
            assert [bits(answer) for answer in answers] == alone * 2
        assert server.metrics()[ENCODED] == 3


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3"])
def test_same_bits_after_preemption(name, seer, lanner, command):
    fixed = [seer(name).folder, "--device", "cpu", "--context", 384]
    least = command.json("inspect", *fixed, "--max-batch", 1)["memory"]["kv_bytes"]
    with LiveServer(lanner, *fixed, "--kv-memory", least, "--max-batch", 8) as server:
        alone = bits(reply(server, CHATS[0], max_tokens=220))
        assert bits(reply(server, CHATS[0], max_tokens=220, n=8)) == alone
        assert server.metrics()["vllm:num_preemptions_total"] > 0
        assert server.metrics()[ENCODED] == 1


def test_the_cache_goes_by_pixels(seer, lanner):
    with LiveServer(lanner, seer("qwen3_vl").folder, "--device", "cpu") as server:

        def ask(part, **fields):
            return reply(server, [user("x" * 56, part, "y" * 40)], **fields)

        image = picture(64, 64)
        first = ask(image_part(image))
        again = ask(image_part(image, compress_level=0))
        assert cached(again) == 160 and bits(again) == bits(first)
        assert server.metrics()[ENCODED] == 1

        # The second page has just two of its rows.
        image.putpixel((63, 63), (1, 2, 3))
        assert cached(ask(image_part(image))) == 32
        assert cached(reply(server, [user("elsewhere", image_part(image))])) == 0
        assert server.metrics()[ENCODED] == 2
        assert cached(ask(image_part(image), cache_salt="other")) == 0
        assert server.metrics()[ENCODED] == 3


def test_a_users_placeholder_stays_text(seer, lanner):
    with LiveServer(lanner, seer("gemma3").folder, "--device", "cpu", "--context", 256) as server:
        lengths = [
            reply(server, [user(text, A, text)])["usage"]["prompt_tokens"]
            for text in ("<start_of_image><image_soft_token>", "x" * 34)
        ]
        assert lengths[0] == lengths[1]
        refusal = reply(server, [user(*[A] * 8)], status=400)
        assert "maximum context length" in refusal["error"]["message"]
