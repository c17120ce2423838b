"""Requests shaped as Claude Code and Codex send them, through the SDKs of their APIs."""

import json

import anthropic
import pytest
from server.live_server import HI, LiveServer, events
from toy_model import chatml_tokens, write_toy_model

# Shows all that reaches it, so that a prompt's length tells what a request became.
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }};{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.reasoning_content }}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}"
    "{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
FRANCE = [{"role": "user", "content": "What is the capital of France?"}]
NOTHING = {"type": "object", "properties": {}, "additionalProperties": False}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
PLACEHOLDER = "[image omitted: this model reads only text]"


@pytest.fixture(scope="module")
def agent(lanner, tmp_path_factory):
    model = write_toy_model(tmp_path_factory.mktemp("agent"), template=TEMPLATE)
    with LiveServer(lanner, model, "--threads", 1, "--context", 1000) as server:
        yield server


def assert_prompt_was(server, tools, *messages):
    """The prefix cache holds the last request's prompt, so it can confirm a guess at it."""
    tokens = [*tools.encode(), *chatml_tokens(*messages)]
    usage = server.json("/v1/completions", {"prompt": tokens, "max_tokens": 1})["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] >= len(tokens) - 64
    return len(tokens)


def input_tokens(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens


def test_a_streamed_message_adds_up_to_the_whole_one(smol):
    request = {"model": "any", "messages": FRANCE, "max_tokens": 12, "stop_sequences": ["."]}
    request["extra_body"] = {"temperature": 0}
    whole = smol.anthropic.messages.create(**request)
    assert whole.content[0].text.endswith("Paris")
    assert (whole.stop_reason, whole.stop_sequence) == ("stop_sequence", ".")
    with smol.anthropic.messages.stream(**request) as stream:
        assert "".join(stream.text_stream) == whole.content[0].text
        streamed = stream.get_final_message()
    assert (streamed.stop_reason, streamed.stop_sequence) == ("stop_sequence", ".")
    assert input_tokens(streamed) == input_tokens(whole)
    assert streamed.usage.output_tokens == whole.usage.output_tokens


def test_each_message_event_is_named_and_claude_codes_extras_are_ignored(agent):
    body = {
        "messages": [
            {
                "role": "user",
                "content": [{"type": "text", "text": "hi", "cache_control": {"type": "ephemeral"}}],
            }
        ],
        "max_tokens": 64000,
        "stream": True,
        "thinking": {"type": "adaptive"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015"}]},
        "output_config": {"effort": "max"},
        "metadata": {"user_id": "u"},
        "logit_bias": {"120": 100},
    }
    headers = {"anthropic-beta": "unheard-of-2030-01-01"}
    sent = [
        event
        for event in events(agent.open("/v1/messages?beta=true", body, headers))
        if event[0] != "ping"
    ]
    assert all(name == data["type"] for name, data in sent)
    assert list(dict.fromkeys(name for name, _ in sent)) == [
        "message_start", "content_block_start", "content_block_delta", "content_block_stop",
        "message_delta", "message_stop",
    ]  # fmt: skip
    last = sent[-2][1]
    assert last["delta"]["stop_reason"] == "max_tokens"
    assert last["usage"]["output_tokens"] == 1000 - len(chatml_tokens(("user", "hi")))


def test_a_claude_code_conversation_keeps_its_order_and_its_prefix(agent):
    rules, thought = "Be brief. " * 10, {"type": "thinking", "thinking": "hm", "signature": "s"}
    call = {"type": "tool_use", "id": "t1", "name": "read", "input": {"a": 3}}
    result = {"type": "tool_result", "tool_use_id": "t1", "content": [IMAGE]}

    def request(nonce):
        billing = f"x-anthropic-billing-header: cch={nonce};"
        return {
            "model": "any",
            "system": [{"type": "text", "text": billing}, {"type": "text", "text": rules}],
            "tools": [
                {"name": "read", "input_schema": NOTHING},
                {"type": "web_search_20250305", "name": "web_search"},
            ],
            "messages": [
                *HI,
                {"role": "system", "content": "middle"},
                {"role": "assistant", "content": [thought, {"type": "text", "text": "ok"}, call]},
                {"role": "user", "content": [result, {"type": "text", "text": "go on " * 20}]},
                {"role": "system", "content": [{"type": "text", "text": "end"}]},
            ],
        }

    first = agent.anthropic.messages.create(**request("1a2b3"), max_tokens=1)
    second = agent.anthropic.messages.create(**request("9f8e7"), max_tokens=1)
    assert second.usage.cache_read_input_tokens >= input_tokens(second) - 64
    length = assert_prompt_was(
        agent,
        "read;",
        ("system", rules),
        ("user", "hi"),
        ("system", "middle"),
        ("assistant", 'hmok<tool_call>{"name": "read", "arguments": {"a": 3}}'),
        ("tool", PLACEHOLDER),
        ("user", "go on " * 20),
        ("system", "end"),
    )
    counted = agent.anthropic.messages.count_tokens(**request("0"))
    assert input_tokens(first) == counted.input_tokens == length


def test_a_last_assistant_message_is_continued(agent):
    messages = [*HI, {"role": "assistant", "content": "Well"}]
    counted = agent.anthropic.messages.count_tokens(model="any", messages=messages)
    assert counted.input_tokens == len(chatml_tokens(("user", "hi"))) + len("Well")


def test_an_oversized_prompt_gets_anthropics_wording(agent):
    tokens = len(chatml_tokens(("user", "x" * 2000)))
    with pytest.raises(anthropic.BadRequestError) as refusal:
        messages = [{"role": "user", "content": "x" * 2000}]
        agent.anthropic.messages.create(model="any", messages=messages, max_tokens=1)
    message = f"prompt is too long: {tokens} tokens > 1000 maximum"
    assert refusal.value.body["error"] == {"type": "invalid_request_error", "message": message}


def test_messages_force_a_tool_or_a_format(agent):
    request = {"model": "any", "messages": HI, "max_tokens": 200}
    called = agent.anthropic.messages.create(
        **request,
        tools=[{"name": name, "input_schema": NOTHING} for name in ("a", "b")],
        tool_choice={"type": "tool", "name": "b", "disable_parallel_tool_use": True},
    )
    assert [(block.name, block.input) for block in called.content] == [("b", {})]
    shape = {"type": "json_schema", "schema": {"const": [1]}}
    formatted = agent.anthropic.messages.create(**request, output_config={"format": shape})
    assert (json.loads(formatted.content[0].text), formatted.stop_reason) == ([1], "end_turn")


def test_a_streamed_response_adds_up_to_the_whole_one(smol):
    request = {"model": "any", "input": FRANCE[0]["content"], "temperature": 0}
    request |= {"max_output_tokens": 7, "include": ["message.output_text.logprobs"]}
    whole = smol.openai.responses.create(**request)
    assert "Paris" in whole.output_text
    assert (whole.status, whole.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (
        "".join(entry.token for entry in whole.output[0].content[0].logprobs) == whole.output_text
    )
    with smol.openai.responses.stream(**request) as stream:
        deltas = [event.delta for event in stream if event.type == "response.output_text.delta"]
        assert "".join(deltas) == stream.get_final_response().output_text == whole.output_text


def test_a_codex_conversation(agent):
    rules = "Be brief. " * 10
    function = {"type": "function", "name": "f", "parameters": NOTHING, "strict": False}
    output = [{"type": "input_image", "image_url": "data:,"}]
    body = {
        "instructions": rules,
        "input": [
            {"role": "developer", "content": [{"type": "input_text", "text": "No network."}]},
            {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "hi"}]},
            {
                "type": "reasoning",
                "summary": [],
                "content": [{"type": "reasoning_text", "text": "hm"}],
            },
            {"role": "assistant", "content": [{"type": "output_text", "text": "ok"}]},
            {
                "type": "function_call",
                "call_id": "1",
                "name": "f",
                "namespace": "n",
                "arguments": "{}",
            },
            {"type": "custom_tool_call", "call_id": "2", "name": "patch", "input": "+x"},
            {"type": "function_call_output", "call_id": "1", "output": output},
            {"type": "custom_tool_call_output", "call_id": "2", "output": "done " * 20},
        ],
        "tools": [
            {"type": "web_search"},
            {"type": "namespace", "name": "n", "tools": [function, function | {"name": "g"}]},
            function,
            {"type": "custom", "name": "patch"},
        ],
        "tool_choice": {"type": "function", "name": "f", "namespace": "n"},
        "parallel_tool_calls": False,
        "prompt_cache_key": "session",
        "include": ["reasoning.encrypted_content"],
        "reasoning": {"effort": "medium", "summary": "auto"},
        "store": False,
    }
    response = agent.json("/v1/responses", body)
    assert [(item["name"], item["namespace"]) for item in response["output"]] == [("f", "n")]
    assert response["usage"]["input_tokens"] == assert_prompt_was(
        agent,
        "f;patch;n__f;g;",
        ("system", rules + "\n\nNo network."),
        ("user", "hi"),
        (
            "assistant",
            'hmok<tool_call>{"name": "n__f", "arguments": {}}'
            '<tool_call>{"name": "patch", "arguments": {"input": "+x"}}',
        ),
        ("tool", PLACEHOLDER),
        ("tool", "done " * 20),
    )
