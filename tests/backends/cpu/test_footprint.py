"""What the CPU backend takes from the machine."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

SYNTH_GGUF = Path(__file__).resolve().parents[3] / "tools" / "synth_gguf.py"


@pytest.mark.long
def test_peak_memory_is_the_weights_and_the_cache_in_use(lanner, tmp_path):
    model = tmp_path / "model.gguf"
    subprocess.run([sys.executable, SYNTH_GGUF, "llama-3.2-1b", "q4_k_m", model], check=True)
    prompt = "a" * 1024  # a token for each letter
    command = [lanner, "run", model, prompt, "--raw", "--device", "cpu", "--max-tokens", "8"]
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    assert status == 0
    cache_bytes = 1032 * 16 * 2 * 512 * 2
    assert usage.ru_maxrss * 1024 <= model.stat().st_size + cache_bytes + 150e6
