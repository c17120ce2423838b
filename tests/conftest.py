import os
from pathlib import Path

import pytest
from toy_model import write_toy_model


@pytest.fixture(scope="session")
def bin_dir():
    """Where `make` put lanner and the test drivers."""
    return Path(os.environ.get("LANNER_BIN_DIR", Path(__file__).parent.parent / "build" / "bin"))


@pytest.fixture(scope="session")
def lanner(bin_dir):
    return str(bin_dir / "lanner")


@pytest.fixture(scope="session")
def toy(tmp_path_factory):
    return write_toy_model(tmp_path_factory.mktemp("toy"))
