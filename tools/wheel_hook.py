"""Puts what `make install` gives into the wheel. Hatchling runs this for pip.

LANNER_TREE names a tree that is installed already, perhaps for another system.
"""

import os
import platform
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


def contents_of(tree: Path) -> tuple[str, list[str]]:
    """The wheel's platform, and what it takes. The versions are the oldest that the build suits."""
    if (tree / "bin/lanner.dll").exists():
        return "win_amd64", ["bin", "lib/lanner"]
    if (tree / "lib/liblanner.1.dylib").exists():
        return "macosx_14_0_arm64", ["bin", "lib/liblanner.1.dylib", "lib/lanner"]
    return f"manylinux_2_28_{platform.machine()}", ["bin", "lib/liblanner.so.1", "lib/lanner"]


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
        tree = Path(os.environ.get("LANNER_TREE", self.folder.name))
        if "LANNER_TREE" not in os.environ:
            self.make("install", f"PREFIX={tree}", "DESTDIR=")
        system, paths = contents_of(tree)
        for path in paths:
            build_data["force_include"][str(tree / path)] = f"lanner/{path}"
        build_data["pure_python"] = False
        build_data["tag"] = f"py3-none-{system}"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.folder.cleanup()
