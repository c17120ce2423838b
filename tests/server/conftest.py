import pytest
from server.live_server import LiveServer


@pytest.fixture(scope="session")
def smol(lanner):
    """A real chat model."""
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    with LiveServer(lanner, model, "--name", "smol", "--context", 512, "--device", "cpu") as server:
        yield server


@pytest.fixture(scope="session")
def tiny(lanner, toy):
    """The toy model, whose tokens are bytes."""
    with LiveServer(lanner, toy, "--name", "toy", "--threads", 1, "--device", "cpu") as server:
        yield server
