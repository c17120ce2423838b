"""The tokenizer and templates in a GGUF that lanner wrote, against `tokenizers` and `gguf`."""

import json
import subprocess

import gguf
import pytest
from checkpoint.model_writers import EMBEDDING, normal, write_folder
from text.tokenizer.tokenizer_styles import awkward_texts, make_styles

BYTE_LEVEL = ["llama-bpe", "qwen2", "qwen35", "gpt-4o", "tekken", "bloom", "gpt-2", "smollm"]
TEXT = "".join(awkward_texts(300, 2))
PADDING = 3


@pytest.fixture(scope="module")
def styles():
    return make_styles()


def write_model(tokenizer, path, **config):
    rows = tokenizer.get_vocab_size() + PADDING
    folder = write_folder(path, {EMBEDDING: normal(rows, 256)}, vocab_size=rows, **config)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.mark.parametrize("name", [*BYTE_LEVEL, "gemma4", "llama2", "mistral"])
def test_tokens_survive(name, styles, driver, lanner, tmp_path):
    family = "gemma4_text" if name == "gemma4" else "llama"
    folder = write_model(styles[name], tmp_path / "m", model_type=family)
    driver.run("quantize", folder, "m.gguf", "q8_0")
    # SentencePiece and `tokenizers` disagree about the space after an added token.
    text = TEXT + "<think>a</s>"
    if name in ("llama2", "mistral"):
        text = "a" + TEXT.replace("<", "")
    command = [lanner, "tokenize", tmp_path / "m.gguf", "--add-special", "--json"]
    done = subprocess.run(command, input=text.encode(), capture_output=True, check=True)
    assert json.loads(done.stdout)["tokens"] == styles[name].encode(text).ids
    if name in BYTE_LEVEL:
        assert gguf.GGUFReader(tmp_path / "m.gguf").fields["tokenizer.ggml.pre"].contents() == name


def test_special_tokens_and_templates(styles, driver, tmp_path):
    tokenizer = styles["gpt-2"]
    bos, eos, end, think = map(tokenizer.token_to_id, ("<s>", "</s>", "<|end|>", "<think>"))
    folder = write_model(tokenizer, tmp_path / "m", eos_token_id=[end, eos])
    templates = [{"name": "default", "template": "A"}, {"name": "tool_use", "template": "B"}]
    settings = {"eos_token": {"content": "</s>"}, "chat_template": templates}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    driver.run("quantize", folder, "m.gguf", "q8_0")

    fields = gguf.GGUFReader(tmp_path / "m.gguf").fields
    keys = {name.removeprefix("tokenizer."): field.contents() for name, field in fields.items()}
    assert [keys[f"ggml.{role}_token_id"] for role in ("bos", "eos", "eot")] == [bos, eos, end]
    assert (keys["chat_template"], keys["chat_template.tool_use"]) == ("A", "B")
    kinds = [gguf.TokenType(keys["ggml.token_type"][id]).name for id in (0, end, think, -PADDING)]
    assert kinds == ["NORMAL", "CONTROL", "USER_DEFINED", "UNUSED"]
