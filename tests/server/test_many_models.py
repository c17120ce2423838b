"""Several models in one server: names, loading on demand, and one budget of memory."""

import json
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from server.live_server import REQUESTS, LiveServer, events, wait_for
from toy_model import toy_weights, write_toy_model

COMPLETIONS = "/v1/completions"
ON_CPU = "--device cpu --threads 1 --max-batch 4".split()
GREEDY = {"prompt": "hello", "max_tokens": 6, "temperature": 0, "logprobs": 0, "ignore_eos": True}
ENDLESS = {"prompt": "a", "max_tokens": 10**9, "logit_bias": {"120": 100}, "stream": True}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Of one size, but each with answers of its own. None reaches the end of its context."""
    return {
        name: write_toy_model(
            tmp_path_factory.mktemp(name),
            weights=toy_weights(scale=scale),
            max_position_embeddings=500_000,
        )
        for name, scale in {"a": 0.1, "b": 0.2, "c": 0.3}.items()
    }


@pytest.fixture
def serve(lanner, folders):
    named = [f"{name}={folder}" for name, folder in folders.items()]
    return lambda *options: LiveServer(lanner, *named, *ON_CPU, *options)


@pytest.fixture(scope="module")
def alone(lanner, folders):
    """Each model's answer from a server of its own."""
    answers = {}
    for name, folder in folders.items():
        with LiveServer(lanner, folder, *ON_CPU) as server:
            answers[name] = ask(server, "any name")
    assert answers["a"] != answers["b"] != answers["c"]
    return answers


def ask(server, model):
    return server.json(COMPLETIONS, GREEDY | {"model": model})["choices"]


def held_bytes(server):
    return {model["name"]: model["size"] for model in server.json("/api/ps")["models"]}


def test_a_request_picks_its_model_by_any_of_its_names(serve, folders, alone):
    with serve("--alias", "claude-*-x*=b", "--alias", "*a=c") as server:
        assert [model.id for model in server.openai.models.list()] == ["a", "b", "c"]
        assert server.openai.models.retrieve("b").id == "b" and server.loaded() == set()
        names = {None: "a", "a": "a", "b": "b", str(folders["c"]): "c", "b:latest": "b"}
        for name, model in (names | {"claude-3-x": "b", "beta": "c"}).items():
            assert ask(server, name) == alone[model]
        for path, body in REQUESTS.items():
            assert server.json(path, body | {"model": "claude--xl"})["model"] == "b"
            error = server.json(path, body | {"model": "claude-3"}, status=404)["error"]
            assert "claude-3" in error["message"] and "a, b, c" in error["message"]
        # A path that was not given to the server is no model, though it is on the disk.
        server.json(COMPLETIONS, GREEDY | {"model": f"{folders['a']}/."}, status=404)
        assert "no model can embed" in str(server.json("/v1/embeddings", {}, status=404))
        assert "huggingface.co" in server.json("/api/show", {"model": "x:8b"}, status=404)["error"]


def test_the_least_recently_used_makes_way_and_its_counts_stay(serve, alone):
    with serve("--max-models", 2) as server:
        for name, loaded in zip("abacb", ["a", "ab", "ab", "ac", "bc"], strict=True):
            assert ask(server, name) == alone[name]
            assert server.loaded() == set(loaded)
        # A request of the wrong kind loads nothing.
        server.json("/v1/embeddings", {"model": "a", "input": "x"}, status=400)
        a, b = server.metrics("a"), server.metrics("b")
        assert (a["lanner:model_loaded"], b["lanner:model_loaded"]) == (0, 1)
        assert (a["lanner:model_loads_total"], b["lanner:model_loads_total"]) == (1, 2)
        assert a["vllm:generation_tokens_total"] == b["vllm:generation_tokens_total"] == 12


