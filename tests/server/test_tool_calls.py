"""Scripted replies with reasoning and tool calls, as each dialect's SDK receives them."""

import json
from contextlib import ExitStack

import pytest
from server.live_server import HI, LiveServer
from server.scripted_model import biases_for, pieces_of, words_of
from toy_model import FIRST_WORD, toy_weights, write_toy_model

TURNS = (
    "{{ tools | tojson }}"
    "{% for m in messages %}{{ m.reasoning_content }}{{ m.content }}{% endfor %}"
)
TEMPLATES = {
    "hermes": TURNS
    + "{# <tool_call> #}<think>{% if enable_thinking is false %}</think>{% endif %}",
    "xml": TURNS + "{# <tool_call><function=<parameter= #}",
    "harmony": TURNS + "{# <|channel|><|message|> #}<|start|>assistant",
}
SCHEMA = {"type": "object", "properties": {"zip": {"type": "string"}, "days": {"type": "integer"}}}
F_CALL = '<tool_call>\n{"name": "f", "arguments": {"zip": "é"}}\n</tool_call>'
G_CALL = '<tool_call>\n{"name": "g", "arguments": {"days": 2}}\n</tool_call>'
FINAL = "<|channel|>final<|message|>Fine."

# template, what the model says, and then the reasoning, the text and the calls
CASES = {
    "reasoning": ("hermes", "a</think>b", "a", "b", []),
    "two calls": (
        "hermes",
        f"Let me see.</think>Looking.\n{F_CALL}\n{G_CALL}",
        "Let me see.",
        "Looking.",
        [("f", {"zip": "é"}), ("g", {"days": 2})],
    ),
    "typed parameters": (
        "xml",
        "<tool_call>\n<function=f>\n<parameter=zip>\n02134\n</parameter>\n<parameter=days>\n30\n"
        "</parameter>\n</function>\n</tool_call>\n<tool_call>\n<function=g>\n<parameter=days>\n"
        "soon\n</parameter>\n</function>\n</tool_call>",
        "",
        "",
        [("f", {"zip": "02134", "days": 30}), ("g", {"days": "soon"})],
    ),
    "harmony call": (
        "harmony",
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant to=functions.f<|channel|>"
        'commentary json<|message|>{"days": 1}',
        "Hm.",
        "",
        [("f", {"days": 1})],
    ),
    "harmony, bad channel": (
        "harmony", "<|channel|>??<|end|><|start|>assistant" + FINAL, "", "Fine.", [],
    ),
    "harmony, no start": (
        "harmony", "<|channel|>analysis<|message|>Hm.<|end|>" + FINAL, "Hm.", "Fine.", [],
    ),
}  # fmt: skip
PATCH = 'a</think><tool_call>{"name": "patch", "arguments": {"input": "+x\\n"}}</tool_call>'
THEN_JSON = "free {text}</think>[1]"
WORDS = words_of([case[1] for case in CASES.values()] + [PATCH, THEN_JSON])


def saying(script):
    biases = biases_for(script, WORDS)
    return {"extra_body": {"logit_bias": biases, "presence_penalty": 2, "temperature": 0}}


@pytest.fixture(scope="module")
def servers(lanner, tmp_path_factory):
    weights = toy_weights(FIRST_WORD + len(WORDS), scale=0)
    with ExitStack() as stack:
        started = {}
        for name, template in TEMPLATES.items():
            folder = tmp_path_factory.mktemp(name)
            write_toy_model(folder, template=template, words=WORDS, weights=weights)
            started[name] = stack.enter_context(LiveServer(lanner, folder, "--threads", 1))
        yield started


def through_chat(server, streamed, script):
    tools = [{"type": "function", "function": {"name": n, "parameters": SCHEMA}} for n in "fg"]
    request = {"model": "any", "messages": HI, "tools": tools, **saying(script)}
    if streamed:
        with server.openai.chat.completions.stream(**request) as stream:
            choice = stream.get_final_completion().choices[0]
    else:
        choice = server.openai.chat.completions.create(**request).choices[0]
    message, calls = choice.message, choice.message.tool_calls or []
    assert choice.finish_reason == ("tool_calls" if calls else "stop")
    assert getattr(message, "reasoning", "") == getattr(message, "reasoning_content", "")
    made = [(call.id, call.function.name, json.loads(call.function.arguments)) for call in calls]
    return getattr(message, "reasoning", ""), message.content or "", made


def through_responses(server, streamed, script):
    tools = [{"type": "function", "name": n, "parameters": SCHEMA, "strict": False} for n in "fg"]
    request = {"model": "any", "input": "hi", "tools": tools, **saying(script)}
    if streamed:
        response = check_response_events(server.openai.responses.create(**request, stream=True))
    else:
        response = server.openai.responses.create(**request)
    assert response.status == "completed"
    thoughts = [item.content[0].text for item in response.output if item.type == "reasoning"]
    assert (response.usage.output_tokens_details.reasoning_tokens > 0) == bool(thoughts)
    calls = [item for item in response.output if item.type == "function_call"]
    made = [(call.call_id, call.name, json.loads(call.arguments)) for call in calls]
    return "".join(thoughts), response.output_text, made


