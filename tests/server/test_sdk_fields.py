"""Walks the request types of both SDKs. Each field is honoured, refused by name, or cannot change
the answer; one that a newer SDK adds fails here until it has a verdict."""

from dataclasses import dataclass, field
from typing import Literal, get_args, get_origin

import pytest
from anthropic.types import message_create_params
from anthropic.types.beta import message_create_params as beta_message_create_params
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params
from openai.types.responses import response_create_params
from server.live_server import HI, REQUESTS
from server.mirror_model import CHAT, COMPLETIONS, MESSAGES, RESPONSES, function, refusal
from toy_model import END_TOKEN
from typing_extensions import get_type_hints, is_typeddict

REQUEST_TYPES = {
    CHAT: [chat_create_params.CompletionCreateParamsStreaming],
    COMPLETIONS: [completion_create_params.CompletionCreateParamsStreaming],
    RESPONSES: [response_create_params.ResponseCreateParamsStreaming],
    MESSAGES: [
        message_create_params.MessageCreateParamsStreaming,
        beta_message_create_params.MessageCreateParamsStreaming,
    ],
}
# Objects that only group settings, each of which needs its own verdict.
GROUPS = {"reasoning", "text", "output_config", "prompt_cache_options", "background_options"}


def alternatives(annotation):
    """The literals and typed dicts that a value, or an item of it, may be."""
    if get_origin(annotation) is Literal:
        yield from get_args(annotation)
    elif is_typeddict(annotation):
        yield annotation
    else:
        for inner in get_args(annotation):
            yield from alternatives(inner)


def members(kinds, name):
    """The alternatives of the member `name`, over all of these typed dicts."""
    hints = (get_type_hints(kind).get(name) for kind in kinds if is_typeddict(kind))
    return [inner for hint in hints for inner in alternatives(hint)]


def field_names(kinds):
    names = set()
    for name in {name for kind in kinds for name in kind.__annotations__}:
        inner = field_names(members(kinds, name)) if name in GROUPS else None
        names |= {f"{name}.{member}" for member in inner} if inner else {name}
    return names


def type_names(path, *names):
    kinds = REQUEST_TYPES[path]
    for name in names:
        kinds = members(kinds, name)
    return set(members(kinds, "type"))


@dataclass
class Verdict:
    value: object
    beside: dict = field(default_factory=dict)  # what else the request needs for it to matter


class Honoured(Verdict):
    pass


class Refused(Verdict):
    pass


class Harmless(Verdict):
    pass


def calling(path):
    """Makes the model call tools for as long as it may."""
    return {
        "tools": [function(path, "f")],
        "tool_choice": "required",
        "logit_bias": {END_TOKEN: -100},
        "max_tokens": 150,
    }


SEVEN = {"type": "json_schema", "schema": {"const": 7}}
ONLY_X = {"logit_bias": {ord("x"): 100}}
OTHER = [{"role": "user", "content": "something else"}]
THOUGHT = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "hm"}]}
SHAPE_OF_THE_REPLY = {"stream", "stream_options"}  # each dialect's own tests cover these

