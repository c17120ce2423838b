import json
import os
import resource
import signal
import subprocess

import numpy as np
import pytest


def limit_files(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


class Driver:
    """checkpoint_driver, with a Hugging Face home of its own and no way to the real hub."""

    def __init__(self, path, scratch, hub=None):
        self.path, self.scratch = path, scratch
        kept = {k: v for k, v in os.environ.items() if not k.startswith(("HF_", "HUGGING"))}
        own = {"HF_HOME": str(scratch / "hf"), "HF_HUB_OFFLINE": "1", "no_proxy": "*"}
        mock = {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0"} if hub else {}
        self.environment = kept | own | mock

    def start(self, *arguments, **environment):
        return subprocess.Popen(
            [self.path, *map(str, arguments)],
            env=self.environment | environment,
            cwd=self.scratch,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def run(self, *arguments, **environment):
        process = self.start(*arguments, **environment)
        output, self.log = process.communicate(timeout=120)
        assert process.returncode == 0, self.log
        return output

    def error(self, *arguments, **environment):
        process = self.start(*arguments, **environment)
        _, log = process.communicate(timeout=120)
        assert process.returncode == 1, log
        return log.splitlines()[-1]

    def overfill(self, *arguments, room, killed):
        """Runs it where no file may pass `room` bytes. Such a write fails, or else kills it."""
        done = subprocess.run(
            [self.path, *map(str, arguments)],
            env=self.environment,
            cwd=self.scratch,
            capture_output=True,
            text=True,
            preexec_fn=lambda: limit_files(room),
            restore_signals=killed,  # Python ignores SIGXFSZ
        )
        assert done.returncode == (-signal.SIGXFSZ if killed else 1), done.stderr
        assert killed or "cannot write" in done.stderr

    def load_error(self, model):
        return self.error("dump", model, self.scratch / "floats")

    def load(self, model, *mix):
        """The driver's description, with `formats` and decoded `values` by tensor."""
        result = json.loads(self.run("dump", model, self.scratch / "floats", *mix))
        floats = np.fromfile(self.scratch / "floats", np.float32)
        result["formats"], result["values"] = {}, {}
        for name, kind, rows, cols in result["tensors"]:
            result["formats"][name] = kind
            result["values"][name] = floats[: rows * cols].reshape(rows, cols)
            floats = floats[rows * cols :]
        return result


@pytest.fixture
def driver(bin_dir, tmp_path):
    return Driver(bin_dir / "checkpoint_driver", tmp_path)
