from __future__ import annotations

import contextlib
import numbers
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, overload

from lanner._errors import Error, InvalidRequest
from lanner._library import Handle, Params, Result, encode_path, library
from lanner._options import Message, Options
from lanner._outputs import Output
from lanner._progress import Progress
from lanner._stream import Stream

if TYPE_CHECKING:
    from typing_extensions import Unpack

# Of a long list, this many requests or inputs are with the engine at a time.
_WINDOW = 4096


def _listed(values: Any, name: str) -> list[Any]:
    if hasattr(values, "tolist"):
        values = values.tolist()
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise InvalidRequest(f"{name} must be a string or a list, not {type(values).__name__}")
    return list(values)


def _is_message(value: object) -> bool:
    return isinstance(value, Mapping) or hasattr(value, "model_dump")


def _as_batch(prompts: Any, name: str) -> tuple[list[Any], bool]:
    """Also says whether `prompts` was a single one: text, or token ids."""
    if isinstance(prompts, str):
        return [prompts], True
    prompts = _listed(prompts, name)
    single = bool(prompts) and isinstance(prompts[0], numbers.Number)
    return [prompts] if single else prompts, single


def _input(prompt: Any) -> dict[str, Any]:
    """Text, token ids or messages, under the name that a request gives them."""
    if isinstance(prompt, str):
        return {"prompt": prompt}
    items = _listed(prompt, "the prompt")
    return {"messages" if items and _is_message(items[0]) else "prompt": items}


def _options_of_each(per_prompt: Any, count: int) -> list[Mapping[str, object]]:
    if per_prompt is None:
        return [{}] * count
    if not isinstance(per_prompt, Sequence) or not all(isinstance(x, Mapping) for x in per_prompt):
        raise InvalidRequest("per_prompt must be a list with a dict of options for each prompt")
    if len(per_prompt) != count:
        raise InvalidRequest(f"per_prompt has {len(per_prompt)} items, for {count} prompts")
    return list(per_prompt)