def check_response_events(stream):
    """Each item is added, grows by deltas, and is then given whole; the response comes last."""
    sent = list(stream)
    assert [event.sequence_number for event in sent] == list(range(len(sent)))
    assert (sent[0].type, sent[-1].type) == ("response.created", "response.completed")
    for index, item in enumerate(sent[-1].response.output):
        added, *middle, done = (e for e in sent if getattr(e, "output_index", None) == index)
        assert (added.type, added.item.id) == ("response.output_item.added", item.id)
        assert (done.type, done.item) == ("response.output_item.done", item)
        whole = getattr(item, "arguments", getattr(item, "input", None)) or item.content[0].text
        assert "".join(event.delta for event in middle if event.type.endswith(".delta")) == whole
    return sent[-1].response


def through_messages(server, streamed, script):
    tools = [{"name": name, "input_schema": SCHEMA} for name in "fg"]
    request = {"model": "any", "messages": HI, "max_tokens": 300, "tools": tools, **saying(script)}
    if streamed:
        with server.anthropic.messages.stream(**request) as stream:
            message = stream.get_final_message()
    else:
        message = server.anthropic.messages.create(**request)
    blocks = message.content
    made = [(block.id, block.name, block.input) for block in blocks if block.type == "tool_use"]
    assert message.stop_reason == ("tool_use" if made else "end_turn")
    thinking = "".join(block.thinking for block in blocks if block.type == "thinking")
    return thinking, "".join(block.text for block in blocks if block.type == "text"), made


def through_ollama(server, streamed, script):
    tools = [{"type": "function", "function": {"name": n, "parameters": SCHEMA}} for n in "fg"]
    options = saying(script)["extra_body"]
    reply = server.ollama.chat("any", HI, tools=tools, options=options, stream=streamed)
    messages = [piece.message for piece in (reply if streamed else [reply])]
    calls = [call.function for message in messages for call in message.tool_calls or []]
    made = [(index, call.name, call.arguments) for index, call in enumerate(calls)]
    thinking = "".join(message.thinking or "" for message in messages)
    return thinking, "".join(message.content for message in messages), made


@pytest.mark.parametrize(
    "dialect", [through_chat, through_responses, through_messages, through_ollama]
)
@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_scripted_reply(servers, dialect, streamed, case):
    template, script, *expected = CASES[case]
    reasoning, text, calls = dialect(servers[template], streamed, script)
    assert [reasoning, text, [call[1:] for call in calls]] == expected
    assert len({call[0] for call in calls}) == len(calls)


def chat(servers, script, messages=HI, **options):
    create = servers["hermes"].openai.chat.completions.create
    return create(model="any", messages=messages, **saying(script), **options)


def test_reasoning_cut_off_is_only_reasoning(servers):
    choice = chat(servers, CASES["two calls"][1], max_tokens=3).choices[0]
    assert (choice.message.reasoning, choice.message.content) == ("Let me", "")
    assert choice.finish_reason == "length"


def test_all_is_content_when_the_prompt_closes_the_reasoning(servers):
    message = chat(servers, CASES["two calls"][1], max_tokens=3, reasoning_effort="none")
    assert message.choices[0].message.content == "Let me"


def test_anthropics_thinking_budget_ends_the_reasoning(servers):
    message = servers["hermes"].anthropic.messages.create(
        model="any",
        messages=HI,
        max_tokens=30,
        thinking={"type": "enabled", "budget_tokens": 3},
        **saying(CASES["two calls"][1]),
    )
    assert (message.content[0].thinking, message.content[1].type) == ("Let me", "text")


def test_a_schema_applies_after_the_reasoning(servers):
    shape = {"type": "json_schema", "json_schema": {"name": "s", "schema": {"const": [7]}}}
    message = chat(servers, THEN_JSON, response_format=shape).choices[0].message
    assert (message.reasoning, json.loads(message.content)) == ("free {text}", [7])


@pytest.mark.parametrize("spelling", ["reasoning", "reasoning_content"])
def test_past_reasoning_reaches_the_template(servers, spelling):
    def prompt_tokens(**fields):
        messages = [*HI, {"role": "assistant", "content": "b", **fields}, *HI]
        return chat(servers, THEN_JSON, messages, max_tokens=1).usage.prompt_tokens

    assert prompt_tokens(**{spelling: "12345"}) == prompt_tokens() + 5


def test_a_custom_tool_gets_plain_text(servers):
    stream = servers["hermes"].openai.responses.create(
        model="any",
        input="hi",
        tools=[{"type": "custom", "name": "patch"}],
        stream=True,
        **saying(PATCH),
    )
    call = check_response_events(stream).output[-1]
    assert (call.type, call.name, call.input) == ("custom_tool_call", "patch", "+x\n")


def test_a_call_cut_off_still_ends_its_message(servers):
    script = CASES["two calls"][1]
    message = servers["hermes"].anthropic.messages.create(
        model="any",
        messages=HI,
        max_tokens=len(pieces_of(script[: script.index("é")])),
        tools=[{"name": "f", "input_schema": SCHEMA}],
        **saying(script),
    )
    assert (message.stop_reason, message.content[-1].input) == ("max_tokens", {})
