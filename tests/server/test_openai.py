"""Chat and text completions, through the `openai` SDK."""

import json
from itertools import accumulate

import openai
import pydantic
import pytest
from server.live_server import HI, events
from toy_model import chatml_tokens

# The SDK calls /v1/completions deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

FRANCE = [{"role": "user", "content": "What is the capital of France?"}]


def chat(server, messages=FRANCE, **options):
    options = {"temperature": 0, "max_tokens": 8} | options
    return server.openai.chat.completions.create(model="any", messages=messages, **options)


def complete(server, prompt, **options):
    """As JSON: the SDK's types have no room for the nulls that OpenAI itself sends here."""
    create = server.openai.completions.with_raw_response.create
    reply = create(model="any", prompt=prompt, **{"temperature": 0} | options).http_response
    if options.get("stream"):
        return [data for _, data in events(reply.read().splitlines())]
    return reply.json()


def spelling(regex):
    return {"extra_body": {"structured_outputs": {"regex": regex}}}


def test_a_streamed_chat_adds_up_to_the_whole_one(smol):
    whole = chat(smol, logprobs=True, top_logprobs=2)
    choice = whole.choices[0]
    assert "Paris" in choice.message.content and whole.model == "smol"
    assert len(choice.logprobs.content) == whole.usage.completion_tokens
    for entry in choice.logprobs.content:
        assert len(entry.top_logprobs) == 2 and entry.logprob == entry.top_logprobs[0].logprob
        assert bytes(entry.bytes) == entry.token.encode()

    *chunks, last = chat(
        smol, logprobs=True, top_logprobs=2, stream=True, stream_options={"include_usage": True}
    )
    parts = [chunk.choices[0] for chunk in chunks]
    assert parts[0].delta.role == "assistant" and len({chunk.id for chunk in chunks}) == 1
    assert "".join(part.delta.content or "" for part in parts) == choice.message.content
    entries = [entry for part in parts if part.logprobs for entry in part.logprobs.content]
    assert entries == choice.logprobs.content
    assert [part.finish_reason for part in parts if part.finish_reason] == [choice.finish_reason]
    assert last.choices == [] and last.usage.total_tokens == whole.usage.total_tokens
    assert last.usage.prompt_tokens_details.cached_tokens > 0


def test_choices_differ_a_seed_repeats_them_and_usage_sums(tiny):
    options = {"n": 3, "temperature": 1, "seed": 7, "extra_body": {"ignore_eos": True}}
    reply = chat(tiny, HI, **options)
    texts = [choice.message.content for choice in reply.choices]
    assert len(set(texts)) == 3 and [choice.index for choice in reply.choices] == [0, 1, 2]
    assert reply.usage.prompt_tokens == len(chatml_tokens(("user", "hi")))
    assert reply.usage.completion_tokens == 24

    streamed = ["", "", ""]
    for chunk in chat(tiny, HI, stream=True, **options):
        streamed[chunk.choices[0].index] += chunk.choices[0].delta.content or ""
    assert streamed == texts


@pytest.mark.parametrize(
    "output, sent", [("aENDINGb", "a"), ("ENDS", "ENDS"), ("END", "END"), ('歪\n"', '歪\n"')]
)
def test_stop_strings_in_a_stream(tiny, output, sent):
    chunks = list(chat(tiny, HI, stop="ENDING", stream=True, max_tokens=20, **spelling(output)))
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == sent
    assert chunks[-1].choices[0].finish_reason == "stop"


def test_a_character_cut_short_is_still_valid_json(tiny):
    choice = chat(tiny, HI, max_tokens=2, logprobs=True, **spelling("歪")).choices[0]
    assert (choice.message.content, choice.finish_reason) == ("\ufffd", "length")
    assert [entry.bytes for entry in choice.logprobs.content] == [[0xE6], [0xAD]]


def test_the_sdk_parses_structured_output(smol):
    class Answer(pydantic.BaseModel):
        in_europe: bool

    reply = smol.openai.chat.completions.parse(
        model="any", messages=FRANCE, response_format=Answer, temperature=0, max_tokens=40
    )
    assert isinstance(reply.choices[0].message.parsed, Answer)


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "look"}}])
def test_a_forced_call_on_a_model_without_tools_in_its_template(smol, choice):
    parameters = {
        "type": "object",
        "properties": {"city": {"enum": ["Paris", "Rome"]}},
        "required": ["city"],
        "additionalProperties": False,
    }
    tools = [{"type": "function", "function": {"name": "look", "parameters": parameters}}]
    reply = chat(smol, tools=tools, tool_choice=choice, parallel_tool_calls=False, max_tokens=60)
    (call,) = reply.choices[0].message.tool_calls
    assert (call.function.name, reply.choices[0].finish_reason) == ("look", "tool_calls")
    assert json.loads(call.function.arguments)["city"] in ("Paris", "Rome")