class LLM:
    """A loaded model. Any number of threads may use it, and their requests are batched together.

    `model` is a Hugging Face id, a folder or a GGUF file. The keywords are the command line's
    options, and a size is a number of bytes or text such as "4G".
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        device: str | None = None,
        threads: int | None = None,
        context: int | None = None,
        quantize: str | None = None,
        kv_type: str | None = None,
        kv_memory: int | str | None = None,
        max_batch: int | None = None,
        prefill_chunk: int | None = None,
        prefix_cache: bool = True,
        no_prefix_cache: bool = False,
        chat_template: str | os.PathLike[str] | None = None,
        deterministic: bool = False,
        draft: str | os.PathLike[str] | None = None,
        draft_tokens: int | None = None,
        tensor_parallel: int | None = None,
        gpu_memory: int | str | None = None,
        kv_host_memory: int | str | None = None,
        kv_disk: str | os.PathLike[str] | None = None,
        kv_disk_size: int | str | None = None,
        lora: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None = None,
        mmproj: str | os.PathLike[str] | None = None,
        no_vision: bool = False,
        image_tokens: int | None = None,
    ) -> None:
        keywords = dict(locals())
        del keywords["self"], keywords["model"]
        options = Params(keywords)
        name = encode_path(model, "model")
        handle = Handle(library.lanner_model_free)
        options.call_interruptibly(lambda: handle.fill(library.lanner_load, name, options))
        self._name = os.fsdecode(model)
        self._handle: Handle | None = handle
        self._streams: weakref.WeakSet[Stream] = weakref.WeakSet()
        self._streams_lock = threading.RLock()

    def __repr__(self) -> str:
        return f"lanner.LLM({self._name!r})"

    def __enter__(self) -> LLM:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise TypeError("an LLM cannot be copied or pickled: load the model in each process")

    def close(self) -> None:
        """Cancels what is being generated, and releases the model's memory."""
        with self._streams_lock:
            self._handle = None
            streams = list(self._streams)
        for stream in streams:
            stream.cancel()
        for stream in streams:
            with contextlib.suppress(Error):  # its reader still gets it
                stream.result()

    def info(self) -> dict[str, Any]:
        """The family, task, device, context and vocabulary size, and the present load."""
        result = Result()
        result.fill(library.lanner_model_info, self._model())
        return dict(result.json())

    @overload
    def generate(  # type: ignore[overload-overlap]
        self,
        prompts: str | Sequence[int],
        *,
        per_prompt: Sequence[Options] | None = None,
        progress: bool | None = None,
        **options: Unpack[Options],
    ) -> Output: ...
    @overload
    def generate(
        self,
        prompts: Iterable[str | Sequence[int]],
        *,
        per_prompt: Sequence[Options] | None = None,
        progress: bool | None = None,
        **options: Unpack[Options],
    ) -> list[Output]: ...
    def generate(
        self,
        prompts: Any,
        *,
        per_prompt: Sequence[Options] | None = None,
        progress: bool | None = None,
        **options: Unpack[Options],
    ) -> Output | list[Output]:
        """Continues text or token ids, with no chat template. A list of prompts is batched.

        `per_prompt` has options for each of them, which take the place of the shared ones. A batch
        shows its progress on a terminal, unless `progress` says otherwise.
        """
        batch, single = _as_batch(prompts, "prompts")
        outputs = self._run("prompt", batch, options, per_prompt, progress)
        return outputs[0] if single else outputs

    @overload
    def chat(  # type: ignore[overload-overlap]
        self,
        messages: str | Sequence[Message],
        *,
        per_prompt: Sequence[Options] | None = None,
        progress: bool | None = None,
        **options: Unpack[Options],
    ) -> Output: ...
    @overload
    def chat(
        self,
        messages: Sequence[str | Sequence[Message]],
        *,
        per_prompt: Sequence[Options] | None = None,
        progress: bool | None = None,
        **options: Unpack[Options],
    ) -> list[Output]: ...
    def chat(
        self,
        messages: Any,
        *,
        per_prompt: Sequence[Options] | None = None,
        progress: bool | None = None,
        **options: Unpack[Options],
    ) -> Output | list[Output]:
        """Answers a conversation or one user's text. A list is batched, as in generate."""
        items, single = _as_batch(messages, "messages")
        if not items or _is_message(items[0]):
            items, single = [items], True
        batch = [[{"role": "user", "content": x}] if isinstance(x, str) else x for x in items]
        outputs = self._run("messages", batch, options, per_prompt, progress)
        return outputs[0] if single else outputs

    def stream(
        self, prompt: str | Sequence[int] | Sequence[Message], **options: Unpack[Options]
    ) -> Stream:
        """Starts to continue text or token ids, or to answer a list of messages."""
        return self._submit({**options, **_input(prompt)})

    def tokenize(self, prompt: str | Sequence[Message], **options: Unpack[Options]) -> list[int]:
        """The tokens that the model would be given for this text or conversation."""
        return self._ask(library.lanner_tokenize, {**options, **_input(prompt)}).tokens()

    def detokenize(self, tokens: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        request = {"tokens": tokens, "skip_special_tokens": skip_special_tokens}
        return self._ask(library.lanner_detokenize, request).text()

    @overload
    def embed(  # type: ignore[overload-overlap]
        self,
        inputs: str | Sequence[int],
        *,
        truncate: bool | int = ...,
        normalize: bool | None = ...,
        dimensions: int | None = ...,
        prompt_name: str | None = ...,
        adapter: str | None = ...,
        progress: bool | None = ...,
    ) -> list[float]: ...
    @overload
    def embed(
        self,
        inputs: Iterable[str | Sequence[int]],
        *,
        truncate: bool | int = ...,
        normalize: bool | None = ...,
        dimensions: int | None = ...,
        prompt_name: str | None = ...,
        adapter: str | None = ...,
        progress: bool | None = ...,
    ) -> list[list[float]]: ...
    def embed(
        self,
        inputs: Any,
        *,
        truncate: bool | int = False,
        normalize: bool | None = None,
        dimensions: int | None = None,
        prompt_name: str | None = None,
        adapter: str | None = None,
        progress: bool | None = None,
    ) -> list[float] | list[list[float]]:
        """The vector of a text, or one for each of a list of them."""
        batch, single = _as_batch(inputs, "inputs")
        options = {
            "truncate": truncate,
            "normalize": normalize,
            "dimensions": dimensions,
            "prompt_name": prompt_name,
            "adapter": adapter,
        }
        vectors = self._rows(library.lanner_embed, "input", batch, options, progress)
        return vectors[0] if single else vectors

    def rerank(
        self,
        query: str,
        documents: Iterable[str],
        *,
        truncate: bool | int = False,
        adapter: str | None = None,
        progress: bool | None = None,
    ) -> list[float]:
        """A score for each document, in their order. Higher is more relevant."""
        batch, _ = _as_batch(documents, "documents")
        options = {"query": query, "truncate": truncate, "adapter": adapter}
        rows = self._rows(library.lanner_rerank, "documents", batch, options, progress)
        return [row[0] for row in rows]

    def _model(self) -> Handle:
        handle = self._handle
        if handle is None:
            raise Error("the model has been closed")
        return handle

    def _ask(self, function: Callable[..., int], request: Mapping[str, object]) -> Result:
        result = Result()
        result.fill(function, self._model(), Params(request))
        return result

    def _ask_interruptibly(
        self, function: Callable[..., int], request: Mapping[str, object]
    ) -> Result:
        result, params = Result(), Params(request)
        params.call_interruptibly(lambda: result.fill(function, self._model(), params))
        return result

    def _rows(
        self,
        function: Callable[..., int],
        name: str,
        items: list[Any],
        options: Mapping[str, Any],
        shown: bool | None,
    ) -> list[list[float]]:
        rows = []
        if shown is None and len(items) <= _WINDOW:
            shown = False  # one call has no progress to show
        with Progress(len(items), "inputs", shown) as progress:
            for first in range(0, len(items), _WINDOW):
                window = items[first : first + _WINDOW]
                try:
                    rows += self._ask_interruptibly(function, {**options, name: window}).floats()
                except InvalidRequest as error:
                    if first > 0:
                        error.args = (f"counting from item {first}: {error}",)
                    raise
                progress.advance(len(window))
        return rows

    def _submit(self, request: Mapping[str, object]) -> Stream:
        stream = Stream(self._model(), Params(request))
        with self._streams_lock:
            self._streams.add(stream)
            if self._handle is None:
                stream.cancel()
        return stream

    def _run(
        self,
        name: str,
        batch: list[Any],
        options: Mapping[str, object],
        per_prompt: Sequence[Options] | None,
        shown: bool | None,
    ) -> list[Output]:
        own_options = _options_of_each(per_prompt, len(batch))
        outputs: list[Output] = []
        running: deque[Stream] = deque()

        def finish_oldest() -> None:
            outputs.append(running.popleft().result())
            progress.advance(1, outputs[-1].usage.output_tokens)

        try:
            with Progress(len(batch), "prompts", shown) as progress:
                for index, (item, own) in enumerate(zip(batch, own_options, strict=True)):
                    if len(running) == _WINDOW:
                        finish_oldest()
                    try:
                        running.append(self._submit({**options, **own, name: item}))
                    except InvalidRequest as error:
                        if len(batch) > 1:
                            error.args = (f"item {index} of the batch: {error}",)
                        raise
                while running:
                    finish_oldest()
        finally:
            # An exception's traceback would keep them alive, and running.
            while running:
                running.pop().cancel()
        return outputs
