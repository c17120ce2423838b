import functools
import json
import subprocess

import pytest
import torch
from models.comparison import Oracle, logprobs
from models.tiny_models import TinyModel
from models.tiny_vision import TinySeer


class Command:
    """The lanner binary."""

    def __init__(self, path):
        self.path = path

    def run(self, *arguments, text=""):
        line = [self.path, *map(str, arguments)]
        return subprocess.run(line, input=text, capture_output=True, text=True, timeout=900)

    def json(self, *arguments):
        done = self.run(*arguments, "--json")
        assert done.returncode == 0, done.stderr
        assert "warning" not in done.stderr.lower(), done.stderr
        return json.loads(done.stdout)


@pytest.fixture(scope="session")
def command(lanner):
    return Command(lanner)


@pytest.fixture(scope="session")
def present(command):
    return {device["name"].split(":")[0] for device in command.json("devices")["devices"]}


@pytest.fixture(params=["reference", "cpu", "cuda", "vulkan"])
def device(request):
    """A test may also ask for "cuda_int8", which forces those products."""
    name, _, products = request.param.partition("_")
    if name in ("cuda", "vulkan") and name not in request.getfixturevalue("present"):
        pytest.skip(f"`lanner devices` lists no {name} device")
    if products:
        request.getfixturevalue("monkeypatch").setenv("LANNER_CUDA_PORTABLE", products)
    return name


@pytest.fixture
def evaluate(command, tmp_path):
    def evaluate(model, text, device, *options):
        (tmp_path / "text").write_text(text)
        return command.json("eval", model, tmp_path / "text", "--device", device, *options)

    return evaluate


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    root = tmp_path_factory.mktemp("tiny")
    return functools.cache(lambda name: TinyModel(name, root))


@pytest.fixture(scope="session")
def seer(tmp_path_factory):
    root = tmp_path_factory.mktemp("seers")
    return functools.cache(lambda name: TinySeer(name, root))


@pytest.fixture(scope="session")
def oracle(tiny):
    @functools.cache
    def cached(name, tokens, attention):
        models = (tiny(name).model(dtype, attention) for dtype in (torch.float32, torch.bfloat16))
        exact, bf16 = (logprobs(model, list(tokens)) for model in models)
        return Oracle(exact, bf16, tiny(name).variant.chooses)

    return lambda name, tokens, attention="eager": cached(name, tuple(tokens), attention)
