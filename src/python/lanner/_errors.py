class Error(RuntimeError):
    """The message names the cause: a file, the network, the device or an argument."""

    __module__ = "lanner"


class InvalidRequest(Error, ValueError):
    """An argument is at fault. The model can still be used."""

    __module__ = "lanner"


class PromptTooLong(InvalidRequest):
    """The prompt leaves no room in the context for an answer."""

    __module__ = "lanner"


class Overloaded(Error):
    """The queue is full: try again later."""

    __module__ = "lanner"
