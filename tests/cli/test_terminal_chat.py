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


def test_settings_and_the_system_message(chat):
    terminal = chat("--max-tokens", "2")
    terminal.say("/system Be brief.")
    terminal.say("/set max-tokens 5")
    for wrong, cause in ("/set top_p 7", "top_p"), ("/set colour red", "no setting colour"):
        assert re.search(f"error: .*{cause}", terminal.say(wrong))
    shown = terminal.say("hi")
    assert f"prompt: {len(chatml_tokens(('system', 'Be brief.'), ('user', 'hi')))} " in shown
    assert "answer: 5 tokens" in shown
    for command in "/set max_tokens", "/system", "/clear":
        terminal.say(command)
    shown = terminal.say("hi")
    assert f"prompt: {len(chatml_tokens(('user', 'hi')))} " in shown and "answer: 2 tokens" in shown


def test_an_unknown_command_is_not_sent(chat):
    terminal = chat("--max-tokens", "1")
    shown = terminal.say("/sistem x")
    assert "no command /sistem" in shown and "prompt:" not in shown
    for message in "/usr/bin is what?", " /sistem x", "// a comment":
        assert terminal.prompt_tokens(message) == len(chatml_tokens(("user", message)))
        terminal.say("/clear")


def test_saving_and_loading(chat, tmp_path):
    path, notes = tmp_path / "my chat.json", tmp_path / "notes"
    notes.write_text("precious")
    first = chat("--system", "s")
    for line in "/set max_tokens 3", "one", f"/save '{path}'", f"/save {path}":
        assert "error" not in first.say(line)
    assert "not a saved chat" in first.say(f"/save {notes}") and notes.read_text() == "precious"
    assert sorted(tmp_path.iterdir()) == [path, notes]

    second = chat()
    second.say(f"/load {path}".replace("my ", "my\\ "))
    (tmp_path / "newer").write_text(path.read_text().replace('"version":1', '"version":2'))
    assert "version 2" in second.say(f"/load {tmp_path}/newer")
    assert "cannot open" in second.say(f"/load {tmp_path}/absent")
    shown = second.say("two")
    turns = ("system", "s"), ("user", "one"), ("assistant", "xxx"), ("user", "two")
    assert f"prompt: {len(chatml_tokens(*turns))} " in shown and "answer: 3 tokens" in shown
