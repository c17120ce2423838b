"""The image and the manifests agree with each other and with the server. No cluster is involved."""

import json
import re
from pathlib import Path

import pytest
import yaml
from server.live_server import REQUESTS, LiveServer

DEPLOY = Path(__file__).parents[2] / "deploy"
DOCKERFILE = (DEPLOY / "Dockerfile").read_text()
OBJECTS = {
    document["kind"]: document
    for file in (DEPLOY / "kubernetes").iterdir()
    for document in yaml.safe_load_all(file.read_text())
}
POD = OBJECTS["Deployment"]["spec"]["template"]
(CONTAINER,) = POD["spec"]["containers"]
KEY = {"x-api-key": "secret"}


@pytest.fixture(scope="module")
def pod(lanner, toy):
    """The server with the container's options and key, but on loopback and with the toy model."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(CONTAINER["env"][0]["name"], KEY["x-api-key"])
        server = LiveServer(lanner, toy, *CONTAINER["args"][1:], "--threads", 1, "--device", "cpu")
    with server:
        yield server


def test_everything_selects_the_pods_and_their_port():
    for kind in ("Deployment", "PodDisruptionBudget", "InferencePool", "Service"):
        selector = OBJECTS[kind]["spec"]["selector"]
        assert selector.get("matchLabels", selector) == POD["metadata"]["labels"]
    port = int(re.search(r"^EXPOSE (\d+)$", DOCKERFILE, re.MULTILINE)[1])
    assert CONTAINER["ports"][0]["containerPort"] == port
    assert OBJECTS["InferencePool"]["spec"]["targetPorts"] == [{"number": port}]
    entrypoint = json.loads(re.search(r"^ENTRYPOINT (.*)$", DOCKERFILE, re.MULTILINE)[1])
    assert entrypoint[:2] == ["lanner", "serve"] and "command" not in CONTAINER


def test_a_pod_is_not_killed_while_it_drains():
    drain = int(re.search(r"--drain-seconds=(\d+)", " ".join(CONTAINER["args"]))[1])
    pause = CONTAINER["lifecycle"]["preStop"]["sleep"]["seconds"]
    assert POD["spec"]["terminationGracePeriodSeconds"] >= pause + drain + 5


def test_probes_and_scrapes_need_no_key_and_leave_no_log(pod):
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        assert pod.open(CONTAINER[probe]["httpGet"]["path"]).status == 200
    assert pod.open("/metrics").status == 200
    for path, body in REQUESTS.items():
        pod.json(path, body, status=401)
        pod.json(path, body, KEY)
    assert "/health" not in pod.log and "/metrics" not in pod.log


def test_metrics_follow_the_model_server_protocol(pod):
    text = pod.open("/metrics").read().decode()
    for name in "num_requests_waiting num_requests_running kv_cache_usage_perc".split():
        assert f"# TYPE vllm:{name} gauge\n" in text
    assert "# TYPE vllm:cache_config_info gauge\n" in text
    info = r'^vllm:cache_config_info\{.*block_size="(\d+)",num_gpu_blocks="(\d+)"\} 1$'
    block_size, blocks = map(int, re.search(info, text, re.MULTILINE).groups())
    assert block_size * blocks >= pod.json("/v1/models/toy", headers=KEY)["max_model_len"]

    # The picker predicts hits in blocks of that size.
    body = {"prompt": [7] * (3 * block_size + 1), "max_tokens": 1}
    usage = [pod.json("/v1/completions", body, KEY)["usage"] for _ in range(2)][-1]
    assert usage["prompt_tokens_details"]["cached_tokens"] == 3 * block_size


def test_the_gateway_passes_every_route_but_the_operators(pod):
    rules = OBJECTS["HTTPRoute"]["spec"]["rules"]
    paths = [match["path"] for rule in rules for match in rule["matches"]]
    exact = {path["value"] for path in paths}
    prefixes = tuple(path["value"] + "/" for path in paths if path["type"] == "PathPrefix")
    routes = pod.json("/openapi.json", headers=KEY)["paths"]
    hidden = {route for route in routes if route not in exact and not route.startswith(prefixes)}
    assert hidden == {"/health", "/metrics", "/openapi.json"}


def test_the_units_command_serves_with_its_config_file(lanner, tmp_path):
    unit = (DEPLOY / "lanner.service").read_text()
    _, serve, *options = re.search(r"^ExecStart=(.*)", unit, re.MULTILINE)[1].split()
    options = [option.replace("/etc/lanner", str(DEPLOY)) for option in options]
    assert serve == "serve"
    with LiveServer(lanner, *options, env={"HF_HUB_CACHE": str(tmp_path)}) as server:
        assert server.json("/v1/models")["data"] == []
