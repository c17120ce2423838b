"""Prefixes that come back from host memory or the disk give the bits that computing them gives."""

import os
import resource
import shutil
import stat
import subprocess
from random import Random

import pytest
from models.drafters.tiny_heads import HEADS, make_head
from models.test_vision_serving import ENCODED, A, B, bits, cached, reply, user
from server.live_server import LiveServer, wait_for
from toy_model import toy_weights, write_toy_model

COMPLETIONS = "/v1/completions"
LENGTH = 200  # of a prompt; 192 tokens of it are whole pages on every device
REUSED = 192
SMALL = ["--deterministic", "--threads", 1, "--context", 320, "--max-batch", 1]
ON_CPU = [*SMALL, "--device", "cpu"]


def prompt_of(seed, length=LENGTH):
    return Random(seed).choices(range(10, 200), k=length)


def ask(server, prompt, headers=None, **fields):
    """The answer with its logprobs, and how much of the prompt was not computed."""
    request = {"prompt": prompt, "max_tokens": 3, "seed": 1, "logprobs": 3, "ignore_eos": True}
    reply = server.json(COMPLETIONS, request | fields, headers)
    return reply["choices"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def page_files(folder):
    return sorted(folder.glob("lanner-pages/" + "?" * 64))


def check_eviction_and_restart(lanner, tmp_path, *options):
    longer = prompt_of(0) + prompt_of(9, 70)
    with LiveServer(lanner, *options, "--no-prefix-cache") as server:
        expected = [ask(server, prompt)[0] for prompt in (prompt_of(0), longer)]
    with LiveServer(lanner, *options, "--kv-disk", tmp_path) as server:
        assert ask(server, prompt_of(0)) == (expected[0], 0)
        for seed in range(1, 12):  # more than the pages and the state slots hold
            assert ask(server, prompt_of(seed))[1] == 0
        assert ask(server, prompt_of(0)) == (expected[0], REUSED)
    with LiveServer(lanner, *options, "--kv-disk", tmp_path) as server:
        assert ask(server, longer) == (expected[1], REUSED)
        assert ask(server, prompt_of(11))[1] == REUSED


# Full attention; windows with shared caches; recurrent state; latents; keys of blocks; a scan.
CACHES = [("llama", "q8"), ("gemma4_donors", "f16"), ("qwen3_5", "f32"), ("deepseek_v3", "fp8")]
MORE_CACHES = [("llama", "fp8"), ("glm4_moe_lite", "bf16"), ("qwen4", "q8"), ("nemotron_h", "f16")]


@pytest.mark.parametrize(
    "family, kv_type", [*CACHES, *(pytest.param(*c, marks=pytest.mark.long) for c in MORE_CACHES)]
)
def test_the_same_bits_after_eviction_and_after_a_restart(
    lanner, tiny, device, tmp_path, family, kv_type
):
    options = [tiny(family).saved, *SMALL, "--device", device, "--kv-type", kv_type]
    check_eviction_and_restart(lanner, tmp_path, *options)


@pytest.mark.long
@pytest.mark.usefixtures("lavapipe")
@pytest.mark.parametrize("family, kv_type", CACHES)
def test_on_an_emulated_gpu(lanner, tiny, tmp_path, family, kv_type):
    options = [tiny(family).saved, *SMALL, "--device", "vulkan", "--kv-type", kv_type]
    check_eviction_and_restart(lanner, tmp_path, *options)


@pytest.mark.parametrize(
    "name", ["mtp", *(pytest.param(n, marks=pytest.mark.long) for n in HEADS if n != "mtp")]
)
def test_a_draft_head_guesses_as_well_from_stored_pages(lanner, tmp_path, name):
    model, head = make_head(name, tmp_path, for_engine=True).files("safetensors")
    options = [model, *ON_CPU, "--draft", head, "--kv-disk", tmp_path]

    def restart():
        with LiveServer(lanner, *options) as server:
            choices, reused = ask(server, prompt_of(0), max_tokens=40, temperature=2)
            totals = [f"vllm:spec_decode_num_{kind}_tokens_total" for kind in ("draft", "accepted")]
            return choices, [server.metrics()[total] for total in totals], reused

    (choices, counts, _), (again, later_counts, reused) = restart(), restart()
    assert counts[0] > 0 and (again, later_counts) == (choices, counts) and reused >= REUSED - 32


@pytest.mark.parametrize("name", ["qwen3_5", pytest.param("gemma3", marks=pytest.mark.long)])
def test_pages_with_an_image_come_back_only_for_that_image(lanner, seer, tmp_path, name):
    def restart(*images):
        with LiveServer(lanner, seer(name).folder, *ON_CPU, "--kv-disk", tmp_path) as server:
            chats = [[user("look: ", image, "what is it? " * 9)] for image in images]
            answers = [reply(server, chat, max_tokens=4) for chat in chats]
            return [(bits(a), cached(a)) for a in answers], server.metrics()[ENCODED]

    [(first, _)], _ = restart(A)
    [(again, reused), (other, foreign)], encoded = restart(A, B)
    assert again == first != other and reused >= 96 and (foreign, encoded) == (0, 1)


def test_host_memory_is_bounded_and_outlasts_an_unload(lanner, toy):
    models = [f"a={toy}", f"b={toy}", "--max-models", 1]
    with LiveServer(
        lanner, *models, *ON_CPU, "--kv-type", "f32", "--kv-host-memory", "400K"
    ) as server:
        first, _ = ask(server, prompt_of(0), model="a")
        ask(server, prompt_of(1), model="b")
        assert ask(server, prompt_of(0), model="a") == (first, REUSED)
        for seed in range(2, 12):
            ask(server, prompt_of(seed), model="a")
        assert ask(server, prompt_of(0), model="a") == (first, 0)


def test_the_folder_is_private_bounded_and_for_one_process(lanner, toy, tmp_path):
    (mine := tmp_path / "notes").write_text("not lanner's")
    options = [toy, *ON_CPU, "--kv-disk", tmp_path, "--kv-disk-size", "400K"]
    with LiveServer(lanner, *options) as server:
        for seed in range(12):
            ask(server, prompt_of(seed))
        command = [lanner, "serve", *map(str, options), "--port", "0"]
        second = subprocess.run(command, capture_output=True, text=True, timeout=60)
        assert second.returncode == 1 and "is in use" in second.stderr
    files = page_files(tmp_path)
    assert 200 << 10 < sum(file.stat().st_size for file in files) <= 400 << 10
    assert {stat.S_IMODE(file.stat().st_mode) for file in files} == {0o600}
    assert stat.S_IMODE(files[0].parent.stat().st_mode) == 0o700 and mine.exists()
    with LiveServer(lanner, *options) as server:
        assert [ask(server, prompt_of(seed))[1] for seed in (11, 0)] == [REUSED, 0]


def flip_a_bit(files):
    data = bytearray(files[0].read_bytes())
    data[len(data) // 2] ^= 1
    files[0].write_bytes(data)


def swap_two(files):
    first, second = (file.read_bytes() for file in files[:2])
    files[0].write_bytes(second)
    files[1].write_bytes(first)


@pytest.mark.parametrize("damage", [flip_a_bit, swap_two, lambda files: os.truncate(files[0], 100)])
def test_a_damaged_file_is_a_miss_and_is_replaced(lanner, toy, tmp_path, damage):
    def ask_once():
        with LiveServer(lanner, toy, *ON_CPU, "--kv-disk", tmp_path) as server:
            return ask(server, prompt_of(0))

    expected, _ = ask_once()
    damage(page_files(tmp_path))
    assert [ask_once(), ask_once()] == [(expected, 0), (expected, REUSED)]


def test_nothing_foreign_is_reused(lanner, toy, tmp_path):
    model = shutil.copytree(toy, tmp_path / "model")
    keys = ["--api-key", "a", "--api-key", "b"]

    def reused(*options, key="a", **fields):
        with LiveServer(lanner, model, *ON_CPU, *keys, "--kv-disk", tmp_path, *options) as server:
            return ask(server, prompt_of(0), {"x-api-key": key}, **fields)[1]

    assert [reused(), reused(key="b"), reused(cache_salt="s")] == [0, 0, 0]
    assert [reused("--kv-type", "q8"), reused("--quantize", "q8_0")] == [0, 0]
    assert reused("--threads", 2, "--context", 640) == REUSED
    # Other weights in the same file, with the same size and date.
    weights = model / "model.safetensors"
    before = weights.stat()
    other = write_toy_model(tmp_path / "other", weights=toy_weights(scale=0.1))
    weights.write_bytes((other / weights.name).read_bytes())
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert reused() == 0


def test_a_full_disk_only_loses_pages(lanner, toy, tmp_path):
    (script := tmp_path / "ignoring").write_text(f'#!/bin/sh\ntrap "" XFSZ\nexec "{lanner}" "$@"\n')
    script.chmod(0o755)
    with LiveServer(script, toy, *ON_CPU, "--kv-disk", tmp_path) as server:
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (4096, 4096))
        ask(server, prompt_of(0))
        wait_for(lambda: "pages are not being kept" in server.log)
        assert ask(server, prompt_of(0))[1] == REUSED
    assert [file.name for file in (tmp_path / "lanner-pages").iterdir()] == ["lock"]
