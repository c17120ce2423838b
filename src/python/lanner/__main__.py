"""The `lanner` command, and `python -m lanner`."""

import os
import signal
import subprocess
import sys

from lanner._library import ROOT


def main() -> None:
    if sys.platform == "win32":  # where no program can take the place of another
        signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C reaches the program too
        sys.exit(subprocess.call([ROOT / "bin" / "lanner.exe", *sys.argv[1:]]))
    # Python ignores these two, and the program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(ROOT / "bin" / "lanner", ["lanner", *sys.argv[1:]])


if __name__ == "__main__":
    main()
