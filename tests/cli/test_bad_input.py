"""Each fault gives one message that names its cause, and nothing on standard output."""

import json
import socket
import struct

import numpy as np
import pytest
from toy_model import toy_weights, write_toy_model

UP = "model.layers.1.mlp.up_proj.weight"


@pytest.mark.parametrize(
    "arguments, cause",
    [
        ("", "no command"),
        ("walk", "walk"),
        ("run", "MODEL"),
        ("run m", "no prompt"),
        ("run m hi there", "there"),
        ("run m hi --frobnicate", "--frobnicate"),
        ("run m hi --temperature hot", "--temperature"),
        ("run m hi --temperature nan", "--temperature"),
        ("run m hi --top-p 1.5", "--top-p"),
        ("run m hi --max-tokens -2", "--max-tokens"),
        ("run m hi --seed 1.5", "--seed"),
        ("run m hi --logit-bias 5", "--logit-bias"),
        ("run m hi --logit-bias x=1", "--logit-bias"),
        ("run m hi --logit-bias 5=101", "--logit-bias for token 5 must be a number from -100 to"),
        ("run m hi --threads 0", "--threads"),
        ("run m hi --context 99999999999", "--context"),
        ("run m hi --kv-memory 4X", "--kv-memory"),
        ("run m hi --kv-type q3", "f32, f16, bf16, q8"),
        ("run m hi --raw --system s", "--raw"),
        ("bench m --batch 1,,2", "--batch"),
        ("bench m --batch 1,", "--batch"),
        ("quantize m out.gguf", "--to"),
        ("serve m --port 70000", "--port"),
    ],
)
def test_bad_usage(cli, arguments, cause):
    assert cause in cli.error(*arguments.split(), status=2)


def test_an_empty_key_does_not_open_the_server(cli, toy):
    assert "--api-key" in cli.error("serve", toy, "--api-key", "", status=2)


@pytest.mark.parametrize(
    "changes, causes",
    [
        ({"model_type": "mamba"}, ["mamba"]),
        ({"quantization_config": {"quant_method": "hqq"}}, ["hqq"]),
        ({"num_key_value_heads": 3}, ["heads"]),
        ({"num_hidden_layers": 3}, ["layers.2"]),
        ({"weights": {k: v for k, v in toy_weights().items() if k != UP}}, ["1.mlp.up_proj"]),
        ({"weights": toy_weights() | {UP: np.ones((96, 64), "f4")}}, ["up_proj", "96", "128"]),
        ({"weights": toy_weights() | {UP: np.ones((128, 64), "i4")}}, ["up_proj", "i32"]),
    ],
)
def test_inconsistent_or_unknown_model(cli, tmp_path, changes, causes):
    message = cli.error("run", write_toy_model(tmp_path, **changes), "hi").lower()
    assert all(cause in message for cause in causes), message


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json"])
@pytest.mark.parametrize("share", [0, 0.01, 0.9])
def test_cut_file(cli, tmp_path, name, share):
    file = write_toy_model(tmp_path) / name
    file.write_bytes(file.read_bytes()[: int(file.stat().st_size * share)])
    assert name in cli.error("run", tmp_path, "hi")


def test_cut_gguf(cli, toy, tmp_path):
    file = tmp_path / "cut.gguf"
    cli("quantize", toy, file, "--to", "q8_0")
    for size in (file.stat().st_size - 100, 2000, 3):
        file.write_bytes(file.read_bytes()[:size])
        assert "cut.gguf" in cli.error("run", file, "hi")


def test_unused_tensors_get_a_warning_and_known_leftovers_do_not(cli, tmp_path):
    extra = {"model.stray.weight", "model.layers.0.self_attn.rotary_emb.inv_freq"}
    write_toy_model(tmp_path, weights=toy_weights() | {name: np.ones(8, "f4") for name in extra})
    log = cli("run", tmp_path, "hi", "--max-tokens", 1).stderr
    assert "stray" in log and "inv_freq" not in log
    assert (
        "stray" not in cli("run", tmp_path, "hi", "--max-tokens", 1, "--log-level", "error").stderr
    )


def test_a_model_too_large_for_memory(cli, tmp_path):
    width = 1 << 24
    write_toy_model(tmp_path, intermediate_size=width, num_hidden_layers=100)
    header, end = {}, 0
    for name, weight in toy_weights().items():
        shape = [width if size == 128 else size for size in weight.shape]
        layers = range(100) if ".0." in name else [] if ".1." in name else [0]
        for layer in layers:
            begin, end = end, end + 4 * int(np.prod(shape))
            entry = {"dtype": "F32", "shape": shape, "data_offsets": [begin, end]}
            header[name.replace(".0.", f".{layer}.")] = entry
    text = json.dumps(header).encode()
    with open(tmp_path / "model.safetensors", "wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(8 + len(text) + end)  # over a terabyte, all of it a hole
    message = cli.error("run", tmp_path, "hi")
    (tmp_path / "model.safetensors").unlink()
    assert "iB" in message and "free" in message


@pytest.fixture
def taken_port():
    """Nothing listens there, and nothing else can."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


def test_no_network(cli, tmp_path, taken_port):
    env = {"HF_HUB_CACHE": str(tmp_path), "HF_ENDPOINT": f"http://127.0.0.1:{taken_port}"}
    assert "127.0.0.1" in cli.error("pull", "some/model", env=env | {"no_proxy": "*"})
    assert "HF_HUB_OFFLINE" in cli.error("pull", "some/model", env=env | {"HF_HUB_OFFLINE": "1"})


def test_a_port_in_use(cli, toy, taken_port):
    assert f"port {taken_port}" in cli.error("serve", toy, "--port", taken_port)


@pytest.mark.parametrize(
    "arguments, stdin, causes",
    [
        ("run ./absent.gguf hi", "", ["absent.gguf"]),
        ("run TOY hi --device cuda:63", "", ["cuda"]),
        ("run TOY --raw --context 512", "x" * 600, ["600", "512"]),
        ("run TOY hi --context 4096 --kv-memory 64K", "", ["--context 4096", "--kv-memory"]),
        ("run TOY hi --logit-bias 9999=1", "", ["--logit-bias", "9999"]),
        ("run TOY hi --min-tokens 5 --max-tokens 3", "", ["--min-tokens", "3"]),
        ("bench TOY --batch 4 --max-batch 2", "", ["--batch 4 is more than --max-batch 2"]),
        ("run TOY hi --draft none --draft-tokens 3", "", ["--draft-tokens has no use"]),
        ("run TOY hi --chat-template absent.jinja", "", ["--chat-template absent.jinja"]),
        ("run TOY hi --json-schema absent.json", "", ["absent.json"]),
        ("run TOY hi --json-schema /dev/stdin", "{:", ["/dev/stdin", "JSON"]),
        ("run TOY hi --json-schema /dev/stdin", '{"pattern": "("}', ["pattern", "("]),
        ("tokenize TOY --chat /dev/stdin", '{"messages": 3}', ["/dev/stdin", "messages"]),
        ("eval TOY /dev/stdin", "", ["/dev/stdin", "empty"]),
        ("eval TOY /", "", ["directory"]),
    ],
)
def test_other_faults(cli, toy, arguments, stdin, causes):
    words = [toy if word == "TOY" else word for word in arguments.split()]
    message = cli.error(*words, stdin=stdin.encode())
    assert all(cause in message for cause in causes), message
