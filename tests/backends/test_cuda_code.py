"""Which cards the binary has code for, as NVIDIA's own tool reads it. No card is needed."""

import collections
import importlib.metadata
import re
import subprocess

import pytest


def test_every_kernel_has_code_for_every_card(lanner, bin_dir):
    cache = bin_dir.parent / "CMakeCache.txt"
    lines = cache.read_text() if cache.exists() else ""
    settings = dict(re.findall(r"^(\w+):\w+=(.*)$", lines, re.MULTILINE))
    if settings.get("CMAKE_CUDA_ARCHITECTURES") != "80;90a-real":
        pytest.skip("this is not a build with CUDA for the default cards")
    nvcc = subprocess.check_output([settings["CMAKE_CUDA_COMPILER"], "--version"], text=True)
    version = tuple(map(int, re.search(r"release (\d+)\.(\d+)", nvcc).groups()))
    wanted = {"sm_80.ptx", "sm_80.cubin", "sm_90a.cubin"}
    if version >= (12, 8):
        wanted |= {"sm_100.cubin", "sm_120.cubin"}

    files = importlib.metadata.files("nvidia-cuda-cuobjdump")
    tool = next(file for file in files if file.name == "cuobjdump").locate()
    listing = subprocess.check_output([tool, "--list-elf", "--list-ptx", lanner], text=True)
    counts = collections.Counter(re.findall(r"sm_\w+\.(?:cubin|ptx)", listing))
    assert counts == dict.fromkeys(wanted, counts["sm_80.ptx"])
