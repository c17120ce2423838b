"""What pip installs, in a fresh virtual environment outside the checkout."""

import shutil
import sys

import pytest
from packaging_support import BUILD_ENVIRONMENT, ROOT, SMOL, assert_self_contained, examples, run

PIP = [sys.executable, "-m", "pip"]
# Hatchling is among the test tools, so that nothing is downloaded.
OFFLINE = ["--no-index", "--no-build-isolation"]


def install(wheel, folder):
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    run(*PIP, "--python", folder / "bin/python", "install", "--no-index", wheel)
    return folder


@pytest.fixture(scope="module")
def venv(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(*PIP, "wheel", *OFFLINE, "-w", folder, ROOT)
    (wheel,) = folder.glob("lanner-*-py3-none-manylinux_2_28_*.whl")
    assert wheel.stat().st_size < 50e6
    return install(wheel, folder / "my venv")


def check_command(venv):
    assert_self_contained(next(venv.glob("lib/*/site-packages/lanner")))
    version = run(venv / "bin/python", "-c", "import lanner; print(lanner.__version__)", cwd=venv)
    assert run(venv / "bin/lanner", "--version") == f"lanner {version}"
    assert (
        next(venv.glob("lib/*/site-packages/lanner-*")).name == f"lanner-{version[:-1]}.dist-info"
    )
    answer = run(venv / "bin/lanner", "run", SMOL, "The capital of France?", "--temperature", 0)
    assert "Paris" in answer
    run(venv / "bin/python", "-m", "lanner", "run", status=2, cwd=venv)


def test_the_command(venv):
    check_command(venv)


def test_the_manuals_examples_run_and_are_typed(venv, tmp_path):
    script = tmp_path / "examples.py"
    blocks = examples("../README.md", "python") + examples("python.md", "python")
    script.write_text("\n".join(blocks))
    assert "Paris" in run(venv / "bin/python", script, cwd=tmp_path)
    checker = [sys.executable, "-m", "mypy", "--strict", "--python-executable", venv / "bin/python"]
    run(*checker, script, cwd=tmp_path)


def test_ignores_the_libraries_that_the_process_already_has(venv, tmp_path):
    """Stand-ins with the usual names come first, and stop the process if any is called."""
    compiler = BUILD_ENVIRONMENT / "bin/x86_64-conda-linux-gnu-gcc"
    rivals = {
        "libcurl.so.4": "curl_easy_init",
        "libcrypto.so.3": "EVP_sha256",
        "libstdc++.so.6": "__cxa_throw",
        "libpcre2-8.so.0": "pcre2_compile_8",
    }
    for name, function in rivals.items():
        source = f"void {function}(void) {{ __builtin_trap(); }}"
        options = ["-shared", "-xc", "-", f"-Wl,-soname,{name}", "-o", tmp_path / name]
        run(compiler, *options, stdin=source)
    script = f"""
import ctypes, glob
for rival in glob.glob("./*.so.*"):
    ctypes.CDLL(rival, ctypes.RTLD_GLOBAL)
import lanner
try:
    lanner.LLM({SMOL!r}).chat("hi", temperature=-1)
except lanner.InvalidRequest as error:
    print(error)
"""
    assert "temperature" in run(venv / "bin/python", "-c", script, cwd=tmp_path)


@pytest.mark.long
def test_installs_from_a_git_url(tmp_path):
    """The last commit is built, for the CPU alone, with this checkout's compiler."""
    run("git", "clone", ROOT, tmp_path / "clone")
    variables = {
        "MAKEFLAGS": f"ENV={BUILD_ENVIRONMENT.parent}",
        "CMAKE_OPTIONS": "-DLANNER_CUDA=OFF -DLANNER_VULKAN=OFF",
    }
    venv = tmp_path / "venv"
    run(sys.executable, "-m", "venv", venv)
    run(venv / "bin/pip", "install", f"git+file://{tmp_path}/clone", variables=variables)
    shutil.rmtree(tmp_path / "clone")
    check_command(venv)
