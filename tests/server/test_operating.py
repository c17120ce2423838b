"""Where options come from, defaults for requests, keys, TLS, JSON logs and metrics."""

import http.client
import json
import os
import socket
import ssl
import subprocess
from contextlib import closing

import pytest
from server.live_server import HI, PATIENCE_SECONDS, REQUESTS, LiveServer, events, wait_for

CHAT, COMPLETIONS, *_ = REQUESTS
ONE_THREAD = ["--threads", 1, "--device", "cpu"]


def refusal(lanner, *arguments, status, env=None):
    command = [lanner, "serve", "--port", "0", *map(str, arguments)]
    done = subprocess.run(
        command,
        env=os.environ | (env or {}),
        capture_output=True,
        text=True,
        timeout=PATIENCE_SECONDS,
    )
    assert done.returncode == status, done.stderr
    return done.stderr


def contexts(server, key):
    models = server.json("/v1/models", headers={"x-api-key": key})["data"]
    return {model["id"]: model["max_model_len"] for model in models}


def test_a_flag_beats_a_variable_which_beats_the_file(lanner, toy, tmp_path):
    config = tmp_path / "lanner.toml"
    config.write_text(
        f'context = 100\napi-key = ["file", "too"]\npublic_metrics = true\nthreads = 1\n'
        f'models = ["a={toy}", {{name = "b", model = "{toy}", context = 50}}]\n'
    )
    with LiveServer(lanner, "--config", config) as server:
        assert contexts(server, "file") == contexts(server, "too") == {"a": 100, "b": 50}
        assert server.open("/metrics").status == 200
    variables = {"LANNER_CONFIG": str(config), "LANNER_CONTEXT": "200", "LANNER_API_KEY": "env"}
    with LiveServer(lanner, env=variables | {"LANNER_PUBLIC_METRICS": "0"}) as server:
        assert contexts(server, "env") == {"a": 200, "b": 50}
        assert server.open("/metrics", headers={"x-api-key": "file"}).status == 401
    with LiveServer(lanner, f"c={toy}", "--context", 300, env=variables) as server:
        assert contexts(server, "env") == {"c": 300}


@pytest.mark.parametrize(
    "text, status, cause",
    [
        ("contxt = 1", 2, "contxt is not an option"),
        ("context = 0", 2, "context must be"),
        ("context = [1, 2]", 2, "context takes one value"),
        ("truncate = 'yes'", 2, "truncate must be"),
        ("temperature = -1", 2, "temperature must be"),
        ("[[models]]\nmodel = 'a'\ndevice = 'cpu'", 2, "model 1: device is not an option"),
        ("\nhost = ", 1, "line 2"),
    ],
)
def test_a_mistake_in_the_file_is_named(lanner, tmp_path, text, status, cause):
    (config := tmp_path / "bad.toml").write_text(text)
    message = refusal(lanner, "--config", config, status=status)
    assert str(config) in message and cause in message


def test_other_mistakes_are_named(lanner, toy):
    assert "LANNER_MAX_BATCH" in refusal(lanner, toy, status=2, env={"LANNER_MAX_BATCH": "many"})
    assert "two models are named" in refusal(lanner, toy, toy, status=2)
    assert "--name is for one" in refusal(lanner, f"a={toy}", toy, "--name", "b", status=2)
    assert "names no model" in refusal(lanner, f"a={toy}", toy, "--alias", "x=b", status=1)
    assert "no such file" in refusal(lanner, toy, "/absent/model.gguf", status=1)
    assert "owner/name-GGUF:TAG" in refusal(lanner, "qwen3:8b", status=1)


def test_defaults_hold_where_a_request_says_nothing(lanner, mirror):
    def answer(server, **fields):
        request = {"messages": HI, "max_tokens": 8, "logprobs": True} | fields
        return server.json(CHAT, request)["choices"]

    defaults = {"temperature": 1.5, "seed": 5, "repetition_penalty": 1.3, "reasoning_effort": "low"}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in defaults.items()]
    model = mirror.json("/v1/models")["data"][0]["id"]
    with LiveServer(lanner, model, *ONE_THREAD, *flags) as server:
        expected = answer(mirror, **defaults)
        assert answer(server) == expected
        own = {"temperature": 0.5, "seed": 6, "repeat_penalty": 1, "enable_thinking": True}
        assert answer(server, **own) == answer(mirror, **own) != expected
        reply = server.ollama.chat("any", HI, options={"num_predict": 8})
        assert reply.message.content == expected[0]["message"]["content"]


def test_truncation_can_be_the_default_on_every_rerank_route(lanner):
    model = "cross-encoder/ms-marco-MiniLM-L6-v2"
    with LiveServer(lanner, model, *ONE_THREAD, "--context", 16, "--truncate") as server:
        request = {"query": "a", "documents": ["word " * 100]}
        for path in ("/rerank", "/v1/rerank", "/v2/rerank"):
            assert server.json(path, request)["usage"]["total_tokens"] == 16