def test_an_idle_cache_is_given_back_before_any_model_goes(serve, alone):
    options = ["--context", 32768]
    with serve(*options, "--max-batch", 1) as server:
        ask(server, "a")
        least = held_bytes(server)["a"]
    limit = int(2.6 * least)
    with serve(*options, "--memory", limit) as server:
        ask(server, "a")
        first = held_bytes(server)["a"]
        assert first > 1.2 * least
        for name, loaded in zip("bac", ["ab", "ab", "ac"], strict=True):
            assert ask(server, name) == alone[name]
            held = held_bytes(server)
            assert set(held) == set(loaded) and sum(held.values()) <= limit
        assert server.metrics("a")["lanner:model_loads_total"] == 1
    with serve(*options, "--memory", int(2.2 * least)) as server:
        ask(server, "a")
        assert held_bytes(server)["a"] <= first


def test_a_model_stays_under_its_requests_and_then_gives_way(serve, alone):
    with serve("--max-models", 1) as server, ThreadPoolExecutor() as pool:
        with closing(server.send(COMPLETIONS, ENDLESS | {"model": "a"})) as endless:
            stream = events(endless.getresponse())
            next(stream)
            with closing(server.send(COMPLETIONS, GREEDY | {"model": "c"})):
                wait_for(lambda: server.metrics("c").get("vllm:num_requests_waiting"))
            wait_for(lambda: not server.metrics("c"))  # its client left, so it is not loaded
            other = pool.submit(ask, server, "b")
            wait_for(lambda: server.metrics("b").get("vllm:num_requests_waiting"))

            def waiting():
                return server.metrics("a")["vllm:num_requests_waiting"]

            def is_held_back():
                probe = pool.submit(server.json, "/tokenize", {"model": "a", "prompt": "x"})
                wait_for(lambda: probe.done() or waiting())
                return not probe.done()

            # More requests for the busy model cannot keep the other waiting for ever.
            wait_for(is_held_back)
            later = pool.submit(ask, server, "a")
            wait_for(lambda: waiting() == 2)
            assert server.loaded() == {"a"} and not other.done()
            stream.close()
        assert (other.result(), later.result()) == (alone["b"], alone["a"])
        assert server.metrics("a")["lanner:model_loads_total"] == 2


def test_a_model_that_fails_harms_no_other(lanner, folders, alone, tmp_path):
    broken, later = (shutil.copytree(folders["b"], tmp_path / name) for name in ("x", "y"))
    (broken / "model.safetensors").write_bytes(b"not weights")
    models = [f"a={folders['a']}", f"broken={broken}", f"later={later}"]
    with LiveServer(lanner, *models, *ON_CPU, "--max-models", 1) as server:
        ask(server, "a")
        (later / "model.safetensors").unlink()
        for name in ("broken", "later"):
            error = server.json(COMPLETIONS, GREEDY | {"model": name}, status=500)["error"]
            assert error["message"].startswith(f"cannot load {name}: ")
        assert server.loaded() == {"a"} and server.json("/health")
        shutil.copy(folders["b"] / "model.safetensors", broken)
        assert ask(server, "broken") == alone["b"]


def test_idle_models_are_unloaded(lanner, serve, folders, alone):
    with serve("--idle-unload", 1) as server:
        server.ollama.generate("b", keep_alive=-1)
        ask(server, "a")
        wait_for(lambda: server.loaded() == {"b"})
        assert server.ollama.generate("b", keep_alive=0).done_reason == "unload"
        assert server.loaded() == set()
    with LiveServer(lanner, folders["a"], *ON_CPU, "--idle-unload", 1) as server:
        wait_for(lambda: not server.loaded())
        assert ask(server, "any name") == alone["a"]


def test_ps_shows_what_is_loaded(lanner, serve):
    with serve("--api-key", "k", "--context", 64) as server:
        server.json(COMPLETIONS, GREEDY | {"model": "b"}, {"x-api-key": "k"})
        command = [lanner, "ps", "--port", server.port]
        refused = subprocess.run(command, capture_output=True, text=True)
        assert refused.returncode == 1 and "--api-key" in refused.stderr
        (model,) = json.loads(subprocess.check_output([*command, "--api-key=k", "--json"]))[
            "models"
        ]
        assert (model["model"], model["device"], model["context"]) == ("b", "cpu", 64)
    gone = subprocess.run(command, capture_output=True, text=True)
    assert gone.returncode == 1 and "no server answers" in gone.stderr
