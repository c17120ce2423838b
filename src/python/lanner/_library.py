"""lanner.h, through ctypes, which releases the GIL for each call."""

from __future__ import annotations

import ctypes
import json
import os
import sys
import threading
from collections.abc import Callable, Mapping
from ctypes import POINTER, byref, c_char_p, c_float, c_int, c_int32, c_size_t, c_void_p
from pathlib import Path
from typing import Any

from lanner._errors import Error, InvalidRequest, Overloaded, PromptTooLong
from lanner._images import take_images

_PACKAGE = Path(__file__).resolve().parent
# A wheel holds an installed tree. In a checkout, the build folder has the same shape.
ROOT = _PACKAGE if (_PACKAGE / "bin").is_dir() else _PACKAGE.parents[2] / "build"
_FILES = {"win32": "bin/lanner.dll", "darwin": "lib/liblanner.1.dylib"}

# How often a waiting call comes back to Python, which only then notices Ctrl-C.
WAIT_MS = 50
_CANCEL_SECONDS = 0.5

OK, TIMED_OUT, ENDED = 0, 7, 8
_EXCEPTIONS = {2: InvalidRequest, 3: PromptTooLong, 4: MemoryError, 5: Overloaded}

_OUTPUT, _SIZE = POINTER(c_void_p), POINTER(c_size_t)
_SIGNATURES: dict[str, tuple[Any, ...]] = {  # the result, then the arguments
    "version": (c_char_p,),
    "last_error": (c_char_p,),
    "set_log_callback": (c_int, c_void_p, c_void_p),
    "params_new": (c_void_p,),
    "params_free": (None, c_void_p),
    "params_set_json": (None, c_void_p, c_char_p, c_char_p),
    "params_set_string": (None, c_void_p, c_char_p, c_char_p),
    "params_add_image": (None, c_void_p, c_char_p, c_size_t),
    "params_cancel": (None, c_void_p),
    "load": (c_int, c_char_p, c_void_p, _OUTPUT),
    "model_free": (None, c_void_p),
    "model_info": (c_int, c_void_p, _OUTPUT),
    "tokenize": (c_int, c_void_p, c_void_p, _OUTPUT),
    "detokenize": (c_int, c_void_p, c_void_p, _OUTPUT),
    "embed": (c_int, c_void_p, c_void_p, _OUTPUT),
    "rerank": (c_int, c_void_p, c_void_p, _OUTPUT),
    "submit": (c_int, c_void_p, c_void_p, _OUTPUT),
    "stream_next": (c_int, c_void_p, c_int, _OUTPUT),
    "stream_result": (c_int, c_void_p, c_int, _OUTPUT),
    "stream_cancel": (None, c_void_p),
    "stream_free": (None, c_void_p),
    "event_json": (c_char_p, c_void_p),
    "result_text": (c_void_p, c_void_p, _SIZE),
    "result_tokens": (POINTER(c_int32), c_void_p, _SIZE),
    "result_floats": (POINTER(c_float), c_void_p, _SIZE, _SIZE),
    "result_json": (c_char_p, c_void_p),
    "result_free": (None, c_void_p),
}

library = ctypes.CDLL(str(ROOT / _FILES.get(sys.platform, "lib/liblanner.so.1")))
for _name, (_result, *_arguments) in _SIGNATURES.items():
    _function = getattr(library, f"lanner_{_name}")
    _function.restype, _function.argtypes = _result, _arguments

VERSION: str = library.lanner_version().decode()


def check(status: int) -> int:
    if status in (OK, TIMED_OUT, ENDED):
        return status
    raise _EXCEPTIONS.get(status, Error)(library.lanner_last_error().decode(errors="replace"))


class Handle:
    """Owns a C handle. A call holds a reference to it, so no other thread can free it meanwhile."""

    def __init__(self, free: Callable[[c_void_p], None], address: int | None = None) -> None:
        self._free = free
        self._as_parameter_ = c_void_p(address)

    def __del__(self) -> None:
        self._free(self._as_parameter_)

    def fill(self, function: Callable[..., int], *arguments: object) -> int:
        """Calls a function whose last argument receives the handle."""
        return check(function(*arguments, byref(self._as_parameter_)))


def _plain(value: Any) -> Any:
    """Converts what `json` cannot: pydantic's classes and objects, NumPy's values, containers."""
    if isinstance(value, type) and hasattr(value, "model_json_schema"):
        return value.model_json_schema()
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", exclude_none=True)
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, range | set | frozenset):
        return list(value)
    raise TypeError(f"a value of type {type(value).__name__} cannot be used")


def encode_path(path: str | os.PathLike[str], name: str) -> bytes:
    encoded = os.fsencode(path)
    if b"\0" in encoded:
        raise InvalidRequest(f"{name} has a zero byte")
    return encoded


class Params(Handle):
    def __init__(self, values: Mapping[str, object]) -> None:
        super().__init__(library.lanner_params_free, library.lanner_params_new())
        values, images = take_images(values)
        for image in images:
            library.lanner_params_add_image(self, image, len(image))
        for name, value in values.items():
            if value is not None:
                self._set(name, value)

    def _set(self, name: str, value: object) -> None:
        is_path = name in ("chat_template", "draft", "lora", "mmproj", "kv_disk")
        if is_path and isinstance(value, str | os.PathLike):
            library.lanner_params_set_string(self, name.encode(), encode_path(value, name))
            return
        try:
            text = json.dumps(value, default=_plain, allow_nan=False).encode()
        except (TypeError, ValueError, RecursionError) as error:
            raise InvalidRequest(f"{name}: {error}") from None
        library.lanner_params_set_json(self, name.encode(), text)

    def call_interruptibly(self, call: Callable[[], object]) -> None:
        """Makes a long call that was given these parameters. Ctrl-C cancels it."""
        if threading.current_thread() is not threading.main_thread():
            call()
            return
        failures: list[BaseException] = []
        done = threading.Event()

        def work() -> None:
            try:
                call()
            except BaseException as error:
                failures.append(error)
            done.set()

        try:
            threading.Thread(target=work, name="lanner", daemon=True).start()
            while not done.wait(WAIT_MS / 1000):
                pass
        except BaseException:
            library.lanner_params_cancel(self)
            done.wait(_CANCEL_SECONDS)
            raise
        if failures:
            raise failures.pop()


class Result(Handle):
    def __init__(self) -> None:
        super().__init__(library.lanner_result_free)

    def json(self) -> Any:
        return json.loads(library.lanner_result_json(self))

    def text(self) -> str:
        size = c_size_t()
        address = library.lanner_result_text(self, byref(size))
        return ctypes.string_at(address, size.value).decode()

    def tokens(self) -> list[int]:
        count = c_size_t()
        tokens = library.lanner_result_tokens(self, byref(count))
        return list(tokens[: count.value])

    def floats(self) -> list[list[float]]:
        rows, width = c_size_t(), c_size_t()
        values = library.lanner_result_floats(self, byref(rows), byref(width))
        return [values[row * width.value : (row + 1) * width.value] for row in range(rows.value)]
