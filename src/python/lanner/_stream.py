from __future__ import annotations

import contextlib
import copy
import json
import threading
from collections.abc import Iterator
from ctypes import byref, c_void_p

from lanner._errors import Error
from lanner._library import ENDED, OK, TIMED_OUT, WAIT_MS, Handle, Params, Result, check, library
from lanner._outputs import Event, Output, read_event, read_output


class Stream(Iterator[str]):
    """A running request, which LLM.stream returns. Iterating gives the text of its first choice.

    Leaving a `with` block, dropping the stream, or an interruption while it waits cancels it.
    """

    def __init__(self, model: Handle, request: Params) -> None:
        handle = Handle(library.lanner_stream_free)
        handle.fill(library.lanner_submit, model, request)
        # Dropped at the end, since it keeps the model in memory.
        self._handle: Handle | None = handle
        self._output: Output | None = None
        self._failure: Error | None = None
        self._reading = threading.RLock()  # a signal handler may close the model

    def __next__(self) -> str:
        for event in self.events():
            if event.kind == "text" and event.choice == 0:
                return event.text
        raise StopIteration

    def __enter__(self) -> Stream:
        return self

    def __exit__(self, *exception: object) -> None:
        self.cancel()

    def events(self) -> Iterator[Event]:
        """All that happens, for every choice: text, reasoning, tool calls and tokens."""
        while event := self._next_event():
            yield event

    def result(self) -> Output:
        """Waits for the end, and returns the whole answer, with what has already been read."""
        while self._output is None:
            with self._turn_to_read():
                self._collect()
        return self._output

    def cancel(self) -> None:
        """Ends the answer at once, as "cancelled". Any thread may call it."""
        library.lanner_stream_cancel(self._handle)

    @contextlib.contextmanager
    def _turn_to_read(self) -> Iterator[None]:
        try:
            with self._reading:
                if self._failure:
                    raise copy.copy(self._failure)
                yield
        except BaseException as error:
            self.cancel()
            if isinstance(error, Error):
                # A copy has no traceback, whose frames would keep the handle.
                self._failure, self._handle = copy.copy(error), None
            raise

    def _collect(self) -> None:
        result, handle = Result(), self._handle
        if handle and result.fill(library.lanner_stream_result, handle, WAIT_MS) == OK:
            self._output, self._handle = read_output(result.json()), None

    def _next_event(self) -> Event | None:
        event = c_void_p()
        with self._turn_to_read():
            while handle := self._handle:
                status = check(library.lanner_stream_next(handle, WAIT_MS, byref(event)))
                if status == ENDED:
                    self._collect()
                elif status != TIMED_OUT:
                    return read_event(json.loads(library.lanner_event_json(event)))
        return None
