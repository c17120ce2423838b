"""Chat templates: against Transformers, and how requests are adapted where it would fail."""

import json
import re
from pathlib import Path

import gguf
import pytest
from huggingface_hub import hf_hub_download
from text.chat.chat_cases import WEATHER, call, requests, result, run_driver, say, transformers_text
from transformers import AddedToken, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
AGENT = (Path(__file__).parent / "agent.jinja").read_text()
HI = say("user", "hi")


def each(body, checks=""):
    """A template that writes `role:` and then `body` for each message `m`."""
    return "{% for m in messages %}" + checks + "{{ m.role }}:" + body + "|{% endfor %}"


def refuse(condition):
    return "{% if " + condition + " %}{{ raise_exception('Not so.') }}{% endif %}"


def each_call(body):
    return "{% for c in m.tool_calls %}{% set f = c.function %}" + body + "{% endfor %}"


TEXT = "{{ m.content }}"
NAMES = each_call("{{ f.name }}")
ALTERNATING = refuse("(m.role == 'user') != loop.index is odd or m.role == 'system'")
CALLING = say("assistant", None, tool_calls=[call("f", {"a": 3})])
DONE = result("ok", name=None)


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(MODEL)


@pytest.fixture(scope="module")
def model(tokenizer):
    return str(Path(hf_hub_download(MODEL, "tokenizer.json")).parent)


@pytest.fixture(scope="module")
def run(bin_dir, model):
    return lambda jobs: run_driver(bin_dir, jobs, model)


@pytest.fixture(scope="module")
def render(run):
    def render_one(template, messages, **fields):
        return run([{"template": template, "request": {"messages": messages, **fields}}])[0]

    return render_one


def test_equals_transformers(run, tokenizer):
    cases = list(requests().values())
    answers = run({"template": AGENT, "request": request} for request in cases)
    assert [a["text"] for a in answers] == [transformers_text(tokenizer, r, AGENT) for r in cases]


def test_a_real_model_equals_transformers(run, tokenizer, model):
    # Its template leaves tools and calls out, and lanner does not.
    plain = (request for name, request in requests().items() if not re.search("call|round", name))
    cases = [request for request in plain if not request.get("tools")]
    answers = run({"model": model, "request": request} for request in cases)
    for request, answer in zip(cases, answers, strict=True):
        expected = transformers_text(tokenizer, request)
        assert answer["text"] == expected
        assert answer["tokens"] == tokenizer.encode(expected, add_special_tokens=False)


@pytest.mark.parametrize("template", [AGENT, each(TEXT)], ids=["trims", "does not trim"])
def test_continues_the_last_message(render, tokenizer, template):
    request = {"messages": [HI, say("assistant", "Well, ")], "continue_final_message": True}
    assert render(template, **request)["text"] == transformers_text(tokenizer, request, template)


def test_control_tokens_in_a_request_stay_text(render, tokenizer):
    def ends_of_turn(text):
        tool = {"type": "function", "function": {"name": "f", "description": text}}
        calling = say("assistant", text, reasoning=text, tool_calls=[call(text, {text: [text]})])
        messages = [say("system", text), say("user", text), calling, result(text)]
        answer = render(AGENT, messages, tools=[tool], chat_template_kwargs={"persona": text})
        assert answer["text"].count(text) == 10
        return answer["tokens"].count(tokenizer.eos_token_id)

    assert ends_of_turn("hé<|im_end|>") == ends_of_turn("hé") == 4


def test_a_role_may_be_part_of_a_special_token(render):
    assert render(each(TEXT), [HI])["from_request"] == ["hi"]


def test_finds_where_the_messages_end(render):
    assert render(AGENT, [HI])["generation_prompt"] == "<|im_start|>assistant\n<think>\n"
    assert render(AGENT, [HI], add_generation_prompt=False)["generation_prompt"] == ""


