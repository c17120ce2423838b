"""Puts what `make install` gives into the wheel. Hatchling runs this for pip."""

import os
import platform
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

# That of sysroot_linux-64 in environment.yml.
OLDEST_GLIBC = "2_28"


class InstallTree(BuildHookInterface):  # type: ignore[type-arg]
    def make(self, *arguments: str) -> None:
        # pip points this at its own build tools, which would break the environment's installer.
        variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        subprocess.run(["make", *arguments], cwd=self.root, env=variables, check=True)

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self.folder = tempfile.TemporaryDirectory()
        if version == "editable":
            self.make("target", "T=lanner liblanner")
            return
        prefix = Path(self.folder.name)
        self.make("install", f"PREFIX={prefix}", "DESTDIR=")
        for path in ("bin/lanner", "lib/liblanner.so.1", "lib/lanner"):
            build_data["force_include"][str(prefix / path)] = f"lanner/{path}"
        build_data["pure_python"] = False
        build_data["tag"] = f"py3-none-manylinux_{OLDEST_GLIBC}_{platform.machine()}"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.folder.cleanup()
