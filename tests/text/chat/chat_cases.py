"""Chat requests, Transformers' rendering of them, and lanner's."""

import json
import subprocess

WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": 'Weather <now> & later, in °C. It\'s "live".',
        "parameters": {
            "type": "object",
            "properties": {
                "city": {"type": "string", "description": "A city's name"},
                "days": {"type": "integer", "description": "How many", "minimum": 1, "default": 3},
                "unit": {"type": "string", "description": "Unit", "enum": ["C", "F"]},
                "tags": {"type": "array", "description": "Tags", "items": {"type": "string"}},
                "near": {
                    "type": "object",
                    "description": "A place",
                    "properties": {"lat": {"type": "number", "description": "North"}},
                    "required": ["lat"],
                },
            },
            "required": ["city"],
        },
    },
}
CLOCK = {
    "type": "function",
    "function": {
        "name": "get_time",
        "description": "The time.",
        "parameters": {"type": "object", "properties": {}},
    },
}
ARGUMENTS = {"city": 'Zürich\n"CH"', "days": 2, "tags": ["a", "b"], "near": {"lat": 47.0}}


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def call(name="get_weather", arguments=ARGUMENTS, id="abcdefgh1"):
    function = {"name": name, "arguments": json.dumps(arguments)}
    return {"id": id, "type": "function", "function": function}


def result(content="Sunny, 21 °C", id="abcdefgh1", name="get_weather"):
    return say("tool", content, tool_call_id=id, name=name)


def requests():
    """Requests by name that need no adapting, if the template accepts them at all."""
    system, hello = say("system", " Be brief.\n"), say("user", "Héllo, 世界 <b> 'q' \"d\"\n")
    answer, again = say("assistant", "Hi there. "), say("user", "And now?")
    thought = {"reasoning_content": "Let me\nthink."}
    calling = say("assistant", None, tool_calls=[call()])
    both = say("assistant", "", tool_calls=[call(), call("get_time", {}, "abcdefgh2")])
    chats = {
        "one turn": [hello],
        "system": [system, hello],
        "three turns": [system, hello, answer, again],
        "ends with an answer": [hello, answer],
        "past reasoning": [hello, answer | thought, again],
        "inline reasoning": [hello, say("assistant", "<think>\nHm.\n</think>\n\nYes."), again],
        "call": [system, hello, calling, result()],
        "call with words": [hello, calling | {"content": "Looking."}, result()],
        "call with reasoning": [hello, calling | thought, result()],
        "two calls": [hello, both, result(), result('{"hour": 9}', "abcdefgh2", "get_time")],
        "two rounds": [hello, calling | thought, result(), answer, again, calling, result()],
    }
    settings = {
        "": {},
        ", no prompt": {"add_generation_prompt": False},
        ", thinking": {"chat_template_kwargs": {"enable_thinking": True}},
        ", not thinking": {"chat_template_kwargs": {"enable_thinking": False}},
    }
    return {
        name + setting + (", tools" if tools else ""): {"messages": messages, **fields, **tools}
        for name, messages in chats.items()
        for setting, fields in settings.items()
        for tools in ({}, {"tools": [WEATHER, CLOCK]})
    }


def transformers_text(tokenizer, request, template=None):
    messages = json.loads(json.dumps(request["messages"]))
    for message in messages:
        for function in (call["function"] for call in message.get("tool_calls", [])):
            function["arguments"] = json.loads(function["arguments"])
    continues = request.get("continue_final_message", False)
    return tokenizer.apply_chat_template(
        messages,
        tools=request.get("tools"),
        chat_template=template,
        tokenize=False,
        add_generation_prompt=request.get("add_generation_prompt", not continues),
        continue_final_message=continues,
        **request.get("chat_template_kwargs", {}),
    )


def run_driver(bin_dir, jobs, *arguments):
    lines = "".join(json.dumps(job) + "\n" for job in jobs)
    command = [bin_dir / "chat_driver", *arguments]
    done = subprocess.run(command, input=lines.encode(), capture_output=True)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]
