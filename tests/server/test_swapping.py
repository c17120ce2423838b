"""Sixteen clients, memory for two of four models, adapters for two, and their prefixes on disk."""

import http.client
import json
import os
import re
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from random import Random

import pytest
from server.live_server import LiveServer, wait_for
from toy_model import toy_weights, write_toy_adapter, write_toy_model

SOAK_SECONDS = float(os.environ.get("LANNER_SOAK_SECONDS", 5 * 60))
SOAK_KILLS = max(2, round(SOAK_SECONDS / 10))
CLIENTS, BURST_REQUESTS = 16, 96
MAX_GROWTH_KIB = 2048
NAMES = ["a", "b", "c", "d"]
ADAPTERS = {"a": {"a2": 2, "a4": 4}, "c": {"c3": 3}}  # with their ranks
OPTIONS = "--device cpu --threads 1 --context 4096 --response-memory 64K".split()
CHAT = "/v1/chat/completions"


def request_for(model, seed):
    messages = [{"role": "user", "content": "a shared start " * 4 + str(seed) * 70}]
    return {"model": model, "messages": messages, "seed": seed, "max_tokens": 6, "logprobs": True}


@pytest.fixture(scope="module")
def server(lanner, tmp_path_factory):
    root, names = tmp_path_factory.mktemp("models"), []
    with (root / "lanner.toml").open("w") as config:
        for index, name in enumerate(NAMES):
            model = write_toy_model(root / name, weights=toy_weights(scale=0.1 + index / 20))
            own = ADAPTERS.get(name, {})
            lora = [f"{key}={write_toy_adapter(root / key, rank)}" for key, rank in own.items()]
            config.write(f"[[model]]\nname = '{name}'\nmodel = '{model}'\nlora = {lora}\n")
            names += [name, *own]
    models = ["--config", config.name]
    with LiveServer(lanner, *models, *OPTIONS, "--no-prefix-cache") as roomy:
        cases = [(name, seed) for name in names for seed in range(3)]
        expected = {case: roomy.json(CHAT, request_for(*case))["choices"] for case in cases}
    assert len({json.dumps(choices) for choices in expected.values()}) == len(cases)
    with LiveServer(lanner, *models, *OPTIONS, "--kv-memory", "1M") as lean:
        lean.ollama.generate("a")
        limit = int(2.7 * lean.ollama.ps().models[0].size)
    options = [*models, *OPTIONS, "--memory", limit, "--kv-host-memory", "200K"]
    options += ["--kv-disk-size", "300K"]  # of which the cases need more
    with LiveServer(lanner, *options, "--kv-disk", tmp_path_factory.mktemp("pages")) as server:
        server.expected, server.limit, server.options = expected, limit, options
        server.at_rest = threads_and_files(server)
        yield server


def status_of(server, field):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.search(rf"{field}:\s*(\d+)", status)[1])


def threads_and_files(server):
    return status_of(server, "Threads"), len(os.listdir(f"/proc/{server.process.pid}/fd"))


def send_one(server, random):
    case = random.choice(list(server.expected))
    request, kind = request_for(*case), random.random()
    if kind < 0.1:  # it leaves, perhaps while its model loads
        with closing(server.send(CHAT, request | {"max_tokens": -1, "ignore_eos": True})):
            time.sleep(random.random() / 20)
    elif kind < 0.15:
        server.json("/api/generate", {"model": case[0], "keep_alive": 0})
    elif kind < 0.25:
        server.metrics()
        server.json("/v1/models")
        assert sum(model["size"] for model in server.json("/api/ps")["models"]) <= server.limit
    elif kind < 0.4:
        request |= {"stream": False, "options": {"seed": case[1], "num_predict": 6}}
        reply = server.json("/api/chat", request | {"keep_alive": random.choice([0, "20ms", -1])})
        assert reply["logprobs"] == server.expected[case][0]["logprobs"]["content"]
    else:
        assert server.json(CHAT, request)["choices"] == server.expected[case]


