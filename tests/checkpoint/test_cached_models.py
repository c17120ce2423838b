"""`list`, `rm`, revisions and `serve` with no MODEL. huggingface_hub judges the cache."""

import json
import subprocess

import huggingface_hub
import pytest
from checkpoint.conftest import Driver
from checkpoint.mock_hub import REPOSITORY
from server.live_server import LiveServer
from toy_model import toy_weights, write_toy_model


@pytest.fixture
def hub(hub, tmp_path):
    hub.publish(write_toy_model(tmp_path / "source"))
    return hub


@pytest.fixture
def cli(lanner, hub, tmp_path):
    return Driver(lanner, tmp_path, hub)


def listed(cli):
    return {one["model"]: one["bytes"] for one in json.loads(cli.run("list", "--json"))["models"]}


def cached_bytes(cli):
    """Of a cache in which huggingface_hub finds no fault, and no blob that nothing needs."""
    cache = cli.scratch / "hf" / "hub"
    scan = huggingface_hub.scan_cache_dir(cache)
    assert not scan.warnings
    assert scan.size_on_disk == sum(blob.stat().st_size for blob in cache.glob("*/blobs/*"))
    return scan.size_on_disk


def publish_ggufs(lanner, hub, tmp_path):
    hub.files = {}
    for name, mix in {"m-1.5b-Q8_0.gguf": "q8_0", "m-1.5b.Q4_K_M.gguf": "q4_k_m"}.items():
        command = [lanner, "quantize", tmp_path / "source", tmp_path / name, "--to", mix]
        subprocess.run(command, check=True, capture_output=True)
        hub.files[name] = (tmp_path / name).read_bytes()


def test_revisions_are_models_of_their_own(cli, hub, tmp_path):
    size = sum(map(len, hub.files.values()))
    old = cli.run("pull", f"{REPOSITORY}@refs/pr/1").strip()
    assert hub.requests[0].name == "revision/refs/pr/1"
    assert listed(cli) == {f"{REPOSITORY}@refs/pr/1": size}
    assert "no whole copy" in cli.error("pull", REPOSITORY, HF_HUB_OFFLINE="1")

    first_commit, hub.commit = hub.commit, "2" * 40
    hub.publish(write_toy_model(tmp_path / "newer", weights=toy_weights(scale=0.1)))
    assert cli.run("pull", REPOSITORY).strip() != old
    assert listed(cli) == {REPOSITORY: size, f"{REPOSITORY}@refs/pr/1": size}
    hub.requests.clear()
    cli.run("tokenize", f"{REPOSITORY}@{first_commit}", "hi")
    assert not hub.requests  # a commit never changes
    assert "no such file" in cli.error("pull", f"{REPOSITORY}@../../x")

    weights = len(hub.files["model.safetensors"])
    assert cached_bytes(cli) == size + weights
    assert json.loads(cli.run("rm", REPOSITORY, "--json"))["bytes"] == weights
    assert cached_bytes(cli) == size and list(listed(cli)) == [f"{REPOSITORY}@refs/pr/1"]
    assert "is not in the cache" in cli.error("rm", REPOSITORY)
    cli.run("rm", f"{REPOSITORY}@refs/pr/1")
    assert not list(tmp_path.glob("hf/hub/models--*"))


def test_each_gguf_is_listed_and_removed_alone(lanner, cli, hub, tmp_path):
    publish_ggufs(lanner, hub, tmp_path)
    names = [f"{REPOSITORY}:Q8_0", f"{REPOSITORY}:Q4_K_M"]
    paths = [cli.run("pull", name).strip() for name in names]
    assert listed(cli) == dict(zip(names, map(len, hub.files.values()), strict=True))
    assert "has no Q2_K file" in cli.error("rm", f"{REPOSITORY}:Q2_K")
    assert "only models in the cache" in cli.error("rm", paths[0])
    cli.run("rm", f"{REPOSITORY}:q8_0")
    assert listed(cli) == {names[1]: cached_bytes(cli)}
    cli.run("rm", names[1])
    assert listed(cli) == {} and cached_bytes(cli) == 0


def test_what_cannot_run_is_not_listed(cli, hub):
    assert listed(cli) == {}
    with open(cli.run("pull", REPOSITORY).strip() + "/model.safetensors", "r+b") as weights:
        weights.truncate(1000)
    assert listed(cli) == {}
    cli.run("rm", REPOSITORY)
    assert cached_bytes(cli) == 0


def test_a_server_with_no_model_has_those_of_the_cache(lanner, cli, hub, tmp_path):
    def ask(model, status=200):
        request = {"model": model, "prompt": "a", "max_tokens": 1}
        return server.json("/v1/completions", request, status=status)

    publish_ggufs(lanner, hub, tmp_path)
    variables = cli.environment | {"HF_HUB_CACHE": str(tmp_path / "hf" / "hub")}
    with LiveServer(lanner, "--device", "cpu", "--threads", 1, env=variables) as server:
        assert "lanner pull" in ask(REPOSITORY, 404)["error"]["message"]
        ask(str(tmp_path / "source"), 404)
        server.json("/api/pull", {"model": REPOSITORY}, status=404)
        assert not hub.requests
        cli.run("pull", REPOSITORY)
        hub.requests.clear()
        for name in (REPOSITORY, f"hf.co/{REPOSITORY}:q4_k_m", f"{REPOSITORY}:latest", None):
            assert ask(name)["model"] == f"{REPOSITORY}:Q4_K_M"
        ask(f"{REPOSITORY}:Q8_0", 404)
        assert [model.model for model in server.ollama.list().models] == list(listed(cli))
        assert server.loaded() == {f"{REPOSITORY}:Q4_K_M"} and not hub.requests
