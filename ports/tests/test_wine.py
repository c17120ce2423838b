"""What only the Windows build has. Wine makes a Windows console of a pseudo-terminal."""

import os
import re
from pathlib import Path

import pexpect
import pytest
from released import PATIENCE_SECONDS, QUESTION, ROOT, SMOL, Program


@pytest.fixture
def console(released):
    program, *arguments = [*released.command, "run", SMOL, "--device", "cpu", "--temperature", "0"]
    chat = pexpect.spawn(
        program, arguments, PATIENCE_SECONDS, env=released.variables, encoding="utf-8"
    )
    chat.expect("Ctrl-D")
    chat.expect(">")
    yield chat
    chat.close(force=True)


def say(chat, line, reply):
    chat.send(line + "\r")
    chat.expect(reply)
    chat.expect(">")


def leave(chat, keys):
    chat.send(keys)
    chat.expect(pexpect.EOF)
    assert chat.wait() == 0


def test_the_cache_has_no_symbolic_links(released, built, home):
    released("pull", SMOL)
    files = list(home.glob("cache/hub/models--*/snapshots/*/*"))
    assert "model.safetensors" in {file.name for file in files}
    assert not any(file.is_symlink() for file in files)
    assert not list(home.glob("cache/hub/models--*/blobs/*")), "no file is kept twice"
    assert SMOL in built("list", variables={"HF_HUB_CACHE": str(home / "cache/hub")})


def test_the_console_reads_and_shows_any_letter(console, home):
    saved = home / "Gespräch.json"
    say(console, "Say: Grüße, Жук", "tokens/s")
    say(console, "/save Z:" + str(saved).replace("/", "\\"), "saved")
    assert "Grüße, Жук" in saved.read_text(encoding="utf-8")
    say(console, "/Жé", "(?s)error:.*/Жé")
    leave(console, "/bye\r")


def test_ctrl_c_stops_an_answer_and_not_the_chat(console):
    say(console, "/set logit_bias 104=100", "is")
    console.send("Go on for ever\r")
    console.expect("(?s)(x.*){4}")
    console.sendintr()
    console.expect(">")
    say(console, "/clear", "forgotten")
    leave(console, "\x04")


def test_asking_for_mpi_is_explained(released):
    names = {"RANK": "0", "SIZE": "2", "LOCAL_RANK": "0", "LOCAL_SIZE": "2"}
    variables = {f"OMPI_COMM_WORLD_{name}": value for name, value in names.items()}
    error = released("run", SMOL, "hi", "--tensor-parallel", 2, status=1, variables=variables)
    assert "this build has no MPI" in error


def tool(name):
    folder = Path(os.environ["LANNER_ENV"], "../windows/compiler/bin")
    return Program([folder / f"x86_64-w64-mingw32-{name}"], os.environ)


def test_the_c_library(released):
    tree = Path(released.command[-1]).parents[1]
    source, program = ROOT / "examples/c/chat.c", tree / "bin/chat.exe"
    tool("gcc")(source, f"-I{tree}/include", tree / "lib/lanner.lib", "-o", program)
    chat = Program(["wine", program], released.variables)
    assert "Paris" in chat(SMOL, stdin=f"{QUESTION}\n".encode())

    listing = tool("objdump")("-p", tree / "bin/lanner.dll")
    names = listing.split("[Ordinal/Name Pointer] Table")[1].split("\n\n")[0].splitlines()[1:]
    declared = re.findall(r"\b(lanner_\w+)\((?!\*)", (tree / "include/lanner.h").read_text())
    assert {line.split()[-1] for line in names if "]" in line} == set(declared)
