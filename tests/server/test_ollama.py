"""Ollama's API, through its own client and LangChain's. Chat completions are the oracle."""

import json

import numpy as np
import pytest
from ollama import ResponseError
from server.live_server import HI, LiveServer

CHAT = "/v1/chat/completions"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
SAMPLING = {"seed": 3, "temperature": 0.7, "top_k": 20, "repeat_penalty": 1.1}
OPTIONS = SAMPLING | {"num_predict": 12, "num_ctx": 2048, "num_gpu": 99}
ONE = {"num_predict": 1}


def completion(server, messages, **fields):
    return server.json(CHAT, {"messages": messages, "max_tokens": 12} | SAMPLING | fields)


def text_of(reply):
    return reply["choices"][0]["message"]["content"]


@pytest.fixture(scope="module")
def embedder(lanner):
    with LiveServer(lanner, f"mini={EMBEDDER}", "--device", "cpu", "--context", 16) as server:
        yield server


def test_a_chat_is_the_same_streamed_or_whole(tiny):
    messages = [{"role": "system", "content": "Be brief."}, *HI]
    expected = completion(tiny, messages, logprobs=True, top_logprobs=2)
    request = {"options": OPTIONS, "logprobs": True, "top_logprobs": 2}
    whole = tiny.ollama.chat("any", messages, **request)
    pieces = list(tiny.ollama.chat("any", messages, stream=True, **request))
    assert "".join(piece.message.content for piece in pieces) == text_of(expected)
    assert [piece.done for piece in pieces] == [False] * (len(pieces) - 1) + [True]
    assert whole.message.content == text_of(expected)
    entries = expected["choices"][0]["logprobs"]["content"]
    for got in (whole.logprobs, [entry for piece in pieces for entry in piece.logprobs or []]):
        assert [entry.logprob for entry in got] == [entry["logprob"] for entry in entries]
    for last in (whole, pieces[-1]):
        assert (last.model, last.done_reason, last.eval_count) == ("toy", "length", 12)
        assert last.prompt_eval_count == expected["usage"]["prompt_tokens"]
    with tiny.open("/api/chat", {"messages": HI, "options": ONE}) as response:  # streams by default
        assert response.headers["Content-Type"] == "application/x-ndjson"


def test_generate_continues_its_context_or_a_raw_prompt(tiny):
    first = tiny.ollama.generate("any", "hi", system="Be brief.", options=OPTIONS)
    messages = [{"role": "system", "content": "Be brief."}, *HI]
    assert first.response == text_of(completion(tiny, messages))
    second = tiny.ollama.generate("any", "é?", context=first.context, options=OPTIONS)
    messages += [
        {"role": "assistant", "content": first.response},
        {"role": "user", "content": "é?"},
    ]
    assert second.response == text_of(completion(tiny, messages))
    raw = tiny.json("/v1/completions", {"prompt": "hi", "max_tokens": 12} | SAMPLING)
    assert (
        tiny.ollama.generate("any", "hi", raw=True, options=OPTIONS).response
        == raw["choices"][0]["text"]
    )
    assert tiny.ollama.generate("any").done_reason == "load"


def test_calls_results_and_thinking_reach_the_template(mirror):
    tool = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}
    theirs = [
        {
            "role": "assistant",
            "thinking": "hm",
            "tool_calls": [{"function": {"name": "f", "arguments": {"x": 1}}}],
        },
        {"role": "tool", "tool_name": "f", "content": "result"},
    ]
    call = {"id": "i", "type": "function", "function": {"name": "f", "arguments": '{"x": 1}'}}
    ours = [
        {"role": "assistant", "content": "", "reasoning_content": "hm", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "i", "content": "result"},
    ]
    for think, fields in (
        ("high", {"reasoning_effort": "high"}),
        (False, {"enable_thinking": False}),
    ):
        request = {"options": OPTIONS, "think": think, "logprobs": True}
        got = mirror.ollama.chat("any", HI + theirs, tools=[tool], **request)
        expected = completion(mirror, HI + ours, tools=[tool], logprobs=True, **fields)
        assert got.prompt_eval_count == expected["usage"]["prompt_tokens"]
        assert (
            got.logprobs[0].logprob == expected["choices"][0]["logprobs"]["content"][0]["logprob"]
        )