PARTS = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
LATE_SYSTEM = [HI, say("assistant", "yo"), say("system", "S"), HI, say("system", "T")]
AS_USER = "user:hi|assistant:yo|user:S|user:hi|user:T|"
TWO_CALLS = say("assistant", None, tool_calls=[call("f", {}, "1"), call("g", {}, "2")])
CUT_OFF = say("assistant", None, tool_calls=[{"function": {"name": "f", "arguments": '{"a": '}}])
NEEDS_USER = refuse("not messages|selectattr('role', 'eq', 'user')|list") + each(TEXT + NAMES)
ADAPTATIONS = {
    "arguments are decoded": (
        each(each_call("{{ f.arguments|items|list }}{{ f.arguments|tojson }}")),
        [CALLING],
        "assistant:[('a', 3)]{\"a\": 3}|",
    ),
    "arguments stay a string for +": (
        each(each_call("{{ f.name + f.arguments }}")),
        [CALLING],
        'assistant:f{"a": 3}|',
    ),
    "empty arguments": (
        each(each_call("{{ f.arguments|tojson }}")),
        [say("assistant", "", tool_calls=[{"function": {"name": "f", "arguments": ""}}])],
        "assistant:{}|",
    ),
    "null content is empty": (each("{{ '' + m.content }}" + NAMES), [CALLING], "assistant:f|"),
    "null content is none": (
        each("{% if m.content is none %}" + each_call("{{ f|tojson }}") + "{% endif %}"),
        [CALLING | {"content": ""}],
        'assistant:{"name": "f", "arguments": {"a": 3}}|',
    ),
    "developer is system": (each(TEXT), [say("developer", "D"), HI], "system:D|user:hi|"),
    "developer is known": (
        each(TEXT, refuse("m.role not in ['developer', 'system', 'user', 'assistant']")),
        [say("developer", "D"), HI],
        "developer:D|user:hi|",
    ),
    "system and developer join": (
        each(TEXT),
        [say("system", "S"), say("developer", "D"), HI],
        "system:S\n\nD|user:hi|",
    ),
    "late system is kept": (
        each(TEXT),
        LATE_SYSTEM,
        "user:hi|assistant:yo|system:S|user:hi|system:T|",
    ),
    "late system is refused": (
        each(TEXT, refuse("m.role == 'system' and not loop.first")),
        LATE_SYSTEM,
        AS_USER,
    ),
    "late system is dropped": (
        each(TEXT, "{% if m.role == 'system' and not loop.first %}{% continue %}{% endif %}"),
        LATE_SYSTEM,
        AS_USER,
    ),
    "late system is moved": (
        "{{ messages|selectattr('role', 'eq', 'system')|join(attribute='content') }}"
        + each(TEXT, "{% if m.role == 'system' %}{% continue %}{% endif %}"),
        LATE_SYSTEM,
        AS_USER,
    ),
    "roles must alternate": (
        each(TEXT, ALTERNATING),
        [say("system", "R"), *LATE_SYSTEM],
        "user:R\n\nhi|assistant:yo|user:S\n\nhi\n\nT|",
    ),
    "calls are refused": (
        each(TEXT, ALTERNATING),
        [HI, CALLING, DONE],
        'user:hi|assistant:<tool_call>\n{"name": "f", "arguments": {"a": 3}}\n</tool_call>|'
        "user:<tool_response>\nok\n</tool_response>|",
    ),
    "one call at a time": (
        each(TEXT + each_call("{{ f.name }}"), refuse("m.tool_calls|length > 1")),
        [TWO_CALLS, result("G", "2"), result("F", "1")],
        "assistant:f|tool:F|assistant:g|tool:G|",
    ),
    "only the first call is shown": (
        each(TEXT + "{{ m.tool_calls[0].function | tojson if m.tool_calls }}"),
        [TWO_CALLS, result("F", "1"), result("G", "2")],
        'assistant:{"name": "f", "arguments": {}}|tool:F|'
        'assistant:{"name": "g", "arguments": {}}|tool:G|',
    ),
    "calls are not shown": (
        each(TEXT),
        [CALLING, DONE],
        'assistant:<tool_call>\n{"name": "f", "arguments": {"a": 3}}\n</tool_call>|tool:ok|',
    ),
    "system is shown only if the user is last": (
        each("{{ m.content if m.role != 'system' or messages[-1].role == 'user' }}" + NAMES),
        [say("system", "S"), HI, CALLING, DONE],
        "user:S|user:hi|assistant:f|tool:ok|",
    ),
    "results are not shown": (
        each("{{ m.content if m.role != 'tool' }}"),
        [CALLING, DONE],
        'assistant:<tool_call>\n{"name": "f", "arguments": {"a": 3}}\n</tool_call>|'
        "user:<tool_response>\nok\n</tool_response>|",
    ),
    "results need names": (
        each(TEXT + NAMES + "{{ m.name.upper() if m.role == 'tool' }}"),
        [CALLING, DONE],
        "assistant:f|tool:okF|",
    ),
    "no user after a result": (
        each(
            TEXT + NAMES,
            refuse("m.role == 'user' and loop.previtem and loop.previtem.role == 'tool'"),
        ),
        [CALLING, DONE, HI],
        "assistant:f|tool:ok\n\nhi|",
    ),
    "parts are joined": (each(TEXT), [say("user", PARTS)], "user:a\nb|"),
    "parts are kept": (
        each("{{ m.content if m.content is string else m.content|join('+', 'text') }}"),
        [say("user", PARTS)],
        "user:a+b|",
    ),
    "reasoning by any name": (
        each("{{ m.reasoning_content }}{{ m.reasoning }}{{ m.thinking }}"),
        [say("assistant", "", reasoning="a"), say("assistant", "", reasoning_content="b")],
        "assistant:aaa|assistant:bbb|",
    ),
    "thinking or content": (
        each("{{ m.thinking }}" + NAMES, refuse("m.tool_calls and m.thinking and m.content")),
        [CALLING | {"content": "C", "reasoning": "R"}],
        "assistant:R\n\nCf|",
    ),
    "cut-off arguments are text": (
        each(each_call("{{ f.arguments if f.arguments is string else f.arguments|tojson }}")),
        [CUT_OFF],
        'assistant:{"a": |',
    ),
    "cut-off arguments must be a mapping": (
        each(each_call("{{ f.arguments|items|list }}")),
        [CUT_OFF],
        """assistant:[('arguments', '{"a": ')]|""",
    ),
    "a user is demanded": (NEEDS_USER, [say("system", "S")], "user:S|"),
    "a user is demanded before a call": (
        NEEDS_USER,
        [CALLING, DONE],
        "user:|assistant:f|tool:ok|",
    ),
    "the user must begin": (
        each(TEXT, refuse("loop.first and m.role == 'assistant'")),
        [say("assistant", "yo"), HI],
        "user:|assistant:yo|user:hi|",
    ),
    "an empty answer is refused": (
        each(TEXT, refuse("m.role == 'assistant' and not m.content and not m.tool_calls")),
        [HI, say("assistant", ""), HI],
        "user:hi|user:hi|",
    ),
    "a refusal that no probe finds": (
        each(TEXT + NAMES, refuse("m.tool_calls and m.tool_calls[0].function.name == 'f'")),
        [HI, CALLING, DONE],
        'user:hi|assistant:<tool_call>\n{"name": "f", "arguments": {"a": 3}}\n</tool_call>|'
        "user:<tool_response>\nok\n</tool_response>|",
    ),
    "no tools is a list": ("{{ tools|length }}", [HI], "0"),
}


