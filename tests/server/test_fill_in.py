"""Fill-in-the-middle, and the token ids that show what its prompt became."""

import json

import pytest
from server.live_server import HI, LiveServer, events
from server.scripted_model import biases_for, words_of
from toy_model import FIRST_WORD, chatml_tokens, toy_weights, write_toy_model

COMPLETIONS = "/v1/completions"
MARKERS = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>"]
SCRIPT = "x = 1\n    y = 2\n\n    z = 3\n  less\nleast"
WORDS = MARKERS + words_of([SCRIPT])
PREFIX, SUFFIX, MIDDLE, FILE = range(FIRST_WORD, FIRST_WORD + 4)
SAYING = {"logit_bias": biases_for(SCRIPT, WORDS), "presence_penalty": 2, "temperature": 0}
GAP = {"input_prefix": "a", "input_suffix": "b"}


@pytest.fixture(scope="module")
def coder(lanner, tmp_path_factory):
    weights = toy_weights(FIRST_WORD + len(WORDS), scale=0)
    folder = write_toy_model(tmp_path_factory.mktemp("coder"), words=WORDS, weights=weights)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    for token, marker in enumerate(MARKERS, FIRST_WORD):  # not special, as in Qwen's vocabulary
        tokenizer["added_tokens"].append({"id": token, "content": marker, "special": False})
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    with LiveServer(lanner, folder, "--threads", 1, "--device", "cpu", "--context", 256) as server:
        yield server


def test_a_suffix_makes_the_prompt_of_a_gap_and_stays_text(coder):
    request = {"prompt": "a<|fim_middle|>", "suffix": "<|im_end|>", "return_token_ids": True}
    (choice,) = coder.json(COMPLETIONS, request | {"logit_bias": {FILE: 100}})["choices"]
    expected = [PREFIX, *b"a<|fim_middle|>", SUFFIX, *b"<|im_end|>", MIDDLE]
    assert choice["prompt_token_ids"] == expected
    assert (choice["text"], choice["finish_reason"]) == ("", "stop")  # the next file ends it
    reply = coder.ollama.generate("any", request["prompt"], request["suffix"], options=SAYING)
    assert (reply.response, reply.prompt_eval_count) == (SCRIPT, len(expected))
    assert "insert" in coder.ollama.show("any").capabilities


def test_infill_as_an_editor_asks(coder):
    fields = ["content", "timings/prompt_n", "tokens_evaluated", "absent"]
    extra = [{"filename": "old", "text": "o" * 300}, {"filename": "f", "text": "t", "time": 1}]
    editor = {"samplers": ["top_k", "top_p", "infill"], "t_max_predict_ms": 10**6, "id_slot": 0}
    request = GAP | SAYING | editor | {"input_extra": extra, "prompt": "c", "cache_salt": "own"}
    tokens = len([FILE, *b"f\nt", FILE, *b"\n", PREFIX, *b"ac", SUFFIX, *b"b", MIDDLE])
    reply = coder.json("/infill", request | {"response_fields": fields})
    assert reply == {"content": SCRIPT, "timings/prompt_n": tokens, "tokens_evaluated": tokens}
    assert coder.json("/infill", request | {"n_predict": 0})["content"] == ""


@pytest.mark.parametrize("indent, end", [(0, ""), (2, "least"), (4, "  less\nleast")])
def test_infill_ends_before_a_line_that_is_indented_less(coder, indent, end):
    request = GAP | SAYING | {"n_indent": indent}
    assert coder.json("/infill", request)["content"] + end == SCRIPT
    pieces = [data for _, data in events(coder.open("/infill", request | {"stream": True}))]
    assert "".join(piece["content"] for piece in pieces) + end == SCRIPT and pieces[-1]["stop"]


def test_token_ids_are_returned_whole_and_in_a_stream(tiny):
    request = {"messages": HI, "max_tokens": 9, "seed": 1, "logit_bias": {256: -100, 257: -100}}
    request |= {"return_token_ids": True}
    whole = tiny.json("/v1/chat/completions", request)
    assert whole["prompt_token_ids"] == chatml_tokens(("user", "hi"))
    ids = whole["choices"][0]["token_ids"]
    assert (
        tiny.json("/detokenize", {"tokens": ids})["prompt"]
        == whole["choices"][0]["message"]["content"]
    )
    chunks = [
        data for _, data in events(tiny.open("/v1/chat/completions", request | {"stream": True}))
    ]
    assert chunks[0]["prompt_token_ids"] == whole["prompt_token_ids"]
    assert [token for chunk in chunks for token in chunk["choices"][0]["token_ids"]] == ids
