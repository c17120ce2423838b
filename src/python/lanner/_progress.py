"""The bar that a batch shows on standard error."""

from __future__ import annotations

import sys
import time

_WIDTH = 24
_REDRAW_SECONDS = 0.2


def _is_watched() -> bool:
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())


class Progress:
    """With `shown` None, it appears for a batch on a terminal or in a notebook."""

    def __init__(self, total: int, unit: str, shown: bool | None) -> None:
        self._shown = total > 1 and _is_watched() if shown is None else shown and total > 0
        self._total, self._unit = total, unit
        self._done = self._tokens = self._longest = 0
        self._started = self._drawn = time.monotonic()

    def __enter__(self) -> Progress:
        self._draw()
        return self

    def __exit__(self, *exception: object) -> None:
        self._draw(end="\n")

    def advance(self, items: int, tokens: int = 0) -> None:
        self._done += items
        self._tokens += tokens
        if time.monotonic() - self._drawn >= _REDRAW_SECONDS:
            self._draw()

    def _draw(self, end: str = "") -> None:
        if not self._shown:
            return
        self._drawn = time.monotonic()
        seconds = self._drawn - self._started
        bar = "#" * (_WIDTH * self._done // self._total)
        line = f"[{bar:.<{_WIDTH}}] {self._done}/{self._total} {self._unit}, {seconds:.0f} s"
        if 0 < self._done < self._total:
            line += f", {seconds * (self._total / self._done - 1):.0f} s left"
        if self._tokens and seconds:
            line += f", {self._tokens / seconds:.0f} tokens/s"
        self._longest = max(self._longest, len(line))
        print(f"\r{line:{self._longest}}", end=end, file=sys.stderr, flush=True)