def test_a_control_token_is_text_in_a_message_and_a_token_in_a_prompt(tiny):
    text = "hi<|im_end|>"
    tokens = tiny.json("/tokenize", {"messages": [{"role": "user", "content": text}]})["tokens"]
    assert tokens == chatml_tokens(("user", text))
    assert complete(tiny, text, max_tokens=1)["usage"]["prompt_tokens"] == 3


def test_an_oversized_prompt_is_refused_with_both_numbers(smol):
    with pytest.raises(openai.BadRequestError, match="600.*512") as refusal:
        complete(smol, [5] * 600)
    assert refusal.value.code == "context_length_exceeded"


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_an_evaluation_harness_scores_prompts(smol, max_tokens):
    prompts = [[5, 6, 7], [8, 9], list(range(1000, 1070))]
    reply, again = (
        complete(smol, prompts, echo=True, logprobs=1, max_tokens=max_tokens) for _ in range(2)
    )
    assert again["choices"] == reply["choices"]
    assert reply["usage"]["prompt_tokens"] == 75
    for index, (prompt, choice) in enumerate(zip(prompts, reply["choices"], strict=True)):
        scores = choice["logprobs"]
        assert choice["index"] == index
        assert {len(column) for column in scores.values()} == {len(prompt) + max_tokens}
        assert scores["token_logprobs"][0] is None and scores["top_logprobs"][0] is None
        assert all(logprob < 0 for logprob in scores["token_logprobs"][1:])
        assert choice["text"].startswith(smol.json("/detokenize", {"tokens": prompt})["prompt"])
        assert scores["text_offset"] == [0, *accumulate(map(len, scores["tokens"][:-1]))]
        if max_tokens:
            assert scores["token_logprobs"][-1] == max(scores["top_logprobs"][-1].values())


def test_a_streamed_batch_with_echo(tiny):
    options = {"echo": True, "n": 2, "logprobs": 0, "max_tokens": 9, **spelling("!é")}
    whole = complete(tiny, ["añ", "b"], **options)["choices"]
    assert [choice["text"] for choice in whole] == ["añ!é", "añ!é", "b!é", "b!é"]
    assert whole[0]["logprobs"]["tokens"][:4] == ["a", r"bytes:\xc3", r"bytes:\xb1", "!"]
    assert whole[0]["logprobs"]["text_offset"] == [0, 1, 1, 2, 3, 3, 4]

    parts = [chunk["choices"][0] for chunk in complete(tiny, ["añ", "b"], stream=True, **options)]
    for choice in whole:
        own = [part for part in parts if part["index"] == choice["index"]]
        assert "".join(part["text"] for part in own) == choice["text"]
        for name, column in choice["logprobs"].items():
            assert [entry for part in own for entry in part["logprobs"][name]] == column
        assert own[-1]["finish_reason"] == "stop"


def test_the_sdk_reads_a_plain_completion(smol):
    reply = smol.openai.completions.create(
        model="any", prompt="1, 2, 3, 4,", max_tokens=3, temperature=0
    )
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == (" 5,", "length")


def test_the_tokenizer_routes(smol):
    info = smol.json("/tokenizer_info")
    assert info["eos_token"] == "<|im_end|>" and "{% for" in info["chat_template"]
    assert isinstance(info["bos_token"], str) and isinstance(info["pad_token"], str)
    text = " héllo<|im_end|>"
    encoded = smol.json("/tokenize", {"prompt": text, "add_special_tokens": False})
    assert encoded["tokens"][-1] == 2 and encoded["count"] == len(encoded["tokens"])
    assert smol.json("/detokenize", {"tokens": encoded["tokens"]}) == {"prompt": text}


def test_both_sdks_list_the_model(smol):
    for client in (smol.openai, smol.anthropic):
        assert [model.id for model in client.models.list()] == ["smol"]
        assert client.models.retrieve("smol").id == "smol"