def test_keys_from_a_file(lanner, toy, tmp_path):
    (keys := tmp_path / "keys").write_text("# the team\r\none\r\n\n two ")
    with LiveServer(
        lanner, toy, *ONE_THREAD, "--api-key-file", keys, "--api-key", "three"
    ) as server:
        tried = ("one", "two", "three", "# the team", "")
        statuses = [server.open("/api/tags", headers={"x-api-key": key}).status for key in tried]
        assert statuses == [200, 200, 200, 401, 401]
    keys.write_text("# none yet\n")
    assert "has no key" in refusal(lanner, toy, "--api-key-file", keys, status=1)


def make_certificate(folder, name):
    certificate, key = folder / f"{name}.crt", folder / f"{name}.key"
    command = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -days 1".split()
    command += ["-addext", "subjectAltName=IP:127.0.0.1", "-out", certificate, "-keyout", key]
    subprocess.run(command, check=True, capture_output=True)
    return certificate, key


def test_tls(lanner, toy, tiny, tmp_path):
    certificate, key = make_certificate(tmp_path, "own")
    _, other_key = make_certificate(tmp_path, "other")
    assert "--tls-key" in refusal(lanner, toy, "--tls-cert", certificate, status=2)
    assert "does not belong" in refusal(
        lanner, toy, "--tls-cert", certificate, "--tls-key", other_key, status=1
    )

    trust = ssl.create_default_context(cafile=certificate)
    options = ["--tls-cert", certificate, "--tls-key", key, "--context", 500_000]
    with LiveServer(lanner, toy, *ONE_THREAD, *options) as server:
        address = ("127.0.0.1", int(server.port))
        silent = socket.create_connection(address)  # a handshake that never comes delays nobody
        with pytest.raises((http.client.HTTPException, ConnectionError)):
            server.open("/health")
        connection = http.client.HTTPSConnection(*address, context=trust)

        def post(path, body):
            connection.request("POST", path, json.dumps(body))
            return connection.getresponse()

        large = {"prompt": "é" * 50_000}  # of many records, both ways
        assert json.load(post("/tokenize", large))["tokens"] == list(large["prompt"].encode())
        request = {"prompt": "hi", "seed": 1, "max_tokens": 30}
        pieces = events(post(COMPLETIONS, request | {"stream": True}))
        expected = tiny.json(COMPLETIONS, request)["choices"][0]["text"]
        assert "".join(data["choices"][0]["text"] for _, data in pieces) == expected

        endless = {"prompt": "a", "max_tokens": 10**9, "ignore_eos": True}
        connection.request("POST", COMPLETIONS, json.dumps(endless))
        with closing(connection), pytest.raises(ssl.SSLWantReadError):
            connection.sock.setblocking(False)
            connection.sock.unwrap()  # says goodbye in TLS, as curl does
        wait_for(lambda: f"{COMPLETIONS} 499" in server.log)
        ps = [lanner, "ps", "--url", f"https://127.0.0.1:{server.port}"]
        assert b"cpu" in subprocess.check_output(
            ps, env=os.environ | {"SSL_CERT_FILE": str(certificate)}
        )
        silent.close()


def test_json_logs_and_the_metrics_of_requests(lanner, toy):
    with LiveServer(lanner, f"m={toy}", *ONE_THREAD, "--log-format", "json") as server:
        request = {"prompt": "private", "max_tokens": 3, "ignore_eos": True}
        server.json(COMPLETIONS, request | {"n": 2}, {"X-Request-Id": "mine"})
        server.json(COMPLETIONS, {"prompt": "a", "logit_bias": {257: 100}})
        server.json('/a"%0A%FF', {}, status=404)
        wait_for(lambda: server.log.count("request_id") == 3)
        metrics = server.metrics()
    lines = [json.loads(line) for line in server.log.splitlines()]
    assert all({"time", "level", "message"} <= set(line) for line in lines)
    (mine,) = (line for line in lines if line.get("request_id") == "mine")
    expected = {
        "level": "info",
        "status": 200,
        "model": "m",
        "prompt_tokens": 7,
        "output_tokens": 6,
    }
    assert mine | expected == mine and "private" not in server.log

    for reason, count in {"length": 2, "stop": 1, "abort": 0, "error": 0}.items():
        assert (
            metrics[f'vllm:request_success_total{{finished_reason="{reason}",model_name="m"}}']
            == count
        )
    assert metrics["vllm:request_prompt_tokens_sum"] == 8
    assert metrics["vllm:request_generation_tokens_sum"] == 7
    names = ["request_queue_time", "request_prefill_time", "request_decode_time"]
    assert [metrics[f"vllm:{name}_seconds_count"] for name in names] == [2, 2, 2]
    parts = [metrics[f"vllm:{name}_seconds_sum"] for name in names]
    assert min(parts) > 0 and sum(parts) < metrics["vllm:e2e_request_latency_seconds_sum"]
