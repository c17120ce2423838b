"""An input past each limit in docs/limits.md, mostly far past, and the refusal it must get."""

import contextlib
import json
import resource
import struct
import subprocess
from pathlib import Path

from server.live_server import HI, LiveServer
from toy_model import write_toy_model

MEMORY_CAP = 1 << 30
BIG = 30_000_000  # bytes, which a body may have
CHAT, RAW = "/v1/chat/completions", "/v1/completions"
PROSE = "The quick brown fox jumps over the lazy dog, 123 times.\n"


def user(text):
    return [{"role": "user", "content": text}]


def constrained(**kind):
    return {"prompt": "a", "structured_outputs": kind}


def references(count):
    chain = {str(i): {"$ref": f"#/$defs/{i + 1}"} for i in range(count)}
    return {"$ref": "#/$defs/0", "$defs": chain | {str(count): {}}}


ONE_OF_20 = {"anyOf": [{"minimum": i} for i in range(20)]}
NAMESPACE = {"type": "namespace", "name": "n" * 257, "tools": [{"type": "function", "name": "f"}]}
SCORED = {"prompt": [[1] * 4000] * 3, "n": 128, "echo": True, "logprobs": 1}

# name: (route, what makes the body, part of the message)
REQUESTS = {
    "body": (CHAT, lambda: " " * (100 << 20), "limit of 32"),
    "JSON nesting": (CHAT, lambda: "[" * BIG, "128 levels"),
    "JSON values": (CHAT, lambda: "[" + "[]," * (BIG // 3), "2000000 values"),
    "JSON keys": (CHAT, lambda: dict.fromkeys(range(1_000_000), 0), "250000 keys"),
    "messages": (CHAT, lambda: {"messages": HI * 100_001}, "100000 items"),
    "long chat": (CHAT, lambda: {"messages": user(PROSE * (BIG // 60))}, "has about 2"),
    "long word": (RAW, lambda: {"prompt": "a" * BIG}, "about 30000000 tokens"),
    "long batch": (RAW, lambda: {"prompt": [PROSE * 500] * 1000}, "has 28000 tokens"),
    "n": (RAW, lambda: {"prompt": "a", "n": 129}, "128"),
    "sequences": (RAW, lambda: {"prompt": ["a"] * 1025}, "1024 sequences"),
    "scored tokens": (RAW, lambda: SCORED, "1048576 tokens"),
    "stop strings": (RAW, lambda: {"prompt": "a", "stop": ["a"] * 100_000}, "0 to 64"),
    "stop string": (RAW, lambda: {"prompt": "a", "stop": "a" * BIG}, "0 to 4096"),
    "stop tokens": (RAW, lambda: {"prompt": "a", "stop_token_ids": [1] * 10**6}, "0 to 256"),
    "biases": (RAW, lambda: {"prompt": "a", "logit_bias": dict.fromkeys(range(9999), 1)}, "1024"),
    "logprobs": (RAW, lambda: {"prompt": "a", "logprobs": 21}, "0 to 20"),
    "namespace": ("/v1/responses", lambda: {"input": "a", "tools": [NAMESPACE]}, "256"),
    "schema": (RAW, lambda: constrained(json={"const": "a" * BIG}), "1048576 bytes"),
    "pattern": (RAW, lambda: constrained(regex="a" * BIG), "1048576 bytes"),
    "choices": (RAW, lambda: constrained(choice=["a" * BIG]), "1048576 bytes"),
    "automaton": (RAW, lambda: constrained(regex="^.*a.{40}$"), "too complex"),
    "alternatives": (RAW, lambda: constrained(regex="|" * 1_040_000), "too complex"),
    "groups": (RAW, lambda: constrained(regex="(" * 10**6), "100 deep"),
    "combinations": (RAW, lambda: constrained(json={"allOf": [ONE_OF_20] * 9}), "10000"),
    "references": (RAW, lambda: constrained(json=references(10_000)), "128"),
    "multipleOf": (RAW, lambda: constrained(json={"multipleOf": 100_001}), "multipleOf"),
}


def cap_memory(process_id=0):
    resource.prlimit(process_id, resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))


@contextlib.contextmanager
def capped_server(lanner, model):
    options = ["--device", "cpu", "--threads", 1, "--max-batch", 4, "--kv-memory", "16M"]
    with LiveServer(lanner, model, *options) as server:
        cap_memory(server.process.pid)
        yield server


def check_request(server, name):
    route, make_body, cause = REQUESTS[name]
    reply = server.json(route, make_body(), status=413 if name == "body" else 400)
    assert cause in reply["error"]["message"], reply
    assert len(reply["error"]["message"]) < 1000


def sparse(path, size, start=b""):
    with open(path, "wb") as file:
        file.write(start)
        file.truncate(size)
    return path


def with_file(name, size, start=b""):
    def make(folder):
        sparse(write_toy_model(folder) / name, size, start)
        return [folder, "hi"]

    return make


def with_config(**config):
    return lambda folder: [write_toy_model(folder, **config), "hi"]


def with_tokenizer(**fields):
    def make(folder):
        file = write_toy_model(folder) / "tokenizer.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | fields))
        return [folder, "hé"]

    return make


def with_template(source):
    return with_config(template=source)


def huge_schema(folder):
    return [write_toy_model(folder), "hi", "--json-schema", sparse(folder / "schema", 1 << 40)]


def many_tensors(folder):
    start = b"GGUF" + struct.pack("<IQQ", 3, 1 << 30, 0)
    return [sparse(folder / "model.gguf", 1 << 40, start), "hi"]


def sequence(kind, step):
    return {"type": "Sequence", kind: [step] * 60}


DOUBLE = {"type": "Replace", "pattern": {"String": "h"}, "content": "hh"}
BYTES = {"type": "ByteLevel", "use_regex": False}
FOREVER = "{% for i in range(99999) %}{% for j in range(99999) %}BODY{% endfor %}{% endfor %}"
GROWING = (
    "{% set n = namespace(v='x' * 99) %}{% for i in range(9999) %}{% set n.v = NEXT %}{% endfor %}"
)

# name: (what makes the arguments of `lanner run` in a folder, part of the message)
FILES = {
    "input file": (huge_schema, "limit of 256"),
    "config file": (with_file("config.json", 1 << 40), "limit is 268435456"),
    "tokenizer file": (with_file("tokenizer.json", 1 << 40), "limit is 268435456"),
    "header": (with_file("model.safetensors", 1 << 40, struct.pack("<Q", 1 << 39)), "not a safet"),
    "tensors": (many_tensors, "claims 1073741824 tensors"),
    "layers": (with_config(num_hidden_layers=10**6), "at most 1024"),
    "width": (with_config(hidden_size=1 << 40), "16777216"),
    "vocabulary": (with_tokenizer(added_tokens=[{"id": 1 << 31, "content": "a"}]), "4194303"),
    "normalizer": (with_tokenizer(normalizer=sequence("normalizers", DOUBLE)), "16 times"),
    "pre-tokenizer": (with_tokenizer(pre_tokenizer=sequence("pretokenizers", BYTES)), "than 2"),
    "template source": (with_template("x" * BIG), "longer than"),
    "template nesting": (with_template("{% if 1 %}" * 99_999), "nested too deeply"),
    "template chain": (with_template("{{ 1" + "+1" * 99_999 + " }}"), "too long"),
    "template recursion": (with_template("{% macro f() %}{{f()}}{% endmacro %}{{f()}}"), "1024"),
    "template loop": (with_template(FOREVER.replace("BODY", "")), "steps"),
    "template printing": (with_template(FOREVER.replace("BODY", "{{ messages }}")), "steps"),
    "template text": (with_template(GROWING.replace("NEXT", "n.v + n.v")), "text of more than"),
    "template values": (with_template("{{ [1] * 10**12 }}"), "steps"),
    "template range": (with_template("{{ range(10**12) }}"), "over 100000 items"),
}


def check_file(lanner, name, folder):
    make_arguments, cause = FILES[name]
    command = [lanner, "run", *make_arguments(folder), "--device", "cpu", "--threads", "1"]
    done = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, preexec_fn=cap_memory
    )
    for file in Path(folder).iterdir():  # pytest keeps its folders, and these look enormous
        file.unlink()
    assert done.returncode == 1 and cause in done.stderr, done.stderr[-1000:]