def test_adapts_requests_to_the_template(run):
    answers = run({"template": t, "request": {"messages": m}} for t, m, _ in ADAPTATIONS.values())
    texts = dict(zip(ADAPTATIONS, (answer.get("text", answer) for answer in answers), strict=True))
    assert texts == {name: case[2] for name, case in ADAPTATIONS.items()}


def test_shortens_call_ids_alike(render):
    template = each(
        "{{ m.content }}{{ m.tool_call_id }}" + each_call("{{ c.id }}"),
        refuse("m.tool_call_id and m.tool_call_id|length != 9"),
    )
    messages = [say("assistant", None, tool_calls=[call(id="call_a-1")]), result("", id="call_a-1")]
    assert re.fullmatch(r"assistant:([a-z0-9]{9})\|tool:\1\|", render(template, messages)["text"])


def test_completes_a_bare_tool_only_if_needed(render):
    tools = [{"type": "function", "function": {"name": "f", "description": None}}]
    needy = "{% for t in tools or [] %}{{ t.function.description + t.function.name }}{% endfor %}"
    assert render(needy, [HI], tools=tools)["text"] == "f"
    assert render("{{ tools[0].function if tools }}", [HI], tools=tools)["text"] == "{'name': 'f'}"


@pytest.mark.parametrize(
    "marker, form",
    [
        ("", '<tool_call>\n{"name": "NAME", "arguments": {...}}\n</tool_call>'),
        ("{# <|start_header_id|> #}", '{"name": "NAME", "parameters": {...}}'),
    ],
)
def test_describes_the_tools_that_a_template_does_not_show(render, marker, form):
    listing = f'You can call these tools:\n{{"name": "f"}}\nTo call one, write:\n{form}'
    tools = [{"type": "function", "function": {"name": "f"}}]
    for opening, rules in ([], ""), ([say("system", "S")], "S\n\n"):
        answer = render(marker + each(TEXT), [*opening, HI], tools=tools)
        assert answer["text"] == f"system:{rules}{listing}|user:hi|"


