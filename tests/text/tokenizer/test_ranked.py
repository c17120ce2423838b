"""tekken.json and tiktoken.model, against tiktoken."""

import base64
import json
import subprocess

import pytest
import tiktoken
from text.tokenizer.tokenizer_styles import TEKKEN

LETTERS = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
KIMI = "|".join(
    [
        r"[\p{Han}]+",
        *(
            rf"[^\r\n\p{{L}}\p{{N}}]?{LETTERS[0]}{a}{LETTERS[1]}{b}(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
            for a, b in ("*+", "+*")
        ),
        r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ]
)
TEXT = "We'll camelCase 12345 ab漢字、かなcd é aaaaa ¿x?/\n\n  end[INST] <s"
# Every short stretch of the text, so that a wrong cut or order gives other tokens.
DATA = TEXT.encode()
STRETCHES = [DATA[i : i + n] for n in (2, 3, 5) for i in range(len(DATA) - n)][::-1]
RANKED = list(dict.fromkeys([bytes([byte]) for byte in range(256)] + STRETCHES))
ENCODED = [base64.b64encode(token).decode() for token in RANKED]


def expected(pattern, first_id, specials):
    ranks = {token: first_id + rank for rank, token in enumerate(RANKED)}
    oracle = tiktoken.Encoding("", pat_str=pattern, mergeable_ranks=ranks, special_tokens=specials)
    return oracle.encode(TEXT, allowed_special="all")


@pytest.fixture
def tokenize(lanner, tmp_path):
    def tokenize():
        line = [lanner, "tokenize", tmp_path, TEXT, "--add-special", "--json"]
        done = subprocess.run(line, capture_output=True, text=True)
        return json.loads(done.stdout)["tokens"] if done.returncode == 0 else done.stderr

    return tokenize


def test_tekken(tokenize, tmp_path):
    names = ["<unk>", "<s>", "</s>", "[INST]"]
    config = {"default_num_special_tokens": 9, "default_vocab_size": 9 + len(RANKED)}
    unused = base64.b64encode(b" camel").decode()
    file = {
        "config": config | {"pattern": TEKKEN},
        "vocab": [{"rank": i, "token_bytes": one} for i, one in enumerate([*ENCODED, unused])],
    }
    (tmp_path / "tekken.json").write_text(json.dumps(file))
    assert "special_tokens" in tokenize()
    file["special_tokens"] = [{"rank": i, "token_str": name} for i, name in enumerate(names)]
    (tmp_path / "tekken.json").write_text(json.dumps(file))
    assert tokenize() == [1, *expected(TEKKEN, 9, {"[INST]": 3})]


def test_tiktoken(tokenize, tmp_path):
    lines = [f"{token} {rank}\n" for rank, token in enumerate(ENCODED)]
    (tmp_path / "tiktoken.model").write_text("".join(lines))
    assert "tokenizer_class" in tokenize()
    added = {len(RANKED) + 2: {"content": "[INST]", "special": True}}
    settings = {"tokenizer_class": "TikTokenTokenizer", "added_tokens_decoder": added}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    assert tokenize() == expected(KIMI, 0, {"[INST]": len(RANKED) + 2})
    (tmp_path / "tiktoken.model").write_text("".join(lines[1:]))
    assert "line 1" in tokenize()
