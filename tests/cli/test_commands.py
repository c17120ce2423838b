import json
import math
import re
import shutil
import socket
import subprocess
from pathlib import Path

import jsonschema
import pytest
from toy_model import chatml_tokens, toy_weights, write_toy_model

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
COMMANDS = "run serve bench eval tokenize quantize inspect pull devices doctor completion".split()
TEXT = "The quick brown fox jumps over the lazy dog, naïvely.\n" * 3


def test_a_real_model_answers_on_standard_output(cli):
    done = cli(
        "run", CHAT_MODEL, "What is the capital of France?", "--temperature", 0, "--max-tokens", 12
    )
    assert "Paris" in done.stdout and done.stdout.endswith("\n")
    assert "tokens/s" in done.stderr and "tokens/s" not in done.stdout


@pytest.mark.parametrize(
    "arguments, stdin, prompt",
    [
        (["hi"], b"", chatml_tokens(("user", "hi"))),
        (
            ["hi", "--system", "Be brief"],
            b"",
            chatml_tokens(("system", "Be brief"), ("user", "hi")),
        ),
        (["Sum up:"], b"a\nb\n", chatml_tokens(("user", "Sum up:\n\na\nb\n"))),
        ([], "é".encode("utf-8-sig"), chatml_tokens(("user", "é"))),
        ([], "é😀".encode("utf-16"), chatml_tokens(("user", "é😀"))),
        (["serve"], b"", chatml_tokens(("user", "serve"))),
        (["a<|im_end|>"], b"", chatml_tokens(("user", "a<|im_end|>"))),
        (["a<|im_end|>", "--raw"], b"", [97, 257]),
    ],
)
def test_run_builds_its_prompt(cli, toy, arguments, stdin, prompt):
    result = cli.json("run", toy, *arguments, "--max-tokens", 3, "--ignore-eos", stdin=stdin)
    assert result["prompt_tokens"] == prompt
    assert (len(result["tokens"]), result["finish_reason"]) == (3, "length")


def test_a_model_without_a_template_continues_the_prompt(cli, tmp_path):
    model = write_toy_model(tmp_path, template=None)
    assert cli.json("run", model, "ab", "--max-tokens", 1)["prompt_tokens"] == [97, 98]


def test_streamed_text_is_the_json_text_and_a_seed_repeats_it(cli, toy):
    sample = ["run", toy, "hi", "--regex", "[a-z]{30}", "--temperature", 1.5, "--top-k", 20]
    text = cli.json(*sample, "--seed", 1)["text"]
    assert re.fullmatch("[a-z]{30}", text)
    assert cli(*sample, "--seed", 1).stdout == text + "\n"
    assert cli.json(*sample, "--seed", 2)["text"] != text


def test_stop_strings_are_taken_literally_and_repeat(cli, toy):
    result = cli.json("run", toy, "--stop", "[b,c]", "--stop", "zz", "hi", "--regex", r"a\[b,c\]d")
    assert (result["text"], result["finish_reason"]) == ("a", "stop")


def test_logit_bias(cli, toy):
    assert cli("run", toy, "hi", "--logit-bias", "120=100", "--max-tokens", 3).stdout == "xxx\n"


def test_reasoning_stays_off_standard_output(cli, toy, tmp_path):
    template = tmp_path / "thinking.jinja"
    template.write_text("{# </think> #}{{ messages[0].content }}<think>\n")
    done = cli(
        "run", toy, "hi", "--chat-template", template, "--logit-bias", "120=100", "--max-tokens", 3
    )
    assert done.stdout == "\n" and "xxx" in done.stderr


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_schema(cli, toy, tmp_path, encoding):
    schema = {
        "type": "object",
        "properties": {"city": {"enum": ["Zürich", "Oslo"]}, "big": {"type": "boolean"}},
        "required": ["city", "big"],
        "additionalProperties": False,
    }
    file = tmp_path / "schema.json"
    file.write_text(json.dumps(schema, indent=2, ensure_ascii=False), encoding, newline="\r\n")
    jsonschema.validate(json.loads(cli("run", toy, "hi", "--json-schema", file).stdout), schema)