OPENAI = {
    "model": Harmless("other"),
    "user": Harmless("u"),
    "temperature": Honoured(0),
    "top_p": Honoured(0.1),
}
SAMPLING = {
    "frequency_penalty": Honoured(-2, {"max_tokens": 60, "ignore_eos": True}),
    "presence_penalty": Honoured(-2, {"max_tokens": 60, "ignore_eos": True}),
    "logit_bias": Honoured(ONLY_X["logit_bias"]),
    "max_tokens": Honoured(3),
    "n": Honoured(2),
    "seed": Honoured(2),
    "stop": Honoured("xx", ONLY_X),
}
OPENAI_CONVERSATION = {
    "metadata": Harmless({"a": "b"}),
    "moderation": Refused({"model": "m"}),
    "prompt_cache_key": Harmless("k"),
    "prompt_cache_options.mode": Harmless("explicit"),
    "prompt_cache_options.ttl": Harmless("30m"),
    "prompt_cache_retention": Harmless("24h"),
    "safety_identifier": Harmless("s"),
    "service_tier": Harmless("flex"),
    "store": Harmless(True),
}
VERDICTS = {
    COMPLETIONS: {
        **OPENAI,
        **SAMPLING,
        "prompt": Honoured("something else"),
        "best_of": Refused(2),
        "echo": Honoured(True),
        "logprobs": Honoured(1),
        "suffix": Refused("end"),
    },
    CHAT: {
        **OPENAI,
        **SAMPLING,
        **OPENAI_CONVERSATION,
        "messages": Honoured(OTHER),
        "audio": Refused({"format": "wav", "voice": "v"}),
        "functions": Honoured([{"name": "f"}]),
        "function_call": Honoured({"name": "f"}, {"functions": [{"name": "f"}]}),
        "logprobs": Honoured(True),
        "top_logprobs": Honoured(1, {"logprobs": True}),
        "max_completion_tokens": Honoured(3),
        "modalities": Refused(["text", "audio"]),
        "parallel_tool_calls": Honoured(False, calling(CHAT)),
        "prediction": Harmless({"type": "content", "content": "a guess"}),
        "reasoning_effort": Honoured("low"),
        "response_format": Honoured({"type": "json_schema", "json_schema": SEVEN}),
        "tools": Honoured([function(CHAT, "f")]),
        "tool_choice": Honoured("required", {"tools": [function(CHAT, "f")]}),
        "verbosity": Honoured("low"),
        "web_search_options": Refused({}),
    },
    RESPONSES: {
        **OPENAI,
        **OPENAI_CONVERSATION,
        "input": Honoured(OTHER),
        "access_programs": Harmless({"cyber": "standard"}),
        "background": Refused(True),
        "background_options.completion_window": Harmless("2h"),
        "background_options.continuation_id": Refused("c"),
        "context_management": Refused([{"type": "compaction"}]),
        "conversation": Refused("c"),
        "image": Harmless({"context_compression": "enabled"}),
        "include": Honoured(["message.output_text.logprobs"]),
        "instructions": Honoured("Be brief."),
        "max_output_tokens": Honoured(3),
        "max_tool_calls": Harmless(1, calling(RESPONSES)),  # it counts only the vendor's tools
        "parallel_tool_calls": Honoured(False, calling(RESPONSES)),
        "previous_response_id": Refused("resp_1"),
        "prompt": Refused({"id": "p"}),
        "prompt_cache_options.comparison_response_id": Harmless("resp_1"),
        "prompt_cache_options.prewarm": Refused(True),
        "reasoning.context": Honoured("current_turn", {"input": [*HI, THOUGHT, *HI]}),
        "reasoning.effort": Honoured("low"),
        "reasoning.experimental": Refused({"persistent": True}),
        "reasoning.generate_summary": Harmless("concise"),  # the reply has all of the reasoning
        "reasoning.summary": Harmless("concise"),
        "reasoning.mode": Refused("pro"),
        "storage_routing": Harmless({"routing_key": "k"}),
        "text.format": Honoured(SEVEN),
        "text.verbosity": Honoured("high"),
        "tools": Honoured([function(RESPONSES, "f")]),
        "tool_choice": Honoured("required", {"tools": [function(RESPONSES, "f")]}),
        "top_logprobs": Honoured(1),
        "truncation": Refused("sometimes"),  # test_requests.py has "auto"
    },
    MESSAGES: {
        "model": Harmless("other"),
        "messages": Honoured(OTHER),
        "max_tokens": Honoured(3),
        "betas": Harmless(["b"]),
        "billing_policy": Harmless({"type": "billing_policy", "bill_to": "self"}),
        "cache_control": Harmless({"type": "ephemeral"}),
        "compaction": Refused({"type": "summarize"}),
        "container": Refused("c"),
        "context_management": Refused({"edits": [{"type": "compact_20260112"}]}),
        "diagnostics": Harmless({"previous_message_id": "m"}),
        "fallback_credit_token": Harmless("t"),
        "fallbacks": Harmless("default"),
        "inference_geo": Harmless("us"),
        "mcp_servers": Refused([{"type": "url", "name": "n"}]),
        "metadata": Harmless({"user_id": "u"}),
        "output_config.effort": Honoured("low"),
        "output_config.format": Honoured(SEVEN),
        "output_config.task_budget": Refused({"type": "tokens", "total": 9}),
        "resumption": Refused({"type": "enabled", "token": "t"}),
        "server_timeout_minutes": Harmless(5),
        "service_tier": Harmless("standard_only"),
        "speed": Harmless("fast"),
        "stop_sequences": Honoured(["xx"], ONLY_X),
        "system": Honoured("Be brief."),
        "thinking": Honoured({"type": "disabled"}),
        "thread": Refused({"type": "create"}),
        "tools": Honoured([function(MESSAGES, "f")]),
        "tool_choice": Honoured({"type": "any"}, {"tools": [function(MESSAGES, "f")]}),
        "user_profile_id": Harmless("u"),
        "workspace_id": Harmless("w"),
    },
}


