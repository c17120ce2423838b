import os
import pty
import re
import select
import signal
import termios
import time
from pathlib import Path

import pytest
from server.live_server import wait_for
from toy_model import chatml_tokens

ONLY_X = ["--logit-bias", "120=100"]


class Terminal:
    def __init__(self, command):
        self.process, self.screen = pty.fork()
        if self.process == 0:
            os.execve(command[0], command, {"TERM": "xterm", "LANG": "C"})
        self.unread = ""

    def expect(self, pattern):
        """What was shown up to the next match."""
        while not (match := re.search(pattern, self.unread)):
            assert select.select([self.screen], [], [], 300)[0], self.unread
            self.unread += os.read(self.screen, 1 << 16).decode(errors="replace")
        shown, self.unread = self.unread[: match.end()], self.unread[match.end() :]
        return shown

    def press(self, keys):
        os.write(self.screen, keys.encode())

    def wait_until_reading(self):
        """Between its echo and its next read, the editor does not notice a signal."""
        wait_for(lambda: "\nState:\tS" in Path(f"/proc/{self.process}/status").read_text())

    def say(self, keys):
        """What is shown before the next prompt."""
        self.press(keys + "\r")
        return self.expect(r"\?2004l") + self.expect("\\?2004h.*> ")

    def prompt_tokens(self, keys):
        return int(re.search(r"prompt: (\d+)", self.say(keys))[1])

    def leave(self):
        # The prompt shows just before the terminal turns raw, which discards a pending Ctrl-D.
        wait_for(lambda: not termios.tcgetattr(self.screen)[3] & termios.ICANON)
        self.press("\x04")
        process, self.process = self.process, None
        return os.waitstatus_to_exitcode(os.waitpid(process, 0)[1])


@pytest.fixture
def chat(lanner, toy):
    terminals = []

    def start(*options):
        terminals.append(Terminal([lanner, "run", str(toy), *ONLY_X, *options]))
        terminals[-1].expect("> ")
        return terminals[-1]

    yield start
    for terminal in terminals:
        if terminal.process:
            os.kill(terminal.process, signal.SIGKILL)
            os.waitpid(terminal.process, 0)
        os.close(terminal.screen)


def test_turns_build_on_each_other_and_reuse_the_cache(chat):
    terminal = chat("--max-tokens", "2")
    first = ("user", "a" * 200)
    assert terminal.prompt_tokens(first[1]) == len(chatml_tokens(first))
    second = chatml_tokens(first, ("assistant", "xx"), ("user", "more"))
    assert re.search(rf"prompt: {len(second)} tokens \(\d+ cached\)", terminal.say("more"))
    terminal.say("/clear")
    assert terminal.prompt_tokens("new") == len(chatml_tokens(("user", "new")))
    assert terminal.leave() == 0


@pytest.mark.parametrize(
    "keys, message",
    [
        ("é歪\x7f", "é"),
        ("ac\x1b[D\x1b[3~", "a"),
        ("\x1b[200~one\rtwo\rthree\x1b[201~!", "one\ntwo\nthree!"),
    ],
)
def test_editing_and_pasting(chat, keys, message):
    assert chat("--max-tokens", "1").prompt_tokens(keys) == len(chatml_tokens(("user", message)))


def test_ctrl_c_stops_the_answer_and_not_the_chat(chat):
    terminal = chat("--context", "1000000")
    terminal.press("go\r")
    terminal.expect("xxx")
    terminal.press("\x03")
    assert "token limit" not in terminal.expect("> ")
    terminal.press("dropped")
    terminal.expect("dropped")
    terminal.wait_until_reading()
    terminal.press("\x03")
    terminal.expect("> ")
    assert "Ctrl-C stops" in terminal.say("/help")
    assert terminal.leave() == 0


def test_ctrl_c_while_the_terminal_holds_up_the_answer(chat):
    terminal = chat("--context", "1000000")
    terminal.press("go\r")
    terminal.expect("xxx")
    terminal.press("\x13")  # Ctrl-S
    time.sleep(0.3)  # for the next write to block
    terminal.press("\x03")
    assert "error" not in terminal.expect("> ")
    assert terminal.leave() == 0


def test_the_oldest_turns_make_room(chat):
    terminal = chat("--context", "256", "--max-tokens", "2", "--system", "s")
    assert "dropped" not in terminal.say("a" * 100)
    assert "256" in terminal.say("b" * 300)  # refused, and the conversation stays as it was
    shown = terminal.say("c" * 110)
    assert "dropped the oldest turn" in shown
    assert f"prompt: {len(chatml_tokens(('system', 's'), ('user', 'c' * 110)))} " in shown
