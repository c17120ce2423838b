"""Whatever the server returned can be sent back, and means the same on every route."""

import pytest
from server.live_server import HI, LiveServer
from server.mirror_model import CHAT, MESSAGES, RESPONSES, function, refusal, shown, turns
from server.scripted_model import biases_for, pieces_of, words_of
from toy_model import FIRST_WORD, toy_weights, write_toy_model

# As demanding as real templates get: roles alternate, calls are answered, arguments are a mapping.
FUSSY = """{% for m in messages %}
{%- set before = loop.previtem or {} %}
{%- if m.role == before.role and m.role != 'tool' %}{{ raise_exception('Alternate.') }}{% endif %}
{%- if before.tool_calls and m.role != 'tool' %}{{ raise_exception('No result.') }}{% endif %}
{%- if not (m.content or m.tool_calls) %}{{ raise_exception('Empty.') }}{% endif %}
{{- m.reasoning_content }}{{ m.content }}
{%- for call in m.tool_calls %}<tool_call>{"name": "{{ call.function.name }}", "arguments": {
{%- for name, value in call.function.arguments | items %}"{{ name + '": "' + value }}"{% endfor %}}}
{%- endfor %}{% endfor %}<think>"""
SCRIPT = (
    'Hm.</think>So.<tool_call>{"name":"f","arguments":{"a":"\\u00e9 \\ud83d\\ude00"}}</tool_call>'
    '<tool_call>{"name":"c","arguments":{"input":"+x"}}</tool_call>'
)
WORDS = words_of([SCRIPT])
SAYING = {"logit_bias": biases_for(SCRIPT, WORDS), "presence_penalty": 2, "temperature": 0}
SCHEMA = {"type": "object"}


@pytest.fixture(scope="module")
def fussy(lanner, tmp_path_factory):
    weights = toy_weights(FIRST_WORD + len(WORDS), scale=0)
    folder = tmp_path_factory.mktemp("fussy")
    write_toy_model(folder, template=FUSSY, words=WORDS, weights=weights)
    with LiveServer(lanner, folder, "--threads", 1, "--device", "cpu") as server:
        yield server


# Each of these three gives what the SDK returns as a history, and a result for each call in it.
def chat(server, history, tokens, streamed):
    tools = [function(CHAT, "f", SCHEMA), function(CHAT, "c", SCHEMA)]
    if not streamed:  # the SDK cannot add up the deltas of a custom call
        tools[1] = {"type": "custom", "custom": {"name": "c"}}
    request = {"model": "any", "messages": history, "tools": tools, "max_tokens": tokens}
    if streamed:
        with server.openai.chat.completions.stream(**request, extra_body=SAYING) as stream:
            stream.until_done()
            completion = stream.current_completion_snapshot
    else:
        completion = server.openai.chat.completions.create(**request, extra_body=SAYING)
    message = completion.choices[0].message
    calls = message.tool_calls or []
    return [message], [{"role": "tool", "tool_call_id": call.id, "content": "ok"} for call in calls]


def respond(server, history, tokens, streamed):
    tools = [function(RESPONSES, "f", SCHEMA), {"type": "custom", "name": "c"}]
    request = {"model": "any", "input": history, "tools": tools, "max_output_tokens": tokens}
    response = server.openai.responses.create(**request, stream=streamed, extra_body=SAYING)
    items = (list(response)[-1].response if streamed else response).output
    calls = [item for item in items if item.type.endswith("_call")]
    return items, [
        {"type": f"{c.type}_output", "call_id": c.call_id, "output": "ok"} for c in calls
    ]