def test_a_format_constrains_the_answer(tiny):
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    answer = tiny.ollama.chat("any", HI, format=schema, options={"seed": 1}).message.content
    assert isinstance(json.loads(answer)["ok"], bool)
    assert (
        tiny.ollama.generate("any", "hi", format="json", options=OPTIONS).response.lstrip()[0]
        == "{"
    )


def test_old_turns_give_way_to_the_context(mirror):
    old = [{"role": "user", "content": "x" * 2500}, {"role": "assistant", "content": "y"}]
    count = mirror.ollama.chat("any", HI, options=ONE).prompt_eval_count
    assert mirror.ollama.chat("any", old + HI, options=ONE).prompt_eval_count == count
    for keep in ({"truncate": False}, {"options": {"num_ctx": 8192}}):
        error = mirror.json("/api/chat", {"messages": old + HI} | keep, status=400)["error"]
        assert "maximum context length" in error


@pytest.mark.parametrize(
    "name, fields",
    [
        ("options.mirostat", {"options": {"mirostat": 2}}),
        ("options.temperature", {"options": {"temperature": -1}}),
        ("template", {"template": "{{ .Prompt }}"}),
        ("format", {"format": "yaml"}),
        ("context", {"context": [1, 2, 3]}),
        ("keep_alive", {"keep_alive": "soon"}),
        ("suffix", {"suffix": "end"}),
        ("system", {"system": "a", "raw": True}),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(tiny, name, fields):
    assert tiny.json("/api/generate", {"prompt": "a"} | fields, status=400)["error"].startswith(
        name
    )


def test_listings(tiny, embedder):
    (model,), (running,) = tiny.ollama.list().models, tiny.ollama.ps().models
    assert (model.model, model.details.family, model.details.quantization_level) == (
        "toy",
        "llama",
        "F32",
    )
    assert (running.digest, running.context_length, running.size_vram) == (model.digest, 4096, 0)
    shown = tiny.ollama.show("toy")
    assert shown.capabilities == ["completion", "tools"] and "<|im_start|>" in shown.template
    assert shown.modelinfo["llama.context_length"] == 4096
    assert embedder.ollama.show("mini").capabilities == ["embedding"]
    assert tiny.ollama.pull("toy").status == "success"
    assert tiny.json("/api/version")["lanner"] == tiny.json("/version")["version"]


def test_embeddings_are_cut_to_the_context_unless_that_is_forbidden(embedder):
    texts = ["A fox.", "word " * 100]
    expected = embedder.json("/v1/embeddings", {"input": texts, "truncate_prompt_tokens": -1})
    got = embedder.ollama.embed("mini", texts)
    assert list(got.embeddings) == [item["embedding"] for item in expected["data"]]
    assert got.prompt_eval_count == expected["usage"]["prompt_tokens"]
    older = np.array(embedder.ollama.embeddings("mini", texts[1]).embedding)
    np.testing.assert_allclose(older / np.linalg.norm(older), got.embeddings[1], atol=1e-6)
    assert len(embedder.ollama.embed("mini", "a", dimensions=8).embeddings[0]) == 8
    assert embedder.ollama.embed("mini", []).embeddings == []
    with pytest.raises(ResponseError, match="context length"):
        embedder.ollama.embed("mini", texts, truncate=False)


def test_langchain(tiny, embedder):
    from langchain_ollama import ChatOllama, OllamaEmbeddings, OllamaLLM

    settings = {"model": "toy", "base_url": tiny.url, "num_predict": 12, **SAMPLING}
    expected = completion(tiny, HI)
    message = ChatOllama(**settings, validate_model_on_init=True).invoke("hi")
    assert message.content == OllamaLLM(**settings).invoke("hi") == text_of(expected)
    assert message.usage_metadata["total_tokens"] == expected["usage"]["total_tokens"]
    vector = OllamaEmbeddings(model="mini", base_url=embedder.url).embed_query("A fox.")
    assert vector == embedder.json("/v1/embeddings", {"input": "A fox."})["data"][0]["embedding"]
