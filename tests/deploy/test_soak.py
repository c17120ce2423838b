"""Bursts of good, cancelled and malformed requests. The server is measured at rest between them."""

import os
import re
import statistics
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from random import Random

import pytest
from deploy.soak_requests import COMPLETIONS, CONTEXT, KINDS, repeated_request, send_large_body
from server.live_server import LiveServer, wait_for
from toy_model import CHATML, write_toy_model

SOAK_SECONDS = float(os.environ.get("LANNER_SOAK_SECONDS", 20 * 60))
CLIENTS = 16
BURST_REQUESTS, BURST_SECONDS = 200, 5
MAX_GROWTH_KIB = 1024
MAX_MASK_THREADS = 32  # the engine starts them as grammars need them, and keeps them
# The pool is small enough that requests are preempted.
OPTIONS = f"--device cpu --threads 1 --context {CONTEXT} --kv-memory 160K --max-batch 12".split()
OPTIONS += ["--response-memory", "64K"]
TEMPLATE = "{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}{# <tool_call> #}"
MIX = [(kind, send) for kind, senders in KINDS.items() for send in senders]


def status_of(server, field):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.search(rf"{field}:\s*(\d+)", status)[1])


def threads_and_files(server):
    return status_of(server, "Threads"), len(os.listdir(f"/proc/{server.process.pid}/fd"))


def is_at_rest(server):
    (threads, files), (first_threads, first_files) = threads_and_files(server), server.at_rest
    return threads <= first_threads + MAX_MASK_THREADS and files == first_files


@pytest.fixture
def server(lanner, tmp_path):
    model = write_toy_model(tmp_path, template=TEMPLATE + CHATML)
    with LiveServer(lanner, model, *OPTIONS) as server:
        server.at_rest = threads_and_files(server)
        answers = [server.json(COMPLETIONS, repeated_request(seed)) for seed in range(32)]
        server.first_answers = [answer["choices"] for answer in answers]
        yield server


def burst(server, number):
    """Counts its requests by kind. Every page, thread and file must be given back after it."""

    def send_one(index):
        random = Random(number * BURST_REQUESTS + index)
        kind, send = MIX[index % len(MIX)]
        send(server, random)
        return kind

    order = Random(number).sample(range(BURST_REQUESTS), BURST_REQUESTS)
    with ThreadPoolExecutor(CLIENTS) as pool:
        sent = Counter(pool.map(send_one, order))
    server.wait_until_idle()
    wait_for(lambda: is_at_rest(server))
    assert not [name for name in server.metrics() if 'status="5' in name]
    return sent


def test_one_burst(server):
    before = server.metrics()["vllm:prefix_cache_hits_total"]
    burst(server, 0)
    assert server.metrics()["vllm:prefix_cache_hits_total"] > before
    assert server.metrics()["vllm:num_preemptions_total"] > 0


def test_the_memory_of_large_requests_is_given_back(server):
    before = status_of(server, "VmRSS")
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda seed: send_large_body(server, Random(seed)), range(12)))
    assert status_of(server, "VmHWM") > before + 20_000
    wait_for(lambda: status_of(server, "VmRSS") < before + 10_000)


@pytest.mark.long
def test_memory_stays_flat(server):
    sent, resident_kib = Counter(), []
    end = time.monotonic() + SOAK_SECONDS
    while (began := time.monotonic()) < end:
        sent += burst(server, len(resident_kib))
        time.sleep(max(0, began + BURST_SECONDS - time.monotonic()))
        # Without the pages of files, whose eviction could hide a leak.
        resident_kib.append(status_of(server, "RssAnon"))

    size = len(resident_kib) / 4
    quarters = [resident_kib[round(i * size) : round((i + 1) * size)] for i in range(4)]
    medians = [statistics.median(quarter) for quarter in quarters]
    preemptions = server.metrics()["vllm:num_preemptions_total"]
    print(f"{dict(sent)}, {preemptions:.0f} preemptions; median resident KiB by quarter: {medians}")
    assert medians[3] - medians[1] < MAX_GROWTH_KIB, resident_kib  # caches fill in the first