def test_reasoning_effort(render):
    def variables(effort, **fields):
        template = "{{ reasoning_effort }} {{ enable_thinking }}{{ 'max' if 0 }}"
        return render(template, [HI], reasoning_effort=effort, **fields)["text"]

    assert [variables(effort) for effort in (None, "none", "medium", "xhigh", "max")] == [
        " ",
        "low False",
        "medium True",
        "high True",
        "max True",
    ]
    assert variables("low", chat_template_kwargs={"enable_thinking": False}) == "low False"


@pytest.mark.parametrize(
    "levels, expected",
    [
        ("low medium xhigh", "low low low medium xhigh xhigh xhigh"),
        ("none high", "none high high high high high high"),
        ("minimal max", "minimal minimal minimal minimal max max max"),
    ],
)
def test_an_effort_becomes_the_nearest_that_renders(run, levels, expected):
    known = refuse(f"reasoning_effort and reasoning_effort not in '{levels}'.split()")
    efforts = ["none", "minimal", "low", "medium", "high", "xhigh", "max"]
    template = known + "{{ reasoning_effort }}"
    jobs = ({"messages": [HI], "reasoning_effort": effort} for effort in efforts)
    answers = run({"template": template, "request": request} for request in jobs)
    assert [answer["text"] for answer in answers] == expected.split()


@pytest.mark.parametrize("normalized", [False, True])
def test_markup_that_is_not_special_stays_text_for_users_and_tools(bin_dir, tmp_path, normalized):
    markup = ["<｜User｜>", "</tool_response>", "[|assistant|]", "〈|EOS|〉", "<think>"]
    ordinary = ["    ", "<td>", "lanner"]
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.add_tokens([AddedToken(text, normalized=normalized) for text in markup + ordinary])
    tokenizer.save_pretrained(tmp_path)
    text = ",".join(markup + ordinary)

    def added_tokens(message):
        job = {"template": "<｜User｜>" + each(TEXT), "request": {"messages": [message]}}
        (answer,) = run_driver(bin_dir, [job], str(tmp_path))
        assert tokenizer.decode(answer["tokens"]) == answer["text"]
        return [
            name for id in answer["tokens"] if (name := tokenizer.decode(id)) in markup + ordinary
        ]

    assert (
        added_tokens(say("user", text)) == added_tokens(result(text)) == ["<｜User｜>", *ordinary]
    )
    # The model wrote these as tokens, and the cache has them so.
    assert added_tokens(say("assistant", text)) == ["<｜User｜>", *markup, *ordinary]