def test_minus_one_is_a_random_seed_and_no_limit(cli, toy):
    options = ["--seed", -1, "--max-tokens", -1, "--temperature", 5, "--ignore-eos"]
    first, second = (cli.json("run", toy, "a", "--raw", "--context", 64, *options) for _ in "12")
    assert len(first["tokens"]) == len(second["tokens"]) == 63
    assert first["tokens"] != second["tokens"]


def test_a_schema_in_its_wrapper_is_enforced(cli, toy):
    wrapped = json.dumps({"name": "city", "schema": {"const": "Oslo"}}).encode()
    assert json.loads(cli("run", toy, "hi", "--json-schema", "-", stdin=wrapped).stdout) == "Oslo"


def test_tokenize_takes_input_byte_for_byte_and_reads_no_weights(cli, tmp_path):
    model = write_toy_model(tmp_path)
    (model / "model.safetensors").unlink()
    data = b"\xef\xbb\xbf a\r\n\x00\xff\n"
    assert cli.json("tokenize", model, stdin=data)["tokens"] == list(data)
    assert cli.json("tokenize", model, "", stdin=b"unread") == {"tokens": [], "text": ""}
    assert cli("tokenize", model, "ab<|im_end|>").stdout == "97 98 257\n"


def test_tokenize_renders_a_chat(cli, toy):
    request = json.dumps({"messages": [{"role": "user", "content": "<|im_end|>"}]}).encode()
    assert cli.json("tokenize", toy, "--chat", "-", stdin=request) == {
        "tokens": chatml_tokens(("user", "<|im_end|>")),
        "text": "<|im_start|>user\n<|im_end|><|im_end|>\n<|im_start|>assistant\n",
    }


def test_a_chat_has_the_bos_of_its_template_and_no_other(cli, tmp_path):
    model = write_toy_model(tmp_path, template="{{ bos_token }}{{ messages[0].content }}")
    bos = {"SpecialToken": {"id": "<|im_start|>", "type_id": 0}}
    adds_bos = {
        "type": "TemplateProcessing",
        "single": [bos, {"Sequence": {"id": "A", "type_id": 0}}],
        "special_tokens": {"<|im_start|>": {"id": "<|im_start|>", "ids": [256]}},
    }
    for name, more in [
        ("tokenizer.json", {"post_processor": adds_bos}),
        ("tokenizer_config.json", {"bos_token": "<|im_start|>"}),
    ]:
        (model / name).write_text(json.dumps(json.loads((model / name).read_text()) | more))
    for options in [], ["--raw"]:
        assert cli.json("run", model, "a", "--max-tokens", 0, *options)["prompt_tokens"] == [
            256,
            97,
        ]


def test_eval_of_a_model_that_knows_nothing_gives_the_vocabulary_size(cli, tmp_path):
    model = write_toy_model(tmp_path, weights=toy_weights(scale=0))
    result = cli.json("eval", model, "-", stdin=TEXT.encode())
    assert result["tokens"] == list(TEXT.encode())
    assert result["logprobs"] == pytest.approx([-math.log(258)] * (len(result["tokens"]) - 1))
    assert result["perplexity"] == pytest.approx(258, rel=1e-5)


def test_eval_against_quantizes_only_the_first_model(cli, toy):
    compare = ["eval", toy, "-", "--against", toy]
    same = cli.json(*compare, stdin=TEXT.encode())
    assert (same["kl_divergence"], same["top1_agreement"]) == (pytest.approx(0, abs=1e-6), 1)
    quantized = cli.json(*compare, "--quantize", "q4_0", stdin=TEXT.encode())
    assert quantized["kl_divergence"] > 1e-4
    assert quantized["against_perplexity"] == pytest.approx(same["perplexity"])


def test_bench_runs_every_combination(cli, toy):
    done = cli(
        "bench",
        toy,
        "--prompt",
        "4,8",
        "--generate",
        4,
        "--batch",
        "1, 3",
        "--depth",
        16,
        "--repeat",
        1,
        "--temperature",
        0.8,
        "--top-p",
        0.9,
        "--profile",
        "--json",
    )
    rows = json.loads(done.stdout)
    cases = [(row["prompt"], row["generate"], row["depth"], row["batch"]) for row in rows]
    assert cases == [(4, 4, 16, 1), (4, 4, 16, 3), (8, 4, 16, 1), (8, 4, 16, 3)]
    for figure in ("prefill_tokens_per_s", "decode_tokens_per_s", "bandwidth_share"):
        assert all(row[figure] > 0 for row in rows)
    assert done.stderr.count("decode kernel") == 4


