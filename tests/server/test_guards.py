import copy
import json
import socket

import jsonschema
import pytest
from server.live_server import HI, REQUESTS

CHAT, COMPLETIONS, RESPONSES, MESSAGES = REQUESTS
IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}


def refusal(server, path, body, status=400, **options):
    """The message of an error, which must have its dialect's shape."""
    reply = server.json(path, body, status=status, **options)
    if path.startswith(MESSAGES):
        assert reply["type"] == "error" and set(reply["error"]) == {"type", "message"}
    else:
        assert set(reply["error"]) == {"type", "message", "param", "code"}
    return reply["error"]["message"]


@pytest.mark.parametrize("path", [*REQUESTS, "/v1/messages/count_tokens", "/tokenize"])
@pytest.mark.parametrize(
    "body, cause",
    [(b"{:", "JSON"), (b"", "JSON"), (b'"\xff"', "JSON"), (b"[]", "object"), (b"[" * 9999, "128")],
    ids=["syntax", "empty", "encoding", "list", "nesting"],
)
def test_a_body_that_is_no_json_object(tiny, path, body, cause):
    assert cause in refusal(tiny, path, body)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "path, fields, cause",
    [
        (CHAT, {"logit_bias": {"258": 1}}, "258"),
        (CHAT, {"logit_bias": {"x": 1}}, "logit_bias"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": IMAGE}, "image"),
        (CHAT, {"response_format": schema_format({"type": "string", "pattern": "("})}, "("),
        (CHAT, {"response_format": schema_format({"unevaluatedItems": False})}, "unevaluatedItems"),
        (CHAT, {"response_format": schema_format({"title": "a" * 2**20})}, "1048576"),
        (COMPLETIONS, {"prompt": ["a" * 2000] * 8, "n": 128, "echo": True, "logprobs": 0}, "score"),
        (CHAT, {"response_format": {"type": "yaml"}}, "response_format.type"),
        (CHAT, {"guided_grammar": "root ::= 'a'"}, "guided_grammar"),
        (CHAT, {"tool_choice": "required"}, "tool"),
        (CHAT, {"n": 129}, "128"),
        (CHAT, {"temperature": -1}, "temperature"),
        (CHAT, {"max_tokens": "9"}, "max_tokens"),
        (CHAT, {"top_logprobs": 21}, "top_logprobs"),
        (CHAT, {"stop": ["a"] * 65}, "64"),
        (COMPLETIONS, {"prompt": [5, 258]}, "258"),
        (COMPLETIONS, {"prompt": [[5], [-1]]}, "prompt[1]"),
        (COMPLETIONS, {"prompt": ""}, "empty"),
        (COMPLETIONS, {"prompt": ["a"] * 600, "n": 2}, "1024"),
        (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id"),
        (RESPONSES, {"input": IMAGE}, "input[0].content[0]"),
        (MESSAGES, {"messages": IMAGE}, "image"),
        (MESSAGES, {"max_tokens": None}, "max_tokens"),
        (MESSAGES, {"messages": [{"role": "robot", "content": ""}]}, "messages[0].role"),
    ],
)
def test_a_bad_field_is_named_and_the_next_request_works(tiny, path, fields, cause, stream):
    assert cause in refusal(tiny, path, REQUESTS[path] | fields | {"stream": stream})
    assert tiny.json(path, REQUESTS[path] | {"unheard_of": [1]})["model"] == "toy"


def places_in(value):
    keys = (
        range(len(value)) if isinstance(value, list) else value if isinstance(value, dict) else []
    )
    for key in keys:
        yield value, key
        yield from places_in(value[key])


FUNCTION = {"name": "f", "description": "d", "parameters": {"type": "object"}, "strict": True}
SHAPE = {"type": "json_schema", "schema": {"type": "integer"}}
USED = {"type": "tool_use", "id": "1", "name": "f", "input": {}}
FULL_REQUESTS = {
    CHAT: {
        "tools": [{"type": "function", "function": FUNCTION}],
        "tool_choice": {"type": "function", "function": {"name": "f"}},
        "stream_options": {"include_usage": True},
        "chat_template_kwargs": {"a": 1},
        "stop": ["a"],
        "seed": 1,
    },
    COMPLETIONS: {"prompt": [[1]], "echo": True, "logprobs": 1, "logit_bias": {"1": 1}, "n": 1},
    RESPONSES: {
        "input": [*HI, {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"}],
        "tools": [{"type": "namespace", "name": "n", "tools": [{"type": "function", **FUNCTION}]}],
        "text": {"format": SHAPE},
    },
    MESSAGES: {
        "system": [{"type": "text", "text": "s"}],
        "messages": [
            *HI,
            {"role": "assistant", "content": [USED]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1"}]},
        ],
        "tools": [{"name": "f", "input_schema": {"type": "object"}}],
        "output_config": {"format": SHAPE},
    },
}


@pytest.mark.parametrize("path", REQUESTS)
def test_no_value_of_a_wrong_type_gets_a_500(tiny, path):
    body = copy.deepcopy(REQUESTS[path] | FULL_REQUESTS[path]) | {"structured_outputs": None}
    tiny.json(path, body)
    for holder, key in list(places_in(body)):
        right = holder[key]
        for wrong in (None, True, -1, 0.5, "", [], [[]], {}):
            holder[key] = wrong
            with tiny.open(path, body) as response:
                assert response.status in (200, 400), (key, wrong, response.read())
        holder[key] = right


def test_wrong_routes_methods_and_encodings(tiny):
    assert "/v1/nothing" in refusal(tiny, "/v1/nothing", {}, 404)
    assert "no route" in refusal(tiny, "/" + "a" * 8000, {}, 404)
    assert "URI" in refusal(tiny, "/" + "a" * 9000, None, 414)
    assert "POST" in refusal(tiny, MESSAGES, None, 405)
    assert "compressed" in refusal(tiny, CHAT, {}, 415, headers={"Content-Encoding": "gzip"})
    form = {"Content-Type": "multipart/form-data; boundary=b"}
    assert "JSON" in refusal(tiny, CHAT, {}, 415, headers=form)
    with socket.create_connection(("127.0.0.1", tiny.port)) as connection:
        connection.sendall(b"hello\r\n\r\n")
        assert connection.recv(1000).startswith(b"HTTP/1.1 400")


def test_bodies_as_curl_and_windows_send_them(tiny):
    body = json.dumps({"prompt": "é" * 9000}, ensure_ascii=False, indent=1).encode("utf-8-sig")
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    assert tiny.json("/tokenize/?x=1", body, form)["count"] == 18000
    assert tiny.json("/tokenize", iter([body[:9], body[9:]]))["count"] == 18000


@pytest.mark.parametrize("chunked", [False, True])
def test_an_oversized_body(tiny, chunked):
    body = b" " * (33 << 20)
    assert "32" in refusal(tiny, MESSAGES, iter([body]) if chunked else body, 413)


def test_the_description_matches_the_routes(tiny):
    description = tiny.json("/openapi.json")
    bodies = REQUESTS | {"/tokenize": {"prompt": "a"}, "/detokenize": {"tokens": [1]}}
    bodies |= {"/api/chat": {"messages": HI, "options": {"num_predict": 1}}, "/api/generate": {}}
    # The toy model cannot do what these ask.
    unable = {"/infill": {"input_prefix": "a", "input_suffix": "b"}}
    unable |= dict.fromkeys(["/v1/embeddings", "/api/embed", "/api/embeddings"], {"input": "a"})
    unable |= {f"{at}/rerank": {"query": "a", "documents": ["b"]} for at in ("", "/v1", "/v2")}
    bodies |= unable
    assert set(bodies) < set(description["paths"])
    for path, methods in description["paths"].items():
        body = bodies.get(path, {"messages": HI}) if "post" in methods else None
        if body is not None:
            schema = methods["post"]["requestBody"]["content"]["application/json"]["schema"]
            jsonschema.validate(body, schema | {"components": description["components"]})
        status = 400 if path in unable else 404 if "{id}" in path else 200
        assert tiny.open(path, body).status == status, path
