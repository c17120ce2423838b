"""A real model, through the command of an archive that was unpacked outside the checkout."""

import contextlib
import json
import re
import signal
import subprocess
import sys

import openai
import pytest
from released import PATIENCE_SECONDS, QUESTION, SMOL

STORY = "Erzähl eine Geschichte über 日本."


@pytest.fixture(scope="module")
def snapshot(released, home):
    released("pull", SMOL)
    (folder,) = home.glob("cache/hub/models--*/snapshots/*")
    return folder


def test_a_pulled_model_is_listed_and_runs_offline(released, snapshot):
    assert SMOL in released("list")
    assert "Paris" in released.answer(SMOL, QUESTION, variables={"HF_HUB_OFFLINE": "1"})["text"]


@pytest.mark.parametrize(
    "arguments",
    [[QUESTION], [STORY], [STORY, "--quantize", "q8_0"], [QUESTION, "--tensor-parallel", 2]],
)
def test_gives_the_tokens_of_this_machines_build(released, built, snapshot, arguments):
    expected = built.answer(snapshot, *arguments)["tokens"]
    assert len(expected) >= 8
    assert released.answer(snapshot, *arguments)["tokens"] == expected


def test_piped_text_keeps_its_bytes(released, snapshot):
    text = "Grüße 😀\r\nafter a Ctrl-Z: \x1a the end"
    assert json.loads(released("tokenize", snapshot, "--json", stdin=text.encode()))["text"] == text


def test_reads_the_utf16_that_powershell_writes(released, snapshot):
    assert "Paris" in released.answer(snapshot, stdin=QUESTION.encode("utf-16"))["text"]


def test_writes_a_gguf_and_runs_it(released, snapshot, home):
    file = home / "größer 模型.gguf"
    released("quantize", snapshot, file, "--to", "q8_0")
    assert "Paris" in released.answer(file, QUESTION)["text"]


def test_an_error_spells_a_path_as_it_was_given(released, home):
    assert "naïve 模型.gguf: no such file" in released(
        "run", home / "naïve 模型.gguf", "hi", status=1
    )


@contextlib.contextmanager
def serving(released, *options):
    """Gives a client, and at the end presses Ctrl-C, which must stop the server in good order."""
    on_windows = sys.platform == "win32"  # where only Ctrl-Break can be sent to one program
    flags = subprocess.CREATE_NEW_PROCESS_GROUP if on_windows else 0
    with released.start(
        *["serve", SMOL, "--device", "cpu", "--port", 0, *options],
        stdin=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        creationflags=flags,
    ) as server:
        try:
            lines = (re.search(r"http://127\.0\.0\.1:\d+", line.decode()) for line in server.stderr)
            url = next(filter(None, lines))[0]
            with openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client:
                yield client
                server.send_signal(signal.CTRL_BREAK_EVENT if on_windows else signal.SIGINT)
                assert server.wait(PATIENCE_SECONDS) == 0
        finally:
            server.kill()


def ask(client, text, **fields):
    messages = [{"role": "user", "content": text}]
    return client.chat.completions.create(model=SMOL, messages=messages, temperature=0, **fields)


def test_serves_the_openai_sdk(released, built, snapshot):
    with serving(released) as client:
        assert [model.id for model in client.models.list()] == [SMOL]
        chunks = ask(client, STORY, max_tokens=48, stream=True)
        text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        assert text == built.answer(snapshot, STORY)["text"]

        city = {"type": "object", "properties": {"city": {"enum": ["Paris", "東京"]}}}
        schema = {"name": "city", "schema": city | {"required": ["city"]}}
        reply = ask(
            client, QUESTION, response_format={"type": "json_schema", "json_schema": schema}
        )
        assert json.loads(reply.choices[0].message.content)["city"] == "Paris"

        taken = released("serve", SMOL, "--port", client.base_url.port, status=1)
        assert "in use" in taken


def test_prefixes_on_disk_outlive_the_server(released, snapshot, home):
    reused = []
    for _ in range(2):
        with serving(released, "--kv-disk", home / "pages") as client:
            usage = ask(client, "One, two, three. " * 100, max_tokens=1).usage
            reused.append(usage.prompt_tokens_details.cached_tokens)
    assert reused[0] == 0 and reused[1] > 400


def test_rm_leaves_nothing(released, home):
    cache = {"HF_HOME": str(home / "other cache")}
    released("tokenize", SMOL, "hi", variables=cache)
    assert list(home.glob("other cache/hub/models--*"))
    released("rm", SMOL, variables=cache)
    assert not list(home.glob("other cache/hub/models--*"))
