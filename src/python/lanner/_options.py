from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

# As OpenAI's API has it: {"role": "user", "content": "Hello"}.
Message = Mapping[str, Any]


class Options(TypedDict, total=False):
    """The keywords of LLM.generate, chat and stream. None stands for the default."""

    max_tokens: int | None
    min_tokens: int | None
    n: int | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool | None
    reasoning_budget: int | None
    cache_salt: str | None
    # The name of one of the model's adapters, or "" for none. By default, its only one.
    adapter: str | None

    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    seed: int | None

    logprobs: bool | int | None
    top_logprobs: int | None
    prompt_logprobs: bool | int | None

    json_schema: Mapping[str, Any] | str | type | None
    regex: str | None
    response_format: Mapping[str, Any] | None
    structured_outputs: Mapping[str, Any] | None

    # Paths, files' bytes or PIL images, shown before the text of the user's last message.
    images: Sequence[Any] | None

    # For a raw prompt.
    add_special_tokens: bool | None

    # For messages.
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    reasoning_effort: str | None
    chat_template_kwargs: Mapping[str, Any] | None
    add_generation_prompt: bool | None
    continue_final_message: bool | None
