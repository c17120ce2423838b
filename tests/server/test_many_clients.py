"""Queueing, leaving, shutting down, and what sharing a batch must not change."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from server.live_server import REQUESTS, LiveServer, events, wait_for

COMPLETIONS = "/v1/completions"
ONLY_X = {"logit_bias": {"120": 100}}
ENDLESS = {"prompt": "a", "max_tokens": 10**9, **ONLY_X}
ONE_AT_A_TIME = "--device cpu --threads 1 --context 500000 --max-batch 1 --prefill-chunk 8".split()
SMALL_POOL = "--device cpu --threads 2 --context 256 --max-batch 64 --kv-memory 256K".split()


@pytest.fixture(scope="module")
def narrow(lanner, toy):
    with LiveServer(lanner, toy, *ONE_AT_A_TIME, "--max-waiting", 4) as server:
        yield server


def occupy(server, **fields):
    connection = server.send(COMPLETIONS, ENDLESS | fields)
    wait_for(lambda: server.load()[0] == 1)
    return closing(connection)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("prompt", ["a", "a" * 400_000], ids=["decode", "prefill"])
def test_work_stops_when_its_client_leaves(narrow, stream, prompt):
    left = f'lanner:http_requests_total{{route="{COMPLETIONS}",status="499"}}'
    before = narrow.metrics().get(left, 0)
    with occupy(narrow, stream=stream, prompt=prompt):
        with closing(narrow.send(COMPLETIONS, ENDLESS | {"stream": stream})):
            wait_for(lambda: narrow.load()[:2] == (1, 1))
        wait_for(lambda: narrow.load()[:2] == (1, 0))
    narrow.wait_until_idle()
    wait_for(lambda: narrow.metrics()[left] == before + 2)


def test_queued_streams_are_kept_alive_and_a_full_queue_is_refused(narrow):
    with occupy(narrow):
        queued = [narrow.open(path, body | {"stream": True}) for path, body in REQUESTS.items()]
        for path, body in REQUESTS.items():
            refused = narrow.open(path, body)
            assert (refused.status, refused.headers["Retry-After"]) == (503, "1")
            assert json.load(refused)["error"]["type"] == "overloaded_error"
        chat, completion, response, message = queued
        assert b": keep-alive\n" in chat and b": keep-alive\n" in completion
        assert [next(events(response))[0] for _ in range(3)][-1] == "response.in_progress"
        assert [next(events(message))[0] for _ in range(2)][-1] == "ping"
    assert b"[DONE]" in chat.read() and b"[DONE]" in completion.read()
    assert b"response.completed" in response.read() and b"message_stop" in message.read()


def test_a_client_that_does_not_read_holds_up_nobody(tiny):
    flood = {"prompt": "a", "n": 4, "max_tokens": 4000, "logprobs": 20, "stream": True, **ONLY_X}
    generated = "vllm:generation_tokens_total"
    before = tiny.metrics()[generated]
    with closing(tiny.send(COMPLETIONS, flood)):
        wait_for(lambda: tiny.metrics()[generated] >= before + 16000)  # 12 MB, and none is read
        assert tiny.json(COMPLETIONS, {"prompt": "b", "max_tokens": 1, **ONLY_X})["choices"]


def test_sigterm_lets_open_requests_finish(lanner, toy):
    with LiveServer(lanner, toy, *ONE_AT_A_TIME, "--drain-seconds", 600) as server:
        with occupy(server):
            queued = server.open(COMPLETIONS, ENDLESS | {"max_tokens": 5, "stream": True})
            server.process.terminate()
            wait_for(lambda: server.open("/health").status == 503)
            assert server.open(COMPLETIONS, ENDLESS).status == 503
        assert "".join(data["choices"][0]["text"] for _, data in events(queued)) == "xxxxx"
        server.process.wait(60)


def test_requests_that_outlast_the_drain_end_with_an_error(lanner, toy):
    with LiveServer(lanner, toy, *ONE_AT_A_TIME, "--drain-seconds", 0) as server:
        with occupy(server, prompt="a" * 400_000) as running:
            queued = [server.open(path, body | {"stream": True}) for path, body in REQUESTS.items()]
            server.process.terminate()
            assert running.getresponse().status == 503
        chat, completion, response, message = (list(events(stream))[-1] for stream in queued)
        assert "shut down" in chat[1]["error"]["message"] and chat == completion
        assert (response[0], message[0]) == ("response.failed", "error")
        server.process.wait(60)


def test_metrics_count_tokens_hits_and_latencies(tiny):
    tiny.wait_until_idle()
    before = tiny.metrics()
    body = {"prompt": "metrics " * 20, "max_tokens": 5, **ONLY_X}
    usage = [tiny.json(COMPLETIONS, body)["usage"] for _ in range(2)][-1]
    tiny.wait_until_idle()
    grown = {name: value - before.get(name, 0) for name, value in tiny.metrics().items()}
    assert (grown["vllm:prompt_tokens_total"], grown["vllm:generation_tokens_total"]) == (320, 10)
    hits = usage["prompt_tokens_details"]["cached_tokens"]
    assert grown["vllm:prefix_cache_hits_total"] == hits > 0
    assert grown["vllm:time_to_first_token_seconds_count"] == 2
    assert grown['vllm:inter_token_latency_seconds_bucket{model_name="toy",le="+Inf"}'] == 8


def test_metrics_escape_the_models_name(lanner, toy):
    with LiveServer(lanner, toy, "--name", 'a"\\\né', "--threads", 1) as server:
        text = server.open("/metrics").read().decode()
    name = "vllm:num_requests_running"
    assert f'# TYPE {name} gauge\n{name}{{model_name="a\\"\\\\\\né"}} 0\n' in text


def sampled_request(seed, prompt_tokens, max_tokens):
    return {
        "prompt": random.Random(seed).choices(range(256), k=prompt_tokens),
        "max_tokens": max_tokens,
        "temperature": seed % 2,
        "seed": seed,
        "logprobs": 2,
        "ignore_eos": True,
    }


def assert_same_alone_and_together(server, requests, checked):
    def answer(request):
        return server.json(COMPLETIONS, request)["choices"]

    alone = [answer(request) for request in requests[:checked]]
    with ThreadPoolExecutor(len(requests)) as pool:
        assert list(pool.map(answer, requests))[:checked] == alone
    assert [answer(requests[0]), answer(requests[0])] == [alone[0]] * 2
    assert server.metrics()["vllm:prefix_cache_hits_total"] > 0


def test_logprobs_are_the_same_bits_among_others_and_on_a_prefix_hit(smol):
    requests = [sampled_request(seed, 40 - 4 * seed, 4) for seed in range(8)]
    assert_same_alone_and_together(smol, requests, checked=2)


def test_logprobs_are_the_same_bits_among_63_others_and_after_preemption(lanner, toy):
    with LiveServer(lanner, toy, *SMALL_POOL) as server:
        requests = [sampled_request(seed, 70 - seed, 100) for seed in range(64)]
        assert_same_alone_and_together(server, requests, checked=64)

        # Separate requests may each end before the next arrives, but choices are queued as one.
        greedy = requests[0]
        (alone,) = server.json(COMPLETIONS, greedy)["choices"]
        before = server.metrics()["vllm:num_preemptions_total"]
        crowd = server.json(COMPLETIONS, greedy | {"n": 64})["choices"]
        assert server.metrics()["vllm:num_preemptions_total"] > before
        assert [choice["logprobs"] for choice in crowd] == [alone["logprobs"]] * 64


@pytest.mark.long
def test_256_streams_in_a_pool_too_small_with_a_tenth_hanging_up(lanner, toy):
    requests = [sampled_request(seed, 10 + seed % 40, 48) for seed in range(256)]

    def tokens_of(connection, leave_after):
        tokens = []
        with closing(connection):
            stream = events(connection.getresponse())
            while len(tokens) < leave_after and (event := next(stream, None)):
                tokens += event[1]["choices"][0]["logprobs"]["token_logprobs"]
        return tokens

    with LiveServer(lanner, toy, *SMALL_POOL) as server, ThreadPoolExecutor(256) as pool:
        # Everyone queues behind these until the last has connected.
        blockers = [
            server.open(COMPLETIONS, ENDLESS | {"n": 128, "stream": True}) for _ in range(4)
        ]
        connections = [server.send(COMPLETIONS, body | {"stream": True}) for body in requests]
        for blocker in blockers:
            blocker.close()
        patience = [seed // 10 if seed % 10 == 0 else 99 for seed in range(256)]
        streamed = list(pool.map(tokens_of, connections, patience))
        server.wait_until_idle()
        assert server.metrics()["vllm:num_preemptions_total"] > 0

        assert all(len(tokens) == 48 for seed, tokens in enumerate(streamed) if seed % 10)
        for request, tokens in list(zip(requests, streamed, strict=True))[::7]:
            alone = server.json(COMPLETIONS, request)["choices"][0]["logprobs"]["token_logprobs"]
            assert tokens == alone[: len(tokens)]
