"""Times the refusals of past_limits.py, and ordinary work at one size and at ten times that.

    PYTHONPATH=tests .env/test/bin/python -m limits.measure [refusals] [scaling]

Times are processor time, so other programs disturb them little.
"""

import ctypes
import json
import re
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from limits import past_limits
from limits.past_limits import PROSE, RAW, user
from server.live_server import LiveServer
from text.chat.chat_cases import WEATHER, call, result, say
from toy_model import write_toy_model

ROOT = Path(__file__).resolve().parents[2]
LANNER = ROOT / "build/bin/lanner"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REPEATS = 3


def processor_seconds(server):
    clock = ctypes.c_int()
    ctypes.CDLL(None).clock_getcpuclockid(server.process.pid, ctypes.byref(clock))
    return time.clock_gettime(clock.value)


def memory_mib(server, field):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.search(rf"{field}:\s*(\d+)", status)[1]) / 1024


def cost(server, action):
    """Seconds, and how far memory rose."""
    Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")  # forgets the peak
    seconds, memory = processor_seconds(server), memory_mib(server, "VmRSS")
    action()
    return processor_seconds(server) - seconds, memory_mib(server, "VmHWM") - memory


def children_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def refusals(scratch):
    toy = write_toy_model(scratch / "toy")
    for name in past_limits.REQUESTS:
        with past_limits.capped_server(LANNER, toy) as server:
            seconds, memory = cost(server, lambda: past_limits.check_request(server, name))  # noqa: B023
        print(f"{name:20} {seconds:5.2f} s {memory:5.0f} MiB", flush=True)
    for name in past_limits.FILES:
        (scratch / name).mkdir()
        before = children_seconds()
        past_limits.check_file(LANNER, name, scratch / name)
        print(f"{name:20} {children_seconds() - before:5.2f} s", flush=True)


def chat(rounds):
    calling = say("assistant", None, tool_calls=[call()])
    exchange = [*user("Weather?"), calling, result(), say("assistant", "Sunny.")]
    return {"messages": exchange * rounds, "tools": [WEATHER]}


def schema(objects):
    def fields(i):
        return {
            "type": "object",
            "properties": {f"k{i}_{j}": {"type": "string"} for j in range(10)},
        }

    root = {"type": "object", "properties": {f"o{i}": fields(i) for i in range(objects)}}
    return {"prompt": "a", "max_tokens": 0, "structured_outputs": {"json": root}}


def ignored_json(items):
    return {"tokens": [], "unknown": [{"id": i, "name": "é", "tags": [1.5]} for i in range(items)]}


# name: (route, what makes a body of some size, the usual size)
WORK = {
    "tokenizing 400 kB of prose": ("/tokenize", lambda n: {"prompt": PROSE * n}, 7150),
    "tokenizing one word of 100 kB": ("/tokenize", lambda n: {"prompt": "a" * n}, 100_000),
    "templating 1,000 messages": ("/tokenize", chat, 250),
    "parsing 1 MB of JSON": ("/detokenize", ignored_json, 20_000),
    "compiling a schema of 1,000 keys": (RAW, schema, 100),
    "detokenizing 100,000 tokens": ("/detokenize", lambda n: {"tokens": [*range(20000)] * n}, 5),
}
# name: (the markup of a chat template, a reply around TEXT)
REPLIES = {
    "JSON call": ("<tool_call>", '<tool_call>{"name": "f", "arguments": {"s": "TEXT"}}'),
    "JSON call, name last": ("<tool_call>", '<tool_call>{"arguments": {"s": "TEXT"}, "name": "f"}'),
    "XML call": ("<function= <parameter=", "<function=f><parameter=s>TEXT</parameter></function>"),
    "Gemma call": ("<|tool_call>", '<|tool_call>call:f{s:<|"|>TEXT<|"|>}<tool_call|>'),
    "harmony": ("<|channel|> <|message|>", "<|channel|>final<|message|>TEXT"),
}


def request_cost(route, body, options):
    with LiveServer(LANNER, *options, "--device", "cpu", "--threads", 1) as server:
        server.json(RAW, schema(1))  # so that one-time work is done
        return cost(server, lambda: server.json(route, body))


def reply_cost(markup, reply):
    command = [LANNER.with_name("reply_time_driver"), markup]
    return json.loads(subprocess.check_output(command, input=reply, text=True))


def compare(name, measure):
    (seconds, memory), (seconds10, memory10) = (
        map(statistics.median, zip(*(measure(times) for _ in range(REPEATS)), strict=True))
        for times in (1, 10)
    )
    print(
        f"{name:45} {1000 * seconds:6.1f} ms {memory:5.1f} MiB;"
        f" ten times: {1000 * seconds10:6.1f} ms {memory10:5.1f} MiB",
        flush=True,
    )


def scaling(scratch):
    options = [MODEL, "--chat-template", ROOT / "tests/text/chat/agent.jinja"]
    toy = [write_toy_model(scratch / "toy")]
    for name, (route, make, size) in WORK.items():
        model = toy if route == RAW else options
        compare(name, lambda times: request_cost(route, make(size * times), model))  # noqa: B023
    for name, (markup, reply) in REPLIES.items():
        compare(
            f"parsing a reply of 100 kB: {name}",
            lambda times: reply_cost(markup, reply.replace("TEXT", "a < b" * 20_000 * times)),  # noqa: B023
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for part in (refusals, scaling):
            if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
                part(Path(scratch))