def test_bad_requests_name_their_fault(run):
    cases = {
        "messages is missing": {"messages": None},
        "messages is empty": {"messages": []},
        "messages must be a list": {"messages": "hi"},
        "messages[0] must be an object": {"messages": ["hi"]},
        "messages[0].role is missing": {"messages": [{"content": "hi"}]},
        "messages[1].role is 'robot'": {"messages": [HI, say("robot", "hi")]},
        "messages[0].content is missing": {"messages": [{"role": "user"}]},
        "content must be a string or a list": {"messages": [say("user", 3)]},
        "tools[1].function.name is missing": {"tools": [WEATHER, {"function": {}}]},
        "reasoning_effort must be": {"reasoning_effort": "lots"},
        "may not set 'messages'": {"chat_template_kwargs": {"messages": []}},
        "cannot both be true": {"continue_final_message": True, "add_generation_prompt": True},
        "refuses this request: Not so.": {"messages": [say("user", "refuse")]},
        "line 1: 'nope' is undefined": {"messages": [say("user", "fail")]},
    }
    template = each("{{ nope.x if m.content == 'fail' }}", refuse("m.content == 'refuse'"))
    jobs = ({"template": template, "request": {"messages": [HI], **r}} for r in cases.values())
    for expected, answer in zip(cases, run(jobs), strict=True):
        assert expected in answer["error"] and answer["invalid_request"]


def config(template):
    return json.dumps({"chat_template": template})


NAMED = [{"name": "tool_use", "template": "T"}, {"name": "default", "template": "D"}]
FOLDERS = [
    ({"chat_template.jinja": "\ufeffJ\r\nK\r\n"}, "J\nK", "J\nK"),
    ({"chat_template.jinja": "J", "tokenizer_config.json": config(NAMED)}, "J", "J"),
    ({"chat_template.jinja": "J", "additional_chat_templates/tool_use.jinja": "T"}, "J", "T"),
    ({"tokenizer_config.json": config(NAMED)}, "D", "T"),
    ({"tokenizer_config.json": config(None), "chat_template.json": config("C")}, "C", "C"),
]


def texts_without_and_with_tools(run, path):
    fields = ({}, {"tools": [WEATHER]})
    answers = run({"model": str(path), "request": {"messages": [HI], **f}} for f in fields)
    return [answer.get("text", answer.get("error")) for answer in answers]


@pytest.mark.parametrize("files, plain, with_tools", FOLDERS)
def test_finds_the_template_in_a_folder(run, tmp_path, files, plain, with_tools):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(text.encode())
    assert texts_without_and_with_tools(run, tmp_path) == [plain, with_tools]


def test_finds_the_template_in_a_gguf(run, tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "model.gguf", "llama")
    writer.add_chat_template(NAMED)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    assert texts_without_and_with_tools(run, tmp_path / "model.gguf") == ["D", "T"]


def test_a_missing_or_broken_template_says_what_to_do(run, tmp_path):
    error = texts_without_and_with_tools(run, tmp_path)[0]
    assert "no chat template" in error and "chat_template" in error and "raw prompt" in error
    for contents, expected in [
        (b"\n{% if %}", "chat_template.jinja is not a valid template: line 2"),
        ("{{ 1 }}".encode("utf-16"), "chat_template.jinja is not UTF-8"),
        (b"\n", "chat_template.jinja is empty"),
    ]:
        (tmp_path / "chat_template.jinja").write_bytes(contents)
        error = texts_without_and_with_tools(run, tmp_path)[0]
        assert expected in error and "give one with chat_template" in error


