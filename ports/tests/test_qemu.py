"""The cross build for Arm Linux."""

import os
import re
from pathlib import Path

from released import QUESTION, ROOT, SMOL, Program


def emulated(name, processor="neoverse-n1"):
    sysroot = Path(os.environ["LANNER_ENV"], "../arm/compiler/aarch64-conda-linux-gnu/sysroot")
    qemu = ["qemu-aarch64", "-cpu", processor, "-L", sysroot]
    return Program([*qemu, ROOT / "build/arm/bin" / name], os.environ)


def test_a_processor_gets_the_kernels_that_it_can_run():
    assert "NEON dotprod" in emulated("lanner")("devices")
    assert "portable kernels" in emulated("lanner", "cortex-a53")("devices")


def test_answers_from_a_real_model(built):
    expected = built.answer(SMOL, QUESTION)
    assert "Paris" in expected["text"]
    assert emulated("lanner").answer(SMOL, QUESTION)["tokens"] == expected["tokens"]


def test_the_op_suite():
    cases = "cpu_neon.*:cpu_portable.model_*"
    # With emulated floats, one case can take over a minute.
    output = emulated("backends_test")(f"--gtest_filter={cases}", "--gtest_brief=1", patience=7200)
    assert "SKIPPED" not in output
    assert int(re.search(r"PASSED +\] (\d+)", output)[1]) > 250