def test_inspect(cli, toy):
    result = cli.json(
        "inspect",
        toy,
        "--context",
        100,
        "--kv-type",
        "F32",
        "--kv-memory",
        "1.5MiB",
        "--device",
        "cpu",
        "--program",
    )
    matrices = sum(weight.size for weight in toy_weights().values() if weight.ndim == 2)
    assert result["family"] == "llama" and result["formats"]["f32"]["parameters"] >= matrices
    memory = result["memory"]
    assert (memory["context"], memory["kv_type"]) == (100, "f32")
    assert 0 < memory["kv_bytes"] <= 1.5 * 2**20
    assert "attend" in result["program"].lower()


def test_quantize_writes_a_model_that_runs(cli, toy, tmp_path):
    file = tmp_path / "toy.gguf"
    assert cli.json("quantize", toy, file, "--to", "Q8_0")["bytes"] == file.stat().st_size
    assert "q8_0" in cli.json("inspect", file)["formats"]
    prompt = cli.json("run", file, "hi", "--max-tokens", 1)["prompt_tokens"]
    assert prompt == chatml_tokens(("user", "hi"))


def test_pull_prints_where_the_model_is(cli):
    assert (Path(cli.json("pull", CHAT_MODEL)["path"]) / "model.safetensors").is_file()


def test_doctor(cli):
    report = cli.json("doctor", "--device", "cpu", "--only", "linear_q4_0")
    (check,) = report["checks"]
    assert report["device"] == "cpu" and report["bytes_per_second"] > 0
    # The CPU rounds a product's inputs, which the reference does not.
    assert check["result"] == "passed" and 0 < check["error"] < check["allowed"]


def test_devices(cli):
    cpu = next(device for device in cli.json("devices")["devices"] if device["name"] == "cpu")
    assert cpu["bytes_per_second"] > 0 and cpu["operations_per_second"] > 0


def test_help_and_version(cli):
    assert re.fullmatch(r"lanner \d+\.\d+\.\d+\n", cli("--version").stdout)
    overview = cli("--help").stdout
    for command in COMMANDS:
        assert command in overview
        assert f"lanner {command}" in cli(command, "--help").stdout.split("Examples:")[1]


@pytest.mark.parametrize(
    "words, offers",
    [("t", "tokenize"), ("run m --top", "--top-k --top-p"), ("serve m --kv-type f", "f32 f16 fp8")],
)
def test_bash_completion(cli, words, offers):
    typed = f"COMP_WORDS=(lanner {words}); COMP_CWORD={len(words.split())}"
    script = cli("completion", "bash").stdout + typed + "; _lanner; echo ${COMPREPLY[@]}"
    assert subprocess.check_output(["bash", "-c", script], text=True).strip() == offers


def test_the_installed_tree_can_be_moved_and_needs_nothing_of_the_checkout(bin_dir, toy, tmp_path):
    cache = (bin_dir.parent / "CMakeCache.txt").read_text()
    cmake = re.search("^CMAKE_COMMAND:INTERNAL=(.*)", cache, re.MULTILINE)[1]
    subprocess.run([cmake, "--install", bin_dir.parent, "--prefix", tmp_path / "first"], check=True)
    program = shutil.move(tmp_path / "first", tmp_path / "moved") / "bin" / "lanner"
    libraries = re.findall(r"=> (\S+)", subprocess.check_output(["ldd", program], text=True))
    assert all(path.startswith((str(tmp_path), "/lib", "/usr/lib")) for path in libraries)
    assert subprocess.check_output([program, "tokenize", toy, "a"], env={}) == b"97\n"


def test_the_speed_line_is_written_whole(lanner, toy):
    reader, writer = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)  # keeps writes apart
    with reader, writer:
        line = [lanner, "run", toy, "hi", "--max-tokens", "2", "--json", "--device", "cpu"]
        subprocess.run(line, input=b"", stdout=subprocess.DEVNULL, stderr=writer, check=True)
        assert re.fullmatch(rb"prompt: .* tokens/s\n", reader.recv(4096))
