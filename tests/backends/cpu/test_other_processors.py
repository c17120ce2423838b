"""The kernels for processors that this machine is not.

The long tests need Debian's qemu-user. `make test-arm` checks the kernels for Arm.
"""

import json
import os
import platform
import re
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[3]
BUILD_TOOLS = ROOT / ".env" / "build" / "bin"

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="starts from x86-64")


def run(*command, **variables):
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    done = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", env=environment
    )
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout


def need(program):
    return shutil.which(program) or pytest.skip(f"{program} is not installed")


def test_wide_instructions_stay_in_their_kernels(lanner):
    """The linker keeps one copy of an inline function, which must not be a wide kernel's."""
    listing = run(
        BUILD_TOOLS / "x86_64-conda-linux-gnu-objdump",
        "-dC",
        "--no-addresses",
        "--no-show-raw-insn",
        lanner,
    )
    functions = [text.split("\n", 1) for text in listing.split("\n\n") if text.startswith("<")]
    with_avx = [name for name, code in functions if "\tv" in code]
    with_avx512 = [name for name, code in functions if "%zmm" in code]
    assert with_avx512
    assert [
        name for name in with_avx if not re.search("cpu::avx(2|vnni|512)::|_with_avx2", name)
    ] == []
    assert [name for name in with_avx512 if "cpu::avx512::" not in name] == []


def test_lanner_cpu_caps_the_instructions(lanner):
    assert "portable kernels" in run(lanner, "devices", LANNER_CPU="portable")
    assert "AVX-512" not in run(lanner, "devices", LANNER_CPU="avx2")


@pytest.mark.long
@pytest.mark.parametrize(("processor", "kernels"), [("Nehalem", "portable"), ("Haswell", "avx2")])
@pytest.mark.parametrize("options", [[], ["--quantize", "q4_0"]])
def test_older_x86_answers_alike(lanner, toy, processor, kernels, options):
    command = [lanner, "run", toy, "Hi", "--device", "cpu", "--max-tokens", "8", "--json"]
    command += ["--temperature", "0", *options]
    emulated = json.loads(run(need("qemu-x86_64"), "-cpu", processor, *command))
    assert len(emulated["tokens"]) == 8
    assert emulated["tokens"] == json.loads(run(*command, LANNER_CPU=kernels))["tokens"]
