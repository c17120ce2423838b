from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Logprob:
    token: int
    text: str
    logprob: float
    top: list[Logprob]
    """The likeliest tokens at this position, best first."""


@dataclass(frozen=True, kw_only=True)
class ToolCall:
    id: str
    name: str
    arguments: str
    """JSON, unless the answer was cut short."""


@dataclass(frozen=True, kw_only=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    reasoning_tokens: int
    drafted_tokens: int
    accepted_tokens: int
    seconds_to_first_token: float
    seconds_to_last_token: float


@dataclass(frozen=True, kw_only=True)
class Choice:
    text: str
    reasoning: str
    tool_calls: list[ToolCall]
    tokens: list[int] = field(repr=False)
    logprobs: list[Logprob] | None = field(repr=False)
    finish_reason: str
    """One of stop, length, tool_calls and cancelled."""
    stop_string: str

    @property
    def message(self) -> dict[str, Any]:
        """This answer, to append to the conversation."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        for call in self.tool_calls:
            function = {"name": call.name, "arguments": call.arguments}
            entry = {"id": call.id, "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(entry)
        return message


@dataclass(frozen=True, kw_only=True)
class Output(Choice):
    """The answer to one prompt. Its text, tokens and so on are those of the first choice."""

    choices: list[Choice] = field(repr=False)
    prompt_tokens: list[int] = field(repr=False)
    prompt_logprobs: list[Logprob] | None = field(repr=False)
    """From the prompt's second token on."""
    usage: Usage = field(compare=False)


@dataclass(frozen=True, kw_only=True)
class Event:
    kind: str
    """One of text, reasoning, tool_call, arguments, token, prompt_token and finish."""
    choice: int
    text: str
    """More text; the function's name for a tool_call, and the reason for a finish."""
    call_id: str | None = None
    token: int | None = None
    logprob: Logprob | None = None


def _logprob(entry: dict[str, Any]) -> Logprob:
    entry["top"] = [_logprob(other) for other in entry.get("top", [])]
    return Logprob(**entry)


def _logprobs(entries: list[dict[str, Any]] | None) -> list[Logprob] | None:
    return None if entries is None else [_logprob(entry) for entry in entries]


def _choice(choice: dict[str, Any]) -> Choice:
    choice["tool_calls"] = [ToolCall(**call) for call in choice["tool_calls"]]
    choice["logprobs"] = _logprobs(choice["logprobs"])
    return Choice(**choice)


def read_output(result: dict[str, Any]) -> Output:
    choices = [_choice(choice) for choice in result["choices"]]
    return Output(
        **vars(choices[0]),
        choices=choices,
        prompt_tokens=result["prompt_tokens"],
        prompt_logprobs=_logprobs(result["prompt_logprobs"]),
        usage=Usage(**result["usage"]),
    )


def read_event(event: dict[str, Any]) -> Event:
    if "logprob" in event:
        event["logprob"] = _logprob(event["logprob"])
    return Event(**event)
