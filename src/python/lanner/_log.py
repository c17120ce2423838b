"""The library's log, as the `lanner` logger of `logging`."""

import atexit
import logging
import os
from ctypes import CFUNCTYPE, c_char_p, c_int, c_void_p

from lanner._library import library

_LOGGER = logging.getLogger("lanner")
_LEVELS = {1: logging.INFO, 2: logging.WARNING}


def _write(level: int, message: bytes, _: object) -> None:
    _LOGGER.log(_LEVELS.get(level, logging.ERROR), message.decode(errors="replace"))


_CALLBACK = CFUNCTYPE(None, c_int, c_char_p, c_void_p)(_write)


def _start() -> None:
    library.lanner_set_log_callback(_CALLBACK, None)


def _stop() -> None:
    """Waits for a line that is being written."""
    library.lanner_set_log_callback(None, None)


def send_to_logging() -> None:
    _start()
    # A thread that asks for the GIL while Python shuts down never comes back, and a forked child
    # would inherit the library's lock from a thread that it does not have.
    atexit.register(_stop)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_stop, after_in_parent=_start, after_in_child=_start)