def without_ids(value):
    if isinstance(value, list):
        return [without_ids(item) for item in value]
    if isinstance(value, dict):
        return {key: without_ids(item) for key, item in value.items() if not key.endswith("id")}
    return value


def answer(server, path, fields):
    """The length of the prompt, and what the model says."""
    request = {key: value for key, value in REQUESTS[path].items() if not key.startswith("max_")}
    reply = server.json(path, request | {"max_tokens": 12, "temperature": 1, "seed": 1} | fields)
    counts = ("prompt_tokens", "input_tokens", "cache_read_input_tokens")
    said = reply.get("choices") or reply.get("output") or reply["content"]
    return sum(reply["usage"].get(name, 0) for name in counts), without_ids(said)


@pytest.mark.parametrize("path", REQUESTS)
def test_every_field_has_a_verdict(path):
    assert field_names(REQUEST_TYPES[path]) - SHAPE_OF_THE_REPLY <= set(VERDICTS[path])


@pytest.mark.parametrize("path, name", [(p, name) for p in VERDICTS for name in VERDICTS[p]])
def test_the_verdict_holds(mirror, path, name):
    verdict = VERDICTS[path][name]
    group, _, member = name.partition(".")
    fields = verdict.beside | {group: {member: verdict.value} if member else verdict.value}
    if isinstance(verdict, Refused):
        assert refusal(mirror, path, **fields).startswith(name)
    else:
        changed = answer(mirror, path, fields) != answer(mirror, path, verdict.beside)
        assert changed == isinstance(verdict, Honoured)


# test_requests.py and test_histories.py cover the types that these two tests leave out.
@pytest.mark.parametrize(
    "path, taken",
    [
        (CHAT, ("function", "custom")),
        (RESPONSES, ("function", "custom", "namespace", "tool_search")),
        (MESSAGES, ("custom", "bash_", "text_editor_", "tool_search_tool_")),
    ],
)
def test_every_other_type_of_tool_is_refused_by_name(mirror, path, taken):
    kinds = type_names(path, "tools")
    assert all(any(kind.startswith(prefix) for kind in kinds) for prefix in taken)
    for kind in sorted(kind for kind in kinds if not kind.startswith(taken)):
        others = [] if kind.startswith("web_search") else [function(path, "f")]
        assert kind in refusal(mirror, path, tools=[*others, {"type": kind, "name": "t"}])


def test_every_other_type_of_input_item_is_refused_by_name(mirror):
    taken = {
        "message", "reasoning", "function_call", "function_call_output", "custom_tool_call",
        "custom_tool_call_output", "tool_search_call", "tool_search_output", "additional_tools",
        "configuration_update", "web_search_call", "item_reference",
    }  # fmt: skip
    kinds = type_names(RESPONSES, "input")
    assert taken < kinds
    for kind in sorted(kinds - taken):
        assert kind in refusal(mirror, RESPONSES, input=[*HI, {"type": kind}])


@pytest.mark.parametrize(
    "path, key, taken",
    [
        (CHAT, "messages", {"text", "refusal"}),
        (RESPONSES, "input", {"input_text", "output_text", "reasoning_text", "refusal"}),
        (MESSAGES, "messages", {"text", "thinking", "tool_result", "search_result", "compaction"}),
    ],
)
def test_every_other_type_of_part_in_a_new_message_is_refused_by_name(mirror, path, key, taken):
    kinds = type_names(path, key, "content")
    assert taken < kinds
    for kind in sorted(kinds - taken):
        message = {"role": "user", "content": [{"type": kind}]}
        name = "is an image" if "image" in kind else kind
        assert name in refusal(mirror, path, **{key: [message]})
