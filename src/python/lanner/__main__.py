"""The `lanner` command, and `python -m lanner`."""

import os
import signal
import sys

from lanner._library import ROOT


def main() -> None:
    # Python ignores these two, and the program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(ROOT / "bin" / "lanner", ["lanner", *sys.argv[1:]])


if __name__ == "__main__":
    main()
