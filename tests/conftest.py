import json
import os
import sys
from pathlib import Path

import pytest
from checkpoint.mock_hub import MockHub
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


@pytest.fixture
def hub():
    """A mock of the Hugging Face hub, with nothing published yet."""
    hub = MockHub()
    yield hub
    hub.stop()


@pytest.fixture
def lavapipe(monkeypatch, tmp_path):
    """Makes Mesa's emulated GPU the only Vulkan device, and stops a program at the first thing that
    the validation layer reports, synchronization included."""
    prefix = Path(sys.prefix)
    layer = "VK_LAYER_KHRONOS_validation"
    manifest = prefix / "share/vulkan/explicit_layer.d/VkLayer_khronos_validation.json"
    # The loader goes on without a layer that it cannot find, and the manifest names no folder.
    description = json.loads(manifest.read_text())
    library = (prefix / "lib" / description["layer"]["library_path"]).resolve(strict=True)
    description["layer"]["library_path"] = str(library)
    (tmp_path / "layer").mkdir()
    (tmp_path / "layer" / manifest.name).write_text(json.dumps(description))
    settings = {
        "VK_DRIVER_FILES": next(prefix.glob("share/vulkan/icd.d/lvp_icd.*json")),
        "VK_LAYER_PATH": tmp_path / "layer",
        "VK_INSTANCE_LAYERS": layer,
        "VK_LAYER_VALIDATE_SYNC": 1,
        "VK_LAYER_REPORT_FLAGS": "error,warn",
        "VK_LAYER_DEBUG_ACTION": "VK_DBG_LAYER_ACTION_LOG_MSG,VK_DBG_LAYER_ACTION_BREAK",
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, str(value))
