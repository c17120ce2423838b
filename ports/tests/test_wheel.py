"""The wheel for this machine, in a new virtual environment."""

import os
import platform
import sys

from released import QUESTION, SMOL, Program, newest


def test_the_package_and_its_command_run_the_model(home):
    venv = home / "venv"
    programs = venv / ("Scripts" if os.name == "nt" else "bin")
    Program([sys.executable], os.environ)("-m", "venv", "--without-pip", venv)
    pip = Program([sys.executable, "-m", "pip", "--python", venv], os.environ)
    pip("install", "--no-index", newest(f"lanner-*_{platform.machine().lower()}.whl"))

    assert "Paris" in Program([programs / "lanner"], os.environ).answer(SMOL, QUESTION)["text"]
    script = f"import lanner; print(lanner.LLM({SMOL!r}).chat({QUESTION!r}, temperature=0).text)"
    assert "Paris" in Program([programs / "python"], os.environ)("-I", "-c", script)
