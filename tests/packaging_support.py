"""For tests of what is installed, which run it as a user would."""

import os
import re
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BUILD_ENVIRONMENT = Path(os.environ.get("LANNER_ENV", ROOT / ".env/build")).resolve()
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def run(*command, variables=None, stdin="", status=0, cwd=None):
    done = subprocess.run(
        list(map(str, command)),
        input=stdin,
        capture_output=True,
        text=True,
        cwd=cwd,
        env=os.environ | {name: str(value) for name, value in (variables or {}).items()},
    )
    assert done.returncode == status, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def examples(page, language):
    text = (ROOT / "docs" / page).read_text()
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def assert_self_contained(tree):
    """It loads only its own libraries and the system's C runtime, and names no build folder."""
    system = r"(ld-linux.*|lib(c|m|dl|rt|pthread|resolv|util|gcc_s))\.so"
    loaded = re.findall(r"=> (.+?)(?: \(0x|$)", run("ldd", tree / "bin/lanner"), re.MULTILINE)
    assert any(path.endswith("/liblanner.so.1") for path in loaded)
    for path in map(Path, loaded):
        assert path.resolve().is_relative_to(tree) or re.match(system, path.name), path
    for file in tree.rglob("*"):
        if file.is_file():
            assert bytes(BUILD_ENVIRONMENT) not in file.read_bytes(), file
