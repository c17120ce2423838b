"""What `make install` gives, after it has been moved."""

import re
import shlex
from pathlib import Path

import pytest
from cli.test_terminal_chat import Terminal
from packaging_support import BUILD_ENVIRONMENT, ROOT, SMOL, assert_self_contained, examples, run

TOOLS = BUILD_ENVIRONMENT / "bin"
CC, NM = (TOOLS / f"x86_64-conda-linux-gnu-{name}" for name in ("gcc", "nm"))
STRICT = ["-Wall", "-Wextra", "-Wpedantic", "-Werror"]


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    folder = tmp_path_factory.mktemp("install")
    run("make", "-C", ROOT, "install", f"PREFIX={folder}/first é place")
    return (folder / "first é place").rename(folder / "moved")


def build(tree, source, program, *options):
    variables = {"PKG_CONFIG_PATH": tree / "lib/pkgconfig"}
    flags = run(TOOLS / "pkg-config", "--cflags", "--libs", "lanner", variables=variables)
    run(CC, *STRICT, *options, source, *shlex.split(flags), "-o", program)
    return program


def symbols(*libraries):
    listing = run(NM, "-D", "--defined-only", "--without-symbol-versions", *libraries)
    return set(re.findall(r" [^A ] (\S+)$", listing, re.MULTILINE))


def test_the_command_needs_nothing_of_the_checkout(tree, toy, lanner):
    assert_self_contained(tree)
    for arguments in (["--version"], ["run", toy, "hi", "--seed", 1, "--max-tokens", 9, "--json"]):
        assert run(tree / "bin/lanner", *arguments) == run(lanner, *arguments)
    run(tree / "bin/lanner", "run", status=2)


@pytest.mark.skipif(not Path("/lib/terminfo/x/xterm").exists(), reason="no description of xterm")
def test_the_chat_reads_the_systems_terminal_descriptions(tree, toy):
    terminal = Terminal([tree / "bin/lanner", "run", str(toy)])
    shown = terminal.expect("> ")
    assert terminal.leave() == 0
    assert "dumb terminal" not in shown


def test_exports_only_the_header(tree):
    declared = set(re.findall(r"\b(lanner_\w+)\((?!\*)", (tree / "include/lanner.h").read_text()))
    assert symbols(tree / "lib/liblanner.so") == declared
    bundled = symbols(*(tree / "lib/lanner").glob("*.so*"))
    assert "lanner.SSL_new" in bundled
    assert all(name.startswith("lanner.") for name in bundled)


def test_the_example_builds_with_cmake_and_chats(tree, tmp_path):
    options = [f"-DCMAKE_PREFIX_PATH={tree}", f"-DCMAKE_C_COMPILER={CC}"]
    run(TOOLS / "cmake", "-S", ROOT / "examples/c", "-B", tmp_path, *options)
    run(TOOLS / "cmake", "--build", tmp_path)
    assert "Paris" in run(tmp_path / "chat", SMOL, stdin="What is the capital of France?\n")
    run(tmp_path / "chat", tmp_path / "absent.gguf", status=1)


@pytest.mark.parametrize(("number", "language"), [(0, ["-std=c99"]), (1, ["-xc++", "-std=c++11"])])
def test_the_manuals_examples(tree, tmp_path, number, language):
    sources = examples("c.md", "c")
    assert len(sources) == 2
    (tmp_path / "example.c").write_text(sources[number])
    assert "Paris" in run(build(tree, tmp_path / "example.c", tmp_path / "example", *language))


def test_the_api_is_free_of_leaks_and_bad_accesses(tree, toy, tmp_path):
    source = Path(__file__).with_name("api_driver.c")
    run(build(tree, source, tmp_path / "driver", "-fsanitize=address"), toy)