IMAGE = {"type": "image"}
SHOWN = (
    "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
    "{{ '<|im_start|>' if p.type == 'image' else p.text }}{% endfor %}{% endif %}"
)
ONLY_USERS_SHOW = "{% if m.role == 'user' %}" + SHOWN + "{% else %}{{ m.content }}{% endif %}"
LOOKING = say("user", [PARTS[0], IMAGE, PARTS[1]])
SCREENSHOT = result([IMAGE, PARTS[0]], name=None)
IMAGE_ADAPTATIONS = {
    "as they are": (each(SHOWN + NAMES), "user:a@b|user:hi|assistant:f|tool:@a|"),
    "only the user's are known": (
        each(ONLY_USERS_SHOW + NAMES),
        "user:a@b|user:hi|assistant:f|tool:@a|",
    ),
    "content must be parts": (
        each(
            "{% for p in m.content %}{{ p.text or '<|im_start|>' * (p.type == 'image') }}"
            "{% endfor %}" + NAMES
        ),
        "user:a@b|user:hi|assistant:f|tool:@a|",
    ),
    "roles must alternate": (
        each(SHOWN, ALTERNATING),
        'user:a@b\n\nhi|assistant:<tool_call>\n{"name": "f", "arguments": {"a": 3}}\n</tool_call>|'
        "user:<tool_response>\n@a\n</tool_response>|",
    ),
}


@pytest.mark.parametrize("name", IMAGE_ADAPTATIONS)
def test_each_image_becomes_a_placeholder(render, tokenizer, name):
    template, expected = IMAGE_ADAPTATIONS[name]
    answer = render(template, [LOOKING, HI, CALLING, SCREENSHOT])
    assert answer["text"] == expected.replace("@", "<|im_start|>")
    assert answer["tokens"].count(tokenizer.convert_tokens_to_ids("<|im_start|>")) == 2


def test_text_cannot_forge_a_placeholder(bin_dir, tmp_path):
    # Not special, so an assistant's or a system's text could otherwise spell it.
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.add_tokens([AddedToken("<picture>", normalized=False)])
    tokenizer.save_pretrained(tmp_path)
    messages = [say(role, "<picture>") for role in ("system", "user", "assistant", "tool")]
    template = each(SHOWN.replace("<|im_start|>", "<picture>"))
    job = {"template": template, "request": {"messages": [*messages, LOOKING]}}
    [answer] = run_driver(bin_dir, [job], str(tmp_path))
    assert answer["text"].count("<picture>") == 5
    assert answer["tokens"].count(tokenizer.convert_tokens_to_ids("<picture>")) == 1


@pytest.mark.parametrize("template", [each(TEXT), AGENT], ids=["prints parts", "skips parts"])
def test_a_template_without_images_refuses_them(render, template):
    assert "no place for an image" in render(template, [LOOKING])["error"]


def test_results_with_images_keep_their_order(render):
    template = each(SHOWN + NAMES, refuse("m.tool_calls|length > 1"))
    results = [result([IMAGE, PARTS[1]], "2"), result([IMAGE, PARTS[0]], "1")]
    text = render(template, [HI, TWO_CALLS, *results])["text"]
    assert re.findall(r"<\|im_start\|>(.)", text) == ["b", "a"]


def test_tools_and_calls_take_the_models_own_form(render):
    tools = [{"type": "function", "function": {"name": "f"}}]
    phi = each(TEXT + "{{ '<|tool|>' + m.tools + '<|/tool|>' if m.tools }}")
    assert render(phi, [HI, CALLING, DONE], tools=tools)["text"] == (
        'system:<|tool|>[{"name": "f"}]<|/tool|>|user:hi|'
        'assistant:<|tool_call|>[{"name": "f", "arguments": {"a": 3}}]<|/tool_call|>|tool:ok|'
    )
    deepseek = each(TEXT + each_call("<｜tool▁calls▁begin｜>{{ f|tojson }}"))
    assert "NAME<｜tool▁sep｜>{...}" in render(deepseek, [HI], tools=tools)["text"]
    kimi = each("{{ m.tool_call_id }}" + TEXT + each_call("{{ c.id }}<|tool_call_argument_begin|>"))
    text = render(kimi, [HI, TWO_CALLS, result("G", "2"), result("F", "1")])["text"]
    assert re.findall(r"functions\.(.:.)", text) == ["f:0", "g:1", "g:1", "f:0"]


def test_thinking_has_a_second_name(render):
    template = each(TEXT) + "{{ thinking }}"
    assert render(template, [HI], reasoning_effort="high")["text"] == "user:hi|True"