def message(server, history, tokens, streamed):
    tools = [function(MESSAGES, name, SCHEMA) for name in "fc"]
    request = {"model": "any", "messages": history, "tools": tools, "max_tokens": tokens}
    if streamed:
        with server.anthropic.messages.stream(**request, extra_body=SAYING) as stream:
            blocks = stream.get_final_message().content
    else:
        blocks = server.anthropic.messages.create(**request, extra_body=SAYING).content
    ids = [block.id for block in blocks if block.type == "tool_use"]
    results = [{"type": "tool_result", "tool_use_id": id, "content": "ok"} for id in ids]
    return [{"role": "assistant", "content": blocks}], [
        {"role": "user", "content": results}
    ] * bool(ids)


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("dialect", [chat, respond, message])
def test_a_reply_cut_off_anywhere_can_be_sent_back(fussy, dialect, streamed):
    whole = len(pieces_of(SCRIPT)) + 1
    answered = set()
    for tokens in [*range(1 + streamed, whole, 2), whole]:
        reply, results = dialect(fussy, HI, tokens, streamed)
        answered.add(bool(results))
        assert dialect(fussy, [*HI, *reply, *HI], 1, False)[0]
        if results:
            assert dialect(fussy, [*HI, *reply, *results], 1, False)[0]
    assert answered == {False, True}


def conversation(path, text, arguments='{"a": 1}'):
    """The fields of a request in which every place for text has `text`."""
    if path == MESSAGES:
        blocks = [
            {"type": "thinking", "thinking": text, "signature": "s"},
            {"type": "text", "text": text},
            {"type": "tool_use", "id": "1", "name": "f", "input": arguments},
        ]
        result = {"type": "tool_result", "tool_use_id": "1", "content": text}
        messages = [
            {"role": "user", "content": text},
            {"role": "assistant", "content": blocks},
            {"role": "user", "content": [result]},
        ]
        return {"system": text, "messages": messages}
    opening = [{"role": "system", "content": text}, {"role": "user", "content": text}]
    call = {"name": "f", "arguments": arguments}
    if path == CHAT:
        answer = {"role": "assistant", "content": text, "reasoning": text}
        answer["tool_calls"] = [{"id": "1", "type": "function", "function": call}]
        result = {"role": "tool", "tool_call_id": "1", "content": text}
        return {"messages": [*opening, answer, result]}
    items = [
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": text}]},
        {"role": "assistant", "content": [{"type": "output_text", "text": text}]},
        {"type": "function_call", "call_id": "1", **call},
        {"type": "function_call_output", "call_id": "1", "output": text},
    ]
    return {"input": [*opening, *items]}


ROUTES = [CHAT, RESPONSES, MESSAGES]


def test_a_conversation_is_the_same_on_every_route(mirror):
    first, *others = (shown(mirror, path, **conversation(path, "t")) for path in ROUTES)
    assert others == [first, first]
    assert [m["role"] for m in first["messages"]] == ["system", "user", "assistant", "tool"]


@pytest.mark.parametrize("path", ROUTES)
@pytest.mark.parametrize("arguments", ['{"a": ', '{"a": "\\u00', "[1]", "not JSON"])
def test_arguments_that_are_no_object_stay_text(mirror, path, arguments):
    messages = shown(mirror, path, **conversation(path, "t", arguments))["messages"]
    assert messages[2]["tool_calls"][0]["function"]["arguments"] == arguments


@pytest.mark.parametrize("path", ROUTES)
def test_half_of_a_surrogate_pair_becomes_a_replacement_character(mirror, path):
    broken = conversation(path, "\ud83d 😀 \ude00\ud83d\\ud83d", r'{"a": "\ud83d"}')
    repaired = conversation(path, "\ufffd 😀 \ufffd\ufffd\\ud83d", r'{"a": "\ufffd"}')
    assert shown(mirror, path, **broken) == shown(mirror, path, **repaired)


IMAGES = {
    CHAT: {"type": "image_url", "image_url": {"url": "data:,"}},
    RESPONSES: {"type": "input_image", "image_url": "data:,"},
    MESSAGES: {
        "type": "image",
        "source": {"type": "base64", "media_type": "image/png", "data": ""},
    },
}


@pytest.mark.parametrize("path", ROUTES)
def test_an_image_is_refused_when_new_and_a_placeholder_later(mirror, path):
    key, text = ("input", "input_text") if path == RESPONSES else ("messages", "text")
    showing = {"role": "user", "content": [IMAGES[path], {"type": text, "text": "See?"}]}
    assert "reads only text" in refusal(mirror, path, **{key: [showing]})
    history = [showing, {"role": "assistant", "content": "No."}, *HI]
    placeholder = "[image omitted: this model reads only text]\nSee?"
    assert turns(mirror, path, **{key: history})[0] == ("user", placeholder)
