"""A toy model whose chat template can show what a request became."""

import json

from server.live_server import REQUESTS

CHAT, COMPLETIONS, RESPONSES, MESSAGES = REQUESTS
CONTEXT = 2000
PAGE = 900  # an error has room for 1,000 bytes of a template's reason
# Given `show`, it refuses the request. The reason is a page of its own variables, from there on.
TEMPLATE = (
    "{% if show is defined %}{% set seen = {'messages': messages, 'tools': tools or []} | tojson %}"
    "{{ raise_exception(seen[show : show + page]) }}{% endif %}"
    "{{ reasoning_effort }}{{ enable_thinking }}{{ tools | tojson if tools }}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.reasoning_content }}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}"
    "{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
NOTHING = {"type": "object", "properties": {}, "additionalProperties": False}


def refusal(server, path, **fields):
    return server.json(path, REQUESTS[path] | fields, status=400)["error"]["message"]


def shown(server, path, **fields):
    """The `messages` and `tools` that reach the template."""
    text, page = "", None
    while page is None or len(page) == PAGE:
        variables = {"show": len(text), "page": PAGE}
        message = refusal(server, path, **fields, chat_template_kwargs=variables)
        _, found, page = message.partition("refuses this request: ")
        assert found, message
        text += page
    return json.loads(text)


def turns(server, path, **fields):
    """The (role, content) of each message that reaches the template."""
    return [(m["role"], m.get("content")) for m in shown(server, path, **fields)["messages"]]


def tool_names(server, path, **fields):
    return [tool["function"]["name"] for tool in shown(server, path, **fields)["tools"]]


def function(path, name, parameters=NOTHING, **fields):
    """A function tool, as that route declares one."""
    if path == MESSAGES:
        return {"name": name, "input_schema": parameters, **fields}
    described = {"name": name, "parameters": parameters, **fields}
    return {"type": "function", **({"function": described} if path == CHAT else described)}