def burst(server, number):
    """Once every model is unloaded after it, each thread and file must have been given back."""
    seeds = range(number * BURST_REQUESTS, (number + 1) * BURST_REQUESTS)
    with ThreadPoolExecutor(CLIENTS) as pool:
        list(pool.map(lambda seed: send_one(server, Random(seed)), seeds))

    def is_at_rest():
        for name in server.loaded():
            server.json("/api/generate", {"model": name, "keep_alive": 0})
        time.sleep(0.05)
        return threads_and_files(server) == server.at_rest

    wait_for(is_at_rest)
    assert not [name for name in server.metrics() if 'status="5' in name]


def count_loads(server):
    return sum(server.metrics(name).get("lanner:model_loads_total", 0) for name in NAMES)


def test_one_burst(server):
    burst(server, 0)
    assert count_loads(server) > len(NAMES)


def test_the_load_tool(server):
    tool = [sys.executable, Path(__file__).parents[2] / "tools" / "serve_load.py", server.port]
    tool += "--users 3 --rounds 2 --prompt 8 --generate 5 --history 64 --vocabulary 256".split()
    summary = json.loads(subprocess.check_output([*tool, "--model", "a", "--processes", "2"]))
    assert summary["output_tokens"] == 3 * 2 * 5
    assert summary["cached_share"] == round(64 / (72 + 80), 2)  # whole pages of the first prompt
    unknown = subprocess.run([*tool, "--model", "absent"], capture_output=True, text=True)
    assert unknown.returncode == 1 and "not found" in unknown.stderr


@pytest.mark.parametrize("kills", [2, pytest.param(SOAK_KILLS, marks=pytest.mark.long, id="many")])
def test_no_answer_is_wrong_after_a_kill(lanner, server, tmp_path, kills):
    def send_until_killed(victim, random):
        while True:
            case = random.choice(list(server.expected))
            try:
                reply = victim.json(CHAT, request_for(*case))
            except (OSError, http.client.HTTPException):
                assert victim.is_doomed
                return
            assert reply["choices"] == server.expected[case]
            victim.cached.append(reply["usage"]["prompt_tokens_details"]["cached_tokens"])

    reused = 0
    for kill in range(kills):
        victim = LiveServer(lanner, *server.options, "--kv-disk", tmp_path).__enter__()
        victim.cached, victim.is_doomed = [], False
        with ThreadPoolExecutor(CLIENTS) as pool:
            seeds = range(kill * CLIENTS, (kill + 1) * CLIENTS)
            clients = [pool.submit(send_until_killed, victim, Random(seed)) for seed in seeds]
            try:
                wait_for(lambda v=victim, c=clients: len(v.cached) > 40 or any(x.done() for x in c))
            finally:
                victim.is_doomed = True
                victim.process.kill()
        for client in clients:
            client.result()
        victim.process.wait()
        assert "Sanitizer" not in victim.log, victim.log[-20000:]
        reused += sum(victim.cached)
    assert reused > 0 and sum(file.stat().st_size for file in tmp_path.glob("*/*")) <= 300 << 10


@pytest.mark.long
def test_swapping_leaks_nothing(server, bin_dir):
    resident_kib, end = [], time.monotonic() + SOAK_SECONDS
    while time.monotonic() < end or len(resident_kib) < 4:
        burst(server, 1 + len(resident_kib))
        resident_kib.append(status_of(server, "RssAnon"))
    size = len(resident_kib) // 4
    medians = [statistics.median(resident_kib[i * size : (i + 1) * size]) for i in range(4)]
    requests, loads = BURST_REQUESTS * len(resident_kib), count_loads(server)
    print(f"{requests} requests, {loads:.0f} loads; median resident KiB by quarter: {medians}")
    if bin_dir.parent.name != "thread":  # ThreadSanitizer keeps a record of each thread
        assert medians[3] - medians[1] < MAX_GROWTH_KIB, resident_kib
