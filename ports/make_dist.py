"""Packs an installed tree into dist/, as an archive and as a wheel."""

import argparse
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
DIST = ROOT / "dist"


def hatchling(*arguments: str, tree: Path) -> str:
    command = [sys.executable, "-m", "hatchling", *arguments]
    variables = os.environ | {"LANNER_TREE": str(tree)}
    return subprocess.check_output(command, cwd=ROOT, env=variables, text=True).strip()


def system_of(tree: Path) -> str:
    if (tree / "bin/lanner.exe").exists():
        return "windows-x86_64"
    return "macos-arm64" if sys.platform == "darwin" else f"linux-{platform.machine()}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tree", type=Path)
    parser.add_argument("--variant", help="ends the archive's name; a variant gets no wheel")
    args = parser.parse_args()
    tree = args.tree.resolve()
    system = system_of(tree)
    parts = ["lanner", hatchling("version", tree=tree), system, args.variant]
    name = "-".join(filter(None, parts))
    DIST.mkdir(exist_ok=True)

    with tempfile.TemporaryDirectory() as work:
        shutil.copytree(tree, Path(work, name), symlinks=True)
        shutil.copytree(ROOT / "docs", Path(work, name, "docs"))
        for page in ("README.md", "CHANGELOG.md"):
            shutil.copy(ROOT / page, Path(work, name))
        kind = "zip" if system.startswith("windows") else "gztar"
        print(shutil.make_archive(str(DIST / name), kind, work, name, owner="root", group="root"))
    if not args.variant:
        print(hatchling("build", "--target", "wheel", "--directory", str(DIST), tree=tree))


if __name__ == "__main__":
    main()
